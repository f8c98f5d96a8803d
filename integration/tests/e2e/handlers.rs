//! CRI handlers as operators write them.

use anyhow::Result;
use berth_integration::{BERTH, Options, Pod, RUNC, TestEnv};

use crate::{IDLE, MASK};

#[test]
fn the_handler_named_runc_can_have_berths_type_and_keeps_runcs_options() -> Result<()> {
    for containerd in ["containerd-1.7", "containerd-2.1"] {
        for (option, engine) in [("NextYear = 1", "native"), ("binaryName = 'runc'", "runc")] {
            let options = Options { containerd, cri: true, engine: "auto", ..Options::default() };
            let env = TestEnv::with(options)?;
            env.stop_containerd("TERM")?;
            let handler = format!("{BERTH:?}\npod_annotations = ['berth.*']\noptions.{option}");
            let file =
                env.read("/run/containerd.toml")?.replacen(&format!("{RUNC:?}"), &handler, 1);
            env.write("/run/containerd.toml", file)?;
            env.start_containerd().and_then(|()| env.import_image("k8s.io"))?;

            let pod = Pod::run(&env, "", "p", &[("berth.cores", "1")])?;
            let app = pod.start("app", 1, IDLE)?;
            assert_eq!(app.probe(MASK, 60)?.ok()?, "1");
            assert_eq!(env.berth_json(&format!("ps {}", app.id))?[0]["engine"], engine);
            if engine == "native" {
                env.await_log(r#"ignoring unknown runtime option \"NextYear\""#)?;
            }
        }
    }
    Ok(())
}

//! Containers that ask for CPUs, and run without them.

use anyhow::Result;
use berth_integration::{Io, Options, Pod, RUNC, TestEnv};

use crate::{IDLE, assert_contains, findings, metric, reserving};

#[test]
fn a_request_too_small_a_typo_and_another_runtime_are_all_reported() -> Result<()> {
    let env = TestEnv::with(Options { cri: true, ..Options::default() })?;
    env.import_image("k8s.io")?;
    let good =
        Pod::run(&env, "berth", "good", &[("berth.cores/app", "1"), ("berth.cores/init", "1")])?;
    // kubelet makes this folder, which stays when the container has ended.
    env.sh("mkdir -p /var/log/pods/good/init")?;
    good.start("sidecar", 0, IDLE).and(good.start("app", 1, IDLE))?;
    assert!(!findings(&env, "warn")?.contains("requests"));

    Pod::run(&env, "berth", "small", &[("berth.cores", "1")])?.start("app", 0, IDLE)?;
    Pod::run(&env, "berth", "typo", &[("berth.cores/ap", "1")])?.start("app", 1, IDLE)?;
    Pod::run(&env, "runc", "stock", &[("berth.cores", "1")])?.start("app", 1, IDLE)?;
    env.create_with(RUNC, "plain", &reserving(&env, IDLE)?, Io::default())?.start()?;
    Pod::run(&env, "berth", "other", &[("berth.log/ap", "both")])?.start("app", 0, IDLE)?;
    let unmet = |name| anyhow::Ok(env.berth_json(&format!("ps {name}"))?[0]["unmet"].to_string());
    assert_contains(&unmet("test/small/app")?, "CPU request in its pod is 0");
    assert_contains(&unmet("test/typo/app")?, r#"berth.cores/ap\" names no container"#);
    assert_eq!(metric(&env, "berth_unmet_containers")?, 2.0);
    let warnings = findings(&env, "warn")?;
    for part in [
        "(test/small/app) has no reserved CPUs",
        "(test/typo/app) has no reserved CPUs",
        r#"(test/other/app): annotation "berth.log/ap" names no container"#,
        "pod test/stock has the annotation berth.cores, but runs under another runtime",
        "default/plain has the annotation berth.cores, but runs under another runtime",
    ] {
        assert_contains(&warnings, part);
    }
    assert_eq!(warnings.matches("requests: ").count(), 5, "{warnings}");
    Ok(())
}

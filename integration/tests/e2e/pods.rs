//! Pods, through containerd's CRI.

use anyhow::{Context, Result};
use berth_integration::{CONTAINERDS, Options, Pod, Status, TestEnv, eventually};

use crate::differential::{OBSERVE, assert_same};
use crate::{IDLE, MASK, assert_contains};

fn test_env(containerd: &str) -> Result<TestEnv> {
    let env = TestEnv::with(Options { containerd, cri: true, ..Options::default() })?;
    env.import_image("k8s.io")?;
    Ok(env)
}

#[test]
fn a_pod_has_one_shim_and_keeps_its_cgroup_parent() -> Result<()> {
    for containerd in CONTAINERDS {
        let env = test_env(containerd)?;
        let pod = Pod::run(&env, "berth", "p", &[("berth.cores/app", "1")])?;
        let sidecar = pod.start("sidecar", 0, IDLE)?;
        let app = pod.start("app", 1, IDLE)?;
        assert_eq!(env.shims().len(), 1, "{containerd}");
        assert_eq!([app.probe(MASK, 30)?.ok()?, sidecar.probe(MASK, 30)?.ok()?], ["1", "0"]);
        let pause = env.processes().into_iter().find(|process| process.command == "sleep 86400");
        assert_eq!(pause.map(|pause| env.mask(pause.pid)).transpose()?.as_deref(), Some("0"));
        let parent = if env.systemd { "/kubepods.slice/kubepods-p.slice/" } else { "/kubepods/p/" };
        let cgroups = env.cgroups(app.pid()?)?;
        assert!(
            cgroups.iter().all(|cgroup| cgroup.starts_with(parent) && cgroup.contains(&app.id)),
            "{cgroups:?}"
        );

        // The shim outlives a container that ends before its pod.
        let job = pod.start("job", 0, "echo done; exit 3")?;
        assert_eq!((job.wait()?, job.log()?), (3, vec!["done".to_owned()]));
        assert_eq!(app.probe("echo served", 30)?.ok()?, "served");
        pod.remove()?;
        env.assert_clean()?;
    }
    Ok(())
}

#[test]
fn a_pods_container_reserves_no_more_than_it_requests() -> Result<()> {
    let env = test_env("containerd-2.1")?;
    let pod = Pod::run(&env, "berth", "p", &[("berth.cores", "1"), ("berth.cores/greedy", "1")])?;
    assert_eq!(pod.start("small", 0, IDLE)?.probe(MASK, 30)?.ok()?, "0-1");
    assert_contains(
        &Status::of(pod.start("greedy", 0, IDLE))?.message,
        "CPU request in its pod is 0",
    );
    assert_eq!(pod.start("big", 1, IDLE)?.probe(MASK, 30)?.ok()?, "1");
    Ok(())
}

#[test]
fn a_probe_that_leaves_a_background_child_answers_within_its_timeout() -> Result<()> {
    for containerd in CONTAINERDS {
        let env = test_env(containerd)?;
        let pod = Pod::run(&env, "berth", "p", &[])?;
        let timeout = (berth_integration::default_timeout().as_secs().div_ceil(30)).try_into()?;
        let result = pod.start("app", 0, IDLE)?.probe("sleep 600 & echo ok", timeout)?;
        assert_eq!((result.status, &*result.stdout), (0, "ok\n"), "{containerd}");
    }
    Ok(())
}

#[test]
#[cfg_attr(feature = "without-conda", ignore = "needs conda-forge's runc 1.4")]
fn a_pods_container_looks_the_same_from_inside_as_under_runc() -> Result<()> {
    let env = test_env("containerd-2.1")?;
    let view = |handler| {
        let pod = Pod::run(&env, handler, handler, &[])?;
        let app = pod.start("app", 0, &format!("{OBSERVE}; echo done; {IDLE}"))?;
        let init = eventually(|| {
            Some(app.log()?.join("\n")).filter(|log| log.ends_with("done")).context("no view yet")
        })?;
        let exec =
            app.probe(OBSERVE, berth_integration::default_timeout().as_secs().try_into()?)?.ok()?;
        pod.remove()?;
        anyhow::Ok([init, exec].join("\n"))
    };
    assert_same(&view("berth")?, &view("runc")?, "a pod");
    Ok(())
}

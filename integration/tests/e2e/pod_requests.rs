//! A pod holds no more CPUs than the scheduler counts for it, and its containers can share theirs.

use anyhow::Result;
use berth_integration::{Status, TestEnv, await_eq, eventually};
use serde_json::{Value, json};

use crate::adoption::pods_container;
use crate::{IDLE, MASK, assert_contains, findings, history, push};

const POD: [&str; 3] = ["kubepods", "burstable", "pod1"];

/// The container `name` of one pod, which requests `cpus` and has no cpuset.
fn container(env: &TestEnv, name: &str, cpus: u64, annotations: Value) -> Result<Value> {
    let mut spec = pods_container(env, name, &POD)?;
    spec["linux"]["resources"]["cpu"] = json!({"shares": (cpus * 1024).max(2)});
    spec["annotations"] = annotations;
    for (key, value) in
        [("container-type", "container"), ("container-name", name), ("sandbox-name", "p")]
    {
        spec["annotations"][format!("io.kubernetes.cri.{key}")] = value.into();
    }
    Ok(spec)
}

/// Gives the pod's cgroup a request and a limit, as kubelet does. The pod must have a container.
fn limit_pod(env: &TestEnv, request: u64, limit_percent: u64) -> Result<()> {
    let (shares, quota) = ((request * 1024).max(2), limit_percent * 1000);
    let weight = 1 + (shares - 2) * 9999 / 262_142;
    let dir = env.cgroup_dir("cpu", &format!("/{}", POD.join("/")));
    let set = format!(
        "systemctl set-property --runtime {}.slice CPUQuota={limit_percent}%",
        POD.join("-")
    );
    env.sh(&match (env.systemd, env.is_cgroup_v2()) {
        (true, true) => format!("{set} CPUWeight={weight}"),
        (true, false) => format!("{set} CPUShares={shares}"),
        (false, true) => format!("cd {dir}; echo {weight} >cpu.weight; echo {quota} >cpu.max"),
        (false, false) => {
            format!("cd {dir}; echo {shares} >cpu.shares; echo {quota} >cpu.cfs_quota_us")
        }
    })
    .map(drop)
}

#[test]
fn a_reservation_follows_a_resize_of_its_request_and_restarts_with_what_is_left() -> Result<()> {
    let env = TestEnv::new()?;
    let spec = |cpus| container(&env, "app", cpus, json!({"berth.cores/app": "1"}));
    let (shared, app) = (env.launch("shared", &env.spec(IDLE)?)?, env.launch("app", &spec(1)?)?);
    let request = |shares: u64| app.update(&json!({"cpu": {"shares": shares}}));
    let masks =
        || anyhow::Ok([env.mask(app.pid)?, env.mask(shared.pid)?, app.exec("echo $BERTH_CPUS")?]);
    request(2048)?;
    assert_eq!(masks()?, ["1", "0", "1"]);
    request(512)?;
    assert_eq!(masks()?, ["0-1", "0-1", ""]);
    assert_contains(&findings(&env, "warn")?, "CPU request in its pod is 0");
    request(1024)?;
    assert_eq!(masks()?, ["1", "0", "1"]);
    request(512)?;

    // A growth that cannot be met leaves the rest of the update to succeed.
    let rival = env.launch("rival", &crate::reserving(&env, IDLE)?)?;
    request(1024)?;
    assert_eq!(masks()?, ["0", "0", ""]);
    rival.remove().and(app.remove())?;
    let app = env.launch("app", &spec(0)?)?;
    assert_eq!(env.mask(app.pid)?, "0-1");
    app.update(&json!({"cpu": {"shares": 1024}}))?;
    app.kill(crate::SIGKILL).and(app.wait())?;
    assert_eq!(env.mask(shared.pid)?, "0-1");
    app.delete().and(shared.remove())
}

#[test]
#[ignore = "needs the guest: SMT and NUMA"]
fn a_pod_that_is_resized_from_four_cpus_to_one_keeps_one_of_them() -> Result<()> {
    let env = TestEnv::whole_guest()?;
    let app = env.launch("app", &container(&env, "app", 4, json!({"berth.cpuset": "4-7"}))?)?;
    for (cpus, mask) in [(1, "4"), (2, "4-5"), (8, "4-7")] {
        app.update(&json!({"cpu": {"shares": cpus * 1024}}))?;
        assert_eq!([env.mask(app.pid)?, app.exec(MASK)?], [mask; 2]);
    }
    await_eq(|| Ok(history(&env, "")?.len()), 4)
}

#[test]
fn containers_with_the_shares_of_their_pods_limit_reserve_only_its_request() -> Result<()> {
    let env = TestEnv::new()?;
    env.override_cores("system = ''")?;
    let spec = |name, key: &str, cores: &str| container(&env, name, 8, json!({key: cores}));
    let pause = env.launch("pause", &spec("pause", "other", "")?)?;
    limit_pod(&env, 1, 800)?;
    let refusal = Status::of(env.create("two", &spec("two", "berth.cores/two", "2")?))?;
    assert_contains(&refusal.message, "1 are left of the CPU request of the whole pod");
    let a = env.launch("a", &spec("a", "berth.cores", "1")?)?;
    let b = env.launch("b", &spec("b", "berth.cores", "1")?)?;
    assert_eq!(
        [env.mask(a.pid)? == env.mask(pause.pid)?, env.mask(b.pid)? == env.mask(pause.pid)?],
        [false, true]
    );
    assert_contains(
        &env.berth_json("ps b")?[0]["unmet"].to_string(),
        "0 are left of the CPU request",
    );
    Ok(())
}

#[test]
fn throttling_by_the_pods_quota_is_counted_and_doctor_says_what_to_change() -> Result<()> {
    let env = TestEnv::new()?;
    let spec = |name, cpus| container(&env, name, cpus, json!({"berth.cores/app": "1"}));
    let app = env.launch("app", &spec("app", 1)?)?;
    let sidecar = env.launch("sidecar", &spec("sidecar", 0)?)?;
    limit_pod(&env, 1, 300)?;
    assert!(!findings(&env, "warn")?.contains("quota"));
    limit_pod(&env, 1, 100)?;
    assert_contains(&findings(&env, "warn")?, "its pod's CPU limit of 1 will throttle it");

    // With less than one CPU it is throttled even on a busy host.
    limit_pod(&env, 1, 5)?;
    for task in [&app, &sidecar] {
        task.add_exec("spin", &task.process("while :; do :; done"), Default::default())?.start()?;
    }
    eventually(|| {
        env.berth("metrics | grep '^berth_cpu_throttled_seconds_total{id=\"app\".* [0-9.]*[1-9]'")?
            .ok()
    })?;
    assert_contains(&findings(&env, "warn")?, "has throttled it for");
    assert_contains(&env.berth("doctor")?.stdout, "remove the pod's CPU limit");
    Ok(())
}

#[test]
fn containers_of_one_pod_share_an_exclusive_set_and_no_other_pod_does() -> Result<()> {
    let env = TestEnv::new()?;
    let shared = env.launch("shared", &env.spec(IDLE)?)?;
    let of_kubelet = |id| pods_container(&env, id, &["kubepods", "pod2"]);
    let mut without_request = of_kubelet("b")?;
    without_request["linux"]["resources"]["cpu"]["shares"] = 2.into();
    let annotated = |id| container(&env, id, 1, json!({"berth.cpuset": "1"}));
    for specs in [[of_kubelet("a")?, without_request], [annotated("a")?, annotated("b")?]] {
        let (a, b) = (env.launch("a", &specs[0])?, env.launch("b", &specs[1])?);
        assert_eq!(
            [env.mask(a.pid)?, b.exec("echo $BERTH_CPUS")?, env.mask(shared.pid)?],
            ["1", "1", "0"]
        );
        assert_contains(&findings(&env, "ok")?, "are in one pod, and share CPUs 1");
        let mut other = annotated("c")?;
        other["linux"]["cgroupsPath"] =
            pods_container(&env, "c", &["kubepods", "pod3"])?["linux"]["cgroupsPath"].take();
        assert_contains(&Status::of(env.create("c", &other))?.message, "they are not free");
        a.remove()?;
        assert_eq!([env.mask(b.pid)?, env.mask(shared.pid)?], ["1", "0"]);
        b.remove()?;
        assert_eq!(env.mask(shared.pid)?, "0-1");
    }
    Ok(())
}

#[test]
fn a_dra_drivers_set_is_adopted_and_a_variable_alone_is_not() -> Result<()> {
    let env = TestEnv::new()?;
    let shared = env.launch("shared", &env.spec(IDLE)?)?;
    let is_adopted = |requested, variable: &str, cpuset: &str| {
        let mut spec = container(&env, "c", requested, json!({}))?;
        push(&mut spec["process"]["env"], format!("DRA_CPUSET_0f3c-1b9e={variable}").into());
        spec["linux"]["resources"]["cpu"]["cpus"] = cpuset.into();
        let task = env.launch("c", &spec)?;
        let mask = env.mask(shared.pid)?;
        task.remove().map(|()| mask == "0")
    };
    assert!(is_adopted(1, "1", "1")?);
    for (requested, variable, cpuset) in
        [(0, "1", "1"), (1, "1", ""), (2, "1", "0-1"), (1, "x", "1")]
    {
        assert!(!is_adopted(requested, variable, cpuset)?, "{requested} {variable} {cpuset}");
    }
    // Under pod-level resources, the shares may be those of the pod's limit.
    let _pause = env.launch("pause", &container(&env, "pause", 0, json!({}))?)?;
    limit_pod(&env, 0, 800)?;
    assert!(!is_adopted(8, "1", "1")?);
    let cdi = json!({"devices": [{"containerEdits": {"env": ["DRA_CPUSET_0f3c-1b9e=1"]}}]});
    env.write("/run/cdi/dra.cpu.json", cdi.to_string())?;
    assert!(is_adopted(0, "1", "1")?);
    Ok(())
}

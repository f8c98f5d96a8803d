//! CPUs that Nomad or kubelet has chosen become a reservation.

use anyhow::Result;
use berth_integration::{Status, TestEnv};
use serde_json::{Value, json};

use crate::{IDLE, MASK, assert_contains, cgroup_file, findings, push, reserving};

/// What Nomad's docker driver sends for a task with `resources.cores`.
pub fn nomad_task(env: &TestEnv, cpus: &str) -> Result<Value> {
    let mut spec = env.spec(IDLE)?;
    push(&mut spec["process"]["env"], "NOMAD_ALLOC_ID=0f3c".into());
    push(&mut spec["process"]["env"], "NOMAD_ALLOC_DIR=/alloc".into());
    env.sh("mkdir -p /run/nomad/0f3c/alloc")?;
    push(&mut spec["mounts"], crate::bind("/run/nomad/0f3c/alloc", "/alloc", &["rbind"]));
    push(&mut spec["process"]["env"], format!("NOMAD_CPU_CORES={cpus}").into());
    spec["linux"]["resources"]["cpu"]["cpus"] = cpus.into();
    Ok(spec)
}

/// What CRI sends for a container with one CPU under kubelet's static policy.
pub fn pods_container(env: &TestEnv, id: &str, parents: &[&str]) -> Result<Value> {
    let mut spec = env.spec(IDLE)?;
    spec["annotations"] = json!({"io.kubernetes.cri.container-type": "container"});
    spec["linux"]["resources"]["cpu"] = json!({"cpus": "1", "shares": 1024});
    spec["linux"]["cgroupsPath"] = match env.systemd {
        true => format!("{}.slice:cri-containerd:{id}", parents.join("-")),
        false => format!("/{}/{id}", parents.join("/")),
    }
    .into();
    Ok(spec)
}

#[test]
fn a_guaranteed_pods_cpu_is_adopted_and_a_burstable_pods_is_not() -> Result<()> {
    let env = TestEnv::new()?;
    let shared = env.launch("shared", &env.spec(IDLE)?)?;
    let burstable =
        env.launch("b", &pods_container(&env, "b", &["kubepods", "burstable", "pod1"])?)?;
    assert_eq!([env.mask(shared.pid)?, burstable.exec("echo $BERTH_CPUS")?], ["0-1", ""]);

    let guaranteed = env.create("g", &pods_container(&env, "g", &["kubepods", "pod2"])?)?;
    assert_eq!([env.mask(shared.pid)?, env.mask(guaranteed.pid)?], ["0", "1"]);
    assert_eq!(env.mask(burstable.pid)?, "0");
    env.await_log("default/b falls back to CPUs 0")?;
    guaranteed.start()?;
    assert_eq!(guaranteed.exec("echo $BERTH_CPUS")?, "1");
    // A set that is larger than the request is kubelet's pool, and not the container's own.
    guaranteed.update(&json!({"cpu": {"cpus": "0-1", "shares": 1024}}))?;
    assert_eq!([env.mask(shared.pid)?, env.mask(guaranteed.pid)?], ["0", "1"]);
    assert_contains(&env.cgroups(guaranteed.pid)?[0], "/kubepods");

    guaranteed.remove()?;
    assert_eq!([env.mask(shared.pid)?, env.mask(burstable.pid)?], ["0-1", "1"]);
    Ok(())
}

#[test]
fn a_nomad_task_may_take_a_system_cpu_but_not_a_reserved_one() -> Result<()> {
    let env = TestEnv::new()?;
    env.set_settings("max_reserved = 1")?;
    let owner = env.launch("owner", &reserving(&env, IDLE)?)?;
    let refusal = Status::of(env.create("task", &nomad_task(&env, "1")?))?.message;
    assert_contains(&refusal, "CPU 1 is reserved by default/owner");
    owner.remove()?;

    let shared = env.launch("shared", &env.spec(IDLE)?)?;
    let task = env.launch("task", &nomad_task(&env, "0")?)?;
    assert_eq!(env.cgroups(task.pid)?, [env.cgroup_of("reserved", "task")]);
    assert_eq!([env.mask(task.pid)?, env.mask(shared.pid)?], ["0", "1"]);

    // With every CPU adopted, old and new shared containers still run.
    let other = env.launch("other", &nomad_task(&env, "1")?)?;
    let late = env.launch("late", &env.spec(IDLE)?)?;
    assert_eq!([env.mask(shared.pid)?, env.mask(late.pid)?], ["0", "0"]);
    other.remove()?;
    assert_eq!([env.mask(shared.pid)?, env.mask(late.pid)?], ["1", "1"]);
    [task, shared, late].into_iter().try_for_each(|task| task.remove())?;
    env.assert_clean()
}

#[test]
fn an_update_moves_an_adopted_reservation_and_the_pool_with_it() -> Result<()> {
    let env = TestEnv::new()?;
    let shared = env.launch("shared", &env.spec(IDLE)?)?;
    let mut spec = nomad_task(&env, "1")?;
    spec["linux"]["resources"]["cpu"]["quota"] = 100_000.into();
    let task = env.launch("task", &spec)?;
    let is_limited = || {
        let file = if env.is_cgroup_v2() { "cpu.max" } else { "cpu.cfs_quota_us" };
        anyhow::Ok(cgroup_file(&env, "reserved", "task", file)?.starts_with("100000"))
    };
    let move_to = |cpus| task.update(&json!({"cpu": {"cpus": cpus}}));
    assert!(!is_limited()?);

    move_to("0")?;
    assert_eq!(
        [env.mask(task.pid)?, task.exec(&format!("{MASK}; echo $BERTH_CPUS"))?],
        ["0", "0\n0"]
    );
    assert_eq!((env.mask(shared.pid)?, env.shim_masks()?), ("1".into(), vec!["1".into()]));
    move_to("0-1")?;
    assert!(is_limited()?, "one CPU's quota limits two");
    move_to("0")?;
    assert!(!is_limited()?);

    shared.remove()?;
    let owner = env.launch("owner", &reserving(&env, IDLE)?)?;
    assert_contains(&Status::of(move_to("1"))?.message, "CPU 1 is reserved by default/owner");
    assert_eq!([env.mask(task.pid)?, env.mask(owner.pid)?], ["0", "1"]);
    Ok(())
}

#[test]
fn a_cpu_is_handed_over_while_its_last_owner_is_still_stopping() -> Result<()> {
    let env = TestEnv::new()?;
    let shared = env.launch("shared", &env.spec(IDLE)?)?;
    let in_pod = |id| pods_container(&env, id, &["kubepods", &format!("pod{id}")]);
    let (kubelets, nomads) = ([in_pod("old")?, in_pod("new")?], nomad_task(&env, "1")?);
    for ([old, new], of_another) in
        [(kubelets.clone(), &nomads), ([nomads.clone(), nomads.clone()], &in_pod("c")?)]
    {
        let (old, new) = (env.launch("old", &old)?, env.launch("new", &new)?);
        assert_eq!([env.mask(new.pid)?, env.mask(shared.pid)?], ["1", "0"]);
        assert_contains(&findings(&env, "warn")?, "both given CPUs 1 by their container manager");
        assert_contains(&Status::of(env.create("c", of_another))?.message, "they are not free");
        old.remove()?;
        assert_eq!([env.mask(new.pid)?, env.mask(shared.pid)?], ["1", "0"]);
        new.remove()?;
        assert_eq!(env.mask(shared.pid)?, "0-1");
    }

    let old = env.launch("old", &nomads)?;
    let moved = env.launch("moved", &nomad_task(&env, "0")?)?;
    moved.update(&json!({"cpu": {"cpus": "1"}}))?;
    old.remove()?;
    assert_eq!([env.mask(moved.pid)?, env.mask(shared.pid)?], ["1", "0"]);
    moved.remove().and(shared.remove()).and(env.assert_clean())
}

#[test]
fn an_image_with_nomads_variables_is_not_mistaken_for_a_nomad_task() -> Result<()> {
    let env = TestEnv::new()?;
    let neighbour = env.launch("web", &env.spec(IDLE)?)?;
    let mut spec = nomad_task(&env, "0")?;
    spec["mounts"].as_array_mut().and_then(Vec::pop);
    let task = env.launch("c", &spec)?;
    assert_eq!([env.mask(task.pid)?, env.mask(neighbour.pid)?], ["0", "0-1"]);
    assert_eq!(env.ledger("reserved"), [""; 0]);
    assert_eq!(env.cgroups(task.pid)?, [env.cgroup_of("shared", "c")]);
    Ok(())
}

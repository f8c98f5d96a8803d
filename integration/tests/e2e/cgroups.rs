//! What is particular to cgroup v2 and to the systemd driver.

use std::os::unix::net::UnixListener;
use std::time::Duration;

use anyhow::{Context, Result};
use berth_integration::{Events, Io, Options, Status, TestEnv, await_eq, with_deadline};
use serde_json::{Value, json};

use crate::{IDLE, MEMORY_HOG, assert_contains, cgroup_file, limited, push, reserving};

#[test]
#[ignore = "needs systemd"]
fn a_reload_of_systemd_changes_no_limit_and_no_cpuset() -> Result<()> {
    let env = TestEnv::with(Options { systemd: true, ..Options::default() })?;
    let mut spec = env.spec(IDLE)?;
    let resources = &mut spec["linux"]["resources"];
    resources["memory"] = json!({"limit": 32 << 20, "swap": 32 << 20});
    resources["cpu"] = json!({"shares": 512, "quota": 33_000, "period": 100_000});
    resources["pids"] = json!({"limit": 20});
    let (files, expected) = if env.is_cgroup_v2() {
        resources["unified"] = json!({"memory.high": "30M", "memory.oom.group": "1"});
        let files = "cpuset.cpus cpu.weight cpu.max memory.max memory.swap.max memory.high memory.oom.group pids.max";
        (files, "0 59 50000 100000 33554432 0 31457280 1 30")
    } else {
        let files = "cpuset.cpus cpu.shares cpu.cfs_quota_us memory.limit_in_bytes memory.memsw.limit_in_bytes pids.max";
        (files, "0 512 50000 33554432 33554432 30")
    };
    let task = env.launch("c", &spec)?;
    task.update(&json!({"cpu": {"quota": 50_000}, "pids": {"limit": 30}}))?;
    let owner = env.launch("owner", &reserving(&env, IDLE)?)?;
    let limits = || values_of(&env, files);
    assert_eq!(limits()?, expected);

    // Setting a property makes systemd write the unit's files before it answers.
    env.sh("systemctl daemon-reload; for id in c owner; do systemctl set-property --runtime test-default--$id.scope IPAccounting=no; done")?;
    assert_eq!(limits()?, expected);
    assert_eq!(env.mask(owner.pid)?, "1");
    assert_eq!(
        task.exec(
            "mknod /dev/kmsg c 1 11; (: >/dev/kmsg) 2>&- || echo denied >/dev/stdout; : >/dev/null"
        )?,
        "denied"
    );
    owner.remove()?;
    assert_eq!(env.mask(task.pid)?, "0-1");
    task.remove()?;
    assert_eq!(env.sh("systemctl list-units --all --no-legend 'test-*'")?, "");
    env.assert_clean()
}

#[test]
#[ignore = "needs systemd"]
fn device_rules_under_systemd_hold_throughout_and_after_updates() -> Result<()> {
    let env = TestEnv::with(Options { systemd: true, ..Options::default() })?;
    let script = "for n in 229 237; do mknod /dev/$n c 10 $n; done; echo ready; while :; do true </dev/229 || echo lost; done";
    let mut spec = env.spec(script)?;
    spec["linux"]["resources"]["pids"] = json!({"limit": 20});
    // systemd's `DeviceAllow=` cannot express this rule (systemd.resource-control(5)).
    let rule = json!({"allow": true, "type": "c", "minor": 229, "access": "r"});
    push(&mut spec["linux"]["resources"]["devices"], rule);
    let task = env.launch("c", &spec)?;
    task.await_output("ready")?;
    (21..41).try_for_each(|limit| task.update(&json!({"pids": {"limit": limit}})))?;
    assert_contains(&task.exec("(true </dev/237) 2>&1 || true")?, "not permitted");
    assert_eq!(task.output()?, "ready\n");

    // A worker dies while it has the container frozen and waits for systemd.
    if !env.is_cgroup_v2() {
        let state = || cgroup_file(&env, "shared", "c", "freezer.state");
        env.sh("mv /run/systemd/private /run/systemd/real")?;
        let _silent = UnixListener::bind(env.path("/run/systemd/private"))?;
        let update = || task.update(&json!({"pids": {"limit": 50}}));
        assert!(with_deadline(Duration::from_millis(500), update).is_err());
        await_eq(state, "FROZEN")?;
        let worker = env.shim_processes().into_iter().find(|it| it.command.ends_with(" worker"));
        env.kill("KILL", worker.context("no worker")?.pid)?;
        await_eq(state, "THAWED")?;
        env.sh("mv /run/systemd/real /run/systemd/private")?;
    }
    task.remove().and_then(|()| env.assert_clean())
}

#[test]
#[ignore = "needs the guest: cgroup v2 and systemd"]
fn an_update_that_systemd_would_revert_gets_a_warning() -> Result<()> {
    let env = TestEnv::with(Options { systemd: true, ..Options::default() })?;
    let task = env.launch("c", &env.spec(IDLE)?)?;
    [1, 0].iter().try_for_each(|idle| task.update(&json!({"cpu": {"idle": idle}})))?;
    task.update(&json!({"pids": {"limit": 30}, "unified": {"memory.oom.group": "0"}}))?;
    assert_eq!(cgroup_file(&env, "shared", "c", "cpu.idle")?, "0");
    task.update(&json!({"unified": {"memory.oom.group": "1"}}))?;
    env.await_log("systemd will undo the change of memory.oom.group")
}

#[test]
#[ignore = "needs the guest: cgroup v2 and systemd"]
fn a_call_to_systemd_resets_no_limit_under_either_engine() -> Result<()> {
    for engine in ["native", "runc"] {
        let env = TestEnv::with(Options { systemd: true, engine, ..Options::default() })?;
        let mut spec = with_writable_cgroups(env.spec(IDLE)?);
        let resources = &mut spec["linux"]["resources"];
        (resources["blockIO"], resources["pids"]) = (json!({"weight": 500}), json!({"limit": -1}));
        resources["unified"] = json!({"memory.oom.group": "1", "pids.max": "100"});
        let task = env.launch("c", &spec)?;
        env.launch("owner", &reserving(&env, IDLE)?)?.remove()?;
        task.update(&json!({"unified": {"cpu.weight.nice": "5", "memory.high": "1G"}}))?;
        let files = "memory.oom.group io.weight pids.max cpu.weight.nice";
        assert_eq!(values_of(&env, files)?, "1 default 4950 100 5", "{engine}");
    }
    Ok(())
}

#[test]
#[ignore = "needs the guest: cgroup v2 and systemd"]
fn an_update_that_the_kernel_or_systemd_fails_is_undone_whole() -> Result<()> {
    let env = TestEnv::with(Options { systemd: true, ..Options::default() })?;
    let mut spec = env.spec(IDLE)?;
    spec["linux"]["resources"]["cpu"] = json!({"shares": 512});
    let task = env.launch("c", &spec)?;
    let files = "cpu.idle cpu.weight cpuset.mems.effective memory.max";
    let mut update = json!({"cpu": {"idle": 1, "mems": "1"}, "memory": {"limit": 64 << 20}});

    env.sh("mv /run/systemd/private /run/systemd/away")?;
    assert_contains(&Status::of(task.update(&update))?.message, "systemd");
    env.sh("mv /run/systemd/away /run/systemd/private")?;
    assert_eq!(values_of(&env, files)?, "0 59 0-1 max");

    update["unified"] = json!({"memory.high": "much"});
    assert_contains(&Status::of(task.update(&update))?.message, "memory.high");
    assert_eq!(values_of(&env, files)?, "0 59 0-1 max");
    Ok(())
}

#[test]
#[ignore = "needs the guest: cgroup v2 and systemd"]
fn an_oom_kill_in_a_child_cgroup_leaves_the_rest_of_an_oom_group_running() -> Result<()> {
    let env = TestEnv::with(Options { systemd: true, ..Options::default() })?;
    let script = format!(
        "cd /sys/fs/cgroup; mkdir init job; echo 0 >init/cgroup.procs; echo +memory >cgroup.subtree_control
        echo 8M >job/memory.max; (echo 0 >job/cgroup.procs; exec {MEMORY_HOG}); echo job $?; {IDLE}"
    );
    let mut spec = with_writable_cgroups(env.spec(&script)?);
    spec["linux"]["resources"]["unified"] = json!({"memory.oom.group": "1"});
    let task = env.launch("c", &spec)?;
    task.await_output("job 137")?;
    // systemd has seen the kill by the time that it answers.
    let state = env.sh("systemctl show --value -p SubState test-default--c.scope")?;
    assert_eq!([state, task.exec("echo runs")?], ["running", "runs"]);
    Ok(())
}

fn with_writable_cgroups(mut spec: Value) -> Value {
    push(
        &mut spec["mounts"],
        json!({"type": "cgroup", "source": "cgroup", "destination": "/sys/fs/cgroup", "options": ["rw"]}),
    );
    push(&mut spec["linux"]["namespaces"], json!({"type": "cgroup"}));
    spec
}

/// The values of `files` in the cgroup of the shared container `c`.
fn values_of(env: &TestEnv, files: &str) -> Result<String> {
    let values = files.split(' ').map(|file| cgroup_file(env, "shared", "c", file));
    Ok(values.collect::<Result<Vec<_>>>()?.join(" "))
}

#[test]
fn a_scope_without_systemd_is_refused() -> Result<()> {
    let env = TestEnv::with(Options { systemd: false, engine: "native", ..Options::default() })?;
    let mut spec = reserving(&env, IDLE)?;
    spec["linux"]["cgroupsPath"] = "system.slice:test:c".into();
    assert_contains(&Status::of(env.create("c", &spec))?.message, "for the systemd driver");
    env.assert_clean()
}

#[test]
#[ignore = "needs the guest: cgroup v2"]
fn an_exec_follows_init_into_its_child_cgroup_and_all_of_it_is_removed() -> Result<()> {
    let env = TestEnv::new()?;
    let script = "cd /sys/fs/cgroup; mkdir -p init other/deep; echo 0 >init/cgroup.procs; echo +memory >cgroup.subtree_control; echo ready";
    let spec = with_writable_cgroups(env.spec(&format!("{script}; {IDLE}"))?);
    let task = env.launch("c", &spec)?;
    task.await_output("ready")?;
    assert_eq!(task.exec("cat /proc/self/cgroup")?, "0::/init");
    task.remove()?;
    env.assert_clean()
}

#[test]
#[ignore = "needs the guest: cgroup v2"]
fn io_huge_page_and_unified_limits_reach_the_kernel() -> Result<()> {
    let env = TestEnv::new()?;
    let disk = env.read("/sys/block/vda/dev")?.trim().to_owned();
    let major: u32 = disk.trim_end_matches(":0").parse()?;
    let mut spec = env.spec(IDLE)?;
    let resources = &mut spec["linux"]["resources"];
    resources["blockIO"] = json!({"weight": 500, "throttleReadBpsDevice": [{"major": major, "minor": 0, "rate": 1 << 20}]});
    resources["hugepageLimits"] = json!([{"pageSize": "2MB", "limit": 4 << 20}]);
    resources["memory"] = json!({"reservation": 8 << 20});
    resources["cpu"] = json!({"mems": "1", "quota": 50_000, "burst": 1000});
    resources["unified"] = json!({"cgroup.max.depth": "3"});
    let task = env.launch("c", &spec)?;
    let dir = env.cgroup_dir("", &env.cgroup_of("shared", "c"));
    let files = env.sh(&format!("cd {dir}; cat io.weight io.max hugetlb.2MB.max memory.low cpuset.mems cpu.max.burst cgroup.max.depth"))?;
    assert_eq!(
        files,
        format!(
            "default 4950\n{disk} rbps=1048576 wbps=max riops=max wiops=max\n4194304\n8388608\n1\n1000\n3"
        )
    );
    assert_contains(
        &Status::of(task.update(&json!({"unified": {"cpuset.cpus": "0"}})))?.message,
        "berth's to set",
    );
    Ok(())
}

#[test]
fn thirty_idle_containers_take_no_inotify_instance_and_an_oom_kill_is_still_seen() -> Result<()> {
    let env = TestEnv::new()?;
    let spec = limited(&env, IDLE, 16)?;
    let tasks =
        (0..30).map(|index| env.launch(&format!("c{index}"), &spec)).collect::<Result<Vec<_>>>()?;
    let shims: Vec<_> = env.shims().iter().map(|shim| format!("/proc/{}/fd/*", shim.pid)).collect();
    let held = env.run(&["sh", "-c", &format!("readlink {}", shims.join(" "))])?.stdout;
    assert!(shims.len() == 30 && held.contains("eventpoll") && !held.contains("inotify"), "{held}");

    let mut events = Events::subscribe(&env)?;
    let memory_hog =
        tasks[17].process("dd if=/dev/zero of=/dev/null bs=64M count=1; exec sleep 600");
    tasks[17].add_exec("e", &memory_hog, Io::default())?.start()?;
    assert!(events.until("oom")?.iter().all(|event| !event.starts_with("exit c")));
    Ok(())
}

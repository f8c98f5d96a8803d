//! Whatever a container does to its own cgroups, others are unaffected and it can be removed.

use std::fs::File;

use anyhow::Result;
use berth_integration::{BERTH, Code, Options, Status, Task, TestEnv, await_eq};
use rustix::fs::{Mode, OFlags, mkdirat, openat};

use crate::{IDLE, MASK, assert_contains, reserving, within};

/// Nests `depth` cgroups called `name` in a container's own, and moves its init to the last.
fn nest(env: &TestEnv, task: &Task<'_>, class: &str, name: &str, depth: usize) -> Result<()> {
    let top = env.cgroup_dir("cpuset", &env.cgroup_of(class, &task.id));
    if !env.is_cgroup_v2() {
        env.write(format!("{top}/cgroup.clone_children"), "1")?;
    }
    let mut dir = File::open(env.path(top))?;
    for _ in 0..depth {
        mkdirat(&dir, name, Mode::RWXU)?;
        dir = openat(&dir, name, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?.into();
    }
    let procs = openat(&dir, "cgroup.procs", OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
    // The pid is one of the sandbox, so the write comes from there.
    let moved = env.command(["echo", &task.pid.to_string()]).stdout(procs).status()?;
    anyhow::ensure!(moved.success(), "init was not moved");
    Ok(())
}

fn beside_nested_cgroups(env: &TestEnv, name: &str, depth: usize) -> Result<()> {
    let nested = env.launch("nested", &env.spec(IDLE)?)?;
    nest(env, &nested, "shared", name, depth)?;
    assert_eq!(within(3, || env.run_spec(BERTH, &env.spec(MASK)?))?.ok()?, "0-1");
    let owner = within(3, || env.launch("owner", &reserving(env, IDLE)?))?;
    assert_eq!([env.mask(nested.pid)?, env.mask(owner.pid)?], ["0", "1"]);
    assert_eq!(nested.pids()?, [nested.pid]);
    assert_eq!(env.berth("doctor")?.status, 0);

    nest(env, &owner, "reserved", name, depth)?;
    owner.remove()?;
    await_eq(|| env.mask(nested.pid), "0-1")?;
    nested.remove().and_then(|()| env.assert_clean())
}

#[test]
fn cgroups_past_path_max_affect_nobody_and_are_removed() -> Result<()> {
    beside_nested_cgroups(&TestEnv::new()?, &"n".repeat(200), 25)
}

#[test]
#[ignore = "needs the guest: the kernel's work on such a tree slows the whole host"]
fn cgroups_2500_deep_affect_nobody_and_are_removed() -> Result<()> {
    berth_integration::require_guest()?;
    beside_nested_cgroups(&TestEnv::new()?, "n", 2500)
}

fn freeze(env: &TestEnv, dir: &str) -> Result<()> {
    match env.is_cgroup_v2() {
        true => env.write(format!("{dir}/cgroup.freeze"), "1"),
        false => env.write(format!("{dir}/freezer.state"), "FROZEN"),
    }
}

#[test]
fn a_container_that_has_frozen_a_child_cgroup_is_killed_and_its_cpus_come_back() -> Result<()> {
    let env = TestEnv::new()?;
    let shared = env.launch("shared", &env.spec(IDLE)?)?;
    let owner = env.launch("owner", &reserving(&env, IDLE)?)?;
    let child = format!("{}/a", env.cgroup_dir("freezer", &env.cgroup_of("reserved", "owner")));
    env.sh(&format!("mkdir -p {child}/b; echo {} >{child}/b/cgroup.procs", owner.pid))?;
    freeze(&env, &child)?;
    owner.remove()?;
    assert_eq!(env.mask(shared.pid)?, "0-1");
    shared.remove().and_then(|()| env.assert_clean())
}

#[test]
fn a_create_in_a_frozen_cgroup_or_below_one_is_refused_at_once() -> Result<()> {
    let env = TestEnv::with(Options { systemd: false, ..Options::default() })?;
    let dir = env.cgroup_dir("freezer", "/frozen");
    env.sh(&format!("mkdir {dir}")).and_then(|_| freeze(&env, &dir))?;
    for path in ["/frozen", "/frozen/below"] {
        let mut spec = env.spec(IDLE)?;
        spec["linux"]["cgroupsPath"] = path.into();
        let Status { code, message } = within(3, || Status::of(env.create("c", &spec)))?;
        assert_eq!(code, Code::FAILED_PRECONDITION);
        assert_contains(&message, "cgroup /frozen is frozen");
    }
    env.assert_clean()
}

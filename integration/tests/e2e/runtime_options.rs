//! runc's runtime options do under berth what they do under the stock shim.

use anyhow::Result;
use berth_integration::{BERTH, Io, RUNC, RuncOptions, Status, TestEnv};
use serde_json::Value;

use crate::{IDLE, MASK, assert_contains, reserving};

fn with(change: impl FnOnce(&mut RuncOptions)) -> Io {
    let mut io = Io::to_file();
    change(&mut io.options);
    io
}

#[test]
fn shim_cgroup_holds_the_shim_and_not_the_container() -> Result<()> {
    let env = TestEnv::new()?;
    let dir = env.cgroup_dir("memory", "/shims");
    env.sh(&format!("mkdir {dir}"))?;
    let io = |path: &str| with(|options| options.shim_cgroup = path.into());
    for runtime in [BERTH, RUNC] {
        let task = env.create_with(runtime, "c", &env.spec(IDLE)?, io("/shims"))?;
        task.start()?;
        let shim = env.status(task.pid, "PPid")?;
        assert_eq!(env.sh(&format!("cat {dir}/cgroup.procs"))?, shim, "{runtime}");
        assert_eq!(task.exec("echo runs")?, "runs");
        task.remove()?;
        env.assert_clean()?;
    }
    let refused = env.create_with(BERTH, "c", &env.spec(IDLE)?, io("/missing"));
    assert_contains(&Status::of(refused)?.message, "ShimCgroup: cgroup /missing does not exist");
    env.assert_clean()
}

#[test]
fn no_new_keyring_keeps_containerds_keyring_for_init_and_execs() -> Result<()> {
    const SHOW: &str = "berth-probe | grep keyring";
    let env = TestEnv::new()?;
    let mut spec = env.spec(&format!("{SHOW}; {IDLE}"))?;
    spec["linux"]["seccomp"] = Value::Null;
    let keyrings = |runtime, is_set| {
        let io = with(|options| options.no_new_keyring = is_set);
        let task = env.create_with(runtime, "c", &spec, io)?;
        task.start()?;
        task.await_output("\n")?;
        let seen = [task.output()?.trim().to_owned(), task.exec(SHOW)?];
        task.remove().map(|()| seen)
    };
    assert_eq!(keyrings(BERTH, true)?, keyrings(RUNC, true)?);
    assert_ne!(keyrings(BERTH, true)?, keyrings(BERTH, false)?);
    Ok(())
}

#[test]
fn no_pivot_root_is_delegated_and_gives_the_stock_shims_mounts() -> Result<()> {
    let env = TestEnv::new()?;
    let mounts = |runtime| {
        let io = with(|options| options.no_pivot_root = true);
        let task = env.create_with(runtime, "c", &env.spec(IDLE)?, io)?;
        task.start()?;
        let seen = task.exec("cut -d' ' -f5 /proc/self/mountinfo | sort")?;
        let is_delegated = env.list("/run/berth/runtime/default") == ["c"];
        task.remove().map(|()| (seen, is_delegated))
    };
    assert_eq!(mounts(BERTH)?, (mounts(RUNC)?.0, true));
    env.assert_clean()
}

#[test]
fn binary_name_gets_every_command_with_the_injected_spec_and_the_given_root() -> Result<()> {
    let env = TestEnv::new()?;
    env.write("/run/wrapper", "#!/bin/sh\necho \"$@\" >>/run/calls; exec runc \"$@\"")?;
    env.sh("chmod +x /run/wrapper")?;
    let io = with(|options| {
        (options.binary_name, options.root) = ("/run/wrapper".into(), "/run/own".into());
        options.no_pivot_root = true;
    });
    let task = env.create_with(BERTH, "c", &reserving(&env, IDLE)?, io)?;
    task.start()?;
    assert_eq!(task.exec(MASK)?, "1");
    assert_eq!(env.sh("runc --root /run/own/default list -q")?, "c");
    task.remove()?;
    let calls = env.sh("grep -Eow 'create|start|exec|delete|--no-pivot' /run/calls")?;
    assert_eq!(calls, "create\n--no-pivot\nstart\nexec\ndelete");
    env.assert_clean()
}

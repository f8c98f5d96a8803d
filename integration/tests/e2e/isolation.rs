//! `berth.isolation=host`: CPUs that are taken from every process on the host.

use std::process::{Child, Command};

use anyhow::{Context, Result, ensure};
use berth_integration::{Code, Events, Io, RUNC, Status, TestEnv, eventually};
use serde_json::{Value, json};

use crate::{IDLE, MASK, SIGKILL, annotated, assert_contains, findings};

/// A busy loop outside the sandbox.
struct HostLoop(Child);

impl HostLoop {
    fn start_on(cpu: &str) -> Result<Self> {
        // It is on that CPU when it is allowed all the others again.
        let script = "taskset -pc 0-7 $$ >/dev/null; while :; do :; done";
        let busy = Self(Command::new("taskset").args(["-c", cpu, "sh", "-c", script]).spawn()?);
        busy.await_mask("0-7")?;
        Ok(busy)
    }

    fn mask(&self) -> Result<String> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.0.id()))?;
        let mask = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
        Ok(mask.context("no mask")?.trim().to_owned())
    }

    fn await_mask(&self, mask: &str) -> Result<()> {
        eventually(|| {
            ensure!(self.mask()? == mask, "the loop has CPUs {}", self.mask()?);
            Ok(())
        })
    }

    fn cpu(&self) -> Result<u32> {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.0.id()))?;
        Ok(stat.split(' ').nth(38).context("no processor")?.parse()?)
    }
}

impl Drop for HostLoop {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn test_env() -> Result<TestEnv> {
    let env = TestEnv::whole_guest()?;
    env.set_settings("allow_host_isolation = true")?;
    env.allow_partitions("1-7")?;
    Ok(env)
}

fn isolated(env: &TestEnv, keys: &[(&str, &str)]) -> Result<Value> {
    annotated(env, IDLE, &[keys, &[("berth.isolation", "host")]].concat())
}

#[track_caller]
fn assert_no_exclusive_cpus(env: &TestEnv) -> Result<()> {
    let marks =
        env.sh("find /sys/fs/cgroup -mindepth 2 -name cpuset.cpus.exclusive -exec cat {} +")?;
    assert_eq!(marks, "");
    Ok(())
}

#[test]
#[ignore = "needs the guest: it takes CPUs from the host"]
fn a_host_loop_and_a_runc_container_are_moved_off_and_come_back() -> Result<()> {
    let env = test_env()?;
    let busy = HostLoop::start_on("4")?;
    let foreign = env.create_with(RUNC, "foreign", &env.spec(IDLE)?, Io::to_file())?;
    foreign.start()?;
    let masks = || anyhow::Ok([busy.mask()?, env.mask(foreign.pid)?]);
    assert_eq!(masks()?, ["0-7", "0-7"]);

    let owner = env.create("owner", &isolated(&env, &[("berth.cpuset", "4-5")])?)?;
    assert_eq!(masks()?, ["0-3,6-7", "0-3,6-7"]);
    assert!(![4, 5].contains(&busy.cpu()?));
    owner.start()?;
    if env.systemd {
        env.sh("systemctl daemon-reload")?;
    }
    assert_eq!([env.mask(owner.pid)?, owner.exec(MASK)?], ["4-5", "4-5"]);

    // Containers that start meanwhile see fewer CPUs, and must get the rest back afterwards.
    let shared = env.launch("shared", &env.spec(IDLE)?)?;
    let mut spec = env.spec(IDLE)?;
    spec["linux"]["resources"]["cpu"] = json!({"cpus": "3-4"});
    let pinned = env.launch("pinned", &spec)?;
    assert_eq!(
        [env.mask(shared.pid)?, env.mask(pinned.pid)?, busy.mask()?],
        ["0-3,6-7", "3", "0-3,6-7"]
    );

    owner.kill(SIGKILL)?;
    owner.wait()?;
    assert_eq!(masks()?, ["0-7", "0-7"]);
    assert_eq!([env.mask(shared.pid)?, env.mask(pinned.pid)?], ["0-7", "3-4"]);
    assert_eq!(env.shim_masks()?, ["0-7"]);
    assert_no_exclusive_cpus(&env)
}

#[test]
#[ignore = "needs the guest: it takes CPUs from the host"]
fn partitions_hold_idle_siblings_and_end_one_by_one_even_with_a_killed_shim() -> Result<()> {
    let env = test_env()?;
    let busy = HostLoop::start_on("3")?;
    let keys = [("berth.cores", "2"), ("berth.smt", "off"), ("berth.exec-cpus", "first")];
    let first = env.launch("first", &isolated(&env, &keys)?)?;
    assert_eq!([env.mask(first.pid)?, first.exec(MASK)?, busy.mask()?], ["4,6", "4", "0-3"]);
    let spec = isolated(&env, &[("berth.cores", "2")])?;
    let second = env.launch("second", &spec)?;
    assert_eq!([env.mask(second.pid)?, busy.mask()?], ["2-3", "0-1"]);

    let mut events = Events::subscribe(&env)?;
    env.kill("KILL", env.status(first.pid, "PPid")?.parse()?)?;
    events.until("exit first")?;
    assert_eq!([env.mask(second.pid)?, busy.mask()?], ["2-3", "0-1,4-7"]);
    second.remove()?;
    for _ in 0..3 {
        let again = env.launch("second", &spec)?;
        assert_eq!(busy.mask()?, "0-1,4-7");
        again.remove()?;
    }
    assert_eq!(busy.mask()?, "0-7");
    assert_no_exclusive_cpus(&env)?;
    env.assert_clean()
}

#[test]
#[ignore = "needs the guest: it takes CPUs from the host"]
fn a_partition_is_dissolved_while_two_share_a_hold_and_the_survivor_gets_it_back() -> Result<()> {
    let env = test_env()?;
    let (busy, web) = (HostLoop::start_on("2")?, env.launch("web", &env.spec(IDLE)?)?);
    let spec =
        isolated(&env, &[("berth.cpuset", "2"), ("berth.smt", "off"), ("berth.hold", "db")])?;
    let masks = |pid| anyhow::Ok([env.mask(pid)?, env.mask(web.pid)?, busy.mask()?]);
    let old = env.launch("old", &spec)?;
    assert_eq!(masks(old.pid)?, ["2", "0-1,4-7", "0-1,4-7"]);
    let new = env.launch("new", &spec)?;
    assert_eq!([masks(old.pid)?, masks(new.pid)?], [["2", "0-1,4-7", "0-7"]; 2]);
    assert_contains(
        &findings(&env, "warn")?,
        "share CPUs 2-3, which are open to the host meanwhile",
    );

    // It has not been deleted, so under cgroupfs its cgroup is still there.
    old.kill(SIGKILL).and_then(|()| old.wait())?;
    assert_eq!(masks(new.pid)?, ["2", "0-1,4-7", "0-1,4-7"]);
    old.delete().and(new.remove())?;
    assert_eq!([env.mask(web.pid)?, busy.mask()?], ["0-7", "0-7"]);
    assert_no_exclusive_cpus(&env)
}

#[test]
#[ignore = "needs the guest: it takes CPUs from the host"]
fn a_resize_moves_the_neighbours_the_partition_and_the_memory() -> Result<()> {
    let env = test_env()?;
    let (busy, web) = (HostLoop::start_on("4")?, env.launch("web", &env.spec(IDLE)?)?);
    let db = env.launch("db", &isolated(&env, &[("berth.cpuset", "5")])?)?;
    for (keys, cpus, others, mems) in [
        ("cores=2", "4-5", "0-3,6-7", "0-1"),
        ("smt=off numa=require", "4,6", "0-3", "1"),
        ("cores=1 numa=0", "2", "0-1,4-7", "0"),
        ("cores=0", "0-7", "0-7", "0-1"),
    ] {
        env.berth(&format!("resize db {keys}"))?.ok()?;
        if env.systemd {
            env.sh("systemctl daemon-reload")?;
        }
        let found = [
            env.mask(db.pid)?,
            env.mask(web.pid)?,
            busy.mask()?,
            env.status(db.pid, "Mems_allowed_list")?,
        ];
        assert_eq!(found, [cpus, others, others, mems], "{keys}");
    }
    assert_no_exclusive_cpus(&env)?;
    db.remove().and(web.remove()).and(env.assert_clean())
}

#[test]
#[ignore = "needs the guest with Linux 6.1"]
fn on_an_old_kernel_it_is_refused_with_the_reason_and_nothing_has_moved() -> Result<()> {
    let env = TestEnv::whole_guest()?;
    env.set_settings("allow_host_isolation = true")?;
    assert_contains(&findings(&env, "warn")?, "it needs Linux 6.7 or later");
    for isolation in ["host", "quiet"] {
        let spec = annotated(&env, IDLE, &[("berth.cores", "1"), ("berth.isolation", isolation)])?;
        let refusal = Status::of(env.create("c", &spec))?;
        assert_eq!(refusal.code, Code::FAILED_PRECONDITION);
        assert_contains(&refusal.message, "it needs Linux 6.7 or later");
    }
    assert!(!crate::history(&env, "")?.iter().any(|event| event.starts_with("reserved")));
    env.assert_clean()
}

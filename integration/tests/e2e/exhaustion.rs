//! A shim that runs out of descriptors, pids or disk fails the call, and nothing else.

use anyhow::{Result, bail};
use berth_integration::{BERTH, Events, Io, TestEnv, await_eq};

use crate::{GROUP, IDLE, MASK, annotated, reserving, soak_iterations};

/// More descriptors, pids or pages than any call needs.
const MAX_HEADROOM: usize = 100;

/// Tries an exec and a create in one shim under a rising limit, until both succeed. `limit` gets
/// the shim's pid and the headroom to allow, or `None` to remove the limit.
fn under_rising_limit(
    env: &TestEnv,
    limit: impl Fn(u32, Option<usize>) -> Result<()>,
) -> Result<()> {
    let member = env.launch("member", &annotated(env, IDLE, &[GROUP])?)?;
    let (shim, baseline) = (env.shims()[0].pid, env.container_resources()?);
    let (idle_descriptors, spec) =
        (env.descriptors(shim), annotated(env, IDLE, &[GROUP, ("berth.cores", "1")])?);
    let suffices = |headroom| {
        let id = format!("c{headroom}");
        limit(shim, Some(headroom))?;
        let (exec, created) = (member.exec("echo ran"), env.launch(&id, &spec));
        limit(shim, None)?;
        println!(
            "{headroom}: {:?}",
            [exec.as_ref().err(), created.as_ref().err()].map(|it| it.map(ToString::to_string))
        );
        assert!(headroom > 0 || (exec.is_err() && created.is_err()));
        env.purge(&id).and_then(|_| env.assert_only(&baseline))?;
        assert_eq!(member.exec(MASK)?, "0-1");
        await_eq(|| Ok(env.descriptors(shim) <= idle_descriptors), true)?;
        Ok(exec.is_ok_and(|output| output == "ran") && created.is_ok())
    };
    soak_iterations(2, 20).try_for_each(|_| raise_until(suffices))?;
    member.remove().and_then(|()| env.assert_clean())
}

fn raise_until(suffices: impl Fn(usize) -> Result<bool>) -> Result<()> {
    for headroom in 0..MAX_HEADROOM {
        if suffices(headroom)? {
            return Ok(());
        }
    }
    bail!("no headroom was enough")
}

#[test]
fn without_descriptors() -> Result<()> {
    let env = TestEnv::new()?;
    under_rising_limit(&env, |shim, headroom| {
        let soft = headroom.map_or(1000, |headroom| env.descriptors(shim) + headroom);
        env.sh(&format!("prlimit --pid {shim} --nofile={soft}:")).map(drop)
    })
}

#[test]
fn without_pids() -> Result<()> {
    let env = TestEnv::with(berth_integration::Options {
        engine: "native",
        systemd: false,
        ..Default::default()
    })?;
    let dir = env.cgroup_dir("pids", "/tight");
    under_rising_limit(&env, |shim, headroom| {
        let limit = headroom.map_or("max".to_owned(), |headroom| (headroom + 1).to_string());
        env.sh(&format!(
            "mkdir -p {dir}; echo {shim} >{dir}/cgroup.procs; echo {limit} >{dir}/pids.max"
        ))
        .map(drop)
    })
}

#[test]
fn with_a_full_bundle_filesystem_an_exit_is_announced_and_a_cpu_released() -> Result<()> {
    let env = TestEnv::native()?;
    let bundles = env.bundle("");
    env.sh(&format!("mkdir -p {bundles}; mount -t tmpfs -o size=1m tmpfs {bundles}"))?;
    let baseline = env.container_resources()?;
    let (spec, mut events) = (reserving(&env, IDLE)?, Events::subscribe(&env)?);
    let task = env.launch("c", &spec)?;
    let fill = || env.sh(&format!("cat /dev/zero >>{bundles}/filler 2>&- || true"));
    fill()?;
    assert_eq!(task.exec(MASK)?, "1");
    task.remove()?;
    assert!(events.until("delete")?.ends_with(&["exit c 137".into(), "delete".into()]));
    let suffices = |pages: usize| {
        fill().and_then(|_| env.sh(&format!("truncate -s -{} {bundles}/filler", pages * 4096)))?;
        let created = env.create_with(BERTH, "c", &spec, Io::default()).map(drop);
        env.purge("c").and_then(|_| env.assert_only(&baseline))?;
        Ok(created
            .inspect_err(|it| crate::assert_contains(&it.to_string(), "no space left on device"))
            .is_ok())
    };
    soak_iterations(2, 20).try_for_each(|_| raise_until(suffices))
}

//! `berth.cores-full`: waiting for CPUs, and starting without them.

use std::time::Duration;

use anyhow::{Context, Result};
use berth_integration::{Code, Status, TestEnv, await_eq, eventually, with_deadline};
use serde_json::Value;

use crate::holds::holding;
use crate::{GROUP, IDLE, MASK, annotated, assert_contains, findings, history, metric, reserving};

fn waiting(env: &TestEnv) -> Result<Value> {
    annotated(env, IDLE, &[("berth.cores", "1"), ("berth.cores-full", "wait"), GROUP])
}

/// Waits until there are `count` waiters, and returns the pid of the last.
fn await_waiters(env: &TestEnv, count: usize) -> Result<u32> {
    let listed =
        || Vec::from_iter(env.ledger("waiting").into_iter().filter(|it| !it.starts_with('.')));
    await_eq(|| Ok(listed().len()), count)?;
    let last = listed().into_iter().max().context("nobody waits")?;
    Ok(last.split('.').nth(1).context("no pid")?.parse()?)
}

/// Returns once a process sleeps in `poll`, with the number of times that it has gone to sleep.
fn await_sleep(env: &TestEnv, pid: u32) -> Result<String> {
    await_eq(|| Ok(env.read(format!("/proc/{pid}/wchan"))?.contains("poll")), true)?;
    env.status(pid, "voluntary_ctxt_switches")
}

#[test]
fn waiters_sleep_until_a_release_and_are_served_in_order() -> Result<()> {
    let env = TestEnv::new()?;
    env.override_cores("wait = '10m'")?;
    let sibling = env.launch("sibling", &annotated(&env, IDLE, &[GROUP])?)?;
    let (owner, spec) = (env.launch("owner", &reserving(&env, IDLE)?)?, waiting(&env)?);
    std::thread::scope(|scope| {
        let wait_as = |id| {
            let (env, spec) = (&env, &spec);
            scope.spawn(move || env.launch(id, spec)?.exec(MASK))
        };
        let (first, first_pid) = (wait_as("first"), await_waiters(&env, 1)?);
        let (second, second_pid) = (wait_as("second"), await_waiters(&env, 2)?);
        let sleeps = await_sleep(&env, second_pid)?;
        // Neither their shim nor the ledger is held up.
        assert_eq!(sibling.exec(MASK)?, "0");
        env.launch("web", &env.spec(IDLE)?)?.remove()?;
        assert_eq!(findings(&env, "fail")?, "");
        assert_eq!(metric(&env, "berth_waiting_containers")?, 2.0);
        assert_contains(&env.berth("cores")?.ok()?, "default/second is waiting for CPUs");
        assert_eq!(await_sleep(&env, second_pid)?, sleeps);

        // However slow the first is to wake, nobody passes it.
        await_sleep(&env, first_pid).and_then(|_| env.kill("STOP", first_pid))?;
        owner.remove()?;
        let refusal = Status::of(env.create("late", &reserving(&env, IDLE)?))?.message;
        assert_contains(&refusal, "CPU 1 is held for default/first, which is waiting");
        env.kill("CONT", first_pid)?;
        assert_eq!(first.join().expect("it panicked")?, "1");
        assert_eq!(await_waiters(&env, 1)?, second_pid);
        env.purge("first")?;
        assert_eq!(second.join().expect("it panicked")?, "1");
        env.purge("second")
    })?;
    sibling.remove().and(env.assert_clean())
}

#[test]
fn a_wait_ends_with_its_time_its_caller_or_the_hold_in_its_way() -> Result<()> {
    let env = TestEnv::new()?;
    env.override_cores("wait = '1s'\nhold_for = '3s'")?;
    let owner = env.launch("owner", &holding(&env, "cache")?)?;
    let baseline = eventually(|| {
        let resources = env.container_resources()?;
        (!resources.iter().any(|it| it.contains("write-events")))
            .then_some(resources)
            .context("busy")
    })?;
    let Status { code, message } = Status::of(env.create("late", &waiting(&env)?))?;
    assert_eq!(code, Code::RESOURCE_EXHAUSTED);
    assert_contains(&message, "waited 1s for CPUs: cannot reserve 1 CPUs: too few are free");

    env.override_cores("wait = '10m'")?;
    let mut too_large = waiting(&env)?;
    too_large["annotations"]["berth.cores"] = "2".into();
    assert!(!Status::of(env.create("large", &too_large))?.message.contains("waited"));
    let spec = waiting(&env)?;
    assert!(with_deadline(Duration::from_secs(2), || env.create("cancelled", &spec)).is_err());
    env.await_log("cancelled waits for CPUs").and_then(|()| env.purge("cancelled"))?;
    env.assert_only(&baseline)?;

    owner.remove()?;
    assert_eq!(env.launch("patient", &spec)?.exec(MASK)?, "1");
    assert_eq!(
        history(&env, "--cpu 1")?[1..],
        ["held owner 1", "released owner 1", "reserved patient 1"]
    );
    Ok(())
}

#[test]
fn a_container_that_starts_shared_says_so_and_stays_shared() -> Result<()> {
    let env = TestEnv::new()?;
    let spec = annotated(&env, IDLE, &[("berth.cores", "1"), ("berth.cores-full", "share")])?;
    let (owner, late) = (env.launch("owner", &spec)?, env.launch("late", &spec)?);
    assert_eq!(
        [env.mask(owner.pid)?, env.mask(late.pid)?, late.exec("echo $BERTH_CPUS")?],
        ["1", "0", ""]
    );
    env.await_log("late starts without reserved CPUs")?;
    assert_eq!(history(&env, "")?, ["reserved owner 1", "refused late"]);
    assert!(env.berth_json("ps owner")?[0]["unmet"].is_null());
    owner.remove()?;

    assert_eq!(env.mask(late.pid)?, "0-1");
    assert_contains(&env.berth_json("ps late")?[0]["unmet"].to_string(), "too few are free");
    assert_contains(&env.berth("ps")?.ok()?, "unmet: default/late: cannot reserve 1 CPUs");
    assert_eq!(
        [metric(&env, "berth_unmet_containers")?, metric(&env, "berth_refusals_total")?],
        [1.0, 1.0]
    );
    env.berth("resize late cores=1")?.ok()?;
    assert_eq!((env.mask(late.pid)?, metric(&env, "berth_unmet_containers")?), ("1".into(), 0.0));
    Ok(())
}

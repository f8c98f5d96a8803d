//! A stopped worker or a frozen systemd fails only what needs it, within a bound.

use anyhow::{Context, Result, ensure};
use berth_integration::{BERTH, Code, Options, ProcessInfo, Status, TestEnv, await_eq, eventually};

use crate::{IDLE, MASK, SIGKILL, assert_contains, drop_namespace, reserving, within};

#[test]
fn a_stopped_holder_of_the_lock_delays_no_exit_and_is_named_by_all_who_need_it() -> Result<()> {
    let env = TestEnv::with(Options { failpoints: true, ..Options::default() })?;
    let shared = env.launch("shared", &env.spec(IDLE)?)?;
    // Without a PID namespace, the child is killed by berth and not by the kernel.
    let mut spec = reserving(&env, &format!("sleep 700 & {IDLE}"))?;
    drop_namespace(&mut spec, "pid");
    let owner = env.launch("owner", &spec)?;
    await_eq(|| Ok(crate::count_of(&env, "sleep 700")), 1)?;

    env.arm("create.admit", "stop")?;
    std::thread::scope(|scope| {
        let stalled = scope.spawn(|| env.run_spec(BERTH, &env.spec("echo ran")?)?.ok());
        let holder = env.await_hit("create.admit")?;
        let checked = (|| {
            assert_eq!(within(8, || owner.kill(SIGKILL).and(owner.wait()))?, 137);
            assert_eq!((crate::count_of(&env, "sleep 700"), shared.exec(MASK)?), (0, "0".into()));
            let remedy = format!("kill -CONT {holder}");
            for call in
                [&|| env.create("next", &env.spec(IDLE)?).map(drop), &|| owner.delete().map(drop)]
                    as [&dyn Fn() -> Result<()>; 2]
            {
                let Status { code, message } = within(15, || Status::of(call()))?;
                assert_eq!(code, Code::UNAVAILABLE, "{message}");
                assert_contains(&message, &remedy);
            }
            for command in ["doctor", "doctor --repair"] {
                let report = within(20, || env.berth(command))?;
                assert_eq!(report.status, 1);
                assert_contains(&report.stdout, &remedy);
            }
            anyhow::Ok(())
        })();
        env.kill("CONT", holder).and(checked)?;
        assert_eq!(stalled.join().expect("the create panicked")?, "ran");
        anyhow::Ok(())
    })?;
    await_eq(|| env.mask(shared.pid), "0-1")?;
    owner.delete().and(shared.remove()).and_then(|()| env.assert_clean())
}

#[test]
fn cpus_come_back_by_themselves_once_the_lock_is_free() -> Result<()> {
    let env = TestEnv::new()?;
    let shared = env.launch("shared", &env.spec(IDLE)?)?;
    let owner = env.launch("owner", &reserving(&env, IDLE)?)?;
    let lock = berth_sys::lock::try_acquire(&env.path("/run/berth/ledger/lock"))?;
    ensure!(lock.is_some(), "the lock is not free");
    assert_eq!(within(8, || owner.kill(SIGKILL).and(owner.wait()))?, 137);
    env.await_log("has held it for")?;
    assert_eq!(env.mask(shared.pid)?, "0");
    drop(lock);
    await_eq(|| env.mask(shared.pid), "0-1")?;
    owner.delete().and(shared.remove()).and_then(|()| env.assert_clean())
}

#[test]
fn a_container_whose_worker_stays_stopped_is_killed_and_deleted() -> Result<()> {
    let env = TestEnv::with(Options { failpoints: true, ..Options::default() })?;
    let shared = env.launch("shared", &env.spec(IDLE)?)?;
    let owner = env.launch("owner", &reserving(&env, IDLE)?)?;
    // This one is reached under the ledger's lock.
    env.arm("update.cpuset", "stop")?;
    let update = || owner.update(&serde_json::json!({"cpu": {"cpus": "1"}}));
    assert!(berth_integration::with_deadline(std::time::Duration::from_secs(1), update).is_err());
    env.await_hit("update.cpuset")?;
    within(15, || owner.remove())?;
    assert_eq!(env.mask(shared.pid)?, "0-1");
    shared.remove().and_then(|()| env.assert_clean())
}

#[test]
#[ignore = "needs systemd"]
fn a_frozen_systemd_fails_only_what_needs_it() -> Result<()> {
    let env = TestEnv::with(Options { systemd: true, ..Options::default() })?;
    let shared = env.launch("shared", &env.spec(IDLE)?)?;
    let owner = env.launch("owner", &reserving(&env, IDLE)?)?;
    let mut on_cgroupfs = env.spec("echo ran")?;
    on_cgroupfs["linux"]["cgroupsPath"] = "/default/plain".into();

    env.signal_init(rustix::process::Signal::STOP)?;
    let checked = std::thread::scope(|scope| {
        let opening =
            scope.spawn(|| within(30, || Status::of(env.create("scope", &env.spec(IDLE)?))));
        let is_worker = |it: &ProcessInfo| it.command.ends_with(" worker");
        eventually(|| env.processes().into_iter().find(is_worker).context("no worker yet"))?;
        assert_eq!(within(5, || env.run_spec(BERTH, &on_cgroupfs))?.ok()?, "ran");
        assert_eq!(within(5, || owner.kill(SIGKILL).and(owner.wait()))?, 137);
        assert_eq!(within(5, || env.run_spec(BERTH, &on_cgroupfs))?.ok()?, "ran");
        let Status { code, message } = opening.join().expect("the create panicked")?;
        assert_eq!(code, Code::UNAVAILABLE, "{message}");
        assert_contains(&message, "systemd has not answered");
        anyhow::Ok(())
    });
    env.signal_init(rustix::process::Signal::CONT).and(checked)?;
    await_eq(|| env.mask(shared.pid), "0-1")?;
    owner.delete()?;
    assert_eq!(env.run_spec(BERTH, &reserving(&env, MASK)?)?.ok()?, "1");
    shared.remove().and_then(|()| env.assert_clean())
}

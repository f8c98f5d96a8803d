//! A stopped worker, a hook that hangs or a frozen systemd fails only what needs it, within a bound.

use std::io::Read;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use berth_integration::{
    BERTH, Code, Io, Options, ProcessInfo, Status, TestEnv, await_eq, eventually, is_guest,
    with_deadline,
};
use serde_json::json;

use crate::{
    IDLE, MASK, SIGKILL, annotated, assert_contains, await_file, count_of, drop_namespace, fifo,
    on_signals, reader, reserving, within,
};

#[test]
fn a_stopped_holder_of_the_lock_delays_no_exit_and_is_named_by_all_who_need_it() -> Result<()> {
    let env = TestEnv::with(Options { failpoints: true, ..Options::default() })?;
    let shared = env.launch("shared", &env.spec(IDLE)?)?;
    // Without a PID namespace, the child is killed by berth and not by the kernel.
    let mut spec = reserving(&env, &format!("sleep 700 & {IDLE}"))?;
    drop_namespace(&mut spec, "pid");
    let owner = env.launch("owner", &spec)?;
    await_eq(|| Ok(count_of(&env, "sleep 700")), 1)?;

    env.arm("create.admit", "stop")?;
    std::thread::scope(|scope| {
        let stalled = scope.spawn(|| env.run_spec(BERTH, &env.spec("echo ran")?)?.ok());
        let holder = env.await_hit("create.admit")?;
        let checked = (|| {
            assert_eq!(within(8, || owner.kill(SIGKILL).and(owner.wait()))?, 137);
            assert_eq!((count_of(&env, "sleep 700"), shared.exec(MASK)?), (0, "0".into()));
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
    let update = || owner.update(&json!({"cpu": {"cpus": "1"}}));
    assert!(with_deadline(Duration::from_secs(1), update).is_err());
    env.await_hit("update.cpuset")?;
    within(15, || owner.remove())?;
    assert_eq!(env.mask(shared.pid)?, "0-1");
    shared.remove().and_then(|()| env.assert_clean())
}

/// One test has both, since each takes 30 s.
#[test]
fn a_hook_that_never_ends_keeps_no_task_from_being_killed_and_deleted() -> Result<()> {
    let env = TestEnv::native()?;
    let hanging = |stage: &str| {
        let mut spec = env.spec(IDLE)?;
        spec["hooks"][stage] = json!([{"path": "/bin/sleep", "args": [stage, "600"]}]);
        anyhow::Ok(spec)
    };
    let give_up = |stage: &str, call: &dyn Fn() -> Result<u32>| {
        assert!(with_deadline(Duration::from_secs(2), call).is_err());
        await_eq(|| Ok(count_of(&env, &format!("{stage} 600"))), 1)
    };
    let starting = env.create("starting", &hanging("poststart")?)?;
    give_up("poststart", &|| starting.start())?;
    let stopping = env.launch("stopping", &hanging("poststop")?)?;
    stopping.kill(SIGKILL).and(stopping.wait())?;
    give_up("poststop", &|| stopping.delete())?;

    starting.kill(SIGKILL)?;
    assert_eq!([stopping.delete()?, starting.wait()?, starting.delete()?], [137; 3]);
    env.assert_clean()
}

#[test]
fn a_shim_delays_no_shutdown_of_the_host_and_keeps_the_last_output() -> Result<()> {
    let env = TestEnv::with(Options { systemd: false, ..Options::default() })?;
    let script = on_signals("echo goodbye; exit 0", "");
    let task = env.launch("c", &annotated(&env, &script, &[("berth.log", "file")])?)?;
    await_file(&env, task.pid, "/tmp/ready")?;
    let shim = env.shims()[0].pid;
    env.kill("TERM", shim)?;
    assert_eq!(task.exec("echo serves")?, "serves");

    env.stop_containerd("TERM")?;
    env.write("/run/sandbox/terminate", shim.to_string())?;
    env.signal_init(rustix::process::Signal::USR1)?;
    env.kill("USR1", task.pid)?;
    await_eq(|| Ok(env.shims()), [])?;
    assert_eq!(env.berth("logs c")?.ok()?, "goodbye");
    Ok(())
}

#[test]
fn an_exec_with_a_slow_reader_does_not_delay_the_exit_of_its_container() -> Result<()> {
    let env = TestEnv::new()?;
    let task = env.launch("c", &env.spec(IDLE)?)?;
    let stdout = fifo(&env, "out")?;
    let mut output = reader(&env, &stdout)?;
    let exec = task.add_exec("e", &task.process("exec yes"), Io { stdout, ..Io::default() })?;
    let pid = exec.start()?;
    output.read_exact(&mut vec![0; 4 << 20])?;
    await_eq(|| Ok(env.read(format!("/proc/{pid}/wchan"))?.contains("pipe_write")), true)?;
    env.kill("KILL", task.pid)?;
    // At this rate, what is buffered lasts for longer than the wait.
    eventually(|| {
        output.read_exact(&mut [0; 4096])?;
        with_deadline(Duration::from_millis(300), || task.wait())
    })
    .map(|status| assert_eq!(status, 137))
}

#[test]
fn a_kill_reaches_an_exec_that_is_being_launched() -> Result<()> {
    let env = TestEnv::with(Options { failpoints: true, ..Options::default() })?;
    let task = env.launch("c", &env.spec(IDLE)?)?;
    let exec = task.add_exec("e", &task.process(IDLE), Io::default())?;
    env.arm("exec.engine", "stop")?;
    std::thread::scope(|scope| {
        let killing = scope.spawn(|| {
            let worker = env.await_hit("exec.engine")?;
            let patience = if is_guest() { "10s" } else { "2s" };
            env.ctr("--timeout", &[patience, "task", "kill", "--exec-id=e", "-s=9", "c"])?;
            env.kill("CONT", worker)
        });
        exec.start().and(killing.join().expect("the kill panicked"))
    })?;
    assert_eq!(exec.wait()?, 137);
    Ok(())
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

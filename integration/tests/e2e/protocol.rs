//! The task protocol, as containerd's API shows it.

use anyhow::{Result, ensure};
use berth_integration::{
    BERTH, CONTAINERDS, Code, Events, Io, Options, Status, TestEnv, eventually,
};

use crate::{IDLE, SIGKILL, SIGTERM, drop_namespace};

const CREATED: i32 = 1;
const RUNNING: i32 = 2;
const STOPPED: i32 = 3;
const PAUSED: i32 = 4;

#[test]
fn lifecycle_events_are_in_order_under_every_containerd() -> Result<()> {
    for containerd in CONTAINERDS {
        let env = TestEnv::with(Options { containerd, ..Options::default() })?;
        let spec = env.spec(IDLE)?;
        let mut events = Events::subscribe(&env)?;
        let task = env.create("c", &spec)?;
        assert_eq!((task.state()?.status, task.state()?.pid), (CREATED, task.pid));
        assert_eq!(task.start()?, task.pid);
        assert_eq!(
            task.add_exec("quick", &task.process("exit 3"), Io::to_file())?.run()?.status,
            3
        );
        let slow = task.add_exec("slow", &task.process(IDLE), Io::default())?;
        let slow_pid = slow.start()?;
        assert_eq!(task.pids()?, [task.pid, slow_pid]);

        task.pause()?;
        assert_eq!([task.state()?.status, slow.state()?.status], [PAUSED, PAUSED]);
        task.resume()?;
        assert_eq!(task.state()?.status, RUNNING);
        task.kill(SIGKILL)?;
        assert_eq!([task.wait()?, slow.wait()?], [137, 137]);
        assert_eq!((task.state()?.status, task.state()?.exit_status), (STOPPED, 137));
        assert_eq!(task.delete()?, 137);

        let expected = "create, start, exec-added, exec-started, exit quick 3, exec-added, exec-started, \
                        paused, resumed, exit slow 137, exit c 137, delete";
        assert_eq!(events.until("delete")?.join(", "), expected, "{containerd}");
        env.assert_clean()?;
    }
    Ok(())
}

#[test]
fn the_quickest_exits_still_follow_their_starts() -> Result<()> {
    let env = TestEnv::new()?;
    let mut spec = env.spec("")?;
    spec["process"]["args"] = ["false"].into();
    let mut events = Events::subscribe(&env)?;
    for _ in 0..30 {
        assert_eq!(
            env.create_with(BERTH, "c", &spec, Io::default()).and_then(|task| {
                task.start()?;
                task.wait()?;
                task.delete()
            })?,
            1
        );
        assert_eq!(events.until("delete")?, ["create", "start", "exit c 1", "delete"]);
    }
    Ok(())
}

#[test]
fn errors_have_the_status_codes_that_container_managers_act_on() -> Result<()> {
    let env = TestEnv::new()?;
    let task = env.launch("c", &env.spec(IDLE)?)?;
    let code = |result: Result<()>| Status::of(result).map(|status| status.code);
    let process = task.process("true");
    let unstarted = task.add_exec("e", &process, Io::default())?;

    assert_eq!(code(task.add_exec("e", &process, Io::default()).map(drop))?, Code::ALREADY_EXISTS);
    assert_eq!(code(unstarted.kill(SIGTERM))?, Code::FAILED_PRECONDITION);
    assert_eq!(code(task.start().map(drop))?, Code::FAILED_PRECONDITION);
    assert_eq!(code(task.resume())?, Code::FAILED_PRECONDITION);
    assert_eq!(code(task.delete().map(drop))?, Code::FAILED_PRECONDITION);
    assert_eq!(code(task.kill(65))?, Code::INVALID_ARGUMENT);
    let gone = task.add_exec("gone", &process, Io::to_file())?;
    gone.run()?;
    assert_eq!(code(gone.state().map(drop))?, Code::NOT_FOUND);

    task.kill(SIGKILL)?;
    task.wait()?;
    assert_eq!(code(task.kill(SIGKILL))?, Code::NOT_FOUND);
    assert_eq!(code(task.kill_all(SIGKILL))?, Code::NOT_FOUND);
    assert_eq!(code(unstarted.start().map(drop))?, Code::FAILED_PRECONDITION);
    assert_eq!(code(task.pause())?, Code::FAILED_PRECONDITION);
    task.delete()?;
    env.assert_clean()
}

#[test]
fn a_task_that_never_started_can_be_execed_killed_or_deleted() -> Result<()> {
    let env = TestEnv::new()?;
    let spec = env.spec("echo ran")?;
    let killed = env.create("killed", &spec)?;
    assert_eq!(killed.exec("echo inside")?, "inside");
    killed.kill(SIGKILL)?;
    assert_eq!([killed.wait()?, killed.delete()?], [137, 137]);
    let deleted = env.create("deleted", &spec)?;
    assert_eq!(deleted.delete()?, 137);
    assert_eq!([killed.output()?, deleted.output()?], ["", ""]);
    env.assert_clean()
}

#[test]
fn any_signal_reaches_init_and_kill_all_reaches_everyone() -> Result<()> {
    const SYSTEMDS_STOP_SIGNAL: u32 = 37;
    let env = TestEnv::new()?;
    let script = "trap 'echo realtime' 37; trap 'echo init' USR1
        sh -c 'trap \"echo child\" USR1; echo ready; while :; do sleep 600 & wait; done' &
        while :; do wait; done";
    let task = env.launch("c", &env.spec(script)?)?;
    task.await_output("ready")?;
    task.kill(SYSTEMDS_STOP_SIGNAL)?;
    task.await_output("realtime")?;

    task.pause()?;
    task.kill_all(libc::SIGUSR1 as u32)?;
    let frozen = if env.is_cgroup_v2() {
        ("cgroup.events", "frozen 1")
    } else {
        ("freezer.state", "FROZEN")
    };
    // On cgroup v2, a signal wakes frozen processes briefly, without letting them run.
    let file = format!("{}/{}", env.cgroup_dir("freezer", &env.cgroup_of("shared", "c")), frozen.0);
    berth_integration::await_eq(|| Ok(env.read(&file)?.contains(frozen.1)), true)?;
    task.resume()?;
    task.await_output("init")?;
    task.await_output("child")
}

#[test]
fn a_paused_task_can_be_killed() -> Result<()> {
    let env = TestEnv::new()?;
    let task = env.launch("c", &env.spec(IDLE)?)?;
    task.pause()?;
    assert_eq!(Status::of(task.exec("true"))?.code, Code::FAILED_PRECONDITION);
    task.remove()?;
    env.assert_clean()
}

#[test]
fn in_the_hosts_pid_namespace_leftovers_die_before_the_exit_is_announced() -> Result<()> {
    let env = TestEnv::new()?;
    let mut spec = env.spec("setsid sleep 601 & echo ready; exec sleep 600")?;
    drop_namespace(&mut spec, "pid");
    let task = env.launch("c", &spec)?;
    task.await_output("ready")?;
    let exec = task.add_exec("e", &task.process("exec sleep 602"), Io::default())?;
    exec.start()?;
    task.kill(SIGTERM)?;
    assert_eq!(task.wait()?, 143);
    assert_eq!(exec.state()?.status, STOPPED);
    assert_eq!(
        env.processes().iter().find(|process| process.command.starts_with("sleep 60")),
        None
    );
    task.delete()?;
    env.assert_clean()
}

#[test]
fn an_idle_shim_has_two_threads_and_execs_leave_nothing_in_it() -> Result<()> {
    let env = TestEnv::new()?;
    let task = env.launch("c", &env.spec(IDLE)?)?;
    let shim = env.shims()[0].pid;
    let settles = || {
        eventually(|| {
            let descriptors = env.descriptors(shim);
            ensure!(descriptors <= 18, "the shim has {descriptors} descriptors");
            let pids = env.processes().into_iter().map(|process| process.pid);
            let children: Vec<_> = pids
                .filter(|&pid| env.status(pid, "PPid").ok() == Some(shim.to_string()))
                .collect();
            ensure!(children == [task.pid], "the shim's children are {children:?}");
            Ok(())
        })
    };
    settles()?;
    for _ in 0..20 {
        task.exec("true")?;
        assert!(task.exec("exec /missing").is_err());
    }
    settles()?;
    // Further threads exit a moment after their last work.
    berth_integration::await_eq(|| env.status(shim, "Threads"), "2")
}

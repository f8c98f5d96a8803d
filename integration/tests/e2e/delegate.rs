//! When berth hands a container to runc or crun. `BERTH_TEST_ENGINE` runs the other tests that way.

use std::os::unix::net::UnixListener;

use anyhow::Result;
use berth_integration::{BERTH, Code, Io, Options, RUNC_PROGRAM, Status, TestEnv};
use serde_json::{Value, json};

use crate::{IDLE, MASK, assert_contains, push, reserving};

fn auto(programs: &[&str]) -> Result<TestEnv> {
    TestEnv::with(Options { engine: "auto", programs, ..Options::default() })
}

/// A spec that needs `tmpcopyup`. It prints its CPUs, and a file that is visible only with that
/// option.
fn beyond_native(env: &TestEnv) -> Result<Value> {
    let mut spec = reserving(env, &format!("{MASK}; head -c 4 /etc/passwd"))?;
    push(
        &mut spec["mounts"],
        json!({"type": "tmpfs", "source": "tmpfs", "destination": "/etc", "options": ["tmpcopyup"]}),
    );
    Ok(spec)
}

fn features(env: &TestEnv) -> Result<Value> {
    let info: Value =
        serde_json::from_str(&env.ctr("plugins inspect-runtime --runtime", &[BERTH])?.ok()?)?;
    Ok(info["Features"]["linux"].clone())
}

#[test]
#[cfg_attr(feature = "without-conda", ignore = "needs conda-forge's runc 1.4")]
fn auto_delegates_what_the_native_engine_lacks_and_says_why() -> Result<()> {
    let env = auto(&[RUNC_PROGRAM])?;
    assert_eq!(env.run_spec(BERTH, &beyond_native(&env)?)?.ok()?, "1\nroot");
    env.await_log("runc: the native engine lacks the mount option tmpcopyup")?;
    assert_eq!(features(&env)?["intelRdt"]["enabled"], true);
    assert_eq!(env.list("/run/berth/runtime/default"), [""; 0]);
    env.assert_clean()
}

#[test]
fn without_a_runtime_the_error_says_what_is_needed_and_nothing_more_is_advertised() -> Result<()> {
    let env = TestEnv::with(Options {
        engine: "auto",
        programs: &[],
        wrapper: &["sh", "-c", WITHOUT_SYSTEM_PATH, "sh"],
        ..Options::default()
    })?;
    let message = Status::of(env.create("c", &beyond_native(&env)?))?.message;
    assert_contains(&message, "lacks the mount option tmpcopyup, which needs runc or crun");
    let info = env
        .run(&["sh", "-c", WITHOUT_SYSTEM_PATH, "sh", "env", "containerd-shim-berth-v2", "-info"])?
        .ok()?;
    assert_contains(&info, r#""netDevices":{"enabled":false}"#);
    assert_contains(&info, r#""idmap":{"enabled":true}"#);
    env.assert_clean()
}

/// Runs `env …` without the system directories on `PATH`, since the host may have its own runc.
const WITHOUT_SYSTEM_PATH: &str = r#"shift; exec env PATH="${PATH%%:/usr/sbin:*}" "$@""#;

#[test]
fn the_option_binary_name_chooses_the_runtime_unless_the_settings_forbid_any() -> Result<()> {
    let create = |env: &TestEnv| {
        let mut io = Io::default();
        io.options.binary_name = "runc".into();
        env.create_with(BERTH, "c", &reserving(env, IDLE)?, io).map(|task| task.pid)
    };
    let env = auto(&[RUNC_PROGRAM])?;
    assert_eq!(env.mask(create(&env)?)?, "1");
    assert_eq!(env.list("/run/berth/runtime/default"), ["c"]);
    drop(env);
    assert_contains(
        &Status::of(create(&TestEnv::native()?))?.message,
        "lacks the runtime option BinaryName",
    );
    Ok(())
}

#[test]
fn runc_gets_the_same_placement_streams_and_execs() -> Result<()> {
    delegated_to("runc")
}

#[test]
#[ignore = "needs cgroup v1 or the guest: conda-forge builds crun without the eBPF that v2 takes"]
fn crun_gets_the_same_placement_streams_and_execs() -> Result<()> {
    delegated_to("crun")
}

fn delegated_to(engine: &str) -> Result<()> {
    let env =
        TestEnv::with(Options { engine, wrapper: &["taskset", "-c", "0"], ..Options::default() })?;
    let owner = env.launch("owner", &reserving(&env, &format!("{MASK}; {IDLE}"))?)?;
    let shared = env.launch("shared", &env.spec(IDLE)?)?;
    assert!(env.list("/run/berth/runtime/default").contains(&"owner".to_owned()), "{engine}");
    owner.await_output("1\n")?;
    assert_eq!([owner.exec(MASK)?, shared.exec(MASK)?], ["1", "0"]);
    let terminal = Io { stderr: String::new(), terminal: true, ..Io::to_file() };
    assert_eq!(owner.add_exec("t", &owner.process("tty"), terminal)?.run()?.ok()?, "/dev/pts/0");
    assert_contains(
        &Status::of(owner.exec_process(&json!({"args": ["missing"], "cwd": "/", "user": {}})))?
            .message,
        engine,
    );
    owner.remove()?;
    assert_eq!(env.mask(shared.pid)?, "0-1");
    shared.remove()?;
    env.assert_clean()
}

#[test]
#[cfg_attr(feature = "without-conda", ignore = "needs conda-forge's runc 1.4")]
fn a_seccomp_listener_and_a_network_device_are_delegated() -> Result<()> {
    let env = auto(&[RUNC_PROGRAM])?;
    let agent = UnixListener::bind(env.path("/run/agent"))?;
    let mut spec = reserving(&env, MASK)?;
    spec["linux"]["seccomp"] = json!({
        "defaultAction": "SCMP_ACT_ALLOW",
        "listenerPath": "/run/agent",
        "listenerMetadata": "for the agent",
        "syscalls": [{"names": ["acct"], "action": "SCMP_ACT_NOTIFY"}],
    });
    assert_eq!(env.run_spec(BERTH, &spec)?.ok()?, "1");
    agent.set_nonblocking(true)?;
    assert_contains(&std::io::read_to_string(agent.accept()?.0)?, "for the agent");

    env.sh("ip link add given type veth peer name kept")?;
    let mut spec = env.spec("ls -d /sys/class/net/renamed")?;
    spec["linux"]["netDevices"] = json!({"given": {"name": "renamed"}});
    assert_eq!(env.run_spec(BERTH, &spec)?.ok()?, "/sys/class/net/renamed");
    env.assert_clean()
}

#[test]
fn a_checkpoint_that_cannot_be_delegated_says_why() -> Result<()> {
    let wrapper = &["sh", "-c", WITHOUT_SYSTEM_PATH, "sh"];
    for (engine, reason) in [("native", "forbids delegating"), ("auto", "need runc")] {
        let env = TestEnv::with(Options { engine, programs: &[], wrapper, ..Options::default() })?;
        let status = Status::of(env.launch("c", &env.spec(IDLE)?)?.checkpoint())?;
        assert_eq!(status.code, Code::UNIMPLEMENTED);
        assert_contains(&status.message, reason);
    }
    Ok(())
}

#[test]
#[ignore = "needs the guest: CRIU"]
fn a_checkpoint_is_restored_with_its_memory_on_a_reserved_cpu() -> Result<()> {
    let env = auto(&[RUNC_PROGRAM])?;
    berth_integration::require_guest()?;
    // CRIU writes the restored namespaces' sysctls through these.
    env.sh("umount /proc/sys/kernel /proc/sys/fs; mkdir /run/volume; echo kept >/run/volume/file")?;
    let script = "word=first; trap 'word=second; echo set' USR1; trap 'echo $word $(cat /tmp/file)' USR2; echo ready; while :; do sleep 600 & wait; done";
    let mut spec = reserving(&env, script)?;
    push(&mut spec["mounts"], crate::bind("/run/volume", "/tmp", &["rbind", "ro"]));
    // CRIU would otherwise need iptables to lock the network.
    crate::drop_namespace(&mut spec, "network");
    let mut task = env.launch("native", &spec)?;
    task.await_output("ready")?;
    task.kill(libc::SIGUSR1 as u32)?;
    task.await_output("set")?;

    // The first checkpoint is of a native container, and the second of a delegated one.
    for id in ["restored", "restored-again"] {
        let checkpoint = Some(task.checkpoint()?);
        task.remove()?;
        task = env.create_with(BERTH, id, &spec, Io { checkpoint, ..Io::to_file() })?;
        task.start()?;
        task.kill(libc::SIGUSR2 as u32)?;
        task.await_output("second kept")?;
        assert_eq!(env.mask(task.pid)?, "1");
    }
    task.remove()?;
    assert_contains(&env.log(), "runc: the native engine lacks checkpoints");
    assert_eq!(env.list("/run/berth/runtime/default"), [""; 0]);
    env.assert_clean()
}

#[test]
#[ignore = "needs the guest: CRIU"]
fn a_checkpoint_that_ends_a_native_task_frees_its_cpu() -> Result<()> {
    let env = auto(&[RUNC_PROGRAM])?;
    let mut spec = reserving(&env, IDLE)?;
    crate::drop_namespace(&mut spec, "network");
    let task = env.launch("c", &spec)?;
    task.checkpoint_and_exit()?;
    assert_eq!(task.wait()?, 137);
    assert_eq!(env.ledger("reserved"), [""; 0]);
    task.delete()?;
    // Under systemd, the scope's name must be free again.
    env.launch("c", &spec)?.remove()?;
    env.assert_clean()
}

#[test]
fn an_init_that_dies_before_the_runtime_has_returned_is_a_task_that_has_stopped() -> Result<()> {
    let env = TestEnv::new()?;
    let runtime = r#"#!/bin/sh
        runc "$@" || exit
        case " $* " in *" create "*)
            pid=$(cat init.pid); kill -KILL $pid
            while grep -qs 'State:.[^Z]' /proc/$pid/status; do sleep 0.01; done ;;
        esac"#;
    env.write("/run/killing-runc", runtime)?;
    env.sh("chmod +x /run/killing-runc")?;
    let mut io = Io::default();
    io.options.binary_name = "/run/killing-runc".into();
    let task = env.create_with(BERTH, "c", &reserving(&env, IDLE)?, io)?;
    assert_eq!([task.wait()?, task.delete()?], [137, 137]);
    env.assert_clean()
}

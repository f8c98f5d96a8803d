//! Every rejected request names its cause and leaves nothing behind.

use anyhow::{Context, Result};
use berth_integration::{BERTH, Code, IMAGE, Io, Options, Status, TestEnv};
use serde_json::{Value, json};

use crate::{IDLE, annotated, assert_contains, reserving};

/// Sets the value at a dotted path.
pub fn set(spec: &mut Value, path: &str, value: Value) {
    *path.split('.').fold(spec, |at, key| match key.parse::<usize>() {
        Ok(index) => &mut at[index],
        Err(_) => &mut at[key],
    }) = value;
}

/// containerd 2 parses the spec in `validateRuntimeFeatures`, and would reject some of these before
/// berth saw them.
fn env_without_spec_validation() -> Result<TestEnv> {
    TestEnv::with(Options { containerd: "containerd-1.7", engine: "native", ..Options::default() })
}

#[track_caller]
fn assert_refused(env: &TestEnv, spec: &Value, reason: &str) -> Result<Code> {
    let status =
        Status::of(env.create("c", spec)).with_context(|| format!("expected {reason:?}"))?;
    assert_contains(&status.message, reason);
    env.assert_clean().with_context(|| format!("after {reason:?}"))?;
    Ok(status.code)
}

#[test]
fn bad_annotations() -> Result<()> {
    let env = TestEnv::new()?;
    for (key, value, reason, code) in [
        ("berth.cpus", "1", "nearest valid key is berth.cpuset", Code::INVALID_ARGUMENT),
        ("berth.cores", "many", r#""berth.cores" = "many""#, Code::INVALID_ARGUMENT),
        ("berth.cpuset", "0-4294967295", "above the highest possible", Code::INVALID_ARGUMENT),
        ("berth.cgroup-parent", "/any", "cgroups.allowed_parents", Code::INVALID_ARGUMENT),
        ("berth.smt", "whole", "add berth.cores or berth.cpuset", Code::INVALID_ARGUMENT),
        ("berth.cores", "2", "too few are free (free: 1; system: 0)", Code::RESOURCE_EXHAUSTED),
        ("berth.cpuset", "0", "not free (free: 1; system: 0)", Code::RESOURCE_EXHAUSTED),
        ("berth.cpuset", "7000", "offline or outside", Code::INVALID_ARGUMENT),
    ] {
        assert_eq!(assert_refused(&env, &annotated(&env, IDLE, &[(key, value)])?, reason)?, code);
    }
    Ok(())
}

#[test]
fn bad_settings() -> Result<()> {
    let env = TestEnv::new()?;
    let spec = reserving(&env, IDLE)?;
    for (settings, reason) in [
        ("[cores]\nsytem = '0'", r#"settings "/run/berth.toml": line 2"#),
        ("[cores]\nmax_reserved = 0", "cores.max_reserved is 0"),
        ("state_dir = '/proc/nowhere'", "/proc/nowhere"),
        ("engine = 'walkc'", r#"the OCI runtime "walkc" is not installed"#),
    ] {
        env.write("/run/berth.toml", settings)?;
        assert_refused(&env, &spec, reason)?;
    }
    env.import_image("default")?;
    let result = env.ctr(
        &format!("run --rm --runtime {BERTH} --runtime-config-path /missing.toml {IMAGE} c true"),
        &[],
    )?;
    assert_contains(&result.stderr, r#"read settings "/missing.toml": no such file or directory"#);
    env.assert_clean()
}

#[test]
fn bad_specs_at_every_stage_of_a_create() -> Result<()> {
    let env = env_without_spec_validation()?;
    let valid = reserving(&env, IDLE)?;
    for (path, value, reason) in [
        ("process", Value::Null, "no process"),
        ("process.args", json!([]), "names no command"),
        ("process.args", json!("sh"), "config.json: invalid type"),
        ("process.cwd", json!("tmp"), "is not absolute"),
        ("process.env", json!(["secret"]), "process.env[0]"),
        ("process.user.uid", json!(u32::MAX), "process.user has the id"),
        ("process.terminal", json!(true), "disagree"),
        ("linux.cgroupsPath", json!("/a/../../b"), "must not contain .."),
        ("linux.resources.cpu.cpus", json!("x"), "linux.resources.cpu.cpus"),
        // No namespace covers this key. Nor does it exist, should the check ever fail.
        ("linux.sysctl", json!({"kernel.missing": "1"}), "kernel.missing is not in a separate"),
        ("linux.resources.cpu.quota", json!(5), "invalid argument"),
        (
            "root.path",
            json!("/missing"),
            r#"root filesystem "/missing": no such file or directory"#,
        ),
        ("linux.namespaces.1.path", json!("/missing"), "/missing"),
        ("linux.namespaces.1.path", json!("/proc/1/ns/net"), "join the ipc namespace"),
        (
            "linux.seccomp.syscalls.0.args",
            json!([{"index": 6, "value": 0, "op": "SCMP_CMP_EQ"}]),
            "no argument 6",
        ),
        ("mounts.1.options", json!(["shiny"]), "Unknown parameter 'shiny'"),
        (
            "mounts.3",
            json!({"destination": "/a", "type": "bind", "source": "/missing"}),
            r#"mount "/missing" on "/a""#,
        ),
        ("linux.sysctl", json!({"net.missing": "1"}), r#"set sysctl "net.missing""#),
        (
            "process.rlimits",
            json!([{"type": "RLIMIT_NOFILE", "soft": 9, "hard": 8}]),
            "RLIMIT_NOFILE",
        ),
        (
            "process.args",
            json!(["missing"]),
            r#"exec: "missing": executable file not found in $PATH"#,
        ),
        ("process.args", json!(["/etc/passwd"]), "permission denied"),
    ] {
        let mut spec = valid.clone();
        set(&mut spec, path, value);
        assert_refused(&env, &spec, reason)?;
    }
    Ok(())
}

#[test]
fn what_the_native_engine_lacks_is_refused_by_name_if_it_may_not_delegate() -> Result<()> {
    let env = env_without_spec_validation()?;
    let on_v1 = [
        ("linux.resources.unified", json!({"memory.high": "1"}), "unified on cgroup v1"),
        ("linux.resources.blockIO", json!({"leafWeight": 10}), "blockIO.leafWeight"),
    ];
    for (path, value, reason) in [
        ("process.selinuxLabel", json!("label"), "process.selinuxLabel"),
        ("process.landlock", json!({}), "process.landlock"),
        ("linux.mountLabel", json!("label"), "linux.mountLabel"),
        ("linux.intelRdt", json!({"closID": "a"}), "linux.intelRdt"),
        ("linux.netDevices", json!({"eth0": {}}), "linux.netDevices"),
        ("linux.seccomp.syscalls.0.action", json!("SCMP_ACT_NOTIFY"), "SCMP_ACT_NOTIFY"),
        ("linux.namespaces", json!([{"type": "pid"}]), "without a new mount namespace"),
        ("linux.namespaces.0.type", json!("next"), r#""next" of linux.namespaces.0.type"#),
        ("mounts.1.options", json!(["tmpcopyup"]), "tmpcopyup"),
    ]
    .into_iter()
    .chain(on_v1.into_iter().filter(|_| !env.is_cgroup_v2()))
    {
        let mut spec = reserving(&env, IDLE)?;
        set(&mut spec, path, value);
        assert_eq!(assert_refused(&env, &spec, reason)?, Code::INVALID_ARGUMENT, "{path}");
    }
    Ok(())
}

#[test]
fn bad_streams() -> Result<()> {
    let env = TestEnv::new()?;
    for (stdout, reason) in [
        ("/missing/fifo", "/missing/fifo"),
        ("file:///proc/x/y", "/proc/x/y"),
        ("carrier://pigeon", "carrier"),
    ] {
        let io = Io { stdout: stdout.into(), ..Io::default() };
        assert_contains(
            &Status::of(env.create_with(BERTH, "c", &reserving(&env, IDLE)?, io))?.message,
            reason,
        );
        env.assert_clean()?;
    }
    Ok(())
}

#[test]
fn a_bad_exec_fails_without_affecting_the_container() -> Result<()> {
    let env = TestEnv::native()?;
    let task = env.launch("c", &env.spec(IDLE)?)?;
    for (path, value, reason) in [
        ("args", json!(["missing"]), "executable file not found"),
        ("cwd", json!("/missing"), "no such file or directory"),
        ("user", json!("root"), "the exec's process"),
        ("selinuxLabel", json!("label"), "process.selinuxLabel"),
        ("landlock", json!({}), "landlock"),
    ] {
        let mut process = task.process("true");
        set(&mut process, path, value);
        assert_contains(&Status::of(task.exec_process(&process))?.message, reason);
    }
    assert_eq!(task.pids()?, [task.pid]);
    task.remove()?;
    env.assert_clean()
}

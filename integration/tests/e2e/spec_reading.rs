//! A spec means to berth what it means to runc.

use anyhow::Result;
use berth_integration::{BERTH, Options, RUNC, TestEnv};
use serde_json::{Value, json};

use crate::bad_input::set;
use crate::{IDLE, MASK, push};

#[test]
fn a_capability_in_another_spelling_is_left_out_with_a_warning() -> Result<()> {
    const SHOW: &str = "grep ^Cap /proc/self/status";
    let env = TestEnv::new()?;
    let expected = env.run_spec(RUNC, &env.spec(SHOW)?)?.ok()?;
    let task = env.launch("c", &env.spec(IDLE)?)?;
    for name in ["CAP_CAP_SYS_ADMIN", "SYS_ADMIN", "cap_sys_admin", "Cap_Sys_Admin"] {
        let mut spec = env.spec(SHOW)?;
        for set in ["bounding", "permitted", "effective", "inheritable", "ambient"] {
            push(&mut spec["process"]["capabilities"][set], name.into());
        }
        assert_eq!(env.run_spec(BERTH, &spec)?.ok()?, expected, "init, {name}");
        assert_eq!(task.exec_process(&spec["process"])?.ok()?, expected, "exec, {name}");
        env.await_log(name)?;
    }
    Ok(())
}

#[test]
fn what_berth_does_not_know_is_delegated_with_a_warning() -> Result<()> {
    for engine in ["auto", "runc"] {
        let env = TestEnv::with(Options { engine, ..Options::default() })?;
        for path in ["linux.nextYearsKnob", "process.landlock", "mounts.1.shiny"] {
            let mut spec = env.spec(IDLE)?;
            set(&mut spec, path, json!({"on": true}));
            let task = env.launch("c", &spec)?;
            assert_eq!(env.list("/run/berth/runtime/default"), ["c"]);
            assert_eq!(
                env.sh(&format!("grep -c '\"on\":true' {}/config.json", env.bundle("c")))?,
                "1"
            );
            env.await_log(&format!("lacks the unknown field \\\"{path}"))?;
            assert_eq!(task.exec("echo runs")?, "runs");
            task.remove()?;
        }
        env.assert_clean()?;
    }
    Ok(())
}

#[test]
fn what_runc_ignores_is_ignored_with_a_warning() -> Result<()> {
    let env = TestEnv::with(Options { containerd: "containerd-1.7", ..Options::default() })?;
    let on_v2 = [
        ("linux.resources.memory.swappiness", json!(10)),
        ("linux.resources.cpu.realtimePeriod", json!(1_000_000)),
        ("linux.resources.blockIO.leafWeight", json!(10)),
    ];
    let anywhere = [
        ("linux.resources.memory.kernel", json!(50 << 20)),
        ("linux.resources.memory.kernelTCP", json!(50 << 20)),
        ("process.user.username", json!("app")),
        ("process.commandLine", json!("cmd")),
        ("solaris", json!({"milestone": "m"})),
    ];
    for (path, value) in
        anywhere.into_iter().chain(on_v2.into_iter().filter(|_| env.is_cgroup_v2()))
    {
        let mut spec = env.spec("echo runs")?;
        set(&mut spec, path, value);
        assert_eq!(env.run_spec(BERTH, &spec)?.ok()?, "runs", "{path}");
        env.await_log(&format!("ignoring {path}"))?;
    }
    env.assert_clean()
}

#[test]
fn an_exec_needs_no_user_and_may_have_unknown_fields() -> Result<()> {
    let env = TestEnv::new()?;
    let task = env.launch("c", &env.spec(IDLE)?)?;
    for process in [
        json!({"args": ["/bin/id", "-u"], "cwd": "/"}),
        json!({"Args": ["/bin/id", "-u"], "CWD": "/", "user": null, "env": null, "next": 1}),
    ] {
        assert_eq!(task.exec_process(&process)?.ok()?, "0");
    }
    Ok(())
}

#[test]
fn a_cpuset_may_use_all_of_the_kernels_syntax() -> Result<()> {
    let env = TestEnv::new()?;
    // `N` is the host's last CPU, and the sandbox has only the first two.
    let is_whole = env.read("/sys/devices/system/cpu/online")?.trim() == "0-1";
    let env = if is_whole || !berth_integration::is_guest() {
        env
    } else {
        drop(env);
        TestEnv::whole_guest()?
    };
    let all = env.mask(1)?;
    let whole = [("0-N", all.as_str()), ("all", &all)];
    let whole = whole.into_iter().filter(|_| is_whole || berth_integration::is_guest());
    let task = env.launch("c", &env.spec(IDLE)?)?;
    for (list, expected) in [("0,", "0"), ("0-1:1/2", "0"), (" 1 ", "1")].into_iter().chain(whole) {
        let mut spec = env.spec(MASK)?;
        spec["linux"]["resources"]["cpu"] = json!({"cpus": list, "mems": "0,"});
        assert_eq!(env.run_spec(BERTH, &spec)?.ok()?, expected, "{list}");
        task.update(&spec["linux"]["resources"])?;
        assert_eq!(env.mask(task.pid)?, expected, "{list}");
    }
    Ok(())
}

#[test]
#[cfg_attr(feature = "without-conda", ignore = "needs conda-forge's runc 1.4")]
fn a_memory_policy_reaches_init_and_execs_as_under_runc() -> Result<()> {
    const SHOW: &str = "head -n 1 /proc/self/numa_maps | cut -d' ' -f2";
    let env = TestEnv::new()?;
    let policies: [(Value, &str); 3] = [
        (
            json!({"mode": "MPOL_BIND", "nodes": "0", "flags": ["MPOL_F_STATIC_NODES"]}),
            "bind=static:0",
        ),
        (json!({"mode": "MPOL_INTERLEAVE", "nodes": "0,"}), "interleave:0"),
        (json!({"mode": "MPOL_LOCAL"}), "local"),
    ];
    for ((policy, expected), runtime) in policies.iter().flat_map(|it| [(it, BERTH), (it, RUNC)]) {
        let mut spec = env.spec(&format!("{SHOW}; {IDLE}"))?;
        spec["linux"]["memoryPolicy"] = policy.clone();
        let task = env.create_with(runtime, "c", &spec, berth_integration::Io::to_file())?;
        task.start()?;
        task.await_output(&format!("{expected}\n"))?;
        assert_eq!(task.exec(SHOW)?, *expected, "{runtime}");
        task.remove()?;
    }
    Ok(())
}

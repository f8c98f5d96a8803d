//! A spec's OCI hooks.

use anyhow::Result;
use berth_integration::{BERTH, Io, Options, RUNC, Status, TestEnv, await_eq};
use serde_json::{Value, json};

use crate::{IDLE, assert_contains, push, reserving};

fn hook(script: &str) -> Value {
    json!([{"path": "/bin/sh", "args": ["/named/sh", "-c", script], "env": ["WORD=given"]}])
}

#[test]
fn every_stage_runs_in_order_with_the_state_that_runc_gives_it() -> Result<()> {
    [BERTH, RUNC].into_iter().try_for_each(every_stage)
}

fn every_stage(runtime: &str) -> Result<()> {
    let env = TestEnv::native()?;
    let mut spec = env.spec(IDLE)?;
    env.write("/run/hooks/log", "")?;
    push(&mut spec["mounts"], crate::bind("/run/hooks", "/run/hooks", &["bind"]));
    for stage in
        ["prestart", "createRuntime", "createContainer", "startContainer", "poststart", "poststop"]
    {
        spec["hooks"][stage] =
            hook(&format!(r#"read -r state; echo "{stage} $0 $WORD $state" >>/run/hooks/log"#));
    }
    let task = env.create_with(runtime, "c", &spec, Io::to_file())?;
    assert!(!env.read("/run/hooks/log")?.contains("startContainer"));
    task.start()?;
    let pid = task.pid;
    assert_eq!(task.exec("echo runs")?, "runs");
    task.remove()?;
    env.assert_clean()?;

    let mut seen = Vec::new();
    for line in env.read("/run/hooks/log")?.lines() {
        let (stage, state) = line.split_once(" /named/sh given ").unwrap_or_default();
        let state: Value = serde_json::from_str(state)?;
        assert_eq!((&state["id"], &state["bundle"]), (&"c".into(), &env.bundle("c").into()));
        seen.push(format!(
            "{stage} {} {}",
            state["status"].as_str().unwrap_or_default(),
            state["pid"]
        ));
    }
    let expected = format!(
        "prestart creating {pid}, createRuntime creating {pid}, createContainer creating 1, \
         startContainer created 1, poststart running {pid}, poststop stopped null"
    );
    if runtime == RUNC {
        // runc 1.4 runs poststart hooks at the create (libcontainer's `Container.start`). Later
        // releases run them at the start, as berth does.
        let early = |line: &String| line.starts_with("poststart");
        let expected: Vec<_> =
            expected.split(", ").map(str::to_owned).filter(|line| !early(line)).collect();
        seen.retain(|line| !early(line));
        assert_eq!(seen, expected);
    } else {
        assert_eq!(seen.join(", "), expected);
    }
    Ok(())
}

#[test]
fn a_hook_that_fails_or_hangs_fails_the_task_with_its_reason() -> Result<()> {
    let env = TestEnv::native()?;
    let mut hanging = hook("exec /bin/sleep 600");
    hanging[0]["timeout"] = 1.into();
    let failing = hook("echo broken >&2; exit 3");
    for (stage, hook, reason) in [
        ("prestart", &failing, r#"exit status: 3, output "broken""#),
        ("createRuntime", &hanging, "ran past its timeout"),
        ("createContainer", &failing, "broken"),
        ("startContainer", &failing, "broken"),
        ("poststart", &failing, "broken"),
    ] {
        let mut spec = reserving(&env, IDLE)?;
        spec["hooks"][stage] = hook.clone();
        let message = Status::of(env.run_spec(BERTH, &spec))?.message;
        assert_contains(&message, &format!("{stage} hook"));
        assert_contains(&message, reason);
        env.assert_clean()?;
    }
    Ok(())
}

#[test]
#[cfg_attr(feature = "without-conda", ignore = "needs conda-forge's runc 1.4")]
fn a_bad_hook_stops_the_same_stages_as_under_runc() -> Result<()> {
    let env = TestEnv::native()?;
    let stages = ["prestart", "createRuntime", "createContainer", "startContainer", "poststop"];
    let outcome = |runtime, bad: &str, script: &str| {
        env.write("/run/hooks/log", "")?;
        let mut spec = env.spec("echo program >>/run/hooks/log")?;
        push(&mut spec["mounts"], crate::bind("/run/hooks", "/run/hooks", &["bind"]));
        for stage in stages {
            let rest = if stage == bad { script } else { "true" };
            spec["hooks"][stage] = hook(&format!("echo {stage} >>/run/hooks/log; {rest}"));
        }
        spec["hooks"][bad][0]["timeout"] = 2.into();
        let succeeded = env.run_spec(runtime, &spec).is_ok_and(|result| result.status == 0);
        anyhow::Ok((succeeded, env.read("/run/hooks/log")?))
    };
    let failures = stages[..4].iter().map(|&stage| (stage, "exit 3"));
    for (stage, script) in failures.chain([("createRuntime", "exec /bin/sleep 600")]) {
        assert_eq!(
            outcome(BERTH, stage, script)?,
            outcome(RUNC, stage, script)?,
            "{stage}: {script}"
        );
    }
    // A difference that the manual lists.
    let (succeeded, log) = outcome(BERTH, "poststop", "exit 3")?;
    assert!(succeeded);
    assert_eq!(outcome(RUNC, "poststop", "exit 3")?, (false, log));
    Ok(())
}

#[test]
fn containerds_environment_reaches_neither_init_nor_the_hooks_that_init_runs() -> Result<()> {
    let env =
        TestEnv::with(Options { wrapper: &["env", "SECRET=containerds"], ..Options::default() })?;
    let mut spec = env.spec(IDLE)?;
    env.write("/run/hooks/log", "")?;
    push(&mut spec["mounts"], crate::bind("/run/hooks", "/run/hooks", &["bind"]));
    for stage in ["createRuntime", "createContainer", "startContainer"] {
        let home = if stage == "createRuntime" { "" } else { " $HOME" };
        let script = format!(r#"echo "{stage} $SECRET{home}" >>/run/hooks/log"#);
        spec["hooks"][stage] = json!([{"path": "/bin/sh", "args": ["sh", "-c", script]}]);
    }
    let task = env.create("c", &spec)?;
    assert!(!env.read(format!("/proc/{}/environ", task.pid))?.contains("SECRET"));
    task.start()?;
    let expected = "createRuntime containerds\ncreateContainer  \nstartContainer  /root\n";
    await_eq(|| env.read("/run/hooks/log"), expected)
}

#[test]
fn poststop_hooks_run_once_and_only_when_runc_would_run_them() -> Result<()> {
    let env = TestEnv::new()?;
    type Change = fn(&mut Value);
    let runs = |runtime, change: Change| {
        env.write("/run/hooks/log", "")?;
        let mut spec = env.spec("true")?;
        spec["hooks"]["poststop"] = hook("echo ran >>/run/hooks/log");
        change(&mut spec);
        let _ = env.run_spec(runtime, &spec);
        env.assert_clean()?;
        anyhow::Ok(env.read("/run/hooks/log")?.lines().count())
    };
    let changes: [(Change, usize); 5] = [
        (|_| {}, 1),
        (|spec| spec["root"]["path"] = "/missing".into(), 0),
        (|spec| spec["process"]["cwd"] = "relative".into(), 0),
        (|spec| spec["process"]["args"] = json!(["missing"]), 1),
        (|spec| spec["linux"]["resources"]["cpu"]["quota"] = 5.into(), 1),
    ];
    for (index, (change, expected)) in changes.into_iter().enumerate() {
        assert_eq!([runs(BERTH, change)?, runs(RUNC, change)?], [expected; 2], "change {index}");
    }
    assert_eq!(runs(BERTH, |spec| spec["annotations"]["berth.cores"] = "2".into())?, 0);

    // The first delete dies in the hook, and the second must not run it again.
    env.write("/run/hooks/log", "")?;
    let mut spec = env.spec(IDLE)?;
    spec["hooks"]["poststop"] = hook("echo ran >>/run/hooks/log; kill -KILL $PPID");
    let _ = env.launch("c", &spec)?.remove();
    env.purge("c")?;
    assert_eq!(env.read("/run/hooks/log")?, "ran\n");
    env.assert_clean()
}

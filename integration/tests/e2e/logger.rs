//! Logging programs that a client names with `binary://`.

use anyhow::{Result, ensure};
use berth_integration::{BERTH, Io, RUNC, Status, TestEnv, eventually};

use crate::{IDLE, assert_contains, await_file, numbers, on_signals, reserving};

/// Copies the two streams to files, and says how it was started.
const COPY: &str = r#"{ echo "$#" "$@" "$CONTAINER_ID" "$CONTAINER_NAMESPACE" "$HOME" "$PWD"; grep SigBlk /proc/self/status; } >/run/started
    echo >&5; exec 5>&-
    cat <&4 >>/run/err & cat <&3 >>/run/out; wait"#;

fn logger(env: &TestEnv, scheme: &str, script: &str) -> Result<Io> {
    env.write("/run/logger", format!("#!/bin/bash\n{script}"))?;
    env.sh("chmod +x /run/logger; rm -f /run/{out,err,started}")?;
    let uri = format!("{scheme}:///run/logger?--tag=a+b");
    Ok(Io { stdout: uri.clone(), stderr: uri, ..Io::default() })
}

#[test]
fn a_logger_is_started_and_fed_as_by_the_stock_shim() -> Result<()> {
    let env = TestEnv::new()?;
    let spec = env.spec("seq 200000; echo trouble >&2")?;
    let mut starts = Vec::new();
    for (runtime, scheme) in [(RUNC, "binary"), (BERTH, "binary"), (BERTH, "binary-v2")] {
        let task = env.create_with(runtime, "c", &spec, logger(&env, scheme, COPY)?)?;
        starts.push(env.read("/run/started")?);
        task.start().and(task.wait()).and(task.delete())?;
        eventually(|| {
            ensure!(
                env.read("/run/out")? == numbers(200_000) && env.read("/run/err")? == "trouble\n"
            );
            Ok(())
        })?;
        env.assert_clean()?;
    }
    assert_contains(&starts[0], "2 --tag a b c default");
    assert_eq!([&starts[1], &starts[2]], [&starts[0]; 2]);
    Ok(())
}

#[test]
fn a_logger_takes_a_terminal_and_an_exec() -> Result<()> {
    let env = TestEnv::new()?;
    let task = env.launch("c", &env.spec(IDLE)?)?;
    let io = Io { terminal: true, ..logger(&env, "binary", COPY)? };
    let exec = task.add_exec("e", &task.process("tty >&2"), io)?;
    exec.start().and(exec.wait()).and(exec.delete())?;
    assert_eq!([env.read("/run/out")?, env.read("/run/err")?], ["/dev/pts/0\r\n", ""]);
    assert_contains(&env.read("/run/started")?, "e default");
    task.remove()?;
    env.assert_clean()
}

#[test]
fn a_logger_that_is_missing_or_never_ready_fails_the_create() -> Result<()> {
    let env = TestEnv::new()?;
    let refusal = |io| {
        anyhow::Ok(Status::of(env.create_with(BERTH, "c", &reserving(&env, IDLE)?, io))?.message)
    };
    let missing = Io { stdout: "binary:///run/missing".into(), ..Io::default() };
    assert_contains(&refusal(missing)?, r#"start logger "/run/missing": no such file"#);
    assert_contains(
        &refusal(logger(&env, "binary-v2", "exec sleep 600 5>&-")?)?,
        "never said that it is ready",
    );
    env.assert_clean()
}

#[test]
fn a_logger_that_dies_is_replaced_and_one_that_lingers_gets_sigterm() -> Result<()> {
    let env = TestEnv::new()?;
    let script = "exec 5>&-; [ -e /run/out ] || { touch /run/out; exit 9; }
        trap 'echo terminated >/run/err; exit' TERM; cat <&3 >>/run/out; sleep 600 & wait";
    let spec = env.spec(&on_signals("seq 200000; exit", ""))?;
    let task = env.create_with(BERTH, "c", &spec, logger(&env, "binary", script)?)?;
    task.start()?;
    await_file(&env, task.pid, "/tmp/ready")?;
    env.kill("USR1", task.pid)?;
    env.await_log("exited with status 9, and is started again")?;
    eventually(|| {
        ensure!(env.read("/run/out")? == numbers(200_000), "not all has been logged");
        Ok(())
    })?;
    task.wait().and(task.delete())?;
    assert_eq!(env.read("/run/err")?, "terminated\n");
    Ok(())
}

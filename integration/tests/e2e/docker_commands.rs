//! Docker's commands and flags, with berth as the default runtime.

use std::io::Write;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use berth_integration::{BERTH, Docker, IMAGE, await_eq, eventually};

use crate::docker::each_docker;
use crate::{IDLE, MASK, MEMORY_HOG, MIB, assert_contains, await_file, count_of};

/// Runs the steps with berth as the default runtime. They share a dockerd, which is slow to start.
fn as_default_runtime(steps: &[fn(&Docker) -> Result<()>]) -> Result<()> {
    each_docker(|env| {
        env.reconfigure(&[("default-runtime", "berth".into()), ("bridge", "".into())])?;
        for step in steps {
            step(env)?;
            env.sh("docker ps -aq | xargs -r docker rm -f")?;
            env.assert_clean()?;
        }
        Ok(())
    })
}

#[test]
fn streams_terminals_and_files() -> Result<()> {
    as_default_runtime(&[interactive, attach_and_copy, bridge])
}

#[test]
fn signals_pauses_and_restarts() -> Result<()> {
    as_default_runtime(&[stop_and_kill, pause_and_top, restart_policy])
}

#[test]
fn resources_and_health() -> Result<()> {
    as_default_runtime(&[update_and_stats, oom_killed, health, overdue_health])
}

#[test]
fn a_container_outlives_restarts_of_dockerd_and_containerd() -> Result<()> {
    as_default_runtime(&[live_restore])
}

/// Starts container `app`, and returns init's pid once `setup` has run.
fn launch(env: &Docker, flags: &str, setup: &str) -> Result<u32> {
    let script = format!("{setup}\ntouch /tmp/ready; while :; do sleep 600 & wait; done");
    env.docker(&format!("run -d --name app {flags} {IMAGE} sh -c"), &[&script])?.ok()?;
    ensure!(env.shims().len() == 1, "berth does not run it");
    let pid = env.pid("app")?;
    await_file(env, pid, "/tmp/ready").map(|()| pid)
}

fn await_logs(env: &Docker, expected: &str) -> Result<()> {
    await_eq(|| env.docker("logs app", &[])?.ok(), expected)
}

fn interactive(env: &Docker) -> Result<()> {
    launch(env, "", "")?;
    let script = r#"read line; echo "got $line on $(tty)"; exit 7"#;
    for command in [format!("run --rm -it --init {IMAGE}"), "exec -it app".to_owned()] {
        let command = format!("docker {command} sh -c '{script}'");
        let mut terminal = env.command(["script", "-qec", &command, "/dev/null"]);
        let mut terminal = terminal.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let mut keyboard = terminal.stdin.take().context("no pipe")?;
        keyboard.write_all(b"typed\n")?;
        let result = terminal.wait_with_output()?;
        assert_contains(&String::from_utf8_lossy(&result.stdout), "got typed on /dev/pts/0");
        assert_eq!(result.status.code(), Some(7));
    }
    assert_eq!(
        env.docker(&format!("run --rm --init {IMAGE} cat /proc/1/comm"), &[])?.ok()?,
        "docker-init"
    );
    assert_eq!(env.sh("seq 50000 | docker exec -i app wc -l")?, "50000");
    Ok(())
}

fn attach_and_copy(env: &Docker) -> Result<()> {
    let script = "read line; echo out $line; cat /in >&2; echo made >/out; exit 3";
    env.docker(&format!("run -di --name app {IMAGE} sh -c"), &[script])?.ok()?;
    env.sh("echo copied >/run/tmp/in; docker cp /run/tmp/in app:/in; mkfifo /run/tmp/keys")?;
    // Stdin stays open, or the client would detach before the output arrives.
    let result =
        env.run(&["bash", "-c", "exec <>/run/tmp/keys; echo hello >&0; docker attach app"])?;
    assert_eq!((result.status, &*result.stdout, &*result.stderr), (3, "out hello\n", "copied\n"));
    let logs = env.docker("logs app", &[])?;
    assert_eq!((logs.stdout, logs.stderr), (result.stdout, result.stderr));
    assert_eq!(env.sh("docker cp app:/out - | tar -xO")?, "made");
    Ok(())
}

fn bridge(env: &Docker) -> Result<()> {
    launch(env, "", "echo served >/tmp/page; httpd -p 80 -h /tmp")?;
    let address = env.inspect("app", "{{.NetworkSettings.Networks.bridge.IPAddress}}")?;
    let fetch = format!("run --rm {IMAGE} wget -qO- http://{address}/page");
    assert_eq!(env.docker(&fetch, &[])?.ok()?, "served");
    Ok(())
}

fn stop_and_kill(env: &Docker) -> Result<()> {
    launch(
        env,
        "",
        "for signal in 1 10 28 37 64; do trap \"echo $signal\" $signal; done; trap 'exit 5' TERM",
    )?;
    let mut expected = Vec::new();
    for (name, number) in
        [("HUP", "1"), ("SIGUSR1", "10"), ("WINCH", "28"), ("RTMIN+3", "37"), ("64", "64")]
    {
        env.docker("kill -s", &[name, "app"])?.ok()?;
        expected.push(number);
        await_logs(env, &expected.join("\n"))?;
    }
    env.docker("stop -t 600 app", &[])?.ok()?;
    assert_eq!(env.inspect("app", "{{.State.ExitCode}}")?, "5");
    env.sh("docker start app; docker kill app")?;
    assert_eq!(env.inspect("app", "{{.State.ExitCode}} {{.State.OOMKilled}}")?, "137 false");
    Ok(())
}

fn pause_and_top(env: &Docker) -> Result<()> {
    let pid = launch(env, "", "trap 'echo woken' USR1")?;
    env.docker("exec -d app sleep 700", &[])?.ok()?;
    eventually(|| {
        let top = env.docker("top app -o pid,args", &[])?.ok()?;
        ensure!(top.lines().count() == 4 && top.contains("sleep 700"), "{top}");
        Ok(())
    })?;
    env.docker("pause app", &[])?.ok()?;
    let freezer = env.cgroup_dir("freezer", &env.cgroups(pid)?[0]);
    let state =
        env.sh(&format!("cat {freezer}/freezer.state 2>&- || cat {freezer}/cgroup.events"))?;
    assert!(state == "FROZEN" || state.contains("frozen 1"), "{state}");
    env.kill("USR1", pid)?;
    assert_contains(&env.docker("exec app true", &[])?.stderr, "paused");
    env.docker("unpause app", &[])?.ok()?;
    await_logs(env, "woken")?;
    env.docker("pause app", &[])?.ok().map(drop)
}

fn restart_policy(env: &Docker) -> Result<()> {
    let flags = "--restart on-failure:3 --annotation berth.cores=1";
    env.docker(&format!("run -d --name app {flags} {IMAGE} sh -c"), &[&format!("{MASK}; exit 9")])?
        .ok()?;
    let state = "{{.State.Status}} {{.RestartCount}} {{.State.ExitCode}}";
    await_eq(|| env.inspect("app", state), "exited 3 9")?;
    await_logs(env, "1\n1\n1\n1")
}

fn update_and_stats(env: &Docker) -> Result<()> {
    let parent = if env.systemd { "chosen.slice" } else { "chosen" };
    let flags = format!("--cpuset-cpus 1 --cgroup-parent {parent} -m 32m --memory-swap 32m");
    let pid = launch(env, &flags, "head -c 9000000 /dev/zero >/dev/shm/held")?;
    let cgroup = env.cgroups(pid)?.remove(0);
    assert!(cgroup.starts_with(&format!("/{parent}/")) && env.mask(pid)? == "1", "{cgroup}");

    env.docker("update --cpuset-cpus 0 -m 64m --memory-swap 64m --pids-limit 50 app", &[])?.ok()?;
    let limit = if env.is_cgroup_v2() { "memory.max" } else { "memory.limit_in_bytes" };
    let limit = env.read(format!("{}/{limit}", env.cgroup_dir("memory", &cgroup)))?;
    assert_eq!((env.mask(pid)?.as_str(), limit.trim().parse()?), ("0", 64 * MIB));
    let stats = env.docker("stats --no-stream app --format", &["{{.PIDs}} {{.MemUsage}}"])?.ok()?;
    let used = stats.strip_prefix("2 ").and_then(|rest| rest.strip_suffix("MiB / 64MiB"));
    assert!(used.context(stats.clone())?.parse::<f64>()? > 8.5, "{stats}");
    Ok(())
}

fn oom_killed(env: &Docker) -> Result<()> {
    let result =
        env.docker(&format!("run --name app -m 8m --memory-swap 8m {IMAGE} {MEMORY_HOG}"), &[])?;
    assert_eq!((result.status, &*env.inspect("app", "{{.State.OOMKilled}}")?), (137, "true"));
    Ok(())
}

fn health(env: &Docker) -> Result<()> {
    let flags = "--health-cmd /tmp/check --health-interval 50ms --health-retries 1";
    launch(env, flags, "")?;
    await_eq(|| env.inspect("app", "{{.State.Health.Status}}"), "unhealthy")?;
    env.docker("exec app sh -c", &["echo 'exit 0' >/tmp/check; chmod +x /tmp/check"])?.ok()?;
    await_eq(|| env.inspect("app", "{{.State.Health.Status}}"), "healthy")
}

fn overdue_health(env: &Docker) -> Result<()> {
    let flags = "--health-interval 10ms --health-timeout 1s --health-cmd";
    let run = format!("run -d --name app --runtime {BERTH} {flags}");
    env.docker(&run, &["sleep 800; true", IMAGE, "sh", "-c", IDLE])?.ok()?;
    eventually(|| {
        let streak: u32 = env.inspect("app", "{{.State.Health.FailingStreak}}")?.parse()?;
        ensure!(streak >= 3, "{streak} checks have failed");
        Ok(())
    })?;
    assert!(count_of(env, "sleep 800") <= 1, "{:#?}", env.processes());
    Ok(())
}

fn live_restore(env: &Docker) -> Result<()> {
    let pid =
        launch(env, "--annotation berth.cores=1", "trap 'echo during' USR1; trap 'exit 5' TERM")?;
    env.stop_dockerd("TERM")?;
    env.kill("USR1", pid)?;
    env.stop_containerd("TERM").and_then(|()| env.start_containerd())?;
    env.start_dockerd()?;
    await_logs(env, "during")?;
    env.stop_dockerd("KILL").and_then(|()| env.start_dockerd())?;
    assert_eq!((env.pid("app")?, &*env.docker("exec app sh -c", &[MASK])?.ok()?), (pid, "1"));
    env.docker("stop -t 600 app", &[])?.ok()?;
    assert_eq!(env.inspect("app", "{{.State.ExitCode}}")?, "5");
    Ok(())
}

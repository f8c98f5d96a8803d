//! Docker's commands and flags, with berth as the default runtime.

use std::io::Write;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use berth_integration::{BERTH, Docker, IMAGE, await_eq, eventually};

use crate::docker::each_docker;
use crate::{GLUTTON, IDLE, MASK, MIB, assert_contains, await_file, count_of};

/// A daemon takes a while to start, so each runs several of these.
fn by_default(steps: &[fn(&Docker) -> Result<()>]) -> Result<()> {
    each_docker(|bed| {
        bed.reconfigure(&[("default-runtime", "berth".into()), ("bridge", "".into())])?;
        for step in steps {
            step(bed)?;
            bed.sh("docker ps -aq | xargs -r docker rm -f")?;
            bed.assert_clean()?;
        }
        Ok(())
    })
}

#[test]
fn streams_terminals_and_files() -> Result<()> {
    by_default(&[interactive, attach_and_copy, bridge])
}

#[test]
fn signals_pauses_and_restarts() -> Result<()> {
    by_default(&[stop_and_kill, pause_and_top, restart_policy])
}

#[test]
fn resources_and_health() -> Result<()> {
    by_default(&[update_and_stats, oom_killed, health, overdue_health])
}

#[test]
fn a_container_outlives_restarts_of_dockerd_and_containerd() -> Result<()> {
    by_default(&[live_restore])
}

/// Starts container `app`, and returns init's pid once `setup` has run.
fn launch(bed: &Docker, flags: &str, setup: &str) -> Result<u32> {
    let script = format!("{setup}\ntouch /tmp/ready; while :; do sleep 600 & wait; done");
    bed.docker(&format!("run -d --name app {flags} {IMAGE} sh -c"), &[&script])?.ok()?;
    ensure!(bed.shims().len() == 1, "berth does not run it");
    let pid = bed.pid("app")?;
    await_file(bed, pid, "/tmp/ready").map(|()| pid)
}

fn await_logs(bed: &Docker, expected: &str) -> Result<()> {
    await_eq(|| bed.docker("logs app", &[])?.ok(), expected)
}

fn interactive(bed: &Docker) -> Result<()> {
    launch(bed, "", "")?;
    let script = r#"read line; echo "got $line on $(tty)"; exit 7"#;
    for command in [format!("run --rm -it --init {IMAGE}"), "exec -it app".to_owned()] {
        let command = format!("docker {command} sh -c '{script}'");
        let mut terminal = bed.command(["script", "-qec", &command, "/dev/null"]);
        let mut terminal = terminal.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let mut keyboard = terminal.stdin.take().context("no pipe")?;
        keyboard.write_all(b"typed\n")?;
        let ran = terminal.wait_with_output()?;
        assert_contains(&String::from_utf8_lossy(&ran.stdout), "got typed on /dev/pts/0");
        assert_eq!(ran.status.code(), Some(7));
    }
    assert_eq!(
        bed.docker(&format!("run --rm --init {IMAGE} cat /proc/1/comm"), &[])?.ok()?,
        "docker-init"
    );
    assert_eq!(bed.sh("seq 50000 | docker exec -i app wc -l")?, "50000");
    Ok(())
}

fn attach_and_copy(bed: &Docker) -> Result<()> {
    let script = "read line; echo out $line; cat /in >&2; echo made >/out; exit 3";
    bed.docker(&format!("run -di --name app {IMAGE} sh -c"), &[script])?.ok()?;
    bed.sh("echo copied >/run/tmp/in; docker cp /run/tmp/in app:/in; mkfifo /run/tmp/keys")?;
    // The input stays open, or the client would leave before the answer.
    let ran =
        bed.run(&["bash", "-c", "exec <>/run/tmp/keys; echo hello >&0; docker attach app"])?;
    assert_eq!((ran.status, &*ran.stdout, &*ran.stderr), (3, "out hello\n", "copied\n"));
    let logs = bed.docker("logs app", &[])?;
    assert_eq!((logs.stdout, logs.stderr), (ran.stdout, ran.stderr));
    assert_eq!(bed.sh("docker cp app:/out - | tar -xO")?, "made");
    Ok(())
}

fn bridge(bed: &Docker) -> Result<()> {
    launch(bed, "", "echo served >/tmp/page; httpd -p 80 -h /tmp")?;
    let address = bed.inspect("app", "{{.NetworkSettings.Networks.bridge.IPAddress}}")?;
    let fetch = format!("run --rm {IMAGE} wget -qO- http://{address}/page");
    assert_eq!(bed.docker(&fetch, &[])?.ok()?, "served");
    Ok(())
}

fn stop_and_kill(bed: &Docker) -> Result<()> {
    launch(
        bed,
        "",
        "for signal in 1 10 28 37 64; do trap \"echo $signal\" $signal; done; trap 'exit 5' TERM",
    )?;
    let mut expected = Vec::new();
    for (name, number) in
        [("HUP", "1"), ("SIGUSR1", "10"), ("WINCH", "28"), ("RTMIN+3", "37"), ("64", "64")]
    {
        bed.docker("kill -s", &[name, "app"])?.ok()?;
        expected.push(number);
        await_logs(bed, &expected.join("\n"))?;
    }
    bed.docker("stop -t 600 app", &[])?.ok()?;
    assert_eq!(bed.inspect("app", "{{.State.ExitCode}}")?, "5");
    bed.sh("docker start app; docker kill app")?;
    assert_eq!(bed.inspect("app", "{{.State.ExitCode}} {{.State.OOMKilled}}")?, "137 false");
    Ok(())
}

fn pause_and_top(bed: &Docker) -> Result<()> {
    let pid = launch(bed, "", "trap 'echo woken' USR1")?;
    bed.docker("exec -d app sleep 700", &[])?.ok()?;
    eventually(|| {
        let top = bed.docker("top app -o pid,args", &[])?.ok()?;
        ensure!(top.lines().count() == 4 && top.contains("sleep 700"), "{top}");
        Ok(())
    })?;
    bed.docker("pause app", &[])?.ok()?;
    let freezer = bed.cgroup_dir("freezer", &bed.cgroups(pid)?[0]);
    let state =
        bed.sh(&format!("cat {freezer}/freezer.state 2>&- || cat {freezer}/cgroup.events"))?;
    assert!(state == "FROZEN" || state.contains("frozen 1"), "{state}");
    bed.kill("USR1", pid)?;
    assert_contains(&bed.docker("exec app true", &[])?.stderr, "paused");
    bed.docker("unpause app", &[])?.ok()?;
    await_logs(bed, "woken")?;
    bed.docker("pause app", &[])?.ok().map(drop)
}

fn restart_policy(bed: &Docker) -> Result<()> {
    let flags = "--restart on-failure:3 --annotation berth.cores=1";
    bed.docker(&format!("run -d --name app {flags} {IMAGE} sh -c"), &[&format!("{MASK}; exit 9")])?
        .ok()?;
    let state = "{{.State.Status}} {{.RestartCount}} {{.State.ExitCode}}";
    await_eq(|| bed.inspect("app", state), "exited 3 9")?;
    await_logs(bed, "1\n1\n1\n1")
}

fn update_and_stats(bed: &Docker) -> Result<()> {
    let parent = if bed.systemd { "chosen.slice" } else { "chosen" };
    let flags = format!("--cpuset-cpus 1 --cgroup-parent {parent} -m 32m --memory-swap 32m");
    let pid = launch(bed, &flags, "head -c 9000000 /dev/zero >/dev/shm/held")?;
    let cgroup = bed.cgroups(pid)?.remove(0);
    assert!(cgroup.starts_with(&format!("/{parent}/")) && bed.mask(pid)? == "1", "{cgroup}");

    bed.docker("update --cpuset-cpus 0 -m 64m --memory-swap 64m --pids-limit 50 app", &[])?.ok()?;
    let limit = if bed.is_cgroup_v2() { "memory.max" } else { "memory.limit_in_bytes" };
    let limit = bed.read(format!("{}/{limit}", bed.cgroup_dir("memory", &cgroup)))?;
    assert_eq!((bed.mask(pid)?.as_str(), limit.trim().parse()?), ("0", 64 * MIB));
    let stats = bed.docker("stats --no-stream app --format", &["{{.PIDs}} {{.MemUsage}}"])?.ok()?;
    let used = stats.strip_prefix("2 ").and_then(|rest| rest.strip_suffix("MiB / 64MiB"));
    assert!(used.context(stats.clone())?.parse::<f64>()? > 8.5, "{stats}");
    Ok(())
}

fn oom_killed(bed: &Docker) -> Result<()> {
    let ran =
        bed.docker(&format!("run --name app -m 8m --memory-swap 8m {IMAGE} {GLUTTON}"), &[])?;
    assert_eq!((ran.status, &*bed.inspect("app", "{{.State.OOMKilled}}")?), (137, "true"));
    Ok(())
}

fn health(bed: &Docker) -> Result<()> {
    let flags = "--health-cmd /tmp/check --health-interval 50ms --health-retries 1";
    launch(bed, flags, "")?;
    await_eq(|| bed.inspect("app", "{{.State.Health.Status}}"), "unhealthy")?;
    bed.docker("exec app sh -c", &["echo 'exit 0' >/tmp/check; chmod +x /tmp/check"])?.ok()?;
    await_eq(|| bed.inspect("app", "{{.State.Health.Status}}"), "healthy")
}

fn overdue_health(bed: &Docker) -> Result<()> {
    let flags = "--health-interval 10ms --health-timeout 1s --health-cmd";
    let run = format!("run -d --name app --runtime {BERTH} {flags}");
    bed.docker(&run, &["sleep 800; true", IMAGE, "sh", "-c", IDLE])?.ok()?;
    eventually(|| {
        let streak: u32 = bed.inspect("app", "{{.State.Health.FailingStreak}}")?.parse()?;
        ensure!(streak >= 3, "{streak} checks have failed");
        Ok(())
    })?;
    assert!(count_of(bed, "sleep 800") <= 1, "{:#?}", bed.processes());
    Ok(())
}

fn live_restore(bed: &Docker) -> Result<()> {
    let pid =
        launch(bed, "--annotation berth.cores=1", "trap 'echo during' USR1; trap 'exit 5' TERM")?;
    bed.stop_dockerd("TERM")?;
    bed.kill("USR1", pid)?;
    bed.stop_containerd("TERM").and_then(|()| bed.start_containerd())?;
    bed.start_dockerd()?;
    await_logs(bed, "during")?;
    bed.stop_dockerd("KILL").and_then(|()| bed.start_dockerd())?;
    assert_eq!((bed.pid("app")?, &*bed.docker("exec app sh -c", &[MASK])?.ok()?), (pid, "1"));
    bed.docker("stop -t 600 app", &[])?.ok()?;
    assert_eq!(bed.inspect("app", "{{.State.ExitCode}}")?, "5");
    Ok(())
}

//! Output while the container manager is down.

use std::io::Read;

use anyhow::{Result, ensure};
use berth_integration::{
    BERTH, CONTAINERDS, DOCKERS, Docker, IMAGE, Io, Options, Pod, Task, TestEnv, eventually,
    is_guest,
};

use crate::{
    annotated, await_exit, await_file, fifo, iterations, numbers, on_signals, reader, without_gaps,
};

/// The last number of the first outage, and the padding of each line. The emulated guest is too slow
/// for so many lines, and gets as many bytes in fewer.
fn lines() -> (u32, String) {
    if is_guest() { (5000, "-".repeat(250)) } else { (200_000, String::new()) }
}

/// A script that prints consecutive numbers. At SIGUSR1 it prints more than the pipes hold. At
/// SIGUSR2 it does so again, and exits.
fn counter() -> String {
    let (half, padding) = lines();
    let first = format!("count 101 {half}; touch /tmp/said");
    let script = on_signals(&first, &format!("count {} {}; exit 7", half + 1, half * 2));
    format!("count() {{ seq $1 $2 | sed s/$/{padding}/; }}; count 1 100; {script}")
}

/// Stops the container manager twice. The container keeps running during the first outage, and
/// exits during the second.
fn count_through_outages(
    env: &TestEnv,
    init: u32,
    [stop, start]: [&dyn Fn() -> Result<()>; 2],
    log: impl Fn() -> Result<String>,
) -> Result<()> {
    let (half, padding) = lines();
    let await_log = |last| {
        let expected = numbers(last).replace('\n', &format!("{padding}\n"));
        eventually(|| {
            let log = log()?;
            ensure!(log == expected, "the log has {} of {last} lines", log.lines().count());
            Ok(())
        })
    };
    await_log(100)?;
    await_file(env, init, "/tmp/ready")?;
    stop()?;
    env.kill("USR1", init)?;
    await_file(env, init, "/tmp/said")?;
    start()?;
    await_log(half)?;

    stop()?;
    env.kill("USR2", init)?;
    await_exit(env, init)?;
    // The outage must last longer than an exit waits for a reader.
    std::thread::sleep(std::time::Duration::from_secs(1));
    start()?;
    await_log(half * 2)
}

#[test]
fn a_pod_keeps_counting_while_containerd_is_down_and_every_number_arrives_once() -> Result<()> {
    for containerd in CONTAINERDS {
        let env = TestEnv::with(Options { containerd, cri: true, ..Options::default() })?;
        env.import_image("k8s.io")?;
        let app = Pod::run(&env, "berth", "p", &[])?.start("app", 0, &counter())?;
        let (stop, start) = (|| env.stop_containerd("KILL"), || env.start_containerd());
        count_through_outages(&env, app.pid()?, [&stop, &start], || {
            Ok(app.log()?.join("\n") + "\n")
        })?;
        assert_eq!(app.wait()?, 7, "{containerd}");
        assert_eq!(env.list("/var/log/berth"), [""; 0]);
    }
    Ok(())
}

#[test]
fn a_container_keeps_counting_while_dockerd_is_down_and_every_number_arrives_once() -> Result<()> {
    for versions in DOCKERS {
        let docker = Docker::start(versions)?;
        let run = format!("run -d --name db --network none --runtime {BERTH} {IMAGE} sh -c");
        docker.docker(&run, &[&counter()])?.ok()?;
        let init = docker.pid("db")?;
        let (stop, start) = (|| docker.stop_dockerd("TERM"), || docker.start_dockerd());
        count_through_outages(&docker, init, [&stop, &start], || {
            Ok(docker.docker("logs db", &[])?.stdout)
        })?;
        assert_eq!(docker.docker("wait db", &[])?.ok()?, "7");
    }
    Ok(())
}

/// A task whose stdout goes to a FIFO, and the path of that.
fn writing<'a>(env: &'a TestEnv, script: &str, when_full: &str) -> Result<(Task<'a>, String)> {
    let stdout = fifo(env, when_full)?;
    let spec = annotated(env, script, &[("berth.log-full", when_full)])?;
    let task =
        env.create_with(BERTH, when_full, &spec, Io { stdout: stdout.clone(), ..Io::default() })?;
    Ok((task, stdout))
}

/// The size of the only shim's spools.
fn spooled(env: &TestEnv) -> Result<u64> {
    let fds = format!("/proc/{}/fd", env.shims()[0].pid);
    let sizes =
        env.sh(&format!("find {fds} -lname '/var/log/berth/*' -exec stat -Lc %s {{}} +"))?;
    sizes.lines().map(|size| Ok(size.parse::<u64>()?)).sum()
}

#[test]
fn a_full_spool_blocks_the_application_until_a_reader_comes() -> Result<()> {
    let env = TestEnv::new()?;
    env.set_settings("[logs]\nspool = '300k'")?;
    let (task, path) = writing(&env, "seq 1000000", "block")?;
    task.start()?;
    env.await_log("output is held until the container manager reads it")?;
    assert_eq!((spooled(&env)?, task.state()?.status), (300 << 10, 2));
    // Readers that leave again make the spool wrap around.
    let mut text = String::new();
    while reader(&env, &path)?.take(200_003).read_to_string(&mut text)? == 200_003 {
        assert!(spooled(&env).unwrap_or(0) <= 300 << 10);
    }
    assert!(text == numbers(1_000_000), "got {} bytes", text.len());
    assert_eq!((task.wait()?, spooled(&env)?), (0, 0));
    Ok(())
}

#[test]
fn with_drop_the_application_keeps_running_and_the_gap_is_counted_and_marked() -> Result<()> {
    for (spool, disk) in [("300k", "64m"), ("0", "64m"), ("64m", "200k")] {
        let env = TestEnv::new()?;
        env.set_settings(&format!("[logs]\nspool = '{spool}'"))?;
        env.sh(&format!(
            "mkdir /var/log/berth; mount -t tmpfs -o size={disk} tmpfs /var/log/berth"
        ))?;
        let (task, path) = writing(&env, "seq 1000000", "drop")?;
        task.start()?;
        assert_eq!(task.wait()?, 0);
        let (text, all) = (std::io::read_to_string(reader(&env, &path)?)?, numbers(1_000_000));
        let (kept, lost) = without_gaps(&text)?;
        assert!(lost > 0 && all.starts_with(kept[0]), "spool {spool}, disk {disk}");
        assert_eq!(kept.concat().len() + lost, all.len());
        env.await_log("bytes of output\"")?;
    }
    Ok(())
}

#[test]
fn with_drop_a_reader_that_is_merely_slow_gets_every_byte() -> Result<()> {
    let env = TestEnv::new()?;
    env.set_settings("[logs]\nspool = 0")?;
    let (task, path) = writing(&env, "seq 1000000", "drop")?;
    let mut output = reader(&env, &path)?;
    task.start()?;
    eventually(|| {
        let waits_in = env.read(format!("/proc/{}/wchan", task.pid))?;
        ensure!(waits_in.contains("pipe_write"), "the application is not blocked: {waits_in}");
        Ok(())
    })?;
    assert!(std::io::read_to_string(&mut output)? == numbers(1_000_000));
    Ok(())
}

#[test]
fn a_spool_on_a_full_disk_resumes_when_space_is_freed() -> Result<()> {
    let env = TestEnv::new()?;
    env.sh("mkdir /var/log/berth; mount -t tmpfs -o size=200k tmpfs /var/log/berth")?;
    let (task, path) = writing(&env, "seq 1000000", "block")?;
    task.start()?;
    env.await_log("No space left on device")?;
    env.sh("mount -o remount,size=64m /var/log/berth")?;
    assert_eq!(task.wait()?, 0);
    assert!(std::io::read_to_string(reader(&env, &path)?)? == numbers(1_000_000));
    Ok(())
}

#[test]
fn a_spool_that_has_filled_the_log_files_disk_is_still_replayed() -> Result<()> {
    let env = TestEnv::new()?;
    env.set_settings("[logs]\nto = 'both'\nformat = 'raw'\nmax_size = '256k'\nmax_files = 2")?;
    env.sh("mkdir /var/log/berth; mount -t tmpfs -o size=2m tmpfs /var/log/berth")?;
    let script = format!("seq 150000; {}", on_signals("seq 150001 200000; exit 0", ""));
    let (task, path) = writing(&env, &script, "block")?;
    task.start()?;
    await_file(&env, task.pid, "/tmp/ready")?;
    env.sh("cat /dev/zero >/var/log/berth/filler 2>&- || true")?;
    env.kill("USR1", task.pid)?;
    env.await_log("No space left on device")?;
    assert!(std::io::read_to_string(reader(&env, &path)?)? == numbers(200_000));
    Ok(())
}

#[test]
fn descriptors_are_the_same_after_twenty_restarts_of_containerd() -> Result<()> {
    let env = TestEnv::with(Options { cri: true, ..Options::default() })?;
    env.import_image("k8s.io")?;
    let pod = Pod::run(&env, "berth", "p", &[("berth.log", "both")])?;
    let app = pod.start(
        "app",
        0,
        &on_signals("yes $(seq -s x 500) | head -n 1500; touch /tmp/$((n += 1))", ""),
    )?;
    let (init, shim) = (app.pid()?, env.shims()[0].pid);
    await_file(&env, init, "/tmp/ready")?;
    let resource_usage = || env.resource_usage(shim).map(|it| (it.descriptors, it.threads));
    let before = eventually(|| {
        resource_usage().and_then(|it| if it.1 == 2 { Ok(it) } else { anyhow::bail!("busy") })
    })?;
    for iteration in iterations(20).map(|iteration| iteration + 1) {
        env.stop_containerd("KILL")?;
        env.kill("USR1", init)?;
        await_file(&env, init, &format!("/tmp/{iteration}"))?;
        env.start_containerd()?;
        eventually(|| {
            ensure!(
                app.log()?.len() == iteration * 1500,
                "iteration {iteration} is not in the log"
            );
            Ok(())
        })?;
    }
    eventually(|| {
        // The first count can include the connection that took the start's events.
        let now = resource_usage()?;
        ensure!(now.0 <= before.0 && now.1 == 2, "{now:?}, and before {before:?}");
        Ok(())
    })
}

//! Output while the engine is away.

use std::io::Read;

use anyhow::{Result, ensure};
use berth_integration::{
    BERTH, Bed, CONTAINERDS, DOCKERS, Docker, IMAGE, Io, Options, Pod, Task, eventually,
};

use crate::{
    annotated, await_death, await_file, fifo, numbers, on_signals, reader, rounds, without_gaps,
};

/// Counts on at SIGUSR1, through more than any pipes hold; and again at SIGUSR2, and exits.
fn counter() -> String {
    let script = on_signals("seq 101 200000; touch /tmp/said", "seq 200001 400000; exit 7");
    format!("seq 100; {script}")
}

/// Takes the engine away twice. The first time the container runs on, and the second time it exits.
fn count_through_outages(
    bed: &Bed,
    init: u32,
    [stop, start]: [&dyn Fn() -> Result<()>; 2],
    log: impl Fn() -> Result<String>,
) -> Result<()> {
    let await_log = |last| {
        let expected = numbers(last);
        eventually(|| {
            let log = log()?;
            ensure!(log == expected, "the log has {} of {last} lines", log.lines().count());
            Ok(())
        })
    };
    await_log(100)?;
    await_file(bed, init, "/tmp/ready")?;
    stop()?;
    bed.kill("USR1", init)?;
    await_file(bed, init, "/tmp/said")?;
    start()?;
    await_log(200_000)?;

    stop()?;
    bed.kill("USR2", init)?;
    await_death(bed, init)?;
    // The outage is to outlast the time for which an exit waits for any reader.
    std::thread::sleep(std::time::Duration::from_secs(1));
    start()?;
    await_log(400_000)
}

#[test]
fn a_pod_keeps_counting_while_containerd_is_down_and_every_number_arrives_once() -> Result<()> {
    for containerd in CONTAINERDS {
        let bed = Bed::with(Options { containerd, cri: true, ..Options::default() })?;
        bed.import_image("k8s.io")?;
        let app = Pod::run(&bed, "berth", "p", &[])?.start("app", 0, &counter())?;
        let (stop, start) = (|| bed.stop_containerd("KILL"), || bed.start_containerd());
        count_through_outages(&bed, app.pid()?, [&stop, &start], || {
            Ok(app.log()?.join("\n") + "\n")
        })?;
        assert_eq!(app.wait()?, 7, "{containerd}");
        assert_eq!(bed.list("/var/log/berth"), [""; 0]);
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
fn writing<'a>(bed: &'a Bed, script: &str, when_full: &str) -> Result<(Task<'a>, String)> {
    let stdout = fifo(bed, when_full)?;
    let spec = annotated(bed, script, &[("berth.log-full", when_full)])?;
    let task =
        bed.create_with(BERTH, when_full, &spec, Io { stdout: stdout.clone(), ..Io::default() })?;
    Ok((task, stdout))
}

/// The size of the only shim's spools.
fn spooled(bed: &Bed) -> Result<u64> {
    let fds = format!("/proc/{}/fd", bed.shims()[0].pid);
    let sizes =
        bed.sh(&format!("find {fds} -lname '/var/log/berth/*' -exec stat -Lc %s {{}} +"))?;
    sizes.lines().map(|size| Ok(size.parse::<u64>()?)).sum()
}

#[test]
fn a_full_spool_holds_the_application_until_a_reader_comes() -> Result<()> {
    let bed = Bed::new()?;
    bed.set_settings("[logs]\nspool = '300k'")?;
    let (task, path) = writing(&bed, "seq 1000000", "block")?;
    task.start()?;
    bed.await_log("output is held until the engine reads it")?;
    assert_eq!((spooled(&bed)?, task.state()?.status), (300 << 10, 2));
    // Readers that leave again make the spool wrap around.
    let mut text = String::new();
    while reader(&bed, &path)?.take(200_003).read_to_string(&mut text)? == 200_003 {
        assert!(spooled(&bed).unwrap_or(0) <= 300 << 10);
    }
    assert!(text == numbers(1_000_000), "got {} bytes", text.len());
    assert_eq!((task.wait()?, spooled(&bed)?), (0, 0));
    Ok(())
}

#[test]
fn with_drop_the_application_runs_on_and_the_gap_is_counted_and_marked() -> Result<()> {
    for (spool, disk) in [("300k", "64m"), ("0", "64m"), ("64m", "200k")] {
        let bed = Bed::new()?;
        bed.set_settings(&format!("[logs]\nspool = '{spool}'"))?;
        bed.sh(&format!(
            "mkdir /var/log/berth; mount -t tmpfs -o size={disk} tmpfs /var/log/berth"
        ))?;
        let (task, path) = writing(&bed, "seq 1000000", "drop")?;
        task.start()?;
        assert_eq!(task.wait()?, 0);
        let (text, all) = (std::io::read_to_string(reader(&bed, &path)?)?, numbers(1_000_000));
        let (kept, lost) = without_gaps(&text)?;
        assert!(lost > 0 && all.starts_with(kept[0]), "spool {spool}, disk {disk}");
        assert_eq!(kept.concat().len() + lost, all.len());
        bed.await_log("bytes of output\"")?;
    }
    Ok(())
}

#[test]
fn with_drop_a_reader_that_is_merely_slow_gets_every_byte() -> Result<()> {
    let bed = Bed::new()?;
    bed.set_settings("[logs]\nspool = 0")?;
    let (task, path) = writing(&bed, "seq 1000000", "drop")?;
    let mut output = reader(&bed, &path)?;
    task.start()?;
    eventually(|| {
        let waits_in = bed.read(format!("/proc/{}/wchan", task.pid))?;
        ensure!(waits_in.contains("pipe_write"), "the application is not held: {waits_in}");
        Ok(())
    })?;
    assert!(std::io::read_to_string(&mut output)? == numbers(1_000_000));
    Ok(())
}

#[test]
fn a_spool_on_a_full_disk_goes_on_by_itself_when_there_is_room() -> Result<()> {
    let bed = Bed::new()?;
    bed.sh("mkdir /var/log/berth; mount -t tmpfs -o size=200k tmpfs /var/log/berth")?;
    let (task, path) = writing(&bed, "seq 1000000", "block")?;
    task.start()?;
    bed.await_log("No space left on device")?;
    bed.sh("mount -o remount,size=64m /var/log/berth")?;
    assert_eq!(task.wait()?, 0);
    assert!(std::io::read_to_string(reader(&bed, &path)?)? == numbers(1_000_000));
    Ok(())
}

#[test]
fn a_spool_that_has_filled_the_log_files_disk_is_still_replayed() -> Result<()> {
    let bed = Bed::new()?;
    bed.set_settings("[logs]\nto = 'both'\nformat = 'raw'\nmax_size = '256k'\nmax_files = 2")?;
    bed.sh("mkdir /var/log/berth; mount -t tmpfs -o size=2m tmpfs /var/log/berth")?;
    let script = format!("seq 150000; {}", on_signals("seq 150001 200000; exit 0", ""));
    let (task, path) = writing(&bed, &script, "block")?;
    task.start()?;
    await_file(&bed, task.pid, "/tmp/ready")?;
    bed.sh("cat /dev/zero >/var/log/berth/ballast 2>&- || true")?;
    bed.kill("USR1", task.pid)?;
    bed.await_log("No space left on device")?;
    assert!(std::io::read_to_string(reader(&bed, &path)?)? == numbers(200_000));
    Ok(())
}

#[test]
fn descriptors_are_the_same_after_twenty_restarts_of_the_engine() -> Result<()> {
    let bed = Bed::with(Options { cri: true, ..Options::default() })?;
    bed.import_image("k8s.io")?;
    let pod = Pod::run(&bed, "berth", "p", &[("berth.log", "both")])?;
    let app = pod.start(
        "app",
        0,
        &on_signals("yes $(seq -s x 500) | head -n 1500; touch /tmp/$((n += 1))", ""),
    )?;
    let (init, shim) = (app.pid()?, bed.shims()[0].pid);
    await_file(&bed, init, "/tmp/ready")?;
    let footprint = || bed.footprint(shim).map(|it| (it.descriptors, it.threads));
    let before = eventually(|| {
        footprint().and_then(|it| if it.1 == 1 { Ok(it) } else { anyhow::bail!("busy") })
    })?;
    for round in rounds(20).map(|round| round + 1) {
        bed.stop_containerd("KILL")?;
        bed.kill("USR1", init)?;
        await_file(&bed, init, &format!("/tmp/{round}"))?;
        bed.start_containerd()?;
        eventually(|| {
            ensure!(app.log()?.len() == round * 1500, "round {round} is not in the log");
            Ok(())
        })?;
    }
    eventually(|| {
        // The first count can include the connection that took the start's events.
        let now = footprint()?;
        ensure!(now.0 <= before.0 && now.1 == 1, "{now:?}, and before {before:?}");
        Ok(())
    })
}

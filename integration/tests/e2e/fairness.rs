//! What one stream does to the rest of its shim.

use std::io::Read;

use anyhow::{Result, ensure};
use berth_integration::{BERTH, Bed, Io, Task, eventually};

use crate::{GROUP, IDLE, annotated, await_file, fifo, numbers, on_signals, reader};

/// Starts a task in the shim that all of these share, as a pod's do.
fn member<'a>(bed: &'a Bed, id: &str, log: &str, script: &str, io: Io) -> Result<Task<'a>> {
    let spec = annotated(bed, script, &[GROUP, ("berth.log", log)])?;
    let task = bed.create_with(BERTH, id, &spec, io)?;
    task.start()?;
    Ok(task)
}

/// Takes another container of the shim through its life, with output of both kinds.
fn assert_serves(bed: &Bed, beside: &Task<'_>) -> Result<()> {
    let stdout = fifo(bed, "neighbour")?;
    let output = reader(bed, &stdout)?;
    let task = member(bed, "neighbour", "both", "seq 100000", Io { stdout, ..Io::default() })?;
    assert!(std::io::read_to_string(output)? == numbers(100_000));
    assert_eq!([task.wait()?, task.delete()?], [0, 0]);
    assert!(bed.berth("logs neighbour")?.stdout == numbers(100_000));
    assert_eq!((beside.exec("echo served")?, bed.shims().len()), ("served".into(), 1));
    beside.metrics().map(drop)
}

#[test]
fn floods_starve_neither_another_stream_nor_a_call() -> Result<()> {
    let bed = Bed::new()?;
    let stdout = fifo(&bed, "flood")?;
    let mut flood = reader(&bed, &stdout)?;
    let to_engine =
        member(&bed, "to-engine", "engine", "exec cat /dev/zero", Io { stdout, ..Io::default() })?;
    let drain =
        std::thread::spawn(move || std::io::copy(&mut flood.by_ref(), &mut std::io::sink()));
    let to_file = member(&bed, "to-file", "file", "exec yes ''", Io::default())?;
    assert_serves(&bed, &to_file)?;
    [to_engine, to_file].into_iter().try_for_each(Task::remove)?;
    assert!(drain.join().is_ok_and(|bytes| bytes.is_ok_and(|bytes| bytes > 1 << 20)));
    bed.assert_clean()
}

/// `stall` makes the container's writes to its log hang, until what it returns is called.
fn beside_a_stalled_disk<R: FnOnce() -> Result<()>>(
    bed: &Bed,
    stall: impl FnOnce(u32) -> Result<R>,
) -> Result<()> {
    let script = on_signals("touch /tmp/begun; seq 1000000; exit 0", "");
    let task = member(bed, "c", "file", &script, Io::default())?;
    await_file(bed, task.pid, "/tmp/ready")?;
    let resume = stall(bed.shims()[0].pid)?;
    let served = bed.kill("USR1", task.pid).and_then(|()| {
        await_file(bed, task.pid, "/tmp/begun")?;
        assert_serves(bed, &task)?;
        anyhow::Ok((task.state()?.status, bed.berth("logs c")?.stdout))
    });
    resume()?;
    assert_eq!(served?, (2, String::new()), "the disk did not stall");
    assert_eq!(task.wait()?, 0);
    assert!(bed.berth("logs c")?.stdout == numbers(1_000_000));
    Ok(())
}

#[test]
fn a_write_that_hangs_starves_neither_another_stream_nor_a_call() -> Result<()> {
    let bed = Bed::native()?;
    beside_a_stalled_disk(&bed, |shim| {
        let file = "/var/log/berth/default/c/00000000.log";
        let strace = format!(
            "strace -f -b execve -o /dev/null -P {file} -e inject=write:delay_enter=3600s -p {shim}"
        );
        let strace = bed.daemon("strace", &strace.split(' ').collect::<Vec<_>>())?;
        eventually(|| {
            ensure!(bed.status(shim, "TracerPid")? != "0", "strace is not there yet");
            Ok(())
        })?;
        Ok(|| bed.stop(strace, "KILL"))
    })
}

#[test]
#[ignore = "needs the guest: it freezes a filesystem"]
fn a_frozen_filesystem_starves_neither_another_stream_nor_a_call() -> Result<()> {
    let bed = Bed::whole_guest()?;
    let folder = crate::log_files::FOLDER;
    bed.sh(&format!("truncate -s 128m /run/disk; mkdir -p {folder}; mke2fs -qF -t ext4 /run/disk; mount -o loop /run/disk {folder}"))?;
    beside_a_stalled_disk(&bed, |_| {
        bed.sh(&format!("fsfreeze --freeze {folder}"))?;
        Ok(|| bed.sh(&format!("fsfreeze --unfreeze {folder}")).map(drop))
    })
}

#[test]
fn an_idle_shim_has_one_thread_and_never_wakes() -> Result<()> {
    let bed = Bed::new()?;
    // One has flooded its log and left a line unfinished. The other's output waits for a reader.
    let said = format!("seq 300000; printf unfinished; touch /tmp/said; {IDLE}");
    let logged = member(&bed, "logged", "file", &said, Io::default())?;
    let spooled = member(
        &bed,
        "spooled",
        "engine",
        &said,
        Io { stdout: fifo(&bed, "absent")?, ..Io::default() },
    )?;
    [logged.pid, spooled.pid].into_iter().try_for_each(|pid| await_file(&bed, pid, "/tmp/said"))?;
    let shim = bed.shims()[0].pid;
    eventually(|| {
        ensure!(bed.berth("logs --tail 1 logged")?.ok()? == "unfinished", "not flushed yet");
        ensure!(
            bed.status(shim, "Threads")? == "1" && bed.status(shim, "State")?.starts_with('S'),
            "busy"
        );
        Ok(())
    })?;
    let before = bed.status(shim, "voluntary_ctxt_switches")?;
    // Longer than any timer that output sets.
    std::thread::sleep(std::time::Duration::from_millis(2500));
    assert_eq!(bed.status(shim, "voluntary_ctxt_switches")?, before);
    Ok(())
}

#[test]
fn a_stream_that_ends_behind_a_full_fifo_does_not_keep_the_shim_busy() -> Result<()> {
    let bed = Bed::new()?;
    let stdout = fifo(&bed, "stalled")?;
    let stalled = reader(&bed, &stdout)?;
    let script = format!("dd if=/dev/zero bs=64k count=1; exec >&-; touch /tmp/said; {IDLE}");
    let task = member(&bed, "c", "engine", &script, Io { stdout, ..Io::default() })?;
    await_file(&bed, task.pid, "/tmp/said")?;
    let sleeps =
        || anyhow::Ok(bed.status(bed.shims()[0].pid, "voluntary_ctxt_switches")?.parse::<u32>()?);
    let before = sleeps()?;
    eventually(|| {
        ensure!(sleeps()? > before + 3, "the shim never sleeps");
        Ok(())
    })?;
    assert_eq!(std::io::read_to_string(stalled)?.len(), 64 << 10);
    Ok(())
}

//! berth's own log files.

use anyhow::{Result, ensure};
use berth_integration::{BERTH, Bed, Io, Status, Task, await_eq, eventually};
use serde_json::Value;

use crate::{
    IDLE, annotated, assert_contains, await_file, fifo, numbers, on_signals, reader, without_gaps,
};

pub const FOLDER: &str = "/var/log/berth/default/c";

/// Starts the task `c`, for which the engine wants no output.
pub fn logging<'a>(bed: &'a Bed, settings: &str, script: &str) -> Result<Task<'a>> {
    bed.set_settings(&format!("[logs]\nto = 'file'\n{settings}"))?;
    let task = bed.create_with(BERTH, "c", &bed.spec(script)?, Io::default())?;
    task.start()?;
    Ok(task)
}

/// Runs it to its end.
pub fn log(bed: &Bed, settings: &str, script: &str) -> Result<()> {
    let task = logging(bed, settings, script)?;
    assert_eq!([task.wait()?, task.delete()?], [0, 0]);
    Ok(())
}

fn files(bed: &Bed) -> Result<Vec<String>> {
    let mut names = bed.list(FOLDER);
    names.retain(|name| name != ".berth");
    names.sort();
    names.iter().map(|name| bed.read(format!("{FOLDER}/{name}"))).collect()
}

/// Reads the records of stdout as a collector would: each one's text, and whether it ends a line.
fn collect(format: &str, files: &[String]) -> Result<Vec<(String, bool)>> {
    let read = |record: &str| match format {
        "json" => {
            let record: Value = serde_json::from_str(record)?;
            assert!(
                record["stream"] == "stdout"
                    && record["time"].as_str().is_some_and(|it| it.ends_with('Z'))
            );
            let text = record["log"].as_str().unwrap_or_default();
            Ok((text.trim_end_matches('\n').to_owned(), text.ends_with('\n')))
        }
        _ => match record.splitn(4, ' ').collect::<Vec<_>>()[..] {
            [_, "stdout", tag @ ("F" | "P"), text] => Ok((text.to_owned(), tag == "F")),
            _ => anyhow::bail!("not a record: {record:.80}"),
        },
    };
    files.iter().flat_map(|file| file.lines()).map(read).collect()
}

fn rejoin(records: &[(String, bool)]) -> String {
    records.iter().flat_map(|(text, is_full)| [&**text, if *is_full { "\n" } else { "" }]).collect()
}

#[test]
fn no_file_of_a_fast_writer_exceeds_the_cap_and_joined_they_equal_the_input() -> Result<()> {
    let bed = Bed::new()?;
    for format in ["cri", "json", "raw"] {
        log(
            &bed,
            &format!("format = '{format}'\nmax_size = '1MiB'\nmax_files = 99"),
            "seq 400000",
        )?;
        let files = files(&bed)?;
        assert!(files.len() > 2 && files.iter().all(|file| file.len() <= 1 << 20), "{format}");
        let joined =
            if format == "raw" { files.concat() } else { rejoin(&collect(format, &files)?) };
        assert!(joined == numbers(400_000), "{format}");
        bed.sh(&format!("rm -r {FOLDER}"))?;
    }
    log(&bed, "max_size = '1MiB'\nmax_files = 3", "seq 400000")?;
    assert_eq!(files(&bed)?.len(), 3);
    assert!(numbers(400_000).ends_with(&rejoin(&collect("cri", &files(&bed)?)?)));
    bed.assert_clean()
}

#[test]
fn a_long_line_is_split_between_characters_marked_and_rejoined() -> Result<()> {
    let bed = Bed::new()?;
    let line = format!("{}€{}\n", "a".repeat(16_383), "b".repeat(83_614));
    bed.write(format!("{}/line", berth_integration::ROOTFS), &line)?;
    for format in ["cri", "json"] {
        log(&bed, &format!("format = '{format}'"), "cat /line")?;
        let records = collect(format, &files(&bed)?)?;
        let shape: Vec<_> = records.iter().map(|(text, is_full)| (text.len(), *is_full)).collect();
        let (part, last) = ((16_384, false), (1697, true));
        assert_eq!(shape, [(16_383, false), part, part, part, part, part, last], "{format}");
        assert!(rejoin(&records) == line);
        bed.sh(&format!("rm -r {FOLDER}"))?;
    }
    Ok(())
}

#[test]
fn a_line_that_keeps_growing_is_recorded_in_parts_meanwhile() -> Result<()> {
    let bed = Bed::new()?;
    logging(&bed, "", "while :; do printf .; usleep 200000; done")?;
    await_eq(|| Ok(rejoin(&collect("cri", &files(&bed)?)?).starts_with("..")), true)
}

#[test]
fn a_disk_without_room_for_the_folder_holds_the_output_and_not_the_create() -> Result<()> {
    let bed = Bed::new()?;
    bed.sh("mkdir /var/log/berth; mount -t tmpfs -o nr_inodes=1 tmpfs /var/log/berth")?;
    let task = logging(&bed, "", &format!("echo kept; {IDLE}"))?;
    bed.await_log(r#"id="c" msg="output is held"#)?;
    bed.sh("mount -o remount,nr_inodes=100 /var/log/berth")?;
    await_eq(|| Ok(rejoin(&collect("cri", &files(&bed)?)?)), "kept\n")?;
    task.remove()
}

#[test]
fn a_reader_that_comes_late_sees_a_bypassed_stream_end() -> Result<()> {
    let (bed, annotations) = (Bed::new()?, [("berth.log", "file")]);
    let stdout = fifo(&bed, "out")?;
    let io = Io { stdout: stdout.clone(), ..Io::default() };
    let task = bed.create_with(BERTH, "c", &annotated(&bed, "echo logged", &annotations)?, io)?;
    task.start().and(task.wait())?;
    assert_eq!(bed.run(&["cat", &stdout])?.ok()?, "");
    Ok(())
}

#[test]
fn a_hundred_megabytes_without_a_newline_take_no_more_memory_than_one() -> Result<()> {
    let bed = Bed::new()?;
    let write = |megabytes| {
        format!("tr \\\\0 x </dev/zero | head -c {megabytes}000000; touch /tmp/{megabytes}")
    };
    let task = logging(&bed, "max_files = 20", &on_signals(&write(1), &write(100)))?;
    await_file(&bed, task.pid, "/tmp/ready")?;
    let peak_after = |signal, total: u32, file| {
        bed.kill(signal, task.pid)?;
        await_file(&bed, task.pid, file)?;
        eventually(|| {
            ensure!(
                bed.berth("logs c | wc -c")?.ok()? == format!("{total}000000"),
                "not all there"
            );
            Ok(())
        })?;
        anyhow::Ok(bed.status(bed.shims()[0].pid, "VmHWM")?.trim_end_matches(" kB").parse::<u32>()?)
    };
    let (early, late) = (peak_after("USR1", 1, "/tmp/1")?, peak_after("USR2", 101, "/tmp/100")?);
    assert!(late < early + 1024, "the peak grew from {early} to {late} KiB");
    Ok(())
}

#[test]
fn file_bypasses_the_engine_and_both_does_not() -> Result<()> {
    let bed = Bed::new()?;
    for (to, engines) in [("file", String::new()), ("both", numbers(100_000))] {
        let stdout = fifo(&bed, to)?;
        let output = reader(&bed, &stdout)?;
        let spec = annotated(&bed, "seq 100000; echo trouble >&2", &[("berth.log", to)])?;
        let task = bed.create_with(BERTH, to, &spec, Io { stdout, ..Io::default() })?;
        task.start()?;
        assert!(std::io::read_to_string(output)? == engines, "{to}");
        task.wait()?;
        let logs = bed.berth(&format!("logs {to}"))?;
        assert!(logs.stdout == numbers(100_000) && logs.stderr == "trouble\n", "{to}");
    }
    Ok(())
}

#[test]
fn a_terminals_output_is_logged_and_an_execs_is_not() -> Result<()> {
    let bed = Bed::new()?;
    let spec = annotated(
        &bed,
        &format!("echo out; echo err >&2; printf '$ '; {IDLE}"),
        &[("berth.log", "both")],
    )?;
    let task = bed.create_with(
        BERTH,
        "c",
        &spec,
        Io { stderr: String::new(), terminal: true, ..Io::to_file() },
    )?;
    task.start()?;
    assert_eq!(task.exec("echo probe")?, "probe");
    // The prompt gets there without its line ever ending.
    eventually(|| {
        ensure!(bed.berth("logs c")?.stdout == "out\r\nerr\r\n$ ", "{:?}", bed.berth("logs c"));
        Ok(())
    })?;
    assert_eq!(task.output()?, "out\r\nerr\r\n$ ");
    Ok(())
}

const SMALL_DISK: &str = "mkdir /var/log/berth; mount -t tmpfs -o size=1m tmpfs /var/log/berth";
const MORE_ROOM: &str = "mount -o remount,size=64m /var/log/berth";

#[test]
fn on_a_full_disk_block_waits_and_goes_on_by_itself() -> Result<()> {
    for format in ["cri", "raw"] {
        let bed = Bed::new()?;
        bed.sh(SMALL_DISK)?;
        let task = logging(&bed, &format!("format = '{format}'"), "seq 500000")?;
        bed.await_log("output is held until")?;
        assert_eq!(task.exec("echo served")?, "served");
        bed.sh(MORE_ROOM)?;
        assert_eq!(task.wait()?, 0);
        let logs = bed.berth("logs c")?;
        assert!(
            logs.stdout == numbers(500_000) && logs.stderr.is_empty(),
            "{format}: {}",
            logs.stderr
        );
    }
    Ok(())
}

#[test]
fn on_a_full_disk_drop_runs_on_and_marks_the_gap() -> Result<()> {
    for format in ["json", "raw"] {
        let bed = Bed::new()?;
        bed.sh(SMALL_DISK)?;
        let script = format!("seq 1000000; {}", on_signals("echo later; exit", ""));
        let task = logging(&bed, &format!("format = '{format}'\nwhen_full = 'drop'"), &script)?;
        await_file(&bed, task.pid, "/tmp/ready")?;
        bed.sh(MORE_ROOM)?;
        bed.kill("USR1", task.pid)?;
        task.wait()?;
        let (logs, all) = (bed.berth("logs c")?, numbers(1_000_000) + "later\n");
        let (kept, lost) = without_gaps(&logs.stdout)?;
        assert!(
            lost > 0 && all.starts_with(kept[0]) && logs.stdout.ends_with("later\n"),
            "{format}"
        );
        assert_eq!((kept.concat().len() + lost, &*logs.stderr), (all.len(), ""), "{format}");
    }
    Ok(())
}

#[test]
fn the_files_of_containers_that_have_ended_stay_until_they_are_too_many() -> Result<()> {
    let bed = Bed::new()?;
    let running = logging(&bed, "keep = '3MiB'", IDLE)?;
    for id in ["e", "d", "b", "a", "e"] {
        let task = bed.create_with(BERTH, id, &bed.spec(&format!("echo {id}"))?, Io::default())?;
        task.start().and(task.wait()).and(task.delete())?;
    }
    assert_eq!(bed.sh("cd /var/log/berth/default; echo *")?, "a b c e");
    assert_eq!(bed.berth("logs e")?.ok()?, "e");
    running.remove()
}

#[test]
fn a_folder_that_cannot_be_made_fails_the_create() -> Result<()> {
    let bed = Bed::new()?;
    bed.set_settings("[logs]\ndir = '/run/berth.toml/logs'")?;
    let spec = annotated(&bed, IDLE, &[("berth.log", "both"), ("berth.cores", "1")])?;
    let message = Status::of(bed.create("c", &spec))?.message;
    assert_contains(
        &message,
        r#"open the log folder "/run/berth.toml/logs/default/c": not a directory"#,
    );
    bed.assert_clean()
}

//! berth's own log files.

use anyhow::{Result, ensure};
use berth_integration::{BERTH, Io, Status, Task, TestEnv, await_eq, eventually};
use serde_json::Value;

use crate::{
    IDLE, annotated, assert_contains, await_file, fifo, numbers, on_signals, reader, without_gaps,
};

pub const LOG_DIR: &str = "/var/log/berth/default/c";

/// Starts the task `c` with log files, and with no streams to the container manager.
pub fn logging<'a>(env: &'a TestEnv, settings: &str, script: &str) -> Result<Task<'a>> {
    env.set_settings(&format!("[logs]\nto = 'file'\n{settings}"))?;
    let task = env.create_with(BERTH, "c", &env.spec(script)?, Io::default())?;
    task.start()?;
    Ok(task)
}

/// Like [`logging`], but waits for the exit and deletes the task.
pub fn log(env: &TestEnv, settings: &str, script: &str) -> Result<()> {
    let task = logging(env, settings, script)?;
    assert_eq!([task.wait()?, task.delete()?], [0, 0]);
    Ok(())
}

fn files(env: &TestEnv) -> Result<Vec<String>> {
    let mut names = env.list(LOG_DIR);
    names.retain(|name| name != ".berth");
    names.sort();
    names.iter().map(|name| env.read(format!("{LOG_DIR}/{name}"))).collect()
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
    let env = TestEnv::new()?;
    for format in ["cri", "json", "raw"] {
        log(
            &env,
            &format!("format = '{format}'\nmax_size = '1MiB'\nmax_files = 99"),
            "seq 400000",
        )?;
        let files = files(&env)?;
        assert!(files.len() > 2 && files.iter().all(|file| file.len() <= 1 << 20), "{format}");
        let joined =
            if format == "raw" { files.concat() } else { rejoin(&collect(format, &files)?) };
        assert!(joined == numbers(400_000), "{format}");
        env.sh(&format!("rm -r {LOG_DIR}"))?;
    }
    log(&env, "max_size = '1MiB'\nmax_files = 3", "seq 400000")?;
    assert_eq!(files(&env)?.len(), 3);
    assert!(numbers(400_000).ends_with(&rejoin(&collect("cri", &files(&env)?)?)));
    env.assert_clean()
}

#[test]
fn a_long_line_is_split_between_characters_marked_and_rejoined() -> Result<()> {
    let env = TestEnv::new()?;
    let line = format!("{}€{}\n", "a".repeat(16_383), "b".repeat(83_614));
    env.write(format!("{}/line", berth_integration::ROOTFS), &line)?;
    for format in ["cri", "json"] {
        log(&env, &format!("format = '{format}'"), "cat /line")?;
        let records = collect(format, &files(&env)?)?;
        let shape: Vec<_> = records.iter().map(|(text, is_full)| (text.len(), *is_full)).collect();
        let (part, last) = ((16_384, false), (1697, true));
        assert_eq!(shape, [(16_383, false), part, part, part, part, part, last], "{format}");
        assert!(rejoin(&records) == line);
        env.sh(&format!("rm -r {LOG_DIR}"))?;
    }
    Ok(())
}

#[test]
fn a_line_that_keeps_growing_is_recorded_in_parts_meanwhile() -> Result<()> {
    let env = TestEnv::new()?;
    logging(&env, "", "while :; do printf .; usleep 200000; done")?;
    await_eq(|| Ok(rejoin(&collect("cri", &files(&env)?)?).starts_with("..")), true)
}

#[test]
fn a_disk_too_full_for_the_log_directory_blocks_the_output_and_not_the_create() -> Result<()> {
    let env = TestEnv::new()?;
    env.sh("mkdir /var/log/berth; mount -t tmpfs -o nr_inodes=1 tmpfs /var/log/berth")?;
    let task = logging(&env, "", &format!("echo kept; {IDLE}"))?;
    env.await_log(r#"id="c" msg="output is held"#)?;
    env.sh("mount -o remount,nr_inodes=100 /var/log/berth")?;
    await_eq(|| Ok(rejoin(&collect("cri", &files(&env)?)?)), "kept\n")?;
    task.remove()
}

#[test]
fn a_reader_that_comes_late_sees_a_bypassed_stream_end() -> Result<()> {
    let (env, annotations) = (TestEnv::new()?, [("berth.log", "file")]);
    let stdout = fifo(&env, "out")?;
    let io = Io { stdout: stdout.clone(), ..Io::default() };
    let task = env.create_with(BERTH, "c", &annotated(&env, "echo logged", &annotations)?, io)?;
    task.start().and(task.wait())?;
    assert_eq!(env.run(&["cat", &stdout])?.ok()?, "");
    Ok(())
}

#[test]
fn a_hundred_megabytes_without_a_newline_take_no_more_memory_than_one() -> Result<()> {
    let env = TestEnv::new()?;
    let write = |megabytes| {
        format!("tr \\\\0 x </dev/zero | head -c {megabytes}000000; touch /tmp/{megabytes}")
    };
    let task = logging(&env, "max_files = 20", &on_signals(&write(1), &write(100)))?;
    await_file(&env, task.pid, "/tmp/ready")?;
    let peak_after = |signal, total: u32, file| {
        env.kill(signal, task.pid)?;
        await_file(&env, task.pid, file)?;
        eventually(|| {
            ensure!(
                env.berth("logs c | wc -c")?.ok()? == format!("{total}000000"),
                "not all there"
            );
            Ok(())
        })?;
        anyhow::Ok(env.status(env.shims()[0].pid, "VmHWM")?.trim_end_matches(" kB").parse::<u32>()?)
    };
    let (early, late) = (peak_after("USR1", 1, "/tmp/1")?, peak_after("USR2", 101, "/tmp/100")?);
    assert!(late < early + 1024, "the peak grew from {early} to {late} KiB");
    Ok(())
}

#[test]
fn file_bypasses_the_container_manager_and_both_does_not() -> Result<()> {
    let env = TestEnv::new()?;
    for (to, expected) in [("file", String::new()), ("both", numbers(100_000))] {
        let stdout = fifo(&env, to)?;
        let output = reader(&env, &stdout)?;
        let spec = annotated(&env, "seq 100000; echo trouble >&2", &[("berth.log", to)])?;
        let task = env.create_with(BERTH, to, &spec, Io { stdout, ..Io::default() })?;
        task.start()?;
        assert!(std::io::read_to_string(output)? == expected, "{to}");
        task.wait()?;
        let logs = env.berth(&format!("logs {to}"))?;
        assert!(logs.stdout == numbers(100_000) && logs.stderr == "trouble\n", "{to}");
    }
    Ok(())
}

#[test]
fn a_terminals_output_is_logged_and_an_execs_is_not() -> Result<()> {
    let env = TestEnv::new()?;
    let spec = annotated(
        &env,
        &format!("echo out; echo err >&2; printf '$ '; {IDLE}"),
        &[("berth.log", "both")],
    )?;
    let task = env.create_with(
        BERTH,
        "c",
        &spec,
        Io { stderr: String::new(), terminal: true, ..Io::to_file() },
    )?;
    task.start()?;
    assert_eq!(task.exec("echo probe")?, "probe");
    // The prompt is logged although it has no newline.
    eventually(|| {
        ensure!(env.berth("logs c")?.stdout == "out\r\nerr\r\n$ ", "{:?}", env.berth("logs c"));
        Ok(())
    })?;
    assert_eq!(task.output()?, "out\r\nerr\r\n$ ");
    Ok(())
}

const SMALL_DISK: &str = "mkdir /var/log/berth; mount -t tmpfs -o size=1m tmpfs /var/log/berth";
const MORE_ROOM: &str = "mount -o remount,size=64m /var/log/berth";

#[test]
fn on_a_full_disk_block_waits_and_resumes_when_space_is_freed() -> Result<()> {
    for format in ["cri", "raw"] {
        let env = TestEnv::new()?;
        env.sh(SMALL_DISK)?;
        let task = logging(&env, &format!("format = '{format}'"), "seq 500000")?;
        env.await_log("output is held until")?;
        assert_eq!(task.exec("echo served")?, "served");
        env.sh(MORE_ROOM)?;
        assert_eq!(task.wait()?, 0);
        let logs = env.berth("logs c")?;
        assert!(
            logs.stdout == numbers(500_000) && logs.stderr.is_empty(),
            "{format}: {}",
            logs.stderr
        );
    }
    Ok(())
}

#[test]
fn on_a_full_disk_drop_keeps_running_and_marks_the_gap() -> Result<()> {
    for format in ["json", "raw"] {
        let env = TestEnv::new()?;
        env.sh(SMALL_DISK)?;
        let script = format!("seq 1000000; {}", on_signals("echo later; exit", ""));
        let task = logging(&env, &format!("format = '{format}'\nwhen_full = 'drop'"), &script)?;
        await_file(&env, task.pid, "/tmp/ready")?;
        env.sh(MORE_ROOM)?;
        env.kill("USR1", task.pid)?;
        task.wait()?;
        let (logs, all) = (env.berth("logs c")?, numbers(1_000_000) + "later\n");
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
    let env = TestEnv::new()?;
    let running = logging(&env, "keep = '3MiB'", IDLE)?;
    for id in ["e", "d", "b", "a", "e"] {
        let task = env.create_with(BERTH, id, &env.spec(&format!("echo {id}"))?, Io::default())?;
        task.start().and(task.wait()).and(task.delete())?;
    }
    assert_eq!(env.sh("cd /var/log/berth/default; echo *")?, "a b c e");
    assert_eq!(env.berth("logs e")?.ok()?, "e");
    running.remove()
}

#[test]
fn a_log_directory_that_cannot_be_created_fails_the_create() -> Result<()> {
    let env = TestEnv::new()?;
    env.set_settings("[logs]\ndir = '/run/berth.toml/logs'")?;
    let spec = annotated(&env, IDLE, &[("berth.log", "both"), ("berth.cores", "1")])?;
    let message = Status::of(env.create("c", &spec))?.message;
    assert_contains(
        &message,
        r#"open the log directory "/run/berth.toml/logs/default/c": not a directory"#,
    );
    env.assert_clean()
}

//! Standard streams that are not a terminal.

use std::io::{Read, Write};
use std::os::fd::IntoRawFd;
use std::os::unix::net::UnixStream;

use anyhow::{Result, ensure};
use berth_integration::{BERTH, CONTAINERDS, Events, IMAGE, Io, Options, RUNC, TestEnv};
use containerd_shim_protos::api::{ExecProcessRequest, WaitRequest, WaitResponse};
use containerd_shim_protos::protobuf::Message;
use containerd_shim_protos::protobuf::well_known_types::any::Any;

use crate::{IDLE, SIGKILL, fifo, iterations, numbers, random_bytes, reader, reserving};

#[test]
fn a_large_input_passes_through_ctr_whole_and_ends() -> Result<()> {
    for containerd in CONTAINERDS {
        let env = TestEnv::with(Options { containerd, ..Options::default() })?;
        env.import_image("default")?;
        let run = format!("ctr run --rm --runtime {BERTH} {IMAGE} c sh -c");
        env.write("/run/tmp/in", random_bytes(8_000_000))?;
        // ctr's `stdinCloser` forwards the end of its input only once the task exists.
        let script = format!(
            "cd /run/tmp; {run} 'tee /dev/stderr' <in >out 2>err; cmp in out; cmp in err; wc -c <out"
        );
        assert_eq!(env.sh(&script)?, "8000000", "{containerd}");
    }
    Ok(())
}

#[test]
fn the_exit_waits_for_a_reader_that_keeps_reading() -> Result<()> {
    let env = TestEnv::new()?;
    let path = fifo(&env, "out")?;
    let mut output = reader(&env, &path)?;
    let io = Io { stdout: path, ..Io::default() };
    let task = env.create_with(BERTH, "c", &env.spec("seq 35000")?, io)?;
    task.start()?;
    let (expected, mut text) = (numbers(35_000), Vec::new());
    while text.len() < expected.len() {
        assert_eq!(task.state()?.status, 2, "the exit came with {} bytes read", text.len());
        ensure!((&mut output).take(4096).read_to_end(&mut text)? > 0, "the stream was cut");
    }
    assert_eq!(task.wait()?, 0);
    assert_eq!(output.read(&mut [0])?, 0, "the stream must end before the task is deleted");
    assert!(text == expected.as_bytes());
    Ok(())
}

#[test]
fn a_reader_that_stalls_or_is_absent_delays_neither_calls_nor_the_exit_for_good() -> Result<()> {
    let env = TestEnv::new()?;
    let (stdout, stderr) = (fifo(&env, "stalled")?, fifo(&env, "absent")?);
    let _stalled = reader(&env, &stdout)?;
    let io = Io { stdout, stderr, ..Io::default() };
    let task = env.create_with(BERTH, "c", &env.spec("yes >&2 & exec yes")?, io)?;
    task.start()?;
    assert_eq!(task.exec("echo served")?, "served");
    task.remove()?;
    env.assert_clean()
}

#[test]
fn an_exit_behind_a_reader_that_stalls_is_announced_once_and_the_rest_still_comes() -> Result<()> {
    let env = TestEnv::new()?;
    let (stdout, mut events) = (fifo(&env, "out")?, Events::subscribe(&env)?);
    let stalled = reader(&env, &stdout)?;
    // More than the FIFO holds, and less than the FIFO and the pipe hold together.
    let spec = reserving(&env, "seq 20000 >/tmp/all; dd if=/tmp/all bs=4096 2>&-; exit 7")?;
    let task = env.create_with(BERTH, "c", &spec, Io { stdout, ..Io::default() })?;
    task.start()?;
    assert_eq!((task.wait()?, env.ledger("reserved")), (7, vec![]));
    assert!(std::io::read_to_string(stalled)? == numbers(20_000));
    task.delete()?;
    assert_eq!(events.until("delete")?, ["create", "start", "exit c 7", "delete"]);
    env.assert_clean()
}

#[test]
fn output_waits_for_a_reader_that_comes_after_the_exit() -> Result<()> {
    let env = TestEnv::new()?;
    let path = fifo(&env, "out")?;
    let io = Io { stdout: path.clone(), ..Io::default() };
    let task = env.create_with(BERTH, "c", &env.spec("seq 1000")?, io)?;
    task.start()?;
    assert_eq!(task.wait()?, 0);
    assert_eq!(std::io::read_to_string(reader(&env, &path)?)?, numbers(1000));
    Ok(())
}

#[test]
fn a_reader_that_comes_late_sees_an_empty_stream_end() -> Result<()> {
    let env = TestEnv::new()?;
    let stderr = fifo(&env, "err")?;
    let task = env.create_with(
        BERTH,
        "c",
        &env.spec("true")?,
        Io { stderr: stderr.clone(), ..Io::default() },
    )?;
    task.start().and(task.wait())?;
    // A blocking open, as container managers do it, waits for a writer.
    assert_eq!(env.run(&["cat", &stderr])?.ok()?, "");
    Ok(())
}

#[test]
fn readers_may_come_and_go_without_losing_a_byte() -> Result<()> {
    let env = TestEnv::new()?;
    let path = fifo(&env, "out")?;
    let io = Io { stdout: path.clone(), ..Io::default() };
    let task = env.create_with(BERTH, "c", &env.spec("seq 500000")?, io)?;
    task.start()?;
    let mut text = String::new();
    while reader(&env, &path)?.take(100_003).read_to_string(&mut text)? == 100_003 {
        task.state()?;
    }
    assert!(text == numbers(500_000), "got {} bytes", text.len());
    assert_eq!(task.wait()?, 0);
    Ok(())
}

#[test]
fn a_file_target_is_created_appended_to_and_complete_at_the_exit() -> Result<()> {
    let env = TestEnv::new()?;
    env.import_image("default")?;
    for _ in 0..2 {
        let run = format!(
            "run --rm --log-uri file:///var/log/a%20b/c.log --runtime {BERTH} {IMAGE} c sh -c"
        );
        env.ctr(&run, &["seq 300000 >&2"])?.ok()?;
    }
    assert!(env.read("/var/log/a b/c.log")? == numbers(300_000).repeat(2));
    Ok(())
}

#[test]
fn a_file_target_gets_the_bytes_and_the_mode_that_the_stock_shim_gives_it() -> Result<()> {
    let env = TestEnv::new()?;
    let spec = env.spec(r"printf 'a\0\377\r\n\033[2J'; cat /bin/busybox; printf unfinished")?;
    for (runtime, name) in [(BERTH, "berth"), (RUNC, "stock")] {
        let uri = format!("file:///var/log/{name}/new/log");
        env.create_with(
            runtime,
            "c",
            &spec,
            Io { stdout: uri.clone(), stderr: uri, ..Io::default() },
        )?
        .run()?;
    }
    let modes = env
        .sh("cd /var/log; cmp berth/new/log stock/new/log; stat -c %a {berth,stock}/new{,/log}")?;
    assert_eq!(modes, "755\n644\n755\n644");
    Ok(())
}

#[test]
fn a_full_disk_holds_output_back_until_there_is_room() -> Result<()> {
    let env = TestEnv::new()?;
    env.sh("mkdir /run/small; mount -t tmpfs -o size=64k tmpfs /run/small")?;
    let io = Io { stdout: "file:///run/small/log".into(), ..Io::default() };
    let task = env.create_with(BERTH, "c", &env.spec("seq 100000")?, io)?;
    task.start()?;
    env.await_log("output is held")?;
    env.sh("mount -o remount,size=8m /run/small")?;
    assert_eq!(task.wait()?, 0);
    assert!(task.output()? == numbers(100_000));
    Ok(())
}

#[test]
fn stdin_ends_only_after_close_io() -> Result<()> {
    let env = TestEnv::new()?;
    let task = env.launch("c", &env.spec(IDLE)?)?;
    let stdin = fifo(&env, "in")?;
    let cat = task.add_exec(
        "cat",
        &task.process("cat; echo end"),
        Io { stdin: stdin.clone(), ..Io::to_file() },
    )?;
    cat.start()?;
    for line in ["one\n", "two\n"] {
        std::fs::File::options().write(true).open(env.path(&stdin))?.write_all(line.as_bytes())?;
        cat.await_output(line)?;
    }
    cat.close_stdin()?;
    assert_eq!((cat.wait()?, &*cat.output()?), (0, "one\ntwo\nend\n"));
    Ok(())
}

#[test]
fn a_background_child_cannot_keep_an_execs_stream_open() -> Result<()> {
    let env = TestEnv::new()?;
    let task = env.launch("c", &env.spec(IDLE)?)?;
    for (id, script) in [("quiet", "sleep 600 & echo ok"), ("loud", "echo ok; yes &")] {
        let path = fifo(&env, id)?;
        let output = reader(&env, &path)?;
        let exec =
            task.add_exec(id, &task.process(script), Io { stdout: path, ..Io::default() })?;
        exec.start()?;
        assert!(std::io::read_to_string(output)?.starts_with("ok\n"));
        assert_eq!(exec.wait()?, 0);
    }
    task.kill(SIGKILL)
}

#[test]
fn a_user_other_than_root_can_reopen_its_output() -> Result<()> {
    let env = TestEnv::new()?;
    let mut spec = env.spec("echo init >/dev/stdout; exec sleep 600")?;
    spec["process"]["user"] = serde_json::json!({"uid": 1000, "gid": 1000});
    let task = env.launch("c", &spec)?;
    task.await_output("init")?;
    assert_eq!(task.exec("echo exec >/dev/stderr")?, "exec");
    Ok(())
}

#[test]
fn an_unread_log_fifo_does_not_stop_a_shim_that_logs() -> Result<()> {
    let env = TestEnv::with(Options { debug: true, engine: "native", ..Options::default() })?;
    let task = env.launch("c", &env.spec(IDLE)?)?;
    let address = env.read(format!("{}/address", env.bundle("c")))?;
    let socket = UnixStream::connect(env.path(address.trim_start_matches("unix://")))?;
    let client = ttrpc::Client::new(socket.into_raw_fd())?;
    let process = task.process("exit 3").to_string().into_bytes();
    env.stop_containerd("KILL")?;

    let call = |method: &str, payload: Vec<u8>| {
        let (service, method) = ("containerd.task.v2.Task".into(), method.into());
        let timeout_nano = berth_integration::default_timeout().as_nanos().try_into()?;
        let request =
            ttrpc::Request { service, method, timeout_nano, payload, ..Default::default() };
        anyhow::Ok(client.request(request)?.payload)
    };
    for iteration in iterations(2000) {
        let (id, exec_id) = ("c".to_owned(), format!("e{iteration}"));
        let spec = Some(Any { value: process.clone(), ..Any::default() }).into();
        let exec = ExecProcessRequest {
            id: id.clone(),
            exec_id: exec_id.clone(),
            spec,
            ..Default::default()
        };
        call("Exec", exec.write_to_bytes()?)?;
        // The three requests have the same fields.
        let about = WaitRequest { id, exec_id, ..Default::default() }.write_to_bytes()?;
        call("Start", about.clone())?;
        assert_eq!(WaitResponse::parse_from_bytes(&call("Wait", about.clone())?)?.exit_status, 3);
        call("Delete", about)?;
    }
    Ok(())
}

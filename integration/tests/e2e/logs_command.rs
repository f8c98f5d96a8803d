//! `berth logs`.

use anyhow::{Result, ensure};
use berth_integration::{BERTH, ROOTFS, SETTINGS, TestEnv, eventually};

use crate::log_files::{log, logging};
use crate::{assert_contains, await_file, numbers, on_signals};

#[test]
fn any_bytes_come_back_on_their_own_stream_across_rotations() -> Result<()> {
    let env = TestEnv::new()?;
    env.write(format!("{ROOTFS}/random"), crate::random_bytes(2_000_000))?;
    for format in ["cri", "json", "raw"] {
        let settings = format!(
            "format = '{format}'\ndir = '/var/log/{format}'\nmax_size = '100k'\nmax_files = 999"
        );
        log(&env, &settings, "cat /random & cat /bin/busybox >&2; wait")?;
        env.berth("logs c >/run/out 2>/run/err")?.ok()?;
        env.sh(&format!("cmp /run/out {ROOTFS}/random; cmp /run/err {ROOTFS}/bin/busybox"))?;
    }
    assert_eq!(env.berth("logs c 2>/dev/null | head -c 1 >/dev/null")?.status, 0, "a closed pipe");
    assert_contains(&env.berth("logs -t c")?.stderr, "need times");
    Ok(())
}

#[test]
fn follow_begins_at_the_tail_crosses_rotations_and_ends_with_the_container() -> Result<()> {
    let env = TestEnv::new()?;
    let script = format!("seq 100; {}", on_signals("seq 101 50000; printf end; exit", ""));
    let task = logging(&env, "max_size = '64k'\nmax_files = 999", &script)?;
    await_file(&env, task.pid, "/tmp/ready")?;
    eventually(|| {
        ensure!(env.berth("logs --tail 1 c")?.ok()? == "100", "not there yet");
        Ok(())
    })?;
    let follow = format!("berth --config {SETTINGS} logs -f --tail 2 c; echo \" status $?\"");
    let _follower = env.daemon("follower", &["sh", "-c", &follow])?;
    let await_output = |expected: &str| {
        eventually(|| {
            let output = env.read("/var/log/follower.log")?;
            ensure!(output == expected, "it has printed {} bytes", output.len());
            Ok(())
        })
    };
    await_output("99\n100\n")?;
    assert_eq!(env.berth("logs -f c | head -n 1")?.ok()?, "1");
    env.kill("USR1", task.pid)?;
    await_output(&format!("{}end status 0\n", &numbers(50_000)[numbers(98).len()..]))
}

#[test]
fn printed_timestamps_are_accepted_by_since() -> Result<()> {
    let env = TestEnv::new()?;
    log(&env, "", "echo before")?;
    log(&env, "", "head -c 40000 /dev/zero | tr '\\0' x; echo; echo last")?;
    let stamped = env.berth("logs --timestamps c")?.ok()?;
    let lines: Vec<_> = stamped.lines().filter_map(|line| line.split_once(' ')).collect();
    assert_eq!(
        Vec::from_iter(lines.iter().map(|(time, text)| (time.len(), text.len()))),
        [(30, 6), (30, 40_000), (30, 4)]
    );
    let count = |since: &str| env.berth(&format!("logs --since {since} c | wc -l"))?.ok();
    assert_eq!([count(lines[1].0)?, count("1h")?, count("2999-01-01")?], ["2", "3", "0"]);
    assert_contains(&env.berth("logs --since yesterday c")?.stderr, "or an age such as 10m");
    Ok(())
}

#[test]
fn an_id_is_found_in_any_namespace_and_by_its_beginning_if_that_is_unambiguous() -> Result<()> {
    let env = TestEnv::new()?;
    assert_contains(&env.berth("logs db")?.stderr, "has no logs of a container \"db\"");
    for (namespace, id) in [("a", "db"), ("b", "db"), ("b", "web"), ("b", "web2"), ("b", "webby")] {
        let run = format!(
            "-n {namespace} run --rm --runtime {BERTH} --annotation berth.log=file --rootfs"
        );
        env.ctr(&run, &[ROOTFS, id, "/bin/echo", namespace, id])?.ok()?;
    }
    for (words, output) in [("web", "b web"), ("webb", "b webby"), ("-n a db", "a db")] {
        assert_eq!(env.berth(&format!("logs {words}"))?.ok()?, output);
    }
    let ambiguous = env.berth("logs db")?;
    assert_eq!(
        (ambiguous.status, &*ambiguous.stderr),
        (1, "berth: \"db\" could be a/db, b/db; give --namespace\n")
    );
    assert_contains(&env.berth("logs we")?.stderr, "give more of the id");
    assert_contains(&env.berth("logs ../a/db")?.stderr, "has no logs");
    Ok(())
}

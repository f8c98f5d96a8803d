//! `berth logs`.

use anyhow::{Result, ensure};
use berth_integration::{BERTH, Bed, ROOTFS, SETTINGS, eventually};

use crate::log_files::{log, logging};
use crate::{assert_contains, await_file, numbers, on_signals};

#[test]
fn any_bytes_come_back_on_their_own_stream_across_rotations() -> Result<()> {
    let bed = Bed::new()?;
    bed.write(format!("{ROOTFS}/noise"), crate::noise(2_000_000))?;
    for format in ["cri", "json", "raw"] {
        let settings = format!(
            "format = '{format}'\ndir = '/var/log/{format}'\nmax_size = '100k'\nmax_files = 999"
        );
        log(&bed, &settings, "cat /noise & cat /bin/busybox >&2; wait")?;
        bed.berth("logs c >/run/out 2>/run/err")?.ok()?;
        bed.sh(&format!("cmp /run/out {ROOTFS}/noise; cmp /run/err {ROOTFS}/bin/busybox"))?;
    }
    assert_eq!(bed.berth("logs c 2>/dev/null | head -c 1 >/dev/null")?.status, 0, "a closed pipe");
    assert_contains(&bed.berth("logs -t c")?.stderr, "need times");
    Ok(())
}

#[test]
fn follow_begins_at_the_tail_crosses_rotations_and_ends_with_the_container() -> Result<()> {
    let bed = Bed::new()?;
    let script = format!("seq 100; {}", on_signals("seq 101 50000; printf end; exit", ""));
    let task = logging(&bed, "max_size = '64k'\nmax_files = 999", &script)?;
    await_file(&bed, task.pid, "/tmp/ready")?;
    eventually(|| {
        ensure!(bed.berth("logs --tail 1 c")?.ok()? == "100", "not there yet");
        Ok(())
    })?;
    let follow = format!("berth --config {SETTINGS} logs -f --tail 2 c; echo \" status $?\"");
    let _follower = bed.daemon("follower", &["sh", "-c", &follow])?;
    let await_output = |expected: &str| {
        eventually(|| {
            let output = bed.read("/var/log/follower.log")?;
            ensure!(output == expected, "it has printed {} bytes", output.len());
            Ok(())
        })
    };
    await_output("99\n100\n")?;
    assert_eq!(bed.berth("logs -f c | head -n 1")?.ok()?, "1");
    bed.kill("USR1", task.pid)?;
    await_output(&format!("{}end status 0\n", &numbers(50_000)[numbers(98).len()..]))
}

#[test]
fn timestamps_are_what_since_takes() -> Result<()> {
    let bed = Bed::new()?;
    log(&bed, "", "echo before")?;
    log(&bed, "", "head -c 40000 /dev/zero | tr '\\0' x; echo; echo last")?;
    let stamped = bed.berth("logs --timestamps c")?.ok()?;
    let lines: Vec<_> = stamped.lines().filter_map(|line| line.split_once(' ')).collect();
    assert_eq!(
        Vec::from_iter(lines.iter().map(|(time, text)| (time.len(), text.len()))),
        [(30, 6), (30, 40_000), (30, 4)]
    );
    let count = |since: &str| bed.berth(&format!("logs --since {since} c | wc -l"))?.ok();
    assert_eq!([count(lines[1].0)?, count("1h")?, count("2999-01-01")?], ["2", "3", "0"]);
    assert_contains(&bed.berth("logs --since yesterday c")?.stderr, "or an age such as 10m");
    Ok(())
}

#[test]
fn an_id_is_found_in_any_namespace_and_by_its_beginning_if_that_is_unambiguous() -> Result<()> {
    let bed = Bed::new()?;
    assert_contains(&bed.berth("logs db")?.stderr, "has no logs of a container \"db\"");
    for (namespace, id) in [("a", "db"), ("b", "db"), ("b", "web"), ("b", "web2"), ("b", "webby")] {
        let run = format!(
            "-n {namespace} run --rm --runtime {BERTH} --annotation berth.log=file --rootfs"
        );
        bed.ctr(&run, &[ROOTFS, id, "/bin/echo", namespace, id])?.ok()?;
    }
    for (words, output) in [("web", "b web"), ("webb", "b webby"), ("-n a db", "a db")] {
        assert_eq!(bed.berth(&format!("logs {words}"))?.ok()?, output);
    }
    let ambiguous = bed.berth("logs db")?;
    assert_eq!(
        (ambiguous.status, &*ambiguous.stderr),
        (1, "berth: \"db\" could be a/db, b/db; give --namespace\n")
    );
    assert_contains(&bed.berth("logs we")?.stderr, "give more of the id");
    assert_contains(&bed.berth("logs ../a/db")?.stderr, "has no logs");
    Ok(())
}

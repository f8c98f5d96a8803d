//! `berth.log-slow`.

use std::io::Read;

use anyhow::Result;
use berth_integration::{BERTH, DOCKERS, Docker, IMAGE, Io, TestEnv, await_eq};

use crate::{IDLE, annotated, await_file, fifo, metric, numbers, reader, without_gaps};

const LAST: u32 = 1_000_000;
const SPOOL: (&str, &str) = ("berth.log-slow", "spool");

fn script(then: &str) -> String {
    format!("seq {LAST}; touch /tmp/said; {then}")
}

#[test]
fn a_reader_that_is_behind_stalls_nothing_and_gets_every_byte_in_order() -> Result<()> {
    let env = TestEnv::new()?;
    env.write("/run/config.d/logs.toml", "logs.when_slow = 'spool'")?;
    let launch = |id, keys: &[_]| {
        let stdout = fifo(&env, id)?;
        let (reader, spec) = (reader(&env, &stdout)?, annotated(&env, &script(IDLE), keys)?);
        let task = env.create_with(BERTH, id, &spec, Io { stdout, ..Io::default() })?;
        task.start().map(|_| (task, reader))
    };
    let ((blocked, _reader), (task, mut reader)) =
        (launch("blocked", &[("berth.log-slow", "block")])?, launch("c", &[])?);
    await_file(&env, task.pid, "/tmp/said")?;
    assert!(env.read(format!("/proc/{}/root/tmp/said", blocked.pid)).is_err());
    let spooled = || metric(&env, r#"berth_output_spooled_bytes{id="c",namespace="default"}"#);
    assert!(spooled()? > 1e6);
    let mut text = vec![0; numbers(LAST).len()];
    reader.read_exact(&mut text)?;
    assert!(text == numbers(LAST).as_bytes());
    await_eq(spooled, 0.0)
}

#[test]
fn a_full_spool_blocks_or_drops_as_for_a_reader_that_is_away() -> Result<()> {
    let env = TestEnv::new()?;
    env.set_settings("[logs]\nspool = '256k'")?;
    for when_full in ["block", "drop"] {
        let stdout = fifo(&env, when_full)?;
        let script = script("until [ -e /tmp/go ]; do usleep 10000; done");
        let (reader, spec) = (
            reader(&env, &stdout)?,
            annotated(&env, &script, &[SPOOL, ("berth.log-full", when_full)])?,
        );
        let task = env.create_with(BERTH, "c", &spec, Io { stdout, ..Io::default() })?;
        task.start()?;
        match when_full {
            "drop" => await_file(&env, task.pid, "/tmp/said")?,
            _ => env.await_log("logs.spool is full")?,
        }
        task.exec("touch /tmp/go")?;
        let text = std::io::read_to_string(reader)?;
        let (parts, lost) = without_gaps(&text)?;
        assert_eq!(
            (parts.concat().len() + lost, lost > 0),
            (numbers(LAST).len(), when_full == "drop")
        );
        assert!(numbers(LAST).starts_with(parts[0]));
        task.wait().and(task.delete())?;
    }
    Ok(())
}

#[test]
fn a_log_driver_that_has_stalled_gets_every_line_of_a_container_that_has_exited() -> Result<()> {
    let docker = Docker::start(DOCKERS[1])?;
    // A syslog server that reads nothing until it is told to.
    let server = r#"use IO::Socket::UNIX; $| = 1; $c = IO::Socket::UNIX->new(Local => "/run/syslog", Listen => 1)->accept;
        select undef, undef, undef, 0.01 until -e "/run/go"; while (<$c>) { print "$1\n" if /(\d+)$/ }"#;
    let _server = docker.daemon("syslog", &["perl", "-e", server])?;
    await_eq(|| Ok(docker.path("/run/syslog").exists()), true)?;
    let run = format!(
        "run -d --name app --runtime berth --annotation berth.log-slow=spool -v /run/tmp:/out \
        --log-driver syslog --log-opt syslog-address=unix:///run/syslog --log-opt cache-disabled=true {IMAGE} sh -c"
    );
    docker
        .docker(&run, &[&format!("seq 60000 | sed 's/^/{} /'; touch /out/said", "x".repeat(100))])?
        .ok()?;
    await_eq(|| Ok(docker.path("/run/tmp/said").exists()), true)?;
    docker.write("/run/go", "")?;
    assert_eq!(docker.docker("wait app", &[])?.ok()?, "0");
    await_eq(|| Ok(docker.read("/var/log/syslog.log")? == numbers(60_000)), true)
}

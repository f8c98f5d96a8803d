//! `berth setup`, on files that engines then read.

use anyhow::Result;
use berth_integration::{BERTH, Bed, DOCKERS, Docker, IMAGE, Nomad, Options, Pod};

use crate::{IDLE, MASK, assert_contains};

/// Runs `setup ENGINE --write` twice. Only the first may change the file, and it keeps every line.
fn set_up(bed: &Bed, engine: &str, file: &str) -> Result<()> {
    let before = bed.read(file)?;
    bed.sh(&format!("chmod 640 {file}; chown 5:6 {file}"))?;
    bed.berth(&format!("setup {engine} --write --file {file}"))?.ok()?;
    let after = bed.read(file)?;
    let mut lines = after.lines();
    assert!(before.lines().all(|kept| lines.any(|line| line == kept)), "{after}");
    assert_contains(
        &bed.berth(&format!("setup {engine} --write --file {file}"))?.stderr,
        "already set up",
    );
    assert_eq!((bed.read(file)?, bed.read(format!("{file}.before-berth"))?), (after, before));
    assert_eq!(bed.sh(&format!("stat -c %a:%u:%g {file}*"))?, "640:5:6\n640:5:6");
    Ok(())
}

#[test]
fn containerd_runs_a_berth_pod_after_its_file_has_been_set_up() -> Result<()> {
    const FILE: &str = "/run/containerd.toml";
    let written_by_hand = format!("sed -i '/containerd.runtimes.runc/,$d' {FILE}");
    let complete = format!(
        "{written_by_hand}; containerd -c {FILE} config dump >/run/tmp/all; cp /run/tmp/all {FILE}"
    );
    for (containerd, script, version) in [
        ("containerd-1.6", &written_by_hand, 2),
        ("containerd-1.7", &complete, 2),
        ("containerd-2.1", &written_by_hand, 2),
        ("containerd-2.1", &complete, 3),
    ] {
        let bed =
            Bed::with(Options { containerd, cri: true, systemd: false, ..Options::default() })?;
        bed.stop_containerd("TERM")?;
        bed.sh(&format!(
            "{script}; grep -x 'version = {version}' {FILE}; sed -i '1i # Ours.' {FILE}"
        ))?;
        set_up(&bed, "containerd", FILE)?;
        bed.start_containerd().and_then(|()| bed.import_image("k8s.io"))?;
        let pod = Pod::run(&bed, "berth", "p", &[("berth.cores/app", "1")])?;
        assert_eq!(pod.start("app", 1, IDLE)?.probe(MASK, 60)?.ok()?, "1", "{containerd}");
        Pod::run(&bed, "", "by-default", &[])?;
        assert_eq!(bed.shims().len(), 1);
        assert_contains(&bed.berth("doctor")?.ok()?, "passes berth's annotations");
    }
    Ok(())
}

#[test]
fn docker_runs_a_berth_container_after_its_file_has_been_set_up() -> Result<()> {
    let docker = Docker::start(DOCKERS[1])?;
    docker.reconfigure(&[("runtimes", serde_json::json!({"other": {"path": "runc"}}))])?;
    docker.stop_dockerd("TERM")?;
    let settings: serde_json::Value = serde_json::from_str(&docker.read("/run/docker.json")?)?;
    docker.write("/run/docker.json", format!("{settings:#}\n").replace('\n', "\r\n"))?;
    set_up(&docker, "docker", "/run/docker.json")?;
    assert_eq!(docker.sh("grep -cv $'\\r' /run/docker.json || true")?, "0");
    docker.start_dockerd()?;
    let run = format!("run --rm --runtime berth --annotation berth.cores=1 {IMAGE} sh -c");
    assert_eq!(docker.docker(&run, &[MASK])?.ok()?, "1");
    Ok(())
}

#[test]
fn a_file_that_cannot_be_parsed_or_written_is_left_as_it_is() -> Result<()> {
    let bed = Bed::new()?;
    bed.sh("mkdir /run/etc; mount -t tmpfs -o size=8k tmpfs /run/etc")?;
    for (engine, content, reason) in [
        ("docker", "{\"a\": 1,}", "line 1"),
        ("containerd", "version = 2\n[plugins", "line 2"),
        ("nomad", "client {}", "by hand"),
        // There is room for the new file, and none for the copy of the old.
        ("docker", "{}", "no space left"),
    ] {
        bed.write("/run/etc/file", content)?;
        let ran = bed.berth(&format!("setup {engine} --write --file /run/etc/file"))?;
        assert!(ran.status == 1 && ran.stderr.contains(reason), "{ran:?}");
        assert_eq!(
            (bed.read("/run/etc/file")?, bed.list("/run/etc")),
            (content.into(), vec!["file".into()])
        );
    }
    Ok(())
}

#[test]
fn nomad_accepts_its_file_and_podmans_hooks_name_the_installed_program() -> Result<()> {
    let bed = Bed::with(Options { engines: &["nomad"], ..Options::default() })?;
    let write = "setup nomad --write --file /run/nomad.d/berth.hcl";
    let collects =
        || anyhow::Ok(bed.read("/run/nomad.d/berth.hcl")?.contains("# disable_log_collection"));
    bed.berth(write)?.ok()?;
    assert!(collects()?);
    bed.set_settings(&format!("[logs]\nnomad_alloc_dir = '{}'", Nomad::ALLOC_DIR))?;
    bed.berth(write)?.ok()?;
    assert!(!collects()? && bed.read("/run/nomad.d/berth.hcl")?.contains(BERTH));
    bed.write("/run/nomad.d/client.hcl", "data_dir = \"/run/n\"\nclient {\nenabled = true\n}")?;
    bed.sh("nomad config validate /run/nomad.d")?;
    bed.write("/run/nomad.d/docker.hcl", "plugin \"docker\" {}")?;
    assert_contains(&bed.berth(write)?.stderr, "configures the docker plugin already");

    let tuned = r#"{"hook": {"path": "/old/berth-hook", "args": ["--expire=5"]}}"#;
    bed.write("/run/hooks.d/berth-precreate.json", tuned)?;
    bed.berth("setup podman --write --file /run/hooks.d")?.ok()?;
    assert_eq!(bed.sh(r#"grep -lF "\"$(command -v berth-hook)\"" /run/hooks.d/* | wc -l"#)?, "3");
    assert_contains(&bed.read("/run/hooks.d/berth-precreate.json")?, "--expire=5");
    Ok(())
}

//! `berth setup`, on files that container managers then read.

use anyhow::Result;
use berth_integration::{
    BERTH, DOCKERS, Docker, IMAGE, Nomad, Options, Pod, TestEnv, await_eq, eventually,
};

use crate::{IDLE, MASK, assert_contains};

/// Runs `setup MANAGER --write` twice. Only the first run may change the file, and it must keep
/// every line.
fn set_up(env: &TestEnv, manager: &str, file: &str) -> Result<()> {
    let before = env.read(file)?;
    env.sh(&format!("chmod 640 {file}; chown 5:6 {file}"))?;
    env.berth(&format!("setup {manager} --write --file {file}"))?.ok()?;
    let after = env.read(file)?;
    let mut lines = after.lines();
    assert!(before.lines().all(|kept| lines.any(|line| line == kept)), "{after}");
    assert_contains(
        &env.berth(&format!("setup {manager} --write --file {file}"))?.stderr,
        "already set up",
    );
    assert_eq!((env.read(file)?, env.read(format!("{file}.before-berth"))?), (after, before));
    assert_eq!(env.sh(&format!("stat -c %a:%u:%g {file}*"))?, "640:5:6\n640:5:6");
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
        let env =
            TestEnv::with(Options { containerd, cri: true, systemd: false, ..Options::default() })?;
        env.stop_containerd("TERM")?;
        env.sh(&format!(
            "{script}; grep -x 'version = {version}' {FILE}; sed -i '1i # Ours.' {FILE}"
        ))?;
        set_up(&env, "containerd", FILE)?;
        env.start_containerd().and_then(|()| env.import_image("k8s.io"))?;
        let pod = Pod::run(&env, "berth", "p", &[("berth.cores/app", "1")])?;
        assert_eq!(pod.start("app", 1, IDLE)?.probe(MASK, 60)?.ok()?, "1", "{containerd}");
        Pod::run(&env, "", "by-default", &[])?;
        assert_eq!(env.shims().len(), 1);
        assert_contains(&env.berth("doctor")?.ok()?, "passes berth's annotations");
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
fn berth_becomes_dockers_default_and_the_earlier_one_comes_back() -> Result<()> {
    const FILE: &str = "/run/docker.json";
    for versions in DOCKERS {
        let docker = Docker::start(versions)?;
        let runtimes = serde_json::json!({"other": {"path": "runc"}});
        docker.reconfigure(&[("runtimes", runtimes), ("default-runtime", "other".into())])?;
        let (before, doctor) = (docker.read(FILE)?, || anyhow::Ok(docker.berth("doctor")?.stdout));
        let result = docker.berth(&format!("setup docker --write --default --file {FILE}"))?;
        assert_contains(&result.stderr, "the default runtime was \"other\"");
        let report = doctor()?;
        assert_contains(&report, "warn  docker      dockerd has not loaded");
        assert_contains(&report, "the default runtime is \"other\"");

        docker.sh("kill -HUP $(cat /run/docker.pid)")?;
        await_eq(|| docker.docker("info -f {{.DefaultRuntime}}", &[])?.ok(), "berth")?;
        assert_contains(&doctor()?, "ok    docker      berth is the default runtime");
        let run = format!("run --rm --annotation berth.cores=1 {IMAGE} sh -c");
        assert_eq!(docker.docker(&run, &[MASK])?.ok()?, "1");

        docker.berth(&format!("setup docker --remove --file {FILE}"))?.ok()?;
        assert_eq!(docker.read(FILE)?, before);
        assert_contains(&doctor()?, "fix: systemctl restart docker");
    }
    Ok(())
}

#[test]
fn what_dockerd_would_not_start_with_is_not_written() -> Result<()> {
    let docker = Docker::start(DOCKERS[1])?;
    let is_refused = |file: &str, reason: &str| {
        let before = docker.read(file)?;
        let result = docker.berth(&format!("setup docker --write --default --file {file}"))?;
        assert!(result.status == 1 && result.stderr.contains(reason), "{result:?}");
        assert_eq!(
            (docker.read(file)?, docker.sh(&format!("echo {file}*"))?),
            (before, file.into())
        );
        anyhow::Ok(())
    };
    docker.write("/run/etc/daemon.json", r#"{"no-such-key": 1}"#)?;
    is_refused("/run/etc/daemon.json", "no-such-key")?;

    docker.stop_dockerd("TERM")?;
    let line = ["dockerd", "--config-file=/run/docker.json", "--default-runtime", "runc"];
    let _daemon = docker.daemon("dockerd", &line)?;
    eventually(|| docker.docker("ps", &[])?.ok())?;
    is_refused("/run/docker.json", "both as a flag and in the configuration file")
}

#[test]
fn cri_o_gets_no_precreate_hook() -> Result<()> {
    const DIR: &str = "/etc/containers/oci/hooks.d";
    let env = TestEnv::new()?;
    env.sh("mount -t tmpfs tmpfs /etc")?;
    let stages = || env.sh(&format!("cd {DIR}; echo *"));
    let podman = || anyhow::Ok(env.berth("setup podman --write")?.stderr);
    assert_contains(&podman()?, "warning: CRI-O does not start with a precreate hook");
    assert_contains(&stages()?, "berth-precreate.json");

    env.write("/etc/crio/crio.conf", "[crio.runtime]\nhooks_dir = ['/run/overridden']")?;
    let dirs = format!("[crio.runtime]\nhooks_dir = ['{DIR}/', '/run/hooks.d']");
    env.write("/etc/crio/crio.conf.d/10-hooks", dirs)?;
    env.berth("setup crio --write")?.ok()?;
    assert_eq!(stages()?, "berth-create-runtime.json berth-poststop.json");
    assert_contains(&podman()?, "so that one is left out");
    assert_eq!(stages()?, "berth-create-runtime.json berth-poststop.json");
    assert!(!env.berth("setup cri-o")?.ok()?.contains("precreate"));

    env.berth("setup crio --remove")?.ok()?;
    assert_eq!(env.list(DIR), [""; 0]);
    Ok(())
}

#[test]
fn a_file_that_cannot_be_parsed_or_written_is_left_as_it_is() -> Result<()> {
    let env = TestEnv::new()?;
    env.sh("mkdir /run/etc; mount -t tmpfs -o size=8k tmpfs /run/etc")?;
    for (manager, content, reason) in [
        ("docker", "{\"a\": 1,}", "line 1"),
        ("containerd", "version = 2\n[plugins", "line 2"),
        ("nomad", "client {}", "by hand"),
        // There is room for the new file, and none for the copy of the old.
        ("docker", "{}", "no space left"),
    ] {
        env.write("/run/etc/file", content)?;
        let result = env.berth(&format!("setup {manager} --write --file /run/etc/file"))?;
        assert!(result.status == 1 && result.stderr.contains(reason), "{result:?}");
        assert_eq!(
            (env.read("/run/etc/file")?, env.list("/run/etc")),
            (content.into(), vec!["file".into()])
        );
    }
    Ok(())
}

#[test]
#[cfg_attr(feature = "without-conda", ignore = "needs conda-forge's Nomad")]
fn nomad_accepts_its_file_and_podmans_hooks_name_the_installed_program() -> Result<()> {
    let env = TestEnv::with(Options { programs: &["nomad"], ..Options::default() })?;
    let write = "setup nomad --write --file /run/nomad.d/berth.hcl";
    let collects =
        || anyhow::Ok(env.read("/run/nomad.d/berth.hcl")?.contains("# disable_log_collection"));
    env.berth(write)?.ok()?;
    assert!(collects()?);
    env.set_settings(&format!("[logs]\nnomad_alloc_dir = '{}'", Nomad::ALLOC_DIR))?;
    env.berth(write)?.ok()?;
    assert!(!collects()? && env.read("/run/nomad.d/berth.hcl")?.contains(BERTH));
    env.write("/run/nomad.d/client.hcl", "data_dir = \"/run/n\"\nclient {\nenabled = true\n}")?;
    env.sh("nomad config validate /run/nomad.d")?;
    env.write("/run/nomad.d/docker.hcl", "plugin \"docker\" {}")?;
    assert_contains(&env.berth(write)?.stderr, "configures the docker plugin already");
    env.berth("setup nomad --remove --file /run/nomad.d/berth.hcl")?.ok()?;
    assert_eq!(env.sh("cd /run/nomad.d; echo *.hcl")?, "client.hcl docker.hcl");

    let tuned = r#"{"hook": {"path": "/old/berth-hook", "args": ["--expire=5"]}}"#;
    env.write("/run/hooks.d/berth-precreate.json", tuned)?;
    env.berth("setup podman --write --file /run/hooks.d")?.ok()?;
    assert_eq!(env.sh(r#"grep -lF "\"$(command -v berth-hook)\"" /run/hooks.d/* | wc -l"#)?, "3");
    assert_contains(&env.read("/run/hooks.d/berth-precreate.json")?, "--expire=5");
    env.berth("setup podman --remove --file /run/hooks.d")?.ok()?;
    assert!(
        env.list("/run/hooks.d").iter().all(|it| it.starts_with("berth-precreate.json.before"))
    );
    Ok(())
}

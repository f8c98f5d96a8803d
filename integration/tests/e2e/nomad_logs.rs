//! Nomad's log files, written by the shim.

use anyhow::{Result, ensure};
use berth_integration::{BERTH, DOCKERS, Docker, Io, Nomad, Status, TestEnv, eventually};
use serde_json::Value;

use crate::{assert_contains, await_file, bind, numbers, on_signals, push};

#[test]
#[cfg_attr(feature = "without-conda", ignore = "needs conda-forge's Nomad")]
fn alloc_logs_follows_through_rotations_and_a_restart_with_no_logger_process() -> Result<()> {
    let docker = Docker::with_programs(DOCKERS[1], &["nomad"])?;
    docker.set_settings(&format!(
        "[logs]\nnomad_alloc_dir = '{}'\nmax_size = '64k'\nmax_files = 50",
        Nomad::ALLOC_DIR
    ))?;
    let nomad = Nomad::start(&docker)?;
    let script = format!("echo started; echo trouble >&2; {}", on_signals("seq 50000", ""));
    let job = format!(
        r#"job "web" {{
          group "web" {{
            task "app" {{
              driver = "docker"
              kill_timeout = "1s"
              config {{
                image = "{}"
                runtime = "{BERTH}"
                network_mode = "none"
                args = ["sh", "-c", {script:?}]
              }}
            }}
          }}
        }}"#,
        Nomad::IMAGE
    );
    let alloc = nomad.run_job("web", &job)?;
    let _follower =
        docker.daemon("follower", &["nomad", "alloc", "logs", "-f", "-stdout", &alloc, "app"])?;
    let mut expected = String::new();
    let mut await_more = |more: &str| {
        expected += more;
        eventually(|| {
            let followed = docker.read("/var/log/follower.log")?;
            ensure!(
                followed == expected,
                "it has followed {} bytes: {followed:.200}",
                followed.len()
            );
            Ok(())
        })
    };
    for iteration in 0..2 {
        if iteration > 0 {
            nomad.run("alloc restart", &[&alloc])?.ok()?;
        }
        await_more("started\n")?;
        let init = docker.sh("docker inspect -f {{.State.Pid}} $(docker ps -q)")?.parse()?;
        await_file(&docker, init, "/tmp/ready")?;
        docker.kill("USR1", init)?;
        await_more(&numbers(50_000))?;
    }
    assert!(nomad.run("alloc logs", &[&alloc, "app"])?.stdout == expected);
    assert_eq!(nomad.run("alloc logs -stderr", &[&alloc, "app"])?.ok()?, "trouble\ntrouble");
    assert!(
        docker
            .list(format!("{}/{alloc}/alloc/logs", Nomad::ALLOC_DIR))
            .contains(&"app.stdout.8".into())
    );
    let is_logger = |command: &str| command.contains("logmon") || command.contains("docker_logger");
    assert_eq!(docker.processes().iter().filter(|process| is_logger(&process.command)).count(), 0);
    Ok(())
}

const LOGS: &str = "/run/nomad/alloc/1/alloc/logs";

/// A test environment with a Nomad allocation directory, and a file outside it that must stay
/// unchanged.
fn allocation() -> Result<TestEnv> {
    let env = TestEnv::new()?;
    env.set_settings(
        "[logs]\nnomad_alloc_dir = '/run/nomad/alloc'\nmax_size = '1k'\nmax_files = 99",
    )?;
    env.sh(&format!("mkdir -p {LOGS} /run/outside; echo precious >/run/outside/file"))?;
    Ok(env)
}

fn run_task(env: &TestEnv, name: &str, source: &str, script: &str) -> Result<u32> {
    let mut spec: Value = env.spec(script)?;
    push(&mut spec["mounts"], bind(source, "/alloc", &["rbind"]));
    push(&mut spec["process"]["env"], "NOMAD_ALLOC_DIR=/alloc".into());
    push(&mut spec["process"]["env"], format!("NOMAD_TASK_NAME={name}").into());
    let task = env.create_with(BERTH, "c", &spec, Io::default())?;
    task.start().and(task.wait()).and(task.delete())
}

#[track_caller]
fn assert_untouched(env: &TestEnv) -> Result<()> {
    assert_eq!(env.sh("cd /run/outside; echo *; cat file")?, "file\nprecious");
    env.assert_clean()
}

#[test]
#[cfg_attr(feature = "without-conda", ignore = "needs conda-forge's Nomad")]
fn entries_in_the_log_directory_that_are_not_regular_files_are_skipped() -> Result<()> {
    let env = allocation()?;
    for command in [
        "ln -s /run/outside/file",
        "ln -s /run/outside/new",
        "ln /run/outside/file",
        "mkfifo",
        "mkdir",
    ] {
        env.sh(&format!(
            "cd {LOGS}; rm -rf *; {command} app.stdout.0; touch app.stdout.18446744073709551615"
        ))?;
        // The task also creates symlinks at the names of the next rotated files.
        let script = "ln -s /run/outside/file /alloc/logs/app.stdout.2; ln -s /run/outside/new /alloc/logs/app.stdout.3; seq 1000";
        assert_eq!(run_task(&env, "app", "/run/nomad/alloc/1/alloc", script)?, 0);
        assert!(
            env.sh(&format!("cat {LOGS}/app.stdout.{{1,4,5,6}}"))? + "\n" == numbers(1000),
            "{command}"
        );
        assert_untouched(&env)?;
    }
    Ok(())
}

#[test]
#[cfg_attr(feature = "without-conda", ignore = "needs conda-forge's Nomad")]
fn a_task_that_removes_the_log_directory_is_still_logged() -> Result<()> {
    let env = allocation()?;
    run_task(&env, "app", "/run/nomad/alloc/1/alloc", "rm -r /alloc/*; echo after")?;
    assert_eq!(env.sh(&format!("cat {LOGS}/app.stdout.*"))?, "after");
    Ok(())
}

#[test]
#[cfg_attr(feature = "without-conda", ignore = "needs conda-forge's Nomad")]
fn neither_a_tasks_name_nor_its_directories_lead_outside_the_root() -> Result<()> {
    let env = allocation()?;
    let refusal = |name| {
        anyhow::Ok(Status::of(run_task(&env, name, "/run/nomad/alloc/1/alloc", "echo x"))?.message)
    };
    assert_contains(&refusal("../../../../../outside/x")?, "cannot be part of a file's name");
    env.sh(&format!("rmdir {LOGS}; ln -s /run/outside {LOGS}"))?;
    assert_contains(&refusal("app")?, "open the log directory");

    env.sh("mkdir /run/other; ln -s /run/outside /run/other/logs")?;
    for source in ["/run/other", "/run/nomad/alloc/../../other"] {
        assert_eq!(run_task(&env, "app", source, "echo x")?, 0);
    }
    env.await_log("gets no log files: its allocation is not beneath")?;
    assert_untouched(&env)
}

//! Nomad's tasks, through its Docker driver.

use anyhow::{Result, ensure};
use berth_integration::{BERTH, DOCKERS, Docker, Nomad, await_eq, eventually, read_example};

use crate::{IDLE, MASK, count_of, iterations};

pub fn docker() -> Result<Docker> {
    let docker = Docker::with_programs(DOCKERS[1], &["nomad"])?;
    docker.set_settings(&format!("[logs]\nnomad_alloc_dir = '{}'", Nomad::ALLOC_DIR))?;
    Ok(docker)
}

/// A job of `count` tasks that run a script in the host's PID namespace. `stanzas` go in the task.
pub fn job(name: &str, count: usize, script: &str, stanzas: &str) -> String {
    format!(
        r#"job "{name}" {{
          group "{name}" {{
            count = {count}
            ephemeral_disk {{ size = 10 }}
            task "app" {{
              driver = "docker"
              logs {{
                max_files = 1
                max_file_size = 1
              }}
              config {{
                image = "{}"
                runtime = "{BERTH}"
                network_mode = "none"
                pid_mode = "host"
                args = ["sh", "-c", {script:?}]
              }}
              {stanzas}
            }}
          }}
        }}"#,
        Nomad::IMAGE
    )
}

pub fn first_line(nomad: &Nomad<'_>, allocation: &str) -> Result<String> {
    eventually(|| {
        let logs = nomad.run("alloc logs", &[allocation])?.stdout;
        ensure!(logs.ends_with('\n'), "no line yet");
        Ok(logs.trim().to_owned())
    })
}

#[test]
#[cfg_attr(feature = "without-conda", ignore = "needs conda-forge's Nomad")]
fn a_tasks_core_is_adopted_and_shared_tasks_are_off_it_from_the_start() -> Result<()> {
    let docker = docker()?;
    let nomad = Nomad::start(&docker)?;
    let shared = format!("echo $$ $({MASK}); {IDLE}");
    let early = first_line(&nomad, &nomad.run_job("early", &job("early", 1, &shared, ""))?)?;
    let (early, mask) = early.split_once(' ').unwrap_or_default();
    assert_eq!(mask, "0-1");

    let look =
        format!("echo $NOMAD_CPU_CORES $BERTH_CPUS $({MASK}) $({})", MASK.replace("self", early));
    let owner = job("owner", 1, &format!("{look}; {IDLE}"), "resources { cores = 1 }");
    let seen = first_line(&nomad, &nomad.run_job("owner", &owner)?)?;
    assert!(["0 0 0 1", "1 1 1 0"].contains(&seen.as_str()), "{seen}");
    let late = first_line(&nomad, &nomad.run_job("late", &job("late", 1, &shared, ""))?)?;
    assert_eq!(late.split(' ').nth(1), seen.split(' ').nth(3));

    nomad.run("job stop -detach owner", &[])?.ok()?;
    await_eq(|| Ok(docker.ledger("reserved").len()), 0)?;
    await_eq(|| docker.mask(early.parse()?), "0-1")?;

    let example = read_example("job.nomad.hcl")?;
    let db = nomad.run_job("db", &example.replace("busybox", Nomad::IMAGE))?;
    assert!(["on CPU 0", "on CPU 1"].contains(&first_line(&nomad, &db)?.as_str()));
    // The example asks for berth_exec_oom = "equal".
    assert_ne!(exec(&nomad, &db, "cat /proc/self/oom_score_adj")?, "1000");

    nomad.submit(&job("greedy", 1, IDLE, r#"meta { berth_cores = "1" }"#))?;
    eventually(|| docker.sh("grep 'ask it with resources.cores' /var/log/nomad.log")).map(drop)
}

#[test]
#[cfg_attr(feature = "without-conda", ignore = "needs conda-forge's Nomad")]
fn an_agent_restart_with_fifty_tasks_leaves_no_logger_and_no_more_descriptors() -> Result<()> {
    let docker = docker()?;
    let mut nomad = Nomad::start(&docker)?;
    let count = iterations(50).len();
    nomad.submit(&job("many", count, IDLE, "resources {\ncpu = 10\nmemory = 10\n}"))?;
    let running = r#"{{range .}}{{if eq .ClientStatus "running"}}x{{end}}{{end}}"#;
    // Each wait has the whole timeout.
    for least in (0..count).step_by(10).chain([count]) {
        await_eq(
            || Ok(nomad.run("job allocs -t", &[running, "many"])?.ok()?.len() >= least),
            true,
        )?;
    }
    let descriptors = |program: &str| {
        let processes = docker.processes().into_iter().filter(|it| it.program() == program);
        processes.map(|it| docker.list(format!("/proc/{}/fd", it.pid)).len()).sum::<usize>()
    };
    let counts = || ["containerd-shim-berth-v2", "containerd", "dockerd", "nomad"].map(descriptors);
    let (before, shims) = (counts(), docker.shims());

    for _ in 0..2 {
        nomad.restart()?;
        eventually(|| {
            // The daemons' own connections come and go, but by far less than one for each task.
            let (now, slack) = (counts(), [0, 10, 10, 10]);
            ensure!((0..4).all(|at| now[at] <= before[at] + slack[at]), "{before:?}, then {now:?}");
            // Once reattached, the agent has connections for each task's statistics and exit.
            ensure!(
                now[3] + 10 >= before[3],
                "the agent has {} of {} descriptors",
                now[3],
                before[3]
            );
            Ok(())
        })?;
    }
    assert_eq!((docker.shims(), count_of(&docker, "sleep 600")), (shims, count));
    let is_logger = |command: &str| command.contains("logmon") || command.contains("docker_logger");
    assert_eq!(docker.processes().iter().filter(|it| is_logger(&it.command)).count(), 0);
    Ok(())
}

#[test]
#[cfg_attr(feature = "without-conda", ignore = "needs conda-forge's Nomad")]
fn berth_check_runs_through_alloc_exec_off_the_tasks_core() -> Result<()> {
    let docker = docker()?;
    docker.write("/run/config.d/engine.toml", "engine = 'native'")?;
    let nomad = Nomad::start(&docker)?;
    let stanzas = "resources { cores = 1 }\nmeta { berth_exec_cpus = \"shared\" }";
    let web =
        nomad.run_job("web", &job("web", 1, &format!("{MASK}; exec httpd -f -h /etc"), stanzas))?;
    let masks = [first_line(&nomad, &web)?, exec(&nomad, &web, MASK)?];
    assert!(masks == ["0", "1"] || masks == ["1", "0"], "{masks:?}");
    let check = |url| Ok(nomad.run(ALLOC_EXEC, &[&web, "berth-check", url])?.status);
    await_eq(|| check("http://localhost/passwd"), 0)?;
    await_eq(|| check("http://localhost/absent"), 1)
}

const ALLOC_EXEC: &str = "alloc exec -i=false -t=false";

/// What `script` prints. Nomad reports success and no output if it inspects the exec before dockerd
/// has started it.
fn exec(nomad: &Nomad<'_>, allocation: &str, script: &str) -> Result<String> {
    eventually(|| {
        let output = nomad.run(ALLOC_EXEC, &[allocation, "sh", "-c", script])?.ok()?;
        ensure!(!output.is_empty(), "the exec has no output");
        Ok(output)
    })
}

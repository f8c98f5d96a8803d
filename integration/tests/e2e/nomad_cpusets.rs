//! Nomad writes the cpusets of its tasks without cores, and berth follows that.

use anyhow::Result;
use berth_integration::{BERTH, Nomad, Options, Task, TestEnv, await_eq};
use serde_json::Value;

use crate::adoption::nomad_task;
use crate::nomad::{docker, first_line, job};
use crate::{IDLE, MASK, assert_contains, findings, push};

/// What Nomad sends for a task without cores: no cpuset, or from 2.0.5 on its shared one.
fn shared_task(env: &TestEnv, cpuset: &str) -> Result<Value> {
    let mut spec = nomad_task(env, cpuset)?;
    push(&mut spec["process"]["env"], "NOMAD_CPU_CORES= ".into());
    Ok(spec)
}

/// As `copyCpuset` does, in the cgroup that the task would have had under runc.
fn write_as_nomad(env: &TestEnv, task: &Task<'_>, cpus: &str) -> Result<()> {
    let cgroup = match env.systemd {
        true => format!("/system.slice/test-{}.scope", task.id),
        false => format!("/default/{}", task.id),
    };
    env.write(format!("{}/cpuset.cpus", env.cgroup_dir("cpuset", &cgroup)), cpus)
}

#[test]
fn a_shared_task_keeps_its_cgroup_and_is_never_widened_past_nomads_last_write() -> Result<()> {
    let env = TestEnv::new()?;
    for cpuset in ["", "0-1", "0"] {
        let shared = env.launch("shared", &shared_task(&env, cpuset)?)?;
        // Returns the shared task's CPUs after a task with cores has come and gone.
        let after_owner = |meanwhile: Option<&str>| {
            let owner = env.launch("owner", &nomad_task(&env, "1")?)?;
            assert_eq!(env.mask(shared.pid)?, "0");
            meanwhile.map_or(Ok(()), |cpus| write_as_nomad(&env, &shared, cpus))?;
            owner.remove().and_then(|()| env.mask(shared.pid))
        };
        assert_eq!(after_owner(None)?, if cpuset == "0" { "0" } else { "0-1" });
        write_as_nomad(&env, &shared, "0-1")?;
        assert_eq!(after_owner(None)?, "0-1");
        write_as_nomad(&env, &shared, "0")?;
        assert_eq!([after_owner(None)?, after_owner(None)?], ["0", "0"]);
        env.berth("doctor --repair")?.ok()?;
        assert_eq!(env.mask(shared.pid)?, "0");
        // Nomad writes the very set that berth has written.
        write_as_nomad(&env, &shared, "0-1")?;
        assert_eq!(after_owner(Some("0"))?, "0");
        assert_eq!(env.berth_json("ps shared")?[0]["class"], "shared");
        shared.remove()?;
    }
    env.assert_clean()
}

#[test]
#[ignore = "needs the guest: cgroup v2 and systemd"]
fn a_scope_that_nomad_narrowed_first_stays_narrow_through_a_reload() -> Result<()> {
    berth_integration::require_guest()?;
    let env = TestEnv::with(Options { systemd: true, ..Options::default() })?;
    let shared = env.launch("shared", &shared_task(&env, "")?)?;
    write_as_nomad(&env, &shared, "0")?;
    let owner = env.launch("owner", &nomad_task(&env, "1")?)?;
    env.sh("systemctl daemon-reload")?;
    assert_eq!(env.sh("systemctl show -P AllowedCPUs test-shared.scope")?, "0");
    assert_eq!(env.mask(shared.pid)?, "0");
    owner.remove()?;
    env.sh("systemctl daemon-reload")?;
    assert_eq!(env.mask(shared.pid)?, "0");
    write_as_nomad(&env, &shared, "0-1")?;
    env.launch("owner", &nomad_task(&env, "1")?)?.remove()?;
    env.sh("systemctl daemon-reload")?;
    await_eq(|| env.mask(shared.pid), "0-1")
}

#[test]
#[cfg_attr(feature = "without-conda", ignore = "needs conda-forge's Nomad")]
fn the_cores_of_a_task_outside_berth_are_not_given_back_to_a_shared_one() -> Result<()> {
    let docker = docker()?;
    let nomad = Nomad::start(&docker)?;
    assert_contains(&findings(&docker, "warn")?, "Nomad can give a task the system CPUs 0");
    let run = |name, hcl: String| first_line(&nomad, &nomad.run_job(name, &hcl)?);
    let pid = run("shared", job("shared", 1, &format!("echo $$; {IDLE}"), ""))?.parse()?;
    let outside = job("outside", 1, IDLE, "resources { cores = 1 }").replace(BERTH, "runc");
    nomad.run_job("outside", &outside)?;
    await_eq(|| Ok(docker.mask(pid)?.len()), 1)?;
    let narrowed = docker.mask(pid)?;
    docker.override_cores(&format!("system = '{narrowed}'"))?;
    docker
        .docker(
            &format!("run --rm --runtime {BERTH} --annotation berth.cores=1"),
            &[Nomad::IMAGE, "true"],
        )?
        .ok()?;
    assert_eq!(docker.mask(pid)?, narrowed);
    nomad.run("job stop -detach outside", &[])?.ok()?;
    await_eq(|| docker.mask(pid), "0-1")
}

#[test]
#[cfg_attr(feature = "without-conda", ignore = "needs conda-forge's Nomad")]
fn setup_keeps_the_system_cpu_from_tasks_and_doctor_compares_the_two() -> Result<()> {
    let docker = docker()?;
    docker.sh("mkdir /run/nomad")?;
    docker.berth(&format!("setup nomad --write --file {}", Nomad::PLUGIN_FILE))?.ok()?;
    let nomad = Nomad::start(&docker)?;
    assert_contains(&findings(&docker, "ok")?, "nomad: it keeps the system CPUs");
    let owner = job("owner", 1, &format!("{MASK}; {IDLE}"), "resources { cores = 1 }");
    assert_eq!(first_line(&nomad, &nomad.run_job("owner", &owner)?)?, "1");
    docker.override_cores("system = ''")?;
    assert_contains(&findings(&docker, "warn")?, "they are not system CPUs");
    Ok(())
}

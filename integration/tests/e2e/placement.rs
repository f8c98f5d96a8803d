//! Which CPUs and which cgroup a container gets.

use std::fs;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use berth_config::CpuSet;
use berth_integration::{BERTH, CONTAINERDS, Code, IMAGE, Options, Status, TestEnv, eventually};
use berth_sys::affinity;
use serde_json::{Value, json};

use crate::{IDLE, MASK, SIGKILL, annotated, assert_contains, cgroup_file, iterations, reserving};

#[test]
fn ctr_starts_a_container_on_its_reserved_cpu_under_every_containerd() -> Result<()> {
    for containerd in CONTAINERDS {
        let env = TestEnv::with(Options {
            containerd,
            programs: &[],
            engine: "native",
            ..Options::default()
        })?;
        env.import_image("default")?;
        let script =
            format!("{MASK}; echo $BERTH_CPUS; cut -d: -f3 /proc/self/cgroup | uniq; exit 7");
        let run = format!("run --rm --runtime {BERTH} --annotation berth.cores=1 {IMAGE} db sh -c");
        let result = env.ctr(&run, &[&script])?;
        assert_eq!(
            (result.status, &*result.stdout),
            (7, "1\n1\n/berth/reserved/default--db\n"),
            "{containerd}: {result:?}"
        );
        env.assert_clean()?;
    }
    Ok(())
}

#[test]
fn two_hundred_fast_forking_starts_are_all_on_the_reserved_cpu() -> Result<()> {
    let env = TestEnv::new()?;
    let neighbour = env.launch("neighbour", &env.spec(IDLE)?)?;
    let spec =
        reserving(&env, &format!("{MASK} & {MASK} & ({MASK} & {MASK}; wait) & {MASK}; wait"))?;
    for iteration in iterations(200) {
        assert_eq!(env.run_spec(BERTH, &spec)?.ok()?, "1\n1\n1\n1\n1", "iteration {iteration}");
    }
    neighbour.remove()?;
    env.assert_clean()
}

#[test]
fn the_bundle_shows_the_injection_before_the_start_and_keeps_the_rest() -> Result<()> {
    let env = TestEnv::new()?;
    let mut spec = annotated(&env, IDLE, &[("berth.cpuset", "1")])?;
    spec["x-vendor"] = json!({"big": u64::MAX});
    let task = env.create("db", &spec)?;

    let written: Value =
        serde_json::from_str(&env.read(format!("{}/config.json", env.bundle("db")))?)?;
    let path = if env.systemd {
        "berth-reserved.slice:test:default--db"
    } else {
        "/berth/reserved/default--db"
    };
    spec["linux"]["cgroupsPath"] = path.into();
    spec["linux"]["resources"]["cpu"]["cpus"] = "1".into();
    crate::push(&mut spec["process"]["env"], "BERTH_CPUS=1".into());
    assert_eq!(written, spec);
    assert_eq!(env.mask(task.pid)?, "1");
    assert_eq!(env.cgroups(task.pid)?, [env.cgroup_of("reserved", "db")]);
    assert!(!env.cgroups(env.shims()[0].pid)?.iter().any(|cgroup| cgroup.contains("default--db")));
    Ok(())
}

#[test]
fn the_daemons_affinity_does_not_leak_into_containers() -> Result<()> {
    let env = TestEnv::with(Options { wrapper: &["taskset", "-c", "0"], ..Options::default() })?;
    assert_eq!(env.run_spec(BERTH, &reserving(&env, MASK)?)?.ok()?, "1");
    assert_eq!(env.run_spec(BERTH, &env.spec(MASK)?)?.ok()?, "0-1");

    let mut spec = env.spec(IDLE)?;
    spec["linux"]["resources"]["cpu"]["cpus"] = "0".into();
    let task = env.launch("pinned", &spec)?;
    let early = task.add_exec("early", &task.process(IDLE), Default::default())?.start()?;
    assert_eq!([env.mask(task.pid)?, env.mask(early)?], ["0", "0"]);
    task.update(&json!({"cpu": {"cpus": "0-1"}}))?;
    assert_eq!([env.mask(task.pid)?, env.mask(early)?, task.exec(MASK)?], ["0-1", "0-1", "0-1"]);
    Ok(())
}

/// A reservation can narrow a shared container's cpuset just as one of its processes starts. Creates
/// meet that too rarely for a test, so this one makes their call itself.
#[test]
fn resetting_the_affinity_succeeds_while_the_cpuset_changes() -> Result<()> {
    let env = TestEnv::new()?;
    let task = env.launch("shared", &env.spec(IDLE)?)?;
    let cgroup = env.path(env.cgroup_dir("cpuset", &env.cgroups(task.pid)?[0]));
    // It ends when its input is closed.
    let mut process = Command::new("cat").stdin(Stdio::piped()).spawn()?;
    fs::write(cgroup.join("cgroup.procs"), process.id().to_string())?;
    let mut changes = ["0", "0-1"].into_iter().cycle().take(5000);
    std::thread::scope(|scope| {
        let changing = scope
            .spawn(|| changes.try_for_each(|cpus| fs::write(cgroup.join("cpuset.cpus"), cpus)));
        while !changing.is_finished() {
            affinity::set(process.id(), &CpuSet::every())?;
        }
        changing.join().expect("the changes panicked")
    })?;
    fs::write(cgroup.join("cpuset.cpus"), "0")?;
    let outside = affinity::set(process.id(), &"1".parse()?);
    assert_eq!(outside.map_err(|error| error.raw_os_error()), Err(Some(libc::EINVAL)));
    Ok(process.wait().map(drop)?)
}

#[test]
fn an_update_neither_moves_a_reservation_nor_intrudes_on_one() -> Result<()> {
    let env = TestEnv::new()?;
    let owner = env.launch("owner", &reserving(&env, IDLE)?)?;
    let other = env.launch("other", &env.spec(IDLE)?)?;
    let cpus = |list| json!({"cpu": {"cpus": list}});
    for repeated in ["", "1"] {
        owner.update(&cpus(repeated))?;
    }
    for new in ["0", "0-1"] {
        assert_contains(&Status::of(owner.update(&cpus(new)))?.message, "has reserved 1");
    }
    assert_contains(
        &Status::of(other.update(&cpus("1")))?.message,
        "CPU 1 is reserved by default/owner",
    );
    other.update(&cpus("0-1"))?;
    assert_eq!([env.mask(owner.pid)?, env.mask(other.pid)?], ["1", "0"]);
    Ok(())
}

#[test]
fn init_and_exec_share_the_parent_that_was_asked_for() -> Result<()> {
    let env = TestEnv::new()?;
    env.set_settings("[cgroups]\nallowed_parents = ['/a.slice']")?;
    let mut managers_choice = env.spec(IDLE)?;
    managers_choice["linux"]["cgroupsPath"] =
        if env.systemd { "a-b.slice:test:kept" } else { "/a.slice/a-b.slice/kept" }.into();
    let requested = annotated(
        &env,
        IDLE,
        &[("berth.cgroup-parent", "/a.slice/a-b.slice"), ("berth.cores", "1")],
    )?;
    for (id, spec, leaf) in
        [("kept", managers_choice, "kept"), ("asked", requested, "default--asked")]
    {
        let task = env.launch(id, &spec)?;
        let exec = task.add_exec("e", &task.process(IDLE), Default::default())?.start()?;
        let leaf = if env.systemd { format!("test-{leaf}.scope") } else { leaf.to_owned() };
        let cgroup = format!("/a.slice/a-b.slice/{leaf}");
        assert_eq!([env.cgroups(task.pid)?, env.cgroups(exec)?], [[&*cgroup], [&*cgroup]]);
        task.remove()?;
        assert!(!env.path(env.cgroup_dir("cpuset", &cgroup)).exists());
    }
    let outside = annotated(&env, IDLE, &[("berth.cgroup-parent", "/a.slice-not")])?;
    assert_eq!(Status::of(env.create("outside", &outside))?.code, Code::INVALID_ARGUMENT);
    env.assert_clean()
}

#[test]
fn a_cgroup_in_use_is_refused_and_its_container_left_alone() -> Result<()> {
    let env = TestEnv::new()?;
    let mut spec = env.spec(IDLE)?;
    spec["linux"]["cgroupsPath"] = "/one".into();
    let first = env.launch("first", &spec)?;
    assert_contains(&Status::of(env.create("second", &spec))?.message, "cgroup /one is in use");
    let mut nested = spec.clone();
    nested["linux"]["cgroupsPath"] = "/one/below".into();
    assert_contains(&Status::of(env.create("nested", &nested))?.message, "cgroup /one is in use");
    assert_eq!(first.exec("echo alive")?, "alive");

    // Once the first has exited the cgroup is free, and deleting the first must not empty it.
    first.kill(SIGKILL)?;
    first.wait()?;
    let second = env.launch("second", &nested)?;
    first.delete()?;
    assert_eq!(second.exec("echo alive")?, "alive");
    Ok(())
}

#[test]
fn execs_can_be_kept_on_fewer_cpus() -> Result<()> {
    let env = TestEnv::new()?;
    let first = env.launch("first", &annotated(&env, IDLE, &[("berth.exec-cpus", "first")])?)?;
    assert_eq!([env.mask(first.pid)?, first.exec(MASK)?], ["0-1", "0"]);
    let plain = env.launch("plain", &env.spec(IDLE)?)?;
    let mut process = plain.process(MASK);
    process["execCPUAffinity"] = json!({"initial": "0", "final": "1"});
    assert_eq!(plain.exec_process(&process)?.ok()?, "1");
    Ok(())
}

#[test]
fn a_reservation_inside_a_cpuset_takes_an_update_that_repeats_it() -> Result<()> {
    let env = TestEnv::new()?;
    let mut spec = reserving(&env, IDLE)?;
    spec["linux"]["resources"]["cpu"]["cpus"] = "0-1".into();
    let owner = env.launch("owner", &spec)?;
    owner.update(&json!({"cpu": {"cpus": "0-1"}}))?;
    assert_eq!(env.mask(owner.pid)?, "1");
    Ok(())
}

#[test]
fn a_narrowed_exec_never_runs_on_the_containers_other_cpus() -> Result<()> {
    let env = TestEnv::native()?;
    let first = env.launch("first", &annotated(&env, IDLE, &[("berth.exec-cpus", "first")])?)?;
    let plain = env.launch("plain", &env.spec(IDLE)?)?;
    // The CPU that it is on, and how often it has changed CPUs since the fork.
    let script = "exec awk '/nr_migrations/ {print $3} /^[0-9]+ [(]/ {print $39}' /proc/self/stat /proc/self/sched";
    let mut last = plain.process(script);
    last["execCPUAffinity"] = json!({"final": "1"});
    for (task, process, cpu) in [(&first, first.process(script), 0), (&plain, last, 1)] {
        eventually(|| {
            ensure!(env.status(task.pid, "Name")? == "sleep", "init is busy");
            ensure!(env.status(task.pid, "State")?.starts_with('S'), "init is busy");
            Ok(())
        })?;
        // Only v1 counts a cgroup's time by CPU.
        let time_on_other = || {
            let times = cgroup_file(&env, "shared", &task.id, "cpuacct.usage_percpu").ok()?;
            times.split(' ').nth(1 - cpu).map(str::to_owned)
        };
        let before = time_on_other();
        assert_eq!(before.is_none(), env.is_cgroup_v2());
        for iteration in iterations(200) {
            assert_eq!(
                task.exec_process(&process)?.ok()?,
                format!("{cpu}\n0"),
                "iteration {iteration}"
            );
        }
        assert_eq!(time_on_other(), before);
    }
    Ok(())
}

#[test]
fn a_busy_reserved_container_with_a_quota_of_its_cpu_is_never_throttled() -> Result<()> {
    let env = TestEnv::new()?;
    let mut spec = reserving(&env, "while :; do :; done")?;
    spec["linux"]["resources"]["cpu"] = json!({"quota": 10_000, "period": 10_000});
    let owner = env.launch("owner", &spec)?;
    let stat = |name: &str| {
        let stat = cgroup_file(&env, "reserved", "owner", "cpu.stat")?;
        let line = stat.lines().find_map(|line| line.strip_prefix(name)).context("no such line")?;
        anyhow::Ok(line.trim().parse::<u64>()?)
    };
    let has_run_for = |ticks: u64| {
        let stat = env.read(format!("/proc/{}/stat", owner.pid))?;
        ensure!(stat.split(' ').nth(13).context("no time")?.parse::<u64>()? > ticks, "not yet");
        Ok(())
    };
    eventually(|| has_run_for(30))?;
    owner.update(&json!({"cpu": {"quota": 20_000, "period": 10_000}}))?;
    eventually(|| has_run_for(60))?;
    assert_eq!([stat("nr_periods")?, stat("nr_throttled")?], [0, 0]);

    // The same quota over a longer period is half a CPU, which is a limit.
    owner.update(&json!({"cpu": {"period": 40_000}}))?;
    eventually(|| {
        ensure!(stat("nr_throttled")? > 0, "not throttled");
        Ok(())
    })
}

#[test]
fn a_key_that_cannot_take_effect_fails_the_create() -> Result<()> {
    let env = TestEnv::new()?;
    let refusal = |keys: &[_]| {
        anyhow::Ok(Status::of(env.create("c", &annotated(&env, IDLE, keys)?))?.message)
    };
    assert_contains(&refusal(&[("berth.smt", "off")])?, "add berth.cores or berth.cpuset");
    assert_contains(
        &refusal(&[("berth.cores", "1"), ("berth.numa", "99")])?,
        "node 99 has no CPUs",
    );
    let host = [("berth.cores", "1"), ("berth.isolation", "host")];
    assert_contains(&refusal(&host)?, "needs the setting cores.allow_host_isolation");
    // The sandbox is on v1, or has not been given CPUs to take from the host.
    env.set_settings("allow_host_isolation = true")?;
    assert_contains(&refusal(&host)?, "cannot take the CPUs from the host");
    env.assert_clean()
}

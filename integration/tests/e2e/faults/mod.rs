//! Fault injection: kills and cancellations at random points. After each, nothing has leaked and
//! other containers are unaffected.
//!
//! The seed determines which call is interrupted and after what delay. The rest depends on the
//! scheduler. `failpoints` has the faults that strike at a named step.

mod failpoints;
mod fixture;
mod slow_worker;

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use berth_integration::{
    BERTH, Code, DOCKERS, Docker, Events, IMAGE, Io, ProcessInfo, Status, TestEnv, await_eq,
    eventually, with_deadline,
};
use serde_json::json;

use self::fixture::{Fixture, Step, assert_in_order, run_lifecycle};
use crate::{GROUP, IDLE, MASK, annotated, drop_namespace, reserving, seeded_rng, soak_iterations};

/// Runs `attempt` for each of `iterations`, and then for as long as none has injected a fault.
fn inject(
    iterations: std::ops::Range<usize>,
    mut attempt: impl FnMut(usize) -> Result<bool>,
) -> Result<()> {
    let (mut iteration, mut injected) = (0, 0);
    while iterations.contains(&iteration) || injected == 0 {
        ensure!(iteration < iterations.end + 40, "no fault was injected");
        injected += usize::from(attempt(iteration)?);
        iteration += 1;
    }
    println!("{injected} faults were injected");
    Ok(())
}

/// Kills berth's processes whose command ends with `role`.
fn kill_each(role: &str) -> Result<()> {
    let env = TestEnv::new()?;
    let (mut fixture, mut events) = (Fixture::new(&env)?, Events::subscribe(&env)?);
    let neighbours_shim = fixture.shim.0;
    inject(soak_iterations(40, 1000), |iteration| {
        let is_victim = |it: &ProcessInfo| {
            it.pid != neighbours_shim
                && it.program().contains("berth")
                && it.command.ends_with(role)
        };
        let has_killed = fixture.run_with_kill(iteration, is_victim);
        fixture.recover(iteration)?;
        assert_in_order(&mut events, iteration, role == " start").map(|()| has_killed)
    })
}

#[test]
fn a_killed_worker_affects_only_its_own_container() -> Result<()> {
    kill_each(" worker")
}

#[test]
fn a_killed_shim_affects_only_its_own_container() -> Result<()> {
    kill_each(" start")
}

#[test]
fn a_killed_containerd_leaves_nothing_that_its_successor_cannot_remove() -> Result<()> {
    let env = TestEnv::new()?;
    let mut fixture = Fixture::new(&env)?;
    inject(soak_iterations(8, 200), |iteration| {
        let has_killed = fixture.run_with_kill(iteration, |it| it.program() == "containerd");
        env.stop_containerd("KILL").and_then(|()| env.start_containerd())?;
        fixture.recover(iteration).map(|()| has_killed)
    })
}

#[test]
fn a_call_that_is_cancelled_midway_and_repeated_leaves_nothing() -> Result<()> {
    let env = TestEnv::new()?;
    let (mut fixture, mut events) = (Fixture::new(&env)?, Events::subscribe(&env)?);
    inject(soak_iterations(40, 1000), |iteration| {
        let mut has_cancelled = false;
        let (target, deadline) = fixture.choose();
        let outcome = run_lifecycle(&env, iteration, |step, calls| match step == target {
            true => with_deadline(deadline, &mut *calls)
                .inspect_err(|_| has_cancelled = true)
                .or_else(|_| calls()),
            false => calls(),
        });
        let refusal = Status::of(outcome).ok();
        println!("c{iteration}: {target:?} within {deadline:?}: {refusal:?}");
        // The first call may have succeeded, or containerd may still be cleaning up its shim.
        // That can remove the second call's bundle. Go then blames the program that was to start in it.
        let signs = [&env.bundle(""), "ttrpc: closed", "berth-v2: no such file or directory"];
        let is_cleaning_up = |message: &str| signs.iter().any(|sign| message.contains(sign));
        assert!(refusal.is_none_or(|Status { code, message }| match target {
            Step::Create => code == Code::ALREADY_EXISTS || is_cleaning_up(&message),
            Step::Start => code == Code::FAILED_PRECONDITION,
            Step::Exec | Step::Update => false,
            Step::Delete => code == Code::NOT_FOUND || is_cleaning_up(&message),
        }));
        fixture.recover(iteration)?;
        assert_in_order(&mut events, iteration, matches!(target, Step::Create | Step::Delete))?;
        Ok(has_cancelled)
    })
}

#[test]
fn a_killed_dockerd_leaves_nothing_that_its_successor_cannot_remove() -> Result<()> {
    let (docker, mut rng) = (Docker::start(DOCKERS[1])?, seeded_rng());
    docker.docker(&format!("run -d --name neighbour --runtime berth {IMAGE}"), &[])?.ok()?;
    let (neighbour, baseline) = (docker.pid("neighbour")?, docker.container_resources()?);
    let lifecycle = format!(
        "docker run -d --name app --runtime berth --annotation berth.cores=1 {IMAGE}; docker exec app true; docker rm -f app"
    );
    let began = Instant::now();
    let duration = docker.sh(&lifecycle).map(|_| began.elapsed())?;
    for _ in soak_iterations(4, 100) {
        let dockerd = docker
            .processes()
            .into_iter()
            .find(|it| it.program() == "dockerd")
            .context("no dockerd")?;
        let mut client =
            docker.command(["sh", "-ec", &format!("exec >&- 2>&-; {lifecycle}")]).spawn()?;
        std::thread::sleep(duration.mul_f64(rng.f64()));
        assert!(docker.kill_now(dockerd.pid));
        client.wait()?;
        docker.stop_dockerd("KILL").and_then(|()| docker.start_dockerd())?;
        eventually(|| docker.docker("rm -f app", &[])?.ok())?;
        // dockerd forgets a task that it had created and not yet recorded, whatever the runtime.
        for task in docker.ctr("-n moby task ls", &[])?.ok()?.lines().skip(1) {
            if let [id, pid, "CREATED" | "RUNNING"] = Vec::from_iter(task.split_whitespace())[..]
                && pid != neighbour.to_string()
            {
                println!("dockerd has forgotten {task}");
                docker.ctr("-n moby task rm -f", &[id])?.ok()?;
            }
        }
        docker.assert_only(&baseline)?;
        assert_eq!(docker.mask(neighbour)?, "0-1");
    }
    Ok(())
}

#[test]
fn execs_that_race_inits_exit_are_each_announced_once_and_before_it() -> Result<()> {
    let (env, mut rng) = (TestEnv::new()?, seeded_rng());
    let mut events = Events::subscribe(&env)?;
    for iteration in soak_iterations(20, 500) {
        // Init starts its countdown at the first exec, however slow the host is.
        let script = format!(
            "until [ -e /tmp/go ]; do usleep 1000; done; usleep {}; exit 7",
            rng.u32(..60_000)
        );
        let mut spec = reserving(&env, &script)?;
        if iteration % 2 == 1 {
            drop_namespace(&mut spec, "pid");
        }
        let (task, mut started) = (env.launch("c", &spec)?, Vec::new());
        let refusal = loop {
            let script =
                if started.is_empty() { "touch /tmp/go" } else { ["true", IDLE][rng.usize(..2)] };
            let exec =
                task.add_exec(&format!("e{}", started.len()), &task.process(script), Io::default());
            match exec.and_then(|exec| exec.start().map(|_| exec)) {
                Ok(exec) => started.push(exec),
                Err(error) => break error,
            }
        };
        ensure!(!started.is_empty(), "{refusal}");
        let exits =
            started.iter().map(|exec| Ok(format!("exit {} {}", exec.exec_id, exec.wait()?)));
        let mut expected = exits.collect::<Result<Vec<_>>>()?;
        assert_eq!([task.wait()?, task.delete()?], [7, 7]);
        let mut seen = events.until("delete")?;
        seen.retain(|event| event.starts_with("exit"));
        assert_eq!(seen.pop().as_deref(), Some("exit c 7"));
        [&mut seen, &mut expected].into_iter().for_each(|list| list.sort());
        assert_eq!(seen, expected);
        env.assert_clean()?;
    }
    Ok(())
}

#[test]
fn a_hook_that_hangs_blocks_only_its_own_create() -> Result<()> {
    let env = TestEnv::native()?;
    let neighbour = env.launch("neighbour", &annotated(&env, IDLE, &[GROUP])?)?;
    let baseline = env.container_resources()?;
    let mut spec = annotated(&env, IDLE, &[GROUP, ("berth.cores", "1")])?;
    let hook =
        json!({"path": "/bin/sh", "args": ["sh", "-c", "sleep 700 & touch /run/tmp/hung; wait"]});
    (spec["hooks"], spec["root"]) =
        (json!({"createRuntime": [hook]}), json!({"path": berth_integration::ROOTFS}));
    env.write("/run/tmp/spec.json", spec.to_string())?;
    let run =
        ["ctr", "run", "--null-io", "--runtime", BERTH, "--config", "/run/tmp/spec.json", "c"];
    let client = env.daemon("ctr", &run)?;
    eventually(|| env.read("/run/tmp/hung"))?;
    assert_eq!([neighbour.exec(MASK)?, env.run_spec(BERTH, &env.spec(MASK)?)?.ok()?], ["0", "0"]);

    env.stop(client, "KILL").and_then(|()| env.assert_only(&baseline))?;
    assert_eq!(neighbour.exec(MASK)?, "0-1");
    Ok(())
}

#[test]
fn a_container_that_someone_else_has_frozen_can_still_be_moved_and_removed() -> Result<()> {
    let env = TestEnv::new()?;
    let task = env.launch("c", &env.spec(IDLE)?)?;
    let dir = env.cgroup_dir("freezer", &env.cgroup_of("shared", "c"));
    let (file, value, state, frozen) = match env.is_cgroup_v2() {
        true => ("cgroup.freeze", "1", "cgroup.events", "frozen 1"),
        false => ("freezer.state", "FROZEN", "freezer.state", "FROZEN"),
    };
    env.write(format!("{dir}/{file}"), value)?;
    await_eq(|| Ok(env.read(format!("{dir}/{state}"))?.contains(frozen)), true)?;
    let refusal = Status::of(task.exec("true"))?;
    assert!(refusal.code == Code::FAILED_PRECONDITION && refusal.message.contains("is frozen"));
    let owner = env.launch("owner", &reserving(&env, IDLE)?)?;
    assert_eq!([env.mask(owner.pid)?, env.mask(task.pid)?], ["1", "0"]);
    owner.remove()?;
    assert_eq!(env.mask(task.pid)?, "0-1");
    task.metrics()?;
    task.remove().and_then(|()| env.assert_clean())
}

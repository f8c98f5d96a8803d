//! Fault injection: kills and cancellations at random points. After each, nothing has leaked and
//! other containers are unaffected.
//!
//! The seed determines which call is interrupted and after what delay. The rest depends on the
//! scheduler.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use berth_integration::{
    BERTH, Code, DOCKERS, Docker, Events, IMAGE, Io, ProcessInfo, Status, Task, TestEnv, await_eq,
    eventually, with_deadline,
};
use fastrand::Rng;
use serde_json::json;

use crate::{
    GROUP, IDLE, MASK, SIGKILL, annotated, drop_namespace, reserving, seeded_rng, soak_iterations,
};

#[derive(Debug, Clone, Copy, PartialEq)]
enum Step {
    Create,
    Start,
    Exec,
    Delete,
}

const STEPS: [Step; 4] = [Step::Create, Step::Start, Step::Exec, Step::Delete];

/// Runs a reserved container from create to delete, and stops at the first error. `around` wraps
/// each step's calls. In odd iterations, the container shares the neighbour's shim.
fn run_lifecycle(
    env: &TestEnv,
    iteration: usize,
    mut around: impl FnMut(Step, &mut dyn FnMut() -> Result<()>) -> Result<()>,
) -> Result<()> {
    let keys = [("berth.cores", "1"), GROUP];
    let (id, spec, mut task) =
        (&name(iteration), annotated(env, IDLE, &keys[..=iteration % 2])?, None);
    around(Step::Create, &mut || env.create(id, &spec).map(|created| task = Some(created)))?;
    let task = task.context("no task")?;
    around(Step::Start, &mut || task.start().map(drop))?;
    around(Step::Exec, &mut || task.exec(MASK).map(|mask| assert_eq!(mask, "1")))?;
    around(Step::Delete, &mut || {
        task.kill(SIGKILL).and_then(|()| task.wait()).and_then(|_| task.delete()).map(drop)
    })
}

fn name(iteration: usize) -> String {
    format!("c{iteration}")
}

/// A running neighbour, and the duration of each step without faults.
struct Fixture<'a> {
    env: &'a TestEnv,
    neighbour: Task<'a>,
    /// The pid of the neighbour's shim, and its initial number of descriptors.
    shim: (u32, usize),
    baseline: Vec<String>,
    durations: [Duration; 4],
    rng: Rng,
}

impl<'a> Fixture<'a> {
    fn new(env: &'a TestEnv) -> Result<Self> {
        let neighbour = env.launch("neighbour", &annotated(env, IDLE, &[GROUP])?)?;
        let (shim, baseline, mut durations) =
            (env.shims()[0].pid, env.container_resources()?, [Duration::ZERO; 4]);
        let shim = (shim, env.descriptors(shim));
        run_lifecycle(env, 1_000_000, |step, calls| {
            let began = Instant::now();
            calls().inspect(|()| durations[step as usize] = began.elapsed())
        })?;
        env.assert_only(&baseline)?;
        Ok(Self { env, neighbour, shim, baseline, durations, rng: seeded_rng() })
    }

    /// Picks a random step, and a delay within it.
    fn choose(&mut self) -> (Step, Duration) {
        let step = STEPS[self.rng.usize(..STEPS.len())];
        (step, self.durations[step as usize].mul_f64(self.rng.f64()))
    }

    /// Runs a container's lifecycle, and at a random point kills the first process that matches
    /// `is_victim`. Returns whether a process was killed.
    fn run_with_kill(
        &mut self,
        iteration: usize,
        is_victim: impl Fn(&ProcessInfo) -> bool + Sync,
    ) -> bool {
        let id = name(iteration);
        let ((target, delay), env, mut has_killed) = (self.choose(), self.env, false);
        println!("{id}: {target:?} after {delay:?}");
        let outcome = run_lifecycle(env, iteration, |step, calls| {
            let is_over = AtomicBool::new(step != target);
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    let began = Instant::now();
                    while !is_over.load(Ordering::Relaxed) && !has_killed {
                        if let Some(victim) = env.processes().into_iter().find(&is_victim) {
                            std::thread::sleep(delay.saturating_sub(began.elapsed()));
                            has_killed = env.kill_now(victim.pid);
                        }
                    }
                });
                let result = calls();
                is_over.store(true, Ordering::Relaxed);
                result
            })
        });
        println!("{id}: {:?}", outcome.as_ref().map_err(ToString::to_string));
        assert!(has_killed || outcome.is_ok());
        has_killed
    }

    /// Cleans up as a container manager would, and checks that nothing has leaked.
    fn recover(&self, iteration: usize) -> Result<()> {
        let id = &name(iteration);
        let status = self.env.purge(id)?;
        assert!(status.is_none_or(|status| status == 137), "{status:?}");
        // An abandoned create can still succeed later, and leave a task.
        eventually(|| {
            self.env.purge(id)?;
            let mut left = self.env.leaked_resources(&self.baseline)?;
            // The socket of a shim that died before containerd connected is removed by the next
            // `start`.
            left.retain(|trace| !trace.starts_with("socket"));
            ensure!(left.is_empty(), "{id} has left {left:#?}");
            Ok(())
        })?;
        assert_eq!(self.env.mask(self.neighbour.pid)?, "0-1");
        assert_eq!(self.env.run_spec(BERTH, &reserving(self.env, MASK)?)?.ok()?, "1");
        self.env.assert_only(&self.baseline).and_then(|()| self.neighbour.reconnect())?;
        assert_eq!(self.neighbour.exec(MASK)?, "0-1");
        await_eq(|| Ok(self.env.descriptors(self.shim.0) <= self.shim.1), true)
    }
}

/// Checks the order of the events of an iteration's container. The exit of the neighbour's exec
/// marks their end.
///
/// When a shim dies, containerd's `cleanupAfterDeadShim` publishes init's exit even if the shim
/// already has, and publishes no exit for an exec.
fn assert_in_order(events: &mut Events, iteration: usize, may_lose_shim: bool) -> Result<()> {
    let (id, mut seen) = (name(iteration), events.until_of("neighbour", "exit")?);
    seen.retain(|(container, _)| *container == id);
    let (seen, exit) =
        (Vec::from_iter(seen.iter().map(|(_, it)| it.as_str())), format!("exit {id} 137"));
    // A retried create can start a second lifecycle.
    for lifecycle in seen.chunk_by(|_, next| *next != "create") {
        let (before, end) = lifecycle
            .split_at(lifecycle.iter().position(|it| *it == exit).unwrap_or(lifecycle.len()));
        let ends_once = end == [&exit, "delete"];
        let ends = !end.is_empty() && end.iter().all(|it| [&exit, "delete"].contains(it));
        ensure!(ends_once || (may_lose_shim && ends), "{id}: {seen:?}");

        let (mut running, mut ended) = (0, BTreeSet::new());
        for (at, &event) in before.iter().enumerate() {
            match (at, event) {
                (0, "create") | (1, "start") | (2.., "exec-added") => {}
                (3.., "exec-started") => running += 1,
                _ if event.starts_with("exit exec")
                    && running > 0
                    && ended.insert(event.split(' ').nth(1)) =>
                {
                    running -= 1
                }
                _ => anyhow::bail!("{id}: {event} is out of place in {seen:?}"),
            }
        }
        ensure!(running == 0 || may_lose_shim, "{id}: an exec has no exit in {seen:?}");
    }
    Ok(())
}

/// Kills berth's processes whose command ends with `role`.
fn kill_each(role: &str) -> Result<()> {
    let env = TestEnv::native()?;
    let (mut fixture, mut events, mut injected) =
        (Fixture::new(&env)?, Events::subscribe(&env)?, 0);
    let neighbours_shim = fixture.shim.0;
    for iteration in soak_iterations(40, 1000) {
        let is_victim = |it: &ProcessInfo| {
            it.pid != neighbours_shim
                && it.program().contains("berth")
                && it.command.ends_with(role)
        };
        injected += usize::from(fixture.run_with_kill(iteration, is_victim));
        fixture.recover(iteration)?;
        assert_in_order(&mut events, iteration, role == " start")?;
    }
    assert_injected(injected)
}

/// The guest runs so few iterations that none may inject a fault.
fn assert_injected(injected: usize) -> Result<()> {
    println!("{injected} faults were injected");
    ensure!(injected > 0 || berth_integration::is_guest(), "no fault was injected");
    Ok(())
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
    let (mut fixture, mut injected) = (Fixture::new(&env)?, 0);
    for iteration in soak_iterations(8, 200) {
        injected +=
            usize::from(fixture.run_with_kill(iteration, |it| it.program() == "containerd"));
        env.stop_containerd("KILL").and_then(|()| env.start_containerd())?;
        fixture.recover(iteration)?;
    }
    assert_injected(injected)
}

#[test]
fn a_call_that_is_cancelled_midway_and_repeated_leaves_nothing() -> Result<()> {
    let env = TestEnv::new()?;
    let (mut fixture, mut events, mut injected) =
        (Fixture::new(&env)?, Events::subscribe(&env)?, 0);
    for iteration in soak_iterations(40, 1000) {
        let (target, deadline) = fixture.choose();
        let outcome = run_lifecycle(&env, iteration, |step, calls| match step == target {
            true => with_deadline(deadline, &mut *calls)
                .inspect_err(|_| injected += 1)
                .or_else(|_| calls()),
            false => calls(),
        });
        let refusal = Status::of(outcome).ok();
        println!("c{iteration}: {target:?} within {deadline:?}: {refusal:?}");
        // The first call may have succeeded, or containerd may still be cleaning up its shim.
        let is_cleaning_up =
            |message: &str| message.contains(&env.bundle("")) || message.contains("ttrpc: closed");
        assert!(refusal.is_none_or(|Status { code, message }| match target {
            Step::Create => code == Code::ALREADY_EXISTS || is_cleaning_up(&message),
            Step::Start => code == Code::FAILED_PRECONDITION,
            Step::Exec => false,
            Step::Delete => code == Code::NOT_FOUND || is_cleaning_up(&message),
        }));
        fixture.recover(iteration)?;
        assert_in_order(&mut events, iteration, matches!(target, Step::Create | Step::Delete))?;
    }
    assert_injected(injected)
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
    assert!(with_deadline(Duration::from_millis(200), || task.exec("true")).is_err());
    let owner = env.launch("owner", &reserving(&env, IDLE)?)?;
    assert_eq!([env.mask(owner.pid)?, env.mask(task.pid)?], ["1", "0"]);
    owner.remove()?;
    assert_eq!(env.mask(task.pid)?, "0-1");
    task.metrics()?;
    task.remove().and_then(|()| env.assert_clean())
}

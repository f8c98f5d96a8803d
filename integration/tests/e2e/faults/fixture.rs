//! A container's lifecycle beside a neighbour, and what must hold after a fault in it.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use berth_integration::{BERTH, Events, ProcessInfo, Task, TestEnv, await_eq, eventually};
use fastrand::Rng;
use serde_json::json;

use crate::{GROUP, IDLE, MASK, MIB, SIGKILL, annotated, reserving, seeded_rng};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Step {
    Create,
    Start,
    Exec,
    Update,
    Delete,
}

const STEPS: [Step; 5] = [Step::Create, Step::Start, Step::Exec, Step::Update, Step::Delete];

/// Runs a reserved container from create to delete, and stops at the first error. `around` wraps
/// each step's calls. In odd iterations, the container shares the neighbour's shim.
pub fn run_lifecycle(
    env: &TestEnv,
    iteration: usize,
    mut around: impl FnMut(Step, &mut dyn FnMut() -> Result<()>) -> Result<()>,
) -> Result<()> {
    let keys = [("berth.cores", "1"), GROUP];
    let (id, mut spec, mut task) =
        (&name(iteration), annotated(env, IDLE, &keys[..=iteration % 2])?, None);
    // So that a start takes a worker under either engine.
    spec["hooks"] = json!({"poststart": [{"path": "/bin/true"}]});
    around(Step::Create, &mut || env.create(id, &spec).map(|created| task = Some(created)))?;
    let task = task.context("no task")?;
    around(Step::Start, &mut || task.start().map(drop))?;
    around(Step::Exec, &mut || task.exec(MASK).map(|mask| assert_eq!(mask, "1")))?;
    let resources = json!({"cpu": {"cpus": "1"}, "memory": {"limit": 64 * MIB, "swap": 64 * MIB}});
    around(Step::Update, &mut || task.update(&resources))?;
    around(Step::Delete, &mut || {
        task.kill(SIGKILL).and_then(|()| task.wait()).and_then(|_| task.delete()).map(drop)
    })
}

pub fn name(iteration: usize) -> String {
    format!("c{iteration}")
}

/// A running neighbour, and the duration of each step without faults.
pub struct Fixture<'a> {
    env: &'a TestEnv,
    pub neighbour: Task<'a>,
    /// The pid of the neighbour's shim, and its initial number of descriptors.
    pub shim: (u32, usize),
    pub baseline: Vec<String>,
    durations: [Duration; 5],
    rng: Rng,
}

impl<'a> Fixture<'a> {
    pub fn new(env: &'a TestEnv) -> Result<Self> {
        // A soak can outlast `IDLE`.
        let neighbour = env.launch("neighbour", &annotated(env, "exec sleep 86000", &[GROUP])?)?;
        let (shim, baseline, mut durations) =
            (env.shims()[0].pid, env.container_resources()?, [Duration::ZERO; 5]);
        let shim = (shim, env.descriptors(shim));
        run_lifecycle(env, 1_000_000, |step, calls| {
            let began = Instant::now();
            calls().inspect(|()| durations[step as usize] = began.elapsed())
        })?;
        env.assert_only(&baseline)?;
        Ok(Self { env, neighbour, shim, baseline, durations, rng: seeded_rng() })
    }

    /// Picks a random step, and a delay within it.
    pub fn choose(&mut self) -> (Step, Duration) {
        let step = STEPS[self.rng.usize(..STEPS.len())];
        (step, self.durations[step as usize].mul_f64(self.rng.f64()))
    }

    /// Runs a container's lifecycle, and at a random point kills the first process that matches
    /// `is_victim`. Returns whether a process was killed.
    pub fn run_with_kill(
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
    pub fn recover(&self, iteration: usize) -> Result<()> {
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
pub fn assert_in_order(events: &mut Events, iteration: usize, may_lose_shim: bool) -> Result<()> {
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

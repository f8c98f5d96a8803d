//! Kills and cancellations at random points. After each, nothing is left and nobody else is harmed.
//!
//! The seed fixes which call is hit and how far into it; the rest is up to the scheduler.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use berth_integration::{
    BERTH, Bed, Code, DOCKERS, Docker, Events, IMAGE, Io, Resident, Status, Task, await_eq,
    eventually, with_deadline,
};
use fastrand::Rng;
use serde_json::json;

use crate::{GROUP, IDLE, MASK, SIGKILL, annotated, drop_namespace, reserving, seeded, soak};

#[derive(Debug, Clone, Copy, PartialEq)]
enum Step {
    Create,
    Start,
    Exec,
    Delete,
}

const STEPS: [Step; 4] = [Step::Create, Step::Start, Step::Exec, Step::Delete];

/// Takes a reserved container through its life, as far as it gets. `around` makes each step's calls.
/// Every other one shares the neighbour's shim.
fn live(
    bed: &Bed,
    round: usize,
    mut around: impl FnMut(Step, &mut dyn FnMut() -> Result<()>) -> Result<()>,
) -> Result<()> {
    let keys = [("berth.cores", "1"), GROUP];
    let (id, spec, mut task) = (&name(round), annotated(bed, IDLE, &keys[..=round % 2])?, None);
    around(Step::Create, &mut || bed.create(id, &spec).map(|created| task = Some(created)))?;
    let task = task.context("no task")?;
    around(Step::Start, &mut || task.start().map(drop))?;
    around(Step::Exec, &mut || task.exec(MASK).map(|mask| assert_eq!(mask, "1")))?;
    around(Step::Delete, &mut || {
        task.kill(SIGKILL).and_then(|()| task.wait()).and_then(|_| task.delete()).map(drop)
    })
}

fn name(round: usize) -> String {
    format!("c{round}")
}

/// A neighbour, and how long each step takes when nothing goes wrong.
struct Scene<'a> {
    bed: &'a Bed,
    neighbour: Task<'a>,
    /// The neighbour's, and the descriptors that it had at first.
    shim: (u32, usize),
    traces: Vec<String>,
    lengths: [Duration; 4],
    rng: Rng,
}

impl<'a> Scene<'a> {
    fn new(bed: &'a Bed) -> Result<Self> {
        let neighbour = bed.launch("neighbour", &annotated(bed, IDLE, &[GROUP])?)?;
        let (shim, traces, mut lengths) = (bed.shims()[0].pid, bed.traces()?, [Duration::ZERO; 4]);
        let shim = (shim, bed.descriptors(shim));
        live(bed, 1_000_000, |step, calls| {
            let began = Instant::now();
            calls().inspect(|()| lengths[step as usize] = began.elapsed())
        })?;
        bed.assert_only(&traces)?;
        Ok(Self { bed, neighbour, shim, traces, lengths, rng: seeded() })
    }

    /// A step, and a moment in it.
    fn choose(&mut self) -> (Step, Duration) {
        let step = STEPS[self.rng.usize(..STEPS.len())];
        (step, self.lengths[step as usize].mul_f64(self.rng.f64()))
    }

    /// Lives a life in which the first process that `is_victim` from a random moment on is killed.
    /// Returns whether there was one.
    fn strike(&mut self, round: usize, is_victim: impl Fn(&Resident) -> bool + Sync) -> bool {
        let id = name(round);
        let ((target, delay), bed, mut has_hit) = (self.choose(), self.bed, false);
        println!("{id}: {target:?} after {delay:?}");
        let outcome = live(bed, round, |step, calls| {
            let is_over = AtomicBool::new(step != target);
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    let began = Instant::now();
                    while !is_over.load(Ordering::Relaxed) && !has_hit {
                        if let Some(victim) = bed.processes().into_iter().find(&is_victim) {
                            std::thread::sleep(delay.saturating_sub(began.elapsed()));
                            has_hit = bed.kill_now(victim.pid);
                        }
                    }
                });
                let result = calls();
                is_over.store(true, Ordering::Relaxed);
                result
            })
        });
        println!("{id}: {:?}", outcome.as_ref().map_err(ToString::to_string));
        assert!(has_hit || outcome.is_ok());
        has_hit
    }

    /// Cleans up as an engine would, and checks that the node is as it was.
    fn recover(&self, round: usize) -> Result<()> {
        let id = &name(round);
        let status = self.bed.purge(id)?;
        assert!(status.is_none_or(|status| status == 137), "{status:?}");
        // A create that was given up on can still succeed, and leave a task.
        eventually(|| {
            self.bed.purge(id)?;
            let mut left = self.bed.traces_beyond(&self.traces)?;
            // That of a shim which died before containerd reached it goes at the next start.
            left.retain(|trace| !trace.starts_with("socket"));
            ensure!(left.is_empty(), "{id} has left {left:#?}");
            Ok(())
        })?;
        assert_eq!(self.bed.mask(self.neighbour.pid)?, "0-1");
        assert_eq!(self.bed.run_spec(BERTH, &reserving(self.bed, MASK)?)?.ok()?, "1");
        self.bed.assert_only(&self.traces).and_then(|()| self.neighbour.reconnect())?;
        assert_eq!(self.neighbour.exec(MASK)?, "0-1");
        await_eq(|| Ok(self.bed.descriptors(self.shim.0) <= self.shim.1), true)
    }
}

/// Checks the events of a round's container, which end where the neighbour's exec does.
///
/// When containerd loses a shim, it announces the end of init even if the shim already had, and
/// never that of an exec.
fn assert_in_order(events: &mut Events, round: usize, may_lose_shim: bool) -> Result<()> {
    let (id, mut seen) = (name(round), events.until_of("neighbour", "exit")?);
    seen.retain(|(container, _)| *container == id);
    let (seen, exit) =
        (Vec::from_iter(seen.iter().map(|(_, it)| it.as_str())), format!("exit {id} 137"));
    // A create that is repeated can give it a second life.
    for life in seen.chunk_by(|_, next| *next != "create") {
        let (before, end) =
            life.split_at(life.iter().position(|it| *it == exit).unwrap_or(life.len()));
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
    let bed = Bed::native()?;
    let (mut scene, mut events, mut hits) = (Scene::new(&bed)?, Events::subscribe(&bed)?, 0);
    let spared = scene.shim.0;
    for round in soak(40, 1000) {
        let is_victim = |it: &Resident| {
            it.pid != spared && it.program().contains("berth") && it.command.ends_with(role)
        };
        hits += usize::from(scene.strike(round, is_victim));
        scene.recover(round)?;
        assert_in_order(&mut events, round, role == " start")?;
    }
    assert_hit(hits)
}

/// The guest has so few rounds that all of them may miss.
fn assert_hit(hits: usize) -> Result<()> {
    println!("{hits} hits");
    ensure!(hits > 0 || berth_integration::is_guest(), "no fault struck");
    Ok(())
}

#[test]
fn a_killed_worker_costs_at_most_its_own_container() -> Result<()> {
    kill_each(" worker")
}

#[test]
fn a_killed_shim_costs_at_most_its_own_container() -> Result<()> {
    kill_each(" start")
}

#[test]
fn a_killed_containerd_leaves_nothing_that_its_successor_cannot_remove() -> Result<()> {
    let bed = Bed::new()?;
    let (mut scene, mut hits) = (Scene::new(&bed)?, 0);
    for round in soak(8, 200) {
        hits += usize::from(scene.strike(round, |it| it.program() == "containerd"));
        bed.stop_containerd("KILL").and_then(|()| bed.start_containerd())?;
        scene.recover(round)?;
    }
    assert_hit(hits)
}

#[test]
fn a_call_that_is_cancelled_midway_and_repeated_leaves_nothing() -> Result<()> {
    let bed = Bed::new()?;
    let (mut scene, mut events, mut hits) = (Scene::new(&bed)?, Events::subscribe(&bed)?, 0);
    for round in soak(40, 1000) {
        let (target, deadline) = scene.choose();
        let outcome = live(&bed, round, |step, calls| match step == target {
            true => {
                with_deadline(deadline, &mut *calls).inspect_err(|_| hits += 1).or_else(|_| calls())
            }
            false => calls(),
        });
        let refusal = Status::of(outcome).ok();
        println!("c{round}: {target:?} within {deadline:?}: {refusal:?}");
        // The first call may have got through, or containerd still be clearing its shim away.
        let is_clearing =
            |message: &str| message.contains(&bed.bundle("")) || message.contains("ttrpc: closed");
        assert!(refusal.is_none_or(|Status { code, message }| match target {
            Step::Create => code == Code::ALREADY_EXISTS || is_clearing(&message),
            Step::Start => code == Code::FAILED_PRECONDITION,
            Step::Exec => false,
            Step::Delete => code == Code::NOT_FOUND || is_clearing(&message),
        }));
        scene.recover(round)?;
        assert_in_order(&mut events, round, matches!(target, Step::Create | Step::Delete))?;
    }
    assert_hit(hits)
}

#[test]
fn a_killed_dockerd_leaves_nothing_that_its_successor_cannot_remove() -> Result<()> {
    let (docker, mut rng) = (Docker::start(DOCKERS[1])?, seeded());
    docker.docker(&format!("run -d --name neighbour --runtime berth {IMAGE}"), &[])?.ok()?;
    let (neighbour, traces) = (docker.pid("neighbour")?, docker.traces()?);
    let life = format!(
        "docker run -d --name app --runtime berth --annotation berth.cores=1 {IMAGE}; docker exec app true; docker rm -f app"
    );
    let began = Instant::now();
    let length = docker.sh(&life).map(|_| began.elapsed())?;
    for _ in soak(4, 100) {
        let dockerd = docker
            .processes()
            .into_iter()
            .find(|it| it.program() == "dockerd")
            .context("no dockerd")?;
        let mut client =
            docker.command(["sh", "-ec", &format!("exec >&- 2>&-; {life}")]).spawn()?;
        std::thread::sleep(length.mul_f64(rng.f64()));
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
        docker.assert_only(&traces)?;
        assert_eq!(docker.mask(neighbour)?, "0-1");
    }
    Ok(())
}

#[test]
fn execs_that_race_inits_exit_are_each_announced_once_and_before_it() -> Result<()> {
    let (bed, mut rng) = (Bed::new()?, seeded());
    let mut events = Events::subscribe(&bed)?;
    for round in soak(20, 500) {
        // Init's time begins with the first exec, however slow the machine is.
        let script = format!(
            "until [ -e /tmp/go ]; do usleep 1000; done; usleep {}; exit 7",
            rng.u32(..60_000)
        );
        let mut spec = reserving(&bed, &script)?;
        if round % 2 == 1 {
            drop_namespace(&mut spec, "pid");
        }
        let (task, mut started) = (bed.launch("c", &spec)?, Vec::new());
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
        bed.assert_clean()?;
    }
    Ok(())
}

#[test]
fn a_hook_that_hangs_holds_up_only_its_own_create() -> Result<()> {
    let bed = Bed::native()?;
    let neighbour = bed.launch("neighbour", &annotated(&bed, IDLE, &[GROUP])?)?;
    let traces = bed.traces()?;
    let mut spec = annotated(&bed, IDLE, &[GROUP, ("berth.cores", "1")])?;
    let hook =
        json!({"path": "/bin/sh", "args": ["sh", "-c", "sleep 700 & touch /run/tmp/hung; wait"]});
    (spec["hooks"], spec["root"]) =
        (json!({"createRuntime": [hook]}), json!({"path": berth_integration::ROOTFS}));
    bed.write("/run/tmp/spec.json", spec.to_string())?;
    let run =
        ["ctr", "run", "--null-io", "--runtime", BERTH, "--config", "/run/tmp/spec.json", "c"];
    let client = bed.daemon("ctr", &run)?;
    eventually(|| bed.read("/run/tmp/hung"))?;
    assert_eq!([neighbour.exec(MASK)?, bed.run_spec(BERTH, &bed.spec(MASK)?)?.ok()?], ["0", "0"]);

    bed.stop(client, "KILL").and_then(|()| bed.assert_only(&traces))?;
    assert_eq!(neighbour.exec(MASK)?, "0-1");
    Ok(())
}

#[test]
fn a_container_that_someone_else_has_frozen_can_still_be_moved_and_removed() -> Result<()> {
    let bed = Bed::new()?;
    let task = bed.launch("c", &bed.spec(IDLE)?)?;
    let dir = bed.cgroup_dir("freezer", &bed.cgroup_of("shared", "c"));
    let (file, value, state, frozen) = match bed.is_cgroup_v2() {
        true => ("cgroup.freeze", "1", "cgroup.events", "frozen 1"),
        false => ("freezer.state", "FROZEN", "freezer.state", "FROZEN"),
    };
    bed.write(format!("{dir}/{file}"), value)?;
    await_eq(|| Ok(bed.read(format!("{dir}/{state}"))?.contains(frozen)), true)?;
    assert!(with_deadline(Duration::from_millis(200), || task.exec("true")).is_err());
    let owner = bed.launch("owner", &reserving(&bed, IDLE)?)?;
    assert_eq!([bed.mask(owner.pid)?, bed.mask(task.pid)?], ["1", "0"]);
    owner.remove()?;
    assert_eq!(bed.mask(task.pid)?, "0-1");
    task.metrics()?;
    task.remove().and_then(|()| bed.assert_clean())
}

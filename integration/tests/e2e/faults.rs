//! Kills and cancellations at random points. After each, nothing is left and nobody else is harmed.
//!
//! The seed fixes which call is hit and how far into it; the rest is up to the scheduler.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use berth_integration::{
    BERTH, Bed, DOCKERS, Docker, Events, IMAGE, Io, Resident, Task, await_eq, eventually,
    with_deadline,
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
fn live(
    bed: &Bed,
    id: &str,
    mut around: impl FnMut(Step, &mut dyn FnMut() -> Result<()>) -> Result<()>,
) -> Result<()> {
    let (spec, mut task) = (reserving(bed, IDLE)?, None);
    around(Step::Create, &mut || bed.create(id, &spec).map(|created| task = Some(created)))?;
    let task = task.context("no task")?;
    around(Step::Start, &mut || task.start().map(drop))?;
    around(Step::Exec, &mut || task.exec(MASK).map(|mask| assert_eq!(mask, "1")))?;
    around(Step::Delete, &mut || {
        task.kill(SIGKILL).and_then(|()| task.wait()).and_then(|_| task.delete()).map(drop)
    })
}

/// A neighbour, and how long each step takes when nothing goes wrong.
struct Scene<'a> {
    bed: &'a Bed,
    neighbour: Task<'a>,
    traces: Vec<String>,
    lengths: [Duration; 4],
    rng: Rng,
}

impl<'a> Scene<'a> {
    fn new(bed: &'a Bed) -> Result<Self> {
        let neighbour = bed.launch("neighbour", &bed.spec(IDLE)?)?;
        let (traces, mut lengths) = (bed.traces()?, [Duration::ZERO; 4]);
        live(bed, "first", |step, calls| {
            let began = Instant::now();
            calls().inspect(|()| lengths[step as usize] = began.elapsed())
        })?;
        bed.assert_only(&traces)?;
        Ok(Self { bed, neighbour, traces, lengths, rng: seeded() })
    }

    /// A step, and a moment in it.
    fn choose(&mut self) -> (Step, Duration) {
        let step = STEPS[self.rng.usize(..STEPS.len())];
        (step, self.lengths[step as usize].mul_f64(self.rng.f64()))
    }

    /// Lives a life in which the first process that `is_victim` from a random moment on is killed.
    /// Returns whether there was one.
    fn strike(&mut self, id: &str, is_victim: impl Fn(&Resident) -> bool + Sync) -> bool {
        let ((target, delay), bed, mut has_hit) = (self.choose(), self.bed, false);
        println!("{id}: {target:?} after {delay:?}");
        let outcome = live(bed, id, |step, calls| {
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
        println!("{id}: {outcome:?}");
        assert!(has_hit || outcome.is_ok());
        has_hit
    }

    /// Cleans up as an engine would, and checks that the node is as it was.
    fn recover(&self, id: &str) -> Result<()> {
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
        Ok(())
    }
}

/// Checks the events of container `id`, which end where the neighbour's exec begins.
fn assert_in_order(events: &mut Events, id: &str, may_repeat_exit: bool) -> Result<()> {
    let mut seen = events.until_of("neighbour", "exit")?;
    seen.retain(|(container, _)| container == id);
    let mut seen = Vec::from_iter(seen.into_iter().map(|(_, event)| event));
    let init_exit = format!("exit {id} 137");
    // containerd announces the end of a task whose shim has died, even if the shim already had.
    if may_repeat_exit && let Some(first) = seen.iter().position(|event| *event == init_exit) {
        seen.truncate(first + 1);
    }
    let rank = |event: &String| {
        let order =
            ["create", "start", "exec-added", "exec-started", "exit exec", &init_exit, "delete"];
        order.iter().position(|start| event.starts_with(start))
    };
    let is_announced = !seen.contains(&"create".into()) || seen.contains(&init_exit);
    ensure!(
        is_announced && seen.iter().map(rank).is_sorted_by(|a, b| a.is_some() && a < b),
        "{id}: {seen:?}"
    );
    Ok(())
}

#[test]
fn a_killed_worker_or_shim_costs_at_most_its_own_container() -> Result<()> {
    let bed = Bed::native()?;
    let (mut scene, mut hits) = (Scene::new(&bed)?, 0);
    let (spared, mut events) = (bed.shims()[0].pid, Events::subscribe(&bed)?);
    for round in soak(60, 1000) {
        let (id, role) = (format!("c{round}"), [" start", " worker"][round % 2]);
        let is_victim = |it: &Resident| {
            it.pid != spared && it.program().contains("berth") && it.command.ends_with(role)
        };
        hits += usize::from(scene.strike(&id, is_victim));
        scene.recover(&id)?;
        assert_in_order(&mut events, &id, role == " start")?;
    }
    assert!(hits > 0);
    Ok(())
}

#[test]
fn a_killed_containerd_leaves_nothing_that_its_successor_cannot_remove() -> Result<()> {
    let bed = Bed::new()?;
    let mut scene = Scene::new(&bed)?;
    for round in soak(8, 200) {
        let id = format!("c{round}");
        scene.strike(&id, |it| it.program() == "containerd");
        bed.stop_containerd("KILL").and_then(|()| bed.start_containerd())?;
        scene.recover(&id)?;
    }
    Ok(())
}

#[test]
fn a_call_that_is_cancelled_midway_and_repeated_leaves_nothing() -> Result<()> {
    let bed = Bed::new()?;
    let (mut scene, mut cancelled) = (Scene::new(&bed)?, 0);
    for round in soak(40, 1000) {
        let (id, (target, deadline)) = (format!("c{round}"), scene.choose());
        let outcome = live(&bed, &id, |step, calls| match step == target {
            true => with_deadline(deadline, &mut *calls)
                .inspect_err(|_| cancelled += 1)
                .or_else(|_| calls()),
            false => calls(),
        });
        println!("{id}: {target:?} within {deadline:?}: {outcome:?}");
        scene.recover(&id)?;
    }
    assert!(cancelled > 0);
    Ok(())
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
        docker.kill_now(dockerd.pid);
        client.wait()?;
        docker.stop_dockerd("KILL").and_then(|()| docker.start_dockerd())?;
        eventually(|| docker.docker("rm -f app", &[])?.ok())?;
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
        let mut spec = reserving(&bed, &format!("usleep {}; exit 7", rng.u32(..60_000)))?;
        if round % 2 == 1 {
            drop_namespace(&mut spec, "pid");
        }
        let (task, mut started) = (bed.launch("c", &spec)?, Vec::new());
        loop {
            let (id, process) =
                (format!("e{}", started.len()), task.process(["true", IDLE][rng.usize(..2)]));
            let Ok(exec) = task.add_exec(&id, &process, Io::default()) else { break };
            let Ok(_) = exec.start() else { break };
            started.push(exec);
        }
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
    assert_eq!(bed.run_spec(BERTH, &reserving(&bed, MASK)?)?.ok()?, "1");
    task.metrics()?;
    task.remove().and_then(|()| bed.assert_clean())
}

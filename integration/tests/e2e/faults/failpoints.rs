//! A kill, a stop and an error at each named step of a container's life.

use anyhow::{Result, ensure};
use berth_integration::{Code, Events, Options, Status, TestEnv, await_eq};

use super::fixture::{Fixture, assert_in_order, run_lifecycle};
use crate::{IDLE, MASK, history, reserving};

const CREATE: &[&str] = &[
    "server.create.launch",
    "create.check_request",
    "create.write_record",
    "create.admit",
    "ledger.evict",
    "ledger.write_deferred",
    "ledger.prepare_cgroup",
    "create.write_spec",
    "create.mount_rootfs",
    "create.set_limits",
    "create.create_init",
    "create.finish_cgroup",
    "create.answer",
    "launch.exit",
    "server.create.connect",
];
const START: &[&str] = &["server.start.init", "start.engine", "server.start.publish"];
const EXEC: &[&str] = &[
    "server.exec.launch",
    "exec.check",
    "exec.engine",
    "exec.answer",
    "server.exec.connect",
    "server.exit.publish",
];
const UPDATE: &[&str] = &["update.cpuset", "update.limits", "update.write_record"];
const RESIZE: &[&str] = &[
    "move.evict",
    "move.switch",
    "move.cpuset",
    "move.release",
    "resize.limits",
    "resize.write_record",
];
const DELETE: &[&str] = &[
    "release.kill",
    "release.claim",
    "ledger.remove_record",
    "server.delete.close_streams",
    "delete.kill",
    "delete.claim",
    "delete.remove_cgroup",
    "delete.engine",
    "delete.unmount",
    "delete.remove_record",
    "server.delete.publish",
];

fn visit(failpoints: &[&str]) -> Result<()> {
    let env = TestEnv::with(Options { failpoints: true, ..Options::default() })?;
    let (mut fixture, mut events) = (Fixture::new(&env)?, Events::subscribe(&env)?);
    // On v1 a cpuset is deferred if its cgroup has a child, and on v2 if it is a scope's.
    if !env.is_cgroup_v2() {
        let neighbour = env.cgroup_dir("cpuset", &env.cgroup_of("shared", "neighbour"));
        env.sh(&format!("mkdir {neighbour}/child"))?;
        fixture.baseline = env.container_resources()?;
    }
    let defers = !env.is_cgroup_v2() || env.systemd;
    let failpoints = failpoints.iter().filter(|&&name| defers || name != "ledger.write_deferred");
    let cases = failpoints.flat_map(|&name| ["kill", "stop", "error"].map(|action| (name, action)));
    for (at, (name, action)) in cases.enumerate() {
        println!("{action} at {name}");
        // A worker runs in the neighbour's shim. A server that is killed or stopped cannot.
        let is_server = name.starts_with("server.");
        let iteration = 2 * at + usize::from(!is_server || action == "error");
        env.arm(name, action)?;
        let outcome = std::thread::scope(|scope| {
            let lifecycle = scope.spawn(|| run_lifecycle(&env, iteration, |_, calls| calls()));
            let pid = env.await_hit(name)?;
            if action == "stop" {
                assert_others_are_served(&env, &fixture, pid)?;
                // It has been killed if a delete has waited for it.
                let _ = env.kill("CONT", pid);
            }
            anyhow::Ok(lifecycle.join().expect("the lifecycle panicked"))
        })?;
        // An exit is announced whatever becomes of its release, which the delete repeats.
        let is_release = name.starts_with("release.") || name == "ledger.remove_record";
        match action {
            _ if action == "stop" || is_release => outcome?,
            // The worker has answered by then.
            _ if name == "launch.exit" => outcome?,
            "error" if name == "server.exit.publish" => outcome?,
            "error" => crate::assert_contains(&Status::of(outcome)?.message, name),
            _ => assert!(outcome.is_err() || name == "server.exit.publish"),
        }
        fixture.recover(iteration)?;
        assert_in_order(&mut events, iteration, is_server && action == "kill")?;
    }
    Ok(())
}

/// While `stopped` is, the neighbour is answered, and a rival gets the CPU alone or is told why not.
fn assert_others_are_served(env: &TestEnv, fixture: &Fixture<'_>, stopped: u32) -> Result<()> {
    await_eq(|| Ok(env.status(stopped, "State")?.remove(0)), 'T')?;
    let neighbour = &fixture.neighbour;
    neighbour.metrics().and(neighbour.pids()).and(neighbour.state())?;
    match env.create("rival", &reserving(env, IDLE)?) {
        Ok(rival) => {
            assert_eq!((env.mask(neighbour.pid)?, env.ledger("reserved").len()), ("0".into(), 1));
            assert_eq!(rival.exec(MASK)?, "1");
            rival.remove()
        }
        Err(error) => {
            let Status { code, message } = error.downcast()?;
            let names_holder = code == Code::UNAVAILABLE && message.contains(&stopped.to_string());
            ensure!(names_holder || code == Code::RESOURCE_EXHAUSTED, "{code:?}: {message}");
            Ok(())
        }
    }
}

#[test]
fn at_each_step_of_a_create() -> Result<()> {
    visit(CREATE)
}

#[test]
fn at_each_step_of_a_start() -> Result<()> {
    visit(START)
}

#[test]
fn at_each_step_of_an_exec() -> Result<()> {
    visit(EXEC)
}

#[test]
fn at_each_step_of_an_update() -> Result<()> {
    visit(UPDATE)
}

#[test]
fn at_each_step_of_a_resize() -> Result<()> {
    let env = TestEnv::with(Options { failpoints: true, ..Options::default() })?;
    let (web, db) = (env.launch("web", &env.spec(IDLE)?)?, env.launch("db", &env.spec(IDLE)?)?);
    let cases =
        RESIZE.iter().flat_map(|&name| ["kill", "stop", "error"].map(|action| (name, action)));
    for ((name, action), [from, to]) in cases.flat_map(|it| [(it, [0, 1]), (it, [1, 0])]) {
        println!("{action} at {name}, from {from} CPUs to {to}");
        env.berth(&format!("resize db cores={from}"))?.ok()?;
        env.arm(name, action)?;
        let outcome = std::thread::scope(|scope| {
            let resize = scope.spawn(|| env.berth(&format!("resize db cores={to}")));
            let pid = env.await_hit(name)?;
            if action == "stop" {
                await_eq(|| Ok(env.status(pid, "State")?.remove(0)), 'T')?;
                // The owner has not arrived before its neighbour has left.
                assert!(env.mask(db.pid)? != "1" || env.mask(web.pid)? == "0");
                web.metrics().and(db.state()).and(env.kill("CONT", pid))?;
            }
            resize.join().expect("the resize panicked")
        })?;
        assert_eq!(outcome.status == 0, action == "stop", "{outcome:?}");
        let found = [env.mask(db.pid)?, env.mask(web.pid)?, db.exec("echo $BERTH_CPUS")?];
        let records = [env.ledger("reserved").len(), env.ledger("pooled").len()];
        let wholes = [(["0-1", "0-1", ""], [0, 2]), (["1", "0", "1"], [1, 1])];
        let is = |count: usize| found == wholes[count].0 && records == wholes[count].1;
        assert!(is(to) || (is(from) && action != "stop"), "{found:?} {records:?}");
        let last = history(&env, "")?.pop().unwrap_or_else(|| "resized db".into());
        assert_eq!(last, if is(1) { "resized db 1" } else { "resized db" });
    }
    db.remove().and(web.remove()).and(env.assert_clean())
}

#[test]
fn at_each_step_of_a_delete() -> Result<()> {
    visit(DELETE)
}

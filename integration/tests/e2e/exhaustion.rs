//! A shim that runs out of descriptors, pids or disk fails the call, and nothing else.

use anyhow::{Result, bail};
use berth_integration::{BERTH, Bed, Events, Io, await_eq};

use crate::{GROUP, IDLE, MASK, annotated, reserving, soak};

/// More descriptors, pids or pages than any call needs.
const PLENTY: usize = 100;

/// Tries an exec and a create in one shim with more and more `room`, until both succeed. `limit`
/// gets the shim's pid and that room, or none to lift the limit.
fn squeeze(bed: &Bed, limit: impl Fn(u32, Option<usize>) -> Result<()>) -> Result<()> {
    let member = bed.launch("member", &annotated(bed, IDLE, &[GROUP])?)?;
    let (shim, traces) = (bed.shims()[0].pid, bed.traces()?);
    let (at_rest, spec) =
        (bed.descriptors(shim), annotated(bed, IDLE, &[GROUP, ("berth.cores", "1")])?);
    let suffices = |room| {
        let id = format!("c{room}");
        limit(shim, Some(room))?;
        let (exec, created) = (member.exec("echo ran"), bed.launch(&id, &spec));
        limit(shim, None)?;
        println!(
            "{room}: {:?}",
            [exec.as_ref().err(), created.as_ref().err()].map(|it| it.map(ToString::to_string))
        );
        assert!(room > 0 || (exec.is_err() && created.is_err()));
        bed.purge(&id).and_then(|_| bed.assert_only(&traces))?;
        assert_eq!(member.exec(MASK)?, "0-1");
        await_eq(|| Ok(bed.descriptors(shim) <= at_rest), true)?;
        Ok(exec.is_ok_and(|output| output == "ran") && created.is_ok())
    };
    soak(2, 20).try_for_each(|_| raise_until(suffices))?;
    member.remove().and_then(|()| bed.assert_clean())
}

fn raise_until(suffices: impl Fn(usize) -> Result<bool>) -> Result<()> {
    for room in 0..PLENTY {
        if suffices(room)? {
            return Ok(());
        }
    }
    bail!("no room was enough")
}

#[test]
fn without_descriptors() -> Result<()> {
    let bed = Bed::new()?;
    squeeze(&bed, |shim, room| {
        let soft = room.map_or(1000, |room| bed.descriptors(shim) + room);
        bed.sh(&format!("prlimit --pid {shim} --nofile={soft}:")).map(drop)
    })
}

#[test]
fn without_pids() -> Result<()> {
    let bed = Bed::with(berth_integration::Options {
        engine: "native",
        systemd: false,
        ..Default::default()
    })?;
    let dir = bed.cgroup_dir("pids", "/tight");
    squeeze(&bed, |shim, room| {
        let limit = room.map_or("max".to_owned(), |room| (room + 1).to_string());
        bed.sh(&format!(
            "mkdir -p {dir}; echo {shim} >{dir}/cgroup.procs; echo {limit} >{dir}/pids.max"
        ))
        .map(drop)
    })
}

#[test]
fn with_no_room_in_the_bundles_an_exit_is_announced_and_a_cpu_released() -> Result<()> {
    let bed = Bed::native()?;
    let bundles = bed.bundle("");
    bed.sh(&format!("mkdir -p {bundles}; mount -t tmpfs -o size=1m tmpfs {bundles}"))?;
    let traces = bed.traces()?;
    let (spec, mut events) = (reserving(&bed, IDLE)?, Events::subscribe(&bed)?);
    let task = bed.launch("c", &spec)?;
    let fill = || bed.sh(&format!("cat /dev/zero >>{bundles}/ballast 2>&- || true"));
    fill()?;
    assert_eq!(task.exec(MASK)?, "1");
    task.remove()?;
    assert!(events.until("delete")?.ends_with(&["exit c 137".into(), "delete".into()]));
    let suffices = |pages: usize| {
        fill().and_then(|_| bed.sh(&format!("truncate -s -{} {bundles}/ballast", pages * 4096)))?;
        let created = bed.create_with(BERTH, "c", &spec, Io::default()).map(drop);
        bed.purge("c").and_then(|_| bed.assert_only(&traces))?;
        Ok(created
            .inspect_err(|it| crate::assert_contains(&it.to_string(), "no space left on device"))
            .is_ok())
    };
    soak(2, 20).try_for_each(|_| raise_until(suffices))
}

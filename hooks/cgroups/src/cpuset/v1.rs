//! Cpusets on cgroup v1, where a child's CPUs must at all times lie within its parent's
//! (Documentation/admin-guide/cgroup-v1/cpusets.rst).

use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use berth_config::CpuSet;
use berth_sys::files::{self, FileError, unless_gone};

use super::requested::Requested;
use crate::cgroup::Cgroup;
use crate::tree;

const CPUS: &str = "cpuset.cpus";
const MEMS: &str = "cpuset.mems";
const ATTEMPTS: u32 = 5;

/// A new cpuset has no CPUs and no memory, and takes no process until it and its parents have both.
pub(super) fn prepare(cgroup: &Cgroup, cpus: &CpuSet) -> Result<(), FileError> {
    let (dir, depth) = (cgroup.cpuset_dir(), cgroup.path().components().count());
    inherit(&dir, depth, MEMS)?;
    dir.parent().map(|parent| inherit(parent, depth.saturating_sub(1), CPUS)).transpose()?;
    files::write(&dir.join(CPUS), cpus)
}

/// Returns the `file` of a cgroup that is `depth` below the root, after filling it from the parent's if
/// it is empty. The ancestors of one that is not empty are not either.
fn inherit(dir: &Path, depth: usize, file: &str) -> Result<String, FileError> {
    let own = files::read(&dir.join(file))?;
    let Some(parent) = dir.parent().filter(|_| depth > 0 && own.trim().is_empty()) else {
        return Ok(own);
    };
    let inherited = inherit(parent, depth - 1, file)?;
    files::write(&dir.join(file), &inherited).map(|()| inherited)
}

/// Grows parents first and shrinks leaves first. A child that had all of its parent's CPUs follows
/// it. A narrower one gets what it can of its own, and has the rest back when its parent does.
pub(super) fn set_cpus(
    dir: &Path,
    old: CpuSet,
    cpus: &CpuSet,
    timeout: Duration,
) -> Result<(), FileError> {
    // A child that is made during an attempt has its parent's old CPUs, and blocks the change.
    for _ in 1..ATTEMPTS {
        match attempt(dir, old.clone(), cpus, timeout) {
            Err(error) if error.kind() == ErrorKind::ResourceBusy => {}
            result => return result,
        }
    }
    attempt(dir, old, cpus, timeout)
}

/// The change of one cgroup's CPUs.
struct Move {
    from: CpuSet,
    to: CpuSet,
    /// `None` for the container's own cgroup.
    requested: Option<Requested>,
}

fn attempt(dir: &Path, old: CpuSet, cpus: &CpuSet, timeout: Duration) -> Result<(), FileError> {
    let write = |dir: &Path, cpus: &CpuSet| unless_gone(files::write(&dir.join(CPUS), cpus));
    let grow = |dir: &Path, parent: Option<&Move>| {
        let change = match parent {
            Some(parent) => move_of_child(dir, parent)?,
            None => Some(Move { from: old.clone(), to: cpus.clone(), requested: None }),
        };
        if let Some(Move { from, to, .. }) = change.as_ref().filter(|it| !it.to.is_subset(&it.from))
        {
            write(dir, &(from | to))?;
        }
        Ok(change)
    };
    let shrink = |dir: &Path, Move { from, to, requested }| {
        if !from.is_subset(&to) {
            write(dir, &to)?;
        }
        requested.inspect(|requested| requested.save(dir, &[&to]));
        Ok(())
    };
    tree::walk(dir, timeout, grow, shrink)
}

/// `None` for a child that has no CPUs, and so no processes either.
fn move_of_child(dir: &Path, parent: &Move) -> Result<Option<Move>, FileError> {
    let from = unless_gone(files::parse::<CpuSet>(&dir.join(CPUS)))?;
    let Some(from) = from.filter(|from| !from.is_empty()) else { return Ok(None) };
    let requested = Requested::load(dir, &from).unwrap_or_else(|| match parent.from == from {
        true => Requested::Parents,
        false => Requested::Only(from.clone()),
    });
    let to = requested.within(&parent.to);
    // Saved before the writes and with each value that they set, so that a later call can finish a
    // change that is interrupted.
    requested.save(dir, &[&from, &(&from | &to), &to]);
    Ok(Some(Move { from, to, requested: Some(requested) }))
}

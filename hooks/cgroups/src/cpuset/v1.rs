//! Cpusets on cgroup v1, where a child's CPUs must at all times lie within its parent's
//! (Documentation/admin-guide/cgroup-v1/cpusets.rst).

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::Path;

use berth_config::CpuSet;
use berth_sys::files::{self, FileError, unless_gone};

use super::requested::Requested;
use crate::cgroup::Cgroup;
use crate::tree::subtree;

const CPUS: &str = "cpuset.cpus";
const MEMS: &str = "cpuset.mems";
const ATTEMPTS: u32 = 5;

/// A new cpuset has no CPUs and no memory, and takes no process until it and its parents have both.
pub(super) fn prepare(cgroup: &Cgroup, cpus: &CpuSet) -> Result<(), FileError> {
    let mut dir = cgroup.layout().cpuset().mount.clone();
    let mut names = cgroup.path().components().peekable();
    while let Some(name) = names.next() {
        let parent = dir.clone();
        dir.push(name);
        inherit(&parent, &dir, MEMS)?;
        match names.peek() {
            Some(_) => inherit(&parent, &dir, CPUS)?,
            None => files::write(&dir.join(CPUS), cpus)?,
        }
    }
    Ok(())
}

fn inherit(parent: &Path, dir: &Path, file: &str) -> Result<(), FileError> {
    if files::read(&dir.join(file))?.trim().is_empty() {
        files::write(&dir.join(file), files::read(&parent.join(file))?)?;
    }
    Ok(())
}

/// Grows parents first and shrinks leaves first. A child that had all of its parent's CPUs follows
/// it. A narrower one gets what it can of its own, and has the rest back when its parent does.
pub(super) fn set_cpus(dir: &Path, old: CpuSet, cpus: &CpuSet) -> Result<(), FileError> {
    // A child that is made during an attempt has its parent's old CPUs, and blocks the change.
    for _ in 1..ATTEMPTS {
        match attempt(dir, old.clone(), cpus) {
            Err(error) if error.kind() == ErrorKind::ResourceBusy => {}
            result => return result,
        }
    }
    attempt(dir, old, cpus)
}

fn attempt(dir: &Path, old: CpuSet, cpus: &CpuSet) -> Result<(), FileError> {
    // Sorted by path, which puts each parent before its children.
    let mut moves = BTreeMap::from([(dir.to_owned(), (old, cpus.clone()))]);
    let mut children = Vec::new();
    for child in subtree(dir)?.into_iter().skip(1) {
        let from = unless_gone(files::parse::<CpuSet>(&child.join(CPUS)))?.unwrap_or_default();
        let parent = child.parent().and_then(|parent| moves.get(parent));
        if let Some((parent_from, parent_to)) = parent.filter(|_| !from.is_empty()) {
            let requested = Requested::load(&child, &from).unwrap_or_else(|| {
                if *parent_from == from {
                    Requested::Parents
                } else {
                    Requested::Only(from.clone())
                }
            });
            let to = requested.within(parent_to);
            // Saved before the writes and with each value that they set, so that a later call can
            // finish a change that is interrupted.
            requested.save(&child, &[&from, &(&from | &to), &to]);
            moves.insert(child.clone(), (from, to.clone()));
            children.push((child, requested, to));
        }
    }
    for (dir, (from, to)) in moves.iter().filter(|(_, (from, to))| !to.is_subset(from)) {
        unless_gone(files::write(&dir.join(CPUS), from | to))?;
    }
    for (dir, (_, to)) in moves.iter().rev().filter(|(_, (from, to))| !from.is_subset(to)) {
        unless_gone(files::write(&dir.join(CPUS), to))?;
    }
    children.iter().for_each(|(child, requested, to)| requested.save(child, &[to]));
    Ok(())
}

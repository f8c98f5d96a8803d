//! Whose a process is, and how to get it off a reserved CPU.

use std::path::Path;

use berth_cgroups::Layout;
use berth_config::CgroupPath;
use berth_ledger::Snapshot;
use berth_sys::{ProcStat, files};
use serde::Serialize;

use super::tasks::{ENDED, PARENT};
use crate::inventory::Container;

const HOST: &str = "use berth.isolation=host";

/// A process that ran on a CPU which is not its own.
#[derive(Clone, Serialize)]
pub struct Intruder {
    /// `None` for processes that have ended, if their parent is unknown.
    pub pid: Option<u32>,
    pub name: String,
    pub share: f64,
    pub kind: Kind,
    pub container: Option<String>,
    pub unit: Option<String>,
    pub remedy: String,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// An exec in the container that has the CPU.
    Exec,
    Container,
    Process,
    Kernel,
}

/// The host's containers.
pub struct Context<'a> {
    pub layout: &'a Layout,
    pub snapshot: &'a Snapshot<'a>,
    pub containers: &'a [Container],
}

impl Context<'_> {
    /// `None` if `pid` is the application of `owner`.
    pub fn identify(&self, pid: u32, share: f64, owner: &Container) -> Option<Intruder> {
        let stat = ProcStat::read(pid).ok().flatten();
        let name = stat.as_ref().map_or("(ended)", ProcStat::name).to_owned();
        let cgroup = self.layout.cgroup_of(pid, "cpuset").ok().flatten();
        let container = self
            .containers
            .iter()
            .find(|it| cgroup.as_ref().is_some_and(|own| own.is_within(&it.claim.cgroup)));
        let shim = self.snapshot.shim_of(&owner.claim);
        let foreign = cgroup.as_ref().and_then(container_id).filter(|_| container.is_none());
        let unit = unit_of(pid).filter(|_| container.is_none() && foreign.is_none());
        let is_owners = container.is_some_and(|it| it.claim.cgroup == owner.claim.cgroup);
        let (kind, remedy) = match container {
            _ if is_owners && !is_exec(pid, owner.pid(), shim) => return None,
            // The shim runs on no reserved CPU, so this is the time of the execs that have ended.
            _ if is_owners || Some(pid) == shim => {
                (Kind::Exec, "use berth.exec-cpus=shared".to_owned())
            }
            Some(other) if other.claim.shares_cpus_with(&owner.claim) => {
                (Kind::Container, "stop one of the two containers that have this CPU".to_owned())
            }
            Some(_) => (Kind::Container, "run berth doctor --repair".to_owned()),
            None if stat.as_ref().is_some_and(ProcStat::is_kernel_thread) => {
                (Kind::Kernel, of_kernel_thread(&name, pid, owner).to_owned())
            }
            None if foreign.is_some() => {
                (Kind::Container, format!("run that container under berth, or {HOST}"))
            }
            None if pid == ENDED => {
                (Kind::Process, "watch for longer, to see what starts them".to_owned())
            }
            None => match unit.as_ref().filter(|unit| unit.ends_with(".service")) {
                Some(unit) => (Kind::Process, format!("{HOST}, or set CPUAffinity in {unit}")),
                None => (Kind::Process, format!("{HOST}, or move it with taskset")),
            },
        };
        let is_shim = Some(pid) == shim;
        Some(Intruder {
            pid: Some(pid).filter(|&pid| pid != ENDED),
            name: if is_shim { "(execs that have ended)".to_owned() } else { name },
            share,
            kind,
            container: container.or(is_shim.then_some(owner)).map(Container::title).or(foreign),
            unit: unit.filter(|_| !is_shim),
            remedy,
        })
    }
}

/// An exec descends from the shim, but not through init.
fn is_exec(pid: u32, init: Option<u32>, shim: Option<u32>) -> bool {
    let parent = |&pid: &u32| ProcStat::read(pid).ok()??.number(PARENT)?.try_into().ok();
    let mut ancestors = std::iter::successors(Some(pid), parent).take(1024);
    shim.is_some() && ancestors.find(|&it| Some(it) == init || Some(it) == shim) == shim
}

fn of_kernel_thread(name: &str, pid: u32, owner: &Container) -> &'static str {
    let is_bound = ProcStat::read(pid).ok().flatten().is_some_and(|it| it.has_fixed_affinity());
    let can_leave = !is_bound || name.starts_with("kworker/u") || name.starts_with("irq/");
    match name.split('/').next() {
        _ if can_leave && owner.claim.terms.quiet => "run berth doctor",
        _ if can_leave => "use berth.isolation=quiet",
        Some("ksoftirqd") => "it runs softirqs, so see those",
        Some("rcuc") => "boot with rcu_nocbs",
        _ => "none: it is bound to this CPU",
    }
}

/// The id in the name of another runtime's cgroup, shortened as Docker does.
fn container_id(cgroup: &CgroupPath) -> Option<String> {
    let mut words = cgroup.components().flat_map(|name| name.split(['-', '.', ':']));
    words
        .find(|word| word.len() == 64 && word.bytes().all(|it| it.is_ascii_hexdigit()))
        .map(|id| id[..12].to_owned())
}

fn unit_of(pid: u32) -> Option<String> {
    let memberships = files::read(Path::new(&format!("/proc/{pid}/cgroup"))).ok()?;
    let mut names = memberships.lines().flat_map(|line| line.rsplit('/'));
    names.find(|name| name.ends_with(".service") || name.ends_with(".scope")).map(str::to_owned)
}

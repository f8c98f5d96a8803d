//! What turns an injected spec into confined processes. An engine runs inside a worker, after the
//! container has its CPUs and its root filesystem.

mod delegate;
mod hooks;
mod native;
mod select;
mod validate;

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use anyhow::{Context, Result};
use berth_config::{CpuSet, ExecCpus};
use berth_hooks::cgroup::{Cgroup, Layout};
use oci_spec::runtime::{Hooks, Linux, LinuxIdMapping, LinuxNamespaceType, Process, Spec};
use rustix::fs::{Gid, MemfdFlags, Uid, fchown, memfd_create};
use serde_json::Value;

pub use self::native::kernel_is_too_old;
pub use self::select::{Needs, features, installed, select};
pub use self::validate::check_process;
use crate::bundle::{Bundle, Record};
use crate::fault::Kind;
use crate::options::Checkpoint;
use crate::spec;
use crate::stdio::ChildEnds;

/// The container that an engine works on.
pub struct Subject {
    pub bundle: Bundle,
    pub record: Record,
    pub spec: Spec,
    pub cgroup: Cgroup,
}

impl Subject {
    /// A container that has been created. Hooks expect its bundle as their working directory.
    pub fn load(bundle: Bundle) -> Result<Self> {
        let record =
            bundle.read_record()?.ok_or_else(|| Kind::NotFound.because("the container is gone"))?;
        std::env::set_current_dir(bundle.dir())?;
        let spec = spec::reread(&bundle.read_spec()?)?;
        let cgroup = record.cgroup_in(&Layout::detect()?);
        Ok(Self { bundle, record, spec, cgroup })
    }
}

/// A container's init, by a pid that is valid for as long as the pidfd can be signalled.
pub struct Init {
    pub pid: u32,
    pub pidfd: OwnedFd,
}

/// A confined process that is, or on the worker's exit becomes, a child of the server.
pub struct Parked {
    pub pid: u32,
    /// A byte written here starts the process. It answers by closing, after the reason if it could
    /// not start. If the server closes first, the process exits. Without a gate, init waits for
    /// [`Engine::start`], and an exec is running already.
    pub gate: Option<OwnedFd>,
    /// The master side of its terminal.
    pub terminal: Option<OwnedFd>,
}

pub trait Engine {
    /// Launches init, from the checkpoint in the directory `restore` unless that is empty.
    fn create(&self, subject: &Subject, stdio: ChildEnds, restore: &str) -> Result<Parked>;

    /// Launches the OCI `process` beside `init`. The worker may be left inside the container.
    fn exec(
        &self,
        subject: &Subject,
        init: Init,
        process: &Value,
        stdio: ChildEnds,
    ) -> Result<Parked>;

    /// Whether [`start`](Self::start) has anything to do.
    fn needs_start(&self, subject: &Subject) -> bool;

    /// Does what is left of starting init once its gate is open.
    fn start(&self, subject: &Subject, pid: u32) -> Result<()>;

    fn checkpoint(&self, subject: &Subject, checkpoint: &Checkpoint) -> Result<()>;

    /// Does what follows the removal of the container's processes. `had_cgroup` is false if its
    /// cgroup has since passed to another container.
    fn deleted(&self, subject: &Subject, had_cgroup: bool) -> Result<()>;
}

/// The engine of a container.
pub fn of(record: &Record) -> Box<dyn Engine> {
    match &record.runtime {
        Some(runtime) => Box::new(delegate::Delegate(runtime.clone())),
        None => Box::new(native::Native),
    }
}

/// Makes a process's pipes its user's, who could not otherwise open `/dev/stdout`. `io_owner` is the
/// engine's word on who the container's root is, which counts where the spec has no mappings.
pub fn give_pipes(
    pipes: &ChildEnds,
    spec: &Spec,
    process: &Process,
    io_owner: (u32, u32),
) -> Result<()> {
    let mut namespaces = spec.linux().iter().flat_map(Linux::namespaces).flatten();
    let is_unmapped = namespaces.any(|namespace| namespace.typ() == LinuxNamespaceType::User)
        && spec.linux().as_ref().is_some_and(|linux| linux.uid_mappings().is_none());
    let uid = if is_unmapped { io_owner.0 } else { host_uid(spec, process) };
    let (owner, group) = (Uid::from_raw_unchecked(uid), Gid::from_raw_unchecked(io_owner.1));
    let mut pipes = pipes.iter().flatten().filter(|_| !owner.is_root() || !group.is_root());
    pipes.try_for_each(|pipe| fchown(pipe, Some(owner), Some(group))).context("give away a pipe")
}

/// Where the container's root is on the host, without links.
pub fn rootfs_path(bundle: &Bundle, spec: &Spec) -> Result<PathBuf> {
    let path = bundle.dir().join(spec.root().as_ref().context("config.json has no root")?.path());
    path.canonicalize().with_context(|| format!("root filesystem {path:?}"))
}

pub fn has_poststop(spec: &Spec) -> bool {
    spec.hooks().iter().flat_map(Hooks::poststop).flatten().next().is_some()
}

/// Runs the poststop hooks, unless they have run or are not to. As under runc, a delete that is cut
/// short does not repeat them.
fn run_poststop(subject: &Subject) -> Result<()> {
    if subject.record.skips_poststop || !has_poststop(&subject.spec) {
        return Ok(());
    }
    let noted =
        subject.bundle.write_record(&Record { skips_poststop: true, ..subject.record.clone() });
    hooks::Stage::Poststop.run(subject, None).and(noted)
}

/// The CPUs to which an exec in `cgroup` is narrowed in the end, if it is.
fn exec_cpus(subject: &Subject, cgroup: &Cgroup, process: &Process) -> Result<Option<CpuSet>> {
    let containers = || subject.spec.process().as_ref()?.exec_cpu_affinity().as_ref();
    let affinity = process.exec_cpu_affinity().as_ref().or_else(containers);
    let last = cpu_list(affinity.and_then(|affinity| affinity.cpu_affinity_final().as_deref()))?;
    if subject.record.exec_cpus == ExecCpus::All {
        return Ok(last);
    }
    let cpus = cgroup.effective_cpus()?;
    let first = cpus.iter().find(|&cpu| last.as_ref().is_none_or(|last| last.contains(cpu)));
    // A list that has none of the container's CPUs is left for the kernel to refuse.
    Ok(first.map(|cpu| CpuSet::from_iter([cpu])).or(last))
}

fn cpu_list(list: Option<&str>) -> Result<Option<CpuSet>> {
    let cpus: CpuSet = list.unwrap_or_default().parse().context("process.execCPUAffinity")?;
    Ok(Some(cpus).filter(|cpus| !cpus.is_empty()))
}

/// An empty file in memory.
pub fn scratch_file() -> Result<File> {
    Ok(memfd_create("berth", MemfdFlags::CLOEXEC)?.into())
}

/// Who a process is on the host.
fn host_uid(spec: &Spec, process: &Process) -> u32 {
    let uid = process.user().uid();
    spec.linux().as_ref().and_then(|linux| host_id(linux.uid_mappings(), uid)).unwrap_or(uid)
}

/// The host's id for `id` in the container.
fn host_id(map: &Option<Vec<LinuxIdMapping>>, id: u32) -> Option<u32> {
    map.iter().flatten().find_map(|range| {
        let offset =
            id.checked_sub(range.container_id()).filter(|&offset| offset < range.size())?;
        range.host_id().checked_add(offset)
    })
}

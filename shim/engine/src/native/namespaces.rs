//! Joining and creating a process's namespaces, in the order that the kernel's permission checks
//! require.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use berth_sys::files;
use berth_sys::process::CLONED_NAMESPACES;
use nix::sched::{CloneFlags, unshare};
use oci_spec::runtime::{
    Linux, LinuxIdMapping, LinuxNamespace, LinuxNamespaceType, LinuxTimeOffset, Spec,
};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space, set_thread_groups};

use crate::ids::host_id;

const NEWTIME: CloneFlags = CloneFlags::from_bits_retain(libc::CLONE_NEWTIME);
const TYPES: [LinuxNamespaceType; 8] = {
    use LinuxNamespaceType::{Cgroup, Ipc, Mount, Network, Pid, Time, User, Uts};
    [Cgroup, Ipc, Mount, Network, Pid, Time, User, Uts]
};

/// The namespaces that a process joins with setns(2), and those that it creates.
pub struct Namespaces {
    joined: Vec<(LinuxNamespaceType, File)>,
    created: CloneFlags,
}

/// The namespace to join, or `None` for a new one.
pub fn path(namespace: &LinuxNamespace) -> Option<&Path> {
    namespace.path().as_deref().filter(|path| !path.as_os_str().is_empty())
}

/// The checks that libcontainer's validator leaves out.
pub fn validate(spec: &Spec, linux: &Linux) -> Result<()> {
    let sysctl_with_prefix = |prefixes: &[&str]| {
        let mut keys = linux.sysctl().iter().flatten().map(|(key, _)| key.replace('/', "."));
        keys.find(|key| prefixes.iter().any(|prefix| key.starts_with(prefix)))
    };
    let mut seen = CloneFlags::empty();
    for namespace in linux.namespaces().iter().flatten() {
        let kind = namespace.typ();
        ensure!(!seen.contains(flag(kind)), "the {kind} namespace is listed twice");
        seen |= flag(kind);
        match (kind, path(namespace)) {
            (LinuxNamespaceType::User, None) => {
                let maps_root = |map| host_id(map, 0).is_some();
                let is_complete =
                    maps_root(linux.uid_mappings()) && maps_root(linux.gid_mappings());
                ensure!(is_complete, "a new user namespace must map uid 0 and gid 0");
            }
            (LinuxNamespaceType::User, Some(path)) => {
                ensure!(
                    !is_current_namespace(kind, path)?,
                    "the user namespace {path:?} is the host's"
                );
            }
            (LinuxNamespaceType::Ipc, Some(path)) => {
                let key =
                    sysctl_with_prefix(&["kernel.msg", "kernel.sem", "kernel.shm", "fs.mqueue."]);
                if let Some(key) = key {
                    let problem = "cannot be set in the host's ipc namespace";
                    ensure!(!is_current_namespace(kind, path)?, "sysctl {key:?} {problem}");
                }
            }
            (LinuxNamespaceType::Uts, Some(path)) if is_current_namespace(kind, path)? => {
                let sets_name = [spec.hostname(), spec.domainname()].map(Option::as_deref);
                let sets_name = sets_name.iter().flatten().any(|name| !name.is_empty());
                ensure!(
                    !sets_name && sysctl_with_prefix(&["kernel.domainname"]).is_none(),
                    "hostname and domainname cannot be set in the host's uts namespace"
                );
            }
            _ => {}
        }
    }
    Ok(())
}

impl Namespaces {
    /// For init: as the spec lists them.
    pub fn from_spec(linux: &Linux) -> Result<Self> {
        let mut namespaces = Self { joined: Vec::new(), created: CloneFlags::empty() };
        for namespace in linux.namespaces().iter().flatten() {
            match path(namespace) {
                Some(path) => namespaces.open(namespace.typ(), path)?,
                None => namespaces.created |= flag(namespace.typ()),
            }
        }
        Ok(namespaces)
    }

    /// For an exec: init's, of every type that the spec lists.
    pub fn of_process(linux: &Linux, pid: u32) -> Result<Self> {
        let mut namespaces = Self { joined: Vec::new(), created: CloneFlags::empty() };
        for kind in linux.namespaces().iter().flatten().map(LinuxNamespace::typ) {
            namespaces.open(kind, &PathBuf::from(format!("/proc/{pid}/ns/{kind}")))?;
        }
        Ok(namespaces)
    }

    fn open(&mut self, kind: LinuxNamespaceType, path: &Path) -> Result<()> {
        // setns(2) refuses the user namespace that the caller is already in. `validate` refuses
        // such a spec, so only a container that an earlier release created can name it.
        if kind != LinuxNamespaceType::User || !is_current_namespace(kind, path)? {
            let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
            self.joined
                .push((kind, file.with_context(|| format!("open {kind} namespace {path:?}"))?));
        }
        Ok(())
    }

    pub fn creates(&self, kind: LinuxNamespaceType) -> bool {
        self.created.contains(flag(kind))
    }

    pub fn joins(&self, kind: LinuxNamespaceType) -> bool {
        self.joined.iter().any(|(joined, _)| *joined == kind)
    }

    pub fn has(&self, kind: LinuxNamespaceType) -> bool {
        self.creates(kind) || self.joins(kind)
    }

    /// Whether a process must be born in one of them, or have one set up from the host.
    pub fn needs_parent(&self) -> bool {
        use LinuxNamespaceType::{Pid, Time, User};
        self.joins(Pid) || self.has(Time) || self.has(User)
    }

    /// Runs in the parent, since the PID and time namespaces apply only to children. The user
    /// namespace is joined last: inside it, the caller has no capabilities over the namespaces that
    /// the host owns (user_namespaces(7)).
    pub fn enter_before_fork(&self) -> Result<()> {
        use LinuxNamespaceType::{Cgroup, User};
        self.join(|kind| !matches!(kind, User | Cgroup))?;
        if self.has(User) {
            self.join(|kind| kind == Cgroup)?;
            set_thread_groups(&[]).context("drop supplementary groups")?;
        }
        self.join(|kind| kind == User)?;
        self.create(CloneFlags::CLONE_NEWUSER)?;
        self.create(NEWTIME)
    }

    /// Those that the fork itself creates. Their initial kernel memory is charged to the parent, as
    /// under crun, so a container's limit need not hold a copy of the host's mounts. In a user
    /// namespace the others have to wait: see [`create_as_root`](Self::create_as_root).
    pub fn created_by_fork(&self) -> CloneFlags {
        let in_userns = self.has(LinuxNamespaceType::User);
        self.created & if in_userns { CloneFlags::CLONE_NEWPID } else { CLONED_NAMESPACES }
    }

    /// Runs in the child, once it is in its cgroup. That cgroup becomes the root of a new cgroup
    /// namespace (cgroup_namespaces(7)).
    pub fn enter_after_fork(&self) -> Result<()> {
        self.join(|kind| {
            kind == LinuxNamespaceType::Cgroup && !self.has(LinuxNamespaceType::User)
        })?;
        self.create(CloneFlags::CLONE_NEWCGROUP | CloneFlags::CLONE_NEWNS)
    }

    /// Creates the namespaces that have files of their own, such as sysctls and the mqueue root.
    /// Those belong to the creator, so in a user namespace the caller must have become its root.
    pub fn create_as_root(&self) -> Result<()> {
        self.create(CloneFlags::CLONE_NEWIPC | CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWUTS)
    }

    fn join(&self, wanted: impl Fn(LinuxNamespaceType) -> bool) -> Result<()> {
        self.joined.iter().filter(|(kind, _)| wanted(*kind)).try_for_each(|(kind, file)| {
            move_into_link_name_space(file.as_fd(), Some(setns_type(*kind)))
                .with_context(|| format!("join the {kind} namespace"))
        })
    }

    fn create(&self, allowed: CloneFlags) -> Result<()> {
        let flags = (self.created - self.created_by_fork()) & allowed;
        if !flags.is_empty() {
            unshare(flags).with_context(|| format!("create namespaces {}", flag_names(flags)))?;
        }
        Ok(())
    }
}

/// Runs on the host. Writes the id mappings and time offsets of the new namespaces of process
/// `pid`. If it has joined a user namespace instead, checks that this has the spec's mappings.
pub fn configure(namespaces: &Namespaces, linux: &Linux, pid: u32) -> Result<()> {
    let write =
        |file: &str, text: String| files::write(Path::new(&format!("/proc/{pid}/{file}")), text);
    let line = |range: &LinuxIdMapping| {
        format!("{} {} {}", range.container_id(), range.host_id(), range.size())
    };
    for (file, map) in [("uid_map", linux.uid_mappings()), ("gid_map", linux.gid_mappings())] {
        let wanted = Vec::from_iter(map.iter().flatten().map(line));
        if namespaces.creates(LinuxNamespaceType::User) {
            write(file, wanted.join("\n"))?;
        } else if !wanted.is_empty() {
            let found = files::read(Path::new(&format!("/proc/{pid}/{file}")))?;
            let found = found.lines().map(|it| Vec::from_iter(it.split_whitespace()).join(" "));
            let found = BTreeSet::from_iter(found);
            let is_same = found == BTreeSet::from_iter(wanted);
            ensure!(
                is_same,
                "the user namespace has the {file} {found:?}, which is not the spec's"
            );
        }
    }
    if let Some(offsets) = linux.time_offsets().as_ref().filter(|offsets| !offsets.is_empty()) {
        write("timens_offsets", offset_lines(offsets))?;
    }
    Ok(())
}

fn offset_lines(offsets: &HashMap<String, LinuxTimeOffset>) -> String {
    let line = |(clock, offset): (&String, &LinuxTimeOffset)| {
        format!("{clock} {} {}\n", offset.secs().unwrap_or(0), offset.nanosecs().unwrap_or(0))
    };
    offsets.iter().map(line).collect()
}

fn is_current_namespace(kind: LinuxNamespaceType, path: &Path) -> Result<bool> {
    let inode = |path: &Path| {
        let meta = path.metadata().with_context(|| format!("open {kind} namespace {path:?}"))?;
        anyhow::Ok((meta.dev(), meta.ino()))
    };
    Ok(inode(path)? == inode(Path::new(&format!("/proc/self/ns/{kind}")))?)
}

/// The types of the namespaces that `flags` create, for a message.
pub fn flag_names(flags: CloneFlags) -> String {
    let kinds = TYPES.iter().filter(|&&kind| flags.contains(flag(kind)));
    Vec::from_iter(kinds.map(ToString::to_string)).join(", ")
}

/// oci-spec's discriminants are the `CLONE_NEW*` flags.
fn flag(kind: LinuxNamespaceType) -> CloneFlags {
    CloneFlags::from_bits_retain(kind as i32)
}

fn setns_type(kind: LinuxNamespaceType) -> LinkNameSpaceType {
    match kind {
        LinuxNamespaceType::Cgroup => LinkNameSpaceType::ControlGroup,
        LinuxNamespaceType::Ipc => LinkNameSpaceType::InterProcessCommunication,
        LinuxNamespaceType::Mount => LinkNameSpaceType::Mount,
        LinuxNamespaceType::Network => LinkNameSpaceType::Network,
        LinuxNamespaceType::Pid => LinkNameSpaceType::ProcessID,
        LinuxNamespaceType::Time => LinkNameSpaceType::Time,
        LinuxNamespaceType::User => LinkNameSpaceType::User,
        LinuxNamespaceType::Uts => LinkNameSpaceType::HostNameAndNISDomainName,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn setns_and_unshare_get_the_same_flag_for_each_type() {
        for kind in TYPES {
            assert_eq!(setns_type(kind) as i32, flag(kind).bits(), "{kind}");
        }
    }

    #[test]
    fn flags_are_named_as_in_proc() {
        let flags = CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWNET;
        assert_eq!(flag_names(flags | flag(LinuxNamespaceType::Time)), "mnt, net, time");
    }
}

//! Launching a container's first process, which builds the container around itself.

use std::convert::Infallible;
use std::os::fd::AsFd;
use std::os::unix::fs::chown;
use std::path::Path;

use anyhow::{Context, Result, bail};
use berth_hooks::cgroup::Version;
use berth_hooks::files::{self, FileError, unless_gone};
use libcontainer::network::link::LinkClient;
use libcontainer::network::wrapper::create_network_client;
use oci_spec::runtime::{LinuxNamespaceType, Mount, PosixRlimitType};

use super::confine::{Confinement, Role};
use super::console::Console;
use super::launch::{Affinity, Doors, Entry, Report};
use super::namespaces::{self, Namespaces};
use super::rootfs::{self, MountOptions, Rootfs};
use super::{attributes, identity, sections, sysctl};
use crate::channel::Channel;
use crate::engine::hooks::Stage;
use crate::engine::{Parked, Subject, host_id, host_uid};
use crate::stdio::ChildEnds;

const LOOPBACK_INDEX: u32 = 1;
/// A session keyring's default permissions, plus search for execs that want to join it: by its
/// owner or, in a user namespace, by anyone.
const KEYRING_PERMISSIONS: [u32; 2] = [0x3f1b_0000, 0x3f13_0008];

pub fn launch(subject: &Subject, stdio: ChildEnds) -> Result<Parked> {
    let (process, linux) = sections(&subject.spec)?;
    let namespaces = Namespaces::from_spec(linux)?;
    let confinement = Confinement::new(subject, process, Role::Init)?;
    let (console, masters) = Console::new(stdio, process)?;
    let (doors, reserved) = (Doors::open(&subject.cgroup)?, subject.record.reserved.as_ref());
    let entry =
        Entry { doors, namespaces: &namespaces, affinity: Affinity::Reset { expected: reserved } };
    delegate_cgroup(subject, &namespaces)?;
    let (gate, init_end) = Channel::pair()?;

    // The worker has hooks to run on the host, so a stager enters the namespaces in its place.
    let configure = |stager| namespaces::configure(&namespaces, linux, stager);
    let has_contents = linux.uid_mappings().is_some()
        || linux.gid_mappings().is_some()
        || linux.time_offsets().is_some();
    let mut host_ends = Some((gate, masters));
    let body = |channel: &Channel| {
        host_ends = None;
        let Err(error) = run(subject, &namespaces, console, &confinement, channel);
        error
    };
    let pid =
        entry.fork_from_stager(process, has_contents.then_some(&configure), init_end, body)?;
    let (gate, masters) = host_ends.context("only the child gives up the gate")?;
    loop {
        match Report::next(&gate)? {
            Report::NeedsSource(index) => {
                let opened = rootfs::open_source_for(subject, pid, index);
                let fds = Vec::from_iter(opened.iter().map(AsFd::as_fd));
                gate.send(&opened.as_ref().err().map(|errno| errno.raw_os_error()), &fds)?;
            }
            Report::NeedsHost => {
                Stage::Prestart.run(subject, Some(pid))?;
                Stage::CreateRuntime.run(subject, Some(pid))?;
                gate.go()?;
            }
            Report::Parked => break,
            other => bail!("unexpected report {other:?}"),
        }
    }
    Ok(Parked { pid, gate: Some(gate.into()), terminal: masters.take()? })
}

/// A container that is given a cgroup namespace and a writable cgroup mount is meant to make cgroups
/// of its own. As under runc, a scope's files for that then go to its user; its limits do not.
fn delegate_cgroup(subject: &Subject, namespaces: &Namespaces) -> Result<()> {
    let is_writable_cgroup = |mount: &Mount| {
        mount.typ().as_deref() == Some("cgroup")
            && mount.destination() == Path::new("/sys/fs/cgroup")
            && MountOptions::parse(mount).is_ok_and(|options| !options.is_read_only())
    };
    let cgroup = &subject.cgroup;
    let is_meant = cgroup.scope().is_some()
        && cgroup.layout().version() == Version::V2
        && namespaces.creates(LinuxNamespaceType::Cgroup)
        && subject.spec.mounts().iter().flatten().any(is_writable_cgroup);
    let Some(dir) = cgroup.unified_dir().filter(|_| is_meant) else { return Ok(()) };
    let (process, linux) = sections(&subject.spec)?;
    // Entering the cgroup from inside a user namespace needs both of a file's ids mapped there.
    let (owner, group) = (host_uid(&subject.spec, process), host_id(linux.gid_mappings(), 0));
    let names = files::read(Path::new("/sys/kernel/cgroup/delegate"))?;
    for path in names.lines().chain(["."]).map(|name| dir.join(name)) {
        unless_gone(chown(&path, Some(owner), group).map_err(FileError::at("give away", &path)))?;
    }
    Ok(())
}

/// Runs in init.
fn run(
    subject: &Subject,
    namespaces: &Namespaces,
    console: Console,
    confinement: &Confinement<'_>,
    channel: &Channel,
) -> Result<Infallible> {
    let (process, linux) = sections(&subject.spec)?;
    let in_userns = namespaces.has(LinuxNamespaceType::User);
    let mut rootfs = Rootfs::bind(subject, linux, namespaces)?;
    if in_userns {
        identity::become_root()?;
    }
    namespaces.create_as_root()?;
    identity::join_keyring(subject, Some(KEYRING_PERMISSIONS[usize::from(in_userns)]))?;
    if namespaces.creates(LinuxNamespaceType::Network) {
        LinkClient::new(create_network_client())
            .and_then(|mut links| links.set_up(LOOPBACK_INDEX))
            .context("raise the loopback interface")?;
    }
    rootfs.populate(|index| Report::ask_for_source(channel, index))?;

    if [Stage::Prestart, Stage::CreateRuntime].iter().any(|stage| !stage.hooks(subject).is_empty())
    {
        Report::ask_host(channel)?;
    }
    rootfs.enter_dir()?;
    if !Stage::CreateContainer.hooks(subject).is_empty() {
        // Of the container's limits, runc passes just this one on to these hooks.
        attributes::set_limits(process, |kind| kind == PosixRlimitType::RlimitNofile)?;
        Stage::CreateContainer.run_inside(subject, &[])?;
    }
    if let Some(name) = subject.spec.hostname().as_ref().filter(|name| !name.is_empty()) {
        rustix::system::sethostname(name.as_bytes()).context("set the hostname")?;
    }
    if let Some(name) = subject.spec.domainname().as_ref().filter(|name| !name.is_empty()) {
        rustix::system::setdomainname(name.as_bytes()).context("set the domainname")?;
    }
    // After the hooks, which may add the interfaces that sysctls name.
    sysctl::apply(linux)?;

    rootfs.pivot()?;
    rootfs.make_cwd(process.cwd())?;
    if let Some(terminal) = console.attach(process)? {
        rootfs.bind_console(&terminal)?;
    }
    rootfs.seal()?;
    confinement.confine_and_execute(channel)
}

//! Creating a container's init, which sets up the container from inside.

use std::convert::Infallible;
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, Result, bail};
use berth_cgroups::{CgroupFds, Version};
use berth_sys::Channel;
use libcontainer::network::link::LinkClient;
use libcontainer::network::wrapper::create_network_client;
use oci_spec::runtime::{LinuxNamespaceType, Mount, PosixRlimitType};

use super::confine::Confinement;
use super::console::Console;
use super::namespaces::{self, Namespaces};
use super::role::Role;
use super::rootfs::{self, MountOptions, Rootfs};
use super::spawn::{Affinity, Spawner};
use super::sync::SyncMessage;
use super::{attributes, credentials, sysctl};
use crate::container::Container;
use crate::hooks::Stage;
use crate::ids::{host_id, host_uid};
use crate::interface::{CreatedProcess, StdioFds};
use crate::validate::process_and_linux;

const LOOPBACK_INDEX: u32 = 1;
/// A session keyring's default permissions, plus search for its owner, which an exec needs in order
/// to join it (runc's `getSessionRingParams`).
const KEYRING_PERMISSIONS: u32 = 0x3f1b_0000;
/// In a user namespace, the search permission is for anyone.
const KEYRING_PERMISSIONS_IN_USERNS: u32 = 0x3f13_0008;

/// Runs in the worker. Forks init, and answers its sync messages until it is created.
pub fn create(container: &Container, stdio: StdioFds) -> Result<CreatedProcess> {
    let (process, linux) = process_and_linux(&container.spec)?;
    let namespaces = Namespaces::from_spec(linux)?;
    let confinement = Confinement::new(container, process, Role::Init)?;
    let (console, master_receiver) = Console::new(stdio, process)?;
    let spawner = Spawner {
        cgroup_fds: CgroupFds::open(&container.cgroup_of_init())?,
        namespaces: &namespaces,
        affinity: Affinity::Reset { expected: container.record.reserved.as_ref() },
    };
    delegate_cgroup(container, &namespaces)?;
    let (start_socket, init_end) = Channel::pair()?;

    let configure = |intermediate_pid| namespaces::configure(&namespaces, linux, intermediate_pid);
    let needs_host_setup = linux.uid_mappings().is_some()
        || linux.gid_mappings().is_some()
        || linux.time_offsets().is_some();
    let mut worker_fds = Some((start_socket, master_receiver));
    let child_main = |channel: &Channel| {
        // The child closes its copies, so that it reads EOF if the other side exits.
        worker_fds = None;
        let Err(error) = init_main(container, &namespaces, console, &confinement, channel);
        error
    };
    // The worker has to run hooks on the host, so it enters no namespace itself.
    let pid = if needs_host_setup || namespaces.needs_parent() {
        let configure = needs_host_setup.then_some(&configure as _);
        spawner.fork_via_intermediate(process, configure, init_end, child_main)?
    } else {
        spawner.fork_child(process, init_end, child_main)?
    };
    let (start_socket, master_receiver) =
        worker_fds.context("the start socket was closed in the worker")?;
    loop {
        let (message, fds) = SyncMessage::receive_with_fds(&start_socket)?;
        match message {
            SyncMessage::OpenMountSource(index) => {
                let opened = rootfs::open_mount_source(container, pid, index);
                let fds = Vec::from_iter(opened.iter().map(AsFd::as_fd));
                start_socket
                    .send(&opened.as_ref().err().map(|errno| errno.raw_os_error()), &fds)?;
            }
            SyncMessage::IdmapMount(index) => {
                let mount = fds.first().context("init sent no descriptor")?;
                rootfs::idmap_mount(container, linux, pid, index, mount.as_fd())?;
                start_socket.sync()?;
            }
            SyncMessage::HostSetup => {
                Stage::Prestart.run(container, Some(pid))?;
                Stage::CreateRuntime.run(container, Some(pid))?;
                start_socket.sync()?;
            }
            SyncMessage::Created => break,
            other => bail!("unexpected sync message {other:?}"),
        }
    }
    Ok(CreatedProcess {
        pid,
        start_socket: Some(start_socket.into()),
        terminal: master_receiver.take()?,
    })
}

/// A container with a new cgroup namespace and a writable cgroup mount is meant to create cgroups
/// of its own. As in runc (`Cgroups.OwnerUID` in `CreateLibcontainerConfig`), its user then gets
/// the scope's delegatable files, which do not include its limits.
fn delegate_cgroup(container: &Container, namespaces: &Namespaces) -> Result<()> {
    let is_writable_cgroup = |mount: &Mount| {
        mount.typ().as_deref() == Some("cgroup")
            && mount.destination() == Path::new("/sys/fs/cgroup")
            && MountOptions::parse(mount).is_ok_and(|options| !options.is_read_only())
    };
    let cgroup = &container.cgroup;
    let manages_cgroups = cgroup.is_scope()
        && cgroup.version() == Version::V2
        && namespaces.creates(LinuxNamespaceType::Cgroup)
        && container.spec.mounts().iter().flatten().any(is_writable_cgroup);
    if !manages_cgroups {
        return Ok(());
    }
    let (process, linux) = process_and_linux(&container.spec)?;
    // To join the cgroup from inside a user namespace, both the owner and the group of its files
    // must be mapped there.
    let (owner, group) = (host_uid(&container.spec, process), host_id(linux.gid_mappings(), 0));
    Ok(container.cgroup_of_init().delegate_to(owner, group)?)
}

/// Runs in init. It corresponds to runc's `linuxStandardInit.Init`.
fn init_main(
    container: &Container,
    namespaces: &Namespaces,
    console: Console,
    confinement: &Confinement<'_>,
    channel: &Channel,
) -> Result<Infallible> {
    let (process, linux) = process_and_linux(&container.spec)?;
    let in_userns = namespaces.has(LinuxNamespaceType::User);
    let mut rootfs = Rootfs::prepare(container, linux, namespaces)?;
    if in_userns {
        credentials::become_root()?;
    }
    namespaces.create_as_root()?;
    let permissions = if in_userns { KEYRING_PERMISSIONS_IN_USERNS } else { KEYRING_PERMISSIONS };
    credentials::join_keyring(container, Some(permissions))?;
    if namespaces.creates(LinuxNamespaceType::Network) {
        LinkClient::new(create_network_client())
            .and_then(|mut links| links.set_up(LOOPBACK_INDEX))
            .context("bring up the loopback interface")?;
    }
    rootfs.mount_all(channel)?;

    if [Stage::Prestart, Stage::CreateRuntime]
        .iter()
        .any(|stage| !stage.hooks(container).is_empty())
    {
        SyncMessage::request_host_setup(channel)?;
    }
    rootfs.chdir()?;
    if !Stage::CreateContainer.hooks(container).is_empty() {
        // Under runc, this is the only one of the container's rlimits that these hooks inherit
        // (`maybeClearRlimitNofileCache` sets it early, and `setupRlimits` the others after the
        // hooks).
        attributes::set_rlimits(process, |kind| kind == PosixRlimitType::RlimitNofile)?;
        Stage::CreateContainer.run_in_container(container, &[])?;
    }
    if let Some(name) = container.spec.hostname().as_ref().filter(|name| !name.is_empty()) {
        rustix::system::sethostname(name.as_bytes()).context("set the hostname")?;
    }
    if let Some(name) = container.spec.domainname().as_ref().filter(|name| !name.is_empty()) {
        rustix::system::setdomainname(name.as_bytes()).context("set the domainname")?;
    }
    // After the hooks, which may add the interfaces that sysctls name.
    sysctl::apply(linux)?;

    rootfs.pivot_root()?;
    rootfs.create_cwd(process.cwd())?;
    if let Some(terminal) = console.attach(process)? {
        rootfs.bind_console(&terminal)?;
    }
    rootfs.finalize()?;
    confinement.confine_and_execute(channel)
}

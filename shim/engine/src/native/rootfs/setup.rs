//! The steps from the bundle's root filesystem to the container's finished mount namespace.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result};
use oci_spec::runtime::{Linux, LinuxNamespaceType, Mount};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{MountPropagationFlags as Propagation, UnmountFlags, mount_change};

use super::options::{Flags, MountOptions, root_propagation};
use super::root::{InodeKind, Root};
use super::sources::{Worker, describe, mounts, source};
use super::{cgroupfs, dev, mount, restricted_paths};
use crate::container::Container;
use crate::native::namespaces::Namespaces;

/// A root filesystem that is being set up. Init calls its public methods from top to bottom.
pub struct Rootfs<'a> {
    container: &'a Container,
    linux: &'a Linux,
    namespaces: &'a Namespaces,
    root: Root,
    /// Mounts that become read-only once nothing more has to be created in them, with their flags.
    pending_read_only: Vec<(&'a Path, Flags)>,
}

impl<'a> Rootfs<'a> {
    /// Sets the propagation of the namespace's mounts, and bind-mounts the root filesystem on
    /// itself, since pivot_root(2) needs a mount point. See runc's `prepareRoot`.
    pub fn prepare(
        container: &'a Container,
        linux: &'a Linux,
        namespaces: &'a Namespaces,
    ) -> Result<Self> {
        let path = container.rootfs_path()?;
        let context = || format!("root filesystem {path:?}");

        let propagation = root_propagation(linux)?;
        mount_change("/", propagation.unwrap_or(Propagation::DOWNSTREAM | Propagation::REC))
            .context("set the propagation of /")?;
        isolate_parent_mount(&path, propagation).with_context(context)?;
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let dir = rustix::fs::open(&path, flags, Mode::empty()).with_context(context)?;
        let tree = mount::clone_tree(dir.as_fd(), true).with_context(context)?;
        mount::attach(&tree, &dir).with_context(context)?;

        Ok(Self {
            container,
            linux,
            namespaces,
            root: Root::new(tree),
            pending_read_only: Vec::new(),
        })
    }

    /// Mounts what the spec lists, then fills `/dev`.
    pub fn mount_all(&mut self, worker: &impl Worker) -> Result<()> {
        let mut binds_dev = false;
        for (index, mount) in mounts(self.container).iter().enumerate() {
            let options = MountOptions::parse(mount)?;
            binds_dev |= options.is_bind() && is_dev(mount);
            self.mount(index, mount, &options, worker).with_context(|| describe(mount))?;
        }
        // mknod(2) would apply the umask to the devices' modes.
        let mask = rustix::process::umask(Mode::empty());
        if !binds_dev {
            dev::populate(&self.root, self.linux, self.namespaces.has(LinuxNamespaceType::User))?;
        }
        rustix::process::umask(mask);
        Ok(())
    }

    /// Makes the root the working directory, where `createContainer` hooks expect to be.
    pub fn chdir(&self) -> Result<()> {
        Ok(rustix::process::fchdir(&self.root)?)
    }

    /// Makes it the process's root, and unmounts the host's mounts from the namespace. See runc's
    /// `pivotRoot`.
    pub fn pivot_root(&self) -> Result<()> {
        let pivot = || {
            let old = rustix::fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
            rustix::process::fchdir(&self.root)?;
            // The old root is stacked on the new one, so the image needs no directory for it (NOTES
            // in pivot_root(2)).
            rustix::process::pivot_root(".", ".")?;
            rustix::process::fchdir(&old)?;
            // Were any of its mounts shared, unmounting them here would unmount them on the host.
            mount_change(".", Propagation::DOWNSTREAM | Propagation::REC)?;
            rustix::mount::unmount(".", UnmountFlags::DETACH)?;
            rustix::process::chdir("/")
        };
        pivot().context("pivot to the container's root")?;
        // These are set only now: pivot_root(2) refuses a shared root.
        let after_pivot = Propagation::SHARED | Propagation::UNBINDABLE;
        match root_propagation(self.linux)?.filter(|flags| flags.intersects(after_pivot)) {
            Some(flags) => mount_change("/", flags).context("set linux.rootfsPropagation"),
            None => Ok(()),
        }
    }

    /// Creates the working directory if the image does not have it.
    pub fn create_cwd(&self, cwd: &Path) -> Result<()> {
        let created = self
            .root
            .resolve(cwd)
            .and_then(|path| self.root.open_or_create(&path, InodeKind::Directory));
        created.map(drop).with_context(|| format!("create the working directory {cwd:?}"))
    }

    /// Bind-mounts init's terminal on `/dev/console`.
    pub fn bind_console(&self, terminal: &OwnedFd) -> Result<()> {
        let bind = || {
            let console = self.root.resolve(Path::new("/dev"))?.join("console");
            let target = self.root.open_or_create(&console, InodeKind::File)?;
            mount::attach(&mount::clone_tree(terminal.as_fd(), false)?, &target)
        };
        bind().context("mount the terminal on /dev/console")
    }

    /// Makes mounts and the root read-only, as runc's `finalizeRootfs` does, then applies
    /// `linux.readonlyPaths` and `linux.maskedPaths`.
    pub fn finalize(self) -> Result<()> {
        for (path, flags) in &self.pending_read_only {
            let remount = || {
                mount::remount(self.root.open_following(path, OFlags::empty())?.as_fd(), *flags, 0)
            };
            remount().with_context(|| format!("make the mount {path:?} read-only"))?;
        }
        if self.container.spec.root().as_ref().and_then(|root| root.readonly()) == Some(true) {
            mount::remount(self.root.as_fd(), libc::MS_RDONLY, 0)
                .context("make the root read-only")?;
        }
        restricted_paths::make_read_only(
            &self.root,
            self.linux.readonly_paths().as_deref().unwrap_or_default(),
        )?;
        restricted_paths::mask(&self.root, self.linux.masked_paths().as_deref().unwrap_or_default())
    }

    fn mount(
        &mut self,
        index: usize,
        spec: &'a Mount,
        options: &MountOptions,
        worker: &impl Worker,
    ) -> Result<()> {
        let kind = spec.typ().as_deref().unwrap_or_default();
        let destination = spec.destination();
        if options.is_bind() {
            let source = match mount::open_source(&source(self.container, spec)) {
                Err(Errno::ACCESS) => worker.open_source(index)?,
                opened => opened?,
            };
            return mount::bind(&self.root, &source, destination, options, |mount| {
                options.idmap.map_or(Ok(()), |_| worker.idmap(index, mount))
            });
        }
        if matches!(kind, "cgroup" | "cgroup2") {
            let namespaced = self.namespaces.has(LinuxNamespaceType::Cgroup);
            return cgroupfs::mount(
                &self.root,
                &self.container.cgroup_of_init(),
                namespaced,
                spec,
                options,
            );
        }
        let mut options = options.clone();
        // Mount points and device nodes have yet to be created in these.
        if (kind == "tmpfs" || is_dev(spec)) && options.is_read_only() {
            self.pending_read_only.push((destination, options.flags));
            options.flags &= !libc::MS_RDONLY;
        }
        let source = spec.source().as_deref().and_then(Path::to_str).unwrap_or_default();
        mount::mount_filesystem(&self.root, kind, source, destination, &options)
    }
}

fn is_dev(mount: &Mount) -> bool {
    Path::new("/").join(mount.destination()) == Path::new("/dev")
}

/// Keeps new mounts below `path` from propagating to the host, by making the mount that contains it
/// private or a slave. See runc's `rootfsParentMountPrivate`.
fn isolate_parent_mount(path: &Path, propagation: Option<Propagation>) -> Result<(), Errno> {
    let is_slave = propagation.is_some_and(|flags| flags.contains(Propagation::DOWNSTREAM));
    let flags = if is_slave { Propagation::DOWNSTREAM } else { Propagation::PRIVATE };
    // The kernel answers EINVAL for a directory that is not a mount point.
    let mut attempts = path.ancestors().map(|dir| mount_change(dir, flags));
    attempts.find(|result| *result != Err(Errno::INVAL)).unwrap_or(Err(Errno::INVAL))
}

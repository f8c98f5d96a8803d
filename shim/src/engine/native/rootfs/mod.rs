//! Building a container's view of the filesystem, inside its new mount namespace.
//!
//! The image is not trusted, and another container may be changing a shared volume meanwhile. So
//! every path is resolved beneath the root, and every mount is attached to a descriptor.

mod cgroupfs;
mod dev;
mod mount;
mod options;
mod protect;
mod root;

use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use oci_spec::runtime::{Linux, LinuxNamespaceType, Mount};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{MountPropagationFlags as Propagation, UnmountFlags, mount_change};

pub use self::dev::is_null_device;
pub use self::mount::new_filesystem;
use self::options::Flags;
pub use self::options::{MountOptions, root_propagation};
use self::root::{Kind, Root};
use super::namespaces::Namespaces;
use crate::engine::{Subject, rootfs_path};

/// A root filesystem under construction. Its methods are called in the order they stand in.
pub struct Rootfs<'a> {
    subject: &'a Subject,
    linux: &'a Linux,
    namespaces: &'a Namespaces,
    root: Root,
    /// Mounts that become read-only once nothing more has to be created in them, with their flags.
    pending_read_only: Vec<(&'a Path, Flags)>,
}

impl<'a> Rootfs<'a> {
    /// Cuts the namespace's mounts off from the host's, and makes the root a mount of its own.
    pub fn bind(
        subject: &'a Subject,
        linux: &'a Linux,
        namespaces: &'a Namespaces,
    ) -> Result<Self> {
        let path = rootfs_path(&subject.bundle, &subject.spec)?;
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
            subject,
            linux,
            namespaces,
            root: Root::new(tree),
            pending_read_only: Vec::new(),
        })
    }

    /// Mounts what the spec lists, then fills `/dev`. `ask_host` opens the source of a mount, by
    /// its index, where the root of a user namespace may not.
    pub fn populate(&mut self, ask_host: impl Fn(usize) -> Result<OwnedFd>) -> Result<()> {
        let mut binds_dev = false;
        for (index, mount) in mounts(self.subject).iter().enumerate() {
            let options = MountOptions::parse(mount)?;
            binds_dev |= options.is_bind() && is_dev(mount);
            self.mount(mount, &options, || ask_host(index)).with_context(|| {
                let source = mount.source().as_deref().unwrap_or(Path::new(""));
                format!("mount {source:?} on {:?}", mount.destination())
            })?;
        }
        // Device nodes get exactly their mode.
        let mask = rustix::process::umask(Mode::empty());
        if !binds_dev {
            dev::populate(&self.root, self.linux, self.namespaces.has(LinuxNamespaceType::User))?;
        }
        rustix::process::umask(mask);
        Ok(())
    }

    /// Makes the root the working directory, where `createContainer` hooks expect to be.
    pub fn enter_dir(&self) -> Result<()> {
        Ok(rustix::process::fchdir(&self.root)?)
    }

    /// Makes it the process's root, and drops the host's mounts from the namespace.
    pub fn pivot(&self) -> Result<()> {
        let pivot = || {
            let old = rustix::fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
            rustix::process::fchdir(&self.root)?;
            // The old root ends up stacked on the new one, so the image needs no directory for it.
            rustix::process::pivot_root(".", ".")?;
            rustix::process::fchdir(&old)?;
            // Were any of its mounts shared, unmounting them here would unmount them on the host.
            mount_change(".", Propagation::DOWNSTREAM | Propagation::REC)?;
            rustix::mount::unmount(".", UnmountFlags::DETACH)?;
            rustix::process::chdir("/")
        };
        pivot().context("pivot to the container's root")?;
        // pivot_root needed the root unshared.
        let late = Propagation::SHARED | Propagation::UNBINDABLE;
        match root_propagation(self.linux)?.filter(|flags| flags.intersects(late)) {
            Some(flags) => mount_change("/", flags).context("set linux.rootfsPropagation"),
            None => Ok(()),
        }
    }

    /// Creates the working directory if the image lacks it.
    pub fn make_cwd(&self, cwd: &Path) -> Result<()> {
        let made = self.root.resolve(cwd).and_then(|path| self.root.ensure(&path, Kind::Directory));
        made.map(drop).with_context(|| format!("create the working directory {cwd:?}"))
    }

    /// Makes init's terminal `/dev/console` too.
    pub fn bind_console(&self, terminal: &OwnedFd) -> Result<()> {
        let bind = || {
            let console = self.root.resolve(Path::new("/dev"))?.join("console");
            let target = self.root.ensure(&console, Kind::File)?;
            mount::attach(&mount::clone_tree(terminal.as_fd(), false)?, &target)
        };
        bind().context("mount the terminal on /dev/console")
    }

    /// Makes read-only and masks what the spec says.
    pub fn seal(self) -> Result<()> {
        for (path, flags) in &self.pending_read_only {
            let remount =
                || mount::remount(self.root.follow(path, OFlags::empty())?.as_fd(), *flags, 0);
            remount().with_context(|| format!("make the mount {path:?} read-only"))?;
        }
        if self.subject.spec.root().as_ref().and_then(|root| root.readonly()) == Some(true) {
            mount::remount(self.root.as_fd(), libc::MS_RDONLY, 0)
                .context("make the root read-only")?;
        }
        protect::make_read_only(
            &self.root,
            self.linux.readonly_paths().as_deref().unwrap_or_default(),
        )?;
        protect::mask(&self.root, self.linux.masked_paths().as_deref().unwrap_or_default())
    }

    fn mount(
        &mut self,
        spec: &'a Mount,
        options: &MountOptions,
        ask_host: impl FnOnce() -> Result<OwnedFd>,
    ) -> Result<()> {
        let kind = spec.typ().as_deref().unwrap_or_default();
        let destination = spec.destination();
        if options.is_bind() {
            let source = match mount::open_source(&source(self.subject, spec)) {
                Err(Errno::ACCESS) => ask_host()?,
                opened => opened?,
            };
            return mount::bind(&self.root, &source, destination, options);
        }
        if matches!(kind, "cgroup" | "cgroup2") {
            let namespaced = self.namespaces.has(LinuxNamespaceType::Cgroup);
            return cgroupfs::mount(&self.root, &self.subject.cgroup, namespaced, spec, options);
        }
        let mut options = options.clone();
        // Mount points and device nodes have yet to be created in these.
        if (kind == "tmpfs" || is_dev(spec)) && options.is_read_only() {
            self.pending_read_only.push((destination, options.flags));
            options.flags &= !libc::MS_RDONLY;
        }
        let source = spec.source().as_deref().and_then(Path::to_str).unwrap_or_default();
        mount::filesystem(&self.root, kind, source, destination, &options)
    }
}

/// From the host, opens the source of a mount as init, which is process `pid`, sees it.
pub fn open_source_for(subject: &Subject, pid: u32, index: usize) -> Result<OwnedFd, Errno> {
    mount::open_for(pid, &source(subject, mounts(subject).get(index).ok_or(Errno::INVAL)?))
}

fn mounts(subject: &Subject) -> &[Mount] {
    subject.spec.mounts().as_deref().unwrap_or_default()
}

/// The source of a bind mount, which may be relative to the bundle.
fn source(subject: &Subject, mount: &Mount) -> PathBuf {
    subject.bundle.dir().join(mount.source().as_deref().unwrap_or(Path::new("")))
}

fn is_dev(mount: &Mount) -> bool {
    Path::new("/").join(mount.destination()) == Path::new("/dev")
}

/// Keeps the mounts that follow from reaching the host through the mount that holds `path`.
fn isolate_parent_mount(path: &Path, propagation: Option<Propagation>) -> Result<(), Errno> {
    let follows_host = propagation.is_some_and(|flags| flags.contains(Propagation::DOWNSTREAM));
    let flags = if follows_host { Propagation::DOWNSTREAM } else { Propagation::PRIVATE };
    // The kernel answers EINVAL for a directory that is not a mount point.
    let mut attempts = path.ancestors().map(|dir| mount_change(dir, flags));
    attempts.find(|result| *result != Err(Errno::INVAL)).unwrap_or(Err(Errno::INVAL))
}

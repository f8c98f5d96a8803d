//! Setting up a container's root filesystem, inside its new mount namespace. This corresponds to
//! runc's `libcontainer/rootfs_linux.go`.
//!
//! The image is not trusted, and another container may be changing a shared volume meanwhile. So
//! every path is resolved inside the root, and every mount is attached to a file descriptor.

mod cgroupfs;
mod dev;
mod mount;
mod options;
mod restricted_paths;
mod root;
mod setup;
mod sources;

pub use self::dev::is_null_device;
pub use self::mount::new_filesystem;
pub use self::options::{MountOptions, root_propagation};
pub use self::setup::Rootfs;
pub use self::sources::{Worker, idmap_mount, open_mount_source, own_mappings};

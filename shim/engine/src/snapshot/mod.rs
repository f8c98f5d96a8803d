//! The snapshotter's mounts, which make up a container's root filesystem on the host.

mod idmapped;
mod mount;

pub use self::mount::{Mount, mount, unmount};

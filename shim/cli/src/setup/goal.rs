//! What `berth setup` is asked to do, whichever the container manager.

/// The name of berth's handler in containerd, and of its runtime in Docker.
pub const NAME: &str = "berth";

/// The change to make to a container manager's configuration.
#[derive(Clone, Copy, PartialEq)]
pub enum Goal {
    Add { default: bool },
    Remove,
}

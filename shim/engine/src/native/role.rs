//! The two kinds of process that an engine creates.

/// Whether a process is the container's first, or is added to a running container.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Init,
    Exec,
}

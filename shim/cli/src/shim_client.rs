//! How the tool reaches the shims, without depending on their protocol.

use std::io;

use berth_config::request::Resize;

/// Calls the shims over their sockets. The `berth` crate, which owns the protocol, implements this.
pub trait ShimClient: Sync {
    /// Returns each container's counters as JSON, in order; `None` if its shim did not respond in
    /// time.
    fn counters(&self, shims: &[ShimAddress]) -> io::Result<Vec<Option<Vec<u8>>>>;

    /// Has a shim change the reservation of a container.
    fn resize(&self, shim: &ShimAddress, keys: &Resize) -> io::Result<()>;
}

/// A container, and the socket of its shim.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct ShimAddress {
    /// The content of the bundle's `address` file.
    pub address: String,
    /// The container's id.
    pub id: String,
}

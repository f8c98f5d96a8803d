//! The systemd driver: a container's cgroup as a transient scope, managed over D-Bus.
//!
//! systemd.resource-control(5) describes the properties, and org.freedesktop.systemd1(5) the calls.

mod bus;
mod message;
pub mod properties;
mod scope;

pub use self::bus::SystemdError;
pub use self::message::{Property, Value};
pub use self::scope::{Scope, ScopeStart, Systemd};

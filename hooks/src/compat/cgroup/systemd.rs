//! A container's cgroup as a transient scope of systemd's.

use berth_cgroups::ScopeStart;
pub use berth_cgroups::unit::{Property, Value};

pub use crate::compat::error::BusError;

#[deprecated(note = "use berth_cgroups::ScopeStart")]
#[derive(Debug, Clone)]
pub struct Opening {
    pub pid: u32,
    pub properties: Vec<Property>,
}

impl Opening {
    pub(crate) fn to_current(&self) -> ScopeStart {
        ScopeStart::new(self.pid, self.properties.clone())
    }
}

#[deprecated(note = "berth_cgroups::Cgroup sets a scope's properties along with its limits")]
#[derive(Debug, Clone, Copy)]
pub struct Scope<'a>(pub(super) berth_cgroups::unit::Scope<'a>);

impl Scope<'_> {
    /// Sets properties until the scope ends.
    pub fn set(self, properties: &[Property]) -> Result<(), BusError> {
        self.0.set(properties).map_err(BusError::from_current)
    }
}

//! The plugin's view of the node, which is read afresh each time: the plugin keeps no state.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use berth_cgroups::Layout;
use berth_config::settings::{Settings, Source};
use berth_ledger::grants;

use super::kubelet::Kubelet;

pub struct Node {
    pub source: Source,
    pub layout: Layout,
    pub kubelet: Kubelet,
}

/// What the plugin offers.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Offer {
    Ids(BTreeSet<u32>),
    /// kubelet chooses CPUs itself, and would not know of berth's.
    NothingUnderStaticPolicy,
}

impl Node {
    /// Brings the grants in line with kubelet's record of them, as far as that can be read.
    pub fn follow_kubelet(&self) -> Result<()> {
        let (settings, allocations) = (Settings::load(&self.source)?, self.kubelet.allocations());
        let known = allocations.as_ref().ok().and_then(Option::as_deref);
        grants::follow_kubelet(&settings.state_dir, &self.layout, known)?;
        allocations.map(drop)
    }

    pub fn offer(&self) -> Result<Offer> {
        Ok(match self.kubelet.has_static_policy()? {
            true => Offer::NothingUnderStaticPolicy,
            false => Offer::Ids(grants::offer(&Settings::load(&self.source)?, &self.layout)?),
        })
    }

    /// Returns the file to mount in the container.
    pub fn grant(&self, ids: BTreeSet<u32>) -> Result<PathBuf> {
        ensure!(!self.kubelet.has_static_policy()?, "{}", Offer::NothingUnderStaticPolicy);
        Ok(grants::grant(&Settings::load(&self.source)?, &self.layout, ids)?)
    }
}

impl std::fmt::Display for Offer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Ids(ids) => write!(f, "offering {}", crate::output::text::count(ids.len(), "CPU")),
            Self::NothingUnderStaticPolicy => f.write_str(
                "offering no CPUs: kubelet's CPU manager has the static policy, and berth adopts the CPUs that it chooses",
            ),
        }
    }
}

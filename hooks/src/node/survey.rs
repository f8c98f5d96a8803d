//! Looking at the node without changing it.

use std::path::Path;
use std::rc::Rc;

use berth_config::CpuSet;

use super::Node;
use crate::Error;
use crate::cgroup::Layout;
use crate::ledger::{Claim, Corrupt, Ledger};

/// The ledger as it was at one moment. It takes no lock, so it can meet a change halfway, and it
/// answers even while a change hangs.
#[derive(Debug)]
pub struct Survey<'a> {
    node: Node<'a>,
    dead: Vec<Claim>,
}

impl<'a> Survey<'a> {
    /// Reads the ledger under `state_dir`.
    pub fn take(state_dir: &Path, layout: &'a Layout) -> Result<Self, Error> {
        let (node, dead) = Node::read(Ledger::unlocked(state_dir), layout)?;
        node.pool.replace(Some(Rc::new(node.read_pool()?.0)));
        Ok(Self { node, dead })
    }

    /// Every live claim.
    pub fn claims(&self) -> Result<Vec<Claim>, Error> {
        self.node.claims()
    }

    /// The reservations that have died, and whose CPUs nobody has given back yet.
    pub fn unreleased(&self) -> &[Claim] {
        &self.dead
    }

    /// The records that cannot be read, each with the CPUs that it is taken to hold.
    pub fn unreadable(&self) -> Result<Vec<(Corrupt, CpuSet)>, Error> {
        let pooled = self.node.pool()?.corrupt.clone();
        let pooled = pooled.into_iter().map(|corrupt| (corrupt, CpuSet::default()));
        Ok(self.node.corrupt.iter().cloned().chain(pooled).collect())
    }

    /// The CPUs that a container should be on.
    pub fn due(&self, claim: &Claim) -> Result<CpuSet, Error> {
        self.node.due(claim)
    }

    /// The pid of a container's shim, if it has one that lives.
    pub fn shim_of(&self, claim: &Claim) -> Option<u32> {
        self.node.shim_of(&claim.bundle)
    }

    pub(crate) fn node(&self) -> &Node<'a> {
        &self.node
    }
}

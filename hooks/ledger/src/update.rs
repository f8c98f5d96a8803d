//! The cpuset and the memory nodes that a container manager sends for a running container.

use std::path::Path;

use berth_config::request::Reservation;
use berth_config::settings::Cores;
use berth_config::{CgroupPath, CpuSet};
use berth_placement::{
    Class, Constraints, CpuRequest, Locality, Reason, Refusal, Topology, allocate,
};

use crate::claim::{Claim, Terms};
use crate::error::Error;
use crate::ledger::Ledger;
use crate::pod::SHARES_PER_CPU;
use crate::{decision, pool};

impl Ledger<'_> {
    /// Gives a running container the cpuset of an update. An adopted reservation moves to it, and
    /// one that an annotation asked for refuses any that is new. `shares` are the update's, if it
    /// has any.
    pub fn update_cpuset(
        &mut self,
        cgroup: &CgroupPath,
        bundle: &Path,
        to: CpuSet,
        shares: Option<u64>,
    ) -> Result<(), Error> {
        let claim = self.claim(cgroup, bundle)?;
        let Terms { adopted, node, idle, in_pod, bound, .. } = &claim.terms;
        // kubelet's static policy gives a container exactly as many exclusive CPUs as it requests.
        let requested = shares.filter(|&shares| shares > 0).map(|shares| shares / SHARES_PER_CPU);
        let is_exclusive = !in_pod || to.len() as u64 == requested.unwrap_or(bound.len() as u64);
        // Other CPUs may not satisfy `berth.numa` or `berth.smt`, so a claim that has those stays.
        if adopted.is_none() || !is_exclusive || node.is_some() || !idle.is_empty() {
            return self.update_pinned(cgroup, bundle, to);
        } else if claim.own_cpus() == to {
            return self.evict_for(&claim).and_then(|()| self.reconcile_cpuset(&claim));
        }

        let others = pool::placed_containers(&self.claims, |it| !claim.has_same_allocator(it))?;
        let request = CpuRequest {
            reservation: Some(Reservation::Exact(to.clone())),
            pinned: None,
            within: self.claims.cpus_below_parent(cgroup)?,
        };
        let mut constraints = Constraints::default();
        constraints.is_adopted = true;
        let (topology, flat) = (Topology::read()?, Locality::default());
        allocate(&topology, &flat, &Cores::default(), &others, &request, &constraints)?;
        let mut moved = claim.clone();
        (moved.placement.cpus, moved.terms.bound) = (to.clone(), to);
        self.move_container(&claim, &moved)
    }

    /// [`update_cpuset`](Self::update_cpuset), except that it moves no reservation.
    pub fn update_pinned(
        &mut self,
        cgroup: &CgroupPath,
        bundle: &Path,
        to: CpuSet,
    ) -> Result<(), Error> {
        let claim = self.claim(cgroup, bundle)?;
        let (own, Terms { bound, in_pod, .. }) = (claim.own_cpus(), &claim.terms);
        match claim.placement.class {
            // kubelet sends its whole shared pool with each update. If that includes the reserved
            // CPUs, berth ignores it.
            Class::Reserved if to == own || to == *bound || (*in_pod && own.is_subset(&to)) => {
                Ok(())
            }
            Class::Reserved => Err(Refusal::from(Reason::Immovable { own, to }).into()),
            // An earlier attempt may have failed after it was recorded.
            Class::Pinned if own == to => self.update_claim(&claim),
            Class::Pinned | Class::Shared => {
                let within = self.claims.cpus_below_parent(cgroup)?;
                let pinned = Some(self.claims.fit_to_parent(to, &within)?);
                let request = CpuRequest { reservation: None, pinned, within };
                // No setting applies to a pinned set.
                let placement = decision::share(&self.claims, &Cores::default(), &request, None)?;
                let terms = Terms { managed: None, ..claim.terms };
                self.update_claim(&Claim { placement, terms, ..claim })
            }
        }
    }
}

impl Claim {
    /// Whether the memory nodes of an update are to be applied. A container whose memory is bound
    /// keeps its node, and refuses a set that leaves it out.
    pub fn accepts_mems(&self, to: &CpuSet) -> Result<bool, Error> {
        match self.terms.node {
            None => Ok(true),
            Some(node) if to.contains(node) => Ok(false),
            Some(node) => Err(Refusal::from(Reason::MemoryIsBound { node, to: to.clone() }).into()),
        }
    }
}

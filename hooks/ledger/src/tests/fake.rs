//! A host in memory. Each effect computes its changes as it does on a real host, and applies them here.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use berth_cgroups::{Layout, Systemd, SystemdError};
use berth_config::{CgroupPath, CpuSet};

use crate::claim::Claim;
use crate::claims::Claims;
use crate::copied_claim::CopiedClaim;
use crate::crash;
use crate::discovery::Found;
use crate::effects::claim_copy::ClaimCopy;
use crate::effects::container_cgroup::{CgroupState, ContainerCgroup};
use crate::effects::neighbour_cpusets::{Cpuset, NeighbourCpusets};
use crate::effects::partition::{Partition, PartitionState};
use crate::effects::shim_affinity::{Affinity, ShimAffinity};
use crate::effects::{CpusetWriter, DeferredCpusets, Effect, EffectList, Effects, Released};
use crate::error::Error;
use crate::host::Host;

pub fn online() -> CpuSet {
    (0..8).collect()
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct FakeCgroup {
    pub cpus: CpuSet,
    pub partition: CpuSet,
    pub is_populated: bool,
    pub copied_claim: Option<Claim>,
}

#[derive(Debug, Default)]
pub struct FakeHost {
    /// By the last component of their paths.
    pub cgroups: RefCell<BTreeMap<String, FakeCgroup>>,
    /// The CPUs that the one shim has been moved off.
    pub shim_avoids: RefCell<CpuSet>,
    /// The container whose create or move is running, and so keeps its claim alive.
    pub creating: RefCell<Option<String>>,
    /// How many changes succeed before one fails.
    pub fails_after: Cell<Option<usize>>,
    /// Whether every change of a cpuset goes through systemd, and so is deferred.
    pub has_systemd: Cell<bool>,
    deferred: RefCell<BTreeSet<CgroupPath>>,
    /// `Some` while systemd is frozen, with the calls that have timed out and that it has yet to run.
    late_calls: RefCell<Option<Vec<(CgroupPath, CpuSet)>>>,
}

impl FakeHost {
    pub fn effects<'a>(&'a self, layout: &'a Layout) -> Effects<'a> {
        let writer = Rc::new(CpusetWriter::new(layout));
        let neighbours = Fake(self, NeighbourCpusets(Rc::clone(&writer)), Self::set_neighbour);
        let shims = Fake(self, ShimAffinity, Self::set_shim);
        let container = Fake(self, ContainerCgroup(writer), Self::set_cgroup);
        let copy = Fake(self, ClaimCopy(layout), Self::copy_claim);
        let partition = Fake(self, Partition(layout), Self::set_partition);
        // What a process had only noted in its memory is lost with it.
        self.deferred.take();
        Effects {
            evictions: EffectList::default().with(neighbours).with(shims),
            container: EffectList::default().with(container),
            isolation: EffectList::default().with(copy).with(partition),
            deferred: Rc::new(self),
        }
    }

    pub fn freeze_systemd(&self) {
        self.late_calls.borrow_mut().get_or_insert_default();
    }

    pub fn thaw_systemd(&self) {
        for (cgroup, cpus) in self.late_calls.take().into_iter().flatten() {
            self.change(&cgroup, |it| it.cpus = cpus);
        }
    }

    pub fn get(&self, cgroup: &CgroupPath) -> Option<FakeCgroup> {
        self.cgroups.borrow().get(cgroup.leaf()).cloned()
    }

    /// As on a real host, a cgroup that does not exist needs no change.
    pub fn change(&self, cgroup: &CgroupPath, change: impl FnOnce(&mut FakeCgroup)) {
        self.cgroups.borrow_mut().get_mut(cgroup.leaf()).map(change);
    }

    fn set_neighbour(&self, change: &Cpuset) {
        self.set_cpus(&change.claim.cgroup, &change.cpus);
    }

    fn set_cpus(&self, cgroup: &CgroupPath, cpus: &CpuSet) {
        if !self.has_systemd.get() {
            self.change(cgroup, |it| it.cpus = cpus.clone());
        } else if self.get(cgroup).is_some_and(|it| it.cpus != *cpus) {
            self.deferred.borrow_mut().insert(cgroup.clone());
        }
    }

    fn copy_claim(&self, CopiedClaim { claim, .. }: &CopiedClaim) {
        self.change(&claim.cgroup, |it| it.copied_claim = Some(claim.clone()));
    }

    fn set_shim(&self, change: &Affinity) {
        self.shim_avoids.replace(change.reserved.clone());
    }

    fn set_cgroup(&self, change: &CgroupState) {
        match change {
            CgroupState::Cpuset { claim, cpus } => self.set_cpus(&claim.cgroup, cpus),
            CgroupState::Vacated { .. } => {}
            CgroupState::Absent { cgroup, .. } => {
                drop(self.cgroups.borrow_mut().remove(cgroup.leaf()))
            }
        }
    }

    fn set_partition(&self, change: &PartitionState) {
        match change {
            PartitionState::Present { cgroup, own, .. } => {
                self.change(cgroup, |it| it.partition = own.clone())
            }
            PartitionState::Absent { cgroup, .. } => {
                self.change(cgroup, |it| it.partition = CpuSet::default())
            }
        }
    }
}

/// A real effect whose `apply` is replaced.
struct Fake<'a, E: Effect>(&'a FakeHost, E, fn(&FakeHost, &E::Change));

impl<E: Effect> Effect for Fake<'_, E> {
    type Change = E::Change;

    fn desired(&self, claims: &Claims<'_>, claim: &Claim) -> Result<Vec<E::Change>, Error> {
        self.1.desired(claims, claim)
    }

    fn restored(
        &self,
        claims: &Claims<'_>,
        released: &[Released],
    ) -> Result<Vec<E::Change>, Error> {
        self.1.restored(claims, released)
    }

    fn apply(&self, change: &E::Change) -> Result<(), Error> {
        let Self(host, _, apply) = self;
        match host.fails_after.take() {
            Some(0) => return Err(berth_cgroups::Error::NoCpuset(CgroupPath::root()).into()),
            left => host.fails_after.set(left.map(|left| left - 1)),
        }
        apply(host, change);
        crash::point();
        Ok(())
    }
}

impl DeferredCpusets for &FakeHost {
    fn take(&self) -> BTreeSet<CgroupPath> {
        self.deferred.take()
    }

    fn write(
        &self,
        claim: &Claim,
        cpus: &CpuSet,
        _: &mut Systemd,
        timeout: Duration,
    ) -> Result<(), Error> {
        if let Some(calls) = &mut *self.late_calls.borrow_mut() {
            calls.push((claim.cgroup.clone(), cpus.clone()));
            return Err(berth_cgroups::Error::from(SystemdError::Timeout(timeout)).into());
        }
        self.change(&claim.cgroup, |it| it.cpus = cpus.clone());
        crash::point();
        Ok(())
    }
}

impl Host for FakeHost {
    fn online_cpus(&self) -> Result<CpuSet, Error> {
        Ok(online())
    }

    fn isolated_cpus(&self) -> Result<CpuSet, Error> {
        Ok(CpuSet::default())
    }

    fn is_alive(&self, claim: &Claim) -> Result<bool, Error> {
        Ok(self.is_populated(&claim.cgroup)? || self.creating.borrow().as_ref() == Some(&claim.id))
    }

    fn exists(&self, cgroup: &CgroupPath) -> bool {
        self.get(cgroup).is_some()
    }

    fn is_populated(&self, cgroup: &CgroupPath) -> Result<bool, Error> {
        Ok(self.get(cgroup).is_some_and(|it| it.is_populated))
    }

    fn has_children(&self, _: &CgroupPath) -> bool {
        false
    }

    fn search(&self, visit: &mut dyn FnMut(&CgroupPath) -> bool) -> Result<(), Error> {
        let ids = Vec::from_iter(self.cgroups.borrow().keys().cloned());
        ids.iter().for_each(|id| _ = visit(&CgroupPath::root().join(id).unwrap()));
        Ok(())
    }

    fn discover(&self, _: &Path) -> Result<Vec<Found>, Error> {
        let claims = self.cgroups.borrow().clone().into_values().filter_map(|it| it.copied_claim);
        Ok(claims.map(|claim| Found { claim, shim: None }).collect())
    }

    fn effective_cpus(&self, cgroup: &CgroupPath) -> Result<CpuSet, Error> {
        Ok(self.get(cgroup).map_or_else(online, |it| it.cpus))
    }

    fn cpus_of_parent(&self, _: &CgroupPath) -> Result<CpuSet, Error> {
        Ok(online())
    }

    fn allowed_by_manager(&self, claim: &Claim) -> Result<CpuSet, Error> {
        Ok(claim.placement.cpus.clone())
    }

    fn request_of_pod(&self, _: &CgroupPath) -> Option<usize> {
        None
    }

    fn allowed_by_ancestors(&self, _: &CgroupPath, cpus: CpuSet) -> Result<CpuSet, Error> {
        Ok(cpus)
    }

    fn partition_cpus(&self, cgroup: &CgroupPath) -> Result<CpuSet, Error> {
        Ok(self.get(cgroup).unwrap_or_default().partition)
    }
}

//! A host in memory. Each effect computes its changes as it does on a real host, and applies them here.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use berth_cgroups::Layout;
use berth_config::{CgroupPath, CpuSet};

use crate::claim::Claim;
use crate::claims::Claims;
use crate::crash;
use crate::effects::container_cgroup::{CgroupState, ContainerCgroup};
use crate::effects::neighbour_cpusets::{Cpuset, NeighbourCpusets};
use crate::effects::partition::{Partition, PartitionState};
use crate::effects::shim_affinity::{Affinity, ShimAffinity};
use crate::effects::{Effect, EffectList, Effects, Released};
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
}

#[derive(Debug, Default)]
pub struct FakeHost {
    /// By the last component of their paths.
    pub cgroups: RefCell<BTreeMap<String, FakeCgroup>>,
    /// The CPUs that the one shim has been moved off.
    pub shim_avoids: RefCell<CpuSet>,
    /// The container whose create is running, and so keeps its claim alive.
    pub creating: RefCell<Option<String>>,
    /// How many changes succeed before one fails.
    pub fails_after: Cell<Option<usize>>,
}

impl FakeHost {
    pub fn effects<'a>(&'a self, layout: &'a Layout) -> Effects<'a> {
        let neighbours = Fake(self, NeighbourCpusets(layout), Self::set_neighbour);
        Effects {
            evictions: EffectList::default().with(neighbours).with(Fake(
                self,
                ShimAffinity,
                Self::set_shim,
            )),
            container: EffectList::default().with(Fake(
                self,
                ContainerCgroup(layout),
                Self::set_cgroup,
            )),
            isolation: EffectList::default().with(Fake(
                self,
                Partition(layout),
                Self::set_partition,
            )),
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
        self.change(&change.cgroup, |it| it.cpus = change.cpus.clone());
    }

    fn set_shim(&self, change: &Affinity) {
        self.shim_avoids.replace(change.reserved.clone());
    }

    fn set_cgroup(&self, change: &CgroupState) {
        match change {
            CgroupState::Cpuset { cgroup, cpus, .. } => {
                self.change(cgroup, |it| it.cpus = cpus.clone())
            }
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

    fn subtree(&self, cgroup: &CgroupPath) -> Result<Vec<CgroupPath>, Error> {
        let all = Vec::from_iter(
            self.cgroups.borrow().keys().map(|id| CgroupPath::root().join(id).unwrap()),
        );
        Ok(all.into_iter().filter(|path| path.is_within(cgroup)).collect())
    }

    fn effective_cpus(&self, cgroup: &CgroupPath) -> Result<CpuSet, Error> {
        Ok(self.get(cgroup).map_or_else(online, |it| it.cpus))
    }

    fn cpus_of_parent(&self, _: &CgroupPath) -> Result<CpuSet, Error> {
        Ok(online())
    }

    fn allowed_by_ancestors(&self, _: &CgroupPath, cpus: CpuSet) -> Result<CpuSet, Error> {
        Ok(cpus)
    }

    fn partition_cpus(&self, cgroup: &CgroupPath) -> Result<CpuSet, Error> {
        Ok(self.get(cgroup).unwrap_or_default().partition)
    }
}

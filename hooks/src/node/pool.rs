//! Keeping the unreserved containers on what the reservations leave them.

use std::collections::btree_map::{BTreeMap, Entry};
use std::rc::Rc;

use berth_config::{CgroupPath, CpuSet};

use super::Node;
use crate::cgroup::Layout;
use crate::cgroup::systemd::Manager;
use crate::ledger::{Claim, Corrupt, Shelf};
use crate::messages::chain;
use crate::placement::{Class, Tenant};
use crate::{Error, Topology};

/// The pinned and shared containers.
#[derive(Debug, Default)]
pub(super) struct Pool {
    pub live: Vec<Claim>,
    pub corrupt: Vec<Corrupt>,
}

impl Pool {
    /// Whether the record of `cgroup` may be among these.
    pub fn mentions(&self, cgroup: &CgroupPath) -> bool {
        !self.corrupt.is_empty() || self.live.iter().any(|claim| claim.cgroup == *cgroup)
    }
}

/// The CPUs that are online and not reserved.
struct Left<'a> {
    layout: &'a Layout,
    cpus: CpuSet,
    /// The part of them below each parent, which may have been narrowed since a create.
    by_parent: BTreeMap<String, CpuSet>,
}

impl<'a> Left<'a> {
    fn new(node: &Node<'a>) -> Result<Self, Error> {
        let cpus = &Topology::online()? - &node.reserved();
        Ok(Self { layout: node.layout, cpus, by_parent: BTreeMap::new() })
    }

    fn of(&mut self, claim: &Claim) -> Result<CpuSet, Error> {
        let parent = claim.cgroup.parent().map(|path| path.to_string()).unwrap_or_default();
        let below = match self.by_parent.entry(parent) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                new.insert(self.layout.cgroup(claim.cgroup.clone()).permitted(self.cpus.clone())?)
            }
        };
        Ok(&claim.placement.cpus & below)
    }
}

impl Node<'_> {
    /// Removes the records of the dead on the way.
    pub(super) fn pool(&self) -> Result<Rc<Pool>, Error> {
        if let Some(pool) = &*self.pool.borrow() {
            return Ok(Rc::clone(pool));
        }
        let (pool, dead) = self.read_pool()?;
        dead.iter().try_for_each(|claim| self.bury(claim))?;
        Ok(Rc::clone(self.pool.borrow_mut().insert(Rc::new(pool))))
    }

    /// Also returns the claims of the dead.
    pub(super) fn read_pool(&self) -> Result<(Pool, Vec<Claim>), Error> {
        let (mut pool, mut dead) = (Pool::default(), Vec::new());
        for entry in self.ledger.claims(Shelf::Pooled)? {
            match entry {
                Ok(claim) if self.is_alive(&claim)? => pool.live.push(claim),
                Ok(claim) => dead.push(claim),
                Err(corrupt) => pool.corrupt.push(corrupt),
            }
        }
        Ok((pool, dead))
    }

    /// The pool as placement sees it: each container with the CPUs that it is on now.
    pub(super) fn neighbours(&self, pool: &Pool) -> Result<Vec<Tenant>, Error> {
        let mut left = Left::new(self)?;
        let describe = |claim: &Claim| {
            let (mut tenant, cpus) = (claim.tenant(), left.of(claim)?);
            tenant.placement.cpus = if cpus.is_empty() { self.refuge(claim)? } else { cpus };
            Ok(tenant)
        };
        pool.live.iter().map(describe).collect()
    }

    /// The CPUs that a container should be on now.
    pub(super) fn due(&self, claim: &Claim) -> Result<CpuSet, Error> {
        match claim.placement.class {
            Class::Reserved => Ok(claim.own_cpus()),
            Class::Pinned | Class::Shared => self.share_of(claim, &mut Left::new(self)?),
        }
    }

    /// Clears the reserved CPUs, or fails.
    pub(super) fn shrink_pool(&self) -> Result<(), Error> {
        self.fit_pool(&CpuSet::default(), |_, error| Err(error))
    }

    /// One container that cannot be moved back must not keep the CPUs from everybody.
    pub(super) fn regrow_pool(&self, returning: &CpuSet) -> Result<(), Error> {
        self.fit_pool(returning, |who, error| {
            log::warn!("{who} did not regain CPUs: {}", chain(&error));
            Ok(())
        })
    }

    fn fit_pool(
        &self,
        returning: &CpuSet,
        on_failure: impl Fn(&str, Error) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let (mut left, mut manager) = (Left::new(self)?, Manager::default());
        for claim in &self.pool()?.live {
            let cpus = self.share_of(claim, &mut left);
            let moved =
                cpus.and_then(|it| self.cgroup(claim).move_to(&it, returning, &mut manager));
            moved.or_else(|error| on_failure(&claim.tenant().name, error))?;
        }
        self.move_shims(&self.reserved()).or_else(|error| on_failure("the shims", error))
    }

    /// What an unreserved container gets.
    fn share_of(&self, claim: &Claim, left: &mut Left<'_>) -> Result<CpuSet, Error> {
        let cpus = left.of(claim)?;
        if !cpus.is_empty() {
            return Ok(cpus);
        }
        let (refuge, Tenant { name, placement }) = (self.refuge(claim)?, claim.tenant());
        log::warn!(
            "{name} falls back to CPUs {refuge}: {} are reserved or offline",
            placement.cpus
        );
        Ok(refuge)
    }

    /// Where a container goes that an adoption, or CPUs going offline, has left with nothing: the
    /// system's CPUs, or else any that nobody holds. If every one is held, it has to intrude.
    fn refuge(&self, claim: &Claim) -> Result<CpuSet, Error> {
        let topology = Topology::read_outline()?;
        let within = &self.cgroup(claim).cpus_of_parent()? & &topology.online;
        let system: CpuSet =
            self.owners.iter().filter_map(|owner| owner.terms.adopted.as_ref()).sum();
        let unheld = &within - &self.reserved();
        let choices = [&unheld & &system, &unheld - &topology.isolated, unheld, &within & &system];
        Ok(choices.into_iter().find(|cpus| !cpus.is_empty()).unwrap_or(within))
    }
}

//! The CPUs that each container should have: its own, or what the reservations leave it.

use std::collections::btree_map::{BTreeMap, Entry};

use berth_config::CpuSet;
use berth_placement::PlacedContainer;

use crate::claim::Claim;
use crate::claims::Claims;
use crate::error::Error;

/// The CPUs that are online and not reserved.
pub struct SharedPool<'a> {
    claims: &'a Claims<'a>,
    cpus: CpuSet,
    /// The part of them that each parent cgroup allows. A parent can be narrowed after a create.
    by_parent: BTreeMap<String, CpuSet>,
}

impl<'a> SharedPool<'a> {
    pub fn new(claims: &'a Claims<'a>) -> Result<Self, Error> {
        let cpus = &claims.host.online_cpus()? - &claims.reserved_cpus();
        Ok(Self { claims, cpus, by_parent: BTreeMap::new() })
    }

    /// The CPUs that an unreserved container should have now.
    pub fn desired_cpus(&mut self, claim: &Claim) -> Result<CpuSet, Error> {
        let cpus = self.available_to(claim)?;
        if !cpus.is_empty() {
            return Ok(cpus);
        }
        let fallback = fallback_cpus(self.claims, claim)?;
        log::warn!(
            "{} falls back to CPUs {fallback}: {} are reserved or offline",
            claim.name(),
            claim.placement.cpus
        );
        Ok(fallback)
    }

    fn available_to(&mut self, claim: &Claim) -> Result<CpuSet, Error> {
        let parent = claim.cgroup.parent().map(|path| path.to_string()).unwrap_or_default();
        let allowed = match self.by_parent.entry(parent) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                new.insert(self.claims.host.allowed_by_ancestors(&claim.cgroup, self.cpus.clone())?)
            }
        };
        let wanted = self.claims.host.allowed_by_manager(claim)?;
        // A container does not leave the CPUs that are being cleared for itself.
        let Some(moving) = self.claims.reserved.iter().find(|other| other.moves(claim)) else {
            return Ok(&wanted & allowed);
        };
        let own = &moving.placement.cpus & &self.claims.host.online_cpus()?;
        Ok(&wanted & &(&*allowed | &self.claims.host.allowed_by_ancestors(&claim.cgroup, own)?))
    }
}

/// The CPUs that any container should have now.
pub fn desired_cpus(claims: &Claims<'_>, claim: &Claim) -> Result<CpuSet, Error> {
    match claim.is_reserved() {
        true => Ok(claim.own_cpus()),
        false => SharedPool::new(claims)?.desired_cpus(claim),
    }
}

/// Each live container that `counts`, with the CPUs that it has now, for placing a reservation. Fails
/// while any record is unreadable, since then nobody knows which CPUs are free or who has to move.
pub fn placed_containers(
    claims: &Claims<'_>,
    counts: impl Fn(&Claim) -> bool,
) -> Result<Vec<PlacedContainer>, Error> {
    let unreserved = claims.pool()?;
    let mut corrupt = claims.corrupt.iter().map(|(record, _)| record).chain(&unreserved.corrupt);
    if let Some(record) = corrupt.next() {
        return Err(record.clone().into());
    }
    let reserved = claims.reserved.iter().filter(|claim| counts(claim));
    let mut containers = Vec::from_iter(reserved.map(Claim::placed));
    let mut pool = SharedPool::new(claims)?;
    for claim in unreserved.live.iter().filter(|claim| counts(claim)) {
        let (mut container, cpus) = (claim.placed(), pool.available_to(claim)?);
        container.placement.cpus =
            if cpus.is_empty() { fallback_cpus(claims, claim)? } else { cpus };
        containers.push(container);
    }
    Ok(containers)
}

/// Where a container goes when an adopted reservation, or CPUs going offline, has left it with
/// none: the `system` CPUs, or else any that are not reserved. If all are, it has to share some.
fn fallback_cpus(claims: &Claims<'_>, claim: &Claim) -> Result<CpuSet, Error> {
    let host = claims.host;
    let within = &host.cpus_of_parent(&claim.cgroup)? & &host.online_cpus()?;
    let system: CpuSet = claims.reserved.iter().filter_map(|it| it.terms.adopted.as_ref()).sum();
    let free = &within - &claims.reserved_cpus();
    let choices = [&free & &system, &free - &host.isolated_cpus()?, free, &within & &system];
    Ok(choices.into_iter().find(|cpus| !cpus.is_empty()).unwrap_or(within))
}

//! The value that the claims call for, given the original.

use std::collections::BTreeMap;

use berth_config::CpuSet;

use super::kernel;
use super::object::Object;
use crate::claims::Claims;
use crate::error::Error;

/// In `pm_qos_resume_latency_us`, this allows no latency at all, and 0 allows any.
const NO_LATENCY: &str = "n/a";

#[derive(Debug, Clone, Default)]
pub struct Wanted {
    pub online: CpuSet,
    pub isolcpus: CpuSet,
    pub reserved: CpuSet,
    /// The CPUs that are in no partition now, of berth's or anyone else's.
    pub unpartitioned: CpuSet,
    pub isolated_from_workqueues: CpuSet,
    pub quiet: CpuSet,
    /// In microseconds, by CPU.
    pub wake_latency: BTreeMap<u32, u32>,
}

impl Wanted {
    pub fn of(claims: &Claims<'_>) -> Result<Self, Error> {
        let mut wake_latency = BTreeMap::new();
        for claim in &claims.reserved {
            let Some(limit) = claim.terms.wake_latency else { continue };
            for cpu in claim.own_cpus().iter() {
                wake_latency.entry(cpu).and_modify(|it| *it = limit.min(*it)).or_insert(limit);
            }
        }
        let quiet = claims.reserved.iter().filter(|claim| claim.terms.quiet);
        Ok(Self {
            online: claims.host.online_cpus()?,
            isolcpus: claims.host.isolated_cpus()?,
            reserved: claims.reserved_cpus(),
            unpartitioned: kernel::unpartitioned_cpus().unwrap_or_else(CpuSet::every),
            isolated_from_workqueues: kernel::isolated_from_workqueues(),
            quiet: quiet.map(|claim| &claim.placement.cpus).sum(),
            wake_latency,
        })
    }

    pub fn asks(&self) -> bool {
        !self.quiet.is_empty() || !self.wake_latency.is_empty()
    }

    pub fn value(&self, object: &Object, original: &str) -> String {
        let cpus = || original.parse::<CpuSet>().unwrap_or_default();
        match object {
            Object::WakeLatency(cpu) => self.latency(*cpu, original),
            Object::Irqbalance(_) => (&cpus() | &self.quiet).to_string(),
            // The kernel lets no thread of the root cgroup into any partition.
            Object::KernelThread { .. } if !self.quiet.is_empty() => self
                .without(cpus(), &(&self.quiet | &(&self.online - &self.unpartitioned)))
                .to_string(),
            Object::Workqueues => {
                self.without(cpus(), &(&self.quiet | &self.isolated_from_workqueues)).to_string()
            }
            _ => self.without(cpus(), &self.quiet).to_string(),
        }
    }

    /// What has to leave `avoided` does not move to another reservation, if that can be helped.
    fn without(&self, original: CpuSet, avoided: &CpuSet) -> CpuSet {
        if !original.intersects(avoided) {
            return original;
        }
        let pool = &(&self.online - &self.reserved) - avoided;
        let choices = [
            &(&original - &self.reserved) - avoided,
            &original - avoided,
            &pool - &self.isolcpus,
            pool,
            &self.online - avoided,
        ];
        choices.into_iter().find(|cpus| cpus.intersects(&self.online)).unwrap_or(original)
    }

    /// A stricter limit of the operator's stays.
    fn latency(&self, cpu: u32, original: &str) -> String {
        match (self.wake_latency.get(&cpu), original.parse::<u32>()) {
            (Some(0), _) => NO_LATENCY.to_owned(),
            (Some(limit), Ok(own)) if own == 0 || own > *limit => limit.to_string(),
            _ => original.to_owned(),
        }
    }
}

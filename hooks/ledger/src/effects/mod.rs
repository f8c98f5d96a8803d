//! What claims change on the host. Each effect is one file that implements [`Effect`], and one entry
//! in [`Effects::on_host`].

pub mod claim_copy;
pub mod container_cgroup;
mod cpuset_writer;
mod host_values;
mod interface;
pub mod neighbour_cpusets;
pub mod partition;
pub mod shim_affinity;

use std::rc::Rc;

use berth_cgroups::Layout;

use self::claim_copy::ClaimCopy;
use self::container_cgroup::ContainerCgroup;
pub use self::cpuset_writer::{CpusetWriter, DeferredCpusets};
use self::host_values::HostValues;
pub use self::interface::{Effect, EffectList, OnFailure, Released};
use self::neighbour_cpusets::NeighbourCpusets;
use self::partition::Partition;
use self::shim_affinity::ShimAffinity;

/// The effects, in the order in which a claim has them.
pub struct Effects<'a> {
    /// Move others off reserved CPUs. The owner's cgroup may not exist yet.
    pub evictions: EffectList<'a>,
    /// Give a container its own CPUs.
    pub container: EffectList<'a>,
    /// Need the owner's cgroup to have its CPUs.
    pub isolation: EffectList<'a>,
    /// The cpusets that those have left to be written without the lock.
    pub deferred: Rc<dyn DeferredCpusets + 'a>,
}

impl<'a> Effects<'a> {
    pub fn on_host(layout: &'a Layout) -> Self {
        let writer = Rc::new(CpusetWriter::new(layout));
        let neighbours = NeighbourCpusets(Rc::clone(&writer));
        Self {
            evictions: EffectList::default().with(neighbours).with(ShimAffinity).with(HostValues),
            container: EffectList::default().with(ContainerCgroup(Rc::clone(&writer))),
            isolation: EffectList::default().with(ClaimCopy(layout)).with(Partition(layout)),
            deferred: writer,
        }
    }
}

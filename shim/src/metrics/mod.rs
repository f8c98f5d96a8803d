//! A cgroup's statistics as the metrics message that containerd's clients expect.
//!
//! These messages cannot say that one number is absent, so that goes as 0. A controller of which
//! nothing could be read is left out.

mod macros;
mod v1;
mod v2;

use anyhow::Result;
use berth_cgroups::Cgroup;
use berth_cgroups::stats::Stats;
use containerd_shim_protos::protobuf::well_known_types::any::Any;

use crate::wire::pack;

pub fn read(cgroup: &Cgroup) -> Result<Any> {
    match cgroup.stats() {
        Stats::V1(stats) => pack("io.containerd.cgroups.v1.Metrics", &v1::metrics(stats)),
        Stats::V2(stats) => pack("io.containerd.cgroups.v2.Metrics", &v2::metrics(stats)),
    }
}

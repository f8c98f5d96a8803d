//! Each NUMA node's pool of huge pages (Documentation/admin-guide/mm/hugetlbpage.rst).

use std::collections::BTreeMap;
use std::path::Path;

use berth_config::CpuSet;
use berth_sys::files::{self, FileError, unless_gone};

use crate::topology::SYSFS;

/// Bytes of huge pages, by the size of a page in bytes.
pub type HugePages = BTreeMap<u64, u64>;

/// The nodes that cannot provide `wanted`. `bound` has the node and the limits of each container
/// whose memory is bound. Those have a claim on their pages even before they have touched them.
pub fn nodes_without(wanted: &HugePages, bound: &[(u32, &HugePages)]) -> Result<CpuSet, FileError> {
    nodes_without_under(&Path::new(SYSFS).with_file_name("node"), wanted, bound)
}

pub(crate) fn nodes_without_under(
    dir: &Path,
    wanted: &HugePages,
    bound: &[(u32, &HugePages)],
) -> Result<CpuSet, FileError> {
    let mut lacking = Vec::new();
    for (&size, &bytes) in wanted {
        for node in
            unless_gone(files::parse::<CpuSet>(&dir.join("online")))?.iter().flat_map(CpuSet::iter)
        {
            let pool = dir.join(format!("node{node}/hugepages/hugepages-{}kB", size >> 10));
            let read = |file| {
                let pages = unless_gone(files::parse::<u64>(&pool.join(file)))?;
                Ok::<_, FileError>(pages.unwrap_or(0).saturating_mul(size))
            };
            let claims = bound.iter().filter(|it| it.0 == node).filter_map(|it| it.1.get(&size));
            let unclaimed = claims.copied().fold(read("nr_hugepages")?, u64::saturating_sub);
            if read("free_hugepages")?.min(unclaimed) < bytes {
                lacking.push(node);
            }
        }
    }
    Ok(CpuSet::from_iter(lacking))
}

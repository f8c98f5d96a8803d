//! Telling the fast cores of a hybrid CPU from the slow ones.

use std::path::Path;

use berth_config::CpuSet;
use berth_sys::files::{self, FileError, unless_gone};

/// Cores are of one kind if the slower has this much of the faster's capacity, in percent. Cores of
/// one design can differ in their highest frequency.
const ALIKE_PERCENT: u64 = 85;

/// The CPUs of each kind, the fastest first. Empty if all are alike. `cpus` is their sysfs directory.
pub fn read(cpus: &Path, online: &CpuSet) -> Result<Vec<CpuSet>, FileError> {
    // A hybrid Intel CPU has a PMU for each kind of core.
    let of_pmu = unless_gone(files::parse::<CpuSet>(&cpus.join("../../cpu_core/cpus")))?;
    let mut kinds = match of_pmu {
        Some(fast) => vec![online & &fast, online - &fast],
        None => by_capacity(cpus, online)?,
    };
    kinds.retain(|kind| !kind.is_empty());
    Ok(if kinds.len() > 1 { kinds } else { Vec::new() })
}

/// See Documentation/scheduler/sched-capacity.rst.
fn by_capacity(cpus: &Path, online: &CpuSet) -> Result<Vec<CpuSet>, FileError> {
    let mut capacities = Vec::new();
    for cpu in online.iter() {
        match unless_gone(files::parse::<u32>(&cpus.join(format!("cpu{cpu}/cpu_capacity"))))? {
            Some(capacity) => capacities.push((u64::from(capacity), cpu)),
            None => return Ok(Vec::new()),
        }
    }
    capacities.sort_unstable_by(|a, b| b.cmp(a));
    let kinds = capacities.chunk_by(|faster, slower| slower.0 * 100 >= faster.0 * ALIKE_PERCENT);
    Ok(kinds.map(|kind| kind.iter().map(|&(_, cpu)| cpu).collect()).collect())
}

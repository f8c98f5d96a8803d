//! What systemd must be told, so that a reload leaves a container's limits as they are.

use std::cell::RefCell;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use berth_config::{CpuSet, Size};
use berth_hooks::cgroup::systemd::{Property, Scope, Value};
use berth_hooks::cgroup::{Cgroup, Version};
use berth_hooks::files::{self, FileError};

const NO_LIMIT: u64 = u64::MAX;
const BANDWIDTH_FILES: [&str; 3] = ["cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"];

/// The files that systemd rewrites, each with the property that it takes the number from.
const NUMBERS: [(&str, &str); 11] = [
    ("cpu.shares", "CPUShares"),
    ("cpu.weight", "CPUWeight"),
    ("io.weight", "IOWeight"),
    ("memory.limit_in_bytes", "MemoryLimit"),
    ("memory.min", "MemoryMin"),
    ("memory.low", "MemoryLow"),
    ("memory.high", "MemoryHigh"),
    ("memory.max", "MemoryMax"),
    ("memory.swap.max", "MemorySwapMax"),
    ("memory.zswap.max", "MemoryZSwapMax"),
    ("pids.max", "TasksMax"),
];

/// Writes limits, and remembers them for systemd. Deriving its properties from what was written
/// keeps one translation of a spec, which covers `unified` keys and partial updates alike.
pub struct Journal {
    cgroup: Cgroup,
    written: RefCell<Vec<(String, String)>>,
    /// During [`all_or_nothing`](Self::all_or_nothing), each file's value before it was written.
    replaced: RefCell<Option<Vec<(PathBuf, String)>>>,
}

impl Journal {
    pub fn new(cgroup: &Cgroup) -> Self {
        Self { cgroup: cgroup.clone(), written: RefCell::default(), replaced: RefCell::default() }
    }

    pub fn write(&self, path: &Path, value: impl Display) -> Result<(), FileError> {
        let mut replaced = self.replaced.borrow_mut();
        // A file with a line for each device does not take back what it shows.
        let old = replaced.as_ref().and_then(|_| files::read(path).ok());
        let old = old.filter(|old| old.lines().count() == 1 && !old.contains(':'));
        files::write(path, &value)?;
        if let (Some(replaced), Some(old)) = (&mut *replaced, old) {
            replaced.push((path.to_owned(), old.trim().to_owned()));
        }
        let file = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        self.written.borrow_mut().push((file, value.to_string()));
        Ok(())
    }

    /// Runs `change`, and takes its writes back if it fails. In the reverse order, each is one that
    /// the kernel has accepted before.
    pub fn all_or_nothing(
        &self,
        change: impl FnOnce() -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        self.replaced.replace(Some(Vec::new()));
        let (result, replaced) = (change(), self.replaced.take().unwrap_or_default());
        for (path, old) in replaced.iter().rev().filter(|_| result.is_err()) {
            if let Err(error) = self.write(path, old) {
                log::warn!("undo an update that failed: {:#}", anyhow::Error::from(error));
            }
        }
        result
    }

    /// What systemd must be told, if anything. `bandwidth` gives the quota and the period, of which
    /// it needs both if either changed.
    pub fn news(
        &self,
        bandwidth: impl FnOnce() -> Option<(i64, u64)>,
    ) -> Option<(Scope<'_>, Vec<Property>)> {
        let (written, scope) = (self.written.take(), self.cgroup.scope()?);
        let mut properties: Vec<_> =
            written.iter().filter_map(|(file, value)| property(file, value)).collect();
        if written.iter().any(|(file, _)| BANDWIDTH_FILES.contains(&file.as_str())) {
            properties.extend(bandwidth().map(quota).into_iter().flatten());
        }
        if self.cgroup.layout().version() == Version::V1 {
            properties.retain(|(name, _)| *name != "AllowedMemoryNodes");
        }
        (!properties.is_empty()).then_some((scope, properties))
    }
}

fn property(file: &str, value: &str) -> Option<Property> {
    let number = || match value.trim().trim_start_matches("default ") {
        "max" | "-1" => Some(NO_LIMIT),
        text => text.parse().ok().map(|Size(number)| number),
    };
    match file {
        "cpuset.mems" => Some(("AllowedMemoryNodes", (&value.parse::<CpuSet>().ok()?).into())),
        "cpu.idle" => (number()? == 1).then_some(("CPUWeight", Value::Number(0))),
        // systemd squeezes weights above the default of 100 into BFQ's smaller range.
        "io.bfq.weight" => {
            let weight = number()?;
            Some((
                "IOWeight",
                Value::Number(weight.min(100) + weight.saturating_sub(100).saturating_mul(11)),
            ))
        }
        _ => Some((NUMBERS.iter().find(|(known, _)| *known == file)?.1, Value::Number(number()?))),
    }
}

/// systemd stores a quota in whole percent of a CPU, so it is rounded up now rather than down at
/// the first reload.
fn quota((quota, period): (i64, u64)) -> [Property; 2] {
    let percent =
        u64::try_from(quota).map(|quota| quota.saturating_mul(100).div_ceil(period.max(1)));
    let per_second = percent.map_or(NO_LIMIT, |percent| percent.saturating_mul(10_000));
    [
        ("CPUQuotaPerSecUSec", Value::Number(per_second)),
        ("CPUQuotaPeriodUSec", Value::Number(period)),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_read_as_the_kernel_reads_them() {
        assert_eq!(property("memory.high", "1G"), Some(("MemoryHigh", Value::Number(1 << 30))));
        assert_eq!(property("pids.max", "max"), Some(("TasksMax", Value::Number(NO_LIMIT))));
        assert_eq!(property("io.bfq.weight", "1000"), Some(("IOWeight", Value::Number(10_000))));
        assert_eq!(property("io.weight", "8:0 50"), None);
    }

    #[test]
    fn a_quota_is_rounded_up_to_a_whole_percent() {
        assert_eq!(quota((33_333, 100_000))[0].1, Value::Number(340_000));
        assert_eq!(quota((-1, 100_000))[0].1, Value::Number(NO_LIMIT));
    }
}

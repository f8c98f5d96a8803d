//! The unit properties that match a cgroup's files. systemd rewrites the files from the properties
//! at every reload, so a limit that it has not been told of would be lost.

use berth_config::{CpuSet, Size};

use super::message::{Property, Value};

const NO_LIMIT: u64 = u64::MAX;
const BANDWIDTH_FILES: [&str; 3] = ["cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"];

/// The files that systemd rewrites, each with the property that it takes the number from.
const NUMBERS: [(&str, &str); 10] = [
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
];

/// The properties for the files and values in `written`. `bandwidth` gives the CFS quota and period,
/// of which systemd needs both if either changed.
pub fn of_files(
    written: &[(String, String)],
    bandwidth: impl FnOnce() -> Option<(i64, u64)>,
) -> Vec<Property> {
    let mut properties: Vec<_> =
        written.iter().filter_map(|(file, value)| property(file, value)).collect();
    if written.iter().any(|(file, _)| BANDWIDTH_FILES.contains(&file.as_str())) {
        properties.extend(bandwidth().map(quota).into_iter().flatten());
    }
    properties
}

fn property(file: &str, value: &str) -> Option<Property> {
    let number = || match value.trim().trim_start_matches("default ") {
        "max" | "-1" => Some(NO_LIMIT),
        text => text.parse().ok().map(|Size(number)| number),
    };
    match file {
        "cpuset.mems" => Some(("AllowedMemoryNodes", (&value.parse::<CpuSet>().ok()?).into())),
        "cpu.idle" => (number()? == 1).then_some(("CPUWeight", Value::Number(0))),
        // systemd refuses 0, for which runc sends 1 too.
        "pids.max" => Some(("TasksMax", Value::Number(number()?.max(1)))),
        // systemd scales weights above the default of 100 down to BFQ's smaller range.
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

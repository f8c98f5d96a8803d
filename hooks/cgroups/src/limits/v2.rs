//! A spec's resources, which are phrased for cgroup v1, as cgroup v2 files.

use berth_sys::describe;
use oci_spec::runtime::{LinuxBlockIo, LinuxCpu, LinuxMemory, LinuxResources};

use super::common::{apply_rdma, check_names, check_usage, given, has_leaf_weight, or_max};
use super::writer::Writer;
use crate::error::Error;

/// `unified` keys that would get around the ledger or the lifecycle.
const FORBIDDEN: [&str; 5] =
    ["cpuset.cpus", "cgroup.procs", "cgroup.threads", "cgroup.freeze", "cgroup.kill"];

pub fn check(resources: &LinuxResources) -> Result<(), Error> {
    for field in only_on_v1(resources) {
        log::warn!("ignoring linux.resources.{field} on cgroup v2, as runc does");
    }
    check_names(resources)?;
    for (key, _) in resources.unified().iter().flatten() {
        if FORBIDDEN.iter().any(|prefix| key.starts_with(prefix)) {
            let problem = format!(
                "linux.resources.unified key {} is berth's to set",
                berth_config::Quoted::new(key)
            );
            return Err(Error::InvalidResources(problem));
        }
    }
    resources.memory().as_ref().map(swap_alone).transpose().map(drop)
}

pub fn apply(writer: &Writer<'_>, resources: &LinuxResources) -> Result<(), Error> {
    resources.cpu().iter().try_for_each(|limits| cpu(writer, limits))?;
    resources.memory().iter().try_for_each(|limits| memory(writer, limits))?;
    resources.block_io().iter().try_for_each(|limits| block_io(writer, limits))?;
    writer.set("pids.max", given(resources.pids().map(|pids| pids.limit())).map(or_max))?;
    for limit in resources.hugepage_limits().iter().flatten() {
        let size = limit.page_size();
        let bytes = or_max(limit.limit());
        writer.write(&format!("hugetlb.{size}.max"), &bytes)?;
        match writer.write(&format!("hugetlb.{size}.rsvd.max"), &bytes) {
            Err(Error::File(error)) if error.is_gone() => {}
            result => result?,
        }
    }
    apply_rdma(writer, resources)?;
    for (file, value) in resources.unified().iter().flatten() {
        // Files such as io.max take one line per write.
        value.lines().try_for_each(|line| writer.write(file, line))?;
    }
    Ok(())
}

fn only_on_v1(resources: &LinuxResources) -> impl Iterator<Item = &'static str> {
    let memory = resources.memory().unwrap_or_default();
    let cpu = resources.cpu().clone().unwrap_or_default();
    let network = resources.network().clone().unwrap_or_default();
    let fields = [
        ("memory.swappiness", memory.swappiness().is_some_and(|value| value != u64::MAX)),
        ("memory.disableOOMKiller", memory.disable_oom_killer() == Some(true)),
        ("blockIO.leafWeight", has_leaf_weight(resources)),
        ("cpu.realtimePeriod", given(cpu.realtime_period()).is_some()),
        ("cpu.realtimeRuntime", given(cpu.realtime_runtime()).is_some()),
        ("network.classID", network.class_id() > Some(0)),
        ("network.priorities", network.priorities().as_ref().is_some_and(|list| !list.is_empty())),
    ];
    fields.into_iter().filter_map(|(field, is_set)| is_set.then_some(field))
}

fn cpu(writer: &Writer<'_>, cpu: &LinuxCpu) -> Result<(), Error> {
    writer.set("cpuset.mems", given(cpu.mems().as_deref()))?;
    writer.set("cpu.idle", cpu.idle())?;
    let weight = match cpu.idle() {
        // An idle cgroup has no weight.
        Some(1) => None,
        // systemd takes "idle" for a weight, and keeps it until it is given another.
        Some(_) => given(cpu.shares()).map(weight).or_else(|| writer.number("cpu.weight")),
        None => given(cpu.shares()).map(weight),
    };
    writer.set("cpu.weight", weight)?;
    // The burst may not exceed the quota, so a smaller one goes first and a larger one last.
    let early_burst = writer.set("cpu.max.burst", cpu.burst());
    let quota = given(cpu.quota()).map(or_max);
    let bandwidth = match (quota, given(cpu.period())) {
        (Some(quota), Some(period)) => Some(format!("{quota} {period}")),
        (None, Some(period)) => {
            let (quota, _) = writer.bandwidth().unwrap_or((-1, period));
            Some(format!("{} {period}", or_max(quota)))
        }
        (quota, None) => quota,
    };
    writer.set("cpu.max", bandwidth)?;
    early_burst.or_else(|_| writer.set("cpu.max.burst", cpu.burst()))
}

/// Maps shares to a weight as runc (`ConvertCPUSharesToCgroupV2Value`) and crun do:
/// on logarithmic scales, by the parabola through
/// the two ranges' ends and their defaults, (2, 1), (1024, 100) and (262144, 10000).
fn weight(shares: u64) -> u64 {
    let x = (shares.clamp(2, 262_144) as f64).log2();
    let exponent = (x - 1.0) * (x + 126.0) / 612.0;
    10_f64.powf(exponent).ceil() as u64
}

fn memory(writer: &Writer<'_>, memory: &LinuxMemory) -> Result<(), Error> {
    check_usage(memory, || writer.number("memory.current"))?;
    let limit = given(memory.limit());
    if let Some(swap) = swap_alone(memory)? {
        match writer.write("memory.swap.max", or_max(swap)) {
            // A kernel without swap meets both "none" and "any amount".
            Err(Error::File(error)) if error.is_gone() && swap <= 0 => {}
            result => result?,
        }
    }
    writer.set("memory.max", limit.map(or_max))?;
    writer.set("memory.low", given(memory.reservation()).map(or_max))
}

/// The spec's swap limit includes memory; v2's does not.
fn swap_alone(memory: &LinuxMemory) -> Result<Option<i64>, Error> {
    match (given(memory.limit()), given(memory.swap())) {
        (Some(..0), None) | (_, Some(..0)) => Ok(Some(-1)),
        (_, None) => Ok(None),
        (Some(..0), total) => Ok(total),
        (Some(limit), Some(total)) if total >= limit => Ok(Some(total - limit)),
        (_, Some(total)) => Err(Error::InvalidResources(format!(
            "memory.swap is {total}, so memory.limit must be set and no higher"
        ))),
    }
}

fn block_io(writer: &Writer<'_>, io: &LinuxBlockIo) -> Result<(), Error> {
    let set_weight = |device: &str, weight: Option<u16>| match given(weight) {
        Some(weight) if writer.has("io.bfq.weight")? => {
            writer.set("io.bfq.weight", Some(format!("{device}{weight}")))
        }
        // From v1's 10 to 1000, to 1 to 10000.
        weight => {
            let scaled = weight.map(|weight| 1 + u64::from(weight.saturating_sub(10)) * 9999 / 990);
            writer.set("io.weight", scaled.map(|weight| format!("{device}{weight}")))
        }
    };
    set_weight("", io.weight())?;
    for device in io.weight_device().iter().flatten() {
        let name = format!("{}:{} ", device.major(), device.minor());
        match set_weight(&name, device.weight()) {
            // Without BFQ runc does not try, and io.weight needs a cost model for the device.
            Err(error) if !writer.has("io.bfq.weight")? => {
                log::warn!("ignoring the weight of device {name}as runc does: {}", describe(&error))
            }
            result => result?,
        }
    }
    for (key, devices) in [
        ("rbps", io.throttle_read_bps_device()),
        ("wbps", io.throttle_write_bps_device()),
        ("riops", io.throttle_read_iops_device()),
        ("wiops", io.throttle_write_iops_device()),
    ] {
        for device in devices.iter().flatten() {
            let rate = given(Some(device.rate())).map_or("max".to_owned(), |rate| rate.to_string());
            writer.set(
                "io.max",
                Some(format!("{}:{} {key}={rate}", device.major(), device.minor())),
            )?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn default_shares_become_the_default_weight() {
        assert_eq!(
            [1, 2, 512, 1024, 262_144, u64::MAX].map(weight),
            [1, 1, 59, 100, 10_000, 10_000]
        );
    }

    #[test]
    fn swap_equal_to_the_limit_means_no_swap() {
        let swap_alone = |limit: Option<i64>, swap: Option<i64>| {
            swap_alone(
                &serde_json::from_value(serde_json::json!({"limit": limit, "swap": swap})).unwrap(),
            )
        };
        assert_eq!(swap_alone(Some(100), Some(100)).unwrap(), Some(0));
        assert_eq!(swap_alone(Some(100), Some(150)).unwrap(), Some(50));
        assert_eq!(swap_alone(Some(100), None).unwrap(), None);
        assert_eq!(swap_alone(Some(-1), None).unwrap(), Some(-1));
        assert!(swap_alone(Some(100), Some(50)).is_err());
        assert!(swap_alone(None, Some(50)).is_err());
    }
}

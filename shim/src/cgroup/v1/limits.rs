//! A spec's resources as cgroup v1 files.

use std::fmt::Display;

use anyhow::Result;
use berth_hooks::files;
use oci_spec::runtime::{LinuxBlockIo, LinuxCpu, LinuxMemory, LinuxResources};

use super::V1;
use crate::cgroup::{apply_rdma, check_names, check_usage, given, has_leaf_weight, or_max};
use crate::fault::{Fault, Kind, unsupported};

pub fn check(resources: &LinuxResources) -> Result<(), Fault> {
    if resources.unified().as_ref().is_some_and(|keys| !keys.is_empty()) {
        return Err(unsupported("linux.resources.unified on cgroup v1"));
    }
    // The kernel clamps in silence.
    if let Some(shares @ (1 | 262_145..)) = resources.cpu().as_ref().and_then(LinuxCpu::shares) {
        return Err(Kind::InvalidArgument
            .because(format_args!("cpu.shares is {shares}, outside 2 to 262144")));
    }
    if has_leaf_weight(resources) {
        return Err(unsupported("linux.resources.blockIO.leafWeight, which Linux 5.0 removed"));
    }
    check_names(resources)
}

pub fn apply(cgroup: &V1, resources: &LinuxResources) -> Result<()> {
    resources.cpu().iter().try_for_each(|limits| cpu(cgroup, limits))?;
    resources.memory().iter().try_for_each(|limits| memory(cgroup, limits))?;
    resources.block_io().iter().try_for_each(|limits| block_io(cgroup, limits))?;
    set(cgroup, "pids.max", given(resources.pids().map(|pids| pids.limit())).map(or_max))?;
    for limit in resources.hugepage_limits().iter().flatten() {
        let size = limit.page_size();
        cgroup.write(&format!("hugetlb.{size}.limit_in_bytes"), limit.limit())?;
        let reservations = format!("hugetlb.{size}.rsvd.limit_in_bytes");
        files::unless_gone(files::write(&cgroup.path(&reservations)?, limit.limit()))?;
    }
    if let Some(network) = resources.network() {
        set(cgroup, "net_cls.classid", given(network.class_id()))?;
        for entry in network.priorities().iter().flatten() {
            cgroup.write(
                "net_prio.ifpriomap",
                format_args!("{} {}", entry.name(), entry.priority()),
            )?;
        }
    }
    apply_rdma(resources, |line| cgroup.write("rdma.max", line))
}

fn set(cgroup: &V1, file: &str, value: Option<impl Display>) -> Result<()> {
    value.map_or(Ok(()), |value| cgroup.write(file, value))
}

/// Sets two values that the kernel checks against each other, in whichever order it accepts.
fn set_pair(first: impl Fn() -> Result<()>, second: impl Fn() -> Result<()>) -> Result<()> {
    match first() {
        Ok(()) => second(),
        Err(error) => second().map_err(|_| error).and_then(|()| first()),
    }
}

fn cpu(cgroup: &V1, cpu: &LinuxCpu) -> Result<()> {
    set(cgroup, "cpuset.mems", given(cpu.mems().as_deref()))?;
    set(cgroup, "cpu.shares", given(cpu.shares()))?;
    let bandwidth = || {
        set_pair(
            || set(cgroup, "cpu.cfs_period_us", given(cpu.period())),
            || set(cgroup, "cpu.cfs_quota_us", given(cpu.quota())),
        )
    };
    set_pair(bandwidth, || set(cgroup, "cpu.cfs_burst_us", cpu.burst()))?;
    set(cgroup, "cpu.idle", cpu.idle())?;
    set_pair(
        || set(cgroup, "cpu.rt_period_us", given(cpu.realtime_period())),
        || set(cgroup, "cpu.rt_runtime_us", given(cpu.realtime_runtime())),
    )
}

fn memory(cgroup: &V1, memory: &LinuxMemory) -> Result<()> {
    const SWAP: &str = "memory.memsw.limit_in_bytes";
    check_usage(memory, || files::parse(&cgroup.path("memory.usage_in_bytes").ok()?).ok())?;
    let limit = given(memory.limit());
    let swap = match given(memory.swap()).or(limit.filter(|&limit| limit == -1)) {
        // Without swap accounting, swap is unlimited already.
        Some(-1) if !cgroup.path(SWAP)?.exists() => None,
        swap => swap,
    };
    set_pair(|| set(cgroup, "memory.limit_in_bytes", limit), || set(cgroup, SWAP, swap))?;
    set(cgroup, "memory.soft_limit_in_bytes", given(memory.reservation()))?;
    // Go writes -1, meaning "inherit", as the largest unsigned number.
    set(cgroup, "memory.swappiness", memory.swappiness().filter(|&value| value != u64::MAX))?;
    set(cgroup, "memory.oom_control", given(memory.disable_oom_killer()).map(u8::from))
}

fn block_io(cgroup: &V1, io: &LinuxBlockIo) -> Result<()> {
    set(cgroup, "blkio.bfq.weight", given(io.weight()))?;
    for device in io.weight_device().iter().flatten() {
        let line = |weight| format!("{}:{} {weight}", device.major(), device.minor());
        set(cgroup, "blkio.bfq.weight_device", given(device.weight()).map(line))?;
    }
    for (file, devices) in [
        ("blkio.throttle.read_bps_device", io.throttle_read_bps_device()),
        ("blkio.throttle.write_bps_device", io.throttle_write_bps_device()),
        ("blkio.throttle.read_iops_device", io.throttle_read_iops_device()),
        ("blkio.throttle.write_iops_device", io.throttle_write_iops_device()),
    ] {
        for device in devices.iter().flatten() {
            cgroup
                .write(file, format!("{}:{} {}", device.major(), device.minor(), device.rate()))?;
        }
    }
    Ok(())
}

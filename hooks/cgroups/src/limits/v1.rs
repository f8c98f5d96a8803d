//! A spec's resources as cgroup v1 files.

use berth_sys::files;
use oci_spec::runtime::{LinuxBlockIo, LinuxCpu, LinuxMemory, LinuxResources};

use super::common::{apply_rdma, check_names, check_usage, given, has_leaf_weight, or_max};
use super::writer::Writer;
use crate::error::Error;

pub fn check(resources: &LinuxResources) -> Result<(), Error> {
    if resources.unified().as_ref().is_some_and(|keys| !keys.is_empty()) {
        return Err(unsupported("linux.resources.unified on cgroup v1"));
    }
    // The kernel would clamp the value without an error (`sched_group_set_shares`).
    if let Some(shares @ (1 | 262_145..)) = resources.cpu().as_ref().and_then(LinuxCpu::shares) {
        return Err(Error::InvalidResources(format!(
            "cpu.shares is {shares}, outside 2 to 262144"
        )));
    }
    if has_leaf_weight(resources) {
        return Err(unsupported("linux.resources.blockIO.leafWeight, which Linux 5.0 removed"));
    }
    check_names(resources)
}

pub fn apply(writer: &Writer<'_>, resources: &LinuxResources) -> Result<(), Error> {
    resources.cpu().iter().try_for_each(|limits| cpu(writer, limits))?;
    resources.memory().iter().try_for_each(|limits| memory(writer, limits))?;
    resources.block_io().iter().try_for_each(|limits| block_io(writer, limits))?;
    writer.set("pids.max", given(resources.pids().map(|pids| pids.limit())).map(or_max))?;
    for limit in resources.hugepage_limits().iter().flatten() {
        let size = limit.page_size();
        writer.write(&format!("hugetlb.{size}.limit_in_bytes"), limit.limit())?;
        let reservations = format!("hugetlb.{size}.rsvd.limit_in_bytes");
        files::unless_gone(files::write(&writer.cgroup.file(&reservations)?, limit.limit()))?;
    }
    if let Some(network) = resources.network() {
        writer.set("net_cls.classid", given(network.class_id()))?;
        for entry in network.priorities().iter().flatten() {
            writer.write(
                "net_prio.ifpriomap",
                format_args!("{} {}", entry.name(), entry.priority()),
            )?;
        }
    }
    apply_rdma(writer, resources)
}

fn unsupported(what: &str) -> Error {
    Error::InvalidResources(format!("this version of berth does not support {what}"))
}

/// Sets two values that the kernel checks against each other, in whichever order it accepts.
fn set_pair(
    first: impl Fn() -> Result<(), Error>,
    second: impl Fn() -> Result<(), Error>,
) -> Result<(), Error> {
    match first() {
        Ok(()) => second(),
        Err(error) => second().map_err(|_| error).and_then(|()| first()),
    }
}

fn cpu(writer: &Writer<'_>, cpu: &LinuxCpu) -> Result<(), Error> {
    writer.set("cpuset.mems", given(cpu.mems().as_deref()))?;
    writer.set("cpu.shares", given(cpu.shares()))?;
    let bandwidth = || {
        set_pair(
            || writer.set("cpu.cfs_period_us", given(cpu.period())),
            || writer.set("cpu.cfs_quota_us", given(cpu.quota())),
        )
    };
    set_pair(bandwidth, || writer.set("cpu.cfs_burst_us", cpu.burst()))?;
    writer.set("cpu.idle", cpu.idle())?;
    set_pair(
        || writer.set("cpu.rt_period_us", given(cpu.realtime_period())),
        || writer.set("cpu.rt_runtime_us", given(cpu.realtime_runtime())),
    )
}

fn memory(writer: &Writer<'_>, memory: &LinuxMemory) -> Result<(), Error> {
    const SWAP: &str = "memory.memsw.limit_in_bytes";
    check_usage(memory, || writer.number("memory.usage_in_bytes"))?;
    let limit = given(memory.limit());
    let swap = match given(memory.swap()).or(limit.filter(|&limit| limit == -1)) {
        // Without swap accounting, swap is unlimited already.
        Some(-1) if !writer.has(SWAP)? => None,
        swap => swap,
    };
    set_pair(|| writer.set("memory.limit_in_bytes", limit), || writer.set(SWAP, swap))?;
    writer.set("memory.soft_limit_in_bytes", given(memory.reservation()))?;
    // Go writes -1, meaning "inherit", as the largest unsigned number.
    writer.set("memory.swappiness", memory.swappiness().filter(|&value| value != u64::MAX))?;
    writer.set("memory.oom_control", given(memory.disable_oom_killer()).map(u8::from))
}

fn block_io(writer: &Writer<'_>, io: &LinuxBlockIo) -> Result<(), Error> {
    writer.set("blkio.bfq.weight", given(io.weight()))?;
    for device in io.weight_device().iter().flatten() {
        let line = |weight| format!("{}:{} {weight}", device.major(), device.minor());
        writer.set("blkio.bfq.weight_device", given(device.weight()).map(line))?;
    }
    for (file, devices) in [
        ("blkio.throttle.read_bps_device", io.throttle_read_bps_device()),
        ("blkio.throttle.write_bps_device", io.throttle_write_bps_device()),
        ("blkio.throttle.read_iops_device", io.throttle_read_iops_device()),
        ("blkio.throttle.write_iops_device", io.throttle_write_iops_device()),
    ] {
        for device in devices.iter().flatten() {
            writer
                .write(file, format!("{}:{} {}", device.major(), device.minor(), device.rate()))?;
        }
    }
    Ok(())
}

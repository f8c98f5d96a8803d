//! The CPU affinity of an exec: `process.execCPUAffinity` and `berth.exec-cpus` together.

use anyhow::{Context, Result};
use berth_cgroups::Cgroup;
use berth_config::CpuSet;
use berth_config::request::ExecCpus;
use oci_spec::runtime::Process;

use crate::container::Container;

/// The CPUs to which an exec in `cgroup` is narrowed in the end, if it is.
pub fn exec_cpus(
    container: &Container,
    cgroup: &Cgroup,
    process: &Process,
) -> Result<Option<CpuSet>> {
    let containers = || container.spec.process().as_ref()?.exec_cpu_affinity().as_ref();
    let affinity = process.exec_cpu_affinity().as_ref().or_else(containers);
    let last = cpu_list(affinity.and_then(|affinity| affinity.cpu_affinity_final().as_deref()))?;
    if container.record.exec_cpus != ExecCpus::First {
        return Ok(last);
    }
    let cpus = cgroup.effective_cpus()?;
    let first = cpus.iter().find(|&cpu| last.as_ref().is_none_or(|last| last.contains(cpu)));
    // A list that has none of the container's CPUs is left for the kernel to refuse.
    Ok(first.map(|cpu| CpuSet::from_iter([cpu])).or(last))
}

pub fn cpu_list(list: Option<&str>) -> Result<Option<CpuSet>> {
    let cpus: CpuSet = list.unwrap_or_default().parse().context("process.execCPUAffinity")?;
    Ok(Some(cpus).filter(|cpus| !cpus.is_empty()))
}

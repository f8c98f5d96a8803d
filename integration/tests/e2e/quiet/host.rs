//! The guest's own interrupts, NICs and kernel threads, as seen from outside the sandbox.

use std::collections::BTreeMap;
use std::fs;
use std::net::UdpSocket;
use std::process::Command;

use anyhow::{Result, ensure};
use berth_config::CpuSet;
use berth_integration::require_guest;
use berth_sys::interrupts::{Irq, Source};
use berth_sys::{ProcStat, affinity, cpu_mask};

pub const DEFAULT_AFFINITY: &str = "/proc/irq/default_smp_affinity";
pub const WORKQUEUES: &str = "/sys/devices/virtual/workqueue/cpumask";

pub fn sh(script: &str) -> Result<String> {
    require_guest()?;
    let output = Command::new("bash").args(["-euo", "pipefail", "-c", script]).output()?;
    ensure!(output.status.success(), "{script}: {output:?}");
    Ok(String::from_utf8(output.stdout)?.trim().to_owned())
}

/// The name of the NIC on a NUMA node.
pub fn nic(node: u32) -> Result<String> {
    sh(&format!("ls /sys/bus/pci/devices/{}/virtio*/net", pci_address(node)))
}

pub fn pci_address(node: u32) -> String {
    format!("0000:{}1:01.0", node + 1)
}

/// The interrupts of that NIC.
pub fn nic_interrupts(node: u32) -> Result<Vec<Irq>> {
    let numbers = sh(&format!("ls /sys/bus/pci/devices/{}/msi_irqs", pci_address(node)))?;
    numbers.lines().map(|number| Ok(Irq(number.parse()?))).collect()
}

/// Sends broadcasts from the NIC on node 0 to the one on node 1.
pub fn send_packets(count: usize) -> Result<()> {
    let (from, to) = (nic(0)?, nic(1)?);
    sh(&format!(
        "ip link set {to} up; ip link set {from} up; ip address replace 10.9.0.1/24 broadcast + dev {from}"
    ))?;
    let socket = UdpSocket::bind("10.9.0.1:0")?;
    socket.set_broadcast(true)?;
    for _ in 0..count {
        socket.send_to(b"x", "10.9.0.255:9")?;
        // Packets that arrive together share an interrupt.
        std::thread::sleep(std::time::Duration::from_millis(2));
    }
    Ok(())
}

/// How many of `irqs` have been handled by `cpus`.
pub fn count_on(cpus: &CpuSet, irqs: &[Irq]) -> Result<u64> {
    let is_counted = |source: &Source| source.irq().is_some_and(|irq| irqs.contains(&irq));
    let devices = Source::hardware()?.into_iter().filter(is_counted);
    Ok(devices.flat_map(|it| it.counts).filter(|(cpu, _)| cpus.contains(*cpu)).map(|it| it.1).sum())
}

/// Every affinity that can be written, by its file.
pub fn affinities() -> Result<BTreeMap<String, CpuSet>> {
    let mut found = BTreeMap::new();
    for file in Irq::all().filter(|irq| irq.is_movable()).map(Irq::affinity_file) {
        found.insert(file.display().to_string(), fs::read_to_string(file)?.trim().parse()?);
    }
    for file in [DEFAULT_AFFINITY, WORKQUEUES] {
        found.insert(
            file.to_owned(),
            cpu_mask::parse(&fs::read_to_string(file)?).unwrap_or_default(),
        );
    }
    Ok(found)
}

/// Those of [`affinities`] that include any of `cpus`.
pub fn reaching(cpus: &str) -> Result<Vec<String>> {
    let cpus: CpuSet = cpus.parse()?;
    Ok(affinities()?.into_iter().filter(|(_, own)| own.intersects(&cpus)).map(|it| it.0).collect())
}

pub fn wake_latencies() -> Result<String> {
    sh("echo $(cat /sys/devices/system/cpu/cpu[0-7]/power/pm_qos_resume_latency_us)")
}

fn processes() -> impl Iterator<Item = (u32, ProcStat)> {
    let names = fs::read_dir("/proc").into_iter().flatten().flatten().map(|it| it.file_name());
    let pids = names.filter_map(|name| name.to_str()?.parse().ok());
    pids.filter_map(|pid: u32| Some((pid, ProcStat::read(pid).ok()??)))
}

/// The affinity of each kernel thread that can be moved, by its name.
pub fn kernel_threads() -> BTreeMap<String, CpuSet> {
    let movable = processes().filter(|(_, it)| it.is_kernel_thread() && !it.has_fixed_affinity());
    movable.filter_map(|(pid, it)| Some((it.name().to_owned(), affinity::get(pid).ok()?))).collect()
}

/// For each thread that was last on one of `cpus`, how often it has been given a CPU.
pub fn runs_on(cpus: &CpuSet) -> BTreeMap<String, u64> {
    let threads = processes()
        .flat_map(|(pid, _)| fs::read_dir(format!("/proc/{pid}/task")))
        .flatten()
        .flatten();
    let runs = |dir: std::path::PathBuf| {
        let stat = ProcStat::read(dir.strip_prefix("/proc").ok()?.display()).ok()??;
        let runs = fs::read_to_string(dir.join("schedstat"))
            .ok()?
            .split_whitespace()
            .nth(2)?
            .parse()
            .ok()?;
        cpus.contains(stat.number(39)? as u32)
            .then(|| (format!("{} {}", dir.display(), stat.name()), runs))
    };
    threads.filter_map(|thread| runs(thread.path())).collect()
}

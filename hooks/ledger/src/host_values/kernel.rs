//! Reading and writing the host's values.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use berth_config::CpuSet;
use berth_sys::files::{self, FileError, unless_gone};
use berth_sys::interrupts::Irq;
use berth_sys::{ProcStat, affinity, cpu_mask};
use rustix::io::Errno;

use super::irqbalance;
use super::object::Object;

const DEFAULT_AFFINITY: &str = "/proc/irq/default_smp_affinity";
const WORKQUEUES: &str = "/sys/devices/virtual/workqueue/cpumask";
/// Since Linux 6.8, `cpumask` also lacks the CPUs of isolated partitions, and this has what was written.
const WORKQUEUES_REQUESTED: &str = "/sys/devices/virtual/workqueue/cpumask_requested";
/// The parent of all other kernel threads.
pub const KTHREADD: u32 = 2;
/// The field of proc_pid_stat(5).
const START_TIME: usize = 22;

/// [`RealKernel`] is the host's, and the tests have a fake.
pub trait Kernel {
    /// Everything that can be kept off a CPU.
    fn movable_objects(&self) -> Vec<Object>;

    fn read(&self, object: &Object) -> Result<String, FileError>;

    fn write(&self, object: &Object, value: &str) -> Result<(), FileError>;

    /// The CPUs of an interrupt's NUMA node. Empty if it has none.
    fn local_cpus(&self, interrupt: u32) -> CpuSet;
}

pub struct RealKernel;

impl Kernel for RealKernel {
    fn movable_objects(&self) -> Vec<Object> {
        let mut objects = vec![Object::DefaultAffinity, Object::Workqueues];
        objects.extend(irqbalance::running().map(Object::Irqbalance));
        objects
            .extend(Irq::all().filter(|irq| irq.is_movable()).map(|irq| Object::Interrupt(irq.0)));
        objects.extend(kernel_threads());
        objects
    }

    fn read(&self, object: &Object) -> Result<String, FileError> {
        let cpus = match *object {
            Object::WakeLatency(cpu) => return files::parse(&latency_file(cpu)),
            Object::Irqbalance(pid) => irqbalance::banned(pid)?,
            Object::DefaultAffinity => read_mask(DEFAULT_AFFINITY)?,
            Object::Interrupt(number) => files::parse(&Irq(number).affinity_file())?,
            Object::Workqueues => unless_gone(read_mask(WORKQUEUES_REQUESTED))?
                .map_or_else(|| read_mask(WORKQUEUES), Ok)?,
            Object::KernelThread { pid, .. } => {
                let is_same = movable_thread(pid).as_ref() == Some(object);
                let read = if is_same { affinity::get(pid) } else { Err(Errno::SRCH.into()) };
                read.map_err(FileError::at("get the affinity of", &thread_dir(pid)))?
            }
        };
        Ok(cpus.to_string())
    }

    fn write(&self, object: &Object, value: &str) -> Result<(), FileError> {
        let cpus = || value.parse::<CpuSet>().unwrap_or_default();
        match *object {
            Object::WakeLatency(cpu) => files::write(&latency_file(cpu), value),
            Object::Irqbalance(pid) => irqbalance::ban(pid, &cpus()),
            Object::DefaultAffinity => {
                files::write(Path::new(DEFAULT_AFFINITY), cpu_mask::format(&cpus()))
            }
            Object::Interrupt(number) => files::write(&Irq(number).affinity_file(), value),
            Object::Workqueues => files::write(Path::new(WORKQUEUES), cpu_mask::format(&cpus())),
            Object::KernelThread { pid, .. } => affinity::set(pid, &cpus())
                .map_err(FileError::at("set the affinity of", &thread_dir(pid))),
        }
    }

    fn local_cpus(&self, interrupt: u32) -> CpuSet {
        Irq(interrupt).local_cpus().unwrap_or_default()
    }
}

/// The CPUs that are in no partition now. `None` on cgroup v1.
pub fn unpartitioned_cpus() -> Option<CpuSet> {
    files::parse(Path::new("/sys/fs/cgroup/cpuset.cpus.effective")).ok()
}

/// The CPUs of isolated partitions. The kernel takes them from the workqueues when such a partition
/// changes, but not from a mask that is written afterwards.
pub fn isolated_from_workqueues() -> CpuSet {
    read_mask("/sys/devices/virtual/workqueue/cpumask_isolated").unwrap_or_default()
}

/// None in a PID namespace.
fn kernel_threads() -> Vec<Object> {
    let Some(kthreadd) = movable_thread(KTHREADD) else { return Vec::new() };
    let children = files::read(&thread_dir(KTHREADD).join(format!("task/{KTHREADD}/children")));
    let children = children.unwrap_or_default();
    let pids = children.split_whitespace().filter_map(|pid| pid.parse().ok());
    pids.filter_map(movable_thread).chain([kthreadd]).collect()
}

fn movable_thread(pid: u32) -> Option<Object> {
    let stat = ProcStat::read(pid).ok()??;
    let start_time = stat.number(START_TIME)?;
    (stat.is_kernel_thread() && !stat.has_fixed_affinity())
        .then_some(Object::KernelThread { pid, start_time })
}

fn thread_dir(pid: u32) -> PathBuf {
    format!("/proc/{pid}").into()
}

/// See Documentation/ABI/testing/sysfs-devices-power.
fn latency_file(cpu: u32) -> PathBuf {
    format!("/sys/devices/system/cpu/cpu{cpu}/power/pm_qos_resume_latency_us").into()
}

fn read_mask(path: &str) -> Result<CpuSet, FileError> {
    let path = Path::new(path);
    cpu_mask::parse(&files::read(path)?)
        .ok_or_else(|| FileError::at("parse", path)(ErrorKind::InvalidData))
}

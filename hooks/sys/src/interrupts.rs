//! The host's interrupts, from `/proc` (Documentation/core-api/irq/irq-affinity.rst).

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use berth_config::CpuSet;

use crate::files::{self, FileError};

/// A row of `/proc/interrupts` or `/proc/softirqs`.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Source {
    /// The number of a device's interrupt, or a label such as `LOC` or `NET_RX`.
    pub label: String,
    /// A device's handlers, or what the label stands for.
    pub name: String,
    /// How often each CPU has handled it since boot.
    pub counts: BTreeMap<u32, u64>,
}

/// A device's interrupt, by its number.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Irq(pub u32);

impl Source {
    /// The rows of `/proc/interrupts`.
    pub fn hardware() -> Result<Vec<Self>, FileError> {
        Self::read(Path::new("/proc/interrupts"))
    }

    /// The rows of `/proc/softirqs`.
    pub fn software() -> Result<Vec<Self>, FileError> {
        Self::read(Path::new("/proc/softirqs"))
    }

    /// `None` if it is no device's.
    pub fn irq(&self) -> Option<Irq> {
        self.label.parse().ok().map(Irq)
    }

    fn read(path: &Path) -> Result<Vec<Self>, FileError> {
        let bytes = fs::read(path).map_err(FileError::at("read", path))?;
        Ok(Self::parse(&String::from_utf8_lossy(&bytes)))
    }

    fn parse(text: &str) -> Vec<Self> {
        let mut lines = text.lines();
        let heads = lines.next().unwrap_or_default().split_whitespace();
        let cpus =
            Vec::from_iter(heads.map_while(|it| it.strip_prefix("CPU")?.parse::<u32>().ok()));
        let of_line = |line: &str| {
            let (label, rest) = line.trim().split_once(':')?;
            let mut words = rest.split_whitespace();
            // A row such as ERR has one number for the whole host, and is left out.
            let counts = cpus.iter().map(|&cpu| Some((cpu, words.next()?.parse().ok()?)));
            let counts = counts.collect::<Option<_>>()?;
            // A device's row has the controller and the trigger first, and two spaces after those.
            let name = match label.parse::<u32>() {
                Ok(_) => rest.rsplit("  ").next()?.trim().to_owned(),
                Err(_) => Vec::from_iter(words).join(" "),
            };
            Some(Self { label: label.to_owned(), name, counts })
        };
        lines.filter_map(of_line).collect()
    }
}

impl Irq {
    /// Every one, also those that no driver uses yet.
    pub fn all() -> impl Iterator<Item = Self> {
        let entries = fs::read_dir("/proc/irq").into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(Self))
    }

    /// The file with the CPUs to which it may be sent.
    pub fn affinity_file(self) -> PathBuf {
        self.file("smp_affinity_list")
    }

    /// Whether that file can be written. It cannot if the kernel manages the affinity, as for the
    /// queues of a disk.
    pub fn is_movable(self) -> bool {
        self.affinity_file().metadata().is_ok_and(|meta| !meta.permissions().readonly())
    }

    /// The CPUs to which it is sent. On x86 a move takes effect only at its next occurrence, so
    /// CPUs that its affinity has lost are left out.
    pub fn target(self) -> Option<CpuSet> {
        let allowed: CpuSet = files::parse(&self.affinity_file()).ok()?;
        let effective = files::parse::<CpuSet>(&self.file("effective_affinity_list"));
        Some(effective.map(|effective| &effective & &allowed).unwrap_or(allowed))
    }

    /// The CPUs of its device's NUMA node, if the kernel names one.
    pub fn local_cpus(self) -> Option<CpuSet> {
        let node: u32 = files::parse(&self.file("node")).ok()?;
        files::parse(Path::new(&format!("/sys/devices/system/node/node{node}/cpulist"))).ok()
    }

    fn file(self, name: &str) -> PathBuf {
        format!("/proc/irq/{}/{name}", self.0).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_have_a_count_for_each_cpu_of_the_heading() {
        let text = "  CPU0  CPU3\n 24:  1  20  PCI-MSIX-0000:21:01.0   1-edge      virtio1-input.0\n\
                    LOC:  300  4000   Local timer interrupts\nERR:  9\n";
        let rows = Source::parse(text);
        let rows = Vec::from_iter(rows.iter().map(|it| (it.irq(), &*it.name, it.counts[&3])));
        assert_eq!(
            rows,
            [(Some(Irq(24)), "virtio1-input.0", 20), (None, "Local timer interrupts", 4000)]
        );
    }
}

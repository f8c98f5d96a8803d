//! The NUMA nodes of devices, from sysfs.

use std::fs;
use std::path::{Path, PathBuf};

use berth_config::CpuSet;
use berth_sys::files;

/// NVIDIA's driver does not register its character devices in sysfs.
const NVIDIA_MAJOR: u64 = 195;
/// How many interfaces may be stacked, as in a VLAN on a bond. It is the kernel's `MAX_NEST_DEV`.
const MAX_DEPTH: usize = 8;

/// Something that a container can be near.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// A network interface of the host.
    Interface(String),
    /// A PCI function, by its address.
    Pci(String),
    /// A character device, by its major and minor number.
    Character(u64, u64),
    /// A block device.
    Block(u64, u64),
}

impl Device {
    /// The nodes of the hardware behind it, which are none if the kernel names none. `None` if the
    /// host has no such device.
    pub fn nodes(&self) -> Option<CpuSet> {
        self.nodes_under(Path::new("/"))
    }

    pub(crate) fn nodes_under(&self, root: &Path) -> Option<CpuSet> {
        let path = match self {
            Self::Interface(name) => format!("sys/class/net/{name}"),
            Self::Pci(address) => format!("sys/bus/pci/devices/{address}"),
            Self::Character(NVIDIA_MAJOR, minor) => {
                return Self::Pci(nvidia_address(root, *minor)?).nodes_under(root);
            }
            Self::Character(major, minor) => format!("sys/dev/char/{major}:{minor}"),
            Self::Block(major, minor) => format!("sys/dev/block/{major}:{minor}"),
        };
        let path = root.join(path);
        path.is_dir().then(|| nodes_of(root, &path, MAX_DEPTH))
    }
}

fn nodes_of(root: &Path, link: &Path, depth: usize) -> CpuSet {
    let (Ok(dir), Some(depth)) = (link.canonicalize(), depth.checked_sub(1)) else {
        return CpuSet::default();
    };
    // The file belongs to the PCI function, which is an ancestor. It has -1 for an unknown node.
    let node = |dir: &Path| files::parse::<u16>(&dir.join("numa_node")).ok().map(u32::from);
    if let Some(node) = dir.ancestors().find_map(node).filter(|&node| node < CpuSet::LIMIT) {
        return CpuSet::from_iter([node]);
    }
    let mut below = entries(&dir);
    below.retain(|path| {
        path.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(b"lower_"))
    });
    below.extend(entries(&dir.join("slaves")));
    if let Some(group) =
        dir.file_name().filter(|_| dir.parent().is_some_and(|it| it.ends_with("vfio")))
    {
        below.extend(entries(&root.join("sys/kernel/iommu_groups").join(group).join("devices")));
    }
    Vec::from_iter(below.iter().map(|link| nodes_of(root, link, depth))).iter().sum()
}

fn nvidia_address(root: &Path, minor: u64) -> Option<String> {
    let has_minor = |gpu: &PathBuf| {
        let text = files::read(&gpu.join("information")).unwrap_or_default();
        let value = text.lines().find_map(|line| line.strip_prefix("Device Minor:"));
        value.is_some_and(|value| value.trim().parse() == Ok(minor))
    };
    let gpu = entries(&root.join("proc/driver/nvidia/gpus")).into_iter().find(has_minor)?;
    Some(gpu.file_name()?.to_str()?.to_owned())
}

fn entries(dir: &Path) -> Vec<PathBuf> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

//! What a spec says of the hardware that its CPUs should be close to: devices and huge pages.

use berth_config::request::{Near, Numa, Request};
use berth_config::{CpuSet, Size};
use berth_placement::huge_pages::HugePages;
use berth_placement::{Device, Locality, Topology};
use serde_json::Value;

use crate::error::Error;
use crate::spec::RawSpec;

/// The NUMA nodes that `berth.near` stands for. Empty if there is no preference.
pub fn nodes_near(request: &Request, spec: &RawSpec) -> Result<CpuSet, Error> {
    let Some(near) = &request.near else { return Ok(CpuSet::default()) };
    let refuse = |problem| Error::Near { near: near.to_string(), problem };
    let nodes = match near {
        Near::Interface(name) => Device::Interface(name.clone())
            .nodes()
            .ok_or_else(|| refuse("the host has no such network interface"))?,
        Near::Pci(address) => Device::Pci(address.clone())
            .nodes()
            .ok_or_else(|| refuse("the host has no such PCI function"))?,
        _ => Vec::from_iter(devices(spec).filter_map(|device| device.nodes())).iter().sum(),
    };
    // With one node, every CPU is near every device, and the kernel may name none.
    if nodes.is_empty() && Locality::read(&Topology::online()?)?.nodes.len() > 1 {
        let problem = "the kernel names no NUMA node for it";
        if request.numa == Numa::Require {
            return Err(refuse(problem));
        }
        log::warn!("ignoring {}", refuse(problem));
    }
    Ok(nodes)
}

/// `linux.devices` and `linux.netDevices`.
fn devices(spec: &RawSpec) -> impl Iterator<Item = Device> {
    let linux = &spec.value()["linux"];
    let node = |device: &Value| {
        let [major, minor] = ["major", "minor"].map(|key| device[key].as_u64().unwrap_or(0));
        match device["type"].as_str()? {
            "c" | "u" => Some(Device::Character(major, minor)),
            "b" => Some(Device::Block(major, minor)),
            _ => None,
        }
    };
    let names = linux["netDevices"].as_object().into_iter().flatten().map(|(name, _)| name);
    let interfaces = names.filter(|name| !name.contains('/')).cloned().map(Device::Interface);
    linux["devices"].as_array().into_iter().flatten().filter_map(node).chain(interfaces)
}

/// The limits on huge pages. kubelet sends one of 0 for each size that a container does not use.
pub fn huge_pages(spec: &RawSpec) -> HugePages {
    let resources = &spec.value()["linux"]["resources"];
    let listed = resources["hugepageLimits"].as_array().into_iter().flatten();
    let listed = listed.filter_map(|it| it["pageSize"].as_str().zip(it["limit"].as_u64()));
    let unified =
        resources["unified"].as_object().into_iter().flatten().filter_map(|(file, limit)| {
            let size = file.strip_prefix("hugetlb.")?.strip_suffix(".max")?;
            Some((size, limit.as_str()?.parse::<Size>().ok()?.0))
        });
    // The largest values stand for no limit.
    let limits = listed.chain(unified).filter(|(_, limit)| (1..1 << 60).contains(limit));
    limits.filter_map(|(size, limit)| Some((size.parse::<Size>().ok()?.0, limit))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_real_limits_on_huge_pages_count() {
        let json = br#"{"linux":{"resources":{"unified":{"hugetlb.64KB.max":"1M","hugetlb.32MB.max":"max"},
            "hugepageLimits":[{"pageSize":"2MB","limit":4194304},{"pageSize":"1GB","limit":0},
            {"pageSize":"16GB","limit":9223372036854775807}]}}}"#;
        let expected = HugePages::from([(64 << 10, 1 << 20), (2 << 20, 4 << 20)]);
        assert_eq!(huge_pages(&RawSpec::parse(json).unwrap()), expected);
    }
}

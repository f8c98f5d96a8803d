//! Choices on sysfs trees that are shaped like real machines.

use std::os::unix::fs::symlink;
use std::path::PathBuf;

use berth_config::CpuSet;
use berth_config::request::{CoreType, Near, Numa, Reservation};
use berth_config::settings::Cores;

use super::generators::count_request;
use crate::huge_pages::{HugePages, nodes_without_under};
use crate::*;

const CPUS: &str = "sys/devices/system/cpu";
const NODES: &str = "sys/devices/system/node";

struct Machine(tempfile::TempDir);

impl Machine {
    /// `cores`, `caches` and `nodes` are lists of CPUs, separated by spaces.
    fn new(cores: &str, caches: &str, nodes: &str) -> Self {
        let machine = Self(tempfile::tempdir().unwrap());
        for (groups, file) in [
            (cores, "topology/thread_siblings_list"),
            (caches, "cache/index0/shared_cpu_list"),
            (nodes, "topology/core_siblings_list"),
        ] {
            groups.split(' ').for_each(|group| machine.write_each(group, file, group));
        }
        machine.write(&format!("{CPUS}/online"), &nodes.replace(' ', ","));
        machine.write(&format!("{CPUS}/nohz_full"), "(null)");
        machine.write(&format!("{NODES}/online"), &format!("0-{}", nodes.matches(' ').count()));
        for (node, cpus) in nodes.split(' ').enumerate() {
            machine.write(&format!("{NODES}/node{node}/cpulist"), cpus);
        }
        machine
    }

    /// Siblings are 8 apart, and the sockets take turns.
    fn two_sockets() -> Self {
        let nodes = "0,2,4,6,8,10,12,14 1,3,5,7,9,11,13,15";
        Self::new("0,8 1,9 2,10 3,11 4,12 5,13 6,14 7,15", nodes, nodes)
    }

    fn path(&self, name: &str) -> PathBuf {
        let path = self.0.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    fn write(&self, name: &str, content: &str) {
        std::fs::write(self.path(name), format!("{content}\n")).unwrap();
    }

    fn write_each(&self, cpus: &str, file: &str, content: &str) {
        set(cpus).iter().for_each(|cpu| self.write(&format!("{CPUS}/cpu{cpu}/{file}"), content));
    }

    fn link(&self, name: &str, device: &str) {
        self.write(&format!("sys/devices/{device}/uevent"), "");
        symlink(self.path(&format!("sys/devices/{device}")), self.path(name)).unwrap();
    }

    fn read(&self) -> (Topology, Locality) {
        let topology = Topology::read_from(&self.path(CPUS), usize::MAX).unwrap();
        let locality = Locality::read_from(&self.path(CPUS), &topology.online).unwrap();
        (topology, locality)
    }

    /// The CPUs, or the reason for a refusal.
    fn choose(&self, count: u32, constraints: &Constraints) -> String {
        self.allocate(&count_request(count), constraints)
    }

    fn allocate(&self, request: &CpuRequest, constraints: &Constraints) -> String {
        let (topology, locality) = self.read();
        allocate(&topology, &locality, &Cores::default(), &[], request, constraints)
            .map_or_else(|it| it.reason.to_string(), |it| it.placement.cpus.to_string())
    }
}

fn set(list: &str) -> CpuSet {
    list.parse().unwrap()
}

fn of_type(kind: CoreType) -> Constraints {
    Constraints { core_type: Some(kind), ..Constraints::default() }
}

#[test]
fn a_hybrid_x86_gives_its_performance_cores_first_and_mixes_kinds_last() {
    let machine = Machine::new("0-1 2-3 4 5 6", "0-6", "0-6");
    machine.write("sys/devices/cpu_core/cpus", "0-3");
    let plain = Constraints::default();
    assert_eq!([1, 2, 3, 4].map(|count| machine.choose(count, &plain)), ["2", "2-3", "4-6", "2-5"]);
    assert_eq!(machine.choose(1, &of_type(CoreType::Efficiency)), "4");
    assert_eq!(machine.choose(1, &of_type(CoreType::Any)), "4");
    let fast = of_type(CoreType::Performance);
    assert_eq!(
        machine.choose(3, &fast),
        "cannot reserve 3 CPUs of performance cores: too few are free"
    );
    let listed =
        CpuRequest { reservation: Some(Reservation::Exact(set("3-4"))), ..count_request(1) };
    assert!(machine.allocate(&listed, &fast).ends_with("performance cores, which are 0-3"));

    let (topology, locality) = machine.read();
    let why = explain(&topology, &locality, &plain, None, &set("4-6"));
    assert_eq!(why[0], "They are efficiency cores: too few faster ones fit.");
}

#[test]
fn an_arm_cpu_has_a_kind_for_each_capacity() {
    let machine = Machine::new("0 1 2 3 4 5 6 7", "0-7", "0-7");
    for (cpus, capacity) in [("0-3", "280"), ("4-5", "820"), ("6", "790"), ("7", "1024")] {
        machine.write_each(cpus, "cpu_capacity", capacity);
    }
    let chosen = [1, 2, 3, 4, 7].map(|count| machine.choose(count, &Constraints::default()));
    assert_eq!(chosen, ["7", "4-5", "4-6", "4-7", "1-7"]);
    assert_eq!(machine.choose(2, &of_type(CoreType::Efficiency)), "1-2");
}

#[test]
fn a_chiplet_cpu_has_one_kind_of_core_and_a_quiet_reservation_prefers_nohz_full() {
    let machine = Machine::new("0,6 1,7 2,8 3,9 4,10 5,11", "0-2,6-8 3-5,9-11", "0-11");
    machine.write_each("0-11", "cpu_capacity", "1024");
    machine.write_each("1,7", "cpu_capacity", "960");
    assert_eq!(machine.choose(6, &of_type(CoreType::Performance)), "3-5,9-11");
    assert!(machine.choose(1, &of_type(CoreType::Efficiency)).ends_with("which are none"));

    machine.write(&format!("{CPUS}/nohz_full"), "4-5,10-11");
    let quiet = Constraints { is_quiet: true, ..Constraints::default() };
    assert_eq!(machine.choose(2, &Constraints::default()), "1,7");
    assert_eq!([2, 6].map(|count| machine.choose(count, &quiet)), ["4,10", "3-5,9-11"]);
    // Two threads would share one CPU of `isolcpus`, unless the application pins them.
    machine.write(&format!("{CPUS}/isolated"), "4-5,10-11");
    assert_eq!([1, 2].map(|count| machine.choose(count, &quiet)), ["4", "3,9"]);
    assert_eq!(machine.choose(2, &Constraints { is_unbalanced: true, ..quiet }), "4,10");
}

#[test]
fn a_device_is_on_the_nodes_of_the_pci_functions_behind_it() {
    let machine = Machine::two_sockets();
    for (address, node) in [("0000:17:00.0", "0"), ("0000:b1:00.0", "1"), ("0000:00:01.0", "-1")] {
        machine.link(&format!("sys/bus/pci/devices/{address}"), &format!("pci/{address}"));
        machine.write(&format!("sys/devices/pci/{address}/numa_node"), node);
    }
    let (first, second) = ("pci/0000:17:00.0/net/eth0", "pci/0000:b1:00.0/virtio1/net/eth1");
    for (name, device) in [
        ("sys/class/net/eth1", second),
        ("sys/class/net/lo", "virtual/net/lo"),
        ("sys/class/net/bond0", "virtual/net/bond0"),
        ("sys/devices/virtual/net/bond0/lower_eth0", first),
        ("sys/devices/virtual/net/bond0/lower_eth1", second),
        ("sys/dev/block/259:0", "pci/0000:17:00.0/nvme/nvme0/nvme0n1"),
        ("sys/dev/char/240:0", "virtual/vfio/12"),
        ("sys/kernel/iommu_groups/12/devices/0000:b1:00.0", "pci/0000:b1:00.0"),
    ] {
        machine.link(name, device);
    }
    machine
        .write("proc/driver/nvidia/gpus/0000:b1:00.0/information", "IRQ: \t 9\nDevice Minor: \t 2");
    let interface = |name: &str| Device::Interface(name.to_owned());
    for (device, nodes) in [
        (interface("eth1"), Some("1")),
        (interface("bond0"), Some("0-1")),
        (interface("lo"), Some("")),
        (interface("eth9"), None),
        (Device::Pci("0000:00:01.0".into()), Some("")),
        (Device::Block(259, 0), Some("0")),
        (Device::Character(240, 0), Some("1")),
        (Device::Character(195, 2), Some("1")),
        (Device::Character(195, 255), None),
    ] {
        assert_eq!(device.nodes_under(machine.0.path()), nodes.map(set), "{device:?}");
    }
}

#[test]
fn near_is_a_preference_unless_a_node_is_required() {
    let machine = Machine::two_sockets();
    let near = |node, numa| Constraints { near: set(node), numa, ..Constraints::default() };
    assert_eq!(machine.choose(2, &Constraints::default()), "2,10");
    assert_eq!(machine.choose(2, &near("1", Numa::Prefer)), "1,9");
    assert_eq!(machine.choose(8, &near("0", Numa::Prefer)), "1,3,5,7,9,11,13,15");
    assert!(machine.choose(8, &near("0", Numa::Require)).contains("on NUMA node 0, as berth.near"));

    let ((topology, locality), eth0) = (machine.read(), Near::Interface("eth0".into()));
    let why =
        |cpus| explain(&topology, &locality, &near("0", Numa::Prefer), Some(&eth0), &set(cpus));
    assert_eq!(why("2,10")[0], "They are near eth0, on NUMA node 0.");
    assert_eq!(why("1,9")[0], "They are not all near eth0: NUMA node 0 has too few that fit.");
}

#[test]
fn a_waiter_for_a_full_node_keeps_no_cpu_of_another() {
    let (topology, locality) = Machine::two_sockets().read();
    let held = vec![Held::new("db".into(), set("1,3,5,7,9,11,13"))];
    let constraints = Constraints { numa: Numa::Node(1), held, ..Constraints::default() };
    let waiter = Waiter::new("first".into(), count_request(2), constraints);
    let kept = kept_for_waiters(&topology, &locality, &Cores::default(), &[], &[waiter], true);
    assert_eq!(kept, [Held::new("first".into(), set("15"))]);
}

#[test]
fn grants_keep_cpus_of_the_pods_though_others_are_free() {
    let machine = Machine::two_sockets();
    let choose = |count, granted, of_pods: &str| {
        machine.choose(
            count,
            &Constraints { granted, of_pods: set(of_pods), ..Constraints::default() },
        )
    };
    assert_eq!(choose(2, 0, "0,2,10"), "2,10");
    assert_eq!(choose(2, 2, "0,2,10"), "4,12");
    assert_eq!(set(&choose(13, 1, "0,2,10")), &set("1-7,9-15") - &set("10"));
    assert!(choose(13, 2, "0,2,10").ends_with("2 of the free ones are granted to pods"));
}

#[test]
fn memory_is_bound_only_to_a_node_that_has_the_huge_pages() {
    let machine = Machine::two_sockets();
    for (node, all, free) in [(0, "8", "1"), (1, "8", "8")] {
        let pool = format!("{NODES}/node{node}/hugepages/hugepages-2048kB");
        machine.write(&format!("{pool}/nr_hugepages"), all);
        machine.write(&format!("{pool}/free_hugepages"), free);
    }
    let limit = HugePages::from([(2 << 20, 10 << 20)]);
    let choose = |numa, bound: &[_]| {
        let without_huge_pages = nodes_without_under(&machine.path(NODES), &limit, bound).unwrap();
        machine.choose(2, &Constraints { numa, without_huge_pages, ..Constraints::default() })
    };
    assert_eq!([choose(Numa::Require, &[]), choose(Numa::Prefer, &[])], ["1,9"; 2]);
    assert!(choose(Numa::Node(0), &[]).ends_with("are free on NUMA node 0"));
    assert!(choose(Numa::Require, &[(1, &limit)]).ends_with("are free on NUMA node 0-1"));
    assert_eq!(choose(Numa::Prefer, &[(1, &limit)]), "2,10");
}

//! What a reservation costs: choosing its CPUs, and moving the neighbours off them.

use std::hint::black_box;
use std::time::Instant;

use anyhow::Result;
use berth_config::CpuSet;
use berth_config::request::{Numa, Reservation, Smt};
use berth_config::settings::Cores;
use berth_integration::TestEnv;
use berth_placement::{
    Class, Constraints, CpuRequest, Locality, PlacedContainer, Placement, Topology, allocate,
};

use crate::measure::{OURS, Rig, Samples, WITH_RUNC, in_turn, medians, milliseconds};
use crate::page::{Table, figure, ratio};

const ROUNDS: usize = 50;
const CORES: u32 = 1024;
const NEIGHBOUR_COUNTS: [usize; 4] = [0, 50, 100, 200];

/// 8 packages, 16 nodes, 128 caches and 2,048 CPUs, numbered as on x86.
fn large_host() -> (Topology, Locality) {
    let groups = |cores: u32| {
        let group = move |at| (at..at + cores).flat_map(|core| [core, core + CORES]).collect();
        (0..CORES).step_by(cores as usize).map(group)
    };
    let online = (0..2 * CORES).collect();
    let topology = Topology { online, isolated: CpuSet::default(), cores: groups(1).collect() };
    let mut locality = Locality::default();
    locality.nodes = (0..).zip(groups(64)).collect();
    (locality.packages, locality.caches) = (groups(128).collect(), groups(8).collect());
    (topology, locality)
}

/// Times the choice alone, on a synthetic host: once empty, and once in use.
pub fn choice() -> Result<String> {
    let (topology, locality) = large_host();
    let container = |class, cpus| PlacedContainer {
        name: "c".to_owned(),
        placement: Placement { class, cpus },
    };
    // Reservations of two CPUs each, scattered over the host, and shared containers.
    let pair = |n: u32| (0..2).map(|k| 1 + (2 * n + k) * 617 % (2 * CORES - 1)).collect();
    let reserved = (0..200).map(|n| container(Class::Reserved, pair(n)));
    let shared = (0..200).map(|_| container(Class::Shared, topology.online.clone()));
    let in_use: Vec<_> = reserved.chain(shared).collect();

    let mut table = Table::new(&["A choice on 2,048 CPUs, ms", "empty", "beside 400 containers"]);
    for (name, count, smt, numa) in [
        ("2 CPUs", 2_u32, Smt::Pack, Numa::Prefer),
        ("64 CPUs, `numa=require`", 64, Smt::Pack, Numa::Require),
        ("200 CPUs, `smt=off`", 200, Smt::Off, Numa::Prefer),
        ("500 CPUs, `smt=whole`, `numa=spread`", 500, Smt::Whole, Numa::Spread),
        ("1,000 CPUs", 1000, Smt::Pack, Numa::Prefer),
    ] {
        let reservation = Some(Reservation::Count(count.try_into()?));
        let request = CpuRequest { reservation, pinned: None, within: CpuSet::every() };
        let mut constraints = Constraints::default();
        (constraints.smt, constraints.numa) = (smt, numa);
        let time = |containers: &[PlacedContainer]| {
            let samples = (0..ROUNDS).map(|_| {
                let (settings, began) = (Cores::default(), Instant::now());
                black_box(allocate(
                    &topology,
                    &locality,
                    &settings,
                    containers,
                    &request,
                    &constraints,
                )?);
                Ok(milliseconds(began.elapsed()))
            });
            anyhow::Ok(format!("{:.2}", Samples::new(samples.collect::<Result<_>>()?).median()))
        };
        table.row(name, [time(&[])?, time(&in_use)?]);
    }
    Ok(table.0)
}

/// Times the start of a reserved container beside ever more shared ones, all of which must move.
pub fn crowd() -> Result<String> {
    let rig = Rig::new(TestEnv::new()?)?;
    let mut reserving = rig.spec.clone();
    reserving["annotations"]["berth.cores"] = "1".into();
    let mut table =
        Table::new(&["Create + Start, ms", WITH_RUNC.name, "berth, reserving", "ratio"]);
    let mut running = 0;
    for neighbours in NEIGHBOUR_COUNTS {
        for index in running..neighbours {
            rig.launch(OURS, &format!("c{index}"), &rig.spec)?;
        }
        running = neighbours;
        let stacks = [(WITH_RUNC, &rig.spec), (OURS, &reserving)];
        let [times] = in_turn(ROUNDS, |at| Ok([rig.time_start(stacks[at].0, stacks[at].1)?]))?;
        let [stock, berth] = medians(&times);
        table.row(
            &format!("beside {neighbours} containers"),
            [figure(stock), figure(berth), ratio(berth, stock)],
        );
    }
    Ok(table.0)
}

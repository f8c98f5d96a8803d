//! What a reservation costs: choosing its CPUs, and clearing them.

use std::hint::black_box;
use std::time::Instant;

use anyhow::Result;
use berth_config::{Cores, CpuSet, Numa, Reservation, Smt};
use berth_hooks::placement::{Class, Conditions, Demand, Placement, Tenant, grant};
use berth_hooks::{Locality, Topology};
use berth_integration::{BERTH, Bed};

use crate::measure::{ROUNDS, RUNTIMES, launch, median, medians, milliseconds, time_start};

const CORES: u32 = 1024;
const CROWDS: [usize; 4] = [0, 50, 100, 200];

/// 8 packages, 16 nodes, 128 caches and 2,048 CPUs, numbered as on x86.
fn large_machine() -> (Topology, Locality) {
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

/// Times the choice alone, on a made-up machine that is empty and one that is in use.
pub fn choice() -> Result<()> {
    let (topology, locality) = large_machine();
    let tenant =
        |class, cpus| Tenant { name: "c".to_owned(), placement: Placement { class, cpus } };
    // Owners of two CPUs each, strewn over the machine, and shared containers.
    let owner = |n: u32| (0..2).map(|k| 1 + (2 * n + k) * 617 % (2 * CORES - 1)).collect();
    let owners = (0..200).map(|n| tenant(Class::Reserved, owner(n)));
    let shared = (0..200).map(|_| tenant(Class::Shared, topology.online.clone()));
    let in_use: Vec<_> = owners.chain(shared).collect();

    println!("| A choice on 2,048 CPUs, ms | empty | beside 400 containers |\n|---|--:|--:|");
    for (name, count, smt, numa) in [
        ("2 CPUs", 2_u32, Smt::Pack, Numa::Prefer),
        ("64 CPUs, `numa=require`", 64, Smt::Pack, Numa::Require),
        ("200 CPUs, `smt=off`", 200, Smt::Off, Numa::Prefer),
        ("500 CPUs, `smt=whole`, `numa=spread`", 500, Smt::Whole, Numa::Spread),
        ("1,000 CPUs", 1000, Smt::Pack, Numa::Prefer),
    ] {
        let reservation = Some(Reservation::Count(count.try_into()?));
        let demand = Demand { reservation, pinned: None, within: CpuSet::every() };
        let mut conditions = Conditions::default();
        (conditions.smt, conditions.numa) = (smt, numa);
        let time = |tenants: &[Tenant]| {
            let samples = (0..ROUNDS).map(|_| {
                let (policy, began) = (Cores::default(), Instant::now());
                black_box(grant(&topology, &locality, &policy, tenants, &demand, &conditions)?);
                Ok(milliseconds(began.elapsed()))
            });
            anyhow::Ok(median(samples.collect::<Result<_>>()?))
        };
        println!("| {name} | {:.2} | {:.2} |", time(&[])?, time(&in_use)?);
    }
    Ok(())
}

/// Times the start of a reserved container beside ever more shared ones, all of which must move.
pub fn crowd() -> Result<()> {
    let bed = Bed::new()?;
    let mut plain = bed.spec("")?;
    plain["process"]["args"] = ["sleep", "3600"].into();
    let mut reserving = plain.clone();
    reserving["annotations"]["berth.cores"] = "1".into();

    println!(
        "| Create + Start, ms | stock shim + runc | berth, reserving | ratio |\n|---|--:|--:|--:|"
    );
    let mut running = 0;
    for crowd in CROWDS {
        for index in running..crowd {
            launch(&bed, BERTH, &format!("c{index}"), &plain)?;
        }
        running = crowd;
        let [[stock, berth]] =
            medians(|at| Ok([time_start(&bed, RUNTIMES[at], [&plain, &reserving][at])?]))?;
        println!("| beside {crowd} containers | {stock:.1} | {berth:.1} | {:.2} |", berth / stock);
    }
    Ok(())
}

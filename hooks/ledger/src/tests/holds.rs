//! When a hold begins and ends.

use std::time::Duration;

use berth_cgroups::Driver;
use berth_config::CgroupPath;
use berth_placement::{Class, Placement};

use super::scenario::Scenario;
use crate::claim::Claim;
use crate::hold_name::{HoldName, HoldTerms};
use crate::process_id::ProcessId;

/// A running container on `cpu` that has the hold `name`, in a pod if that has a `/`.
fn holder(id: &str, cpu: u32, name: &str) -> Claim {
    let cgroup = CgroupPath::root().join(id).unwrap();
    let placement = Placement { class: Class::Reserved, cpus: [cpu].into_iter().collect() };
    let (driver, creator) = (Driver::Cgroupfs, ProcessId::NONE);
    let mut claim =
        Claim::new("ns".into(), id.into(), id.into(), cgroup, driver, placement, creator);
    let (pod_namespace, name) =
        name.split_once('/').map_or((None, name), |(a, b)| (Some(a.into()), b));
    let name =
        HoldName { namespace: "ns".into(), name: name.into(), pod_namespace, container: None };
    claim.terms.hold = Some(HoldTerms { name, length: Duration::from_secs(600) });
    claim
}

fn start(scenario: &Scenario, claim: &Claim, is_confirmed: bool) {
    let mut ledger = scenario.lock();
    scenario.host.cgroups.borrow_mut().entry(claim.id.clone()).or_default().is_populated = true;
    ledger.commit_claim(claim, |_| Ok(())).unwrap();
    if is_confirmed {
        ledger.confirm_hold(claim).unwrap();
    }
}

/// Returns the idle holds afterwards.
fn stop(scenario: &Scenario, claim: &Claim) -> Vec<String> {
    scenario.host.change(&claim.cgroup, |it| it.is_populated = false);
    let holds = scenario.lock().idle_holds().unwrap();
    holds.iter().map(|hold| format!("{} {}", hold.name(), hold.cpus())).collect()
}

#[test]
fn a_create_that_fails_neither_makes_a_hold_nor_changes_one() {
    let (scenario, first, other) = (Scenario::new(), holder("a", 1, "db"), holder("b", 2, "db"));
    start(&scenario, &first, false);
    assert_eq!(stop(&scenario, &first), [""; 0]);
    start(&scenario, &first, true);
    assert_eq!(stop(&scenario, &first), ["db 1"]);
    let before = scenario.lock().idle_holds().unwrap();
    start(&scenario, &other, false);
    stop(&scenario, &other);
    assert_eq!(scenario.lock().idle_holds().unwrap(), before);
}

#[test]
fn the_hold_has_the_cpus_of_whichever_container_ends_last() {
    for (is_replaced, held) in [(true, "db 2"), (false, "db 1")] {
        let (scenario, old, new) = (Scenario::new(), holder("a", 1, "db"), holder("b", 2, "db"));
        start(&scenario, &old, true);
        start(&scenario, &new, true);
        let (first, last) = if is_replaced { (&old, &new) } else { (&new, &old) };
        assert_eq!(stop(&scenario, first), [""; 0]);
        assert_eq!(stop(&scenario, last), [held]);
    }
}

#[test]
fn a_hold_survives_a_lost_ledger_and_ends_when_its_cpus_are_taken() {
    let (scenario, owner, taker) = (Scenario::new(), holder("a", 1, "db"), holder("b", 1, "other"));
    start(&scenario, &owner, true);
    scenario.lose_ledger();
    drop(scenario.lock());
    assert_eq!(stop(&scenario, &owner), ["db 1"]);
    start(&scenario, &taker, false);
    assert_eq!(stop(&scenario, &taker), [""; 0]);
}

#[test]
fn a_pod_namespace_keeps_its_four_newest_idle_holds() {
    let (scenario, mut idle) = (Scenario::new(), Vec::new());
    for (cpu, name) in (1..).zip(["x/e", "y/a", "x/d", "plain", "x/c", "x/b", "x/a"]) {
        let claim = holder(&format!("c{cpu}"), cpu, name);
        start(&scenario, &claim, true);
        idle = stop(&scenario, &claim);
    }
    assert_eq!(idle, ["y/a 2", "x/d 3", "plain 4", "x/c 5", "x/b 6", "x/a 7"]);
}

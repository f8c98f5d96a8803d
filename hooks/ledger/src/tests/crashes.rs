//! Whichever step is an operation's last, no CPU is shared and none is lost.

use berth_config::CpuSet;
use proptest::prelude::*;

use super::scenario::Action::{self, Delete, Exit, Join, Move, Repair, Reserve, Share};
use super::scenario::Scenario;

const IDS: [&str; 6] = ["web", "pinned", "db", "cache", "ended", "new"];

fn cpus(list: &str) -> CpuSet {
    list.parse().unwrap()
}

/// Two neighbours, two reservations, and one more whose container has ended without a delete.
fn busy_host() -> Scenario {
    let scenario = Scenario::new();
    for action in [
        Share("web", None),
        Share("pinned", Some(cpus("0-2,5"))),
        Reserve { id: "db", cpus: cpus("1-2"), partition: true },
        Reserve { id: "cache", cpus: cpus("3"), partition: false },
        Reserve { id: "ended", cpus: cpus("7"), partition: true },
        Exit("ended"),
    ] {
        scenario.run(&action, None);
    }
    scenario
}

fn operations() -> [Action; 11] {
    [
        Share("new", None),
        Reserve { id: "new", cpus: cpus("4-5"), partition: true },
        Reserve { id: "ended", cpus: cpus("6-7"), partition: false },
        Move("db", cpus("2,5")),
        Move("cache", cpus("6")),
        Move("web", cpus("4")),
        Move("db", cpus("")),
        Join("new", "db"),
        Delete("db"),
        Delete("web"),
        Repair,
    ]
}

#[test]
fn a_crash_after_any_step_shares_no_cpu_and_the_next_operation_finishes_the_work() {
    for (action, has_systemd) in
        operations().into_iter().flat_map(|it| [(it.clone(), false), (it, true)])
    {
        let crashes = (0..).take_while(|&step| {
            println!("{action:?}, with a crash after step {step}; systemd: {has_systemd}");
            let scenario = busy_host();
            scenario.host.has_systemd.set(has_systemd);
            let has_crashed = scenario.run(&action, Some(step));
            scenario.assert_exclusive();
            drop(scenario.lock());
            scenario.assert_reconciled();
            scenario.assert_deleting_restores_the_host(&IDS);
            has_crashed
        });
        // Releasing the ended reservation alone takes six.
        assert!(crashes.count() > 6, "{action:?} has too few steps");
    }
}

#[test]
fn a_move_that_crashes_leaves_the_old_cpus_or_the_new() {
    for (id, to) in [("db", "2,5"), ("db", "1"), ("db", ""), ("web", "4")] {
        let mut outcomes = Vec::new();
        for step in 0.. {
            let scenario = busy_host();
            let reserved = || {
                let claims = scenario.lock().live_claims().unwrap();
                claims.iter().find(|claim| claim.id == id).unwrap().reserved_cpus()
            };
            outcomes.extend((step == 0).then(reserved));
            let has_crashed = scenario.run(&Move(id, cpus(to)), Some(step));
            outcomes.push(reserved());
            if !has_crashed {
                break;
            }
        }
        outcomes.dedup();
        assert_eq!(outcomes[1..], [cpus(to)], "{id} to {to}");
    }
}

#[test]
fn a_change_that_the_host_refuses_shares_no_cpu() {
    let evicting = operations().into_iter().filter(|it| {
        matches!(it, Reserve { .. }) || matches!(it, Move(_, cpus) if !cpus.is_empty())
    });
    for action in evicting {
        let mut failures = 0;
        for change in 0.. {
            println!("{action:?}, with change {change} refused");
            let scenario = busy_host();
            drop(scenario.lock());
            scenario.host.fails_after.set(Some(change));
            let has_failed = scenario.try_run(&action).is_err();
            scenario.host.creating.take();
            if scenario.host.fails_after.take().is_some() {
                break;
            }
            scenario.assert_exclusive();
            // A release only warns of a neighbour that it cannot move back, and leaves that to a repair.
            match has_failed {
                true => drop(scenario.lock()),
                false => drop(scenario.run(&Repair, None)),
            }
            scenario.assert_reconciled();
            failures += usize::from(has_failed);
        }
        assert!(failures >= 3, "{action:?} ignored a neighbour that did not move");
    }
}

#[test]
fn repeating_an_operation_changes_nothing() {
    for action in operations() {
        let scenario = busy_host();
        let state = || {
            scenario.run(&action, None);
            (
                scenario.records(),
                scenario.host.cgroups.borrow().clone(),
                scenario.host.shim_avoids.borrow().clone(),
            )
        };
        assert_eq!(state(), state(), "{action:?}");
    }
}

#[test]
fn a_widening_that_systemd_runs_late_brings_no_neighbour_onto_a_new_reservation() {
    let scenario = busy_host();
    scenario.host.has_systemd.set(true);
    drop(scenario.lock());
    scenario.host.freeze_systemd();
    scenario.run(&Delete("db"), None);
    // The neighbours' files still leave these CPUs out.
    let successor = Reserve { id: "new", cpus: cpus("1-2"), partition: false };
    assert!(scenario.try_run(&successor).unwrap_err().is_unavailable());
    scenario.host.creating.take();

    scenario.host.thaw_systemd();
    scenario.run(&successor, None);
    scenario.assert_exclusive();
    scenario.assert_reconciled();
}

#[test]
fn a_lost_ledger_is_rebuilt_whichever_step_of_that_is_the_last() {
    let crashes = (0..).take_while(|&step| {
        let scenario = busy_host();
        drop(scenario.lock());
        let before = scenario.records();
        scenario.lose_ledger();
        let has_crashed =
            scenario.run(&Reserve { id: "new", cpus: cpus("3"), partition: false }, Some(step));
        drop(scenario.lock());
        let after = scenario.records();
        assert!(before.len() == after.len() && before.iter().all(|claim| after.contains(claim)));
        scenario.assert_reconciled();
        has_crashed
    });
    assert!(crashes.count() > 3);
}

/// CPU 0 is never reserved and every neighbour has it, so that none has to fall back.
fn any_action() -> impl Strategy<Value = Action> {
    let id = || proptest::sample::select(&IDS[..]);
    let some_cpus = || proptest::collection::vec(1..8_u32, 1..3).prop_map(CpuSet::from_iter);
    let pinned = proptest::option::of(some_cpus().prop_map(|set| &set | &cpus("0")));
    prop_oneof![
        2 => (id(), pinned).prop_map(|(id, pinned)| Share(id, pinned)),
        3 => (id(), some_cpus(), any::<bool>()).prop_map(|(id, cpus, partition)| Reserve { id, cpus, partition }),
        2 => (id(), some_cpus()).prop_map(|(id, cpus)| Move(id, cpus)),
        1 => id().prop_map(|id| Move(id, cpus(""))),
        1 => (id(), id()).prop_map(|(id, first)| Join(id, first)),
        1 => id().prop_map(Exit),
        2 => id().prop_map(Delete),
        1 => Just(Repair),
    ]
}

#[test]
fn crashes_in_a_row_and_during_recovery_share_no_cpu_and_lose_none() {
    let actions =
        proptest::collection::vec((any_action(), proptest::option::of(0..12_usize)), 1..20);
    berth_fuzz::check((actions, any::<bool>()), |(actions, has_systemd)| {
        let scenario = Scenario::new();
        scenario.host.has_systemd.set(has_systemd);
        for (action, crash_after) in &actions {
            scenario.run(action, *crash_after);
            scenario.assert_exclusive();
        }
        drop(scenario.lock());
        scenario.assert_reconciled();
        scenario.assert_deleting_restores_the_host(&IDS);
    });
}

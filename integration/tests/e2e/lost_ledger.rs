//! A ledger that has been removed is rebuilt from the cgroups and the bundles.

use anyhow::Result;
use berth_integration::{BERTH, Code, Status, TestEnv, await_eq, eventually};

use crate::{IDLE, MASK, assert_contains, reserving};

/// Repeats the removal if the writer of events is changing the directory.
fn remove(env: &TestEnv, pattern: &str) -> Result<()> {
    eventually(|| env.sh(&format!("rm -rf {pattern}"))).map(drop)
}

#[test]
fn no_cpu_is_reserved_twice_after_the_state_directory_is_removed() -> Result<()> {
    let env = TestEnv::native()?;
    let shared = env.launch("shared", &env.spec(IDLE)?)?;
    let owner = env.launch("owner", &reserving(&env, IDLE)?)?;
    for lost in ["/run/berth", "/run/berth/ledger/reserved"] {
        remove(&env, lost)?;
        let Status { code, message } = Status::of(env.create("rival", &reserving(&env, IDLE)?))?;
        assert_eq!(code, Code::RESOURCE_EXHAUSTED);
        assert_contains(&message, "CPU 1 is reserved by default/owner");
        assert_eq!(env.run_spec(BERTH, &env.spec(MASK)?)?.ok()?, "0");
    }
    // Here the release is the first to find it gone.
    remove(&env, "/run/berth")?;
    owner.remove()?;
    await_eq(|| Ok(env.shims().len()), 1)?;
    assert_eq!((env.mask(shared.pid)?, env.shim_masks()?), ("0-1".into(), vec!["0-1".into()]));
    shared.remove().and_then(|()| env.assert_clean())
}

#[test]
fn doctor_notices_lost_records_and_rebuilds_them() -> Result<()> {
    let env = TestEnv::native()?;
    let shared = env.launch("shared", &env.spec(IDLE)?)?;
    let owner = env.launch("owner", &reserving(&env, IDLE)?)?;
    let records = || env.sh("cat /run/berth/ledger/{reserved,pooled}/*");
    let before = records()?;
    for lost in ["/run/berth", "/run/berth/ledger/*/*.json"] {
        remove(&env, lost)?;
        let report = env.berth("doctor")?;
        assert_eq!(report.status, 1);
        assert_contains(
            &report.stdout,
            "default/owner is running, but the ledger has lost its record",
        );
        env.berth("doctor --repair")?.ok()?;
        assert_eq!((records()?, env.ledger("shims").len()), (before.clone(), 2));
    }
    owner.remove().and(shared.remove()).and_then(|()| env.assert_clean())
}

#[test]
fn containers_whose_cgroups_have_no_copy_of_their_claims_are_found_by_their_bundles() -> Result<()>
{
    let env = TestEnv::native()?;
    let shared = env.launch("shared", &env.spec(IDLE)?)?;
    let owner = env.launch("owner", &reserving(&env, IDLE)?)?;
    // As a shim of commit 4b80264 leaves them.
    for (class, id) in [("shared", "shared"), ("reserved", "owner")] {
        let dir = env.path(env.cgroup_dir("cpuset", &env.cgroup_of(class, id)));
        rustix::fs::removexattr(dir, "trusted.berth.claim")?;
    }
    remove(&env, "/run/berth")?;
    let refusal = Status::of(env.create("rival", &reserving(&env, IDLE)?))?;
    assert_contains(&refusal.message, "CPU 1 is reserved by default/owner");
    owner.remove()?;
    assert_eq!(env.mask(shared.pid)?, "0-1");
    shared.remove().and_then(|()| env.assert_clean())
}

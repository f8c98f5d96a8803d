//! Specs that the test writes itself, each run under berth and under the stock shim with runc.
//!
//! A case is a list of [`Edit`]s to one spec, so a failing case shrinks to the few that matter.
//! `listed` holds the differences that `docs/compatibility.md` lists; any other fails the test.

mod case;
mod draw;
mod listed;
mod outcome;

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use berth_integration::{BERTH, Bed, Options, RUNC};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestCaseError, TestRunner};

use self::case::{Case, Edit};
use crate::{seeded, soak};

/// Under `make soak`, each of the six tests draws cases for this long, or `$BERTH_SOAK_SECONDS`.
const SOAK_SECONDS: u64 = 5 * 60;
const SHRINK_MILLISECONDS: u32 = 60_000;

fn compare<S: Strategy<Value = Vec<Edit>>>(strategy: impl FnOnce(&Bed) -> Result<S>) -> Result<()> {
    // containerd 2 would refuse some of these specs before any shim saw them.
    let bed = Bed::with(Options { containerd: "containerd-1.7", ..Options::default() })?;
    case::prepare_host(&bed)?;
    let strategy = strategy(&bed)?;
    let (cases, started) = (Cell::new(0), Cell::new(0));
    let check = |edits: Vec<Edit>| {
        let case = Case::new(&bed, &edits)?;
        let (berth, runc) = (outcome::of(&bed, BERTH, &case)?, outcome::of(&bed, RUNC, &case)?);
        cases.set(cases.get() + 1);
        started.set(started.get() + u32::from(runc.init.is_ok() && berth.init.is_ok()));
        listed::expect_same(&case, berth, runc)
    };
    let (mut seeds, began) = (seeded(), Instant::now());
    let is_soak = std::env::var_os("BERTH_SOAK").is_some();
    let seconds = std::env::var("BERTH_SOAK_SECONDS").map_or(Ok(SOAK_SECONDS), |it| it.parse())?;
    while cases.get() == 0 || is_soak && began.elapsed() < Duration::from_secs(seconds) {
        let mut runner = TestRunner::new(Config {
            cases: soak(40, 40).end as u32,
            rng_seed: RngSeed::Fixed(seeds.u64(..)),
            max_shrink_time: SHRINK_MILLISECONDS,
            failure_persistence: None,
            ..Config::default()
        });
        let fail = |error: anyhow::Error| TestCaseError::fail(format!("{error:#}"));
        if let Err(failure) = runner.run(&strategy, |edits| check(edits).map_err(fail)) {
            bail!("after {} cases: {failure}", cases.get());
        }
    }
    let delegated = bed.log().matches("is delegated to").count();
    println!("{} cases, {} started, {delegated} delegated", cases.get(), started.get());
    ensure!(cases.get() < 20 || started.get() * 4 > cases.get(), "too few cases started");
    bed.assert_clean()
}

#[test]
fn mounts() -> Result<()> {
    compare(|_| Ok(draw::mounts()))
}

#[test]
fn masked_and_read_only_paths() -> Result<()> {
    compare(|_| Ok(draw::protected_paths()))
}

#[test]
fn fields() -> Result<()> {
    compare(draw::fields)
}

#[test]
fn identities_and_filters() -> Result<()> {
    compare(draw::confinement)
}

#[test]
fn updates() -> Result<()> {
    compare(|_| Ok(draw::updates()))
}

#[test]
fn everything_at_once() -> Result<()> {
    compare(|bed| {
        let parts = vec![
            draw::mounts().boxed(),
            draw::protected_paths().boxed(),
            draw::confinement(bed)?.boxed(),
            draw::updates().boxed(),
            draw::fields(bed)?.boxed(),
        ];
        // With all of every part, few would start.
        let some = |part| proptest::option::weighted(0.8, part);
        Ok(Vec::from_iter(parts.into_iter().map(some)).prop_map(|parts| {
            parts.into_iter().flatten().flat_map(|part| part.into_iter().take(2)).collect()
        }))
    })
}

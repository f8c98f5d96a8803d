//! Generated specs, each run under berth and under the stock shim with runc.
//!
//! A case is a list of [`Edit`]s to one spec, so a failing case shrinks to the few that matter.
//! `known_differences` allows for those that `docs/compatibility.md` lists; any other difference
//! fails the test.

mod case;
mod known_differences;
mod outcome;
mod strategies;

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use berth_integration::{BERTH, Options, RUNC, TestEnv};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestCaseError, TestRunner};

use self::case::{Case, Edit};
use crate::{seeded_rng, soak_iterations};

/// Under `make soak`, each of the six tests generates cases for this long, or for
/// `$BERTH_SOAK_SECONDS`.
const SOAK_SECONDS: u64 = 5 * 60;
const SHRINK_MILLISECONDS: u32 = 60_000;

fn compare<S: Strategy<Value = Vec<Edit>>>(
    strategy: impl FnOnce(&TestEnv) -> Result<S>,
) -> Result<()> {
    // containerd 2 parses the spec in `validateRuntimeFeatures`, and would reject some of these
    // before any shim saw them.
    let env = TestEnv::with(Options { containerd: "containerd-1.7", ..Options::default() })?;
    case::prepare_host(&env)?;
    let strategy = strategy(&env)?;
    let (cases, started) = (Cell::new(0), Cell::new(0));
    let check = |edits: Vec<Edit>| {
        let case = Case::new(&env, &edits)?;
        let (berth, runc) = (outcome::of(&env, BERTH, &case)?, outcome::of(&env, RUNC, &case)?);
        cases.set(cases.get() + 1);
        started.set(started.get() + u32::from(runc.init.is_ok() && berth.init.is_ok()));
        known_differences::expect_same(&case, berth, runc)
    };
    let (mut seeds, began) = (seeded_rng(), Instant::now());
    let is_soak = std::env::var_os("BERTH_SOAK").is_some();
    let seconds = std::env::var("BERTH_SOAK_SECONDS").map_or(Ok(SOAK_SECONDS), |it| it.parse())?;
    while cases.get() == 0 || is_soak && began.elapsed() < Duration::from_secs(seconds) {
        let mut runner = TestRunner::new(Config {
            cases: soak_iterations(40, 40).end as u32,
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
    let delegated = env.log().matches("is delegated to").count();
    println!("{} cases, {} started, {delegated} delegated", cases.get(), started.get());
    ensure!(cases.get() < 20 || started.get() * 4 > cases.get(), "too few cases started");
    env.assert_clean()
}

#[test]
#[cfg_attr(feature = "without-conda", ignore = "needs conda-forge's runc 1.4")]
fn mounts() -> Result<()> {
    compare(|_| Ok(strategies::mounts()))
}

#[test]
#[cfg_attr(feature = "without-conda", ignore = "needs conda-forge's runc 1.4")]
fn masked_and_read_only_paths() -> Result<()> {
    compare(|_| Ok(strategies::protected_paths()))
}

#[test]
#[cfg_attr(feature = "without-conda", ignore = "needs conda-forge's runc 1.4")]
fn fields() -> Result<()> {
    compare(strategies::fields)
}

#[test]
#[cfg_attr(feature = "without-conda", ignore = "needs conda-forge's runc 1.4")]
fn identities_and_filters() -> Result<()> {
    compare(strategies::confinement)
}

#[test]
#[cfg_attr(feature = "without-conda", ignore = "needs conda-forge's runc 1.4")]
fn updates() -> Result<()> {
    compare(|_| Ok(strategies::updates()))
}

#[test]
#[cfg_attr(feature = "without-conda", ignore = "needs conda-forge's runc 1.4")]
fn everything_at_once() -> Result<()> {
    compare(|env| {
        let parts = vec![
            strategies::mounts().boxed(),
            strategies::protected_paths().boxed(),
            strategies::confinement(env)?.boxed(),
            strategies::updates().boxed(),
            strategies::fields(env)?.boxed(),
        ];
        // With every edit of every part, few containers would start.
        let some = |part| proptest::option::weighted(0.8, part);
        Ok(Vec::from_iter(parts.into_iter().map(some)).prop_map(|parts| {
            parts.into_iter().flatten().flat_map(|part| part.into_iter().take(2)).collect()
        }))
    })
}

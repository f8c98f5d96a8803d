//! A proptest runner whose cases depend only on the seed.

use std::env;

use proptest::strategy::Strategy;
use proptest::test_runner::{Config, RngSeed, TestError, TestRunner};

const DEFAULT_CASES: u32 = 256;
const SOAK_FACTOR: u32 = 100;

pub(crate) fn seed() -> u64 {
    env::var("BERTH_SEED").map_or(1, |seed| seed.parse().expect("BERTH_SEED must be a number"))
}

/// Calls `property` with 256 values of `strategy`.
///
/// # Panics
///
/// If `property` does. The message shows the seed and the smallest failing value found.
#[track_caller]
pub fn check<S: Strategy>(strategy: S, property: impl Fn(S::Value)) {
    check_cases(DEFAULT_CASES, strategy, property);
}

/// Like [`check`], with a given number of cases.
#[track_caller]
pub fn check_cases<S: Strategy>(cases: u32, strategy: S, property: impl Fn(S::Value)) {
    let seed = seed();
    // Printed first, for a property that hangs or aborts the process.
    println!("BERTH_SEED={seed}");
    let factor = if env::var_os("BERTH_SOAK").is_some() { SOAK_FACTOR } else { 1 };
    let defaults = Config::default();
    let config = Config {
        cases: cases.saturating_mul(factor),
        // proptest counts the values that filters reject over the whole run.
        max_local_rejects: defaults.max_local_rejects.saturating_mul(factor),
        rng_seed: RngSeed::Fixed(seed),
        failure_persistence: None,
        ..defaults
    };
    let result = TestRunner::new(config).run(&strategy, |value| {
        property(value);
        Ok(())
    });
    match result {
        Ok(()) => {}
        Err(TestError::Fail(reason, value)) => {
            panic!("{reason}\nBERTH_SEED={seed}, smallest failing input: {value:#?}")
        }
        Err(TestError::Abort(reason)) => panic!("{reason}\nBERTH_SEED={seed}"),
    }
}

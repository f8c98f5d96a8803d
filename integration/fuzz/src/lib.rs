//! Seeded property tests and fuzzing for the unit tests of berth's crates.
//!
//! [`check`] runs a property on generated values. [`fuzz`] and [`fuzz_bytes`] run one on mutations
//! of valid input. `BERTH_SEED` sets the seed (default 1), and `BERTH_SOAK` multiplies the number
//! of cases by 100. A failure is shrunk, and reported with its seed.
//!
//! `run.sh`, beside this crate's manifest, also runs every unit test whose name starts with `fuzz_`
//! under libFuzzer, which is guided by coverage.

#[cfg(feature = "libfuzzer")]
#[expect(unsafe_code, reason = "libFuzzer has a C interface and needs a process of its own")]
mod libfuzzer;
mod mutation;
mod runner;

pub use runner::{check, check_cases};

const MUTATED_CASES: u32 = 3000;

/// Calls `property` with mutations of `samples`, each as bytes and as lossily decoded text.
///
/// # Panics
///
/// If `property` does. The message shows the input.
#[track_caller]
pub fn fuzz(samples: &[&str], property: impl Fn(&[u8], &str)) {
    let samples: Vec<_> = samples.iter().map(|sample| sample.as_bytes()).collect();
    fuzz_bytes(&samples, |bytes| property(bytes, &String::from_utf8_lossy(bytes)));
}

/// Like [`fuzz`], for a binary format.
#[track_caller]
pub fn fuzz_bytes(samples: &[&[u8]], property: impl Fn(&[u8])) {
    assert!(!samples.is_empty(), "fuzzing needs at least one sample");
    #[cfg(feature = "libfuzzer")]
    libfuzzer::run_if_requested(samples, &property);
    check_cases(MUTATED_CASES, mutation::of(samples), |input| property(&input.0));
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::collections::HashSet;
    use std::panic::catch_unwind;

    use super::*;

    fn failure_of(test: fn()) -> String {
        *catch_unwind(test).unwrap_err().downcast().unwrap()
    }

    #[test]
    fn the_same_seed_gives_the_same_varied_inputs() {
        let inputs = || {
            let seen = RefCell::new(Vec::new());
            fuzz(&["0-3,8", "key=value"], |bytes, _| seen.borrow_mut().push(bytes.to_vec()));
            seen.into_inner()
        };
        let first = inputs();
        assert!(first == inputs());
        assert!(first.iter().collect::<HashSet<_>>().len() > 1000);
    }

    #[test]
    fn a_failure_shows_the_seed_and_the_input() {
        let message = failure_of(|| fuzz(&["abc"], |_, text| assert!(!text.contains('\n'))));
        assert!(message.contains("BERTH_SEED=") && message.contains("\\n"), "{message}");
    }

    #[test]
    fn a_failing_value_is_shrunk() {
        let message = failure_of(|| check(0..1000, |number| assert!(number < 17)));
        assert!(message.ends_with("input: 17"), "{message}");
    }
}

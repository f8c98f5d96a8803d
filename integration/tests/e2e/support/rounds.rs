//! How often a test repeats, and where its chance comes from.

/// How often to repeat something that should hold `count` times in a row. The guest is too slow.
pub fn rounds(count: usize) -> std::ops::Range<usize> {
    0..if berth_integration::is_guest() { count / 20 } else { count }
}

/// [`rounds`] of which there are `long` under `make soak`.
pub fn soak(short: usize, long: usize) -> std::ops::Range<usize> {
    let count = if std::env::var_os("BERTH_SOAK").is_some() { long } else { short };
    0..rounds(count).end.max(2)
}

/// The source of a test's random choices: `$BERTH_SEED`, or else 1.
pub fn seeded() -> fastrand::Rng {
    let seed = std::env::var("BERTH_SEED").ok().and_then(|seed| seed.parse().ok()).unwrap_or(1);
    println!("BERTH_SEED={seed}");
    fastrand::Rng::with_seed(seed)
}

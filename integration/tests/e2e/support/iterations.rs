//! Iteration counts and random seeds.

/// `count` iterations, or a twentieth of that in the guest, which is slow.
pub fn iterations(count: usize) -> std::ops::Range<usize> {
    0..if berth_integration::is_guest() { count / 20 } else { count }
}

/// `short` [`iterations`], or `long` under `make soak`, and at least two.
pub fn soak_iterations(short: usize, long: usize) -> std::ops::Range<usize> {
    let count = if std::env::var_os("BERTH_SOAK").is_some() { long } else { short };
    0..iterations(count).end.max(2)
}

/// A random number generator seeded with `$BERTH_SEED`, or else 1.
pub fn seeded_rng() -> fastrand::Rng {
    let seed = std::env::var("BERTH_SEED").ok().and_then(|seed| seed.parse().ok()).unwrap_or(1);
    println!("BERTH_SEED={seed}");
    fastrand::Rng::with_seed(seed)
}

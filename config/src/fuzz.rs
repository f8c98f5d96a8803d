//! Seeded mutations of valid input, for the tests of every crate's parsers.
//!
//! `BERTH_SEED` changes the seed, and `BERTH_SOAK` makes it a hundred times as many.

/// What parsers tend to trip over.
const TOKENS: [&str; 24] = [
    "0",
    "-1",
    "8191",
    "8192",
    "4294967295",
    "18446744073709551616",
    "1e999",
    "-",
    ",",
    "..",
    "/",
    "=",
    ":",
    "%",
    "\"",
    "\\",
    "\n",
    "\r",
    "\0",
    " ",
    "é",
    "\u{10ffff}",
    "null",
    "[{",
];

pub fn seeded() -> fastrand::Rng {
    let seed = std::env::var("BERTH_SEED").ok().and_then(|seed| seed.parse().ok()).unwrap_or(1);
    println!("BERTH_SEED={seed}");
    fastrand::Rng::with_seed(seed)
}

pub fn rounds() -> std::ops::Range<usize> {
    0..if std::env::var_os("BERTH_SOAK").is_some() { 300_000 } else { 3000 }
}

/// Calls `check` with many damaged versions of the `samples`, and names the one that it panics at.
pub fn fuzz(samples: &[&str], check: impl Fn(&[u8], &str)) {
    let mut rng = seeded();
    for _ in rounds() {
        let mut input = samples[rng.usize(..samples.len())].as_bytes().to_vec();
        for _ in 0..rng.usize(1..4) {
            let from = rng.usize(..=input.len());
            let to = input.len().min(from + rng.usize(..6));
            let other = samples[rng.usize(..samples.len())].as_bytes();
            let piece = match rng.u8(..5) {
                0 => Vec::new(),
                1 => vec![rng.u8(..)],
                2 => input[from..to].repeat(rng.usize(2..70)),
                3 => other[rng.usize(..=other.len())..].to_vec(),
                _ => TOKENS[rng.usize(..TOKENS.len())].into(),
            };
            input.splice(from..to, piece);
        }
        let text = String::from_utf8_lossy(&input);
        let checked =
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| check(&input, &text)));
        assert!(checked.is_ok(), "the input was \"{}\"", input.escape_ascii());
    }
}

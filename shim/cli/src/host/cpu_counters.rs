//! What the kernel has counted for each CPU since boot.

use std::collections::BTreeMap;

use berth_sys::interrupts::Source;

/// The seconds of a line of proc_stat(5).
pub struct Times {
    /// Running a task. Interrupts and steal are left out, as a cgroup's usage may.
    pub busy: f64,
    pub interrupts: f64,
    pub softirqs: f64,
    pub steal: f64,
}

/// Interrupts of every kind, by CPU. Empty if they cannot be read.
pub fn interrupts() -> BTreeMap<u32, f64> {
    let mut sums = BTreeMap::new();
    for (cpu, count) in Source::hardware().into_iter().flatten().flat_map(|it| it.counts) {
        *sums.entry(cpu).or_default() += count as f64;
    }
    sums
}

/// By CPU. Empty if they cannot be read.
pub fn times() -> BTreeMap<u32, Times> {
    let text = std::fs::read_to_string("/proc/stat").unwrap_or_default();
    let of_line = |line: &str| {
        let mut words = line.split(' ');
        let cpu = words.next()?.strip_prefix("cpu")?.parse().ok()?;
        let ticks = Vec::from_iter(words.map_while(|word| word.parse::<u64>().ok()));
        let &[user, nice, system, _, _, interrupts, softirqs, steal] = ticks.first_chunk()?;
        let [busy, interrupts, softirqs, steal] =
            [user + nice + system, interrupts, softirqs, steal]
                .map(|ticks| ticks as f64 / rustix::param::clock_ticks_per_second() as f64);
        Some((cpu, Times { busy, interrupts, softirqs, steal }))
    };
    text.lines().filter_map(of_line).collect()
}

//! What the kernel has counted for each CPU since boot.

use std::collections::BTreeMap;

/// Interrupts of every kind, by CPU. Empty if they cannot be read.
pub fn interrupts() -> BTreeMap<u32, f64> {
    parse_interrupts(&std::fs::read_to_string("/proc/interrupts").unwrap_or_default())
}

/// Seconds in which a CPU ran a task. Interrupts and steal are left out, as a cgroup's usage may.
pub fn busy_seconds() -> BTreeMap<u32, f64> {
    let text = std::fs::read_to_string("/proc/stat").unwrap_or_default();
    let of_line = |line: &str| {
        let mut words = line.split(' ');
        let cpu = words.next()?.strip_prefix("cpu")?.parse().ok()?;
        let ticks = Vec::from_iter(words.map_while(|word| word.parse::<u64>().ok()));
        // The fields user, nice and system of proc_stat(5).
        let busy: u64 = ticks.get(..3)?.iter().sum();
        Some((cpu, busy as f64 / rustix::param::clock_ticks_per_second() as f64))
    };
    text.lines().filter_map(of_line).collect()
}

fn parse_interrupts(text: &str) -> BTreeMap<u32, f64> {
    let mut lines = text.lines();
    let heads = lines.next().unwrap_or_default().split_whitespace();
    let cpus =
        Vec::from_iter(heads.map_while(|head| head.strip_prefix("CPU")?.parse::<u32>().ok()));
    let mut sums = BTreeMap::new();
    for line in lines {
        let counts = line.split_whitespace().skip(1).map_while(|word| word.parse::<u64>().ok());
        let counts = Vec::from_iter(counts.take(cpus.len()));
        // A row such as ERR has one number for the whole host.
        for (&cpu, &count) in cpus.iter().zip(&counts).filter(|_| counts.len() == cpus.len()) {
            *sums.entry(cpu).or_default() += count as f64;
        }
    }
    sums
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn interrupts_are_summed_by_the_cpus_of_the_heading() {
        let text =
            "  CPU0  CPU3\n 24:  1  20  IO-APIC 5-edge 7\nLOC:  300  4000  Local timer\nERR:  9\n";
        assert_eq!(parse_interrupts(text), [(0, 301.0), (3, 4020.0)].into());
    }
}

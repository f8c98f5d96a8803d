//! Sets of CPUs in the kernel's hexadecimal form. See "Mask format" in cpuset(7).

use berth_config::CpuSet;

/// Reads a mask such as `ff,00000001`.
pub fn parse(text: &str) -> Option<CpuSet> {
    let mut cpus = Vec::new();
    for (first, word) in (0_u32..).step_by(32).zip(text.trim().rsplit(',')) {
        let word = u32::from_str_radix(word, 16).ok()?;
        cpus.extend((0..32).filter(|bit| word >> bit & 1 == 1).map(|bit| first + bit));
    }
    cpus.iter().all(|&cpu| cpu < CpuSet::LIMIT).then(|| CpuSet::from_iter(cpus))
}

/// The shortest mask for `cpus`.
pub fn format(cpus: &CpuSet) -> String {
    let words = cpus.words().iter().rev().flat_map(|word| [word >> 32, word & 0xffff_ffff]);
    let words =
        Vec::from_iter(words.skip_while(|&word| word == 0).map(|word| format!("{word:08x}")));
    match words.join(",").trim_start_matches('0') {
        "" => "0".to_owned(),
        mask => mask.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_a_mask_that_is_read_is_written_as_the_same_cpus() {
        assert_eq!(parse("1,00000000,0000000c\n").map(|it| it.to_string()).unwrap(), "2-3,64");
        assert_eq!(format(&"2-3,64".parse().unwrap()), "1,00000000,0000000c");
        berth_fuzz::fuzz(&["ff", "00000001,f0000000"], |_, text| {
            assert!(parse(text).is_none_or(|cpus| parse(&format(&cpus)) == Some(cpus)));
        });
    }
}

//! The kernel's full syntax for `cpuset.cpus` and `cpuset.mems`: see "cpu lists" in
//! `Documentation/admin-guide/kernel-parameters.rst`. runc writes a spec's lists to those files
//! unchanged, so a spec may use all of it.

use crate::cpu_set::{CpuListError, CpuSet};
use crate::text::Quoted;

impl CpuSet {
    /// Parses what [`FromStr`](std::str::FromStr) does, and also empty items, spaces between items,
    /// `N` for the number that `last` returns, `all` for `0-N`, and `RANGE:USED/GROUP`.
    pub fn from_kernel_list(list: &str, last: impl Fn() -> u32) -> Result<Self, CpuListError> {
        list.parse().or_else(|error| {
            let items = list.split(|c: char| c == ',' || c.is_ascii_whitespace());
            let sets = items.filter(|item| !item.is_empty()).map(|item| parse_item(item, &last));
            sets.collect::<Result<Vec<_>, _>>().map(|sets| sets.iter().sum()).map_err(|_| error)
        })
    }
}

fn parse_item(item: &str, last: impl Fn() -> u32) -> Result<CpuSet, CpuListError> {
    let invalid = || CpuListError::Syntax(Quoted::new(item));
    let (range, pattern) = item.split_once(':').unwrap_or((item, "1/1"));
    let range = if range.eq_ignore_ascii_case("all") { "0-N" } else { range };
    let number = |text: &str| if text == "N" { last().to_string() } else { text.to_owned() };
    let range: CpuSet = Vec::from_iter(range.split('-').map(number)).join("-").parse()?;
    let (used, group) = pattern.split_once('/').ok_or_else(invalid)?;
    match (range.iter().next(), number(used).parse::<u32>(), number(group).parse::<u32>()) {
        (Some(first), Ok(used), Ok(group @ 1..)) if used <= group => {
            Ok(range.iter().filter(|cpu| (cpu - first) % group < used).collect())
        }
        _ => Err(invalid()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernels_syntax_is_accepted() {
        let read = |list| CpuSet::from_kernel_list(list, || 7).map(|set| set.to_string());
        for (list, expected) in [
            ("0,", "0"),
            (",1,,3 5\n", "1,3,5"),
            ("2-N", "2-7"),
            ("N", "7"),
            ("ALL", "0-7"),
            ("1-N:2/4", "1-2,5-6"),
            ("all:1/2", "0,2,4,6"),
        ] {
            assert_eq!(read(list).as_deref(), Ok(expected));
        }
        for list in ["x", "3-1", "0-7:3/2", "0-7:1/0", "1N", ":1/2", "0-99999"] {
            assert!(read(list).is_err(), "{list}");
        }
    }

    #[test]
    fn fuzz_any_list_parses_or_fails_without_a_panic() {
        berth_fuzz::fuzz(&["0-N:2/4,all, 3,"], |_, text| {
            let set = CpuSet::from_kernel_list(text, || 7).unwrap_or_default();
            assert!(set.iter().all(|cpu| cpu < CpuSet::LIMIT));
        });
    }
}

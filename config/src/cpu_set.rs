//! Sets of logical CPUs, written as the kernel writes them: `2-3,8`.

use std::fmt;
use std::iter::Sum;
use std::ops::{BitAnd, BitOr, Sub};
use std::str::FromStr;

use crate::deserialize::deserialize_from_str;
use crate::text::Quoted;

/// A set of logical CPU numbers.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct CpuSet {
    /// One bit per CPU. The last word is never zero, so equal sets compare equal.
    words: Vec<u64>,
}

/// Why a CPU list is invalid.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum CpuListError {
    /// An item is neither a number nor a range.
    #[error("{0} is not a CPU number or range; write a list such as 2-3,8")]
    Syntax(Quoted),
    /// A range ends before it starts.
    #[error("the range {0}-{1} runs backwards; write {1}-{0}")]
    Backwards(u32, u32),
    /// A number is beyond what Linux supports.
    #[error("CPU {0} is above the highest possible, {max}", max = CpuSet::LIMIT - 1)]
    TooHigh(Quoted),
}

impl CpuSet {
    /// CPU numbers lie below this: the largest `NR_CPUS` that Linux can be built with.
    pub const LIMIT: u32 = 8192;

    /// The set whose bit `n % 64` of word `n / 64` stands for CPU `n`.
    pub fn from_words(mut words: Vec<u64>) -> Self {
        while words.last() == Some(&0) {
            words.pop();
        }
        Self { words }
    }

    /// The inverse of [`from_words`](Self::from_words).
    pub fn words(&self) -> &[u64] {
        &self.words
    }

    /// Every CPU that a host could have.
    pub fn every() -> Self {
        Self::from_words(vec![u64::MAX; Self::LIMIT as usize / 64])
    }

    /// The number of CPUs.
    pub fn len(&self) -> usize {
        self.words.iter().map(|word| word.count_ones() as usize).sum()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.words.is_empty()
    }

    /// Whether `cpu` is a member.
    pub fn contains(&self, cpu: u32) -> bool {
        self.word(cpu as usize / 64) >> (cpu % 64) & 1 == 1
    }

    /// Whether every member is also in `other`.
    pub fn is_subset(&self, other: &Self) -> bool {
        self.words.iter().enumerate().all(|(index, word)| word & !other.word(index) == 0)
    }

    /// The members in ascending order.
    pub fn iter(&self) -> impl Iterator<Item = u32> + '_ {
        self.words.iter().zip((0..).step_by(64)).flat_map(|(&word, base): (&u64, u32)| {
            let mut rest = word;
            std::iter::from_fn(move || {
                let bit = (rest != 0).then(|| rest.trailing_zeros())?;
                rest &= rest - 1;
                Some(base + bit)
            })
        })
    }

    /// Whether some member is also in `other`.
    pub fn intersects(&self, other: &Self) -> bool {
        self.words.iter().zip(&other.words).any(|(ours, theirs)| ours & theirs != 0)
    }

    fn word(&self, index: usize) -> u64 {
        self.words.get(index).copied().unwrap_or(0)
    }

    fn insert_range(&mut self, first: u32, last: u32) {
        let (first_word, last_word) = (first as usize / 64, last as usize / 64);
        self.words.resize(self.words.len().max(last_word + 1), 0);
        for index in first_word..=last_word {
            let from = if index == first_word { first % 64 } else { 0 };
            let to = if index == last_word { last % 64 } else { 63 };
            self.words[index] |= (u64::MAX << from) & (u64::MAX >> (63 - to));
        }
    }

    fn combine(&self, other: &Self, op: fn(u64, u64) -> u64) -> Self {
        let len = self.words.len().max(other.words.len());
        Self::from_words((0..len).map(|index| op(self.word(index), other.word(index))).collect())
    }
}

impl BitOr for &CpuSet {
    type Output = CpuSet;

    fn bitor(self, other: Self) -> CpuSet {
        self.combine(other, |a, b| a | b)
    }
}

impl BitAnd for &CpuSet {
    type Output = CpuSet;

    fn bitand(self, other: Self) -> CpuSet {
        self.combine(other, |a, b| a & b)
    }
}

impl Sub for &CpuSet {
    type Output = CpuSet;

    fn sub(self, other: Self) -> CpuSet {
        self.combine(other, |a, b| a & !b)
    }
}

impl<'a> Sum<&'a CpuSet> for CpuSet {
    /// The union.
    fn sum<I: Iterator<Item = &'a CpuSet>>(sets: I) -> Self {
        sets.fold(Self::default(), |all, set| &all | set)
    }
}

impl FromIterator<u32> for CpuSet {
    fn from_iter<I: IntoIterator<Item = u32>>(cpus: I) -> Self {
        let mut set = Self::default();
        cpus.into_iter().for_each(|cpu| set.insert_range(cpu, cpu));
        set
    }
}

impl FromStr for CpuSet {
    type Err = CpuListError;

    /// Blank text is the empty set. Spaces may surround any number.
    fn from_str(list: &str) -> Result<Self, CpuListError> {
        let mut set = Self::default();
        if list.trim().is_empty() {
            return Ok(set);
        }
        for item in list.split(',') {
            let number = |text: &str| {
                let digits = text.trim();
                if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
                    return Err(CpuListError::Syntax(Quoted::new(item.trim())));
                }
                let cpu = digits.parse().ok().filter(|&cpu| cpu < Self::LIMIT);
                cpu.ok_or_else(|| CpuListError::TooHigh(Quoted::new(digits)))
            };
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            let (first, last) = (number(first)?, number(last)?);
            if first > last {
                return Err(CpuListError::Backwards(first, last));
            }
            set.insert_range(first, last);
        }
        Ok(set)
    }
}

impl fmt::Display for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut cpus = self.iter().peekable();
        let mut separator = "";
        while let Some(first) = cpus.next() {
            let mut last = first;
            while let Some(next) = cpus.next_if_eq(&(last + 1)) {
                last = next;
            }
            write!(f, "{separator}{first}")?;
            if last > first {
                write!(f, "-{last}")?;
            }
            separator = ",";
        }
        Ok(())
    }
}

impl fmt::Debug for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CpuSet({self})")
    }
}

impl serde::Serialize for CpuSet {
    fn serialize<S: serde::Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.collect_str(self)
    }
}

deserialize_from_str!(CpuSet);

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn lists_are_parsed_leniently_and_printed_in_the_kernels_format() {
        for (typed, clean) in [
            ("2-3, 8", "2-3,8"),
            (" 3,2 ,2\n", "2-3"),
            ("60 - 130", "60-130"),
            ("8191", "8191"),
            ("\n", ""),
        ] {
            assert_eq!(typed.parse::<CpuSet>().unwrap().to_string(), clean);
        }
    }

    #[test]
    fn an_error_names_the_invalid_item() {
        for (typed, reason) in [
            ("1,,2", r#""" is not a CPU"#),
            ("1,x", r#""x" is not a CPU"#),
            ("-1", r#""-1" is not a CPU"#),
            ("1-2-3", r#""1-2-3" is not a CPU"#),
            ("3-1", "write 1-3"),
            ("0-4294967295", "above the highest possible, 8191"),
            ("99999999999999999999", "above the highest"),
        ] {
            let error = typed.parse::<CpuSet>().unwrap_err().to_string();
            assert!(error.contains(reason), "{typed}: {error}");
        }
    }

    /// Dense and sparse sets, of up to five words.
    fn cpu_numbers() -> impl Strategy<Value = BTreeSet<u32>> {
        (1..300_u32).prop_flat_map(|end| vec(0..end, 0..200)).prop_map(BTreeSet::from_iter)
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn set_operations_agree_with_btree_set(a in cpu_numbers(), b in cpu_numbers()) {
            let set = |numbers: &BTreeSet<u32>| numbers.iter().copied().collect::<CpuSet>();
            prop_assert_eq!(&set(&a) | &set(&b), set(&(&a | &b)));
            prop_assert_eq!(&set(&a) & &set(&b), set(&(&a & &b)));
            prop_assert_eq!(&set(&a) - &set(&b), set(&(&a - &b)));
            prop_assert_eq!(set(&a).is_subset(&set(&b)), a.is_subset(&b));
            prop_assert_eq!(set(&a).intersects(&set(&b)), !a.is_disjoint(&b));
            prop_assert!(set(&a).iter().eq(a.iter().copied()));
            prop_assert_eq!(set(&a).len(), a.len());
            prop_assert_eq!(set(&a).to_string().parse(), Ok(set(&a)));
        }
    }

    #[test]
    fn fuzz_a_list_that_is_accepted_is_printed_as_the_same_set() {
        berth_fuzz::fuzz(&["0-3,8", " 2 - 5, 7,9", "8191"], |_, text| {
            match text.parse::<CpuSet>() {
                Ok(set) => assert_eq!(set.to_string().parse::<CpuSet>().unwrap(), set),
                Err(error) => assert!(!error.to_string().contains(char::is_control)),
            }
        });
    }
}

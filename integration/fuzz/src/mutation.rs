//! A strategy that makes a few small edits to valid input.

use std::fmt;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

/// Boundary values and separators that parsers often mishandle.
pub(crate) const TOKENS: &[&str] = &[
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

/// Bytes that print as a byte string literal, ready to paste into a test.
pub(crate) struct Input(pub(crate) Vec<u8>);

impl fmt::Debug for Input {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "b\"{}\"", self.0.escape_ascii())
    }
}

/// Replaces up to `length` bytes at `start`.
#[derive(Clone, Debug)]
struct Edit {
    start: Index,
    length: usize,
    replacement: Replacement,
}

#[derive(Clone, Debug)]
enum Replacement {
    Nothing,
    Byte(u8),
    Token(&'static str),
    /// The replaced bytes, this many times.
    Repetition(usize),
    /// The end of a sample.
    Suffix {
        sample: Index,
        start: Index,
    },
}

impl Edit {
    fn apply(&self, input: &mut Vec<u8>, samples: &[&[u8]]) {
        let start = self.start.index(input.len() + 1);
        let range = start..input.len().min(start + self.length);
        let replacement = match self.replacement {
            Replacement::Nothing => Vec::new(),
            Replacement::Byte(byte) => vec![byte],
            Replacement::Token(token) => token.into(),
            Replacement::Repetition(times) => input[range.clone()].repeat(times),
            Replacement::Suffix { sample, start } => {
                let sample = sample.get(samples);
                sample[start.index(sample.len() + 1)..].to_vec()
            }
        };
        input.splice(range, replacement);
    }
}

fn edit() -> impl Strategy<Value = Edit> {
    let replacement = prop_oneof![
        Just(Replacement::Nothing),
        any::<u8>().prop_map(Replacement::Byte),
        select(TOKENS).prop_map(Replacement::Token),
        (2..70_usize).prop_map(Replacement::Repetition),
        any::<(Index, Index)>().prop_map(|(sample, start)| Replacement::Suffix { sample, start }),
    ];
    (any::<Index>(), 0..6_usize, replacement).prop_map(|(start, length, replacement)| Edit {
        start,
        length,
        replacement,
    })
}

/// One of `samples`, after one to three edits. It shrinks to fewer and simpler edits.
pub(crate) fn of(samples: &[&[u8]]) -> impl Strategy<Value = Input> {
    (0..samples.len(), vec(edit(), 1..4)).prop_map(|(sample, edits)| {
        let mut input = samples[sample].to_vec();
        for edit in edits {
            edit.apply(&mut input, samples);
        }
        Input(input)
    })
}

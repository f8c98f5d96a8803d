//! Sizes in bytes, with an optional unit.

use std::str::FromStr;

use crate::deserialize::deserialize_from_str;
use crate::text::Quoted;

/// A number of bytes, written `512`, `64k`, `10Mi` or `1GiB`. Every unit is a power of 1024.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
pub struct Size(pub u64);

/// Text that is not a size.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0} is not a size; write a whole number and a unit, such as 64MiB")]
pub struct SizeError(Quoted);

impl FromStr for Size {
    type Err = SizeError;

    fn from_str(text: &str) -> Result<Self, SizeError> {
        let error = || SizeError(Quoted::new(text));
        let lower = text.trim().to_ascii_lowercase();
        let unit = lower.trim_start_matches(|c: char| c.is_ascii_digit());
        let count: u64 = lower[..lower.len() - unit.len()].parse().map_err(|_| error())?;
        let shift = match unit.trim_start() {
            "" | "b" => 0,
            "k" | "kb" | "ki" | "kib" => 10,
            "m" | "mb" | "mi" | "mib" => 20,
            "g" | "gb" | "gi" | "gib" => 30,
            "t" | "tb" | "ti" | "tib" => 40,
            _ => return Err(error()),
        };
        count.checked_mul(1 << shift).map(Self).ok_or_else(error)
    }
}

deserialize_from_str!(Size);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn common_spellings_agree() {
        for text in ["64m", "64Mi", "64MiB", " 64 MB ", "65536k", "67108864"] {
            assert_eq!(text.parse(), Ok(Size(64 << 20)), "{text}");
        }
    }

    #[test]
    fn fractions_unknown_units_and_overflow_are_rejected() {
        for text in ["", "MiB", "1.5g", "-1", "3 parsecs", "99999999999TiB"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }

    #[test]
    fn fuzz_a_size_parses_or_fails_with_a_one_line_error() {
        berth_fuzz::fuzz(&["64MiB", " 1 k", "17179869183G"], |_, text| {
            assert!(
                text.parse::<Size>()
                    .err()
                    .is_none_or(|it| !it.to_string().contains(char::is_control))
            );
        });
    }
}

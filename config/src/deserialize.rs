//! Deserializers that several settings share.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

pub(crate) fn absolute_path<'de, D: Deserializer<'de>>(input: D) -> Result<PathBuf, D::Error> {
    let path = PathBuf::from(String::deserialize(input)?.trim());
    if path.is_relative() {
        return Err(D::Error::custom("the path must be absolute"));
    }
    Ok(path)
}

pub(crate) fn optional_absolute_path<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Option<PathBuf>, D::Error> {
    absolute_path(input).map(Some)
}

/// A time with its units, of at most a year.
pub(crate) fn duration<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    const MAX: Duration = Duration::from_secs(365 * 24 * 3600);
    // `humantime` reads `M` as months, but whoever types it most likely means minutes.
    let text = input.deserialize_any(StringOrInteger)?.trim().to_lowercase();
    let time = humantime::parse_duration(&text).ok().filter(|time| *time <= MAX);
    time.ok_or_else(|| D::Error::custom("give a time of up to 365d with its unit, such as \"30s\""))
}

/// Accepts a string, or an integer as if it had been quoted.
pub(crate) struct StringOrInteger;

impl serde::de::Visitor<'_> for StringOrInteger {
    type Value = String;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_str<E>(self, text: &str) -> Result<String, E> {
        Ok(text.to_owned())
    }

    fn visit_i64<E>(self, number: i64) -> Result<String, E> {
        Ok(number.to_string())
    }

    fn visit_u64<E>(self, number: u64) -> Result<String, E> {
        Ok(number.to_string())
    }
}

/// Implements `Deserialize` by passing a string or an integer to `FromStr`.
macro_rules! deserialize_from_str {
    ($type:ty) => {
        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                let text = input.deserialize_any($crate::deserialize::StringOrInteger)?;
                text.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}
pub(crate) use deserialize_from_str;

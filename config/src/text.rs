//! Helpers for messages about text that someone else wrote.

use std::fmt;
use std::path::PathBuf;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

/// Displays untrusted text quoted, escaped and cut to a length that fits a log line.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Quoted(String);

impl Quoted {
    const MAX_CHARS: usize = 120;

    /// Keeps as much of `text` as will be shown.
    pub fn new(text: &str) -> Self {
        match text.char_indices().nth(Self::MAX_CHARS) {
            Some((end, _)) => Self(format!("{}…", &text[..end])),
            None => Self(text.to_owned()),
        }
    }
}

impl fmt::Display for Quoted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.0)
    }
}

/// Whether a character would drive a terminal, or reorder the text around it.
pub fn is_unprintable(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Text for one line, with every such character spelled out.
pub fn plain(text: impl fmt::Display) -> String {
    let spell =
        |c: char| if is_unprintable(c) { c.escape_default().to_string() } else { c.to_string() };
    text.to_string().chars().map(spell).collect()
}

/// The candidate with the fewest edits from `typed`.
pub(crate) fn nearest<'a>(typed: &str, candidates: impl IntoIterator<Item = &'a str>) -> &'a str {
    let typed: String = typed.chars().take(64).flat_map(char::to_lowercase).collect();
    let distance = |candidate: &&str| strsim::damerau_levenshtein(&typed, candidate);
    candidates.into_iter().min_by_key(distance).unwrap_or_default()
}

/// The value of the word that `text` spells, in any letter case.
pub(crate) fn one_of<T: Copy>(text: &str, words: &[(&str, T)]) -> Result<T, String> {
    let found = words.iter().find(|(word, _)| word.eq_ignore_ascii_case(text.trim()));
    found.map(|&(_, value)| value).ok_or_else(|| {
        format!("the nearest valid value is {}", nearest(text, words.iter().map(|(word, _)| *word)))
    })
}

/// Spells an enum's variants as words, which are read in any letter case.
macro_rules! words {
    ($type:ident { $($word:literal => $variant:ident),* }) => {
        impl std::str::FromStr for $type {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                $crate::text::one_of(text, &[$(($word, Self::$variant)),*])
            }
        }

        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(match self { $(Self::$variant => $word),* })
            }
        }

        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
                output.collect_str(self)
            }
        }

        $crate::text::deserialize_from_str!($type);
    };
}
pub(crate) use words;

pub(crate) fn absolute_path<'de, D: Deserializer<'de>>(input: D) -> Result<PathBuf, D::Error> {
    let path = PathBuf::from(String::deserialize(input)?.trim());
    if path.is_relative() {
        return Err(D::Error::custom("the path must be absolute"));
    }
    Ok(path)
}

pub(crate) fn some_absolute_path<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Option<PathBuf>, D::Error> {
    absolute_path(input).map(Some)
}

/// Takes a string, or a whole number as if it had been quoted.
pub(crate) struct TextVisitor;

impl serde::de::Visitor<'_> for TextVisitor {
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

/// Implements `Deserialize` as "text, then `FromStr`".
macro_rules! deserialize_from_str {
    ($type:ty) => {
        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                let text = input.deserialize_any($crate::text::TextVisitor)?;
                text.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}
pub(crate) use deserialize_from_str;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quoting_escapes_controls_and_bounds_length() {
        assert_eq!(Quoted::new("a\n\x1b[2J").to_string(), r#""a\n\u{1b}[2J""#);
        assert_eq!(Quoted::new(&"é".repeat(10_000)).to_string().chars().count(), 123);
    }
}

//! Values that are written as one of a fixed set of keywords.

/// The candidate with the smallest edit distance from `typed`, to suggest in an error.
pub(crate) fn nearest<'a>(typed: &str, candidates: impl IntoIterator<Item = &'a str>) -> &'a str {
    let typed: String = typed.chars().take(64).flat_map(char::to_lowercase).collect();
    let distance = |candidate: &&str| strsim::damerau_levenshtein(&typed, candidate);
    candidates.into_iter().min_by_key(distance).unwrap_or_default()
}

/// Looks `text` up in `keywords`, ignoring case and surrounding white space.
pub(crate) fn parse_keyword<T: Copy>(text: &str, keywords: &[(&str, T)]) -> Result<T, String> {
    let found = keywords.iter().find(|(keyword, _)| keyword.eq_ignore_ascii_case(text.trim()));
    found.map(|&(_, value)| value).ok_or_else(|| {
        format!(
            "the nearest valid value is {}",
            nearest(text, keywords.iter().map(|(keyword, _)| *keyword))
        )
    })
}

/// Implements `FromStr`, `Display`, `Serialize` and `Deserialize` for an enum whose variants are
/// each written as one keyword. Parsing ignores case.
macro_rules! impl_keywords {
    ($type:ident { $($keyword:literal => $variant:ident),* }) => {
        impl std::str::FromStr for $type {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                $crate::keyword::parse_keyword(text, &[$(($keyword, Self::$variant)),*])
            }
        }

        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(match self { $(Self::$variant => $keyword),* })
            }
        }

        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
                output.collect_str(self)
            }
        }

        $crate::deserialize::deserialize_from_str!($type);
    };
}
pub(crate) use impl_keywords;

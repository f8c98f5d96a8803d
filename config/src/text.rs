//! Makes untrusted text safe to print in a message or on a terminal.

use std::fmt;

/// Displays untrusted text quoted, escaped and truncated to a length that fits a log line.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Quoted(String);

impl Quoted {
    const MAX_CHARS: usize = 120;

    /// Stores the part of `text` that will be displayed.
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

/// Whether `c` is a control character, which a terminal may interpret, or a bidirectional
/// formatting character that reorders the text around it.
pub fn is_unprintable(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// `text` on one line, with every [unprintable](is_unprintable) character escaped.
pub fn plain(text: impl fmt::Display) -> String {
    let escape =
        |c: char| if is_unprintable(c) { c.escape_default().to_string() } else { c.to_string() };
    text.to_string().chars().map(escape).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quoting_escapes_controls_and_bounds_length() {
        assert_eq!(Quoted::new("a\n\x1b[2J").to_string(), r#""a\n\u{1b}[2J""#);
        assert_eq!(Quoted::new(&"é".repeat(10_000)).to_string().chars().count(), 123);
    }
}

//! Showing other people's text on a terminal without letting it drive that terminal.

use std::fmt::Display;
use std::io::IsTerminal;

/// Text for one line, with every control character spelled out.
pub fn plain(text: impl Display) -> String {
    let reorders = |c| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let spell = |c: char| match c.is_control() || reorders(c) {
        true => c.escape_default().to_string(),
        false => c.to_string(),
    };
    text.to_string().chars().map(spell).collect()
}

/// Whether standard output is a terminal that can move its cursor.
pub fn is_capable() -> bool {
    std::io::stdout().is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb")
}

/// Colours for standard output. Nothing is said by colour alone.
#[derive(Clone, Copy)]
pub struct Palette(bool);

impl Palette {
    pub const RED: u8 = 31;
    pub const GREEN: u8 = 32;
    pub const YELLOW: u8 = 33;
    #[cfg(test)]
    pub const NONE: Self = Self(false);

    pub fn detect() -> Self {
        Self(is_capable() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty()))
    }

    pub fn paint(self, colour: u8, text: impl Display) -> String {
        if self.0 { format!("\x1b[{colour}m{text}\x1b[0m") } else { text.to_string() }
    }
}

/// `output` with its control characters and invalid bytes spelled out. Tabs, line ends and colours
/// pass.
pub fn defuse(output: &[u8]) -> String {
    let mut safe = String::with_capacity(output.len());
    for chunk in output.utf8_chunks() {
        for (at, character) in chunk.valid().char_indices() {
            let rest = &chunk.valid()[at..];
            if !character.is_control() || rest.starts_with(['\t', '\n']) || is_harmless(rest) {
                safe.push(character);
            } else {
                safe += &format!("\\x{:02x}", u32::from(character));
            }
        }
        safe.extend(chunk.invalid().iter().map(|byte| format!("\\x{byte:02x}")));
    }
    safe
}

fn is_harmless(text: &str) -> bool {
    let is_parameter = |c: char| c.is_ascii_digit() || c == ';';
    let colour = text.strip_prefix("\x1b[").map(|rest| rest.trim_start_matches(is_parameter));
    text.starts_with("\r\n") || colour.is_some_and(|rest| rest.starts_with('m'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn colours_pass_and_commands_do_not() {
        assert_eq!(defuse("\x1b[1;31m€\t\x1b[m\r\n".as_bytes()), "\x1b[1;31m€\t\x1b[m\r\n");
        assert_eq!(
            defuse(b"\x1b[2J\x1b]0;t\x07\ra\xff\xc2\x9b"),
            r"\x1b[2J\x1b]0;t\x07\x0da\xff\x9b"
        );
    }
}

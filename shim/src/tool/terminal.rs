//! Showing other people's text on a terminal without letting it drive that terminal.

use std::fmt::Display;
use std::io::IsTerminal;

use berth_config::is_unprintable;

/// The same JSON, with an escape for what its encoder lets through. That can only be in a string.
pub fn plain_json(json: &str) -> String {
    let spell = |c| match is_unprintable(c) && c != '\n' {
        true => format!("\\u{:04x}", u32::from(c)),
        false => c.to_string(),
    };
    json.chars().map(spell).collect()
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
    fn fuzz_nothing_that_is_shown_drives_a_terminal() {
        crate::fuzz::fuzz(
            &["\x1b[1;31ma\r\n", "\x1b]0;t\x07\u{9b}2J\u{202e}\x7f"],
            |bytes, text| {
                let shown = defuse(bytes).replace("\r\n", "").replace(['\t', '\n'], "");
                assert!(!shown.contains(|c: char| c.is_control() && c != '\x1b'));
                for sequence in shown.split('\x1b').skip(1) {
                    let end = sequence
                        .strip_prefix('[')
                        .unwrap()
                        .chars()
                        .find(|c| !"0123456789;".contains(*c));
                    assert_eq!(end, Some('m'));
                }
                let json = plain_json(&serde_json::to_string(text).unwrap());
                assert!(!json.contains(is_unprintable));
                assert_eq!(serde_json::from_str::<String>(&json).unwrap(), text);
            },
        );
    }

    #[test]
    fn colours_pass_and_commands_do_not() {
        assert_eq!(defuse("\x1b[1;31m€\t\x1b[m\r\n".as_bytes()), "\x1b[1;31m€\t\x1b[m\r\n");
        assert_eq!(
            defuse(b"\x1b[2J\x1b]0;t\x07\ra\xff\xc2\x9b"),
            r"\x1b[2J\x1b]0;t\x07\x0da\xff\x9b"
        );
    }
}

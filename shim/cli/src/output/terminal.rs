//! Detects a terminal, and escapes untrusted text so that it cannot send commands to one.

use std::fmt::Display;
use std::io::IsTerminal;

use berth_config::is_unprintable;

/// Escapes the unprintable characters that `serde_json` leaves as they are. They can only occur
/// inside strings, so the JSON keeps its value.
pub fn escape_json(json: &str) -> String {
    let escape = |c| match is_unprintable(c) && c != '\n' {
        true => format!("\\u{:04x}", u32::from(c)),
        false => c.to_string(),
    };
    json.chars().map(escape).collect()
}

/// Whether standard output is a terminal that can move its cursor.
pub fn supports_cursor_movement() -> bool {
    std::io::stdout().is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb")
}

/// The columns of the terminal on standard output, or else 80.
pub fn width() -> usize {
    let window = rustix::termios::tcgetwinsize(std::io::stdout()).ok();
    window.map(|it| usize::from(it.ws_col)).filter(|&columns| columns > 0).unwrap_or(80)
}

/// Colours for standard output. No information is conveyed by colour alone.
#[derive(Clone, Copy)]
pub struct Palette(bool);

impl Palette {
    pub const RED: u8 = 31;
    pub const GREEN: u8 = 32;
    pub const YELLOW: u8 = 33;
    #[cfg(test)]
    pub const NONE: Self = Self(false);

    pub fn detect() -> Self {
        Self(
            supports_cursor_movement()
                && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty()),
        )
    }

    pub fn paint(self, colour: u8, text: impl Display) -> String {
        if self.0 { format!("\x1b[{colour}m{text}\x1b[0m") } else { text.to_string() }
    }
}

/// Escapes control characters and invalid UTF-8, except for tabs, line ends and colour (SGR)
/// sequences.
pub fn escape_output(output: &[u8]) -> String {
    let mut safe = String::with_capacity(output.len());
    for chunk in output.utf8_chunks() {
        for (at, character) in chunk.valid().char_indices() {
            let rest = &chunk.valid()[at..];
            if !character.is_control()
                || rest.starts_with(['\t', '\n'])
                || starts_with_allowed_sequence(rest)
            {
                safe.push(character);
            } else {
                safe += &format!("\\x{:02x}", u32::from(character));
            }
        }
        safe.extend(chunk.invalid().iter().map(|byte| format!("\\x{byte:02x}")));
    }
    safe
}

fn starts_with_allowed_sequence(text: &str) -> bool {
    let is_parameter = |c: char| c.is_ascii_digit() || c == ';';
    let colour = text.strip_prefix("\x1b[").map(|rest| rest.trim_start_matches(is_parameter));
    text.starts_with("\r\n") || colour.is_some_and(|rest| rest.starts_with('m'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_escaped_text_has_no_terminal_commands() {
        berth_fuzz::fuzz(
            &["\x1b[1;31ma\r\n", "\x1b]0;t\x07\u{9b}2J\u{202e}\x7f"],
            |bytes, text| {
                let shown = escape_output(bytes).replace("\r\n", "").replace(['\t', '\n'], "");
                assert!(!shown.contains(|c: char| c.is_control() && c != '\x1b'));
                for sequence in shown.split('\x1b').skip(1) {
                    let end = sequence
                        .strip_prefix('[')
                        .unwrap()
                        .chars()
                        .find(|c| !"0123456789;".contains(*c));
                    assert_eq!(end, Some('m'));
                }
                let json = escape_json(&serde_json::to_string(text).unwrap());
                assert!(!json.contains(is_unprintable));
                assert_eq!(serde_json::from_str::<String>(&json).unwrap(), text);
            },
        );
    }

    #[test]
    fn colours_are_kept_and_commands_are_escaped() {
        assert_eq!(escape_output("\x1b[1;31m€\t\x1b[m\r\n".as_bytes()), "\x1b[1;31m€\t\x1b[m\r\n");
        assert_eq!(
            escape_output(b"\x1b[2J\x1b]0;t\x07\ra\xff\xc2\x9b"),
            r"\x1b[2J\x1b]0;t\x07\x0da\xff\x9b"
        );
    }
}

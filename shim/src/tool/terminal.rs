//! Showing a container's output on a terminal without letting it drive that terminal.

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

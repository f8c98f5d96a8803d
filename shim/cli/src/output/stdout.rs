//! Writes to standard output.

use std::io::{self, Write};

use anyhow::Result;

use super::terminal::escape_json;

/// Unlike `print!`, returns an error instead of panicking if the pipe is closed.
pub fn print(text: impl AsRef<[u8]>) -> Result<()> {
    Ok(io::stdout().write_all(text.as_ref()).and_then(|()| io::stdout().flush())?)
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(escape_json(&serde_json::to_string_pretty(value)?) + "\n")
}

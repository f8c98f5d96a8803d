//! What containerd gives a command: standard input and output, and a working directory.

use std::io::{IsTerminal, Read, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};

const MAX_INPUT_BYTES: u64 = 10 << 20;

pub fn input() -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if !std::io::stdin().is_terminal() {
        std::io::stdin()
            .take(MAX_INPUT_BYTES)
            .read_to_end(&mut bytes)
            .context("read standard input")?;
    }
    Ok(bytes)
}

pub fn print(bytes: &[u8]) -> Result<()> {
    let mut stdout = std::io::stdout();
    stdout.write_all(bytes).and_then(|()| stdout.flush()).context("write standard output")
}

/// containerd runs a command in the bundle. While it cleans up a create that was cancelled, it can
/// remove the bundle of the next.
pub fn bundle_dir() -> Result<PathBuf> {
    let last_known = || std::fs::read_link("/proc/self/cwd").unwrap_or_default();
    std::env::current_dir().with_context(|| format!("bundle {:?}", last_known()))
}

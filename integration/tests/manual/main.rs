//! Checks the pages under `docs/` against the code. These tests need neither root nor containerd.

mod compatibility;
mod metrics;
mod settings;
mod tool;

use anyhow::{Context, Result};

fn read_page(name: &str) -> Result<String> {
    let path = berth_integration::workspace_dir().join("docs").join(name);
    std::fs::read_to_string(&path).with_context(|| format!("read {path:?}"))
}

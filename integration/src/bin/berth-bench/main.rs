//! Measures berth beside the stock shim with runc, in one run, through containerd's API.
//!
//! The arguments name the parts to run; without any, all run.

mod allocator;
mod cost;
mod measure;
mod output;

use anyhow::{Result, bail};

type Part = (&'static str, fn() -> Result<()>);

const PARTS: [Part; 6] = [
    ("cost", cost::run),
    ("choice", allocator::choice),
    ("crowd", allocator::crowd),
    ("fifo", output::fifo),
    ("files", output::files),
    ("memory", output::memory),
];

fn main() -> Result<()> {
    let wanted: Vec<String> = std::env::args().skip(1).collect();
    if let Some(unknown) = wanted.iter().find(|name| PARTS.iter().all(|part| part.0 != *name)) {
        bail!("there is no part {unknown:?}; there are {:?}", PARTS.map(|(name, _)| name));
    }
    for (name, run) in PARTS {
        if wanted.is_empty() || wanted.iter().any(|wanted| wanted == name) {
            run()?;
            println!();
        }
    }
    Ok(())
}

//! Measures berth and other runtimes in one run, through containerd's API. It prints each table,
//! and writes it to `docs/benchmarks.md`.
//!
//! The arguments name the parts to run; without any, all run. `compare SHIM...` instead prints how
//! berth compares with other shims, and `compare-scale SHIM...` does so beside many containers.
//! `order` rewrites the order of the shim's functions.

mod allocator;
mod burst;
mod chart;
mod check;
mod compare;
mod cost;
mod coverage;
mod latency;
mod measure;
mod order;
mod output;
mod page;
mod redis;
mod scale;

use anyhow::{Result, bail};

type Part = (&'static str, fn() -> Result<String>);

const PARTS: [Part; 11] = [
    ("latency", latency::run),
    ("check", check::run),
    ("cost", cost::run),
    ("systemd", cost::under_systemd),
    ("scale", scale::run),
    ("burst", burst::run),
    ("choice", allocator::choice),
    ("crowd", allocator::crowd),
    ("fifo", output::fifo),
    ("files", output::files),
    ("memory", output::memory),
];

fn main() -> Result<()> {
    let wanted: Vec<String> = std::env::args().skip(1).collect();
    let print = |table: String| println!("{table}");
    match wanted.split_first().map(|(first, rest)| (first.as_str(), rest)) {
        Some(("compare", shims)) => return compare::cost(shims).map(print),
        Some(("compare-scale", shims)) => return compare::scale(shims).map(print),
        Some(("order", [])) => return order::run(),
        _ => {}
    }
    if let Some(unknown) = wanted.iter().find(|name| PARTS.iter().all(|part| part.0 != *name)) {
        bail!("there is no part {unknown:?}; there are {:?}", PARTS.map(|(name, _)| name));
    }
    for (name, run) in PARTS {
        if wanted.is_empty() || wanted.iter().any(|wanted| wanted == name) {
            let table = run()?;
            println!("{table}");
            page::replace(name, &table)?;
        }
    }
    // The description of the host applies to every table, so only a full run updates it.
    if wanted.is_empty() { page::replace("machine", &page::machine()?) } else { Ok(()) }
}

//! Updates `docs/benchmarks.md`. Only the text between markers is replaced.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};

pub fn docs_dir() -> PathBuf {
    berth_integration::workspace_dir().join("docs")
}

pub fn replace(part: &str, text: &str) -> Result<()> {
    let (path, marker) = (docs_dir().join("benchmarks.md"), format!("<!-- {part} -->\n"));
    let page = fs::read_to_string(&path)?;
    let pieces = page
        .split_once(&marker)
        .and_then(|(before, rest)| Some((before, rest.split_once("<!-- end -->")?.1)));
    let (before, after) = pieces.with_context(|| format!("{path:?} has no marker for {part}"))?;
    Ok(fs::write(path, format!("{before}{marker}{text}\n<!-- end -->{after}"))?)
}

pub fn machine() -> Result<String> {
    let cpus = fs::read_to_string("/proc/cpuinfo")?;
    let model = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let release = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let release = Vec::from_iter(release.split(['.', '-']).take(2)).join(".");
    let version = if fs::exists("/sys/fs/cgroup/cgroup.controllers")? { 2 } else { 1 };
    let model = model.map_or("unknown", |(_, model)| model);
    Ok(format!("Measured on 2 CPUs ({model}), with Linux {release} and cgroup v{version}.\n"))
}

/// A Markdown table with a label column, followed by columns of numbers.
pub struct Table(pub String);

impl Table {
    pub fn new(headings: &[&str]) -> Self {
        Self(format!("| {} |\n|---|{}\n", headings.join(" | "), "--:|".repeat(headings.len() - 1)))
    }

    pub fn row(&mut self, name: &str, cells: impl IntoIterator<Item = String>) {
        self.0 += &format!("| {name} | {} |\n", Vec::from_iter(cells).join(" | "));
    }
}

/// Formats a number, with one decimal place if it is below 100.
pub fn figure(value: f64) -> String {
    format!("{value:.*}", usize::from(value < 99.95))
}

pub fn ratio(value: f64, to: f64) -> String {
    format!("{:.2}", value / to)
}

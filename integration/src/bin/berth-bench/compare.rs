//! berth against other shims that the caller names, such as a build of another commit.

use anyhow::{Context, Result, ensure};
use berth_integration::{ROOTFS, TestEnv};

use crate::cost::{METRICS, resource_usage, starts_and_execs};
use crate::measure::{OURS, Rig, Samples, Stack};
use crate::page::{Table, figure, ratio};

/// `shims` are absolute paths, which containerd takes in place of a runtime type.
pub fn run(shims: &[String]) -> Result<String> {
    ensure!(!shims.is_empty(), "name at least one shim to compare berth with");
    let shims = shims.iter().map(|shim| {
        let path = std::fs::canonicalize(shim).with_context(|| format!("find {shim:?}"))?;
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        ensure!(
            name.starts_with("containerd-shim"),
            "rename {path:?} to containerd-shim-NAME, by which its processes are found"
        );
        Ok(path.display().to_string())
    });
    let shims = shims.collect::<Result<Vec<_>>>()?;
    let stacks = Vec::from_iter([OURS].into_iter().chain(shims.iter().map(|it| Stack::shim(it))));
    let mut rig = Rig::new(TestEnv::new()?)?;
    rig.spec["root"]["path"] = ROOTFS.into();

    let medians = |samples: Vec<Samples>| Vec::from_iter(samples.iter().map(Samples::median));
    let metrics = starts_and_execs(&rig, &stacks)?.map(medians);
    let pss = stacks.iter().map(|&stack| Ok(resource_usage(&rig, stack)?[0]));
    let pss = pss.collect::<Result<Vec<_>>>()?;

    let mut table =
        Table::new(&[&["ms (berth's ratio to it)"], &METRICS[..], &["PSS, KiB"]].concat());
    for (at, stack) in stacks.iter().enumerate() {
        let cell = |all: &Vec<f64>| format!("{} ({})", figure(all[at]), ratio(all[0], all[at]));
        table.row(stack.name, metrics.iter().chain([&pss]).map(cell));
    }
    Ok(table.0)
}

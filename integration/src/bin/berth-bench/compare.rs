//! berth against other shims that the caller names, such as a build of another commit.

use anyhow::{Context, Result, ensure};
use berth_integration::{ROOTFS, TestEnv};

use crate::cost::{METRICS, resource_usage, starts_and_execs};
use crate::measure::{OURS, Rig, Samples, Stack, each_in_turn};
use crate::page::{Table, figure, ratio};

/// How many other containers run, and whether the timed one reserves a CPU.
const NEIGHBOURS: [(usize, bool); 3] = [(50, false), (200, true), (500, false)];
const ROUNDS: usize = 100;

/// What a container and an exec cost under each shim.
pub fn cost(shims: &[String]) -> Result<String> {
    let shims = absolute_paths(shims)?;
    let stacks = stacks(&shims);
    let mut rig = Rig::new(TestEnv::new()?)?;
    rig.spec["root"]["path"] = ROOTFS.into();

    let mut columns = Vec::from(starts_and_execs(&rig, &stacks)?.map(medians));
    let pss = stacks.iter().map(|&stack| Ok(resource_usage(&rig, stack)?[0]));
    columns.push(pss.collect::<Result<_>>()?);
    let headings = [&["ms (berth's ratio to it)"], &METRICS[..], &["PSS, KiB"]].concat();
    Ok(table(&headings, &stacks, &columns))
}

/// Each shim's start beside ever more of berth's containers. The shims take turns at each count, so
/// a change in the host's speed affects them all.
pub fn scale(shims: &[String]) -> Result<String> {
    let shims = absolute_paths(shims)?;
    let stacks = stacks(&shims);
    let rig = Rig::new(TestEnv::new()?)?;

    let mut headings = vec!["Create + Start, ms (berth's ratio to it)".to_owned()];
    let (mut columns, mut running, mut lives) = (Vec::new(), 0, 0);
    for (neighbours, reserves) in NEIGHBOURS {
        for index in running..neighbours {
            rig.launch(OURS, &format!("c{index}"), &rig.spec)?;
        }
        running = neighbours;
        let mut spec = rig.spec.clone();
        spec["root"]["path"] = ROOTFS.into();
        if reserves {
            spec["annotations"]["berth.cores"] = "1".into();
        }
        let [times] = each_in_turn(stacks.len(), ROUNDS, |at| {
            lives += 1;
            let (task, time) = rig.launch(stacks[at], &format!("life{lives}"), &spec)?;
            task.remove().map(|()| [time])
        })?;
        let kind = if reserves { ", with `berth.cores=1`" } else { "" };
        headings.push(format!("beside {neighbours}{kind}"));
        columns.push(medians(times));
    }
    Ok(table(&Vec::from_iter(headings.iter().map(String::as_str)), &stacks, &columns))
}

/// containerd takes an absolute path in place of a runtime type.
fn absolute_paths(shims: &[String]) -> Result<Vec<String>> {
    ensure!(!shims.is_empty(), "name at least one shim to compare berth with");
    let paths = shims.iter().map(|shim| {
        let path = std::fs::canonicalize(shim).with_context(|| format!("find {shim:?}"))?;
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        ensure!(
            name.starts_with("containerd-shim"),
            "rename {path:?} to containerd-shim-NAME, by which its processes are found"
        );
        Ok(path.display().to_string())
    });
    paths.collect()
}

/// berth comes first.
fn stacks(shims: &[String]) -> Vec<Stack<'_>> {
    [OURS].into_iter().chain(shims.iter().map(|path| Stack::shim(path))).collect()
}

fn medians(samples: Vec<Samples>) -> Vec<f64> {
    samples.iter().map(Samples::median).collect()
}

/// Each column has a value for each stack.
fn table(headings: &[&str], stacks: &[Stack], columns: &[Vec<f64>]) -> String {
    let mut table = Table::new(headings);
    for (at, stack) in stacks.iter().enumerate() {
        let cell = |all: &Vec<f64>| format!("{} ({})", figure(all[at]), ratio(all[0], all[at]));
        table.row(stack.name, columns.iter().map(cell));
    }
    table.0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shim_is_taken_by_the_name_that_its_processes_will_have() {
        let dir = tempfile::tempdir().unwrap();
        let path = |name: &str| dir.path().canonicalize().unwrap().join(name).display().to_string();
        for (file, link) in [("containerd-shim-a", "to-a"), ("b", "containerd-shim-to-b")] {
            std::fs::write(path(file), "").unwrap();
            std::os::unix::fs::symlink(file, path(link)).unwrap();
        }
        assert_eq!(absolute_paths(&[path("to-a")]).unwrap(), [path("containerd-shim-a")]);

        let refusal = |shims: &[String]| absolute_paths(shims).unwrap_err().to_string();
        for name in ["b", "containerd-shim-to-b"] {
            let error = refusal(&[path("to-a"), path(name)]);
            assert!(error.starts_with(&format!("rename {:?}", path("b"))), "{error}");
        }
        assert_eq!(refusal(&[path("absent")]), format!("find {:?}", path("absent")));
        assert!(refusal(&[]).contains("at least one shim"));
    }
}

//! Verifies that a change does what was requested, and nothing else.

use anyhow::{Context, Result, ensure};

use super::inherit;
use super::view::{DEFAULT, View, is_unset};
use crate::setup::goal::{Goal, NAME};

pub fn verify(before: &View, after: &View, goal: Goal) -> Result<()> {
    let name = after.default_name();
    let new_default = after.handler(name).with_context(|| {
        format!("the default handler {name:?} would not exist; correct {DEFAULT} first")
    })?;
    let Goal::Add { default } = goal else { return Ok(()) };

    let handler =
        after.handler(NAME).filter(|it| it.runs_berth() && it.missing_patterns().is_empty());
    let handler = handler.context("containerd would not see berth's handler in the result")?;
    ensure!(!default || new_default.runs_berth(), "the default handler would still be {name:?}");

    let is_requested = |path: &Vec<String>| match &Vec::from_iter(path.iter().map(String::as_str))[..]
    {
        ["containerd", "runtimes", NAME, ..] | [_, _, "runtime_platforms", NAME, ..] => true,
        ["containerd", DEFAULT] => default,
        _ => false,
    };
    let mut others = before.differences(after);
    others.retain(|path| !is_requested(path));
    let examples = Vec::from_iter(others.iter().take(5).map(|path| path.join(".")));
    ensure!(examples.is_empty(), "the result would also change {}", examples.join(", "));

    if before.handler(NAME).is_none() {
        let wanted = inherit::complete(before, berth_config::names::SHIM_BINARY, false)?;
        for (key, value) in wanted.table["options"].as_object().into_iter().flatten() {
            let is_kept = is_unset(value) || handler.option(key) == wanted.option(key);
            ensure!(is_kept, "berth's handler would lack the default one's option {key}");
        }
    }
    if let (Some(old), Some(new)) = (before.reports_systemd(), after.reports_systemd()) {
        ensure!(
            old == new,
            "containerd would tell kubelet another cgroup driver; run berth setup containerd --remove, and set berth up anew"
        );
    }
    Ok(())
}

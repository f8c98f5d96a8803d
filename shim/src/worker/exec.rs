//! The worker's part of an exec.

use std::os::fd::OwnedFd;

use anyhow::Result;
use berth_config::request::ExecOom;
use berth_engine::{Container, CreatedProcess, InitProcess, StdioFds, spec};
use berth_sys::failpoint::reach as failpoint;
use oci_spec::runtime::Process;
use serde_json::{Value, json};

use super::job::Exec;

/// `init` is a pidfd.
pub fn exec(
    container: &Container,
    request: &Exec,
    init: OwnedFd,
    stdio: StdioFds,
) -> Result<CreatedProcess> {
    failpoint("exec.check")?;
    let engine = berth_engine::of(&container.record);
    let mut process = Value::from(spec::parse::<Process>(request.process.as_bytes())?);
    let checked = engine.check_exec(container, &process)?;
    berth_engine::chown_pipes(&stdio, &container.spec, &checked, container.record.io_owner)?;
    complete(&mut process, container, request);
    failpoint("exec.engine")?;
    let created = engine.exec(container, InitProcess::new(request.init, init), &process, stdio)?;
    failpoint("exec.answer")?;
    Ok(created)
}

/// Adds what berth gives every exec: its terminal, `BERTH_CPUS` and its OOM score.
fn complete(process: &mut Value, container: &Container, request: &Exec) {
    process["terminal"] = request.terminal.into();
    if let Some(size) = request.size {
        process["consoleSize"] = json!({"height": size.rows, "width": size.columns});
    }
    if let Some(cpus) = &container.record.reserved {
        berth_ledger::export_cpus(&mut process["env"], cpus);
    }
    let containers = container.spec.process().as_ref().and_then(Process::oom_score_adj);
    match container.record.exec_oom {
        ExecOom::First => process["oomScoreAdj"] = 1000.into(),
        ExecOom::Equal if process["oomScoreAdj"].is_null() => {
            process["oomScoreAdj"] = containers.into()
        }
        ExecOom::Equal => {}
    }
}

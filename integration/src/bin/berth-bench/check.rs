//! What one HTTP health check costs.

use anyhow::Result;
use berth_integration::{TestEnv, eventually};

use crate::measure::{OURS, Rig, WITH_RUNC, in_turn, medians, mount_programs};
use crate::page::{Table, figure, ratio};

const ITERATIONS: usize = 100;
const URL: &str = "http://127.0.0.1/passwd";

pub fn run() -> Result<String> {
    let rig = Rig::new(TestEnv::new()?)?;
    let mut spec = rig.spec.clone();
    spec["process"]["args"] = ["httpd", "-f", "-h", "/etc"].into();
    let curl = format!("{}/curl", mount_programs(&mut spec)?);
    let (stock, ours) =
        (rig.launch(WITH_RUNC, "stock", &spec)?.0, rig.launch(OURS, "ours", &spec)?.0);
    let curl = [&*curl, "-fso", "/dev/null", URL];
    let checks = [(&stock, &curl[..]), (&ours, &curl), (&ours, &["berth-check", URL])];
    let check = |at: usize| rig.time_command(checks[at].0, checks[at].1);
    (0..checks.len()).try_for_each(|at| eventually(|| check(at)).map(drop))?;

    let mut table =
        Table::new(&["", "curl under runc", "curl under berth", "`berth-check`", "ratio to runc"]);
    let samples = in_turn::<3, 2>(ITERATIONS, |at| rig.with_cpu(|| check(at)))?;
    for (name, samples) in ["One check, ms", "Its CPU, ms"].into_iter().zip(&samples) {
        let values = medians(samples);
        table.row(name, values.map(figure).into_iter().chain([ratio(values[2], values[0])]));
    }
    Ok(table.0)
}

//! Compares two outcomes, ignoring the differences that `docs/compatibility.md` lists.

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};

use super::case::{Case, STAGES};
use super::outcome::{Outcome, Step};

/// Prefixes the error of an update that failed but changed a limit.
pub const HALF_APPLIED: &str = "half applied: ";

/// runc's errors for the specs of "What only berth runs".
const ONLY_BERTH_RUNS: [&str; 6] = [
    "too many open files",
    "field cannot be empty",
    "defaults",
    "conversion error",
    "mkdir /kinds/",
    "unable to set swap limit without memory limit",
];

/// Adjusts a case to avoid known differences that would show in too many places to filter out.
pub fn avoid(all: &mut Value, updates: &mut Vec<Value>, pairs_bandwidth: bool) {
    // "A spec without `capabilities`"
    if let Some(process) = all["spec"].get_mut("process").filter(|it| it.is_object())
        && process["capabilities"].is_null()
    {
        process["capabilities"] = json!({});
    }
    // Two rlimits of one type: runc sets both, which fails where hard limits cannot be raised.
    for process in ["/spec/process", "/exec"] {
        let limits = all.pointer_mut(&format!("{process}/rlimits")).and_then(Value::as_array_mut);
        if let Some(limits) = limits {
            let mut later = Vec::from_iter(limits.iter().rev().map(|limit| limit["type"].clone()));
            limits.retain(|_| later.pop().is_some_and(|kind| !later.contains(&kind)));
        }
    }
    // "An exec's own `umask` and `oomScoreAdj`"
    let score = all["spec"]["process"]["oomScoreAdj"].clone();
    if all["exec"]["oomScoreAdj"].is_number() {
        all["exec"]["oomScoreAdj"] = score;
    }
    // "`pids.limit` 0"
    if let Some(limit) = all.pointer_mut("/spec/linux/resources/pids/limit").filter(|it| **it == 0)
    {
        *limit = Value::Null;
    }
    // "An update that names only a quota or only a period"
    let is_given = |value: &Value| !value.is_null() && *value != 0;
    let mut runc_remembers = true;
    updates.retain(|update| {
        let given = ["quota", "period"].map(|name| is_given(&update["cpu"][name]));
        if given[0] == given[1] {
            runc_remembers = given[0];
        }
        given[0] == given[1] || runc_remembers || !pairs_bandwidth
    });
}

pub fn expect_same(case: &Case, berth: Outcome, runc: Outcome) -> Result<()> {
    if !same_step(case, "init", &berth.init, &runc.init)? {
        let count = |outcome: &Outcome| outcome.hooks[STAGES.len() - 1].matches("state:").count();
        let is_early = berth.init.is_err() && count(&berth) > count(&runc);
        ensure!(!is_early, "only berth ran poststop, after {:?}", berth.init);
        return Ok(());
    }
    for ((name, berths), (_, runcs)) in berth.steps.iter().zip(&runc.steps) {
        let is_half_applied = berths.as_ref().is_err_and(|it| it.starts_with(HALF_APPLIED));
        ensure!(!is_half_applied, "{name}: {berths:?}");
        same_step(case, name, berths, runcs)?;
    }
    for ((stage, berths), runcs) in STAGES.iter().zip(&berth.hooks).zip(&runc.hooks) {
        // "Descriptors of a hook": its three streams, and the one with which it lists them. In a
        // delegated container it may have runc's.
        let mut counts = berths.lines().filter(|line| line.starts_with("descriptors: Ok"));
        ensure!(
            counts.all(|line| line.ends_with("(4)") || runcs.contains(line)),
            "{stage} inherited descriptors"
        );
        let [berths, runcs] = views(&hook_view(stage, berths), &hook_view(stage, runcs));
        same_lines(stage, &berths, &runcs)?;
    }
    same_lines("created files", &berth.created, &runc.created)
}

/// Returns whether the step succeeded under both.
fn same_step(case: &Case, name: &str, berth: &Step, runc: &Step) -> Result<bool> {
    match (berth, runc) {
        (Ok(berth), Ok(runc)) => {
            let [berth, runc] = views(berth, runc);
            same_lines(name, &berth, &runc).map(|()| true)
        }
        (Err(_), Err(_)) => Ok(false),
        (Err(reason), Ok(_)) => bail!("{name} fails only under berth: {reason}"),
        (Ok(_), Err(reason)) => {
            // The seccomp profile may deny a call that runc's own init needs.
            let is_listed =
                case.disallows_calls || ONLY_BERTH_RUNS.iter().any(|it| reason.contains(it));
            ensure!(is_listed, "{name} fails only under runc: {reason}");
            Ok(false)
        }
    }
}

/// The two views without "`HOME` of a process without `env`" and "`oom_score_adj` of an exec".
fn views(berth: &str, runc: &str) -> [String; 2] {
    let (has_env, dies_first) = (runc.contains("env: "), berth.contains("oom_score_adj: 1000"));
    let is_listed = |line: &str| {
        !has_env && line.starts_with(r#"env: ("HOME""#) || dies_first && line.contains("oom_score")
    };
    [berth, runc].map(|view| Vec::from_iter(view.lines().filter(|it| !is_listed(it))).join("\n"))
}

/// "`poststart` hooks" run at another status.
fn hook_view(stage: &str, log: &str) -> String {
    let line = |line: &str| {
        let state = line.strip_prefix("state: ").and_then(|json| serde_json::from_str(json).ok());
        let Some(Value::Object(mut state)) = state else { return line.to_owned() };
        state.retain(|key, _| (stage, key.as_str()) != ("poststart", "status"));
        format!("state: {}", Value::from(state))
    };
    // "What a hook on the host inherits"
    let is_runcs_own =
        |line: &str| line.contains("GOMAXPROCS") || line.contains("Max locked memory");
    let lines = log.lines().filter(|line| stage.ends_with("Container") || !is_runcs_own(line));
    let lines = lines.filter(|line| !line.starts_with("descriptors"));
    Vec::from_iter(lines.map(line)).join("\n")
}

fn same_lines(name: &str, berth: &str, runc: &str) -> Result<()> {
    let only = |ours: &str, theirs: &str| {
        let mut rest = Vec::from_iter(theirs.lines());
        let unmatched = ours.lines().filter(|line| {
            rest.iter().position(|other| other == line).map(|at| rest.remove(at)).is_none()
        });
        Vec::from_iter(unmatched).join("\n  ")
    };
    let (berths, runcs) = (only(berth, runc), only(runc, berth));
    ensure!(
        berths.is_empty() && runcs.is_empty(),
        "{name}:\nberth:\n  {berths}\nrunc:\n  {runcs}\n"
    );
    Ok(())
}

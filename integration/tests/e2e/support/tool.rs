//! What the `berth` tool reports.

use anyhow::{Context, Result};
use berth_integration::TestEnv;
use serde_json::Value;

/// The findings of `berth doctor` with a given status, each as `check: message`. Also asserts that
/// every problem has a fix, and that the exit status matches.
pub fn findings(env: &TestEnv, status: &str) -> Result<String> {
    let result = env.berth("doctor --json")?;
    let all: Vec<Value> = serde_json::from_str(&result.stdout)?;
    assert!(all.iter().all(|it| (it["status"] == "ok") == it["fix"].is_null()), "{all:#?}");
    assert_eq!(result.status, u32::from(all.iter().any(|it| it["status"] == "fail")));
    let chosen = all.iter().filter(|it| it["status"] == status);
    Ok(chosen.map(|it| format!("{}: {}\n", text(&it["check"]), text(&it["message"]))).collect())
}

/// What `berth events` has with `flags`, each as `EVENT NAME-OR-ID CPUS`.
pub fn history(env: &TestEnv, flags: &str) -> Result<Vec<String>> {
    let describe = |line: &str| {
        let it: Value = serde_json::from_str(line)?;
        let name = it.get("name").unwrap_or(&it["id"]);
        Ok([&it["event"], name, &it["cpus"]].map(text).join(" ").trim().to_owned())
    };
    env.berth(&format!("events --json {flags}"))?.ok()?.lines().map(describe).collect()
}

/// The value of a sample of `berth metrics`, given by all that comes before it.
pub fn metric(env: &TestEnv, sample: &str) -> Result<f64> {
    let text = env.berth("metrics")?.ok()?;
    let value = text.lines().find_map(|line| line.strip_prefix(sample)?.strip_prefix(' '));
    Ok(value.with_context(|| format!("{sample} is not in {text}"))?.parse()?)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

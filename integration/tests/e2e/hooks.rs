//! A spec's OCI hooks.

use anyhow::Result;
use berth_integration::{Bed, Status};
use serde_json::{Value, json};

use crate::{IDLE, assert_contains, push, reserving};

fn hook(script: &str) -> Value {
    json!([{"path": "/bin/sh", "args": ["/named/sh", "-c", script], "env": ["WORD=given"]}])
}

#[test]
fn every_stage_runs_in_order_with_its_state() -> Result<()> {
    let bed = Bed::new()?;
    let mut spec = bed.spec(IDLE)?;
    bed.write("/run/hooks/log", "")?;
    push(
        &mut spec["mounts"],
        json!({"type": "bind", "source": "/run/hooks", "destination": "/run/hooks"}),
    );
    for stage in
        ["prestart", "createRuntime", "createContainer", "startContainer", "poststart", "poststop"]
    {
        spec["hooks"][stage] =
            hook(&format!(r#"read -r state; echo "{stage} $0 $WORD $state" >>/run/hooks/log"#));
    }
    let task = bed.create("c", &spec)?;
    assert_eq!(bed.read("/run/hooks/log")?.lines().count(), 3);
    task.start()?;
    let pid = task.pid;
    task.remove()?;
    bed.assert_clean()?;

    let mut seen = Vec::new();
    for line in bed.read("/run/hooks/log")?.lines() {
        let (stage, state) = line.split_once(" /named/sh given ").unwrap_or_default();
        let state: Value = serde_json::from_str(state)?;
        assert_eq!((&state["id"], &state["bundle"]), (&"c".into(), &bed.bundle("c").into()));
        seen.push(format!(
            "{stage} {} {}",
            state["status"].as_str().unwrap_or_default(),
            state["pid"]
        ));
    }
    let expected = format!(
        "prestart creating {pid}, createRuntime creating {pid}, createContainer creating 1, \
         startContainer created 1, poststart running {pid}, poststop stopped null"
    );
    assert_eq!(seen.join(", "), expected);
    Ok(())
}

#[test]
fn a_hook_that_fails_or_hangs_fails_the_task_with_its_reason() -> Result<()> {
    let bed = Bed::new()?;
    let mut hanging = hook("exec /bin/sleep 600");
    hanging[0]["timeout"] = 1.into();
    let failing = hook("echo broken >&2; exit 3");
    for (stage, hook, reason) in [
        ("prestart", &failing, r#"exit status: 3, output "broken""#),
        ("createRuntime", &hanging, "ran past its timeout"),
        ("createContainer", &failing, "broken"),
        ("startContainer", &failing, "broken"),
        ("poststart", &failing, "broken"),
    ] {
        let mut spec = reserving(&bed, IDLE)?;
        spec["hooks"][stage] = hook.clone();
        let message = Status::of(bed.run_spec(berth_integration::BERTH, &spec))?.message;
        assert_contains(&message, &format!("{stage} hook"));
        assert_contains(&message, reason);
        bed.assert_clean()?;
    }
    Ok(())
}

//! Specs, and the scripts in them.

use anyhow::Result;
use berth_integration::TestEnv;
use serde_json::{Value, json};

pub const IDLE: &str = "exec sleep 600";

/// Prints the CPUs of the process that runs it.
pub const MASK: &str = "awk '/^Cpus_allowed_list/ {print $2}' /proc/self/status";

pub const MIB: u64 = 1 << 20;

/// A command that allocates 64 MiB at once.
pub const MEMORY_HOG: &str = "dd if=/dev/zero of=/dev/null bs=64M count=1";

/// `env.spec(script)` with a memory limit and no swap.
pub fn limited(env: &TestEnv, script: &str, mebibytes: u64) -> Result<Value> {
    let mut spec = env.spec(script)?;
    spec["linux"]["resources"]["memory"] =
        json!({"limit": mebibytes * MIB, "swap": mebibytes * MIB});
    Ok(spec)
}

/// `env.spec(script)` with annotations.
pub fn annotated(env: &TestEnv, script: &str, annotations: &[(&str, &str)]) -> Result<Value> {
    let mut spec = env.spec(script)?;
    for &(key, value) in annotations {
        spec["annotations"][key] = value.into();
    }
    Ok(spec)
}

/// A spec that reserves CPU 1, the only CPU that can be reserved by default.
pub fn reserving(env: &TestEnv, script: &str) -> Result<Value> {
    annotated(env, script, &[("berth.cores", "1")])
}

/// Containers with this annotation share a shim.
pub const GROUP: (&str, &str) = ("io.containerd.runc.v2.group", "g");

pub fn push(list: &mut Value, item: Value) {
    let mut items = list.as_array().cloned().unwrap_or_default();
    items.push(item);
    *list = items.into();
}

pub fn drop_namespace(spec: &mut Value, kind: &str) {
    if let Some(namespaces) = spec["linux"]["namespaces"].as_array_mut() {
        namespaces.retain(|namespace| namespace["type"] != kind);
    }
}

pub fn with_user_namespace(spec: &mut Value) {
    push(&mut spec["linux"]["namespaces"], json!({"type": "user"}));
    let map = json!([
        {"containerID": 0, "hostID": 100_000, "size": 1000},
        {"containerID": 1000, "hostID": 300_000, "size": 10},
    ]);
    (spec["linux"]["uidMappings"], spec["linux"]["gidMappings"]) = (map.clone(), map);
}

pub fn bind(source: &str, destination: &str, options: &[&str]) -> Value {
    json!({"type": "bind", "source": source, "destination": destination, "options": options})
}

/// A script that makes `/tmp/ready`, and then runs `first` at SIGUSR1 and `second` at SIGUSR2.
pub fn on_signals(first: &str, second: &str) -> String {
    format!(
        "trap '{first}' USR1; trap '{second}' USR2; touch /tmp/ready; while :; do sleep 600 >&- 2>&- & wait; done"
    )
}

//! One generated container: its spec, its exec and its updates, and the files and mounts prepared
//! for it on the host.

use std::fmt;

use anyhow::Result;
use berth_integration::{ROOTFS, TestEnv};
use serde_json::{Value, json};

use crate::{bind, push, with_user_namespace};

pub const STAGES: [&str; 6] =
    ["prestart", "createRuntime", "createContainer", "startContainer", "poststart", "poststop"];
/// Each stage's hook appends to a file of that name here, on the host and in the container.
pub const HOOK_LOGS: &str = "/run/hooks";
/// Holds a tmpfs for each of [`HOST_FLAGS`], with `file`, `dir` and the mount `sub` in it.
pub const VOLUMES: &str = "/run/volumes";
/// The same filesystems without the flags, through which a test cleans them.
pub const WRITABLE: &str = "/run/writable";
/// The ids of the mounts that the host has before any container runs.
pub const HOST_MOUNTS: &str = "/run/host-mounts";
#[rustfmt::skip]
pub const HOST_FLAGS: [&str; 11] = [
    "rw", "ro", "nosuid", "nodev", "noexec", "nosymfollow", "noatime", "nodiratime", "strictatime",
    "sync", "ro,nosuid,nodev,noexec,nosymfollow,noatime,nodiratime",
];
/// Paths of every file type and special case. The probe reports on each.
#[rustfmt::skip]
pub const TARGETS: [&str; 30] = [
    "/a", "/a/b/c", "/a/sub", "/a/file", "/tmp", "/root", "/etc/group", "/etc/group/below",
    "/kinds", "/kinds/dir", "/kinds/dir/", "/kinds/file", "/kinds/fifo", "/kinds/device",
    "/kinds/to-dir", "/kinds/to-file", "/kinds/to-nothing", "/kinds/to-above", "/kinds/loop",
    "/kinds/missing/../file", "kinds/file", "", "/dev/shm", "/dev/zero", "/dev/pts",
    "/proc/cpuinfo", "/proc/sys/net", "/proc/self/comm", "/sys/kernel", "/sys/fs/cgroup",
];

/// A change to the case. Locations are JSON pointers into `{"spec": …, "exec": …}`.
#[derive(Clone)]
pub enum Edit {
    Set(String, Value),
    Push(String, Value),
    Remove(String),
    /// Swaps the letter case of the last key, or of the string value.
    SwapKeyCase(String),
    SwapValueCase(String),
    /// Takes a call out of the seccomp profile.
    Disallow(String),
    /// A hook for a stage, with this `env`.
    Hook(&'static str, Value),
    UserNamespace,
    Update(Value),
}

impl fmt::Debug for Edit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Set(at, value) => write!(f, "set {at} to {value}"),
            Self::Push(at, value) => write!(f, "add {value} to {at}"),
            Self::Remove(at) => write!(f, "remove {at}"),
            Self::SwapKeyCase(at) => write!(f, "swap the case of the key {at}"),
            Self::SwapValueCase(at) => write!(f, "swap the case of the value at {at}"),
            Self::Disallow(call) => write!(f, "disallow {call}"),
            Self::Hook(stage, env) => write!(f, "add a {stage} hook with the env {env}"),
            Self::UserNamespace => write!(f, "add a user namespace"),
            Self::Update(resources) => write!(f, "update with {resources}"),
        }
    }
}

pub struct Case {
    pub spec: Value,
    pub exec: Value,
    pub updates: Vec<Value>,
    pub disallows_calls: bool,
}

impl Case {
    pub fn new(env: &TestEnv, edits: &[Edit]) -> Result<Self> {
        let (mut all, mut updates) = (base(env)?, Vec::new());
        // A key in another case would hide its section from later edits, so those edits come last.
        let (key_swaps, others): (Vec<_>, Vec<_>) =
            edits.iter().partition(|edit| matches!(edit, Edit::SwapKeyCase(_)));
        for edit in others {
            apply(&mut all, &mut updates, edit);
        }
        super::known_differences::avoid(&mut all, &mut updates, env.is_cgroup_v2() || env.systemd);
        for edit in key_swaps {
            apply(&mut all, &mut updates, edit);
        }
        let disallows_calls = edits.iter().any(|edit| matches!(edit, Edit::Disallow(_)));
        Ok(Self { spec: all["spec"].take(), exec: all["exec"].take(), updates, disallows_calls })
    }
}

/// ctr's spec, with harmless values in the sections that it lacks, and an exec of the same process.
pub fn base(env: &TestEnv) -> Result<Value> {
    let mut spec = env.spec("")?;
    let command = |verb| json!([&["/bin/berth-probe", verb], &TARGETS[..]].concat());
    (spec["hostname"], spec["domainname"]) = ("host".into(), "domain".into());
    spec["annotations"] = json!({"berth.exec-oom": "equal", "other": "text"});
    push(&mut spec["mounts"], bind(HOOK_LOGS, HOOK_LOGS, &["bind"]));
    let process = &mut spec["process"];
    process["args"] = command("observe-and-stay");
    process["oomScoreAdj"] = 200.into();
    process["scheduler"] = json!({"policy": "SCHED_BATCH", "nice": 3, "flags": []});
    process["ioPriority"] = json!({"class": "IOPRIO_CLASS_BE", "priority": 5});
    process["execCPUAffinity"] = json!({"initial": "0-1", "final": "0-1"});
    let mut exec = process.clone();
    exec["args"] = command("observe");
    let linux = &mut spec["linux"];
    linux["sysctl"] = json!({"net.ipv4.ip_default_ttl": "17"});
    linux["personality"] = json!({"domain": "LINUX32", "flags": []});
    linux["memoryPolicy"] = json!({"mode": "MPOL_PREFERRED", "nodes": "0", "flags": []});
    linux["devices"] = json!([{"path": "/dev/own", "type": "c", "major": 1, "minor": 3,
        "fileMode": 0o640, "uid": 7, "gid": 8}]);
    linux["resources"]["memory"] = json!({"limit": 100 << 20, "swap": 200 << 20});
    linux["resources"]["cpu"] = json!({"shares": 512, "quota": 150_000, "period": 100_000});
    linux["resources"]["pids"] = json!({"limit": 100});
    Ok(json!({"spec": spec, "exec": exec}))
}

pub fn hook(stage: &str, env: &Value) -> Value {
    let root = if stage == "startContainer" { "" } else { ROOTFS };
    let args = ["named", "hook", &format!("{HOOK_LOGS}/{stage}")];
    json!({"path": format!("{root}/bin/berth-probe"), "args": args, "env": env})
}

/// An edit has no effect if an earlier one removed its location.
fn apply(all: &mut Value, updates: &mut Vec<Value>, edit: &Edit) -> Option<()> {
    fn parent<'a>(all: &'a mut Value, at: &'a str) -> Option<(&'a mut Value, &'a str)> {
        let (parent, key) = at.rsplit_once('/')?;
        Some((all.pointer_mut(parent)?, key))
    }
    let swap_case = |text: &str| -> String {
        let swap = |c: char| {
            if c.is_lowercase() { c.to_ascii_uppercase() } else { c.to_ascii_lowercase() }
        };
        text.chars().map(swap).collect()
    };
    match edit {
        Edit::Set(at, value) => match parent(all, at)? {
            (Value::Object(fields), key) => drop(fields.insert(key.to_owned(), value.clone())),
            (list, index) => *list.get_mut(index.parse::<usize>().ok()?)? = value.clone(),
        },
        Edit::Push(at, value) => {
            let (parent, key) = parent(all, at)?;
            push(parent.as_object_mut()?.entry(key).or_insert(Value::Null), value.clone());
        }
        Edit::Remove(at) => {
            let (parent, key) = parent(all, at)?;
            parent.as_object_mut()?.remove(key);
        }
        Edit::SwapKeyCase(at) => {
            let (parent, key) = parent(all, at)?;
            let value = parent.as_object_mut()?.remove(key)?;
            parent[swap_case(key)] = value;
        }
        Edit::SwapValueCase(at) => {
            let value = all.pointer_mut(at)?;
            *value = swap_case(value.as_str()?).into();
        }
        Edit::Disallow(call) => {
            let rules = all.pointer_mut("/spec/linux/seccomp/syscalls")?.as_array_mut()?;
            for names in rules.iter_mut().filter_map(|rule| rule.get_mut("names")?.as_array_mut()) {
                names.retain(|name| name != call);
            }
        }
        Edit::Hook(stage, env) => all["spec"]["hooks"][stage] = json!([hook(stage, env)]),
        Edit::UserNamespace if all["spec"]["linux"]["uidMappings"].is_null() => {
            with_user_namespace(&mut all["spec"]);
            // In a user namespace, device nodes are bind-mounted from the host, which has none of
            // this name.
            all["spec"]["linux"]["devices"] = json!([]);
        }
        Edit::UserNamespace => {}
        Edit::Update(resources) => updates.push(resources.clone()),
    }
    Some(())
}

pub fn prepare_host(env: &TestEnv) -> Result<()> {
    let flags = HOST_FLAGS.join(" ");
    let script = format!(
        r#"set -e; mkdir -p {HOOK_LOGS} {ROOTFS}{HOOK_LOGS} {ROOTFS}/kinds/dir/inner
        for flags in {flags}; do
            at={VOLUMES}/$flags
            mkdir -p $at; mount -t tmpfs -o size=1m volume $at
            mkdir $at/dir $at/sub; echo text >$at/file; mount -t tmpfs -o size=1m,$flags sub $at/sub
            mkdir -p {WRITABLE}/$flags; mount --rbind $at {WRITABLE}/$flags
            case $flags in
                sync) mount -o remount,sync $at ;;
                *) mount -o remount,bind,$flags $at ;;
            esac
        done
        cut -d' ' -f1 /proc/self/mountinfo >{HOST_MOUNTS}
        cd {ROOTFS}/kinds; echo text >file; mkfifo fifo; mknod device c 1 5
        ln -s dir to-dir; ln -s /kinds/file to-file; ln -s nothing to-nothing
        ln -s ../../../root to-above; ln -s loop loop"#
    );
    env.sh(&script).map(drop)
}

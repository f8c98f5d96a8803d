//! The proptest strategies that generate cases.

use anyhow::Result;
use berth_integration::TestEnv;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use serde_json::{Value, json};

use super::case::{self, Edit, HOST_FLAGS, STAGES, TARGETS, VOLUMES};

/// `runc features` lists these. `idmap` and `ridmap` need mappings, and fail under both without.
#[rustfmt::skip]
const MOUNT_OPTIONS: [&str; 60] = [
    "async", "atime", "defaults", "dev", "diratime", "dirsync", "exec", "iversion", "lazytime",
    "loud", "mand", "noatime", "nodev", "nodiratime", "noexec", "noiversion", "nolazytime",
    "nomand", "norelatime", "nostrictatime", "nosuid", "nosymfollow", "private", "ratime", "rdev",
    "rdiratime", "relatime", "remount", "rexec", "rnoatime", "rnodev", "rnodiratime", "rnoexec",
    "rnorelatime", "rnostrictatime", "rnosuid", "rnosymfollow", "ro", "rprivate", "rrelatime",
    "rro", "rrw", "rshared", "rslave", "rstrictatime", "rsuid", "rsymfollow", "runbindable", "rw",
    "shared", "silent", "slave", "strictatime", "suid", "symfollow", "sync", "tmpcopyup",
    "unbindable", "bind", "rbind",
];
/// What a runtime might call between loading the filter and executing the program.
#[rustfmt::skip]
const LIKELY_CALLS: [&str; 36] = [
    "setresuid", "setresgid", "getgroups", "setuid", "setgid", "setgroups", "getpid", "statx",
    "newfstatat", "stat", "fstat", "faccessat2", "close_range", "openat2", "prctl", "capget",
    "capset", "read", "recvmsg", "sendmsg", "socketpair", "recvfrom", "memfd_create", "pidfd_open",
    "ppoll", "lseek", "dup2", "brk", "mremap", "getrandom", "chdir", "getcwd", "prlimit64",
    "umask", "wait4", "mseal",
];
/// Without these runc hangs, or the probe can say nothing.
#[rustfmt::skip]
const REQUIRED_CALLS: [&str; 9] = [
    "futex", "exit", "exit_group", "rt_sigreturn", "nanosleep", "write", "tgkill", "clone", "mmap",
];

fn edit(make: fn(String, Value) -> Edit, at: &str, value: impl Into<Value>) -> Edit {
    make(at.to_owned(), value.into())
}

/// Edits that affect how mounts and paths behave.
fn mount_context() -> impl Strategy<Value = Edit> {
    let propagations = ["private", "rprivate", "shared", "rshared", "unbindable", "runbindable"];
    prop_oneof![
        Just(Edit::UserNamespace),
        Just(edit(Edit::Set, "/spec/root/readonly", true)),
        Just(edit(Edit::Push, "/spec/linux/namespaces", json!({"type": "cgroup"}))),
        select(propagations.to_vec()).prop_map(|mode| edit(
            Edit::Set,
            "/spec/linux/rootfsPropagation",
            mode
        )),
        select(TARGETS.to_vec()).prop_map(|path| edit(Edit::Set, "/spec/process/cwd", path)),
        hook(),
    ]
}

fn hook() -> impl Strategy<Value = Edit> {
    let envs = vec![Value::Null, json!([]), json!(["A=1", "B=2", "A=3"])];
    (select(STAGES.to_vec()), select(envs)).prop_map(|(stage, env)| Edit::Hook(stage, env))
}

fn mount(destination: impl Strategy<Value = &'static str>) -> impl Strategy<Value = Edit> {
    let binds = (select(HOST_FLAGS.to_vec()), select(vec!["", "", "", "/dir", "/file", "/sub"]));
    let binds = (binds, select(vec!["rbind", "bind"]))
        .prop_map(|((flags, below), option)| ("bind", format!("{VOLUMES}/{flags}{below}"), option));
    let filesystems = select(vec![
        ("tmpfs", "tmpfs".to_owned(), "size=1m"),
        ("tmpfs", "x".repeat(301), "mode=700,uid=7"),
        ("tmpfs", String::new(), "nr_inodes=100"),
        ("ramfs", "ramfs".to_owned(), "mode=750"),
        ("proc", "proc".to_owned(), "hidepid=1"),
        ("devpts", "devpts".to_owned(), "newinstance"),
        ("mqueue", "mqueue".to_owned(), "rw"),
        ("sysfs", "sysfs".to_owned(), "ro"),
        ("cgroup", "cgroup".to_owned(), "rw"),
    ]);
    let options = vec(select(MOUNT_OPTIONS.to_vec()), 0..4);
    (prop_oneof![3 => binds, 2 => filesystems], destination, options).prop_map(
        |((kind, source, first), destination, mut options)| {
            options.insert(0, first);
            let mount = json!({"type": kind, "source": source, "destination": destination, "options": options});
            edit(Edit::Push, "/spec/mounts", mount)
        },
    )
}

pub fn mounts() -> impl Strategy<Value = Vec<Edit>> {
    let unused = select(vec!["/a", "/b", "/c", "/d", "/e", "/f/g"]);
    let destination = prop_oneof![5 => unused, 1 => select(TARGETS.to_vec())];
    vec(prop_oneof![4 => mount(destination), 1 => mount_context()], 1..5)
}

pub fn protected_paths() -> impl Strategy<Value = Vec<Edit>> {
    let lists = select(vec!["/spec/linux/maskedPaths", "/spec/linux/readonlyPaths"]);
    let path =
        (lists, select(TARGETS.to_vec())).prop_map(|(list, path)| edit(Edit::Push, list, path));
    vec(prop_oneof![6 => path, 1 => mount(Just("/a")), 1 => mount_context()], 1..6)
}

/// Every field of the spec and of the exec: missing, null, empty, unknown, or spelt another way.
pub fn fields(env: &TestEnv) -> Result<impl Strategy<Value = Vec<Edit>> + use<>> {
    let mut all = case::base(env)?;
    all["spec"]["hooks"]["createRuntime"] = json!([case::hook("createRuntime", &json!(["A=1"]))]);
    let mut pointers = Vec::new();
    list_pointers(&all["spec"], "/spec", &mut pointers);
    list_pointers(&all["exec"], "/exec", &mut pointers);
    // berth refuses a bad value of its own annotations.
    pointers.retain(|(at, _)| !at.contains("/berth."));
    let change = (select(pointers), 0..6).prop_map(|((at, empty), how)| match how {
        _ if is_required(&at) => Edit::SwapKeyCase(at),
        0 => Edit::Remove(at),
        1 => Edit::Set(at, Value::Null),
        2 => Edit::Set(at, empty),
        3 if empty.is_object() => Edit::Set(format!("{at}/nextYearsKnob"), json!("1")),
        4 if empty.is_string() => Edit::SwapValueCase(at),
        _ => Edit::SwapKeyCase(at),
    });
    let rare = select(vec![
        ("/spec/vm", json!({"kernel": {"path": "/k"}})),
        ("/spec/windows", json!({})),
        ("/spec/x.vendor", json!(1)),
        ("/spec/process/commandLine", json!("cmd")),
        ("/spec/process/user/username", json!("app")),
        ("/spec/linux/seccomp", json!({})),
        ("/spec/linux/sysctl/kernel.domainname", json!("other")),
        ("/spec/linux/personality/flags", json!(["FLAG"])),
        ("/spec/linux/uidMappings", json!([{"containerID": 0, "hostID": 7, "size": 1}])),
        ("/spec/linux/resources/memory/kernel", json!(50 << 20)),
        ("/spec/linux/resources/memory/kernelTCP", json!(50 << 20)),
        ("/spec/linux/resources/memory/swappiness", json!(10)),
        ("/spec/linux/resources/memory/useHierarchy", json!(false)),
        ("/spec/linux/resources/cpu/cpus", json!("0,")),
        ("/spec/linux/resources/cpu/cpus", json!("0-1:1/2")),
        ("/spec/linux/resources/cpu/mems", json!("0,")),
        ("/spec/linux/memoryPolicy/nodes", json!(" 0,")),
        ("/spec/process/scheduler/flags", json!(["SCHED_FLAG_RESET_ON_FORK"])),
        ("/spec/process/scheduler/flags", json!(["SCHED_RESET_ON_FORK"])),
        ("/exec/execCPUAffinity/final", json!("1, ")),
    ]);
    let rare = rare.prop_map(|(at, value)| edit(Edit::Set, at, value));
    let hook = Just(Edit::Hook("createRuntime", json!(["A=1"])));
    Ok(vec(prop_oneof![8 => change, 2 => rare, 1 => hook], 1..4))
}

/// Without these the container would run on the sandbox's own mounts, or show nothing.
fn is_required(at: &str) -> bool {
    let whole = ["/spec/linux", "/spec/root", "/spec/root/path", "/spec/mounts"].contains(&at);
    let parts = ["/namespaces", "/args", "/cgroupsPath", "/spec/mounts/0"];
    whole || parts.iter().any(|part| at.contains(part))
}

/// Collects the JSON pointer of every value below `value`, with an empty value of its type. Only
/// the first items of a list are included.
fn list_pointers(value: &Value, at: &str, pointers: &mut Vec<(String, Value)>) {
    let children = match value {
        Value::Object(fields) => fields.iter().map(|(key, value)| (key.clone(), value)).collect(),
        Value::Array(items) => {
            let count = if items.iter().all(Value::is_object) { 5 } else { 1 };
            Vec::from_iter((0..count).map(|index| index.to_string()).zip(items))
        }
        _ => Vec::new(),
    };
    for (key, child) in children {
        let empty = match child {
            Value::Object(_) => json!({}),
            Value::Array(_) => json!([]),
            Value::String(_) => json!(""),
            Value::Bool(_) => json!(false),
            Value::Number(_) | Value::Null => json!(0),
        };
        let at = format!("{at}/{key}");
        list_pointers(child, &at, pointers);
        pointers.push((at, empty));
    }
}

/// Capabilities, users and groups, rlimits, and seccomp profiles.
pub fn confinement(env: &TestEnv) -> Result<impl Strategy<Value = Vec<Edit>> + use<>> {
    let process = || select(vec!["/spec/process", "/exec"]);
    let name = (
        select(vec!["CAP_", "CAP_", "CAP_", "CAP_CAP_", "", "cap_"]),
        select(vec!["SYS_ADMIN", "NET_ADMIN", "SYS_PTRACE", "KILL", "BPF", "FUTURE", "sys_time"]),
    );
    let sets = vec!["bounding", "permitted", "effective", "inheritable", "ambient"];
    let sets = prop_oneof![
        3 => (1..6_usize).prop_map({ let sets = sets.clone(); move |count| sets[..count].to_vec() }),
        1 => subsequence(sets, 1..5),
    ];
    let capability = (process(), name, sets).prop_map(|(process, (prefix, name), sets)| {
        let add = |set| {
            Edit::Push(format!("{process}/capabilities/{set}"), json!(format!("{prefix}{name}")))
        };
        sets.into_iter().map(add).collect()
    });
    let id = || select(vec![0, 0, 7, 1000, 65534]);
    let user = (process(), id(), id(), vec(id(), 0..3)).prop_map(|(process, uid, gid, groups)| {
        let user = json!({"uid": uid, "gid": gid, "additionalGids": groups});
        Edit::Set(format!("{process}/user"), user)
    });
    let limit = (
        select(vec![
            "NOFILE",
            "NPROC",
            "CORE",
            "MEMLOCK",
            "SIGPENDING",
            "MSGQUEUE",
            "CPU",
            "LOCKS",
        ]),
        select(vec![(64, 64), (100, 2000), (2000, 100), (900, u64::MAX)]),
    );
    let limit = (process(), limit).prop_map(|(process, (name, (soft, hard)))| {
        let limit = json!({"type": format!("RLIMIT_{name}"), "soft": soft, "hard": hard});
        Edit::Push(format!("{process}/rlimits"), limit)
    });
    let privileges =
        process().prop_map(|at| Edit::Set(format!("{at}/noNewPrivileges"), false.into()));
    let other = prop_oneof![
        2 => user,
        2 => limit,
        3 => privileges,
        4 => disallowed_call(env)?,
        2 => profile_change(),
        2 => hook(),
        1 => Just(Edit::UserNamespace),
        1 => Just(edit(Edit::Set, "/spec/process/user/umask", 0o27)),
    ];
    let step = prop_oneof![1 => capability, 4 => other.prop_map(|edit| vec![edit])];
    Ok(vec(step, 1..7).prop_map(|steps| steps.concat()))
}

fn disallowed_call(env: &TestEnv) -> Result<impl Strategy<Value = Edit> + use<>> {
    let spec = env.spec("")?;
    let names = spec["linux"]["seccomp"]["syscalls"][0]["names"].as_array().into_iter().flatten();
    let names = names.filter_map(Value::as_str).filter(|name| !REQUIRED_CALLS.contains(name));
    let any = select(Vec::from_iter(names.map(str::to_owned)));
    Ok(prop_oneof![3 => select(LIKELY_CALLS.to_vec()).prop_map(str::to_owned), 1 => any]
        .prop_map(Edit::Disallow))
}

fn profile_change() -> impl Strategy<Value = Edit> {
    const AT: &str = "/spec/linux/seccomp";
    let denials =
        subsequence(vec!["mseal", "statmount", "cachestat", "keyctl", "no_such_call"], 0..4);
    let flags = ["LOG", "TSYNC", "SPEC_ALLOW"].map(|flag| format!("SECCOMP_FILTER_FLAG_{flag}"));
    prop_oneof![
        denials.prop_map(|names| {
            let rule = json!({"names": names, "action": "SCMP_ACT_ERRNO", "errnoRet": 13});
            edit(Edit::Set, AT, json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]}))
        }),
        select(vec!["LOONGARCH64", "AARCH64", "RISCV64", "S390X", "NATIVE"]).prop_map(|name| {
            Edit::Push(format!("{AT}/architectures"), format!("SCMP_ARCH_{name}").into())
        }),
        subsequence(flags.to_vec(), 0..3)
            .prop_map(|flags| Edit::Set(format!("{AT}/flags"), flags.into())),
        select(vec![1, 13, 38])
            .prop_map(|errno| Edit::Set(format!("{AT}/defaultErrnoRet"), errno.into())),
    ]
}

/// Updates that each name a few limits, of a container that was created with some.
pub fn updates() -> impl Strategy<Value = Vec<Edit>> {
    let bytes = || select(vec![-1, 0, 64 << 20, 150 << 20, 300 << 20, 400 << 20]);
    let field = prop_oneof![
        3 => bytes().prop_map(|it| ("memory", "limit", json!(it))),
        3 => bytes().prop_map(|it| ("memory", "swap", json!(it))),
        1 => bytes().prop_map(|it| ("memory", "reservation", json!(it))),
        1 => bytes().prop_map(|it| ("memory", "kernel", json!(it))),
        1 => select(vec![0, 2, 1024, 5000]).prop_map(|it| ("cpu", "shares", json!(it))),
        2 => select(vec![-1, 0, 50_000, 200_000]).prop_map(|it| ("cpu", "quota", json!(it))),
        2 => select(vec![0, 50_000, 100_000]).prop_map(|it| ("cpu", "period", json!(it))),
        1 => select(vec!["", "0", "1,", "0-1"]).prop_map(|it| ("cpu", "cpus", json!(it))),
        1 => select(vec![-1, 50, 500]).prop_map(|it| ("pids", "limit", json!(it))),
        1 => Just(("cpu", "nextYearsKnob", json!(1))),
    ];
    let update = vec(field, 1..3).prop_map(|fields| {
        let mut resources = json!({});
        for (section, name, value) in fields {
            resources[section][name] = value;
        }
        Edit::Update(resources)
    });
    let unset = select(vec!["memory", "memory/swap", "cpu", "pids"]);
    let unset = unset.prop_map(|field| Edit::Remove(format!("/spec/linux/resources/{field}")));
    vec(prop_oneof![6 => update, 1 => unset], 1..6)
}

//! The fields of runtime-spec 1.3 (`specs-go/config.go`), and how runc 1.4 interprets each
//! (`CreateLibcontainerConfig`).

use serde_json::{Map, Value};

use self::Schema::{
    Capability, CpuList, Ignored, IgnoredIf, List, Number, OneOf, Required, Struct, Text,
};

/// How a JSON value is read.
pub enum Schema {
    /// A number, or a boolean.
    Number,
    /// A string. An optional one that is empty counts as absent.
    Text,
    /// One of the names that runc knows, spelt exactly.
    OneOf(&'static [&'static str]),
    /// A capability's name. runc ignores one that it does not know (`capSlice`).
    Capability,
    /// A list of numbers as `configs.ToCPUSet` reads it.
    CpuList,
    /// A field that runc ignores.
    Ignored,
    List(&'static Schema),
    /// An object with any keys.
    Map(&'static Schema),
    Struct(&'static [(&'static str, Schema)]),
    /// A field that oci-spec needs, and that Go gives its zero value when it is absent.
    Required(&'static Schema),
    /// What runc ignores if the condition holds.
    IgnoredIf(fn(&Value) -> bool, &'static Schema),
}

impl Schema {
    /// Go's zero value.
    pub fn zero(&self) -> Value {
        match self {
            Number => 0.into(),
            Text | OneOf(_) | Capability | CpuList => "".into(),
            List(_) => Value::Array(Vec::new()),
            Self::Map(_) | Struct(_) => Map::new().into(),
            Required(schema) | IgnoredIf(_, schema) => schema.zero(),
            Ignored => Value::Null,
        }
    }
}

const TEXT_LIST: Schema = List(&Text);

pub const SPEC: Schema = Struct(&[
    ("ociVersion", Text),
    ("process", PROCESS),
    ("root", Struct(&[("path", Text), ("readonly", Number)])),
    ("hostname", Text),
    ("domainname", Text),
    ("mounts", List(&MOUNT)),
    ("hooks", HOOKS),
    ("annotations", Schema::Map(&Text)),
    ("linux", Required(&LINUX)),
    ("solaris", Ignored),
    ("windows", Ignored),
    ("vm", Ignored),
    ("zos", Ignored),
    ("freebsd", Ignored),
    // Only oci-spec has these two.
    ("uidMappings", Ignored),
    ("gidMappings", Ignored),
]);

pub const PROCESS: Schema = Struct(&[
    ("terminal", Number),
    ("consoleSize", Struct(&[("height", Number), ("width", Number)])),
    ("user", Required(&USER)),
    ("args", TEXT_LIST),
    ("commandLine", Ignored),
    ("env", TEXT_LIST),
    ("cwd", Required(&Text)),
    ("capabilities", CAPABILITIES),
    ("rlimits", List(&Struct(&[("type", Required(&RLIMITS)), ("hard", Number), ("soft", Number)]))),
    ("noNewPrivileges", Number),
    ("apparmorProfile", Text),
    ("oomScoreAdj", Number),
    ("scheduler", SCHEDULER),
    ("selinuxLabel", Text),
    ("ioPriority", Struct(&[("class", Required(&IO_CLASSES)), ("priority", Number)])),
    ("execCPUAffinity", Struct(&[("initial", CpuList), ("final", CpuList)])),
]);

const USER: Schema = Struct(&[
    ("uid", Number),
    ("gid", Number),
    ("umask", Number),
    ("additionalGids", List(&Number)),
    ("username", Ignored),
]);

const CAPABILITIES: Schema = Struct(&[
    ("bounding", List(&Capability)),
    ("effective", List(&Capability)),
    ("inheritable", List(&Capability)),
    ("permitted", List(&Capability)),
    ("ambient", List(&Capability)),
]);

#[rustfmt::skip]
const RLIMITS: Schema = OneOf(&[
    "RLIMIT_AS", "RLIMIT_CORE", "RLIMIT_CPU", "RLIMIT_DATA", "RLIMIT_FSIZE", "RLIMIT_LOCKS",
    "RLIMIT_MEMLOCK", "RLIMIT_MSGQUEUE", "RLIMIT_NICE", "RLIMIT_NOFILE", "RLIMIT_NPROC",
    "RLIMIT_RSS", "RLIMIT_RTPRIO", "RLIMIT_RTTIME", "RLIMIT_SIGPENDING", "RLIMIT_STACK",
]);

const IO_CLASSES: Schema = OneOf(&["IOPRIO_CLASS_RT", "IOPRIO_CLASS_BE", "IOPRIO_CLASS_IDLE"]);

#[rustfmt::skip]
const SCHEDULER: Schema = Struct(&[
    ("policy", Required(&OneOf(&[
        "SCHED_OTHER", "SCHED_FIFO", "SCHED_RR", "SCHED_BATCH", "SCHED_ISO", "SCHED_IDLE",
        "SCHED_DEADLINE",
    ]))),
    ("nice", Number),
    ("priority", Number),
    ("flags", List(&OneOf(&[
        "SCHED_FLAG_RESET_ON_FORK", "SCHED_FLAG_RECLAIM", "SCHED_FLAG_DL_OVERRUN",
        "SCHED_FLAG_KEEP_POLICY", "SCHED_FLAG_KEEP_PARAMS", "SCHED_FLAG_UTIL_CLAMP_MIN",
        "SCHED_FLAG_UTIL_CLAMP_MAX",
    ]))),
    ("runtime", Number),
    ("deadline", Number),
    ("period", Number),
]);

const ID_MAPPINGS: Schema =
    List(&Struct(&[("containerID", Number), ("hostID", Number), ("size", Number)]));

const MOUNT: Schema = Struct(&[
    ("destination", Required(&Text)),
    ("type", Text),
    ("source", Text),
    ("options", TEXT_LIST),
    ("uidMappings", ID_MAPPINGS),
    ("gidMappings", ID_MAPPINGS),
]);

const STAGE: Schema = List(&Struct(&[
    ("path", Required(&Text)),
    ("args", TEXT_LIST),
    ("env", TEXT_LIST),
    ("timeout", Number),
]));

const HOOKS: Schema = Struct(&[
    ("prestart", STAGE),
    ("createRuntime", STAGE),
    ("createContainer", STAGE),
    ("startContainer", STAGE),
    ("poststart", STAGE),
    ("poststop", STAGE),
]);

const LINUX: Schema = Struct(&[
    ("uidMappings", ID_MAPPINGS),
    ("gidMappings", ID_MAPPINGS),
    ("sysctl", Schema::Map(&Text)),
    ("resources", RESOURCES),
    ("cgroupsPath", Text),
    ("namespaces", List(&Struct(&[("type", Required(&NAMESPACES)), ("path", Text)]))),
    ("devices", List(&IgnoredIf(has_no_path, &DEVICE))),
    ("netDevices", Schema::Map(&Struct(&[("name", Text)]))),
    ("seccomp", IgnoredIf(is_empty_profile, &SECCOMP)),
    ("rootfsPropagation", Text),
    ("maskedPaths", TEXT_LIST),
    ("readonlyPaths", TEXT_LIST),
    ("mountLabel", Text),
    ("intelRdt", INTEL_RDT),
    ("memoryPolicy", MEMORY_POLICY),
    ("personality", Struct(&[("domain", Required(&DOMAINS)), ("flags", Ignored)])),
    ("timeOffsets", Schema::Map(&Struct(&[("secs", Number), ("nanosecs", Number)]))),
]);

const NAMESPACES: Schema =
    OneOf(&["pid", "network", "mount", "ipc", "uts", "user", "cgroup", "time"]);

const DOMAINS: Schema = OneOf(&["LINUX", "LINUX32"]);

const DEVICE_TYPES: [&str; 4] = ["b", "c", "u", "p"];

const DEVICE: Schema = Struct(&[
    ("path", Text),
    ("type", Required(&OneOf(&DEVICE_TYPES))),
    ("major", Number),
    ("minor", Number),
    ("fileMode", Number),
    ("uid", Number),
    ("gid", Number),
]);

const INTEL_RDT: Schema = Struct(&[
    ("closID", Text),
    ("schemata", TEXT_LIST),
    ("l3CacheSchema", Text),
    ("memBwSchema", Text),
    ("enableMonitoring", Number),
]);

#[rustfmt::skip]
const MEMORY_POLICY: Schema = Struct(&[
    ("mode", Required(&OneOf(&[
        "MPOL_DEFAULT", "MPOL_PREFERRED", "MPOL_BIND", "MPOL_INTERLEAVE", "MPOL_LOCAL",
        "MPOL_PREFERRED_MANY", "MPOL_WEIGHTED_INTERLEAVE",
    ]))),
    ("nodes", CpuList),
    ("flags", List(&OneOf(&[
        "MPOL_F_STATIC_NODES", "MPOL_F_RELATIVE_NODES", "MPOL_F_NUMA_BALANCING",
    ]))),
]);

#[rustfmt::skip]
const SECCOMP: Schema = Struct(&[
    ("defaultAction", Required(&ACTIONS)),
    ("defaultErrnoRet", Number),
    ("architectures", List(&OneOf(&[
        "SCMP_ARCH_X86", "SCMP_ARCH_X86_64", "SCMP_ARCH_X32", "SCMP_ARCH_ARM", "SCMP_ARCH_AARCH64",
        "SCMP_ARCH_MIPS", "SCMP_ARCH_MIPS64", "SCMP_ARCH_MIPS64N32", "SCMP_ARCH_MIPSEL",
        "SCMP_ARCH_MIPSEL64", "SCMP_ARCH_MIPSEL64N32", "SCMP_ARCH_PPC", "SCMP_ARCH_PPC64",
        "SCMP_ARCH_PPC64LE", "SCMP_ARCH_RISCV64", "SCMP_ARCH_S390", "SCMP_ARCH_S390X",
        "SCMP_ARCH_LOONGARCH64",
    ]))),
    ("flags", List(&OneOf(&[
        "SECCOMP_FILTER_FLAG_TSYNC", "SECCOMP_FILTER_FLAG_LOG", "SECCOMP_FILTER_FLAG_SPEC_ALLOW",
        "SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV",
    ]))),
    ("listenerPath", Text),
    ("listenerMetadata", Text),
    ("syscalls", List(&Struct(&[
        ("names", Required(&TEXT_LIST)),
        ("action", Required(&ACTIONS)),
        ("errnoRet", Number),
        ("args", List(&Struct(&[
            ("index", Required(&Number)),
            ("value", Required(&Number)),
            ("valueTwo", Number),
            ("op", Required(&OneOf(&[
                "SCMP_CMP_NE", "SCMP_CMP_LT", "SCMP_CMP_LE", "SCMP_CMP_EQ", "SCMP_CMP_GE",
                "SCMP_CMP_GT", "SCMP_CMP_MASKED_EQ",
            ]))),
        ]))),
    ]))),
]);

#[rustfmt::skip]
const ACTIONS: Schema = OneOf(&[
    "SCMP_ACT_KILL", "SCMP_ACT_KILL_PROCESS", "SCMP_ACT_KILL_THREAD", "SCMP_ACT_TRAP",
    "SCMP_ACT_ERRNO", "SCMP_ACT_TRACE", "SCMP_ACT_ALLOW", "SCMP_ACT_LOG", "SCMP_ACT_NOTIFY",
]);

/// runc's `SetupSeccomp` treats such a profile as absent.
fn is_empty_profile(profile: &Value) -> bool {
    profile.is_object() && is_zero(&profile["defaultAction"]) && is_zero(&profile["syscalls"])
}

/// runc's `createDeviceNode` skips such a device.
fn has_no_path(device: &Value) -> bool {
    DEVICE_TYPES.iter().any(|kind| device["type"] == *kind) && is_zero(&device["path"])
}

/// Whether a value is Go's zero value, and so means the same as leaving it out.
pub fn is_zero(value: &Value) -> bool {
    value.is_null() || *value == 0 || *value == "" || value.as_array().is_some_and(Vec::is_empty)
}

pub const RESOURCES: Schema = Struct(&[
    ("devices", List(&DEVICE_RULE)),
    ("memory", MEMORY),
    ("cpu", CPU),
    ("pids", Struct(&[("limit", Number)])),
    ("blockIO", BLOCK_IO),
    ("hugepageLimits", List(&Struct(&[("pageSize", Text), ("limit", Number)]))),
    ("network", NETWORK),
    ("rdma", Schema::Map(&Struct(&[("hcaHandles", Number), ("hcaObjects", Number)]))),
    ("unified", Schema::Map(&Text)),
]);

const DEVICE_RULE: Schema = Struct(&[
    ("allow", Number),
    ("type", OneOf(&["a", "b", "c"])),
    ("major", Number),
    ("minor", Number),
    ("access", Text),
]);

const MEMORY: Schema = Struct(&[
    ("limit", Number),
    ("reservation", Number),
    ("swap", Number),
    ("kernel", Ignored),
    ("kernelTCP", Ignored),
    ("swappiness", Number),
    ("disableOOMKiller", Number),
    ("useHierarchy", Ignored),
    ("checkBeforeUpdate", Number),
]);

const CPU: Schema = Struct(&[
    ("shares", Number),
    ("quota", Number),
    ("burst", Number),
    ("period", Number),
    ("realtimeRuntime", Number),
    ("realtimePeriod", Number),
    ("cpus", Text),
    ("mems", Text),
    ("idle", Number),
]);

const THROTTLES: Schema = List(&Struct(&[("major", Number), ("minor", Number), ("rate", Number)]));

const WEIGHTS: Schema = List(&Struct(&[
    ("major", Number),
    ("minor", Number),
    ("weight", Number),
    ("leafWeight", Number),
]));

const BLOCK_IO: Schema = Struct(&[
    ("weight", Number),
    ("leafWeight", Number),
    ("weightDevice", WEIGHTS),
    ("throttleReadBpsDevice", THROTTLES),
    ("throttleWriteBpsDevice", THROTTLES),
    ("throttleReadIOPSDevice", THROTTLES),
    ("throttleWriteIOPSDevice", THROTTLES),
]);

const NETWORK: Schema = Struct(&[
    ("classID", Number),
    ("priorities", List(&Struct(&[("name", Text), ("priority", Number)]))),
]);

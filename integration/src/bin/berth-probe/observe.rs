//! Describes a process's own confinement, in lines that are equal in any two containers that are
//! confined alike.

use std::fmt::Write;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{Access, access, fstat, statvfs};

const STATUS: [&str; 9] = [
    "Umask",
    "Uid",
    "Gid",
    "Groups",
    "SigBlk",
    "Cap",
    "NoNewPrivs",
    "Seccomp:",
    "Speculation_Store",
];
const FILES: [&str; 8] = [
    "/proc/self/limits",
    "/proc/self/uid_map",
    "/proc/self/gid_map",
    "/proc/self/setgroups",
    "/proc/self/personality",
    "/proc/self/timens_offsets",
    "/proc/self/oom_score_adj",
    "/proc/sys/net/ipv4/ip_default_ttl",
];
/// With these arguments each call fails harmlessly, or only reads. A seccomp filter changes the
/// result.
const CALLS: [(&str, i64, usize); 8] = [
    ("keyctl", libc::SYS_keyctl, usize::MAX),
    ("clone3", libc::SYS_clone3, 0),
    ("cachestat", 451, usize::MAX),
    ("statmount", 457, 0),
    ("mseal", 462, 1),
    ("future", crate::FUTURE_CALL, 0),
    ("sched_getscheduler", libc::SYS_sched_getscheduler, 0),
    ("ioprio_get", libc::SYS_ioprio_get, 1),
];

/// Lists only the mounts whose path contains `mounts_with`.
pub fn observe(mounts_with: &str, paths: &[String]) -> String {
    let mut lines = Vec::new();
    let read = |path| fs::read_to_string(path).unwrap_or_else(|error| error.to_string());
    let status = read("/proc/self/status");
    let wanted = status.lines().filter(|line| STATUS.iter().any(|name| line.starts_with(name)));
    lines.extend(wanted.map(str::to_owned));
    for file in FILES {
        lines.extend(read(file).lines().map(|line| format!("{file}: {line}")));
    }
    let mut variables = Vec::from_iter(std::env::vars_os());
    variables.sort();
    lines.extend(variables.iter().map(|variable| format!("env: {variable:?}")));
    lines.push(format!("cwd: {:?}", std::env::current_dir()));
    let names = rustix::system::uname();
    lines.push(format!("names: {:?} {:?}", names.nodename(), names.domainname()));
    lines.push(format!("nice: {:?}", rustix::process::getpriority_process(None)));
    let policy = read("/proc/self/numa_maps");
    lines.push(format!("memory policy: {:?}", policy.split(' ').nth(1)));
    lines.push(format!("descriptors: {:?}", fs::read_dir("/proc/self/fd").map(Iterator::count)));
    for (name, number, argument) in CALLS {
        lines.push(format!("{name}: {:?}", crate::call(number, argument)));
    }
    let mounts = read("/proc/self/mountinfo");
    let mut mounts = Vec::from_iter(mounts.lines().filter_map(|line| mount(line, mounts_with)));
    mounts.sort();
    lines.extend(mounts);
    lines.extend(paths.iter().map(|path| file(Path::new(path))));
    lines.join("\n") + "\n"
}

/// Observations that apply to init and execs, but not to hooks.
pub fn observe_inside() -> String {
    let leads = rustix::process::getsid(None) == Ok(rustix::process::getpid());
    let mut text = format!("leads its session: {leads}\n");
    let output = fstat(std::io::stdout()).map(|stat| stat.st_mode);
    let _ = writeln!(text, "stdout: {output:?}");
    let entries = fs::read_dir("/dev").into_iter().flatten().flatten();
    let mut devices = Vec::from_iter(entries.map(|entry| entry.path()));
    devices.sort();
    for device in devices.iter().filter(|path| !path.ends_with("mqueue")) {
        let _ = writeln!(text, "{}", file(device));
    }
    text
}

fn mount(line: &str, path_with: &str) -> Option<String> {
    let (own, filesystem) = line.split_once(" - ")?;
    let own = Vec::from_iter(own.split(' '));
    let [_, _, _, root, path, options, peers @ ..] = &own[..] else { return None };
    let peers = Vec::from_iter(peers.iter().filter_map(|group| group.split(':').next()));
    // Each container has its own layers and its own cgroup.
    let filesystem = filesystem.split(",lowerdir").next()?;
    let root = if filesystem.starts_with("cgroup") { "" } else { root };
    // The source of a cgroup mount is only a label, and may differ.
    let mut filesystem = Vec::from_iter(filesystem.split(' '));
    if root.is_empty() {
        *filesystem.get_mut(1)? = "cgroup";
    }
    let filesystem = filesystem.join(" ");
    path.contains(path_with)
        .then(|| format!("mount: {path} {root} {options} {peers:?} {filesystem}"))
}

fn file(path: &Path) -> String {
    let meta = match path.symlink_metadata() {
        Ok(meta) => meta,
        Err(error) => return format!("{path:?}: {error}"),
    };
    let owner = format!("{:o} {}:{} {:x}", meta.mode(), meta.uid(), meta.gid(), meta.rdev());
    if meta.is_symlink() {
        return format!("{path:?}: {owner} -> {:?}", path.read_link());
    }
    let is_empty = fs::read_dir(path).map(|mut entries| entries.next().is_none()).ok();
    let flags = statvfs(path).map(|stat| stat.f_flag.bits());
    let may =
        [Access::READ_OK, Access::WRITE_OK, Access::EXEC_OK].map(|it| access(path, it).is_ok());
    format!("{path:?}: {owner}, empty {is_empty:?}, flags {flags:x?}, rwx {may:?}")
}

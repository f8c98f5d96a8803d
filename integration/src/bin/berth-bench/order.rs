//! Rewrites `shim/function-order.txt`, from the functions that the shim runs for usual containers.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, anyhow, ensure};
use berth_integration::{Options, TestEnv, shim_binary};
use serde_json::json;

use crate::coverage::{self, Coverage};
use crate::measure::{OURS, Rig};
use crate::page::docs_dir;

const HEADER: &str = "# Written by `make function-order`. See docs/architecture.md.\n";
/// What runs only on cgroup v2, which the tracing host may not have, and the few functions of libm.
const ALWAYS: [&str; 5] = [
    "libm*.a:*",
    "_ZN13berth_cgroups6cpuset2v2",
    "_ZN13berth_cgroups6limits2v2",
    "_ZN13berth_cgroups7devices3bpf",
    "_ZN9berth_sys3bpf",
];
const ARCHIVES: [&str; 2] = ["libc.a", "libseccomp.a"];

pub fn run() -> Result<()> {
    ensure!(cfg!(target_arch = "x86_64"), "the shim can be traced only on x86-64");
    let shim = shim_binary()?;
    let functions = functions_of(&shim)?;
    let mut coverage = Vec::new();
    for systemd in [false, true] {
        coverage.extend(trace(&shim, functions.keys().copied().collect(), systemd)?);
    }
    let mut processes_of = BTreeMap::<&str, BTreeSet<usize>>::new();
    for (process, addresses) in coverage.iter().enumerate() {
        for pattern in addresses.iter().flat_map(|address| &functions[address]) {
            processes_of.entry(pattern).or_default().insert(process);
        }
    }
    // Functions that the same processes run are next to each other, and those that all run are last.
    let mut patterns = Vec::from_iter(processes_of);
    patterns.sort_by(|(_, a), (_, b)| b.cmp(a));
    let patterns = ALWAYS.into_iter().chain(patterns.into_iter().map(|(pattern, _)| pattern));
    let lines = String::from_iter(patterns.map(|pattern| format!("{pattern}\n")));
    Ok(std::fs::write(docs_dir().join("../shim/function-order.txt"), HEADER.to_owned() + &lines)?)
}

/// The life of a shared container and of a reserved one with limits, each with an exec.
fn trace(shim: &Path, functions: Vec<u64>, systemd: bool) -> Result<Coverage> {
    let rig = Rig::new(TestEnv::with(Options { systemd, ..Options::default() })?)?;
    // Only the first create on a host compiles the seccomp profile.
    rig.launch(OURS, "neighbour", &rig.spec)?;
    let socket = UnixStream::connect(rig.env.path("/run/containerd/containerd.sock"))?;
    let containerd = rustix::net::sockopt::socket_peercred(socket)?.pid.as_raw_pid() as u32;
    let tracer = coverage::trace(containerd, shim, functions)?;

    let mut reserved = rig.spec.clone();
    reserved["annotations"]["berth.cores"] = "1".into();
    let resources = &mut reserved["linux"]["resources"];
    resources["memory"] = json!({"limit": 1 << 30});
    resources["cpu"] = json!({"shares": 1024, "quota": 100_000, "period": 100_000});
    resources["pids"] = json!({"limit": 100});
    for (id, spec) in [("shared", &rig.spec), ("reserved", &reserved)] {
        let (task, _) = rig.launch(OURS, id, spec)?;
        rig.time_exec(&task)?;
        task.remove()?;
    }
    drop(rig);
    tracer.join().map_err(|_| anyhow!("the tracer panicked"))?
}

/// The address of each function, with the lines of the list that stand for it.
fn functions_of(shim: &Path) -> Result<BTreeMap<u64, BTreeSet<String>>> {
    let mut members = BTreeMap::<String, Vec<String>>::new();
    for archive in ARCHIVES {
        let path = output("cc", &[&format!("-print-file-name={archive}")])?;
        for (place, name) in symbols(&["--print-file-name", path.trim()])? {
            let member = place.rsplit(':').nth(1).context("nm named no member")?;
            members.entry(name).or_default().push(format!("{archive}:{}", for_any_cpu(member)));
        }
    }
    let mut functions = BTreeMap::<u64, BTreeSet<String>>::new();
    for (address, name) in symbols(&[&shim.to_string_lossy()])? {
        let lines = members.get(&name).cloned().unwrap_or_else(|| vec![without_hashes(&name)]);
        functions.entry(u64::from_str_radix(&address, 16)?).or_default().extend(lines);
    }
    Ok(functions)
}

/// The first and the last column of each function that `nm` lists.
fn symbols(arguments: &[&str]) -> Result<Vec<(String, String)>> {
    let function = |line: &str| match Vec::from_iter(line.split(' '))[..] {
        [place, "t" | "T" | "W" | "i", name] => Some((place.to_owned(), name.to_owned())),
        _ => None,
    };
    Ok(output("nm", arguments)?.lines().filter_map(function).collect())
}

fn output(program: &str, arguments: &[&str]) -> Result<String> {
    let output = Command::new(program).args(arguments).output();
    let output = output.with_context(|| format!("run {program}"))?;
    ensure!(output.status.success(), "{program} {arguments:?} failed");
    Ok(String::from_utf8(output.stdout)?)
}

/// libc has a variant of each string function for each instruction set, and picks one at run time.
fn for_any_cpu(member: &str) -> String {
    let variant = ["-avx", "-evex", "-sse"].iter().find_map(|suffix| member.split_once(suffix));
    variant.map_or_else(|| member.to_owned(), |(function, _)| format!("{function}-*.o"))
}

/// A symbol without the hashes that change with the compiler and with a crate's version. It then
/// stands for every instance of a generic function.
fn without_hashes(symbol: &str) -> String {
    if let Some((path, _)) = symbol.rsplit_once("17h").filter(|_| symbol.starts_with("_ZN")) {
        return format!("{path}17h");
    }
    // In the v0 mangling, a crate's hash lies between `Cs` and `_`.
    let mut parts = symbol.split('.').next().unwrap_or(symbol).split("Cs");
    let mut pattern = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        pattern += &format!("Cs*{}", part.trim_start_matches(|c: char| c.is_ascii_alphanumeric()));
    }
    pattern
}

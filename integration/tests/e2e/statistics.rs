//! Compares every statistic of `Stats` with the kernel's files and with the stock shim's.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use berth_integration::{BERTH, Io, Options, RUNC, Task, TestEnv, eventually};
use containerd_shim_protos::protobuf::reflect::{ReflectFieldRef, ReflectValueRef};
use containerd_shim_protos::protobuf::{Message, MessageDyn};
use containerd_shim_protos::{cgroups, cgroups_v2};
use serde_json::{Value, json};

use crate::{IDLE, MIB, SIGKILL, bind, cgroup_file, limited, push};

/// Each statistic by its path in the message, such as `memory.usage.max`.
type Statistics = BTreeMap<String, f64>;

/// Hits its CPU quota and its memory limit, reads and writes a disk, and has a child OOM-killed.
/// Another child keeps running, since init's kernel stack is charged to its creator's cgroup.
const WORKLOAD: &str =
    "cd /disk; cp /bin/busybox .; dd if=/dev/zero of=file bs=1M count=40 conv=fsync
    for round in 1 2 3; do cat file >/dev/null; done; dd if=/dev/zero of=/dev/null bs=64M count=1
    ./busybox sh -c 'i=0; while [ $i -lt 20000 ]; do i=$((i + 1)); done'
    head -c 2000000 /dev/zero >/dev/shm/held; head -c 500000 /dev/zero >dirty
    sleep 600 & echo ready; exec ./busybox sleep 600";

/// The statistics that the workload must raise above 0. The others depend on the host (huge pages,
/// swap) or on reclaim (inactive pages).
const NONZERO_ON_V1: &str = "cpu.usage.total cpu.usage.user cpu.usage.kernel cpu.usage.per_cpu
    cpu.throttling.periods cpu.throttling.throttled_periods cpu.throttling.throttled_time
    memory.cache memory.rss memory.mapped_file memory.pg_pg_in memory.pg_pg_out memory.pg_fault
    memory.total_cache memory.total_rss memory.total_inactive_file memory.total_pg_fault
    memory.hierarchical_memory_limit memory.usage.usage memory.usage.max memory.usage.limit
    memory.swap.usage memory.swap.max memory.swap.limit memory.kernel.usage memory.kernel.max
    memory_oom_control.oom_kill pids.current pids.limit blkio.io_service_bytes_recursive
    blkio.io_serviced_recursive";
const NONZERO_ON_V2: &str = "cpu.usage_usec cpu.user_usec cpu.system_usec cpu.nr_periods
    cpu.nr_throttled cpu.throttled_usec cpu.psi.some.total cpu.psi.full.total memory.anon memory.file
    memory.kernel_stack memory.slab memory.shmem memory.file_mapped
    memory.pgfault memory.pgscan memory.pgsteal memory.workingset_refault memory.usage
    memory.usage_limit memory.max_usage memory.psi.some.total memory_events.max memory_events.oom
    memory_events.oom_kill pids.current pids.limit io.usage io.psi.some.total hugetlb";

fn statistics(task: &Task<'_>) -> Result<Statistics> {
    let ((kind, bytes), mut statistics) = (task.metrics()?, Statistics::new());
    let message: Box<dyn MessageDyn> = match kind.as_str() {
        "io.containerd.cgroups.v1.Metrics" => {
            Box::new(cgroups::metrics::Metrics::parse_from_bytes(&bytes)?)
        }
        "io.containerd.cgroups.v2.Metrics" => {
            Box::new(cgroups_v2::metrics::Metrics::parse_from_bytes(&bytes)?)
        }
        other => anyhow::bail!("metrics of type {other}"),
    };
    flatten("", &*message, &mut statistics);
    Ok(statistics)
}

/// An entry of a list is named by what identifies it, such as `254:0:Read`, or else by its place.
fn flatten(path: &str, message: &dyn MessageDyn, statistics: &mut Statistics) {
    let is_label = |name: &str| ["major", "minor", "op", "pagesize", "device"].contains(&name);
    for field in message.descriptor_dyn().fields().filter(|field| !is_label(field.name())) {
        let path = format!("{path}{}", field.name());
        let values: Vec<_> = match field.get_reflect(message) {
            ReflectFieldRef::Repeated(list) => list
                .into_iter()
                .enumerate()
                .map(|(at, it)| (format!("{path}.{}", label(&it, at)), it))
                .collect(),
            ReflectFieldRef::Optional(value) => match value.value() {
                None if field.proto().type_name().is_empty() => {
                    vec![(path, ReflectValueRef::U64(0))]
                }
                value => value.map(|value| (path, value)).into_iter().collect(),
            },
            ReflectFieldRef::Map(_) => Vec::new(),
        };
        for (path, value) in values {
            match value {
                ReflectValueRef::Message(inner) => {
                    flatten(&format!("{path}."), &*inner, statistics)
                }
                number => statistics.extend(number.to_string().parse().ok().map(|it| (path, it))),
            }
        }
    }
}

fn label(entry: &ReflectValueRef<'_>, at: usize) -> String {
    let Some(entry) = entry.to_message() else { return at.to_string() };
    let part = |name| {
        entry
            .descriptor_dyn()
            .field_by_name(name)
            .map(|it| it.get_singular_field_or_default(&*entry).to_string())
    };
    Vec::from_iter(["major", "minor", "op", "pagesize"].into_iter().filter_map(part)).join(":")
}

/// Reads the statistic at `path` from the cgroup's own file.
fn kernel_value(env: &TestEnv, path: &str) -> Result<f64> {
    let text = |file: &str| cgroup_file(env, "shared", "c", file);
    let number =
        |word: &str| anyhow::Ok(if word == "max" { u64::MAX as f64 } else { word.parse()? });
    let whole = |file: &str| number(&text(file)?);
    let line = |file: &str, start: &str| {
        let found = text(file)?
            .lines()
            .find_map(|it| Some(it.strip_prefix(start)?.strip_prefix(' ')?.to_owned()));
        found.with_context(|| format!("{file} has no {start}"))
    };
    let entry = |file: &str, key: &str| number(&line(file, key)?);
    let pair = |file: &str, start: &str, key: &str| {
        let line = line(file, start)?;
        number(
            line.split(' ')
                .find_map(|it| it.strip_prefix(key)?.strip_prefix('='))
                .context("no such key")?,
        )
    };
    let tick = 1e9 / rustix::param::clock_ticks_per_second() as f64;
    match (env.is_cgroup_v2(), &Vec::from_iter(path.split('.'))[..]) {
        (_, ["pids", "current"]) => whole("pids.current"),
        (_, ["pids", "limit"]) => whole("pids.max"),

        (false, ["cpu", "usage", "total"]) => whole("cpuacct.usage"),
        (false, ["cpu", "usage", "user"]) => Ok(entry("cpuacct.stat", "user")? * tick),
        (false, ["cpu", "usage", "kernel"]) => Ok(entry("cpuacct.stat", "system")? * tick),
        (false, ["cpu", "usage", "per_cpu", cpu]) => {
            number(text("cpuacct.usage_percpu")?.split(' ').nth(cpu.parse()?).context("no CPU")?)
        }
        (false, ["cpu", "throttling", "periods"]) => entry("cpu.stat", "nr_periods"),
        (false, ["cpu", "throttling", "throttled_periods"]) => entry("cpu.stat", "nr_throttled"),
        (false, ["cpu", "throttling", key]) => entry("cpu.stat", key),
        (false, ["memory", key]) => {
            let key =
                key.replace("pg_pg_", "pgpg").replace("pg_maj_", "pgmaj").replace("pg_f", "pgf");
            entry("memory.stat", &key.replace("swap_limit", "memsw_limit"))
        }
        (false, ["memory", kind, key]) => {
            let kind = [("swap", "memsw."), ("kernel", "kmem."), ("kernel_tcp", "kmem.tcp.")]
                .into_iter()
                .find_map(|(name, prefix)| (name == *kind).then_some(prefix));
            let key = if *key == "failcnt" {
                key.to_string()
            } else {
                format!("{}_in_bytes", key.replace("max", "max_usage"))
            };
            whole(&format!("memory.{}{key}", kind.unwrap_or_default()))
        }
        (false, ["memory_oom_control", key]) => entry("memory.oom_control", key),
        (false, ["blkio", list, label, "value"]) => {
            let (device, operation) = label.rsplit_once(':').context("no operation")?;
            entry(&format!("blkio.throttle.{list}"), &format!("{device} {operation}"))
        }
        (false, ["hugetlb", size, "failcnt"]) => whole(&format!("hugetlb.{size}.failcnt")),
        (false, ["hugetlb", size, key]) => {
            whole(&format!("hugetlb.{size}.{}_in_bytes", key.replace("max", "max_usage")))
        }

        (true, [resource, "psi", kind, key]) => pair(&format!("{resource}.pressure"), kind, key),
        (true, ["cpu", key]) => entry("cpu.stat", key),
        (true, ["memory", "usage"]) => whole("memory.current"),
        (true, ["memory", "usage_limit"]) => whole("memory.max"),
        (true, ["memory", "max_usage"]) => whole("memory.peak"),
        (true, ["memory", "swap_usage"]) => whole("memory.swap.current"),
        (true, ["memory", "swap_limit"]) => whole("memory.swap.max"),
        // Linux 6.1 has no such file, and the protocol then says 0.
        (true, ["memory", "swap_max_usage"]) => {
            text("memory.swap.peak").map_or(Ok(0.0), |it| number(&it))
        }
        (true, ["memory", key @ ("workingset_refault" | "workingset_activate")]) => {
            Ok(entry("memory.stat", &format!("{key}_anon"))?
                + entry("memory.stat", &format!("{key}_file"))?)
        }
        (true, ["memory", key]) => entry("memory.stat", key),
        (true, ["memory_events", key]) => entry("memory.events", key),
        (true, ["io", "usage", device, key]) => pair("io.stat", device, key),
        (true, ["hugetlb", size, "failcnt"]) => entry(&format!("hugetlb.{size}.events"), "max"),
        (true, ["hugetlb", size, key]) => whole(&format!("hugetlb.{size}.{key}")),
        _ => anyhow::bail!("no file is known for {path}"),
    }
}

/// The workload on a real disk. v1 counts a cgroup's I/O only on a disk that has some throttle.
fn workload(env: &TestEnv, disk: &tempfile::TempDir) -> Result<Value> {
    let mut spec = limited(env, WORKLOAD, 24)?;
    let path = disk.path().to_string_lossy();
    push(&mut spec["mounts"], bind(&path, "/disk", &["rbind"]));
    let device = env.sh(&format!(
        "cd -P /sys/dev/block/$(stat -c %Hd:%Ld {path}); [ ! -e partition ] || cd ..; cat dev"
    ))?;
    let (major, minor) = device.split_once(':').context("no device")?;
    let throttle = json!({"major": major.parse::<u32>()?, "minor": minor.parse::<u32>()?, "rate": 1_u64 << 40});
    let resources = &mut spec["linux"]["resources"];
    resources["blockIO"] = json!({"throttleReadBpsDevice": [throttle]});
    resources["cpu"] = json!({"quota": 5000, "period": 10_000});
    resources["pids"] = json!({"limit": 77});
    Ok(spec)
}

#[test]
fn every_statistic_equals_the_kernels_and_the_stock_shim_has_no_other() -> Result<()> {
    let env = TestEnv::new()?;
    let disks = [tempfile::tempdir_in("/var/tmp")?, tempfile::tempdir_in("/var/tmp")?];
    let mut tasks = Vec::new();
    for ((runtime, id), disk) in [(BERTH, "c"), (RUNC, "stock")].into_iter().zip(&disks) {
        let task = env.create_with(runtime, id, &workload(&env, disk)?, Io::to_file())?;
        task.start().and_then(|_| task.await_output("ready"))?;
        tasks.push(task);
    }
    // Some statistics keep changing, so each is compared separately, with retries.
    let ours = statistics(&tasks[0])?;
    for path in ours.keys() {
        eventually(|| {
            let (reported, kernel_value) =
                (statistics(&tasks[0])?[path], kernel_value(&env, path)?);
            ensure!(
                reported == kernel_value,
                "{path} is {reported}; the kernel says {kernel_value}"
            );
            Ok(())
        })?;
    }
    for name in if env.is_cgroup_v2() { NONZERO_ON_V2 } else { NONZERO_ON_V1 }.split_whitespace() {
        let is_under = |path: &str| path == name || path.starts_with(&format!("{name}."));
        assert!(
            ours.iter().any(|(path, &it)| is_under(path) && it > 0.0),
            "{name} is 0: {ours:#?}"
        );
    }
    let stock = statistics(&tasks[1])?;
    // runc may have read some of its own pages from another disk.
    let on_any_disk = |path: &str| match path.contains(':') {
        true => path.replace(|it: char| it.is_ascii_digit(), ""),
        false => path.to_owned(),
    };
    let ours = Vec::from_iter(ours.keys().map(|path| on_any_disk(path)));
    let lacking = stock.iter().filter(|it| *it.1 > 0.0 && !ours.contains(&on_any_disk(it.0)));
    assert_eq!(Vec::from_iter(lacking), []);
    tasks.into_iter().try_for_each(Task::remove)
}

#[test]
fn the_peak_is_the_kernels_after_the_memory_is_freed_and_after_the_exit() -> Result<()> {
    // systemd removes a scope's cgroup at the exit.
    let env = TestEnv::with(Options { systemd: false, ..Options::default() })?;
    let script = format!("dd if=/dev/zero of=/dev/null bs=32M count=1; echo ready; {IDLE}");
    let task = env.launch("c", &env.spec(&script)?)?;
    task.await_output("ready")?;
    let (now, peak) = match env.is_cgroup_v2() {
        true => ("memory.usage", "memory.max_usage"),
        false => ("memory.usage.usage", "memory.usage.max"),
    };
    let running = statistics(&task)?;
    assert!(running[now] < (8 * MIB) as f64 && running[peak] > (32 * MIB) as f64, "{running:#?}");
    task.kill(SIGKILL).and(task.wait())?;
    assert_eq!([running[peak], statistics(&task)?[peak]], [kernel_value(&env, peak)?; 2]);
    Ok(())
}

#[test]
fn the_statistics_of_a_missing_controller_are_absent_and_the_rest_are_there() -> Result<()> {
    let env = TestEnv::with(Options { engine: "native", systemd: false, ..Options::default() })?;
    let task = env.launch("c", &env.spec(IDLE)?)?;
    assert!(statistics(&task)?.contains_key("pids.current"));
    env.sh(match env.is_cgroup_v2() {
        true => "echo -pids >/sys/fs/cgroup/berth/shared/cgroup.subtree_control",
        false => "umount -l /sys/fs/cgroup/pids",
    })?;
    let statistics = statistics(&task)?;
    let has = |group| statistics.iter().any(|(path, _)| path.starts_with(group));
    assert_eq!(["pids.", "cpu.", "memory."].map(has), [false, true, true]);
    Ok(())
}

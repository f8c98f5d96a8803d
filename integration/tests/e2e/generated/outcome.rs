//! Running a case under one runtime.

use anyhow::{Context, Result};
use berth_integration::{Bed, Io, Status, Task, eventually};

use super::case::{Case, HOOK_LOGS, HOST_MOUNTS, STAGES, WRITABLE};

#[rustfmt::skip]
const V1_LIMITS: [&str; 11] = [
    "memory.limit_in_bytes", "memory.memsw.limit_in_bytes", "memory.soft_limit_in_bytes",
    "memory.kmem.tcp.limit_in_bytes", "memory.swappiness", "cpu.shares", "cpu.cfs_quota_us",
    "cpu.cfs_period_us", "cpuset.effective_cpus", "pids.max", "devices.list",
];
#[rustfmt::skip]
const V2_LIMITS: [&str; 7] = [
    "memory.max", "memory.swap.max", "memory.low", "cpu.weight", "cpu.max",
    "cpuset.cpus.effective", "pids.max",
];
const STOPPED: i32 = 3;

/// What a step showed, or why it failed.
pub type Step = Result<String, String>;

pub struct Outcome {
    pub init: Step,
    /// The limits after the create, the exec, and the limits after each update up to the first that
    /// fails. Each has its name.
    pub steps: Vec<(String, Step)>,
    /// In the order of [`STAGES`].
    pub hooks: Vec<String>,
    /// The files that appeared in the image and in the volumes, and the mounts on the host.
    pub created: String,
}

pub fn of(bed: &Bed, runtime: &str, case: &Case) -> Result<Outcome> {
    let stages = STAGES.join(" ");
    bed.sh(&format!("cd {HOOK_LOGS}; for log in {stages}; do : >$log; done; chmod 666 *"))?;
    let (mut steps, mut pid) = (Vec::new(), 0);
    let init = match refusal(bed.create_with(runtime, "c", &case.spec, Io::to_file()))? {
        Err(reason) => Err(reason),
        Ok(task) => {
            pid = task.pid;
            let init = start(&task)?;
            if init.is_ok() {
                steps = use_container(bed, &task, case)?;
            }
            init
        }
    };
    bed.purge("c")?;
    let hook = |stage| {
        let log = bed.read(format!("{HOOK_LOGS}/{stage}"))?;
        anyhow::Ok(log.replace(&format!(r#""pid":{pid},"#), r#""pid":"init","#))
    };
    let hooks = STAGES.into_iter().map(hook).collect::<Result<_>>()?;
    Ok(Outcome { init, steps, hooks, created: take_created(bed)? })
}

/// Tells an engine's refusal from a failure of the test bed.
fn refusal<T>(result: Result<T>) -> Result<Result<T, String>> {
    match result {
        Ok(value) => Ok(Ok(value)),
        Err(error) => Ok(Err(error.downcast::<Status>()?.message)),
    }
}

fn start(task: &Task<'_>) -> Result<Step> {
    if let Err(reason) = refusal(task.start())? {
        return Ok(Err(reason));
    }
    eventually(|| match task.output()? {
        output if output.ends_with("done\n") => Ok(Ok(output)),
        output => {
            let state = Some(task.state()?).filter(|state| state.status == STOPPED);
            Ok(Err(format!("exit {}: {output}", state.context("init is silent")?.exit_status)))
        }
    })
}

fn use_container(bed: &Bed, task: &Task<'_>, case: &Case) -> Result<Vec<(String, Step)>> {
    let exec = refusal(task.exec_process(&case.exec))?;
    let exec = exec.and_then(|ran| if ran.status == 0 { Ok(ran.stdout) } else { Err(ran.stdout) });
    let mut before = limits(bed, task.pid)?;
    let mut steps = vec![("limits".to_owned(), Ok(before.clone())), ("exec".to_owned(), exec)];
    for update in &case.updates {
        let updated = refusal(task.update(update))?;
        let after = limits(bed, task.pid)?;
        let name = format!("update {update}");
        if let Err(reason) = updated {
            let note = if after == before { "" } else { super::listed::HALF_APPLIED };
            steps.push((name, Err(format!("{note}{reason}"))));
            break;
        }
        steps.push((name, Ok(after.clone())));
        before = after;
    }
    Ok(steps)
}

fn limits(bed: &Bed, pid: u32) -> Result<String> {
    let cgroup = bed.cgroups(pid)?.into_iter().max_by_key(String::len).context("no cgroup")?;
    let files = if bed.is_cgroup_v2() { &V2_LIMITS[..] } else { &V1_LIMITS[..] };
    let mut lines = Vec::new();
    for file in files {
        let dir = bed.cgroup_dir(file.split('.').next().unwrap_or_default(), &cgroup);
        let text = bed.read(format!("{dir}/{file}")).unwrap_or_else(|_| "absent".to_owned());
        lines.extend(text.lines().map(|line| format!("{file}: {line}")));
    }
    // Under systemd, a period shows only beside a quota.
    if bed.systemd
        && lines.iter().any(|it| it.contains("quota_us: -1") || it.contains("cpu.max: max"))
    {
        lines.retain(|line| !line.starts_with("cpu.cfs") && !line.starts_with("cpu.max"));
    }
    lines.sort();
    Ok(lines.join("\n"))
}

/// Lists what the container's setup created, and removes it.
fn take_created(bed: &Bed) -> Result<String> {
    let show = r"-printf '%P %y %m %U:%G %l\n'";
    let original = format!("{WRITABLE}/[^/]*(/(file|dir|sub))?");
    // A mount on a shared volume propagates to the host, and outlives the container.
    let new = r"NR == FNR { old[$1]; next } !($1 in old) && $5 ~ /^.run.(volumes|writable)/";
    let spread = format!("awk '{new} {{ print $5 }}' {HOST_MOUNTS} /proc/self/mountinfo");
    bed.sh(&format!(
        "{spread} | sort
        while {spread} | tac | grep . >/run/spread; do xargs -rn1 umount -l </run/spread 2>&- || :; done
        find /var/lib/layers/*/upper -mindepth 1 {show} | sort; rm -rf /var/lib/layers /run/output
        find {WRITABLE} -mindepth 1 -depth -regextype egrep ! -regex '{original}' {show} -delete | sort"
    ))
}

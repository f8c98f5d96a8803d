//! Running a case under one runtime.

use anyhow::{Context, Result};
use berth_integration::{Io, Status, Task, TestEnv, eventually};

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

pub fn of(env: &TestEnv, runtime: &str, case: &Case) -> Result<Outcome> {
    let stages = STAGES.join(" ");
    env.sh(&format!("cd {HOOK_LOGS}; for log in {stages}; do : >$log; done; chmod 666 *"))?;
    let (mut steps, mut pid) = (Vec::new(), 0);
    let init = match server_error(env.create_with(runtime, "c", &case.spec, Io::to_file()))? {
        Err(reason) => Err(reason),
        Ok(task) => {
            pid = task.pid;
            let init = start(&task)?;
            if init.is_ok() {
                steps = use_container(env, &task, case)?;
            }
            init
        }
    };
    env.purge("c")?;
    let hook = |stage| {
        let log = env.read(format!("{HOOK_LOGS}/{stage}"))?;
        anyhow::Ok(log.replace(&format!(r#""pid":{pid},"#), r#""pid":"init","#))
    };
    let hooks = STAGES.into_iter().map(hook).collect::<Result<_>>()?;
    Ok(Outcome { init, steps, hooks, created: take_created(env)? })
}

/// Separates an error status from containerd (the inner result) from a failure of the test
/// environment (the outer).
fn server_error<T>(result: Result<T>) -> Result<Result<T, String>> {
    match result {
        Ok(value) => Ok(Ok(value)),
        Err(error) => Ok(Err(error.downcast::<Status>()?.message)),
    }
}

fn start(task: &Task<'_>) -> Result<Step> {
    if let Err(reason) = server_error(task.start())? {
        return Ok(Err(reason));
    }
    eventually(|| match task.output()? {
        output if output.ends_with("done\n") => Ok(Ok(output)),
        output => {
            let state = Some(task.state()?).filter(|state| state.status == STOPPED);
            Ok(Err(format!(
                "exit {}: {output}",
                state.context("init has printed nothing yet")?.exit_status
            )))
        }
    })
}

fn use_container(env: &TestEnv, task: &Task<'_>, case: &Case) -> Result<Vec<(String, Step)>> {
    let exec = server_error(task.exec_process(&case.exec))?;
    let exec = exec
        .and_then(|result| if result.status == 0 { Ok(result.stdout) } else { Err(result.stdout) });
    let mut before = limits(env, task.pid)?;
    let mut steps = vec![("limits".to_owned(), Ok(before.clone())), ("exec".to_owned(), exec)];
    for update in &case.updates {
        let updated = server_error(task.update(update))?;
        let after = limits(env, task.pid)?;
        let name = format!("update {update}");
        if let Err(reason) = updated {
            let note = if after == before { "" } else { super::known_differences::HALF_APPLIED };
            steps.push((name, Err(format!("{note}{reason}"))));
            break;
        }
        steps.push((name, Ok(after.clone())));
        before = after;
    }
    Ok(steps)
}

fn limits(env: &TestEnv, pid: u32) -> Result<String> {
    let cgroup = env.cgroups(pid)?.into_iter().max_by_key(String::len).context("no cgroup")?;
    let files = if env.is_cgroup_v2() { &V2_LIMITS[..] } else { &V1_LIMITS[..] };
    let mut lines = Vec::new();
    for file in files {
        let dir = env.cgroup_dir(file.split('.').next().unwrap_or_default(), &cgroup);
        let text = env.read(format!("{dir}/{file}")).unwrap_or_else(|_| "absent".to_owned());
        lines.extend(text.lines().map(|line| format!("{file}: {line}")));
    }
    // Under systemd, a period shows only beside a quota.
    if env.systemd
        && lines.iter().any(|it| it.contains("quota_us: -1") || it.contains("cpu.max: max"))
    {
        lines.retain(|line| !line.starts_with("cpu.cfs") && !line.starts_with("cpu.max"));
    }
    lines.sort();
    Ok(lines.join("\n"))
}

/// Lists what the container's setup created, and removes it.
fn take_created(env: &TestEnv) -> Result<String> {
    let show = r"-printf '%P %y %m %U:%G %l\n'";
    let original = format!("{WRITABLE}/[^/]*(/(file|dir|sub))?");
    // A mount on a shared volume propagates to the host, and outlives the container. Unmounting
    // propagates too, so one tree goes at a time, and first leaves the peers that it came from.
    let new = r"NR == FNR { old[$1]; next } !($1 in old) && $5 ~ /^.run.(volumes|writable)/";
    let propagated = format!("awk '{new} {{ print $5 }}' {HOST_MOUNTS} /proc/self/mountinfo");
    env.sh(&format!(
        "{propagated} | sort
        while top=$({propagated} | sort | sed -n 1p | grep .); do mount --make-rprivate $top; umount -l $top; done
        find /var/lib/layers/*/upper -mindepth 1 {show} | sort; rm -rf /var/lib/layers /run/output
        find {WRITABLE} -mindepth 1 -depth -regextype egrep ! -regex '{original}' {show} -delete | sort"
    ))
}

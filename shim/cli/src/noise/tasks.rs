//! The share of each CPU that each process took.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use berth_config::CpuSet;
use berth_sys::ProcStat;

use super::switches::{self, Recording};
use crate::host::process;

/// Stands for processes that have ended, and whose parents are unknown.
pub const ENDED: u32 = u32::MAX;
/// The fields of proc_pid_stat(5).
pub const PARENT: usize = 4;
const PROCESSOR: usize = 39;

#[derive(Default)]
pub struct Tasks {
    /// By CPU and pid, from 0 to 1. A process that has ended counts for the one that forked it.
    pub shares: BTreeMap<u32, BTreeMap<u32, f64>>,
    /// What makes those less than exact, in sentences.
    pub unseen: Vec<String>,
}

/// Takes `interval`.
pub fn measure(cpus: &CpuSet, online: &CpuSet, interval: Duration) -> Tasks {
    let parent = |pid| Some((pid, ProcStat::read(pid).ok()??.number(PARENT)? as u32));
    let mut parents = BTreeMap::from_iter(process::pids().filter_map(parent));
    let mut tasks = match switches::record(cpus, online, interval) {
        Ok(mut recording) => {
            parents.append(&mut recording.forked_by);
            from_switches(&Recording { forked_by: parents, ..recording }, cpus, interval)
        }
        Err(error) => Tasks {
            shares: from_ticks(cpus, interval),
            unseen: vec![format!(
                "context switches ({error}): a thread's time is in clock ticks, and counts for the CPU that it was last on"
            )],
        },
    };
    if !berth_sys::sees_kernel_threads() {
        tasks
            .unseen
            .push("kernel threads, and other processes outside this PID namespace".to_owned());
    }
    tasks
}

fn from_switches(recording: &Recording, cpus: &CpuSet, interval: Duration) -> Tasks {
    let living = |pid: u32| {
        // A pid can be reused, so the chain may have a cycle.
        let forkers = std::iter::successors(Some(pid), |pid| recording.forked_by.get(pid).copied());
        forkers
            .take(64)
            .find(|&pid| process::thread_stats(pid).any(|(_, thread)| !thread.is_dead()))
            .unwrap_or(ENDED)
    };
    let mut tasks = Tasks::default();
    for cpu in cpus.iter() {
        let shares = tasks.shares.entry(cpu).or_default();
        let Some(times) = recording.times.get(&cpu) else {
            shares.extend(running_on(cpu).map(|pid| (pid, 1.0)));
            continue;
        };
        for (&pid, time) in times.iter().filter(|(pid, time)| **pid != 0 && !time.is_zero()) {
            *shares.entry(living(pid)).or_default() += time.div_duration_f64(interval);
        }
    }
    if !recording.overflowed.is_empty() {
        tasks.unseen.push(format!(
            "some switches and forks on CPUs {}, which came too fast",
            recording.overflowed
        ));
    }
    tasks
}

fn running_on(cpu: u32) -> Option<u32> {
    let is_there =
        |stat: ProcStat| stat.is_runnable() && stat.number(PROCESSOR) == Some(cpu.into());
    process::pids().find(|&pid| process::thread_stats(pid).any(|(_, stat)| is_there(stat)))
}

fn from_ticks(cpus: &CpuSet, interval: Duration) -> BTreeMap<u32, BTreeMap<u32, f64>> {
    let read = || {
        let threads =
            process::pids().flat_map(|pid| process::thread_stats(pid).map(move |it| (pid, it)));
        BTreeMap::from_iter(threads.filter_map(|(pid, (tid, stat))| {
            // utime and stime, and for the first thread those of the children that have ended.
            let fields = if tid == pid { 14..=17 } else { 14..=15 };
            let ticks = fields.map(|field| stat.number(field)).sum::<Option<u64>>()?;
            Some(((pid, tid), (ticks, stat.number(PROCESSOR)? as u32)))
        }))
    };
    let (began, before) = (Instant::now(), read());
    std::thread::sleep(interval);
    let in_all = began.elapsed().as_secs_f64() * rustix::param::clock_ticks_per_second() as f64;
    let mut shares = BTreeMap::<_, BTreeMap<_, f64>>::new();
    for (thread, (ticks, cpu)) in read() {
        let ticks = ticks.saturating_sub(before.get(&thread).map_or(0, |it| it.0));
        if ticks > 0 && cpus.contains(cpu) {
            let share = shares.entry(cpu).or_default().entry(thread.0).or_default();
            *share = (*share + ticks as f64 / in_all).min(1.0);
        }
    }
    shares
}

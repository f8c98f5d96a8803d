//! Which process ran on a CPU for how long, from the kernel's record of each context switch. See
//! `PERF_RECORD_SWITCH_CPU_WIDE` in perf_event_open(2). Nothing is sampled, so no timer disturbs the CPU.

use std::collections::BTreeMap;
use std::io;
use std::time::{Duration, Instant};

use berth_config::CpuSet;
use perf_event::events::Software;
use perf_event::{Builder, Clock, SampleFlag, Sampler, data};
use rustix::time::{ClockId, clock_gettime};

/// For a CPU that is watched, and for another. A switch takes 64 bytes.
const BUFFER_BYTES: [usize; 2] = [1 << 20, 64 << 10];
const DRAIN_INTERVAL: Duration = Duration::from_millis(10);

/// What happened during an interval. Pid 0 is the idle task, or any outside this PID namespace.
#[derive(Default)]
pub struct Recording {
    /// By CPU and pid. A CPU that never switched is missing.
    pub times: BTreeMap<u32, BTreeMap<u32, Duration>>,
    /// The process that forked each new one.
    pub forked_by: BTreeMap<u32, u32>,
    /// The CPUs whose buffer overflowed.
    pub overflowed: CpuSet,
}

struct Watch {
    cpu: u32,
    sampler: Sampler,
    /// When the last switch was, and the pid that has run since.
    last: (Duration, Option<u32>),
}

/// Watches `cpus`. Forks are noted on all that are `online`.
pub fn record(cpus: &CpuSet, online: &CpuSet, interval: Duration) -> io::Result<Recording> {
    let open = |cpu| Watch::open(cpu, cpus.contains(cpu));
    let mut watches = online.iter().map(open).collect::<io::Result<Vec<_>>>()?;
    for watch in &mut watches {
        watch.sampler.enable()?;
    }
    let (began, end) = (now(), Instant::now() + interval);
    watches.iter_mut().for_each(|watch| watch.last.0 = began);
    let (mut recording, ended) = (Recording::default(), began + interval);
    while let Some(left) = end.checked_duration_since(Instant::now()) {
        std::thread::sleep(left.min(DRAIN_INTERVAL));
        watches.iter_mut().for_each(|watch| watch.drain(&mut recording, ended));
    }
    for watch in &mut watches {
        if let (_, Some(pid)) = watch.last {
            watch.count(&mut recording, pid, ended);
        }
    }
    Ok(recording)
}

impl Watch {
    fn open(cpu: u32, is_watched: bool) -> io::Result<Self> {
        let mut builder = Builder::new(Software::DUMMY);
        builder.one_cpu(cpu as usize).any_pid().task(true).context_switch(is_watched);
        builder
            .sample(SampleFlag::TID | SampleFlag::TIME)
            .sample_id_all(true)
            .clockid(Clock::MONOTONIC);
        let sampler = builder.build()?.sampled(BUFFER_BYTES[usize::from(!is_watched)])?;
        Ok(Self { cpu, sampler, last: Default::default() })
    }

    fn drain(&mut self, recording: &mut Recording, ended: Duration) {
        let mut switches = Vec::new();
        while let Some(record) = self.sampler.next_record() {
            match record.parse_record() {
                Ok(data::Record::SwitchCpuWide(data::SwitchCpuWide::Out { pid: next, .. })) => {
                    switches.extend(
                        sample_id(&record.to_contiguous()).map(|(pid, time)| (pid, next, time)),
                    );
                }
                Ok(data::Record::SwitchCpuWide(data::SwitchCpuWide::In {
                    pid: previous, ..
                })) => {
                    switches.extend(
                        sample_id(&record.to_contiguous()).map(|(pid, time)| (previous, pid, time)),
                    );
                }
                Ok(data::Record::Fork(fork)) if fork.pid != fork.ppid => {
                    _ = recording.forked_by.insert(fork.pid, fork.ppid)
                }
                Ok(data::Record::Lost(_)) => {
                    recording.overflowed = &recording.overflowed | &CpuSet::from_iter([self.cpu])
                }
                _ => {}
            }
        }
        for (previous, next, time) in switches {
            // A process that has been reaped has pid -1 by its last switch.
            let previous = self.last.1.filter(|_| previous == u32::MAX).unwrap_or(previous);
            self.count(recording, previous, time.min(ended));
            self.last.1 = Some(next);
        }
    }

    fn count(&mut self, recording: &mut Recording, pid: u32, until: Duration) {
        *recording.times.entry(self.cpu).or_default().entry(pid).or_default() +=
            until.saturating_sub(self.last.0);
        self.last.0 = self.last.0.max(until);
    }
}

/// The pid and the time with which every record ends. The crate does not parse those.
fn sample_id(record: &[u8]) -> Option<(u32, Duration)> {
    let (rest, time) = record.split_last_chunk()?;
    let pid = rest.last_chunk::<8>()?.first_chunk()?;
    Some((u32::from_ne_bytes(*pid), Duration::from_nanos(u64::from_ne_bytes(*time))))
}

fn now() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default()
}

//! The worker's side: one order in, one answer out.

use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result};
use berth_config::CpuSet;
use berth_hooks::Node;
use berth_hooks::cgroup::Layout;
use nix::sys::signal::SigSet;
use oci_spec::runtime::{BoxBuilder, LinuxResources, Process};
use rustix::process::{DumpableBehavior, Signal};

use super::{Done, Job, Order, Size, create, teardown};
use crate::bundle::Bundle;
use crate::cgroup::{self, controls};
use crate::channel::Channel;
use crate::engine::{self, Init, Parked, Subject};
use crate::fault::{Fault, Kind, unsupported};
use crate::stdio::ChildEnds;
use crate::{logger, spec};

/// The whole life of a worker.
pub fn serve() -> Result<()> {
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    // If the server dies, containerd starts cleaning up at once, and nothing may be built behind it.
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    rustix::thread::set_name(c"berth-worker")?;
    SigSet::empty().thread_set_mask()?;
    let channel = Channel::from(rustix::io::fcntl_dupfd_cloexec(std::io::stdin(), 3)?);
    rustix::stdio::dup2_stdin(std::io::stdout())?;
    let (order, fds) = channel.receive::<Order>()?.context("no order came")?;
    logger::init(order.debug);

    match work(order, fds) {
        Ok((done, None)) => channel.send(&Ok::<_, Fault>(done), &[])?,
        Ok((done, Some(Parked { pid, gate, terminal }))) => {
            let fds: Vec<_> = [&gate].into_iter().chain(&terminal).map(AsFd::as_fd).collect();
            channel.send(&Ok::<_, Fault>(Done { pid: Some(pid), ..done }), &fds)?;
        }
        Err(error) => channel.send(&Err::<Done, _>(Fault::from(error)), &[])?,
    }
    Ok(())
}

fn work(order: Order, fds: Vec<OwnedFd>) -> Result<(Done, Option<Parked>)> {
    let Order { bundle, job, streams, .. } = order;
    let mut fds = fds.into_iter();
    let streams: ChildEnds = streams.map(|present| present.then(|| fds.next()).flatten());
    match job {
        Job::Create(request) => {
            let (created, parked) = create::create(bundle, request, streams)?;
            return Ok((Done { created: Some(created), pid: None }, Some(parked)));
        }
        Job::Exec { init, process, terminal, size } => {
            let init = Init { pid: init, pidfd: fds.next().context("no pidfd came")? };
            let process = exec_process(&process, terminal, size)?;
            let subject = subject(bundle)?;
            let parked = engine::of(&subject.record).exec(&subject, init, process, streams)?;
            return Ok((Done::default(), Some(parked)));
        }
        Job::Started { init } => {
            let subject = subject(bundle)?;
            engine::of(&subject.record).started(&subject, init)?;
        }
        Job::Signal(signal) => cgroup::signal_all(&subject(bundle)?.cgroup, signal)?,
        Job::SetFrozen(frozen) => controls(&subject(bundle)?.cgroup).set_frozen(frozen)?,
        Job::Update(resources) => update(&subject(bundle)?, spec::part(&resources, "the update")?)?,
        Job::Release => teardown::release(&bundle)?,
        Job::Delete => teardown::delete(&bundle)?,
    }
    Ok((Done::default(), None))
}

/// A container that has been created. Hooks expect its bundle as their working directory.
pub(super) fn subject(bundle: Bundle) -> Result<Subject> {
    let record =
        bundle.read_record()?.ok_or_else(|| Kind::NotFound.because("the container is gone"))?;
    std::env::set_current_dir(bundle.dir())?;
    let spec = spec::reread(&bundle.read_spec()?)?;
    let cgroup = Layout::detect()?.cgroup(record.cgroup.clone());
    Ok(Subject { bundle, record, spec, cgroup })
}

fn exec_process(json: &str, terminal: bool, size: Option<Size>) -> Result<Process> {
    let mut process: Process = spec::part(json, "the exec's process")?;
    process.set_terminal(Some(terminal));
    if let Some(Size { rows, columns }) = size {
        process.set_console_size(Some(BoxBuilder::default().height(rows).width(columns).build()?));
    }
    Ok(process)
}

/// Engines resend whole blocks, so whatever repeats the present state changes nothing.
fn update(subject: &Subject, mut resources: LinuxResources) -> Result<()> {
    let created_with = subject.spec.linux().as_ref().and_then(|linux| linux.resources().as_ref());
    let devices = resources.devices().as_ref().filter(|rules| !rules.is_empty());
    if devices.is_some() && devices != created_with.and_then(|old| old.devices().as_ref()) {
        return Err(unsupported("changing a running container's device rules").into());
    }
    if let Some(cpu) = resources.cpu_mut() {
        let cpus = cpu.cpus().as_deref().unwrap_or_default().parse::<CpuSet>();
        let cpus =
            cpus.map_err(|error| Kind::InvalidArgument.because(format_args!("cpu.cpus: {error}")))?;
        if !cpus.is_empty() {
            let node = Node::lock(&subject.record.state_dir, subject.cgroup.layout())?;
            berth_hooks::repin(&node, &subject.cgroup, subject.bundle.dir(), cpus)?;
        }
        let period = cpu.period().filter(|&period| period > 0);
        let period = period.or_else(|| controls(&subject.cgroup).cpu_period());
        if let Some(own) = &subject.record.reserved
            && berth_hooks::quota_is_redundant(cpu.quota(), period, own)
        {
            cpu.set_quota(Some(-1));
        }
    }
    controls(&subject.cgroup).apply(&resources)
}

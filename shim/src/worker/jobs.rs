//! The worker's side: one order in, one answer out.

use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result, ensure};
use berth_config::ExecOom;
use nix::sys::signal::SigSet;
use oci_spec::runtime::Process;
use rustix::event::PollFlags;
use rustix::process::{DumpableBehavior, Resource, Rlimit, Signal, getrlimit, setrlimit};
use serde_json::{Value, json};

use super::{Done, Job, Order, create, teardown, update};
use crate::cgroup::{self, controls};
use crate::channel::Channel;
use crate::engine::{self, Init, Parked, Subject};
use crate::fault::Fault;
use crate::ready::peek;
use crate::stdio::{ChildEnds, WindowSize};
use crate::{logger, spec, sys};

/// The whole life of a worker.
pub fn serve() -> Result<()> {
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    // If the server dies, containerd starts cleaning up at once, and nothing may be built behind it.
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    rustix::thread::set_name(c"berth-worker")?;
    SigSet::empty().thread_set_mask()?;
    // Hooks must not inherit what containerd did. Before Linux 5.11 this fails, and runc sees to it.
    let _ = sys::close_all_on_exec();
    let channel = Channel::from(rustix::io::fcntl_dupfd_cloexec(std::io::stdin(), 3)?);
    rustix::stdio::dup2_stdin(std::io::stdout())?;
    let (order, fds) = channel.receive::<Order>()?.context("no order came")?;
    ensure!(peek(&channel, PollFlags::IN)?.is_empty(), "the server died before this worker began");
    // containerd names a bundle after its container.
    logger::init(
        order.debug,
        &order.bundle.dir().file_name().unwrap_or_default().to_string_lossy(),
    );
    setrlimit(
        Resource::Nofile,
        Rlimit { current: order.open_files, ..getrlimit(Resource::Nofile) },
    )?;

    match work(order, fds) {
        Ok((done, None)) => channel.send(&Ok::<_, Fault>(done), &[])?,
        Ok((done, Some(Parked { pid, gate, terminal }))) => {
            let fds: Vec<_> = gate.iter().chain(&terminal).map(AsFd::as_fd).collect();
            channel.send(
                &Ok::<_, Fault>(Done { pid: Some(pid), has_gate: gate.is_some(), ..done }),
                &fds,
            )?;
        }
        Err(error) => channel.send(&Err::<Done, _>(Fault::from(error)), &[])?,
    }
    Ok(())
}

fn work(order: Order, fds: Vec<OwnedFd>) -> Result<(Done, Option<Parked>)> {
    let Order { bundle, job, streams, mask, .. } = order;
    let mut fds = fds.into_iter();
    let streams: ChildEnds = streams.map(|present| present.then(|| fds.next()).flatten());
    match job {
        Job::Create(request) => {
            let (created, parked) = create::create(bundle, *request, streams, &mask)?;
            return Ok((Done { created: Some(created), ..Done::default() }, Some(parked)));
        }
        Job::Exec { init, process, terminal, size } => {
            let init = Init { pid: init, pidfd: fds.next().context("no pidfd came")? };
            let subject = Subject::load(bundle)?;
            let process = exec_process(&subject, &process, terminal, size, &streams)?;
            let parked = engine::of(&subject.record).exec(&subject, init, &process, streams)?;
            return Ok((Done::default(), Some(parked)));
        }
        Job::Start { init } => {
            let subject = Subject::load(bundle)?;
            engine::of(&subject.record).start(&subject, init)?;
        }
        Job::Checkpoint(checkpoint) => {
            let subject = Subject::load(bundle)?;
            engine::of(&subject.record).checkpoint(&subject, &checkpoint)?;
        }
        Job::Signal(signal) => cgroup::signal_all(&Subject::load(bundle)?.cgroup, signal)?,
        Job::SetFrozen(frozen) => controls(&Subject::load(bundle)?.cgroup).set_frozen(frozen)?,
        Job::Update(resources) => update::update(Subject::load(bundle)?, &resources)?,
        Job::Release => teardown::release(&bundle)?,
        Job::Delete => teardown::delete(&bundle)?,
    }
    Ok((Done::default(), None))
}

/// The engine's process, with what berth adds to every exec.
fn exec_process(
    subject: &Subject,
    text: &str,
    terminal: bool,
    size: Option<WindowSize>,
    pipes: &ChildEnds,
) -> Result<Value> {
    let mut process = Value::from(spec::parse::<Process>(text.as_bytes())?);
    let reading = spec::read::<Process>(&process)?;
    // A runtime judges for itself what berth does not understand.
    let typed = match subject.record.runtime {
        Some(_) => reading.typed,
        None => reading.accept(subject.record.native_only)?,
    };
    engine::check_process(&typed)?;
    engine::give_pipes(pipes, &subject.spec, &typed, subject.record.io_owner)?;
    process["terminal"] = terminal.into();
    if let Some(WindowSize { rows, columns }) = size {
        process["consoleSize"] = json!({"height": rows, "width": columns});
    }
    if let Some(cpus) = &subject.record.reserved {
        berth_hooks::export_cpus(&mut process["env"], cpus);
    }
    let containers = subject.spec.process().as_ref().and_then(Process::oom_score_adj);
    match subject.record.exec_oom {
        ExecOom::First => process["oomScoreAdj"] = 1000.into(),
        ExecOom::Equal if process["oomScoreAdj"].is_null() => {
            process["oomScoreAdj"] = containers.into()
        }
        ExecOom::Equal => {}
    }
    Ok(process)
}

//! The worker's side: one request in, one response out.

use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result, ensure};
use berth_engine::{Container, CreatedProcess, StdioFds};
use berth_ledger::detached;
use berth_sys::failpoint::reach as failpoint;
use berth_sys::poll::peek;
use berth_sys::{Channel, logger, process};
use nix::sys::signal::SigSet;
use rustix::event::PollFlags;
use rustix::process::{DumpableBehavior, Resource, Rlimit, Signal, getrlimit, setrlimit};

use super::job::{Job, Request, Response};
use super::{create, delete, exec, resize, update};
use crate::status::Status;

/// So that an answer fits in the socket, and the server never waits for a part of one.
const MAX_MESSAGE_CHARS: usize = 16 << 10;

/// The whole life of a worker.
pub fn serve() -> Result<()> {
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    // If the server dies, containerd starts cleaning up at once, and this process must not create
    // anything after that.
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    rustix::thread::set_name(c"berth-worker")?;
    SigSet::empty().thread_set_mask()?;
    // Hooks must not inherit containerd's descriptors. Before Linux 5.11 this fails, but there the
    // container is delegated, and runc closes them.
    let _ = process::close_all_on_exec();
    let channel = Channel::from(rustix::io::fcntl_dupfd_cloexec(std::io::stdin(), 3)?);
    rustix::stdio::dup2_stdin(std::io::stdout())?;
    // A worker that was started ahead may get no job.
    let Some((request, fds)) = channel.receive::<Request>()? else { return Ok(()) };
    ensure!(peek(&channel, PollFlags::IN)?.is_empty(), "the server died before this worker began");
    // containerd names a bundle after its container.
    logger::init_for_shim(
        request.debug,
        &request.bundle.dir().file_name().unwrap_or_default().to_string_lossy(),
    );
    setrlimit(
        Resource::Nofile,
        Rlimit { current: request.open_files, ..getrlimit(Resource::Nofile) },
    )?;

    let result = run(request, fds);
    // Once it has the answer, the server may exit, and this process with it. After a create it will
    // not, so there the answer comes first.
    if !matches!(result, Ok((_, Some(_)))) {
        detached::start_needed();
    }
    match result {
        Ok((response, None)) => channel.send(&Ok::<_, Status>(response), &[])?,
        Ok((response, Some(CreatedProcess { pid, start_socket, terminal, .. }))) => {
            let fds: Vec<_> = start_socket.iter().chain(&terminal).map(AsFd::as_fd).collect();
            channel.send(
                &Ok::<_, Status>(Response {
                    pid: Some(pid),
                    has_start_socket: start_socket.is_some(),
                    ..response
                }),
                &fds,
            )?;
            failpoint("launch.exit")?;
        }
        Err(error) => {
            let mut status = Status::from(error);
            status.message = status.message.chars().take(MAX_MESSAGE_CHARS).collect();
            channel.send(&Err::<Response, _>(status), &[])?
        }
    }
    detached::start_needed();
    Ok(())
}

fn run(request: Request, fds: Vec<OwnedFd>) -> Result<(Response, Option<CreatedProcess>)> {
    let Request { bundle, job, streams, affinity, .. } = request;
    let mut fds = fds.into_iter();
    let stdio: StdioFds = streams.map(|present| present.then(|| fds.next()).flatten());
    match job {
        Job::Create(request) => {
            let (created, init) = create::create(bundle, &request, stdio, &affinity)?;
            return Ok((Response { created: Some(created), ..Response::default() }, Some(init)));
        }
        Job::Exec(request) => {
            let init = fds.next().context("the request has no pidfd")?;
            // After a fork, freeing it would cost a page fault for each of its pages.
            let container = ManuallyDrop::new(Container::load_for_exec(bundle)?);
            let process = exec::exec(&container, &request, init, stdio)?;
            return Ok((Response::default(), Some(process)));
        }
        Job::Start { init } => {
            let container = Container::load(bundle)?;
            failpoint("start.engine")?;
            berth_engine::of(&container.record).start(&container, init)?;
        }
        Job::Checkpoint(checkpoint) => {
            let container = Container::load(bundle)?;
            berth_engine::of(&container.record).checkpoint(&container, &checkpoint)?;
        }
        Job::Signal(signal) => Container::load(bundle)?.cgroup.signal_all(signal)?,
        Job::Freeze => Container::load(bundle)?.cgroup.freeze()?,
        Job::Thaw => Container::load(bundle)?.cgroup.thaw()?,
        Job::Update(source, resources) => {
            update::update(Container::load(bundle)?, &source, &resources)?
        }
        Job::Resize(source, keys) => resize::resize(Container::load(bundle)?, &source, &keys)?,
        Job::FollowClaim => resize::follow_claim(Container::load(bundle)?, false)?,
        Job::Release => delete::release(&bundle)?,
        Job::Delete => delete::delete(&bundle)?,
    }
    Ok((Response::default(), None))
}

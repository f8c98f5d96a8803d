//! The server's side of a worker.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::rc::Rc;

use anyhow::{Context, Result, bail};
use berth_config::CpuSet;
use berth_hooks::affinity;
use rustix::event::PollFlags;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::Interest;

use super::{ACTION, Created, Done, Job, Order, seal};
use crate::bundle::Bundle;
use crate::channel::Channel;
use crate::fault::Fault;
use crate::ready::{peek, ready};
use crate::reaper::{Child, Reaper};
use crate::stdio::ChildEnds;
use crate::{BINARY, logger};

/// Starts workers.
pub struct Workers {
    reaper: Rc<Reaper>,
    /// `None` where each worker needs a copy instead, which is too large to keep.
    executable: Option<OwnedFd>,
    open_files: Option<u64>,
    mask: CpuSet,
}

/// A process that a worker has parked.
pub struct Launched {
    pub child: Child,
    pub gate: Option<OwnedFd>,
    pub terminal: Option<OwnedFd>,
    pub created: Option<Created>,
}

impl Workers {
    /// `socket_dir` is only needed as a directory that exists and is not the executable's.
    pub fn new(reaper: Rc<Reaper>, socket_dir: &Path) -> Self {
        let executable = seal::overlay(socket_dir).inspect_err(|error| {
            log::info!("workers will run from copies in memory: overlay: {error:#}")
        });
        // A pod's execs can need more descriptors than the usual 1,024. Containers inherit their
        // limit from workers, which go back to the old one.
        let limit = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
        let mask = affinity::get(0).unwrap_or_else(|_| CpuSet::every());
        Self { reaper, executable: executable.ok(), open_files: limit.current, mask }
    }

    /// Runs a job that launches nothing.
    pub async fn run(&self, bundle: &Bundle, job: Job) -> Result<()> {
        self.call(bundle, job, ChildEnds::default(), None, std::future::pending()).await.map(drop)
    }

    /// Runs a job that parks a process. If `cancelled` comes first, the worker and all that it
    /// has started are killed, and it has stopped by the time this returns.
    pub async fn launch(
        &self,
        bundle: &Bundle,
        job: Job,
        streams: ChildEnds,
        init: Option<OwnedFd>,
        cancelled: impl Future<Output = Fault>,
    ) -> Result<Launched> {
        // The process can die, and be reaped, before the worker has told us its pid.
        let window = self.reaper.watch_for_strangers();
        let (done, fds) = self.call(bundle, job, streams, init, cancelled).await?;
        let mut fds = fds.into_iter();
        let pid = done.pid.context("the worker launched nothing")?;
        let gate = done.has_gate.then(|| fds.next()).flatten();
        Ok(Launched { child: window.adopt(pid), gate, terminal: fds.next(), created: done.created })
    }

    async fn call(
        &self,
        bundle: &Bundle,
        job: Job,
        streams: ChildEnds,
        init: Option<OwnedFd>,
        cancelled: impl Future<Output = Fault>,
    ) -> Result<(Done, Vec<OwnedFd>)> {
        let (worker, channel) = self.spawn().context("start a worker")?;
        let order = Order {
            bundle: bundle.clone(),
            debug: logger::is_debug(),
            open_files: self.open_files,
            mask: self.mask.clone(),
            job,
            streams: streams.each_ref().map(Option::is_some),
        };
        let fds: Vec<BorrowedFd<'_>> =
            streams.iter().chain([&init]).flatten().map(AsFd::as_fd).collect();
        // The worker reads its order first and writes its answer last, so neither keeps us waiting.
        channel.send(&order, &fds).context("send to the worker")?;
        drop((order, streams, init));

        tokio::select! {
            biased;
            answered = ready(&channel, Interest::READABLE) => answered?,
            fault = cancelled => {
                // Once it has answered it may exit, and what it launched is no longer below it.
                let _ = worker.signal(libc::SIGSTOP as u32);
                if peek(&channel, PollFlags::IN).is_ok_and(|now| now.contains(PollFlags::IN)) {
                    let _ = worker.signal(libc::SIGCONT as u32);
                } else {
                    worker.kill_tree();
                    worker.exit().await;
                    return Err(fault.into());
                }
            }
        }
        match channel.receive::<Result<Done, Fault>>().context("hear from the worker")? {
            Some((answer, fds)) => Ok((answer?, fds)),
            None => bail!("the worker died with status {}", worker.exit().await.status),
        }
    }

    fn spawn(&self) -> Result<(Child, Channel)> {
        let copy;
        let executable = match &self.executable {
            Some(executable) => executable,
            None => {
                copy = seal::copy()?;
                &copy
            }
        };
        let (ours, theirs) = Channel::pair()?;
        #[allow(clippy::zombie_processes, reason = "the reaper waits for every child")]
        let child = Command::new(format!("/proc/self/fd/{}", executable.as_raw_fd()))
            .arg0(BINARY)
            .arg(ACTION)
            // Capturing a backtrace reads files, which a confined process must not try.
            .env_remove("RUST_BACKTRACE")
            .env_remove("RUST_LIB_BACKTRACE")
            .stdin(OwnedFd::from(theirs))
            .process_group(0)
            .spawn()?;
        Ok((self.reaper.adopt(child.id()), ours))
    }
}

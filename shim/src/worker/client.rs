//! The server's side of a worker.

use std::cell::RefCell;
use std::io::ErrorKind;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use berth_config::CpuSet;
use berth_config::names::SHIM_BINARY;
use berth_engine::Bundle;
use berth_io::{ChildFds, StreamFd, blocking, ready};
use berth_sys::poll::peek;
use berth_sys::process::SIGKILL;
use berth_sys::{Channel, affinity, logger};
use rustix::event::PollFlags;
use rustix::net::{Shutdown, shutdown};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::Interest;
use tokio::sync::oneshot;
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::job::{ACTION, Created, Job, Request, Response};
use super::jobs::RunningJob;
use super::seal;
use crate::reaper::{Child, Reaper};
use crate::status::Status;

/// How long a worker that has been killed is waited for.
const KILL_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a worker that was started ahead waits for a job.
const SPARE_TIMEOUT: Duration = Duration::from_secs(1);

/// Starts workers.
pub struct Workers {
    reaper: Rc<Reaper>,
    /// `None` where each worker needs a copy instead, which is too large to keep.
    executable: Option<OwnedFd>,
    open_files: Option<u64>,
    affinity: CpuSet,
    spare: RefCell<Option<Spare>>,
}

/// A worker that has no job yet.
struct Spare {
    worker: (Child, Channel),
    _in_use: oneshot::Sender<()>,
}

/// A process that a worker has created.
pub struct Launched {
    pub child: Child,
    /// The worker, if the process will be its child until it exits.
    pub parent: Option<Child>,
    pub start_socket: Option<OwnedFd>,
    pub terminal: Option<StreamFd>,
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
        let affinity = affinity::get(0).unwrap_or_else(|_| CpuSet::every());
        let (executable, spare) = (executable.ok(), RefCell::default());
        Self { reaper, executable, open_files: limit.current, affinity, spare }
    }

    /// Starts a worker for a job that containerd is about to ask for, so that its `execve` is over by
    /// then. Returns when it has a job, or has waited long enough.
    pub async fn start_spare(&self) {
        if self.executable.is_none() || self.spare.borrow().is_some() {
            return;
        }
        // The job will try again, and report the error.
        let Ok(worker) = self.spawn() else { return };
        let (_in_use, taken) = oneshot::channel();
        self.spare.replace(Some(Spare { worker, _in_use }));
        if timeout(SPARE_TIMEOUT, taken).await.is_err()
            && let Some(Spare { worker: (child, _), .. }) = self.spare.take()
        {
            let _ = child.signal(SIGKILL);
        }
    }

    /// Runs a job that creates no process.
    pub async fn run(&self, bundle: &Bundle, job: Job, running: RunningJob) -> Result<()> {
        let cancelled = std::future::pending();
        self.call(bundle, job, &running, ChildFds::default(), None, cancelled).await.map(drop)
    }

    /// Runs a job that creates a process. If `cancelled` comes first, the worker and all that it
    /// has started are killed, and it has stopped by the time this returns.
    pub async fn launch(
        &self,
        bundle: &Bundle,
        job: Job,
        running: RunningJob,
        streams: ChildFds,
        init: Option<OwnedFd>,
        cancelled: impl Future<Output = Status>,
    ) -> Result<Launched> {
        // The process can die, and be reaped, before the worker has told us its pid.
        let early_exits = self.reaper.buffer_unknown_exits();
        let (response, fds, worker) =
            self.call(bundle, job, &running, streams, init, cancelled).await?;
        spawn_local(running.until_exit(worker.clone()));
        let mut fds = fds.into_iter();
        let pid = response.pid.context("the worker created no process")?;
        let start_socket = response.has_start_socket.then(|| fds.next()).flatten();
        let child = early_exits.adopt(pid);
        Ok(Launched {
            parent: child.has_another_parent().then_some(worker),
            child,
            start_socket,
            terminal: fds.next().map(StreamFd::from),
            created: response.created,
        })
    }

    async fn call(
        &self,
        bundle: &Bundle,
        job: Job,
        running: &RunningJob,
        streams: ChildFds,
        init: Option<OwnedFd>,
        cancelled: impl Future<Output = Status>,
    ) -> Result<(Response, Vec<OwnedFd>, Child)> {
        let spare = self.spare.take().map(|it| it.worker).filter(|(it, _)| !it.is_reaped());
        let (worker, channel) = spare.map_or_else(|| self.spawn(), Ok).context("start a worker")?;
        let request = Request {
            bundle: bundle.clone(),
            debug: logger::is_debug(),
            open_files: self.open_files,
            affinity: self.affinity.clone(),
            job,
            streams: streams.each_ref().map(Option::is_some),
        };
        // A long request does not fit in the socket, and the worker may be stopped before it reads.
        let channel = Arc::new(channel);
        let sender = Arc::clone(&channel);
        let sending = blocking::run(move || {
            let streams = streams.iter().flatten().map(AsFd::as_fd);
            let fds = Vec::from_iter(streams.chain(init.as_ref().map(AsFd::as_fd)));
            sender.send(&request, &fds).inspect_err(|_| _ = shutdown(&sender, Shutdown::Both))
        });
        let cancelled = async {
            tokio::select! {
                status = cancelled => status,
                status = running.overdue(&worker) => status,
            }
        };

        // The answer always fits, and is sent by one call.
        tokio::select! {
            biased;
            answered = ready(&channel, Interest::READABLE) => answered?,
            status = cancelled => {
                // Once it has answered it may exit, and what it launched is no longer below it.
                let _ = worker.signal(libc::SIGSTOP as u32);
                if peek(&channel, PollFlags::IN).is_ok_and(|now| now.contains(PollFlags::IN)) {
                    let _ = worker.signal(libc::SIGCONT as u32);
                } else {
                    worker.kill_tree();
                    let _ = timeout(KILL_TIMEOUT, worker.exit()).await;
                    return Err(status.into());
                }
            }
        }
        match channel.receive::<Result<Response, Status>>().context("receive from the worker")? {
            Some((answer, fds)) => Ok((answer?, fds, worker)),
            None => {
                let _ = worker.signal(SIGKILL);
                let status = worker.exit().await.status;
                match sending.await {
                    Err(error) if error.kind() != ErrorKind::BrokenPipe => {
                        Err(error).context("send to the worker")
                    }
                    _ => bail!("the worker died with status {status}"),
                }
            }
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
            .arg0(SHIM_BINARY)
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

//! One process of a container: init, or an exec.

use std::cell::{Cell, OnceCell, RefCell};

use anyhow::{Context, Result, bail};
use berth_io::{Endpoints, StreamCounters, Streams, WindowSize, ready};
use berth_sys::Channel;
use berth_sys::process::SIGKILL;
use rustix::io::Errno;
use tokio::io::Interest;
use tokio::sync::watch;

use super::phase::{Event, Phase};
use crate::exit::Exit;
use crate::reaper::{Child, ExitInfo};
use crate::status::{Code, Status};
use crate::worker::Launched;

const MAX_REASON_BYTES: usize = 8 << 10;

pub struct Process {
    /// The exec's id, or for init the container's.
    pub id: String,
    pub endpoints: Endpoints,
    phase: watch::Sender<Phase>,
    /// The JSON of an exec's OCI process, until it starts.
    definition: RefCell<String>,
    live: OnceCell<Live>,
    start_socket: RefCell<Option<Channel>>,
    /// Requests that came before the process did.
    early_size: Cell<Option<WindowSize>>,
    early_close: Cell<bool>,
}

struct Live {
    child: Child,
    /// The worker that was its parent when it was launched.
    parent: Option<Child>,
    streams: Streams,
}

impl Process {
    pub fn new(id: String, endpoints: Endpoints, definition: String) -> Self {
        Self {
            id,
            endpoints,
            phase: watch::Sender::new(Phase::Created),
            definition: RefCell::new(definition),
            live: OnceCell::new(),
            start_socket: RefCell::default(),
            early_size: Cell::default(),
            early_close: Cell::default(),
        }
    }

    pub fn phase(&self) -> Phase {
        *self.phase.borrow()
    }

    /// 0 for an exec that has not been started.
    pub fn pid(&self) -> u32 {
        self.child().map_or(0, Child::pid)
    }

    /// Returns once the exit has been published.
    pub async fn wait(&self) -> Exit {
        loop {
            if let Some(exit) = self.until(|phase| phase.exit().is_some()).await.exit() {
                return exit;
            }
        }
    }

    pub async fn resize(&self, size: WindowSize) -> Result<()> {
        match self.live.get() {
            Some(live) => live.streams.resize(size).await?,
            None => self.early_size.set(Some(size)),
        }
        Ok(())
    }

    pub fn close_stdin(&self) {
        self.early_close.set(true);
        self.live.get().inspect(|live| live.streams.close_stdin());
    }

    /// A process that is only waiting for its exit to be published takes the signal like a zombie,
    /// so that clients go on to wait rather than to delete.
    pub(super) fn signal(&self, signal: u32) -> Result<(), Status> {
        let live = match (self.phase(), self.live.get()) {
            (Phase::Stopped(_), _) => {
                return Err(Status::new(Code::NotFound, "process already finished"));
            }
            (phase, None) => return Err(phase.refusal("signal")),
            (_, Some(live)) => live,
        };
        if signal == SIGKILL {
            live.streams.note_killed();
        }
        Ok(live.child.signal(signal).with_context(|| format!("send signal {signal}"))?)
    }

    pub(super) fn child(&self) -> Option<&Child> {
        self.live.get().map(|live| &live.child)
    }

    pub(super) fn advance(&self, event: Event) -> Result<(), Status> {
        self.phase.send_replace(self.phase().next(event)?);
        Ok(())
    }

    pub(super) async fn until(&self, holds: impl Fn(Phase) -> bool) -> Phase {
        let mut phases = self.phase.subscribe();
        let reached = phases.wait_for(|&phase| holds(phase)).await.map(|phase| *phase);
        reached.unwrap_or_else(|_| self.phase())
    }

    /// What an exec is to be launched with.
    pub(super) fn take_definition(&self) -> (String, Option<WindowSize>) {
        (self.definition.take(), self.early_size.take())
    }

    /// Takes over a process that a worker has created. On failure its start socket, if it has one, closes.
    pub(super) async fn attach(&self, launched: Launched, streams: Streams) -> Result<()> {
        while let Some(size) = self.early_size.take() {
            streams.resize(size).await?;
        }
        if self.early_close.get() {
            streams.close_stdin();
        }
        launched
            .start_socket
            .iter()
            .try_for_each(|start_socket| rustix::io::ioctl_fionbio(start_socket, true))?;
        self.start_socket.replace(launched.start_socket.map(Channel::from));
        self.live.get_or_init(|| Live { child: launched.child, parent: launched.parent, streams });
        Ok(())
    }

    /// Starts a process that waits at its start socket, and returns once it runs its program.
    pub(super) async fn start(&self) -> Result<()> {
        // The worker's exit would send its signal to a program that has used `PR_SET_PDEATHSIG`.
        if let Some(worker) = self.live.get().and_then(|live| live.parent.as_ref()) {
            worker.exit().await;
        }
        let Some(start_socket) = self.start_socket.take() else { return Ok(()) };
        start_socket.sync().ok().context("the process died before it was started")?;
        let mut reason = Vec::new();
        while reason.len() < MAX_REASON_BYTES {
            ready(&start_socket, Interest::READABLE).await?;
            let mut chunk = [0; 512];
            match rustix::io::read(&start_socket, &mut chunk) {
                Ok(0) | Err(Errno::CONNRESET) => break,
                Ok(count) => reason.extend(&chunk[..count]),
                Err(Errno::AGAIN) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
        if !reason.is_empty() {
            bail!("{}", String::from_utf8_lossy(&reason).replace(char::is_control, " "));
        }
        Ok(())
    }

    /// Makes a process that has not been started exit, if `signal` would kill `runc init` in the same
    /// state. It has no handlers, and the kernel drops such signals for the init of a PID namespace
    /// (pid_namespaces(7)).
    pub(super) fn exit_if_unstarted(&self, signal: u32) {
        let fatal = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGABRT, libc::SIGTERM];
        if let Some(start_socket) =
            self.start_socket.borrow().as_ref().filter(|_| fatal.contains(&(signal as i32)))
        {
            let _ = rustix::net::shutdown(start_socket, rustix::net::Shutdown::Write);
        }
    }

    /// Returns when the process has died and its start, if under way, has been published.
    pub(super) async fn exited(&self) -> Result<ExitInfo> {
        let info = self.child().context("the process was never launched")?.exit_info().await;
        self.until(|phase| phase != Phase::Starting).await;
        self.start_socket.take();
        self.advance(Event::Exited(info.exit))?;
        Ok(info)
    }

    pub(super) fn counters(&self) -> [Option<StreamCounters>; 2] {
        self.live.get().map(|live| live.streams.counters()).unwrap_or_default()
    }

    pub(super) async fn close_streams(&self) {
        if let Some(live) = self.live.get() {
            live.streams.close().await;
        }
    }

    pub(super) async fn drain_output(&self, reader_is_away: impl Fn() -> bool) {
        if let Some(live) = self.live.get() {
            live.streams.drain(reader_is_away).await;
        }
    }
}

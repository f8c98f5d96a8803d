//! One process of a container: init, or an exec.

use std::cell::{Cell, OnceCell, RefCell};

use anyhow::{Context, Result, bail};
use rustix::io::Errno;
use tokio::io::Interest;
use tokio::sync::watch;

use super::phase::{Event, Phase};
use crate::channel::Channel;
use crate::fault::{Fault, Kind};
use crate::ready::ready;
use crate::reaper::{Child, Death, Exit};
use crate::stdio::{Endpoints, Streams, Tally, WindowSize};
use crate::sys::SIGKILL;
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
    gate: RefCell<Option<Channel>>,
    /// Requests that came before the process did.
    early_size: Cell<Option<WindowSize>>,
    early_close: Cell<bool>,
}

struct Live {
    child: Child,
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
            gate: RefCell::default(),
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

    /// Returns once the exit has been announced.
    pub async fn wait(&self) -> Exit {
        loop {
            if let Some(exit) = self.until(|phase| phase.exit().is_some()).await.exit() {
                return exit;
            }
        }
    }

    pub fn resize(&self, size: WindowSize) -> Result<()> {
        self.early_size.set(Some(size));
        self.live.get().map_or(Ok(()), |live| live.streams.resize(size))
    }

    pub fn close_stdin(&self) {
        self.early_close.set(true);
        self.live.get().inspect(|live| live.streams.close_stdin());
    }

    /// A process that is only waiting for its exit to be announced takes the signal like a zombie,
    /// so that engines go on to wait rather than to delete.
    pub(super) fn signal(&self, signal: u32) -> Result<(), Fault> {
        let live = match (self.phase(), self.live.get()) {
            (Phase::Stopped(_), _) => {
                return Err(Kind::NotFound.because("process already finished"));
            }
            (phase, None) => return Err(phase.refuse("signal")),
            (_, Some(live)) => live,
        };
        if signal == SIGKILL {
            live.streams.hurry();
        }
        Ok(live.child.signal(signal).with_context(|| format!("send signal {signal}"))?)
    }

    pub(super) fn child(&self) -> Option<&Child> {
        self.live.get().map(|live| &live.child)
    }

    pub(super) fn advance(&self, event: Event) -> Result<(), Fault> {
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

    /// Takes over a process that a worker has parked. On failure its gate, if it has one, closes.
    pub(super) fn attach(&self, launched: Launched, streams: Streams) -> Result<()> {
        if let Some(size) = self.early_size.get() {
            streams.resize(size)?;
        }
        if self.early_close.get() {
            streams.close_stdin();
        }
        launched.gate.iter().try_for_each(|gate| rustix::io::ioctl_fionbio(gate, true))?;
        self.gate.replace(launched.gate.map(Channel::from));
        self.live.get_or_init(|| Live { child: launched.child, streams });
        Ok(())
    }

    /// Lets a process that is at a gate go, and returns once it runs its program.
    pub(super) async fn open_gate(&self) -> Result<()> {
        let Some(gate) = self.gate.take() else { return Ok(()) };
        gate.go().ok().context("the process died before it was started")?;
        let mut reason = Vec::new();
        while reason.len() < MAX_REASON_BYTES {
            ready(&gate, Interest::READABLE).await?;
            let mut chunk = [0; 512];
            match rustix::io::read(&gate, &mut chunk) {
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

    /// Has a process that waits at its gate exit, if `signal` would end one of runc's there. It has no
    /// handlers, and the kernel drops such signals for the init of a PID namespace.
    pub(super) fn end_if_unstarted(&self, signal: u32) {
        let fatal = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGABRT, libc::SIGTERM];
        if let Some(gate) = self.gate.borrow().as_ref().filter(|_| fatal.contains(&(signal as i32)))
        {
            let _ = rustix::net::shutdown(gate, rustix::net::Shutdown::Write);
        }
    }

    /// Returns when the process has died and its start, if under way, has been announced.
    pub(super) async fn death(&self) -> Result<Death> {
        let death = self.child().context("the process was never launched")?.death().await;
        self.until(|phase| phase != Phase::Starting).await;
        self.gate.take();
        self.advance(Event::Died(death.exit))?;
        Ok(death)
    }

    pub(super) fn tallies(&self) -> [Option<Tally>; 2] {
        self.live.get().map(|live| live.streams.tallies()).unwrap_or_default()
    }

    pub(super) async fn close_streams(&self) {
        if let Some(live) = self.live.get() {
            live.streams.close().await;
        }
    }

    pub(super) async fn settle_output(&self, engine_is_away: impl Fn() -> bool) {
        if let Some(live) = self.live.get() {
            live.streams.settle(engine_is_away).await;
        }
    }
}

//! The one place where children are waited for.
//!
//! Workers, inits and execs are all children of the server, and so are the orphans that it
//! inherits as a subreaper. Nobody else reaps, so a pid is not reused until the reaper has seen its
//! process exit, and signalling it is safe.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::pin::Pin;
use std::rc::{Rc, Weak};
use std::time::Duration;

use berth_io::ready;
use berth_sys::process::{self, Reaped};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::getsid;
use rustix::process::{Pid, PidfdFlags, WaitId, WaitIdOptions, waitid};
use tokio::io::Interest;
use tokio::sync::{Notify, watch};

use crate::exit::Exit;

/// Bounds the time that [`Child::kill_tree`] takes from the event loop.
const MAX_TREE: usize = 1024;

type Exits = RefCell<Vec<(u32, ExitInfo)>>;

/// What wait4(2) reports of a child.
#[derive(Debug, Clone, Copy)]
pub struct ExitInfo {
    pub exit: Exit,
    pub by_signal: bool,
    pub cpu: Duration,
    pub peak_bytes: u64,
}

pub struct Reaper {
    signals: SignalFd,
    children: RefCell<BTreeMap<u32, watch::Sender<Option<ExitInfo>>>>,
    buffers: RefCell<Vec<Weak<Exits>>>,
    terminated: Notify,
}

/// A child of the server, alive or dead.
#[derive(Clone)]
pub struct Child {
    pid: u32,
    exit: watch::Receiver<Option<ExitInfo>>,
}

/// Keeps the exits of children whose pids are not known yet, for as long as it exists.
pub struct ExitBuffer<'a> {
    reaper: &'a Reaper,
    exits: Rc<Exits>,
}

impl Reaper {
    /// Makes this process the parent of its orphaned descendants. The signals that would end it are
    /// blocked, since its containers depend on it.
    pub fn install() -> io::Result<Rc<Self>> {
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        let handled =
            SigSet::from_iter([Signal::SIGCHLD, Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]);
        handled.thread_set_mask()?;
        let signals =
            SignalFd::with_flags(&handled, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
        let (children, buffers, terminated) = Default::default();
        Ok(Rc::new(Self { signals, children, buffers, terminated }))
    }

    /// Returns once PID 1 has sent SIGTERM, as systemd does to every process before a reboot.
    pub async fn terminated_by_init(&self) {
        self.terminated.notified().await;
    }

    /// Reaps for as long as the server lives.
    pub async fn run(self: Rc<Self>) {
        loop {
            while let Ok(Some(signal)) = self.signals.read_signal() {
                if (signal.ssi_signo, signal.ssi_pid) == (Signal::SIGTERM as u32, 1) {
                    self.terminated.notify_one();
                }
            }
            while let Some(Reaped { pid, status, cpu, peak_bytes, .. }) = process::reap() {
                let code = status.code().or(status.signal().map(|signal| 128 + signal));
                let exit = Exit::now(code.unwrap_or(255) as u32);
                let by_signal = status.signal().is_some();
                self.record(pid, ExitInfo { exit, by_signal, cpu, peak_bytes });
            }
            if let Err(error) = ready(&self.signals, Interest::READABLE).await {
                // The kernel is short of memory. Exits must still be noticed.
                log::error!("wait for children: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }

    /// A child that was started since the event loop last ran.
    pub fn adopt(&self, pid: u32) -> Child {
        let (sender, exit) = watch::channel(None);
        self.children.borrow_mut().insert(pid, sender);
        Child { pid, exit }
    }

    /// For a child whose pid will be learned later.
    pub fn buffer_unknown_exits(&self) -> ExitBuffer<'_> {
        let exits = Rc::default();
        let mut buffers = self.buffers.borrow_mut();
        buffers.retain(|buffer| buffer.strong_count() > 0);
        buffers.push(Rc::downgrade(&exits));
        ExitBuffer { reaper: self, exits }
    }

    fn record(&self, pid: u32, exit: ExitInfo) {
        if let Some(child) = self.children.borrow_mut().remove(&pid) {
            child.send_replace(Some(exit));
            return;
        }
        for buffer in self.buffers.borrow().iter().filter_map(Weak::upgrade) {
            buffer.borrow_mut().push((pid, exit));
        }
    }
}

impl ExitBuffer<'_> {
    pub fn adopt(self, pid: u32) -> Child {
        match self.exits.borrow().iter().rev().find(|(exited, _)| *exited == pid) {
            Some(&(_, exit)) => Child { pid, exit: watch::channel(Some(exit)).1 },
            None => self.reaper.adopt(pid),
        }
    }
}

impl Child {
    pub fn pid(&self) -> u32 {
        self.pid
    }

    pub fn is_reaped(&self) -> bool {
        self.exit.borrow().is_some()
    }

    /// Whether it has died of something else than SIGKILL.
    pub fn has_ended_unkilled(&self) -> bool {
        self.exit.borrow().is_some_and(|it| it.exit.status != 128 + process::SIGKILL)
    }

    /// Whether it has yet to be reparented to the server.
    pub fn has_another_parent(&self) -> bool {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        self.live_pid().is_some_and(|pid| waitid(WaitId::Pid(pid), options).is_err())
    }

    /// Whether a signal has stopped it.
    pub fn is_stopped(&self) -> bool {
        let options = WaitIdOptions::STOPPED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        self.live_pid().is_some_and(|pid| matches!(waitid(WaitId::Pid(pid), options), Ok(Some(_))))
    }

    pub async fn exit(&self) -> Exit {
        self.exit_info().await.exit
    }

    pub async fn exit_info(&self) -> ExitInfo {
        let mut exit = self.exit.clone();
        match exit.wait_for(Option::is_some).await.ok().and_then(|exit| *exit) {
            Some(exit) => exit,
            None => std::future::pending().await, // The server is shutting down.
        }
    }

    /// A signal to a child that has been reaped does nothing, like one to a zombie.
    pub fn signal(&self, signal: u32) -> io::Result<()> {
        if self.is_reaped() { Ok(()) } else { process::kill(self.pid, signal) }
    }

    /// Kills the process group that this child leads.
    pub fn kill_group(&self) {
        if let Some(pid) = self.live_pid() {
            let _ = rustix::process::kill_process_group(pid, rustix::process::Signal::KILL);
        }
    }

    /// Kills this child, its group, and every process below it in whatever session. Each is stopped
    /// before its children are listed, so that it neither forks nor reaps meanwhile.
    pub fn kill_tree(&self) {
        let mut found = BTreeSet::new();
        // The children of a process that was exiting have been reparented, so there are two passes.
        for _ in (0..2).filter(|_| !self.is_reaped()) {
            let mut pending = vec![self.pid];
            while let Some(pid) = pending.pop().filter(|_| found.len() < MAX_TREE) {
                let _ = process::kill(pid, libc::SIGSTOP as u32);
                found.insert(pid);
                pending.extend(children_of(pid));
            }
        }
        found.into_iter().for_each(|pid| drop(process::kill(pid, process::SIGKILL)));
        self.kill_group();
    }

    /// Its session, unless that is the server's. It need not lead it: under crun, its parent did.
    pub fn session(&self) -> Option<u32> {
        let session =
            |pid| getsid(Some(nix::unistd::Pid::from_raw(pid))).map(|it| it.as_raw() as u32);
        let own = self.live_pid().and_then(|pid| session(pid.as_raw_pid()).ok());
        Some(own.unwrap_or(self.pid)).filter(|&own| Ok(own) != session(0))
    }

    pub fn pidfd(&self) -> io::Result<OwnedFd> {
        let pid = self.live_pid().ok_or(rustix::io::Errno::SRCH)?;
        Ok(rustix::process::pidfd_open(pid, PidfdFlags::empty())?)
    }

    fn live_pid(&self) -> Option<Pid> {
        Pid::from_raw(self.pid as i32).filter(|_| !self.is_reaped())
    }
}

impl berth_io::Reaper for Reaper {
    fn watch(&self, pid: u32) -> Rc<dyn berth_io::ChildProcess> {
        Rc::new(self.adopt(pid))
    }
}

impl berth_io::ChildProcess for Child {
    fn exit_status(&self) -> Pin<Box<dyn Future<Output = u32> + '_>> {
        Box::pin(async { self.exit().await.status })
    }

    fn signal(&self, signal: u32) -> io::Result<()> {
        Child::signal(self, signal)
    }

    fn kill_group(&self) {
        Child::kill_group(self);
    }
}

fn children_of(pid: u32) -> Vec<u32> {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let lists = threads.filter_map(|it| std::fs::read_to_string(it.path().join("children")).ok());
    Vec::from_iter(lists).join(" ").split_whitespace().filter_map(|it| it.parse().ok()).collect()
}

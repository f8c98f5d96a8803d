//! A logging program that the client has asked for, as containerd's `binary://` defines it.

use std::cell::RefCell;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::rc::{Rc, Weak};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::pipe::{PipeFlags, pipe_with};
use tokio::io::Interest;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::fifo::Fifo;
use super::target::Program;
use crate::ready::ready;
use crate::reaper::{Child, Reaper};
use crate::sys;

/// How long it has to finish by itself, and then after SIGTERM. The second is the stock shim's.
const GRACE: Duration = Duration::from_millis(250);
const TERM_TIMEOUT: Duration = Duration::from_secs(12);
const FIRST_RESTART: Duration = Duration::from_secs(1);
const SLOWEST_RESTART: Duration = Duration::from_secs(60);

/// Whose output a logger takes.
#[derive(Clone)]
pub struct Owner {
    pub reaper: Rc<Reaper>,
    pub namespace: String,
    /// The container's id, or the exec's.
    pub id: String,
    pub bundle: PathBuf,
}

/// Dropping it kills the program.
pub struct Logger {
    launcher: Rc<Launcher>,
    _keeper: JoinSet<()>,
}

struct Launcher {
    program: Program,
    owner: Owner,
    /// Each is gone once its stream has ended.
    pipes: [Weak<Fifo>; 2],
    child: RefCell<Option<Child>>,
}

impl Logger {
    /// Returns when the program is ready, with the pipes to its stdout and stderr.
    pub async fn start(program: Program, owner: Owner) -> Result<(Self, [Rc<Fifo>; 2])> {
        let pipe = || anyhow::Ok(Rc::new(Fifo::new(pipe_with(PipeFlags::CLOEXEC)?.1)?));
        let fifos = [pipe()?, pipe()?];
        let (pipes, child) = (fifos.each_ref().map(Rc::downgrade), RefCell::default());
        let launcher = Rc::new(Launcher { program, owner, pipes, child });
        let mut logger = Self { launcher: Rc::clone(&launcher), _keeper: JoinSet::new() };
        launcher.launch().await?;
        logger._keeper.spawn_local(launcher.keep_running());
        Ok((logger, fifos))
    }

    /// For a logger whose pipes have been closed.
    pub async fn stop(mut self) {
        self._keeper.abort_all();
        let Some(child) = self.launcher.child.borrow().clone() else { return };
        if timeout(GRACE, child.exit()).await.is_err() {
            let _ = child.signal(libc::SIGTERM as u32);
            if timeout(TERM_TIMEOUT, child.exit()).await.is_err() {
                log::warn!(
                    "logger {:?} is killed, having ignored SIGTERM",
                    self.launcher.program.path
                );
            }
        }
    }
}

impl Drop for Logger {
    fn drop(&mut self) {
        self.launcher.kill();
    }
}

impl Launcher {
    async fn launch(&self) -> Result<()> {
        let context = || format!("start logger {:?}", self.program.path);
        let (answer, theirs) = pipe_with(PipeFlags::CLOEXEC)?;
        self.child.replace(Some(self.spawn(theirs).with_context(context)?));
        ready(&answer, Interest::READABLE).await?;
        let has_answered = rustix::io::read(&answer, &mut [0])? > 0;
        ensure!(
            has_answered || !self.program.must_answer,
            "{}: it never said that it is ready",
            context()
        );
        Ok(())
    }

    fn spawn(&self, answer: OwnedFd) -> Result<Child> {
        let reader = |pipe: &Weak<Fifo>| match pipe.upgrade() {
            Some(fifo) => {
                fifo.reader().and_then(|fd| rustix::io::ioctl_fionbio(&fd, false).map(|()| fd))
            }
            None => pipe_with(PipeFlags::CLOEXEC).map(|(ended, _)| ended),
        };
        let Owner { reaper, namespace, id, bundle } = &self.owner;
        let mut command = Command::new(&self.program.path);
        command.args(&self.program.arguments).current_dir(bundle).process_group(0);
        command.env_clear().env("CONTAINER_ID", id).env("CONTAINER_NAMESPACE", namespace);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        let fds = [reader(&self.pipes[0])?, reader(&self.pipes[1])?, answer];
        Ok(reaper.adopt(sys::spawn_with(command, fds)?))
    }

    /// What a program that died had not read is still in the pipes, for its successor.
    async fn keep_running(self: Rc<Self>) {
        let mut pause = FIRST_RESTART;
        while let Some(child) = { self.child.borrow().clone() } {
            let status = child.exit().await.status;
            sleep(pause).await;
            if self.pipes.iter().all(|pipe| pipe.strong_count() == 0) {
                return;
            }
            log::warn!(
                "logger {:?} exited with status {status}, and is started again",
                self.program.path
            );
            if let Err(error) = self.launch().await {
                log::warn!("{error:#}");
                self.kill();
            }
            pause = SLOWEST_RESTART.min(pause * 2);
        }
    }

    fn kill(&self) {
        self.child.borrow().iter().for_each(Child::kill_group);
    }
}

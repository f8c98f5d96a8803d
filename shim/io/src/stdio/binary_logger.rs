//! A logging program named by a `binary://` URI. The protocol is that of containerd's
//! `NewBinaryIO`: descriptors 3 and 4 carry stdout and stderr, and the program closes 5 when it is
//! ready.

use std::cell::RefCell;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::rc::Rc;
use std::sync::{Arc, Weak};
use std::time::Duration;

use berth_sys::process::spawn_with;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::Signal;
use tokio::io::Interest;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::destination::LoggerProgram;
use super::fifo::Fifo;
use crate::blocking;
use crate::error::{Context, Error, Result};
use crate::ready::ready;
use crate::reaper::{ChildProcess, Reaper};
use crate::stream_fd::StreamFd;

/// How long a logger has to exit by itself before it gets SIGTERM.
const EXIT_TIMEOUT: Duration = Duration::from_millis(250);
/// How long it then has before SIGKILL. Equal to containerd's `binaryIOProcTermTimeout`.
const TERM_TIMEOUT: Duration = Duration::from_secs(12);
const FIRST_RESTART_DELAY: Duration = Duration::from_secs(1);
const MAX_RESTART_DELAY: Duration = Duration::from_secs(60);

/// What a `binary://` logger needs to know about the process whose output it receives.
#[derive(Clone)]
pub struct LoggerContext {
    reaper: Rc<dyn Reaper>,
    namespace: String,
    /// The container's id, or the exec's.
    pub(super) id: String,
    bundle: PathBuf,
}

impl LoggerContext {
    /// A logger runs in `bundle`, with `namespace` and `id` in its environment. `id` is the
    /// container's or the exec's, and also names the process in messages.
    pub fn new(reaper: Rc<dyn Reaper>, namespace: String, id: String, bundle: PathBuf) -> Self {
        Self { reaper, namespace, id, bundle }
    }
}

/// A running logger, which is restarted if it exits. Dropping this kills it.
pub struct Logger {
    launcher: Rc<Launcher>,
    supervisor: JoinSet<()>,
}

struct Launcher {
    program: LoggerProgram,
    logger_context: LoggerContext,
    /// The write ends for stdout and stderr. Each is dropped when its stream ends.
    pipes: [Weak<Fifo>; 2],
    child: RefCell<Option<Rc<dyn ChildProcess>>>,
}

impl Logger {
    /// Waits until the program is ready. Also returns the pipes for the process's stdout and
    /// stderr.
    pub async fn start(
        program: LoggerProgram,
        logger_context: LoggerContext,
    ) -> Result<(Self, [Arc<Fifo>; 2])> {
        let pipe = || Fifo::new(pipe_with(PipeFlags::CLOEXEC)?.1.into()).map(Arc::new);
        let fifos = [pipe()?, pipe()?];
        let (pipes, child) = (fifos.each_ref().map(Arc::downgrade), RefCell::default());
        let launcher = Rc::new(Launcher { program, logger_context, pipes, child });
        let mut logger = Self { launcher: Rc::clone(&launcher), supervisor: JoinSet::new() };
        launcher.launch().await?;
        logger.supervisor.spawn_local(launcher.supervise());
        Ok((logger, fifos))
    }

    /// Stops the logger. Call this after its pipes have been closed.
    pub async fn stop(mut self) {
        self.supervisor.abort_all();
        let Some(child) = self.launcher.child.borrow().clone() else { return };
        if timeout(EXIT_TIMEOUT, child.exit_status()).await.is_err() {
            let _ = child.signal(Signal::TERM.as_raw() as u32);
            if timeout(TERM_TIMEOUT, child.exit_status()).await.is_err() {
                log::warn!("logger {:?} ignored SIGTERM; killing it", self.launcher.program.path);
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
        let (ready_pipe, child_end) = pipe_with(PipeFlags::CLOEXEC)?;
        let (ready_pipe, pipes) = (StreamFd::from(ready_pipe), self.pipes.clone());
        let [stdout, stderr] = blocking::run(move || pipes.map(open_reader)).await;
        let spawn = || self.spawn([stdout?, stderr?, child_end.into()]);
        self.child.replace(Some(spawn().with_context(context)?));
        ready(&ready_pipe, Interest::READABLE).await?;
        let has_signalled =
            blocking::run(move || rustix::io::read(ready_pipe, &mut [0])).await? > 0;
        if !has_signalled && self.program.must_signal_ready {
            return Err(Error::other(format_args!(
                "{}: it never said that it is ready",
                context()
            )));
        }
        Ok(())
    }

    fn spawn(&self, fds: [StreamFd; 3]) -> io::Result<Rc<dyn ChildProcess>> {
        let LoggerContext { reaper, namespace, id, bundle } = &self.logger_context;
        let mut command = Command::new(&self.program.path);
        command.args(&self.program.arguments).current_dir(bundle).process_group(0);
        command.env_clear().env("CONTAINER_ID", id).env("CONTAINER_NAMESPACE", namespace);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        // `spawn_with` closes what it is given, which must not be the last descriptors.
        let [stdout, stderr, ready_pipe] = fds.each_ref().map(|fd| fd.as_fd().try_clone_to_owned());
        Ok(reaper.watch(spawn_with(command, [stdout?, stderr?, ready_pipe?])?))
    }

    /// Restarts the program whenever it exits, with exponential backoff. Output that it had not
    /// read stays in the pipes for the next instance.
    async fn supervise(self: Rc<Self>) {
        let mut pause = FIRST_RESTART_DELAY;
        while let Some(child) = { self.child.borrow().clone() } {
            let status = child.exit_status().await;
            sleep(pause).await;
            if self.pipes.iter().all(|pipe| pipe.strong_count() == 0) {
                return;
            }
            log::warn!(
                "logger {:?} exited with status {status}, and is started again",
                self.program.path
            );
            if let Err(error) = self.launch().await {
                log::warn!("{}", berth_sys::describe(&error));
                self.kill();
            }
            pause = MAX_RESTART_DELAY.min(pause * 2);
        }
    }

    fn kill(&self) {
        self.child.borrow().iter().for_each(|child| child.kill_group());
    }
}

/// A blocking read end of `pipe`, or one that is at its end if that stream has ended.
fn open_reader(pipe: Weak<Fifo>) -> io::Result<StreamFd> {
    let Some(fifo) = pipe.upgrade() else { return Ok(pipe_with(PipeFlags::CLOEXEC)?.0.into()) };
    let reader = fifo.reader()?;
    rustix::io::ioctl_fionbio(&reader, false)?;
    Ok(reader)
}

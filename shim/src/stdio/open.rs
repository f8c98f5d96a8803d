//! Opening the engine's side of a process's streams, before the process exists.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result};
use rustix::fs::{Mode, OFlags};
use rustix::pipe::{PipeFlags, pipe_with};

use super::fifo::{Fifo, open_reader};
use super::input::EngineInput;
use super::logger::{Logger, Owner};
use super::source::is_fifo;
use super::target::Target;
use super::{ChildEnds, disk};

/// Where the engine wants a process's streams. An empty one is not wanted.
#[derive(Debug, Clone)]
pub struct Endpoints {
    pub stdin: String,
    pub stdout: String,
    pub stderr: String,
    pub terminal: bool,
}

/// Streams that are open, for a process that does not exist yet.
pub struct Opened {
    pub(super) stdin: Option<EngineInput>,
    /// Our ends of the process's pipes.
    pub(super) pipes: ChildEnds,
    /// Of stdout and stderr.
    pub(super) sinks: [Option<Sink>; 2],
    pub(super) logger: Option<Logger>,
    /// The process's, for messages.
    pub(super) id: String,
}

/// Where the engine takes an output.
pub(super) enum Sink {
    Fifo(Rc<Fifo>),
    File { file: File, name: String },
}

impl Endpoints {
    /// Whether the engine wants stdout and stderr. A logger always gets both. Fails on a target
    /// that could never be opened.
    pub fn outputs(&self) -> Result<[bool; 2]> {
        Ok(self.targets()?.map(|target| target != Target::Nowhere))
    }

    /// Opens the engine's side, without waiting for the engine to open its own. The process gets a
    /// pipe for each of `outputs`, unless it has a terminal.
    pub async fn open(&self, outputs: [bool; 2], owner: Owner) -> Result<(Opened, ChildEnds)> {
        let stdin = Some(&self.stdin).filter(|path| !path.is_empty());
        let stdin = stdin
            .map(|path| EngineInput::open(path).with_context(|| format!("open stdin {path:?}")));
        let (stdin, id) = (stdin.transpose()?, owner.id.clone());
        let (mut sinks, logger) = match self.targets()? {
            [Target::Logger(program), _] => {
                let (logger, fifos) = Logger::start(program, owner).await?;
                (fifos.map(|fifo| Some(Sink::Fifo(fifo))), Some(logger))
            }
            [stdout, _] if self.terminal => ([Sink::open(stdout).await?, None], None),
            [stdout @ Target::File(_), stderr] if stderr == stdout => {
                let sink = Sink::open(stdout).await?;
                ([sink.as_ref().map(Sink::duplicate).transpose()?, sink], None)
            }
            [stdout, stderr] => ([Sink::open(stdout).await?, Sink::open(stderr).await?], None),
        };
        let (mut pipes, mut child) = (ChildEnds::default(), ChildEnds::default());
        if self.terminal {
            sinks[1] = None;
        }
        let wanted = [stdin.is_some(), outputs[0], outputs[1]];
        for at in (0..3).filter(|&at| wanted[at] && !self.terminal) {
            let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
            let (ours, theirs) = if at == 0 { (writer, reader) } else { (reader, writer) };
            (pipes[at], child[at]) = (Some(ours), Some(theirs));
        }
        Ok((Opened { stdin, pipes, sinks, logger, id }, child))
    }

    fn targets(&self) -> Result<[Target; 2]> {
        match [Target::parse(&self.stdout)?, Target::parse(&self.stderr)?] {
            [logger @ Target::Logger(_), _] => Ok([logger.clone(), logger]),
            [_, Target::Logger(_)] => {
                Err(crate::fault::unsupported("a logger for stderr alone").into())
            }
            targets => Ok(targets),
        }
    }
}

impl Sink {
    fn duplicate(&self) -> std::io::Result<Self> {
        Ok(match self {
            Self::Fifo(fifo) => Self::Fifo(Rc::new(fifo.duplicate()?)),
            Self::File { file, name } => Self::File { file: file.try_clone()?, name: name.clone() },
        })
    }

    async fn open(target: Target) -> Result<Option<Self>> {
        let (path, opened) = match target {
            Target::Nowhere | Target::Logger(_) => return Ok(None),
            Target::Path(path) => {
                // A FIFO opens for writing only while it has a reader.
                let opened =
                    open_reader(&path).and_then(|_reader| append_to(&path, OFlags::empty()));
                (path, opened.map_err(Into::into))
            }
            Target::File(path) => {
                let file = path.clone();
                let opening = disk::once(move || {
                    file.parent().map_or(Ok(()), std::fs::create_dir_all)?;
                    std::io::Result::Ok(append_to(&file, OFlags::CREATE)?)
                });
                (path, opening.await)
            }
        };
        Ok(Some(match opened.with_context(|| format!("open output {path:?}"))? {
            (fd, true) => Self::Fifo(Rc::new(Fifo::new(fd)?)),
            (fd, false) => Self::File { file: fd.into(), name: format!("{path:?}") },
        }))
    }
}

/// Also returns whether it is a FIFO.
fn append_to(path: &Path, more: OFlags) -> rustix::io::Result<(OwnedFd, bool)> {
    let flags =
        OFlags::WRONLY | OFlags::APPEND | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let fd = rustix::fs::open(path, flags | more, Mode::from(0o644))?;
    is_fifo(&fd).map(|is_fifo| (fd, is_fifo))
}

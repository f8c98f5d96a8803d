//! Opening the container manager's side of a process's streams, before the process exists.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{Mode, OFlags};
use rustix::pipe::{PipeFlags, pipe_with};

use super::binary_logger::{Logger, LoggerContext};
use super::destination::Destination;
use super::fifo::{Fifo, open_reader};
use super::input::StdinFifo;
use super::source::is_fifo;
use crate::blocking;
use crate::error::{Context, Error, Result};
use crate::stream_fd::StreamFd;

/// The process's ends of stdin, stdout and stderr. It gets the null device for a missing one.
pub type ChildFds = [Option<StreamFd>; 3];

/// Where the container manager wants a process's streams. An empty string means that the stream is
/// not wanted.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Endpoints {
    /// The path of a FIFO.
    pub stdin: String,
    /// A path, or a `file://`, `binary://` or `binary-v2://` URI.
    pub stdout: String,
    /// Like `stdout`. A logger named by `stdout` receives both streams.
    pub stderr: String,
    /// Whether the process has a terminal, all of whose output goes to `stdout`.
    pub terminal: bool,
}

/// Streams that have been opened for a process that does not exist yet.
pub struct OpenedStreams {
    pub(super) stdin: Option<StdinFifo>,
    /// The shim's ends of the process's pipes.
    pub(super) pipes: ChildFds,
    /// The destinations of stdout and stderr.
    pub(super) destinations: [Option<OpenedDestination>; 2],
    pub(super) logger: Option<Logger>,
    /// The container's or the exec's id, for messages.
    pub(super) id: String,
}

/// A destination that is open for writing.
pub(super) enum OpenedDestination {
    Fifo(Arc<Fifo>),
    File { file: File, name: String },
}

impl Endpoints {
    /// Takes the fields of a create or exec request. Nothing is checked or opened yet.
    pub fn new(stdin: String, stdout: String, stderr: String, terminal: bool) -> Self {
        Self { stdin, stdout, stderr, terminal }
    }

    /// Whether the container manager wants stdout and stderr. A logger always gets both. Fails if a
    /// destination is malformed or unsupported.
    pub fn outputs(&self) -> Result<[bool; 2]> {
        Ok(self.destinations()?.map(|target| target != Destination::Nowhere))
    }

    /// Opens the destinations and stdin, without waiting for the container manager to open its
    /// ends. The process gets a pipe for each of `outputs` that is true, unless it has a terminal.
    pub async fn open(
        &self,
        outputs: [bool; 2],
        logger_context: LoggerContext,
    ) -> Result<(OpenedStreams, ChildFds)> {
        let (id, mut targets) = (logger_context.id.clone(), self.destinations()?);
        if self.terminal {
            targets[1] = Destination::Nowhere;
        }
        let (stdin, paths) = (self.stdin.clone(), targets.clone());
        let (stdin, mut destinations) = blocking::run(move || open_paths(&stdin, paths)).await?;
        let mut logger = None;
        if let [Destination::Logger(program), _] = targets {
            let (started, fifos) = Logger::start(program, logger_context).await?;
            destinations = fifos.map(|fifo| Some(OpenedDestination::Fifo(fifo)));
            logger = Some(started);
        }
        let (mut pipes, mut child) = (ChildFds::default(), ChildFds::default());
        if self.terminal {
            destinations[1] = None;
        }
        let wanted = [stdin.is_some(), outputs[0], outputs[1]];
        for at in (0..3).filter(|&at| wanted[at] && !self.terminal) {
            let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
            let (shim_end, child_end) = if at == 0 { (writer, reader) } else { (reader, writer) };
            (pipes[at], child[at]) = (Some(shim_end.into()), Some(child_end.into()));
        }
        Ok((OpenedStreams { stdin, pipes, destinations, logger, id }, child))
    }

    fn destinations(&self) -> Result<[Destination; 2]> {
        match [Destination::parse(&self.stdout)?, Destination::parse(&self.stderr)?] {
            [logger @ Destination::Logger(_), _] => Ok([logger.clone(), logger]),
            [_, Destination::Logger(_)] => Err(Error::unsupported("a logger for stderr alone")),
            destinations => Ok(destinations),
        }
    }
}

/// Opens stdin, stdout and stderr. This can block.
fn open_paths(
    stdin: &str,
    [stdout, stderr]: [Destination; 2],
) -> Result<(Option<StdinFifo>, [Option<OpenedDestination>; 2])> {
    let open = |path| StdinFifo::open(path).with_context(|| format!("open stdin {path:?}"));
    let stdin = Some(stdin).filter(|path| !path.is_empty()).map(open).transpose()?;
    let is_one_file = matches!(stdout, Destination::File(_)) && stderr == stdout;
    let stdout = OpenedDestination::open(stdout)?;
    let stderr = match is_one_file {
        true => stdout.as_ref().map(OpenedDestination::duplicate).transpose()?,
        false => OpenedDestination::open(stderr)?,
    };
    Ok((stdin, [stdout, stderr]))
}

impl OpenedDestination {
    fn duplicate(&self) -> std::io::Result<Self> {
        Ok(match self {
            Self::Fifo(fifo) => Self::Fifo(Arc::new(fifo.duplicate()?)),
            Self::File { file, name } => Self::File { file: file.try_clone()?, name: name.clone() },
        })
    }

    fn open(target: Destination) -> Result<Option<Self>> {
        let (path, opened) = match target {
            Destination::Nowhere | Destination::Logger(_) => return Ok(None),
            Destination::Path(path) => {
                // A non-blocking open of a FIFO for writing fails unless it has a reader (fifo(7)).
                let opened =
                    open_reader(&path).and_then(|_reader| append_to(&path, OFlags::empty()));
                (path, opened.map_err(Into::into))
            }
            Destination::File(path) => {
                let created = path.parent().map_or(Ok(()), std::fs::create_dir_all);
                let opened = created.and_then(|()| Ok(append_to(&path, OFlags::CREATE)?));
                (path, opened)
            }
        };
        Ok(Some(match opened.with_context(|| format!("open output {path:?}"))? {
            (fd, true) => Self::Fifo(Arc::new(Fifo::new(fd.into())?)),
            (fd, false) => Self::File { file: fd.into(), name: format!("{path:?}") },
        }))
    }
}

/// Opens `path` for appending. Also returns whether it is a FIFO.
fn append_to(path: &Path, extra_flags: OFlags) -> rustix::io::Result<(OwnedFd, bool)> {
    let flags =
        OFlags::WRONLY | OFlags::APPEND | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let fd = rustix::fs::open(path, flags | extra_flags, Mode::from(0o644))?;
    is_fifo(&fd).map(|is_fifo| (fd, is_fifo))
}

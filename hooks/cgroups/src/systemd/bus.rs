//! Calls to systemd's manager, over the private socket that it keeps for root.
//!
//! That needs no bus daemon and no subscription. The D-Bus crates start threads, which a process
//! that forks containers must not have.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::message::{self, Incoming, Kind, Value};

const SOCKET: &str = "/run/systemd/private";
/// How long systemd may send nothing at all.
pub const SILENCE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a call may take while systemd is busy with others. runc waits equally long for a job.
const CALL_TIMEOUT: Duration = Duration::from_secs(30);

/// Why systemd did not do what it was asked.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say it")]
pub enum SystemdError {
    #[error("the cgroupsPath is for the systemd driver: connect to {SOCKET}")]
    Connect(#[source] io::Error),
    #[error("talk to systemd")]
    Io(#[from] io::Error),
    #[error("systemd has not answered within {0:?}")]
    Timeout(Duration),
    #[error("systemd refused {method}: {reason}")]
    Refused { method: &'static str, name: String, reason: String },
    #[error("systemd's job for {method} ended as {result:?}")]
    Job { method: &'static str, result: String },
}

impl SystemdError {
    /// Whether systemd was busy, stopped or restarting. It may yet run a call that was sent.
    pub fn is_unavailable(&self) -> bool {
        match self {
            Self::Connect(error) => error.kind() == io::ErrorKind::ConnectionRefused,
            Self::Io(_) | Self::Timeout(_) => true,
            Self::Refused { .. } | Self::Job { .. } => false,
        }
    }

    /// For `map_err`, on a socket that has `timeout`.
    fn within(timeout: Duration) -> impl Fn(io::Error) -> Self {
        move |error| match error.kind() {
            io::ErrorKind::WouldBlock => Self::Timeout(timeout),
            _ => Self::Io(error),
        }
    }

    pub(super) fn is(&self, error_name: &str) -> bool {
        matches!(self, Self::Refused { name, .. } if name == error_name)
    }
}

pub struct Bus {
    socket: BufReader<UnixStream>,
    serial: u32,
    /// When the last call was made.
    called: Instant,
}

impl Bus {
    /// Returns when systemd has answered on the new connection, which may take `timeout`.
    pub fn connect(timeout: Duration) -> Result<Self, SystemdError> {
        let (family, kind) = (AddressFamily::UNIX, SocketType::STREAM);
        let socket = rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC, None);
        let mut socket = UnixStream::from(socket.map_err(io::Error::from)?);
        // The timeout for writes also bounds a connect to a full backlog.
        set_timeouts(&socket, timeout)?;
        match SocketAddrUnix::new(SOCKET).and_then(|it| rustix::net::connect(&socket, &it)) {
            Err(Errno::AGAIN) => return Err(SystemdError::Timeout(timeout)),
            connected => connected.map_err(|errno| SystemdError::Connect(errno.into()))?,
        }
        // "30" is the uid, 0, in hexadecimal ASCII. No call may follow before the answer has come:
        // one that systemd reads together with BEGIN lies unnoticed until more arrives.
        socket.write_all(b"\0AUTH EXTERNAL 30\r\nBEGIN\r\n")?;
        let (mut socket, mut answer) = (BufReader::new(socket), String::new());
        socket.read_line(&mut answer).map_err(SystemdError::within(timeout))?;
        set_timeouts(socket.get_ref(), SILENCE_TIMEOUT)?;
        if !answer.starts_with("OK ") {
            return Err(SystemdError::Connect(io::ErrorKind::PermissionDenied.into()));
        }
        Ok(Self { socket, serial: 0, called: Instant::now() })
    }

    /// Returns the reply's strings.
    pub fn call(
        &mut self,
        method: &'static str,
        arguments: &[Value],
    ) -> Result<Vec<String>, SystemdError> {
        (self.serial, self.called) = (self.serial + 1, Instant::now());
        let sent = self.socket.get_mut().write_all(&message::call(self.serial, method, arguments));
        sent.map_err(SystemdError::within(SILENCE_TIMEOUT))?;
        loop {
            match self.receive()? {
                Incoming { kind: Kind::Reply, strings, .. } => return Ok(strings),
                Incoming { kind: Kind::Error, name, strings } => {
                    return Err(SystemdError::Refused { method, name, reason: strings.concat() });
                }
                Incoming { kind: Kind::Other, .. } => {}
            }
        }
    }

    /// Calls a method that queues a job, and waits for the job.
    pub fn run_job(
        &mut self,
        method: &'static str,
        arguments: &[Value],
    ) -> Result<(), SystemdError> {
        let queued = self.call(method, arguments)?.concat();
        loop {
            let Incoming { name, strings, .. } = self.receive()?;
            if let ("JobRemoved", [job, _unit, result]) = (name.as_str(), strings.as_slice())
                && *job == queued
            {
                let failure = || SystemdError::Job { method, result: result.clone() };
                return (result == "done").then_some(()).ok_or_else(failure);
            }
        }
    }

    /// The signals of every unit come this way, so on a busy host no single read would time out.
    fn receive(&mut self) -> Result<Incoming, SystemdError> {
        if self.called.elapsed() > CALL_TIMEOUT {
            return Err(SystemdError::Timeout(CALL_TIMEOUT));
        }
        Incoming::read(&mut self.socket).map_err(SystemdError::within(SILENCE_TIMEOUT))
    }
}

fn set_timeouts(socket: &UnixStream, timeout: Duration) -> io::Result<()> {
    socket.set_read_timeout(Some(timeout)).and(socket.set_write_timeout(Some(timeout)))
}

//! Calls to systemd's manager, over the private socket that it keeps for root.
//!
//! That needs no bus daemon and no subscription. The D-Bus crates start threads, which a process
//! that forks containers must not have.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use super::message::{self, Incoming, Kind, Value};

const SOCKET: &str = "/run/systemd/private";
const TIMEOUT: Duration = Duration::from_secs(30);

/// Why systemd did not do what it was asked.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say it")]
pub enum SystemdError {
    #[error("the cgroupsPath is for the systemd driver: connect to {SOCKET}")]
    Connect(#[source] io::Error),
    #[error("talk to systemd")]
    Io(#[from] io::Error),
    #[error("systemd refused {method}: {reason}")]
    Refused { method: &'static str, name: String, reason: String },
    #[error("systemd's job for {method} ended as {result:?}")]
    Job { method: &'static str, result: String },
}

impl SystemdError {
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
    pub fn connect() -> Result<Self, SystemdError> {
        let mut socket = UnixStream::connect(SOCKET).map_err(SystemdError::Connect)?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        // "30" is the uid, 0, in hexadecimal ASCII. No call may follow before the answer has come:
        // one that systemd reads together with BEGIN lies unnoticed until more arrives.
        socket.write_all(b"\0AUTH EXTERNAL 30\r\nBEGIN\r\n")?;
        let (mut socket, mut answer) = (BufReader::new(socket), String::new());
        socket.read_line(&mut answer)?;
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
        self.socket.get_mut().write_all(&message::call(self.serial, method, arguments))?;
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
    fn receive(&mut self) -> io::Result<Incoming> {
        if self.called.elapsed() > TIMEOUT {
            return Err(io::ErrorKind::TimedOut.into());
        }
        Incoming::read(&mut self.socket)
    }
}

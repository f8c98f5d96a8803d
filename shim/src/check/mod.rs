//! `berth-check`: an HTTP or TCP health check for images that have no program for one.
//!
//! It runs inside the container, confined as any exec is, and trusts neither its arguments nor the
//! server. Its time and memory are bounded.

mod arguments;
mod response;

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use berth_config::names::CHECK_COMMAND;
use berth_config::plain;
use berth_sys::describe;

use self::arguments::Check;

/// A server logs an error if its client leaves early, so this much of a body is read, for this long.
const MAX_BODY: (u64, Duration) = (64 << 10, Duration::from_millis(100));

/// Every failure is status 1, since Docker reserves 2.
pub fn main() -> ExitCode {
    let words = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned());
    match Check::parse(words).and_then(|check| run(&check)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(io::stderr(), "{CHECK_COMMAND}: {}", plain(describe(error.as_ref())));
            ExitCode::FAILURE
        }
    }
}

fn run(Check { addresses, request, timeout }: &Check) -> Result<()> {
    let mut connection = Connection::open(addresses, Instant::now() + *timeout)?;
    let Some(request) = request else { return Ok(()) };
    connection.stream.set_write_timeout(Some(connection.time_left()?))?;
    connection.stream.write_all(request.as_bytes()).context("send the request")?;
    let status = response::read_status(&mut connection)?;
    connection.deadline = connection.deadline.min(Instant::now() + MAX_BODY.1);
    let _ = io::copy(&mut connection.take(MAX_BODY.0), &mut io::sink());
    ensure!((200..400).contains(&status), "the server answered with status {status}");
    Ok(())
}

/// All of its reads together end by a deadline.
struct Connection {
    stream: TcpStream,
    deadline: Instant,
}

impl Connection {
    /// Tries `addresses` in turn, and fails with the error of the first.
    fn open(addresses: &[SocketAddr], deadline: Instant) -> Result<Self> {
        let connect = |address| {
            let stream =
                time_until(deadline).and_then(|it| TcpStream::connect_timeout(address, it));
            stream.with_context(|| format!("connect to {address}"))
        };
        let (first, rest) = addresses.split_first().context("no address")?;
        let stream = connect(first)
            .or_else(|error| rest.iter().find_map(|it| connect(it).ok()).ok_or(error))?;
        Ok(Self { stream, deadline })
    }

    fn time_left(&self) -> io::Result<Duration> {
        time_until(self.deadline)
    }
}

impl Read for Connection {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream.set_read_timeout(Some(self.time_left()?))?;
        match self.stream.read(buffer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Err(ErrorKind::TimedOut.into()),
            result => result,
        }
    }
}

fn time_until(deadline: Instant) -> io::Result<Duration> {
    let left = deadline.saturating_duration_since(Instant::now());
    if left.is_zero() { Err(ErrorKind::TimedOut.into()) } else { Ok(left) }
}

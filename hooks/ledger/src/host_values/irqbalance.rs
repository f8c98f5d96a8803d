//! irqbalance's control socket. See `sock_handle` in its irqbalance.c.
//!
//! A ban that is sent there replaces those of its configuration, takes effect before it next moves
//! an interrupt, and ends with the process.

use std::io::{self, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use berth_config::CpuSet;
use berth_sys::cpu_mask;
use berth_sys::files::{self, FileError};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

const DIR: &str = "/run/irqbalance";
/// For each of the connect, the request and the answer. The caller may hold the ledger's lock.
const TIMEOUT: Duration = Duration::from_millis(250);
const MAX_ANSWER_BYTES: u64 = 1 << 20;

/// The pids of those that have a socket.
pub fn running() -> impl Iterator<Item = u32> {
    let names = std::fs::read_dir(DIR).into_iter().flatten().flatten().map(|it| it.file_name());
    names.filter_map(|name| {
        name.to_str()?.strip_prefix("irqbalance")?.strip_suffix(".sock")?.parse().ok()
    })
}

pub fn banned(pid: u32) -> Result<CpuSet, FileError> {
    let ask = || {
        let answer = files::read_to_end_bounded(send(pid, "setup")?, MAX_ANSWER_BYTES)?;
        let answer = String::from_utf8_lossy(&answer);
        let mask = answer.split_once("BANNED ").and_then(|(_, mask)| cpu_mask::parse(mask));
        mask.ok_or(io::Error::from(ErrorKind::InvalidData))
    };
    ask().map_err(FileError::at("ask", &socket(pid)))
}

pub fn ban(pid: u32, cpus: &CpuSet) -> Result<(), FileError> {
    let list = if cpus.is_empty() { "NULL".to_owned() } else { cpus.to_string() };
    send(pid, &format!("settings cpus {list}"))
        .map(drop)
        .map_err(FileError::at("tell", &socket(pid)))
}

fn send(pid: u32, command: &str) -> io::Result<UnixStream> {
    let (family, kind) = (AddressFamily::UNIX, SocketType::STREAM);
    let mut stream =
        UnixStream::from(rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?);
    stream.set_read_timeout(Some(TIMEOUT)).and(stream.set_write_timeout(Some(TIMEOUT)))?;
    // It obeys only root, going by the credentials that come with the command.
    rustix::net::sockopt::set_socket_passcred(&stream, true)?;
    match rustix::net::connect(&stream, &SocketAddrUnix::new(socket(pid))?) {
        // One that was killed has left its socket behind.
        Err(Errno::CONNREFUSED) => return Err(Errno::SRCH.into()),
        connected => connected?,
    }
    stream.write_all(command.as_bytes()).map(|()| stream)
}

fn socket(pid: u32) -> PathBuf {
    format!("{DIR}/irqbalance{pid}.sock").into()
}

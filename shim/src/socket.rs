//! The server's socket. Binding and removing a dead one happen under a lock on its directory, so
//! that two commands never both mistake the other's socket for a dead one.
//!
//! containerd runs `delete` only for a shim that it has reached. So a socket is marked as new until
//! then, and whoever binds another removes the new ones that have died.

use std::cell::Cell;
use std::fs::{self, DirBuilder, File, Permissions};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use berth_sys::files;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, connect, socket_with};

use crate::wire::{BERTH_SERVICE, Client};

const JOIN_TIMEOUT: Duration = Duration::from_secs(10);
const PING_TIMEOUT: Duration = Duration::from_millis(500);
/// An attempt can meet a server that is exiting. If all fail, something else is listening.
const ATTEMPTS: u32 = 5;
const NEW: &str = ".berth-new";
const NO_ANSWER: &str = "the pod's shim does not answer";

/// The file of a socket that this process listens on.
pub struct Socket {
    path: PathBuf,
    is_new: Cell<bool>,
}

impl Socket {
    pub fn dir(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    /// containerd has called, and will clean up after this server.
    pub fn mark_reached(&self) {
        if self.is_new.take() {
            let _ = fs::remove_file(marker(&self.path));
        }
    }

    /// Call it while still listening, or this could be the socket of a successor.
    pub fn remove(&self) {
        self.mark_reached();
        let _ = fs::remove_file(&self.path);
    }
}

pub fn path(address: &str) -> &Path {
    Path::new(address.strip_prefix("unix://").unwrap_or(address))
}

/// A listener at `path`, or `None` if the server that is there will wait for the `Create` of `id`.
pub fn bind_or_join(path: &Path, id: &str) -> Result<Option<(UnixListener, Socket)>> {
    let dir = path.parent().context("the socket has no directory")?;
    DirBuilder::new().recursive(true).mode(0o711).create(dir.join(NEW))?;
    for _ in 0..ATTEMPTS {
        let lock = lock(dir)?;
        let Some(server) = connect_or_remove(path)? else {
            remove_dead_new_sockets(dir)?;
            File::create(marker(path))?;
            let listener = UnixListener::bind(path)?;
            fs::set_permissions(path, Permissions::from_mode(0o600))?;
            return Ok(Some((listener, Socket { path: path.to_owned(), is_new: Cell::new(true) })));
        };
        drop(lock);
        if answers(server, "Lease", id, JOIN_TIMEOUT)? {
            return Ok(None);
        }
    }
    bail!("whatever listens there does not answer as berth")
}

/// The file that says that the socket at `path` is new.
fn marker(path: &Path) -> PathBuf {
    path.with_file_name(NEW).join(path.file_name().unwrap_or_default())
}

fn remove_dead_new_sockets(dir: &Path) -> Result<()> {
    for entry in fs::read_dir(dir.join(NEW))?.flatten() {
        let path = dir.join(entry.file_name());
        if let Err(Errno::CONNREFUSED | Errno::NOENT) = connect_nonblocking(&path) {
            files::remove(&path).and_then(|()| files::remove(&entry.path()))?;
        }
    }
    Ok(())
}

/// A socket with a live server stays: it may serve the rest of a pod.
pub fn remove_if_dead(address: &str) -> Result<()> {
    let path = path(address);
    for _ in 0..ATTEMPTS {
        let Some(dir) = path.parent().filter(|_| path.exists()) else { break };
        let server = lock(dir).and_then(|_lock| connect_or_remove(path))?;
        // A server that has been killed can close its listener some time after its connections.
        if server.map_or(Ok(true), |server| answers(server, "Ping", "", PING_TIMEOUT))? {
            break;
        }
    }
    Ok(())
}

fn lock(dir: &Path) -> Result<File> {
    let dir = File::open(dir)?;
    dir.lock()?;
    Ok(dir)
}

fn connect_or_remove(path: &Path) -> Result<Option<UnixStream>> {
    match connect_nonblocking(path) {
        Ok(server) => return Ok(Some(server)),
        Err(Errno::NOENT) => {}
        Err(Errno::CONNREFUSED) => files::remove(path)?,
        Err(Errno::AGAIN) => bail!(NO_ANSWER),
        Err(errno) => return Err(errno.into()),
    }
    Ok(None)
}

/// Connects without blocking: a server that is stuck must not hold up those who wait for the lock.
fn connect_nonblocking(path: &Path) -> Result<UnixStream, Errno> {
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    connect(&socket, &SocketAddrUnix::new(path)?).map(|()| socket.into())
}

/// Whether the server answers one of berth's own calls, rather than going away.
fn answers(server: UnixStream, method: &str, payload: &str, timeout: Duration) -> Result<bool> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let mut client = Client::new(tokio::net::UnixStream::from_std(server)?);
        let answer =
            tokio::time::timeout(timeout, client.call(BERTH_SERVICE, method, payload.into())).await;
        Ok(matches!(answer.context(NO_ANSWER)?, Ok(Ok(_))))
    })
}

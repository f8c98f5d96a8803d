//! Pausing and resuming the processes of a cgroup.

use std::fs::File;
use std::time::{Duration, Instant};

use berth_sys::files::{self, FileError};
use berth_sys::poll;
use rustix::event::PollFlags;

use crate::cgroup::Cgroup;
use crate::error::Error;
use crate::layout::Version;

/// How long the processes of a cgroup may take to stop.
const TIMEOUT: Duration = Duration::from_secs(10);

impl Cgroup {
    /// Returns when every process has stopped. After a timeout, the cgroup is thawed again.
    pub fn freeze(&self) -> Result<(), Error> {
        let deadline = Instant::now() + TIMEOUT;
        let is_frozen = match self.version() {
            Version::V1 => freeze_v1(self, deadline)?,
            Version::V2 => freeze_v2(self, deadline)?,
        };
        if !is_frozen {
            self.thaw()?;
            return Err(Error::FreezeTimeout { cgroup: self.path().clone(), timeout: TIMEOUT });
        }
        Ok(())
    }

    /// Takes effect at once, unless an ancestor is frozen, which no wait would change.
    pub fn thaw(&self) -> Result<(), Error> {
        Ok(match self.version() {
            Version::V1 => files::write(&self.file("freezer.state")?, "THAWED"),
            Version::V2 => files::write(&self.file("cgroup.freeze")?, 0),
        }?)
    }

    /// Whether it has been told to freeze. False if the host has no freezer.
    pub fn is_frozen(&self) -> bool {
        let file = match self.version() {
            Version::V1 => "freezer.self_freezing",
            Version::V2 => "cgroup.freeze",
        };
        self.file(file).is_ok_and(|path| files::parse::<u8>(&path).is_ok_and(|state| state == 1))
    }
}

/// The v1 freezer sends no notification, so its state has to be polled.
fn freeze_v1(cgroup: &Cgroup, deadline: Instant) -> Result<bool, Error> {
    let state = cgroup.file("freezer.state")?;
    let mut pause = Duration::from_micros(50);
    while Instant::now() < deadline {
        files::write(&state, "FROZEN")?;
        std::thread::sleep(pause);
        if files::read(&state)?.trim() == "FROZEN" {
            return Ok(true);
        }
        pause *= 2;
        if pause > Duration::from_millis(100) {
            // A process that waits for one already frozen can finish only after a thaw.
            cgroup.thaw()?;
            pause = Duration::from_millis(1);
            std::thread::sleep(pause);
        }
    }
    Ok(false)
}

fn freeze_v2(cgroup: &Cgroup, deadline: Instant) -> Result<bool, Error> {
    let path = cgroup.file("cgroup.events")?;
    let events = File::open(&path).map_err(FileError::at("open", &path))?;
    files::write(&cgroup.file("cgroup.freeze")?, 1)?;
    let mut buffer = [0; 256];
    loop {
        let count =
            rustix::io::pread(&events, &mut buffer, 0).map_err(FileError::at("read", &path))?;
        if String::from_utf8_lossy(&buffer[..count]).contains("frozen 1") {
            return Ok(true);
        }
        let changed = poll::wait_for(&events, PollFlags::PRI, deadline);
        if !changed.map_err(FileError::at("poll", &path))? {
            return Ok(false);
        }
    }
}

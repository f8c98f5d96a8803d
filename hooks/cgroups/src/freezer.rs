//! Pausing and resuming the processes of a cgroup.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use berth_config::CgroupPath;
use berth_sys::files::{self, FileError, unless_gone};
use berth_sys::poll;
use rustix::event::PollFlags;

use crate::cgroup::Cgroup;
use crate::error::Error;
use crate::layout::Version;
use crate::tree;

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
        self.file(file).is_ok_and(|path| is_set(&path))
    }

    /// Fails if it or an ancestor is frozen in any hierarchy. A process that entered it would stop.
    pub fn check_thawed(&self) -> Result<(), Error> {
        for path in std::iter::successors(Some(self.path().clone()), CgroupPath::parent) {
            let cgroup = Self::new(self.layout(), path, self.driver());
            let hybrid = cgroup.unified_dir().filter(|_| self.version() == Version::V1);
            if cgroup.is_frozen() || hybrid.is_some_and(|dir| is_set(&dir.join("cgroup.freeze"))) {
                return Err(Error::Frozen(cgroup.path().clone()));
            }
        }
        Ok(())
    }

    /// Whether it is frozen, or on v1 has children that may be.
    pub fn may_have_frozen_processes(&self) -> bool {
        self.is_frozen() || self.v1_freezer_dir().is_some_and(|dir| tree::has_children(&dir))
    }

    /// Thaws the children that a container has frozen on v1, where a frozen process does not die.
    pub(crate) fn thaw_children(&self) -> Result<(), FileError> {
        let Some(top) = self.v1_freezer_dir() else { return Ok(()) };
        tree::for_each(&top, |dir| {
            if dir != top && is_set(&dir.join("freezer.self_freezing")) {
                unless_gone(files::write(&dir.join("freezer.state"), "THAWED"))?;
            }
            Ok(true)
        })
    }

    fn v1_freezer_dir(&self) -> Option<PathBuf> {
        self.dir("freezer").filter(|_| self.version() == Version::V1)
    }
}

fn is_set(flag: &Path) -> bool {
    files::parse::<u8>(flag).is_ok_and(|state| state == 1)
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

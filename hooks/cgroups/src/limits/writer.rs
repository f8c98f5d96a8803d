//! Writing a cgroup's limits, so that an update can be rolled back and systemd can be told.

use std::cell::RefCell;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use berth_sys::describe;
use berth_sys::files::{self, FileError};

use crate::cgroup::Cgroup;
use crate::error::Error;
use crate::layout::Version;
use crate::systemd::{Property, properties};

/// Writes limits and records them. systemd's properties are derived from the record, so a spec is
/// translated only once, and `unified` keys and partial updates need no code of their own.
pub struct Writer<'a> {
    pub cgroup: &'a Cgroup,
    /// The name and the value of each file that has been written.
    written: RefCell<Vec<(String, String)>>,
    /// During [`all_or_nothing`](Self::all_or_nothing), each file's value before it was written.
    replaced: RefCell<Option<Vec<(PathBuf, String)>>>,
}

impl<'a> Writer<'a> {
    pub fn new(cgroup: &'a Cgroup) -> Self {
        Self { cgroup, written: RefCell::default(), replaced: RefCell::default() }
    }

    pub fn write(&self, file: &str, value: impl Display) -> Result<(), Error> {
        Ok(self.write_path(&self.cgroup.file(file)?, value)?)
    }

    /// Writes `value` if there is one.
    pub fn set(&self, file: &str, value: Option<impl Display>) -> Result<(), Error> {
        value.map_or(Ok(()), |value| self.write(file, value))
    }

    /// Whether the kernel has this file.
    pub fn has(&self, file: &str) -> Result<bool, Error> {
        Ok(self.cgroup.file(file)?.exists())
    }

    /// The present value of a file that holds one number.
    pub fn number(&self, file: &str) -> Option<u64> {
        files::parse(&self.cgroup.file(file).ok()?).ok()
    }

    /// The CFS quota, negative if there is none, and the period.
    pub fn bandwidth(&self) -> Option<(i64, u64)> {
        if self.cgroup.version() == Version::V1 {
            let quota = files::parse(&self.cgroup.file("cpu.cfs_quota_us").ok()?).ok()?;
            return Some((quota, self.number("cpu.cfs_period_us")?));
        }
        let text = files::read(&self.cgroup.file("cpu.max").ok()?).ok()?;
        let (quota, period) = text.trim().split_once(' ')?;
        Some((quota.parse().unwrap_or(-1), period.parse().ok()?))
    }

    /// Runs `change`, and rolls its writes back if it fails. They are undone in reverse order, so
    /// every state on the way is one that the kernel has accepted before.
    pub fn all_or_nothing(&self, change: impl FnOnce() -> Result<(), Error>) -> Result<(), Error> {
        self.replaced.replace(Some(Vec::new()));
        let result = change();
        let replaced = self.replaced.take().unwrap_or_default();
        for (path, old) in replaced.iter().rev().filter(|_| result.is_err()) {
            if let Err(error) = self.write_path(path, old) {
                log::warn!("undo an update that failed: {}", describe(&error));
            }
        }
        result
    }

    /// The unit properties that match what has been written.
    pub fn properties(&self) -> Vec<Property> {
        let mut properties = properties::of_files(&self.written.borrow(), || self.bandwidth());
        if self.cgroup.version() == Version::V1 {
            properties.retain(|(name, _)| *name != "AllowedMemoryNodes");
        }
        properties
    }

    fn write_path(&self, path: &Path, value: impl Display) -> Result<(), FileError> {
        let mut replaced = self.replaced.borrow_mut();
        let old = replaced.as_ref().map(|_| values_to_restore(path));
        files::write(path, &value)?;
        if let (Some(replaced), Some(old)) = (&mut *replaced, old) {
            replaced.extend(old);
        }
        let file = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let written = match &*file {
            // systemd knows only the weight that this sets.
            "cpu.weight.nice" => {
                self.number("cpu.weight").map(|it| ("cpu.weight".into(), it.to_string()))
            }
            _ => Some((file, value.to_string())),
        };
        self.written.borrow_mut().extend(written);
        Ok(())
    }
}

/// The writes that undo one to `path`, when made in reverse order.
fn values_to_restore(path: &Path) -> Vec<(PathBuf, String)> {
    let read = |path: &Path| {
        // A file with a line for each device cannot be restored by writing back what it showed.
        let text = files::read(path).ok().filter(|it| it.lines().count() == 1 && !it.contains(':'));
        text.map(|it| it.trim().to_owned()).filter(|it| !it.is_empty())
    };
    // The kernel does not let a cgroup with processes go back to an empty list of nodes.
    let effective = || path.ends_with("cpuset.mems").then(|| path.with_extension("mems.effective"));
    let own = read(path).or_else(|| read(&effective()?));
    // A cgroup that stops being idle has the default weight.
    let weight = (path.ends_with("cpu.idle") && own.as_deref() == Some("0"))
        .then(|| path.with_file_name("cpu.weight"))
        .and_then(|path| read(&path).map(|weight| (path, weight)));
    weight.into_iter().chain(own.map(|own| (path.to_owned(), own))).collect()
}

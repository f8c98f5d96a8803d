//! The ledger's files.

use std::path::{Path, PathBuf};

use berth_config::CgroupPath;
use berth_ledger::{CorruptRecord, Folder, Store};
pub use berth_ledger::{Lease, ProcessId as Creator, Terms};
use berth_placement::Class;
use berth_sys::files::FileError;

use super::error::Error;
pub use super::record::{Claim, Record};

/// The format that this release writes.
pub const VERSION: u32 = berth_ledger::Claim::VERSION;

#[deprecated(note = "use berth_ledger::CorruptRecord")]
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Corrupt {
    pub path: PathBuf,
    pub problem: String,
}

impl Corrupt {
    pub(super) fn from_current(CorruptRecord { path, problem, .. }: CorruptRecord) -> Self {
        Self { path, problem }
    }
}

impl From<Corrupt> for Error {
    fn from(Corrupt { path, problem }: Corrupt) -> Self {
        Self::CorruptRecord { path, problem }
    }
}

#[deprecated(note = "use berth_ledger::Folder")]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Shelf {
    Reserved,
    Pooled,
}

impl Shelf {
    fn to_current(self) -> Folder {
        match self {
            Self::Reserved => Folder::Reserved,
            Self::Pooled => Folder::Pooled,
        }
    }
}

impl From<Class> for Shelf {
    fn from(class: Class) -> Self {
        if Folder::from(class) == Folder::Reserved { Self::Reserved } else { Self::Pooled }
    }
}

#[deprecated(note = "use berth_ledger::Store")]
#[derive(Debug)]
pub struct Ledger(Store);

impl Ledger {
    pub fn lock(state_dir: &Path) -> Result<Self, FileError> {
        Store::lock(state_dir).map(Self)
    }

    pub fn claims(&self, shelf: Shelf) -> Result<Vec<Result<Claim, Corrupt>>, FileError> {
        Ok(self.0.claims(shelf.to_current())?.into_iter().map(freeze).collect())
    }

    pub fn list(&self, shelf: Shelf) -> Result<Vec<Result<Record, Corrupt>>, FileError> {
        Ok(self.claims(shelf)?.into_iter().map(|entry| Ok(entry?.record)).collect())
    }

    pub fn claim(&self, cgroup: &CgroupPath) -> Result<Option<Result<Claim, Corrupt>>, FileError> {
        Ok(self.0.claim(cgroup)?.map(freeze))
    }

    pub fn find(&self, cgroup: &CgroupPath) -> Result<Option<Result<Record, Corrupt>>, FileError> {
        Ok(self.claim(cgroup)?.map(|entry| Ok(entry?.record)))
    }

    pub fn store(&self, claim: &Claim) -> Result<(), FileError> {
        self.0.write(&claim.to_current())
    }

    pub fn put(&self, record: &Record) -> Result<(), FileError> {
        self.0.write(&record.to_current())
    }

    pub fn remove(&self, cgroup: &CgroupPath) -> Result<(), FileError> {
        self.0.remove(cgroup)
    }

    pub fn path(&self, shelf: Shelf, cgroup: &CgroupPath) -> PathBuf {
        self.0.path(shelf.to_current(), cgroup)
    }
}

fn freeze(entry: Result<berth_ledger::Claim, CorruptRecord>) -> Result<Claim, Corrupt> {
    entry.map(Claim::from_current).map_err(Corrupt::from_current)
}

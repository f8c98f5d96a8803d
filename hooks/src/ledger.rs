//! The record of who runs where: one file per container, changed only under one lock.
//!
//! Reservations have a folder of their own, so that starting an unreserved container reads only
//! them, however many containers the node has.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use berth_config::CgroupPath;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::cgroup::Driver;
pub use crate::creator::Creator;
use crate::files::{self, FileError, unless_gone};
use crate::placement::{Class, Placement, Tenant};

/// The format that this release writes.
pub const VERSION: u32 = 1;

/// One container. Readers pass over fields that they do not know.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    /// Raised only for a change that an older reader would misread.
    pub version: u32,
    /// The engine's namespace.
    pub namespace: String,
    /// The container's id.
    pub id: String,
    /// Its bundle, which tells it from a later container in the same cgroup.
    pub bundle: PathBuf,
    /// Its cgroup, which is the record's key.
    pub cgroup: CgroupPath,
    /// Who keeps that.
    #[serde(default)]
    pub driver: Driver,
    /// Its claim.
    #[serde(flatten)]
    pub placement: Placement,
    /// Who made the claim.
    pub creator: Creator,
}

impl Record {
    /// The container as placement sees it.
    pub fn tenant(&self) -> Tenant {
        let name = format!("{}/{}", self.namespace, self.id).escape_debug().to_string();
        Tenant { name, placement: self.placement.clone() }
    }
}

/// A file in the ledger that is not a record this release understands.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Corrupt {
    /// The file.
    pub path: PathBuf,
    /// What is wrong with it.
    pub problem: String,
}

/// One of the ledger's two folders.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Shelf {
    /// Containers that own CPUs.
    Reserved,
    /// Pinned and shared containers.
    Pooled,
}

impl From<Class> for Shelf {
    fn from(class: Class) -> Self {
        match class {
            Class::Reserved => Self::Reserved,
            Class::Pinned | Class::Shared => Self::Pooled,
        }
    }
}

/// The ledger, locked for as long as this value lives.
#[derive(Debug)]
pub struct Ledger {
    dir: PathBuf,
    _lock: File,
}

impl Ledger {
    /// Waits for the lock of the ledger under `state_dir`.
    pub fn lock(state_dir: &Path) -> Result<Self, FileError> {
        let dir = state_dir.join("ledger");
        files::private_dir(&dir)?;
        Ok(Self { _lock: files::lock(&dir.join("lock"))?, dir })
    }

    /// Everything on a shelf, in the order of the file names.
    pub fn list(&self, shelf: Shelf) -> Result<Vec<Result<Record, Corrupt>>, FileError> {
        let dir = self.shelf(shelf);
        let listing = fs::read_dir(&dir).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        let entries =
            unless_gone(listing.map_err(FileError::at("list", &dir)))?.unwrap_or_default();
        let (drafts, mut paths): (Vec<_>, Vec<_>) =
            entries.iter().map(fs::DirEntry::path).partition(|path| is_draft(path));
        // Only a writer that died leaves a draft, for writers hold the lock.
        drafts.iter().try_for_each(|draft| files::remove(draft))?;
        paths.sort();
        paths.iter().map(|path| read(path)).collect()
    }

    /// The record of `cgroup`, on either shelf.
    pub fn find(&self, cgroup: &CgroupPath) -> Result<Option<Result<Record, Corrupt>>, FileError> {
        match unless_gone(read(&self.path(Shelf::Reserved, cgroup)))? {
            None => unless_gone(read(&self.path(Shelf::Pooled, cgroup))),
            found => Ok(found),
        }
    }

    /// Stores a record, whole or not at all.
    pub fn put(&self, record: &Record) -> Result<(), FileError> {
        let shelf = record.placement.class.into();
        let path = self.path(shelf, &record.cgroup);
        let json = serde_json::to_vec(record).map_err(FileError::at("encode", &path))?;
        files::private_dir(&self.shelf(shelf))?;
        files::replace(&path, &json, 0o600)
    }

    /// Removes the record of `cgroup`, readable or not.
    pub fn remove(&self, cgroup: &CgroupPath) -> Result<(), FileError> {
        files::remove(&self.path(Shelf::Reserved, cgroup))?;
        files::remove(&self.path(Shelf::Pooled, cgroup))
    }

    /// Where the record of `cgroup` would be on `shelf`: its leaf for people, a hash for safety.
    pub fn path(&self, shelf: Shelf, cgroup: &CgroupPath) -> PathBuf {
        let plain = |c: char| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' };
        let leaf: String = cgroup.leaf().chars().take(160).map(plain).collect();
        let hash = Sha256::digest(cgroup.to_string());
        let hash: String = hash[..12].iter().map(|byte| format!("{byte:02x}")).collect();
        self.shelf(shelf).join(format!("{leaf}.{hash}.json"))
    }

    fn shelf(&self, shelf: Shelf) -> PathBuf {
        self.dir.join(match shelf {
            Shelf::Reserved => "reserved",
            Shelf::Pooled => "pooled",
        })
    }
}

fn is_draft(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

fn read(path: &Path) -> Result<Result<Record, Corrupt>, FileError> {
    let bytes = fs::read(path).map_err(FileError::at("read", path))?;
    let problem = match serde_json::from_slice::<Record>(&bytes) {
        Ok(record) if record.version == VERSION => return Ok(Ok(record)),
        Ok(record) => format!("format {} is unknown to this release", record.version),
        Err(error) => error.to_string(),
    };
    Ok(Err(Corrupt { path: path.to_owned(), problem }))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As the first release wrote it. Every later one must read this.
    const FORMAT_1: &str = r#"{"version":1,"namespace":"default","id":"db",
        "bundle":"/run/b/db","cgroup":"/berth/reserved/default--db","class":"reserved",
        "cpus":"2-3","creator":{"pid":7,"start_time":99,"pid_namespace":4026531836}}"#;

    #[test]
    fn format_1_is_read_and_keeps_its_file_name() {
        let state = tempfile::tempdir().unwrap();
        let ledger = Ledger::lock(state.path()).unwrap();
        let record: Record = serde_json::from_str(FORMAT_1).unwrap();
        assert_eq!(record.placement.cpus.to_string(), "2-3");

        ledger.put(&record).unwrap();
        let name = "ledger/reserved/default--db.d25113f39d35dabfe319c087.json";
        assert_eq!(ledger.path(Shelf::Reserved, &record.cgroup), state.path().join(name));
        assert_eq!(ledger.list(Shelf::Reserved).unwrap(), [Ok(record.clone())]);
        assert_eq!(ledger.list(Shelf::Pooled).unwrap(), []);
        assert_eq!(ledger.find(&record.cgroup).unwrap(), Some(Ok(record.clone())));

        ledger.remove(&record.cgroup).unwrap();
        assert_eq!(ledger.find(&record.cgroup).unwrap(), None);
    }

    #[test]
    fn torn_and_newer_records_are_reported_by_name() {
        let state = tempfile::tempdir().unwrap();
        let ledger = Ledger::lock(state.path()).unwrap();
        let record: Record = serde_json::from_str(FORMAT_1).unwrap();
        ledger.put(&record).unwrap();
        let path = ledger.path(Shelf::Reserved, &record.cgroup);
        for content in [&FORMAT_1[..40], &FORMAT_1.replace(":1,", ":2,")] {
            fs::write(&path, content).unwrap();
            let listed = ledger.list(Shelf::Reserved).unwrap();
            assert!(matches!(&listed[..], [Err(corrupt)] if corrupt.path == path));
        }
    }
}

//! The record of who runs where: one file per container, changed only under one lock.
//!
//! Reservations have a folder of their own, so that starting an unreserved container reads only
//! them, however many containers the node has.

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use berth_config::CgroupPath;
use serde::Serialize;
use sha2::{Digest, Sha256};

pub use crate::claim::{Claim, Lease, Record, Terms};
pub use crate::creator::Creator;
use crate::files::{self, FileError, unless_gone};
use crate::placement::Class;

/// The format that this release writes.
pub const VERSION: u32 = 1;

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
    /// `None` for a survey, which only reads.
    lock: Option<File>,
}

impl Ledger {
    /// Waits for the lock of the ledger under `state_dir`.
    pub fn lock(state_dir: &Path) -> Result<Self, FileError> {
        let dir = state_dir.join("ledger");
        files::private_dir(&dir)?;
        Ok(Self { lock: Some(files::lock(&dir.join("lock"))?), dir })
    }

    pub(crate) fn unlocked(state_dir: &Path) -> Self {
        Self { dir: state_dir.join("ledger"), lock: None }
    }

    /// Everything on a shelf, in the order of the file names.
    pub fn claims(&self, shelf: Shelf) -> Result<Vec<Result<Claim, Corrupt>>, FileError> {
        let paths = self.files_in(&self.shelf(shelf))?;
        paths.iter().filter_map(|path| unless_gone(read(path)).transpose()).collect()
    }

    /// The claim of `cgroup`, on either shelf.
    pub fn claim(&self, cgroup: &CgroupPath) -> Result<Option<Result<Claim, Corrupt>>, FileError> {
        match unless_gone(read(&self.path(Shelf::Reserved, cgroup)))? {
            None => unless_gone(read(&self.path(Shelf::Pooled, cgroup))),
            found => Ok(found),
        }
    }

    /// Stores a claim, whole or not at all.
    pub fn store(&self, claim: &Claim) -> Result<(), FileError> {
        write_file(&self.path(claim.placement.class.into(), &claim.cgroup), claim)
    }

    /// Removes the record of `cgroup`, readable or not.
    pub fn remove(&self, cgroup: &CgroupPath) -> Result<(), FileError> {
        files::remove_replaced(&self.path(Shelf::Reserved, cgroup))?;
        files::remove_replaced(&self.path(Shelf::Pooled, cgroup))
    }

    /// Where the record of `cgroup` would be on `shelf`: its leaf for people, a hash for safety.
    pub fn path(&self, shelf: Shelf, cgroup: &CgroupPath) -> PathBuf {
        self.shelf(shelf).join(file_name(cgroup.leaf(), cgroup.to_string().as_bytes()))
    }

    /// The folder in which berth's own processes are listed.
    pub(crate) fn shims(&self) -> PathBuf {
        self.dir.join("shims")
    }

    /// The files in one of its folders, sorted.
    pub(crate) fn files_in(&self, dir: &Path) -> Result<Vec<PathBuf>, FileError> {
        let listing = fs::read_dir(dir).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        let entries = unless_gone(listing.map_err(FileError::at("list", dir)))?.unwrap_or_default();
        let is_draft = |name: &OsString| name.as_encoded_bytes().starts_with(b".");
        let (drafts, mut names): (Vec<_>, Vec<_>) =
            entries.iter().map(fs::DirEntry::file_name).partition(is_draft);
        // Only a writer that died leaves a draft, for writers hold the lock.
        if self.lock.is_some() {
            drafts.iter().try_for_each(|draft| files::remove(&dir.join(draft)))?;
        }
        names.sort();
        Ok(names.iter().map(|name| dir.join(name)).collect())
    }

    fn shelf(&self, shelf: Shelf) -> PathBuf {
        self.dir.join(match shelf {
            Shelf::Reserved => "reserved",
            Shelf::Pooled => "pooled",
        })
    }
}

/// A name that people can read and that no two keys share.
pub(crate) fn file_name(label: &str, key: &[u8]) -> String {
    let plain = |c: char| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' };
    let label: String = label.chars().take(160).map(plain).collect();
    let hash: String = Sha256::digest(key)[..12].iter().map(|byte| format!("{byte:02x}")).collect();
    format!("{label}.{hash}.json")
}

pub(crate) fn write_file(path: &Path, value: &impl Serialize) -> Result<(), FileError> {
    let json = serde_json::to_vec(value).map_err(FileError::at("encode", path))?;
    path.parent().map_or(Ok(()), files::private_dir)?;
    files::replace(path, &json, 0o600)
}

fn read(path: &Path) -> Result<Result<Claim, Corrupt>, FileError> {
    let bytes = fs::read(path).map_err(FileError::at("read", path))?;
    let problem = match serde_json::from_slice::<Claim>(&bytes) {
        Ok(claim) if claim.version == VERSION => return Ok(Ok(claim)),
        Ok(claim) => format!("format {} is unknown to this release", claim.version),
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
    fn terms_are_read_and_a_reader_that_knows_none_still_sees_every_held_cpu() {
        let terms = r#""terms":{"idle":"3","node":0,"partition":true,"adopted":"0","bound":"1-4",
            "in_pod":true,"lease":{"from":1,"until":2,"has_cgroup":true},"of_a_later_release":1},"class""#;
        let claim: Claim = serde_json::from_str(&FORMAT_1.replace(r#""class""#, terms)).unwrap();
        assert_eq!((claim.own_cpus().to_string(), claim.terms.node), ("2".to_owned(), Some(0)));
        let written = serde_json::to_string(&claim).unwrap();
        assert_eq!(serde_json::from_str::<Claim>(&written).unwrap(), claim);
        let plain: Record = serde_json::from_str(&written).unwrap();
        assert_eq!(plain, serde_json::from_str(FORMAT_1).unwrap());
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

    #[test]
    fn fuzz_a_record_that_is_accepted_is_stored_as_the_same_claim() {
        crate::fuzz::fuzz(&[FORMAT_1], |bytes, _| {
            if let Ok(claim) = serde_json::from_slice::<Claim>(bytes) {
                assert_eq!(
                    serde_json::from_slice::<Claim>(&serde_json::to_vec(&claim).unwrap()).unwrap(),
                    claim
                );
            }
        });
    }
}

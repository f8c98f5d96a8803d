//! The ledger's files: one record per container, changed only under one lock.
//!
//! Reservations have a folder of their own, so that starting an unreserved container reads only
//! them, however many containers the host has.

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use berth_config::CgroupPath;
use berth_placement::Class;
use berth_sys::files::{self, FileError, unless_gone};
use berth_sys::lock;
use serde::Serialize;
use sha2::{Digest, Sha256};

use crate::claim::Claim;

/// No file of the ledger is larger.
pub(crate) const MAX_FILE_BYTES: u64 = 1 << 20;
const LOCK: &str = "lock";
const WRITER_LOCK: &str = "deferred.lock";
const SEARCH_LOCK: &str = "search.lock";
const COMPLETE: &str = "complete";
const FOLDERS: [Folder; 2] = [Folder::Reserved, Folder::Pooled];

/// A file in the ledger that is not a record this release understands.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct CorruptRecord {
    /// The file.
    pub path: PathBuf,
    /// What is wrong with it.
    pub problem: String,
}

/// One of the ledger's two folders.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Folder {
    /// Containers that own CPUs.
    Reserved,
    /// Pinned and shared containers.
    Pooled,
}

impl From<Class> for Folder {
    fn from(class: Class) -> Self {
        match class {
            Class::Reserved => Self::Reserved,
            Class::Pinned | Class::Shared => Self::Pooled,
        }
    }
}

/// The ledger's files, locked for as long as this value lives. Writing to them changes nothing else
/// on the host; [`Ledger`](crate::Ledger) does both.
#[derive(Debug)]
pub struct Store {
    dir: PathBuf,
    /// `None` for a snapshot, which only reads, and while something slow is being done.
    lock: Option<File>,
}

impl Store {
    /// How long one process may keep another waiting for the lock.
    pub const TIMEOUT: Duration = Duration::from_secs(10);

    /// Waits for the lock of the ledger under `state_dir`.
    pub fn lock(state_dir: &Path) -> Result<Self, FileError> {
        Self::lock_within(state_dir, Self::TIMEOUT)
    }

    pub(crate) fn lock_within(state_dir: &Path, timeout: Duration) -> Result<Self, FileError> {
        let mut store = Self::unlocked(state_dir);
        store.relock(timeout).map(|()| store)
    }

    pub(crate) fn unlocked(state_dir: &Path) -> Self {
        Self { dir: state_dir.join("ledger"), lock: None }
    }

    pub(crate) fn unlock(&mut self) {
        self.lock = None;
    }

    pub(crate) fn relock(&mut self, timeout: Duration) -> Result<(), FileError> {
        self.lock = Some(lock::acquire(&self.file(LOCK), timeout)?);
        Ok(())
    }

    pub(crate) fn is_locked(&self) -> bool {
        self.lock.is_some()
    }

    /// The locks of the ledger under `state_dir`.
    pub fn locks(state_dir: &Path) -> [PathBuf; 3] {
        [LOCK, WRITER_LOCK, SEARCH_LOCK].map(|name| Self::unlocked(state_dir).file(name))
    }

    /// The lock under which deferred cpusets are written.
    pub(crate) fn writer_lock(&self) -> PathBuf {
        self.file(WRITER_LOCK)
    }

    /// The lock under which the host is searched for containers that have no record.
    pub(crate) fn search_lock(&self) -> PathBuf {
        self.file(SEARCH_LOCK)
    }

    pub(crate) fn state_dir(&self) -> &Path {
        self.dir.parent().unwrap_or(&self.dir)
    }

    /// The path of a file beside the folders.
    pub(crate) fn file(&self, name: &str) -> PathBuf {
        self.dir.join(name)
    }

    /// Whether it has been marked as having a record of every container, and has lost no folder since.
    pub(crate) fn is_complete(&self) -> bool {
        self.file(COMPLETE).exists() && FOLDERS.iter().all(|&folder| self.folder(folder).exists())
    }

    pub(crate) fn unmark_complete(&self) -> Result<(), FileError> {
        files::remove(&self.file(COMPLETE))
    }

    pub(crate) fn mark_complete(&self) -> Result<(), FileError> {
        FOLDERS.iter().try_for_each(|&folder| files::private_dir(&self.folder(folder)))?;
        files::replace(&self.file(COMPLETE), &[], 0o600)
    }

    /// Whether a container with another bundle has a claim on `cgroup`, live or stale.
    pub(crate) fn is_claimed_by_another(
        &self,
        cgroup: &CgroupPath,
        bundle: &Path,
    ) -> Result<bool, FileError> {
        Ok(matches!(self.claim(cgroup)?, Some(Ok(claim)) if claim.bundle != bundle))
    }

    /// Everything in a folder, in the order of the file names.
    pub fn claims(&self, folder: Folder) -> Result<Vec<Result<Claim, CorruptRecord>>, FileError> {
        let paths = self.files_in(&self.folder(folder))?;
        paths.iter().filter_map(|path| unless_gone(read(path)).transpose()).collect()
    }

    /// The claim of `cgroup`, in either folder.
    pub fn claim(
        &self,
        cgroup: &CgroupPath,
    ) -> Result<Option<Result<Claim, CorruptRecord>>, FileError> {
        match unless_gone(read(&self.path(Folder::Reserved, cgroup)))? {
            None => unless_gone(read(&self.path(Folder::Pooled, cgroup))),
            found => Ok(found),
        }
    }

    /// Stores a claim, whole or not at all.
    pub fn write(&self, claim: &Claim) -> Result<(), FileError> {
        write_file(&self.path(claim.placement.class.into(), &claim.cgroup), claim)?;
        #[cfg(test)]
        crate::crash::point();
        Ok(())
    }

    /// Removes the record of `cgroup`, readable or not.
    pub fn remove(&self, cgroup: &CgroupPath) -> Result<(), FileError> {
        for folder in FOLDERS {
            files::remove_replaced(&self.path(folder, cgroup))?;
            #[cfg(test)]
            crate::crash::point();
        }
        Ok(())
    }

    /// Removes the record that a container has in the other folder than that of `claim`.
    pub(crate) fn remove_other(&self, claim: &Claim) -> Result<(), FileError> {
        let other = if claim.is_reserved() { Folder::Pooled } else { Folder::Reserved };
        files::remove_replaced(&self.path(other, &claim.cgroup))?;
        #[cfg(test)]
        crate::crash::point();
        Ok(())
    }

    /// Where the record of `cgroup` would be in `folder`.
    pub fn path(&self, folder: Folder, cgroup: &CgroupPath) -> PathBuf {
        self.folder(folder).join(file_name(cgroup.leaf(), cgroup.to_string().as_bytes()))
    }

    /// The folder in which berth's own processes are listed.
    pub(crate) fn shims(&self) -> PathBuf {
        self.dir.join("shims")
    }

    /// The files in one of its folders, sorted.
    pub(crate) fn files_in(&self, dir: &Path) -> Result<Vec<PathBuf>, FileError> {
        let listing = fs::read_dir(dir).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        let entries = unless_gone(listing.map_err(FileError::at("list", dir)))?.unwrap_or_default();
        let is_temporary = |name: &OsString| name.as_encoded_bytes().starts_with(b".");
        let (temporary, mut names): (Vec<_>, Vec<_>) =
            entries.iter().map(fs::DirEntry::file_name).partition(is_temporary);
        // Writers hold the lock, so a temporary file that its holder finds was left by one that died.
        if self.lock.is_some() {
            temporary.iter().try_for_each(|name| files::remove(&dir.join(name)))?;
        }
        names.sort();
        Ok(names.iter().map(|name| dir.join(name)).collect())
    }

    pub(crate) fn folder(&self, folder: Folder) -> PathBuf {
        self.dir.join(match folder {
            Folder::Reserved => "reserved",
            Folder::Pooled => "pooled",
        })
    }
}

/// `label`, for people, and a hash of `key`, so that no two keys share a name.
pub(crate) fn file_name(label: &str, key: &[u8]) -> String {
    let plain = |c: char| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' };
    let label: String = label.chars().take(160).map(plain).collect();
    let hash: String = Sha256::digest(key)[..12].iter().map(|byte| format!("{byte:02x}")).collect();
    format!("{label}.{hash}.json")
}

pub(crate) fn write_file(path: &Path, value: &impl Serialize) -> Result<(), FileError> {
    let json = serde_json::to_vec(value).map_err(FileError::at("encode", path))?;
    let write = || files::replace(path, &json, 0o600);
    match unless_gone(write())? {
        Some(()) => Ok(()),
        None => path.parent().map_or(Ok(()), files::private_dir).and_then(|()| write()),
    }
}

fn read(path: &Path) -> Result<Result<Claim, CorruptRecord>, FileError> {
    let bytes = files::read_bytes(path)?;
    let problem = match serde_json::from_slice::<Claim>(&bytes) {
        Ok(claim) if claim.version == Claim::VERSION => return Ok(Ok(claim)),
        Ok(claim) => format!("format {} is unknown to this release", claim.version),
        Err(error) => error.to_string(),
    };
    Ok(Err(CorruptRecord { path: path.to_owned(), problem }))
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
        let ledger = Store::lock(state.path()).unwrap();
        let record: Claim = serde_json::from_str(FORMAT_1).unwrap();
        assert_eq!(record.placement.cpus.to_string(), "2-3");

        ledger.write(&record).unwrap();
        let name = "ledger/reserved/default--db.d25113f39d35dabfe319c087.json";
        assert_eq!(ledger.path(Folder::Reserved, &record.cgroup), state.path().join(name));
        assert_eq!(ledger.claims(Folder::Reserved).unwrap(), [Ok(record.clone())]);
        assert_eq!(ledger.claims(Folder::Pooled).unwrap(), []);
        assert_eq!(ledger.claim(&record.cgroup).unwrap(), Some(Ok(record.clone())));

        ledger.remove(&record.cgroup).unwrap();
        assert_eq!(ledger.claim(&record.cgroup).unwrap(), None);
    }

    #[test]
    fn terms_are_read_and_a_reader_that_knows_none_still_sees_every_held_cpu() {
        let terms = r#""terms":{"idle":"3","node":0,"partition":true,"adopted":"0","bound":"1-4",
            "in_pod":true,"lease":{"from":1,"until":2,"has_cgroup":true},"of_a_later_release":1},"class""#;
        let claim: Claim = serde_json::from_str(&FORMAT_1.replace(r#""class""#, terms)).unwrap();
        assert_eq!((claim.own_cpus().to_string(), claim.terms.node), ("2".to_owned(), Some(0)));
        let written = serde_json::to_string(&claim).unwrap();
        assert_eq!(serde_json::from_str::<Claim>(&written).unwrap(), claim);
        let mut plain: serde_json::Value = serde_json::from_str(&written).unwrap();
        plain.as_object_mut().unwrap().remove("terms").unwrap();
        let plain: Claim = serde_json::from_value(plain).unwrap();
        assert_eq!(plain, serde_json::from_str(FORMAT_1).unwrap());
    }

    #[test]
    fn torn_and_newer_records_are_reported_by_name() {
        let state = tempfile::tempdir().unwrap();
        let ledger = Store::lock(state.path()).unwrap();
        let record: Claim = serde_json::from_str(FORMAT_1).unwrap();
        ledger.write(&record).unwrap();
        let path = ledger.path(Folder::Reserved, &record.cgroup);
        for content in [&FORMAT_1[..40], &FORMAT_1.replace(":1,", ":2,")] {
            fs::write(&path, content).unwrap();
            let listed = ledger.claims(Folder::Reserved).unwrap();
            assert!(matches!(&listed[..], [Err(corrupt)] if corrupt.path == path));
        }
    }

    #[test]
    fn fuzz_a_record_that_is_accepted_is_stored_as_the_same_claim() {
        berth_fuzz::fuzz(&[FORMAT_1], |bytes, _| {
            if let Ok(claim) = serde_json::from_slice::<Claim>(bytes) {
                assert_eq!(
                    serde_json::from_slice::<Claim>(&serde_json::to_vec(&claim).unwrap()).unwrap(),
                    claim
                );
            }
        });
    }
}

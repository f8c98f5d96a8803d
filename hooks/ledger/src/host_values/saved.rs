//! The file with the original values. It is beside the ledger's folder, so that it survives the loss
//! of that. docs/ledger.md describes the format.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use berth_sys::files::{self, FileError, unless_gone};
use serde::{Deserialize, Serialize};

use super::object::Object;
use crate::store;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Saved {
    pub values: BTreeMap<Object, Entry>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub original: String,
    /// The values that it can have unless someone else has changed it: the one last seen, and those
    /// that berth has begun to write since.
    pub expected: Vec<String>,
    /// Set until the last of those is known to have been written.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_writing: bool,
    /// A value that the kernel has refused, and would again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub refused: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct File {
    boot_id: String,
    values: Vec<(Object, Entry)>,
}

impl Saved {
    pub fn path(state_dir: &Path) -> PathBuf {
        state_dir.join("host/saved.json")
    }

    /// What an earlier boot has saved does not count.
    pub fn read(state_dir: &Path) -> Result<Self, FileError> {
        let path = Self::path(state_dir);
        let Some(text) = unless_gone(files::read(&path))? else { return Ok(Self::default()) };
        Ok(match serde_json::from_str::<File>(&text) {
            Ok(File { boot_id: then, values }) if then == boot_id()? => {
                Self { values: values.into_iter().collect() }
            }
            Ok(_) => Self::default(),
            Err(error) => {
                log::warn!("the host's original values are lost: {path:?} is unreadable: {error}");
                Self::default()
            }
        })
    }

    pub fn write(&self, state_dir: &Path) -> Result<(), FileError> {
        let path = Self::path(state_dir);
        if self.values.is_empty() {
            return files::remove_replaced(&path);
        }
        let values = self.values.clone().into_iter().collect();
        store::write_file(&path, &File { boot_id: boot_id()?, values })
    }

    pub fn last_written(&self, object: &Object) -> Option<&String> {
        self.values.get(object)?.expected.last()
    }
}

fn boot_id() -> Result<String, FileError> {
    files::parse(Path::new("/proc/sys/kernel/random/boot_id"))
}

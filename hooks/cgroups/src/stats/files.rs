//! Reading numbers from a cgroup's files. A file that cannot be read costs only its own numbers.

use std::cell::Cell;
use std::path::PathBuf;
use std::str::FromStr;

use berth_sys::files;

/// A cgroup's directory, if the host has the hierarchy.
pub struct Files {
    dir: Option<PathBuf>,
    has_read: Cell<bool>,
}

/// A flat keyed file, such as `memory.stat`: lines of `name value`. Empty if it could not be read.
#[derive(Debug, Clone, Default)]
pub struct Table(String);

impl Files {
    pub fn new(dir: impl Into<Option<PathBuf>>) -> Self {
        Self { dir: dir.into(), has_read: Cell::new(false) }
    }

    /// What `read` returns, unless it could read no file at all.
    pub fn group<T>(&self, read: impl FnOnce(&Self) -> T) -> Option<T> {
        let before = self.has_read.replace(false);
        let group = Some(read(self)).filter(|_| self.has_read.get());
        self.has_read.set(before || group.is_some());
        group
    }

    pub fn text(&self, file: &str) -> Option<String> {
        files::read(&self.dir.as_ref()?.join(file)).ok().inspect(|_| self.has_read.set(true))
    }

    pub fn table(&self, file: &str) -> Table {
        Table(self.text(file).unwrap_or_default())
    }

    /// A file of one number. `max` reads as the largest.
    pub fn number(&self, file: &str) -> Option<u64> {
        match self.text(file)?.trim() {
            "max" => Some(u64::MAX),
            text => text.parse().ok(),
        }
    }

    /// The huge page sizes that there are files for, such as `2MB`.
    pub fn huge_page_sizes(&self, suffix: &str) -> Vec<String> {
        let names = self.dir.iter().flat_map(std::fs::read_dir).flatten().flatten();
        let mut sizes: Vec<String> = names
            .filter_map(|entry| {
                let name = entry.file_name().into_string().ok()?;
                let size = name.strip_prefix("hugetlb.")?.strip_suffix(suffix)?;
                (!size.contains('.')).then(|| size.to_owned())
            })
            .collect();
        sizes.sort();
        sizes
    }
}

impl Table {
    /// The value of the line `name`.
    pub fn get(&self, name: &str) -> Option<u64> {
        self.0.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
    }
}

/// The value of `name=value` among a line's words.
pub fn field<T: FromStr>(line: &str, name: &str) -> Option<T> {
    line.split(' ').find_map(|word| word.strip_prefix(name)?.strip_prefix('=')?.parse().ok())
}

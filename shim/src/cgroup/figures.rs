//! Reading figures from a cgroup's files. One that cannot be read costs only its own.

use std::cell::Cell;
use std::path::PathBuf;
use std::str::FromStr;

use berth_hooks::files;

/// A cgroup's directory, if the host has the hierarchy.
pub struct Files {
    dir: Option<PathBuf>,
    has_read: Cell<bool>,
}

/// A file of `name value` lines; empty if it could not be read.
pub struct Table(String);

impl Files {
    pub fn new(dir: impl Into<Option<PathBuf>>) -> Self {
        Self { dir: dir.into(), has_read: Cell::new(false) }
    }

    /// The figures that `read` gathers, unless it could read no file at all.
    pub fn group<T>(&self, read: impl FnOnce(&Self) -> T) -> Option<T> {
        let before = self.has_read.replace(false);
        let figures = Some(read(self)).filter(|_| self.has_read.get());
        self.has_read.set(before || figures.is_some());
        figures
    }

    /// The same files, of which reading one does not make a [`group`](Self::group).
    pub fn aside(&self) -> Self {
        Self::new(self.dir.clone())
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

    /// containerd's messages have no way to say "absent" of a single number.
    pub fn or_unset(&self, file: &str) -> u64 {
        self.number(file).unwrap_or(0)
    }

    /// The value of `name=value` in the first line of `file` that starts with `line`.
    pub fn field<T: FromStr>(&self, file: &str, line: &str, name: &str) -> Option<T> {
        field(self.text(file)?.lines().find(|it| it.starts_with(line))?, name)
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

    /// Each device of `rdma.current` or `rdma.max`, with its handles and its objects.
    pub fn rdma(&self, file: &str) -> Vec<(String, u32, u32)> {
        let entry = |line: &str| {
            let count = |name| match field::<String>(line, name)?.as_str() {
                "max" => Some(u32::MAX),
                text => text.parse().ok(),
            };
            Some((line.split(' ').next()?.to_owned(), count("hca_handle")?, count("hca_object")?))
        };
        self.text(file).unwrap_or_default().lines().filter_map(entry).collect()
    }
}

impl Table {
    pub fn get(&self, name: &str) -> Option<u64> {
        self.0.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
    }

    /// As [`Files::or_unset`].
    pub fn or_unset(&self, name: &str) -> u64 {
        self.get(name).unwrap_or(0)
    }
}

/// The value of `name=value` among a line's words.
pub fn field<T: FromStr>(line: &str, name: &str) -> Option<T> {
    line.split(' ').find_map(|word| word.strip_prefix(name)?.strip_prefix('=')?.parse().ok())
}

/// Fills fields of a metrics message from the [`Table`] lines of the same names.
macro_rules! copy_fields {
    ($table:expr => $message:expr; $($field:ident)*) => {
        $($message.$field = $table.or_unset(stringify!($field));)*
    };
}
pub(super) use copy_fields;

/// The `RdmaStat` of either version, whose types are alike but distinct.
macro_rules! rdma_stat {
    ($files:expr) => {
        $files.group(|files| {
            let entries = |file| {
                let entry = |(device, hca_handles, hca_objects)| RdmaEntry {
                    device,
                    hca_handles,
                    hca_objects,
                    ..RdmaEntry::default()
                };
                files.rdma(file).into_iter().map(entry).collect()
            };
            let (current, limit) = (entries("rdma.current"), entries("rdma.max"));
            RdmaStat { current, limit, ..RdmaStat::default() }
        })
    };
}
pub(super) use rdma_stat;

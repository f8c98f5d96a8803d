//! The log of events under `logs.dir`: one JSON object a line, in a file and its predecessor.

use std::collections::HashSet;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use berth_sys::files::{self, FileError, unless_gone};

use super::event::Event;
use super::queue::{self, queued};

/// The size at which the file replaces its predecessor.
pub const MAX_BYTES: u64 = 4 << 20;

/// The file, its predecessor and the queue's folder. A new event changes one of them.
pub fn paths(state_dir: &Path, log_dir: &Path) -> [PathBuf; 3] {
    let [current, previous] = files_in(log_dir);
    [current, previous, queue::dir(state_dir)]
}

fn files_in(log_dir: &Path) -> [PathBuf; 2] {
    ["events.jsonl", "events.jsonl.1"].map(|name| log_dir.join(name))
}

/// Every event that is kept, oldest first. A line that is torn, or of an unknown kind, is left out.
pub fn read(state_dir: &Path, log_dir: &Path) -> Result<Vec<Event>, FileError> {
    // They are read in the order in which an event passes through them, so none is missed.
    let queued = queued(state_dir, log_dir)?;
    let read = |path: PathBuf| unless_gone(files::read_bounded(&path, 2 * MAX_BYTES));
    let [current, previous] = files_in(log_dir).map(read);
    let texts = [previous?, current?];
    let lines = texts.iter().flatten().flat_map(|text| text.split(|&byte| byte == b'\n'));
    let mut events = Vec::from_iter(lines.flat_map(serde_json::from_slice).chain(queued));
    let mut seen = HashSet::new();
    events.retain(|it: &Event| seen.insert(it.key()));
    Ok(events)
}

/// Returns once `events` are on the disk. The caller ensures that there is one writer at a time.
pub fn append(log_dir: &Path, events: &[Event]) -> Result<(), FileError> {
    let [current, previous] = files_in(log_dir);
    let append = || {
        DirBuilder::new().recursive(true).mode(0o750).create(log_dir)?;
        let mut file = open(&current)?;
        for event in events {
            let line = serde_json::to_string(event)? + "\n";
            if file.metadata()?.len() + line.len() as u64 >= MAX_BYTES {
                file.sync_data().and_then(|()| fs::rename(&current, &previous))?;
                file = open(&current)?;
            }
            file.write_all(line.as_bytes())?;
        }
        file.sync_data()
    };
    append().map_err(FileError::at("write", &current))
}

/// Opens the file for appending, and ends its last line if a crash or a full disk has torn that.
fn open(path: &Path) -> io::Result<File> {
    let mut file = File::options().read(true).append(true).create(true).mode(0o640).open(path)?;
    let mut last = *b"\n";
    if let Some(offset) = file.metadata()?.len().checked_sub(1) {
        file.read_exact_at(&mut last, offset)?;
    }
    if last != *b"\n" {
        file.write_all(b"\n")?;
    }
    Ok(file)
}

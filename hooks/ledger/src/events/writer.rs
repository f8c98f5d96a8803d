//! The detached process that moves events from the queue to their log.

use std::path::Path;
use std::time::Duration;

use berth_sys::files::{self, FileError};
use berth_sys::lock;

use super::{log_file, queue};

/// After this long on a stalled disk, the writer leaves the queue to a later one.
const TIMEOUT: Duration = Duration::from_secs(30);

/// The whole life of that process.
pub fn run_writer(state_dir: &Path) -> Result<(), FileError> {
    let _ = rustix::thread::set_name(c"berth-events");
    let _ = std::thread::Builder::new().spawn(|| {
        std::thread::sleep(TIMEOUT);
        std::process::exit(1)
    });
    write_queued(state_dir)
}

/// Returns at once if another process is writing. That one looks again after it has unlocked.
pub fn write_queued(state_dir: &Path) -> Result<(), FileError> {
    while !queue::files_of(state_dir)?.is_empty() {
        let Some(_lock) = lock::try_acquire(&state_dir.join("events.lock"))? else { break };
        let mut entries = Vec::new();
        for path in queue::files_of(state_dir)? {
            match queue::read(&path) {
                Some(queued) => entries.push((queued, path)),
                None => files::remove(&path)?,
            }
        }
        // Runtimes with their own settings can share a state directory, and have different logs.
        entries.sort_by(|(a, _), (b, _)| a.log_dir.cmp(&b.log_dir));
        let write = |group: &[(queue::Queued, std::path::PathBuf)]| {
            let events = Vec::from_iter(group.iter().map(|(it, _)| it.event.clone()));
            log_file::append(&group[0].0.log_dir, &events)?;
            group.iter().try_for_each(|(_, path)| files::remove(path))
        };
        let groups = entries.chunk_by(|(a, _), (b, _)| a.log_dir == b.log_dir);
        groups.map(write).fold(Ok(()), Result::and)?;
    }
    Ok(())
}

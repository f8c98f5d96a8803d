//! The detached process that moves events from the queue to their log.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use berth_sys::files::{self, FileError};
use berth_sys::lock;

use super::{log_file, queue};

/// The argument for which each of berth's programs calls [`run_writer`]. The next one is `state_dir`.
pub const WRITER_ACTION: &str = "write-events";
/// After this long on a stalled disk, the writer leaves the queue to a later one.
const TIMEOUT: Duration = Duration::from_secs(30);

/// Starts the writer if this thread has queued an event since it last called this.
pub fn start_writer() {
    if let Some(state_dir) = queue::HAS_QUEUED.take() {
        start_writer_for(&state_dir);
    }
}

/// Executes this program as the writer, and does not wait for it.
pub fn start_writer_for(state_dir: &Path) {
    let mut command = Command::new("/proc/self/exe");
    command.arg0(std::env::args_os().next().unwrap_or_default()).arg(WRITER_ACTION).arg(state_dir);
    // Whoever runs a hook waits for its streams to be closed.
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    if let Err(error) = command.current_dir("/").process_group(0).spawn() {
        log::warn!("start a process to write events: {error}");
    }
}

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

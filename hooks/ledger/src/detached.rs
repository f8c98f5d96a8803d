//! Starting the processes that carry on after a change to the ledger: the writer of events, and the
//! watcher of the host's values. Each is the calling program, executed again.
//!
//! The ledger only notes which are needed, since a program that uses it may not know their arguments.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use berth_sys::{lock, process};

/// The argument for which each of berth's programs calls [`run_writer`](crate::events::run_writer).
/// The next one is `state_dir`.
pub const WRITE_EVENTS: &str = "write-events";
/// The same for [`watch_host`](crate::watch_host).
pub const WATCH_HOST: &str = "watch-host";

thread_local! {
    static NEEDED: RefCell<BTreeMap<&'static str, PathBuf>> = const { RefCell::new(BTreeMap::new()) };
}

/// Notes that [`start_needed`] is to start the process for `action`.
pub fn need(action: &'static str, state_dir: &Path) {
    NEEDED.with_borrow_mut(|needed| needed.insert(action, state_dir.to_owned()));
}

/// [`need`] for the watcher, unless one is running. One that is about to exit looks again after it
/// has given up its lock.
pub(crate) fn need_watcher(state_dir: &Path) {
    // The holder of a lock would free it by asking.
    let is_watcher = std::env::args_os().nth(1).is_some_and(|action| action == WATCH_HOST);
    if !is_watcher && lock::holder(&watcher_lock(state_dir)).is_none() {
        need(WATCH_HOST, state_dir);
    }
}

pub(crate) fn watcher_lock(state_dir: &Path) -> PathBuf {
    state_dir.join("watch.lock")
}

/// Starts the processes that this thread has needed since it last called this, and does not wait for
/// them. One that finds another doing its work exits at once.
pub fn start_needed() {
    for (action, state_dir) in NEEDED.take() {
        // Whoever ran this program may have left it descriptors, and wait for them to be closed.
        let _ = process::close_all_on_exec();
        let mut command = Command::new("/proc/self/exe");
        command.arg0(std::env::args_os().next().unwrap_or_default()).arg(action).arg(state_dir);
        // Whoever runs a hook waits for its streams to be closed.
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        if let Err(error) = command.current_dir("/").process_group(0).spawn() {
            log::warn!("start {action}: {error}");
        }
    }
}

//! Returning CPUs to the pool later, when the ledger's lock or systemd could not be had in time.
//!
//! The next create or delete on the host would do it, but there may be none, and the container's shim
//! may be gone by then. So a detached process keeps trying.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use berth_cgroups::Layout;
use berth_config::names::SHIM_BINARY;
use berth_ledger::{Ledger, detached};
use berth_sys::{describe, lock, logger};

/// The argument that makes the binary that process. The next one is the state directory.
pub const ACTION: &str = "recover";
const RETRY_INTERVAL: Duration = Duration::from_millis(500);
const TIMEOUT: Duration = Duration::from_secs(600);
/// One such process is enough. One that is still there after this long has yet to succeed.
const OTHER_PROCESS_TIMEOUT: Duration = Duration::from_secs(2);

/// Starts the process. It begins when the caller has exited, since a caller can keep a claim alive.
pub fn start(state_dir: &Path) {
    let mut command = Command::new("/proc/self/exe");
    command.arg0(SHIM_BINARY).arg(ACTION).arg(state_dir).current_dir("/").process_group(0);
    match command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn() {
        Ok(child) => std::mem::forget(child),
        Err(error) => log::warn!("start a process to return CPUs to the pool: {error}"),
    }
}

/// The whole life of that process.
pub fn run() -> Result<()> {
    let state_dir = std::env::args_os().nth(2).context("no state directory")?;
    let (state_dir, layout) = (Path::new(&state_dir), Layout::detect()?);
    logger::init_for_shim(false, ACTION);
    rustix::thread::set_name(c"berth-recover")?;
    std::io::read_to_string(std::io::stdin())?;
    let Ok(_only) = lock::acquire(&state_dir.join("recover.lock"), OTHER_PROCESS_TIMEOUT) else {
        return Ok(());
    };
    let deadline = Instant::now() + TIMEOUT;
    loop {
        let attempt = Ledger::lock(state_dir, &layout).and_then(|mut ledger| {
            ledger.write_deferred(Ledger::TIMEOUT).map(|()| ledger.has_unfinished_work())
        });
        detached::start_needed();
        match attempt {
            Ok(false) => return Ok(()),
            Err(error) if Instant::now() > deadline => {
                log::warn!("return CPUs to the pool: {}; run berth doctor", describe(&error));
                return Ok(());
            }
            Ok(true) if Instant::now() > deadline => return Ok(()),
            _ => std::thread::sleep(RETRY_INTERVAL),
        }
    }
}

//! `delete`: clean up after a server that has died. containerd also runs this after every clean
//! exit, and waits for it; then the bundle has no record, and there is nothing to do.

use std::fs::File;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use berth_engine::Bundle;
use berth_sys::process::{self, Fork};
use berth_sys::{Channel, describe, logger, poll};
use containerd_shim::Flags;
use containerd_shim_protos::api::DeleteResponse;
use rustix::event::PollFlags;

use super::invocation::bundle_dir;
use crate::exit::Exit;
use crate::{socket, worker};

/// The status of a container that had to be killed.
const KILLED: u32 = 137;
/// containerd kills this command after 5 s (`cleanupTimeout`), and then reports status 255.
const ANSWER_WITHIN: Duration = Duration::from_secs(4);

pub fn delete(flags: &Flags) -> Result<DeleteResponse> {
    logger::init_for_shim(flags.debug, &flags.id);
    let bundle = Bundle::new(match flags.bundle.as_str() {
        "" => bundle_dir()?,
        dir => std::path::absolute(dir)?,
    });
    // An error would lose the exit status, and containerd would remove the bundle all the same.
    let warn = |error: anyhow::Error| log::warn!("delete: {}", describe(error.as_ref()));
    if !matches!(bundle.read_record(), Ok(None)) {
        delete_in_child(&bundle).unwrap_or_else(warn);
    }
    // After the cleanup, since this also has a live server look for abandoned containers.
    if let Ok(Some(address)) = bundle.read_address() {
        socket::remove_if_dead(&address).unwrap_or_else(warn);
    }
    let exit = Exit::load(&bundle).ok().flatten().unwrap_or_else(|| Exit::now(KILLED));
    Ok(DeleteResponse {
        pid: bundle.read_pid().ok().flatten().unwrap_or(0),
        exit_status: exit.status,
        exited_at: Some(exit.at.into()).into(),
        ..Default::default()
    })
}

/// Works in a child, which carries on if the answer cannot wait for it.
fn delete_in_child(bundle: &Bundle) -> Result<()> {
    let (ours, theirs) = Channel::pair()?;
    if let Fork::Child = process::fork()? {
        let work = || {
            let null = File::options().write(true).open("/dev/null")?;
            rustix::stdio::dup2_stdout(&null).and(rustix::stdio::dup2_stderr(&null))?;
            worker::delete(bundle)
        };
        let result = work().map_err(|error| describe(error.as_ref()));
        berth_ledger::detached::start_needed();
        let _ = theirs.send(&result, &[]);
        process::exit_now(0)
    }
    drop(theirs);
    let is_done = poll::wait_for(&ours, PollFlags::IN, Instant::now() + ANSWER_WITHIN)?;
    ensure!(is_done, "the cleanup goes on in the background");
    match ours.receive::<Result<(), String>>()? {
        Some((result, _)) => result.map_err(anyhow::Error::msg),
        None => bail!("the cleanup was killed"),
    }
}

//! Named places at which a test can kill a process, stop it or make it fail.
//!
//! They exist only with the `failpoints` feature, which no release has. `$BERTH_FAILPOINTS` names a
//! directory. A test arms a failpoint by writing `kill`, `stop` or `error` to the file of that name
//! there. The first process to reach it renames the file to `NAME.PID`, and acts on it.

use std::io;

/// Does nothing, since this build has no failpoints.
#[cfg(not(feature = "failpoints"))]
#[inline(always)]
pub fn reach(_name: &'static str) -> io::Result<()> {
    Ok(())
}

/// Acts on the failpoint `name`, if it is armed.
#[cfg(feature = "failpoints")]
pub fn reach(name: &'static str) -> io::Result<()> {
    use rustix::process::{Signal, getpid, kill_process};

    let Some(dir) = std::env::var_os("BERTH_FAILPOINTS") else { return Ok(()) };
    let armed = std::path::Path::new(&dir).join(name);
    let hit = armed.with_file_name(format!("{name}.{}", std::process::id()));
    if std::fs::rename(&armed, &hit).is_err() {
        return Ok(());
    }
    match std::fs::read_to_string(&hit)?.trim() {
        "kill" => Ok(kill_process(getpid(), Signal::KILL)?),
        "stop" => Ok(kill_process(getpid(), Signal::STOP)?),
        _ => Err(io::Error::other(format!("failpoint {name}"))),
    }
}

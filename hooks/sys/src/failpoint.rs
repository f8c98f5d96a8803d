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
    use std::fs::File;
    use std::sync::LazyLock;

    use rustix::fs::{Mode, OFlags, openat, renameat};
    use rustix::process::{Signal, getpid, kill_process};

    // It stays open, since a worker may enter a container's mount namespace.
    static DIR: LazyLock<Option<File>> =
        LazyLock::new(|| File::open(std::env::var_os("BERTH_FAILPOINTS")?).ok());

    let hit = format!("{name}.{}", std::process::id());
    let Some(dir) = DIR.as_ref().filter(|dir| renameat(dir, name, dir, &hit).is_ok()) else {
        return Ok(());
    };
    let file = File::from(openat(dir, hit, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?);
    match io::read_to_string(file)?.trim() {
        "kill" => Ok(kill_process(getpid(), Signal::KILL)?),
        "stop" => Ok(kill_process(getpid(), Signal::STOP)?),
        _ => Err(io::Error::other(format!("failpoint {name}"))),
    }
}

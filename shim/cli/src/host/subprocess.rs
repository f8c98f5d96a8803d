//! Runs a program with a timeout, and captures its output.

use std::fs::File;
use std::io::{Read, Seek};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use berth_sys::files::memfd;

const TIMEOUT: Duration = Duration::from_secs(30);

/// Returns a command's standard output. If it fails, the error is the last line of its standard
/// error.
pub fn output(command: &mut Command) -> Result<String> {
    let program = Path::new(command.get_program()).to_owned();
    // Unlike a pipe, a file never blocks the child, so nothing has to read while it runs.
    let (stdout, stderr) = (memfd()?, memfd()?);
    command.stdin(Stdio::null()).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
    let mut child = command.spawn().with_context(|| format!("run {program:?}"))?;
    let deadline = Instant::now() + TIMEOUT;
    let status = loop {
        match child.try_wait()? {
            Some(status) => break status,
            None if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(5)),
            None => {
                child.kill().and_then(|()| child.wait())?;
                bail!("{program:?} gave no answer in {} s", TIMEOUT.as_secs());
            }
        }
    };
    let message = read(stderr)?;
    let message = message.lines().rfind(|line| !line.trim().is_empty());
    ensure!(status.success(), "{}", message.unwrap_or(&status.to_string()));
    read(stdout)
}

fn read(mut file: File) -> Result<String> {
    let mut bytes = Vec::new();
    file.rewind().and_then(|()| file.read_to_end(&mut bytes))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

//! The engines' daemons on this node, and running their programs.

use std::fs::File;
use std::io::{Read, Seek};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::program::is_program;
use crate::tool::doctor::threads::{self, Process};

const TIMEOUT: Duration = Duration::from_secs(30);

/// A running daemon.
pub struct Daemon {
    pub process: Process,
    /// Its command line, without the program.
    pub arguments: Vec<String>,
}

impl Daemon {
    /// Those of a name. What they name is executed, so they must be ours, and in no container.
    pub fn all(name: &str) -> Vec<Self> {
        let describe = |process: Process| {
            let line = std::fs::read(format!("/proc/{}/cmdline", process.pid)).unwrap_or_default();
            let line = String::from_utf8_lossy(&line);
            let arguments = line.split_terminator('\0').skip(1).map(str::to_owned).collect();
            Self { process, arguments }
        };
        threads::processes()
            .filter(|it| it.name == name && it.is_our_equal())
            .map(describe)
            .collect()
    }

    /// The values of a flag, under any of its names and with any number of dashes.
    pub fn flags(&self, names: &[&str]) -> Vec<&str> {
        let value = |(at, word): (usize, &'_ String)| {
            let flag = word.strip_prefix('-')?.trim_start_matches('-');
            let (name, is_joined) = flag.split_once('=').map_or((flag, false), |it| (it.0, true));
            match names.contains(&name).then_some(is_joined)? {
                true => Some(self.arguments[at].split_once('=')?.1),
                false => self.arguments.get(at + 1).map(String::as_str),
            }
        };
        self.arguments.iter().enumerate().filter_map(value).collect()
    }

    /// The path that it was last given in a flag, or else `default`.
    pub fn path(&self, names: &[&str], default: &str) -> PathBuf {
        self.link("cwd").join(self.flags(names).last().unwrap_or(&default))
    }

    /// The program that a restart would run, which after an upgrade is not the one that runs.
    pub fn program(&self) -> Option<PathBuf> {
        let program = PathBuf::from(self.link("exe").to_str()?.trim_end_matches(" (deleted)"));
        Some(program).filter(|it| is_program(it))
    }

    fn link(&self, name: &str) -> PathBuf {
        std::fs::read_link(format!("/proc/{}/{name}", self.process.pid)).unwrap_or_default()
    }
}

/// What a command prints. If it fails, the error is its last line of standard error.
pub fn output(command: &mut Command) -> Result<String> {
    let program = Path::new(command.get_program()).to_owned();
    // Unlike a pipe, a file takes all output without a reader.
    let scratch = || memfd_create("output", MemfdFlags::CLOEXEC).map(File::from);
    let (stdout, stderr) = (scratch()?, scratch()?);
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
    let complaint = read(stderr)?;
    let complaint = complaint.lines().rfind(|line| !line.trim().is_empty());
    ensure!(status.success(), "{}", complaint.unwrap_or(&status.to_string()));
    read(stdout)
}

fn read(mut file: File) -> Result<String> {
    let mut bytes = Vec::new();
    file.rewind().and_then(|()| file.read_to_end(&mut bytes))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flag_is_found_in_each_spelling_and_a_value_is_no_flag() {
        let line = "-c a --config=b=1 -config c --state c --root=-c";
        let daemon = Daemon {
            process: Process { pid: 0, name: String::new() },
            arguments: line.split(' ').map(str::to_owned).collect(),
        };
        assert_eq!(daemon.flags(&["c", "config"]), ["a", "b=1", "c"]);
    }
}

//! Finds the running daemons of container managers, and reads their command lines.

use std::path::PathBuf;

use berth_sys::program::is_program;

use super::process::{self, Process};

/// A running daemon.
pub struct Daemon {
    pub process: Process,
    /// Its command line, without the program.
    pub arguments: Vec<String>,
}

impl Daemon {
    /// The running daemons called `name`. Callers execute programs that these point to, so only
    /// those that pass [`Process::is_trusted`] are returned.
    pub fn all(name: &str) -> Vec<Self> {
        let describe = |process: Process| {
            let line = std::fs::read(format!("/proc/{}/cmdline", process.pid)).unwrap_or_default();
            let line = String::from_utf8_lossy(&line);
            let arguments = line.split_terminator('\0').skip(1).map(str::to_owned).collect();
            Self { process, arguments }
        };
        // A child of a daemon has its name until it executes another program.
        let is_daemon =
            |it: &Process| it.name == name && it.parent_name().is_some_and(|it| it != name);
        process::list().filter(|it| is_daemon(it) && it.is_trusted()).map(describe).collect()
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

    /// The last value of a flag, or else `default`, resolved against the daemon's working
    /// directory.
    pub fn path(&self, names: &[&str], default: &str) -> PathBuf {
        self.process.link("cwd").join(self.flags(names).last().unwrap_or(&default))
    }

    /// The executable that a restart would run. After an upgrade, it differs from the running one.
    pub fn program(&self) -> Option<PathBuf> {
        let program =
            PathBuf::from(self.process.link("exe").to_str()?.trim_end_matches(" (deleted)"));
        Some(program).filter(|it| is_program(it))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flag_is_found_in_each_spelling_and_a_value_is_not_taken_for_a_flag() {
        let line = "-c a --config=b=1 -config c --state c --root=-c";
        let daemon = Daemon {
            process: Process { pid: 0, name: String::new() },
            arguments: line.split(' ').map(str::to_owned).collect(),
        };
        assert_eq!(daemon.flags(&["c", "config"]), ["a", "b=1", "c"]);
    }
}

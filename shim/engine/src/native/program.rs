//! The program that a process executes: its environment, and where it is in the image.

use std::collections::HashSet;
use std::ffi::CString;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::os::fd::{BorrowedFd, OwnedFd};

use anyhow::{Context, Result, anyhow};
use berth_config::names::CHECK_COMMAND;
use nix::unistd::{execve, execveat};
use oci_spec::runtime::Process;
use rustix::fs::{Access, AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use super::role::Role;

/// Bounds on what is read of the image's `/etc/passwd`, which can be anything.
const MAX_PASSWD_BYTES: u64 = 64 << 20;
const MAX_PASSWD_LINE: u64 = 64 << 10;

/// The arguments of `execve`.
pub struct Program<'a> {
    path: CString,
    /// berth's own executable, if that runs in place of a file of the image.
    built_in: Option<BorrowedFd<'a>>,
    args: Vec<CString>,
    env: Vec<CString>,
}

impl<'a> Program<'a> {
    /// The spec's environment in order, with the last value of each name, and with `HOME`, as in
    /// runc's `prepareEnv`.
    pub fn environment(process: &Process) -> Result<Vec<CString>> {
        let mut seen = HashSet::new();
        let last_first = process.env().iter().flatten().rev();
        let distinct = last_first.filter(|entry| seen.insert(entry.split('=').next()));
        let mut env: Vec<_> = distinct.filter(|entry| *entry != "HOME=").cloned().collect();
        env.reverse();
        if !env.iter().any(|entry| entry.starts_with("HOME=")) {
            env.push(format!("HOME={}", home(process.user().uid()).as_deref().unwrap_or("/")));
        }
        Ok(env.into_iter().map(CString::new).collect::<Result<_, _>>()?)
    }

    /// Looks the command up as the calling user. dockerd derives the exit codes 126 and 127 from
    /// the text of these errors (`setExitCodeFromError`).
    /// `built_in` runs if the image has no such command.
    pub fn find(
        process: &Process,
        env: Vec<CString>,
        built_in: Option<BorrowedFd<'a>>,
    ) -> Result<Self> {
        let args = process.args().as_deref().unwrap_or_default();
        let name = args.first().map_or("", String::as_str);
        let found = if name.contains('/') {
            check_executable(name).map(|()| name.to_owned()).map_err(anyhow::Error::from)
        } else {
            let search = env.iter().find_map(|entry| entry.to_str().ok()?.strip_prefix("PATH="));
            let dirs = search.unwrap_or_default().split(':').filter(|dir| dir.starts_with('/'));
            dirs.map(|dir| format!("{}/{name}", dir.trim_end_matches('/')))
                .find(|path| check_executable(path).is_ok())
                .ok_or_else(|| anyhow!("executable file not found in $PATH"))
        };
        let built_in = built_in.filter(|_| found.is_err());
        let found = if built_in.is_some() { Ok(name.to_owned()) } else { found };
        let path = CString::new(found.with_context(|| format!("exec: {name:?}"))?)?;
        let args = args.iter().map(|arg| CString::new(arg.as_str())).collect::<Result<_, _>>()?;
        Ok(Self { path, built_in, args, env })
    }

    pub fn env(&self) -> &[CString] {
        &self.env
    }

    /// Returns only if execve(2) fails.
    pub fn execute(&self) -> anyhow::Error {
        let Err(errno) = match self.built_in {
            Some(file) => {
                execveat(file, c"", &self.args, &self.env, nix::fcntl::AtFlags::AT_EMPTY_PATH)
            }
            None => execve(&self.path, &self.args, &self.env),
        };
        anyhow::Error::from(errno).context(format!("exec {}", self.path.to_string_lossy()))
    }
}

/// The worker's own executable, if `process` is an exec of `berth-check`. That is a sealed view, which
/// the container cannot write through.
pub fn open_built_in(process: &Process, role: Role) -> Result<Option<OwnedFd>> {
    let is_check = process.args().iter().flatten().next().is_some_and(|name| name == CHECK_COMMAND);
    let open = || rustix::fs::open("/proc/self/exe", OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
    (is_check && role == Role::Exec).then(open).transpose().context("open berth's executable")
}

fn check_executable(path: &str) -> Result<(), Errno> {
    let stat = rustix::fs::stat(path)?;
    if FileType::from_raw_mode(stat.st_mode) == FileType::Directory {
        return Err(Errno::ISDIR);
    }
    match rustix::fs::accessat(CWD, path, Access::EXEC_OK, AtFlags::EACCESS) {
        // A seccomp profile that predates faccessat2(2) denies it, so go by the mode.
        Err(Errno::NOSYS | Errno::PERM) if stat.st_mode & 0o111 != 0 => Ok(()),
        Err(Errno::NOSYS | Errno::PERM) => Err(Errno::ACCESS),
        result => result,
    }
}

/// The home directory of `uid` in the image's `/etc/passwd`. getpwuid(3) would load the image's NSS
/// modules into this process, which is still privileged.
fn home(uid: u32) -> Option<String> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file =
        rustix::fs::openat2(CWD, "/etc/passwd", flags, Mode::empty(), ResolveFlags::NO_MAGICLINKS);
    let file = File::from(file.ok()?);
    // Reading a device or a file of /proc can have side effects. Those have size 0.
    file.metadata().ok().filter(|meta| meta.is_file() && meta.len() > 0)?;
    find_home(BufReader::new(file.take(MAX_PASSWD_BYTES)), uid)
}

fn find_home(mut passwd: impl BufRead, uid: u32) -> Option<String> {
    let mut line = Vec::new();
    while passwd.by_ref().take(MAX_PASSWD_LINE).read_until(b'\n', &mut line).ok()? > 0 {
        let text = String::from_utf8_lossy(&line);
        let mut fields = text.trim().split(':');
        if !text.starts_with('#') && fields.nth(2).and_then(|id| id.parse().ok()) == Some(uid) {
            return fields.nth(2).filter(|home| !home.contains('\0')).map(str::to_owned);
        }
        line.clear();
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeated_variable_has_its_last_value_and_position() {
        let json = r#"{"cwd":"/","user":{},"env":["A=1","HOME=/h","B=2","A=3"]}"#;
        let env = Program::environment(&serde_json::from_str(json).unwrap()).unwrap();
        assert_eq!(env, [c"HOME=/h", c"B=2", c"A=3"].map(CString::from));
    }

    #[test]
    fn malformed_passwd_lines_are_skipped() {
        let passwd = b"\xff\xfe\n#x:x:7:7::/no:\nshort:x\napp:x:7:7:\xe9:/srv:/bin/sh\r\n";
        assert_eq!(find_home(&passwd[..], 7).as_deref(), Some("/srv"));
        assert_eq!(find_home(&passwd[..], 8), None);
    }

    #[test]
    fn fuzz_home_from_any_passwd_is_a_valid_environment_value() {
        berth_fuzz::fuzz(&["root:x:0:0::/root:/bin/sh\napp:x:7:7::/srv:\n"], |bytes, _| {
            assert!(find_home(bytes, 7).is_none_or(|home| !home.contains(['\0', '\n'])));
        });
    }
}

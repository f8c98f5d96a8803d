//! The one path by which any process of a container gives up its privileges and runs its program.

use std::convert::Infallible;
use std::io::Write;
use std::os::fd::AsFd;

use anyhow::{Context, Result, ensure};
use oci_spec::runtime::Process;
use rustix::io::Errno;

use super::launch::Report;
use super::program::Program;
use super::seccomp::Filter;
use super::{attributes, identity, sections, support};
use crate::channel::Channel;
use crate::engine::Subject;
use crate::engine::hooks::Stage;
use crate::fault::describe;
use crate::sys;

/// The status of a process whose `execve` failed, as under runc.
const EXEC_FAILED: i32 = 255;
/// That of one that is told to end before its start, as under runc.
const NEVER_STARTED: i32 = 2;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Init,
    Exec,
}

/// When the seccomp filter is loaded. That takes either no_new_privs or CAP_SYS_ADMIN. With the
/// first it can wait, so that a profile need not allow the calls in between.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum FilterTime {
    WhilePrivileged,
    BeforeGate,
    AfterGate,
}

/// A process's confinement, with whatever it needs from the host already fetched.
pub struct Confinement<'a> {
    subject: &'a Subject,
    process: &'a Process,
    role: Role,
    filter: Option<Filter>,
    apparmor_profile: Option<&'a str>,
}

impl<'a> Confinement<'a> {
    pub fn new(subject: &'a Subject, process: &'a Process, role: Role) -> Result<Self> {
        let profile = sections(&subject.spec)?.1.seccomp().as_ref();
        let filter = profile.map(|profile| Filter::cached(profile, &subject.record.state_dir));
        Ok(Self {
            subject,
            process,
            role,
            filter: filter.transpose().context("linux.seccomp")?,
            apparmor_profile: support::apparmor_profile(process)?,
        })
    }

    /// Confines the calling process, which is inside the container's root, parks it until
    /// `channel` says go, and executes the program.
    pub fn confine_and_execute(&self, channel: &Channel) -> Result<Infallible> {
        attributes::apply(self.process, sections(&self.subject.spec)?.1, self.role)?;
        if let Some(profile) = self.apparmor_profile {
            libcontainer::apparmor::apply_profile(profile)
                .with_context(|| format!("apply AppArmor profile {profile:?}"))?;
        }
        let rest = |(this, channel): (&Self, &Channel), closed: std::io::Result<()>| match closed
            .context("close descriptors")
            .and_then(|()| this.confine(channel))
        {
            Ok(program) => this.park_and_execute(channel, &program),
            Err(error) => Report::fail(channel, &error),
        };
        // From here on the image's paths are followed, and /proc/self/fd must lead nowhere.
        // SAFETY: a `Confinement` holds only data: a spec, paths and a filter's bytes. `channel` is
        // the descriptor that is kept, and the logger, the only static, writes to 2.
        #[allow(unsafe_code, reason = "only this module knows what is used afterwards")]
        unsafe {
            sys::close_all_but(channel.as_fd(), (self, channel), rest)
        }
    }

    /// Returns, with an exit status, only if the program does not come to run.
    fn park_and_execute(&self, channel: &Channel, program: &Program) -> i32 {
        if channel.send(&Report::Parked, &[]).and_then(|()| channel.await_go()).is_err() {
            return NEVER_STARTED;
        }
        let started = self.load_filter_at(FilterTime::AfterGate).and_then(|()| match self.role {
            Role::Init => Stage::StartContainer.run_inside(self.subject, program.env()),
            Role::Exec => Ok(()),
        });
        if let Err(error) = started {
            let _ = channel.write_bytes(describe(&error).as_bytes());
            return 1;
        }
        let _ = writeln!(std::io::stderr(), "{}", describe(&program.execute()));
        EXEC_FAILED
    }

    fn confine(&self, channel: &Channel) -> Result<Program> {
        let process = self.process;
        let env = Program::environment(process)?;
        sys::reset_signals().context("reset signals")?;
        attributes::set_limits(process, |_| true)?;

        let mut warnings = Vec::from_iter(identity::set_groups(process)?);
        let known = identity::narrow_bounding_set(process)?;
        if process.no_new_privileges() == Some(true) {
            rustix::thread::set_no_new_privs(true).context("set no_new_privs")?;
        }
        // From here on, only calls that runc makes under the filter (`finalizeNamespace`).
        self.load_filter_at(FilterTime::WhilePrivileged)?;

        // Root can enter directories that the user cannot, and on NFS it is the other way round.
        let enter_cwd = || rustix::process::chdir(process.cwd());
        let as_root = enter_cwd();
        warnings.extend(identity::assume(process, known)?);
        // A change of ids resets this to what fs.suid_dumpable says. runc leaves it so, and a
        // profile may therefore forbid the call.
        if self.filter_at(FilterTime::WhilePrivileged).is_none_or(Filter::allows_prctl) {
            identity::forbid_dumps()?;
        }
        for warning in warnings {
            channel.send(&Report::Warning(warning), &[])?;
        }
        match as_root {
            Err(Errno::ACCESS | Errno::PERM) => enter_cwd(),
            result => result,
        }
        .with_context(|| format!("enter the working directory {:?}", process.cwd()))?;
        // The kernel marks a directory outside the root as "(unreachable)".
        let cwd = rustix::process::getcwd(Vec::new()).context("check the working directory")?;
        ensure!(cwd.as_bytes().starts_with(b"/"), "the working directory is outside the container");

        let program = Program::find(process, env)?;
        self.load_filter_at(FilterTime::BeforeGate)?;
        Ok(program)
    }

    fn load_filter_at(&self, now: FilterTime) -> Result<()> {
        self.filter_at(now).map_or(Ok(()), Filter::load)
    }

    /// The filter, if there is one that is loaded at this time.
    fn filter_at(&self, now: FilterTime) -> Option<&Filter> {
        self.filter.as_ref().filter(|filter| {
            now == match self.process.no_new_privileges() {
                Some(true) if filter.allows_gate() => FilterTime::BeforeGate,
                Some(true) => FilterTime::AfterGate,
                _ => FilterTime::WhilePrivileged,
            }
        })
    }
}

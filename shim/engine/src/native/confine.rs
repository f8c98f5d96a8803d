//! The last steps of init and of every exec: drop privileges, wait on the start socket, and execute
//! the program. No process reaches its program in any other way.

use std::convert::Infallible;
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result, ensure};
use berth_sys::{Channel, describe};
use oci_spec::runtime::Process;
use rustix::io::Errno;

use super::program::{Program, open_built_in};
use super::role::Role;
use super::seccomp::Filter;
use super::sync::SyncMessage;
use super::{attributes, credentials, support};
use crate::container::Container;
use crate::hooks::Stage;
use crate::validate::process_and_linux;

/// The exit status of a process whose `execve` failed, as in runc's `libcontainer.Init`.
const EXEC_FAILED: i32 = 255;
/// The exit status of a process whose start socket is closed before it is started. It is what a
/// created process exits with under runc when it is told to terminate.
const NEVER_STARTED: i32 = 2;

/// When the seccomp filter is loaded. seccomp(2) requires either no_new_privs or CAP_SYS_ADMIN.
/// With no_new_privs it is loaded as late as possible, so that a profile need not allow the system
/// calls of the setup. runc's `linuxStandardInit.Init` makes the same distinction.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum SeccompPoint {
    /// Before the change of user, as there is no no_new_privs.
    WhilePrivileged,
    /// Before waiting on the start socket, so that a failure to load it fails the create.
    BeforeStartSocket,
    /// Once started, as the filter may deny the use of the start socket.
    AfterStartSocket,
}

/// The restrictions on a process. `new` reads what they need from the host, before the fork.
pub struct Confinement<'a> {
    container: &'a Container,
    process: &'a Process,
    role: Role,
    filter: Option<Filter>,
    apparmor_profile: Option<&'a str>,
    built_in: Option<OwnedFd>,
}

impl<'a> Confinement<'a> {
    pub fn new(container: &'a Container, process: &'a Process, role: Role) -> Result<Self> {
        Ok(Self {
            container,
            process,
            role,
            filter: filter_of(container, role).context("linux.seccomp")?,
            apparmor_profile: support::apparmor_profile(process)?,
            built_in: open_built_in(process, role)?,
        })
    }

    /// Confines the calling process, which is inside the container's root, waits for the start byte
    /// on `channel`, and executes the program.
    pub fn confine_and_execute(&self, channel: &Channel) -> Result<Infallible> {
        attributes::apply(self.process, process_and_linux(&self.container.spec)?.1, self.role)?;
        if let Some(profile) = self.apparmor_profile {
            libcontainer::apparmor::apply_profile(profile)
                .with_context(|| format!("apply AppArmor profile {profile:?}"))?;
        }
        let after_close =
            |(this, channel): (&Self, &Channel), closed: std::io::Result<()>| match closed
                .context("close descriptors")
                .and_then(|()| this.confine(channel))
            {
                Ok(program) => this.wait_and_execute(channel, &program),
                Err(error) => SyncMessage::exit_with_error(channel, &error),
            };
        // From here on paths that the image controls are followed, so /proc/self/fd must not lead to
        // the host (CVE-2024-21626).
        let kept = [channel.as_fd(), self.built_in.as_ref().map_or(channel.as_fd(), AsFd::as_fd)];
        // SAFETY: a `Confinement` has one descriptor, which is kept, and so is `channel`. Two statics
        // refer to descriptors: the logger writes to 2, and the procfs handle that pathrs caches for
        // `apply_profile` is not used again.
        #[allow(unsafe_code, reason = "only this module knows what is used afterwards")]
        unsafe {
            berth_sys::process::close_all_but(kept, (self, channel), after_close)
        }
    }

    /// Returns an exit status if the process is not started or its program cannot be executed.
    fn wait_and_execute(&self, channel: &Channel, program: &Program<'_>) -> i32 {
        if channel.send(&SyncMessage::Created, &[]).and_then(|()| channel.wait_for_sync()).is_err()
        {
            return NEVER_STARTED;
        }
        let started =
            self.load_filter_at(SeccompPoint::AfterStartSocket).and_then(|()| match self.role {
                Role::Init => Stage::StartContainer.run_in_container(self.container, program.env()),
                Role::Exec => Ok(()),
            });
        if let Err(error) = started {
            let _ = channel.write_bytes(describe(error.as_ref()).as_bytes());
            return 1;
        }
        let _ = writeln!(std::io::stderr(), "{}", describe(program.execute().as_ref()));
        EXEC_FAILED
    }

    fn confine(&self, channel: &Channel) -> Result<Program<'_>> {
        let process = self.process;
        let env = Program::environment(process)?;
        berth_sys::process::reset_signals().context("reset signals")?;
        attributes::set_rlimits(process, |_| true)?;

        let mut warnings = Vec::from_iter(credentials::set_groups(process)?);
        let supported_capabilities = credentials::apply_bounding_set(process)?;
        if process.no_new_privileges() == Some(true) {
            rustix::thread::set_no_new_privs(true).context("set no_new_privs")?;
        }
        // From here on, make only system calls that runc makes under the filter
        // (`finalizeNamespace`).
        self.load_filter_at(SeccompPoint::WhilePrivileged)?;

        // Root can enter directories that the user cannot, and on NFS the reverse happens. So try
        // as both, as `finalizeNamespace` does.
        let enter_cwd = || rustix::process::chdir(process.cwd());
        let chdir_as_root = enter_cwd();
        warnings.extend(credentials::switch_user(process, supported_capabilities)?);
        // A change of ids resets the dumpable flag to fs.suid_dumpable (`PR_SET_DUMPABLE` in
        // prctl(2)). runc does not set it again, so a profile that works with runc may deny the
        // call.
        if self.filter_at(SeccompPoint::WhilePrivileged).is_none_or(Filter::allows_prctl) {
            credentials::set_not_dumpable()?;
        }
        for warning in warnings {
            channel.send(&SyncMessage::Warning(warning), &[])?;
        }
        match chdir_as_root {
            Err(Errno::ACCESS | Errno::PERM) => enter_cwd(),
            result => result,
        }
        .with_context(|| format!("enter the working directory {:?}", process.cwd()))?;
        // getcwd(2) prefixes a directory outside the root with "(unreachable)". See runc's
        // `verifyCwd`.
        let cwd = rustix::process::getcwd(Vec::new()).context("check the working directory")?;
        ensure!(cwd.as_bytes().starts_with(b"/"), "the working directory is outside the container");

        let program = Program::find(process, env, self.built_in.as_ref().map(AsFd::as_fd))?;
        self.load_filter_at(SeccompPoint::BeforeStartSocket)?;
        Ok(program)
    }

    fn load_filter_at(&self, point: SeccompPoint) -> Result<()> {
        self.filter_at(point).map_or(Ok(()), Filter::load)
    }

    /// The filter, if there is one and it is loaded at `point`.
    fn filter_at(&self, point: SeccompPoint) -> Option<&Filter> {
        self.filter.as_ref().filter(|filter| {
            point
                == match self.process.no_new_privileges() {
                    Some(true) if filter.allows_start_socket() => SeccompPoint::BeforeStartSocket,
                    Some(true) => SeccompPoint::AfterStartSocket,
                    _ => SeccompPoint::WhilePrivileged,
                }
        })
    }
}

/// An exec gets the very filter that init has.
fn filter_of(container: &Container, role: Role) -> Result<Option<Filter>> {
    if role == Role::Exec {
        return Filter::saved(container.bundle.dir());
    }
    let profile = process_and_linux(&container.spec)?.1.seccomp().as_ref();
    let filter = profile.map(|it| Filter::cached(it, &container.record.state_dir)).transpose()?;
    Filter::save(filter.as_ref(), container.bundle.dir()).map(|()| filter)
}

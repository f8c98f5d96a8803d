//! A filter that is ready to be loaded into a process.

use std::path::Path;

use anyhow::{Context, Result};
use oci_spec::runtime::{LinuxSeccomp, LinuxSeccompFilterFlag};

use super::{cache, profile};

/// A compiled filter.
pub struct Filter {
    program: Vec<u8>,
    flags: u32,
    allows_start_socket: bool,
    allows_prctl: bool,
}

impl Filter {
    pub fn cached(profile: &LinuxSeccomp, state_dir: &Path) -> Result<Self> {
        let program = cache::get_or_compile(profile, state_dir)?;
        let allows_start_socket = profile::always_allows(profile, &["read", "write"]);
        let allows_prctl = profile::always_allows(profile, &["prctl"]);
        Ok(Self { program, flags: flags(profile), allows_start_socket, allows_prctl })
    }

    /// Whether a process can send sync messages and wait on its start socket under this filter.
    pub fn allows_start_socket(&self) -> bool {
        self.allows_start_socket
    }

    /// Whether it allows every operation of prctl(2).
    pub fn allows_prctl(&self) -> bool {
        self.allows_prctl
    }

    pub fn load(&self) -> Result<()> {
        berth_sys::process::reserve_heap();
        berth_sys::attributes::load_seccomp(&self.program, self.flags)
            .context("load the seccomp filter")
    }
}

/// The flags for seccomp(2). A profile without `flags` gets `SPEC_ALLOW`, which leaves the
/// speculation mitigations unchanged, as in runc's `SetupSeccomp`.
fn flags(profile: &LinuxSeccomp) -> u32 {
    let flag = |flag: &LinuxSeccompFilterFlag| match flag {
        LinuxSeccompFilterFlag::SeccompFilterFlagLog => libc::SECCOMP_FILTER_FLAG_LOG,
        LinuxSeccompFilterFlag::SeccompFilterFlagTsync => libc::SECCOMP_FILTER_FLAG_TSYNC,
        LinuxSeccompFilterFlag::SeccompFilterFlagSpecAllow => libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW,
        // It affects only `SCMP_ACT_NOTIFY`, and a profile with that action is delegated.
        LinuxSeccompFilterFlag::SeccompFilterFlagWaitKillableRecv => 0,
    };
    let default = [LinuxSeccompFilterFlag::SeccompFilterFlagSpecAllow];
    profile.flags().as_deref().unwrap_or(&default).iter().map(flag).fold(0, |all, bit| all | bit)
        as u32
}

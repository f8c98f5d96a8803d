//! A filter that is ready to be loaded into a process.

use std::path::Path;

use anyhow::{Context, Result, bail};
use berth_sys::files;
use oci_spec::runtime::{LinuxSeccomp, LinuxSeccompFilterFlag};

use super::{cache, profile};

/// The file in the bundle that has init's filter, for its execs. Only the workers of the server that
/// wrote it read it, and they are of one build.
const SAVED: &str = "berth.seccomp";
const NO_FILTER: &[u8] = b"none";

/// A compiled filter.
#[derive(Debug, PartialEq, Eq)]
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

    /// Stores a container's filter, or that it has none, in its bundle.
    pub fn save(filter: Option<&Self>, bundle: &Path) -> Result<()> {
        let encode = |it: &Self| {
            let allows = [it.allows_start_socket, it.allows_prctl].map(u8::from);
            [&it.flags.to_ne_bytes()[..], &allows, &it.program].concat()
        };
        Ok(files::replace(&bundle.join(SAVED), &filter.map_or(NO_FILTER.into(), encode), 0o600)?)
    }

    /// What [`save`](Self::save) has stored. Without that file it fails, so that no exec goes unfiltered.
    pub fn saved(bundle: &Path) -> Result<Option<Self>> {
        let path = bundle.join(SAVED);
        match &files::read_bounded(&path, u32::MAX.into())?[..] {
            NO_FILTER => Ok(None),
            &[a, b, c, d, start_socket, prctl, ref program @ ..] => Ok(Some(Self {
                program: program.to_vec(),
                flags: u32::from_ne_bytes([a, b, c, d]),
                allows_start_socket: start_socket == 1,
                allows_prctl: prctl == 1,
            })),
            _ => bail!("{path:?} is cut short"),
        }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_saved_filter_is_read_back_and_a_missing_or_empty_file_is_an_error() {
        let bundle = tempfile::tempdir().unwrap();
        assert!(Filter::saved(bundle.path()).is_err());
        std::fs::write(bundle.path().join(SAVED), "").unwrap();
        assert!(Filter::saved(bundle.path()).is_err());
        let filter = Filter {
            program: vec![7; 16],
            flags: 6,
            allows_start_socket: false,
            allows_prctl: true,
        };
        for filter in [None, Some(filter)] {
            Filter::save(filter.as_ref(), bundle.path()).unwrap();
            assert_eq!(Filter::saved(bundle.path()).unwrap(), filter);
        }
    }
}

//! Seccomp filters. Compiling one takes longer than all the rest of a start, and a node sees few
//! profiles, so each is compiled once and kept under the state directory.

mod bpf;
mod compact;
mod compile;
mod enosys;
mod profile;
mod recent;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use berth_hooks::files;
use libseccomp::ScmpVersion;
use oci_spec::runtime::{LinuxSeccomp, LinuxSeccompFilterFlag};
use sha2::{Digest, Sha256};

pub use self::profile::{lacks, validate};
use crate::sys;

/// Tenants can bring their own profiles, so the cache is bounded.
const MAX_CACHED: usize = 64;
const DIGEST_BYTES: usize = 32;
const COMPILER: &str = concat!(
    include_str!("bpf.rs"),
    include_str!("compact.rs"),
    include_str!("compile.rs"),
    include_str!("enosys.rs"),
    include_str!("recent.rs")
);

/// A compiled filter.
pub struct Filter {
    program: Vec<u8>,
    flags: u32,
    allows_gate: bool,
    allows_prctl: bool,
}

impl Filter {
    pub fn cached(profile: &LinuxSeccomp, state_dir: &Path) -> Result<Self> {
        // The compiler's source is part of the key, so that no build loads another's output.
        let mut key = Sha256::new();
        key.update(COMPILER);
        key.update(format!("{} {}", ScmpVersion::current()?, std::env::consts::ARCH));
        key.update(serde_json::to_vec(profile)?);
        let name: String = key.finalize().iter().map(|byte| format!("{byte:02x}")).collect();
        let dir = state_dir.join("seccomp");

        let program = match load(&dir, &name) {
            Some(program) => program,
            None => {
                let program = bpf::encode(&compact::compact(compile::compile(profile)?));
                if let Err(error) = store(&dir, &name, &program) {
                    log::warn!("the seccomp filter was not cached: {error:#}");
                }
                program
            }
        };
        let allows_gate = profile::always_allows(profile, &["read", "write"]);
        let allows_prctl = profile::always_allows(profile, &["prctl"]);
        Ok(Self { program, flags: flags(profile), allows_gate, allows_prctl })
    }

    /// Whether a process can report and wait for its start under this filter.
    pub fn allows_gate(&self) -> bool {
        self.allows_gate
    }

    /// Whether it allows every operation of prctl(2).
    pub fn allows_prctl(&self) -> bool {
        self.allows_prctl
    }

    pub fn load(&self) -> Result<()> {
        sys::reserve_heap();
        sys::load_seccomp(&self.program, self.flags).context("load the seccomp filter")
    }
}

/// Without flags, a filter leaves the speculation mitigations as they are, as under runc.
fn flags(profile: &LinuxSeccomp) -> u32 {
    let flag = |flag: &LinuxSeccompFilterFlag| match flag {
        LinuxSeccompFilterFlag::SeccompFilterFlagLog => libc::SECCOMP_FILTER_FLAG_LOG,
        LinuxSeccompFilterFlag::SeccompFilterFlagTsync => libc::SECCOMP_FILTER_FLAG_TSYNC,
        LinuxSeccompFilterFlag::SeccompFilterFlagSpecAllow => libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW,
        // It bears only on notifications, and a profile that has any is delegated.
        LinuxSeccompFilterFlag::SeccompFilterFlagWaitKillableRecv => 0,
    };
    let default = [LinuxSeccompFilterFlag::SeccompFilterFlagSpecAllow];
    profile.flags().as_deref().unwrap_or(&default).iter().map(flag).fold(0, |all, bit| all | bit)
        as u32
}

/// An entry is a digest of its name and its program, then the program. One that is damaged, or has
/// another's name, counts as absent.
fn load(dir: &Path, name: &str) -> Option<Vec<u8>> {
    let entry = fs::read(dir.join(name)).ok()?;
    let (stored, program) = entry.split_at_checked(DIGEST_BYTES)?;
    (digest(name, program) == stored).then(|| program.to_vec())
}

fn digest(name: &str, program: &[u8]) -> [u8; DIGEST_BYTES] {
    Sha256::new().chain_update(name).chain_update(program).finalize().into()
}

fn store(dir: &Path, name: &str, program: &[u8]) -> Result<()> {
    files::private_dir(dir)?;
    let _lock = files::lock(&dir.with_extension("lock"))?;
    let mut entries = fs::read_dir(dir)?.collect::<Result<Vec<_>, _>>()?;
    entries.sort_by_cached_key(|entry| entry.metadata().and_then(|meta| meta.modified()).ok());
    for oldest in entries.iter().rev().skip(MAX_CACHED - 1) {
        files::remove(&oldest.path())?;
    }
    Ok(files::replace(&dir.join(name), &[&digest(name, program), program].concat(), 0o600)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn profile(errno: usize) -> LinuxSeccomp {
        let rule =
            serde_json::json!({"names": ["sync"], "action": "SCMP_ACT_ERRNO", "errnoRet": errno});
        serde_json::from_value(
            serde_json::json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]}),
        )
        .unwrap()
    }

    #[test]
    fn a_damaged_entry_is_compiled_again() {
        let state = tempfile::tempdir().unwrap();
        let first = Filter::cached(&profile(1), state.path()).unwrap().program;
        let entry =
            fs::read_dir(state.path().join("seccomp")).unwrap().next().unwrap().unwrap().path();
        let name = entry.file_name().unwrap().to_str().unwrap();
        assert_eq!(load(entry.parent().unwrap(), name), Some(first.clone()));
        fs::write(&entry, &fs::read(&entry).unwrap()[..DIGEST_BYTES + 8]).unwrap();
        assert_eq!(Filter::cached(&profile(1), state.path()).unwrap().program, first);
        assert_ne!(Filter::cached(&profile(2), state.path()).unwrap().program, first);
    }

    #[test]
    fn an_entry_under_another_profiles_name_is_not_used() {
        let state = tempfile::tempdir().unwrap();
        let cached = |errno| Filter::cached(&profile(errno), state.path()).unwrap().program;
        let programs = [cached(1), cached(2)];
        let entries = fs::read_dir(state.path().join("seccomp")).unwrap();
        let paths = Vec::from_iter(entries.map(|entry| entry.unwrap().path()));
        let contents = [fs::read(&paths[1]).unwrap(), fs::read(&paths[0]).unwrap()];
        paths.iter().zip(contents).for_each(|(path, entry)| fs::write(path, entry).unwrap());
        assert_eq!([cached(1), cached(2)], programs);
    }

    #[test]
    fn the_cache_is_bounded() {
        let state = tempfile::tempdir().unwrap();
        for errno in 1..MAX_CACHED + 10 {
            Filter::cached(&profile(errno), state.path()).unwrap();
        }
        assert_eq!(fs::read_dir(state.path().join("seccomp")).unwrap().count(), MAX_CACHED);
    }
}

//! The cache of compiled filters, under the state directory. Compiling one takes longer than all the
//! rest of a start, and a host sees few distinct profiles.

use std::fs;
use std::path::Path;

use anyhow::Result;
use berth_sys::{files, lock};
use libseccomp::ScmpVersion;
use oci_spec::runtime::LinuxSeccomp;
use sha2::{Digest, Sha256};

use super::{bpf, compact, compile};

/// Every container can have its own profile, so the number of entries is bounded.
const MAX_CACHED: usize = 64;
const DIGEST_BYTES: usize = 32;
const COMPILER_SOURCE: &str = concat!(
    include_str!("arch.rs"),
    include_str!("bpf.rs"),
    include_str!("compact.rs"),
    include_str!("compile.rs"),
    include_str!("enosys.rs"),
    include_str!("new_syscalls.rs")
);

/// The BPF program for `profile`, which is compiled and stored if the cache does not have it.
pub fn get_or_compile(profile: &LinuxSeccomp, state_dir: &Path) -> Result<Vec<u8>> {
    // The compiler's source is part of the key, so that no build loads another's output.
    let mut key = Sha256::new();
    key.update(COMPILER_SOURCE);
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
    Ok(program)
}

/// An entry is a digest of its name and its program, followed by the program. One that is corrupt,
/// or was stored under another name, counts as absent.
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
    // If another create is storing a filter, a later one stores this.
    let Some(_lock) = lock::try_acquire(&dir.with_extension("lock"))? else { return Ok(()) };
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
    fn a_corrupt_entry_is_compiled_again() {
        let state = tempfile::tempdir().unwrap();
        let first = get_or_compile(&profile(1), state.path()).unwrap();
        let entry =
            fs::read_dir(state.path().join("seccomp")).unwrap().next().unwrap().unwrap().path();
        let name = entry.file_name().unwrap().to_str().unwrap();
        assert_eq!(load(entry.parent().unwrap(), name), Some(first.clone()));
        fs::write(&entry, &fs::read(&entry).unwrap()[..DIGEST_BYTES + 8]).unwrap();
        assert_eq!(get_or_compile(&profile(1), state.path()).unwrap(), first);
        assert_ne!(get_or_compile(&profile(2), state.path()).unwrap(), first);
    }

    #[test]
    fn an_entry_under_another_profiles_name_is_not_used() {
        let state = tempfile::tempdir().unwrap();
        let cached = |errno| get_or_compile(&profile(errno), state.path()).unwrap();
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
            get_or_compile(&profile(errno), state.path()).unwrap();
        }
        assert_eq!(fs::read_dir(state.path().join("seccomp")).unwrap().count(), MAX_CACHED);
    }
}

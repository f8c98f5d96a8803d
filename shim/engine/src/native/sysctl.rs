//! Setting a spec's sysctls, in the namespaces of the calling process.

use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;

use anyhow::{Context, Result, ensure};
use oci_spec::runtime::Linux;
use rustix::fs::{Mode, OFlags, PROC_SUPER_MAGIC, ResolveFlags, openat2};

use super::rootfs;

/// Writes through a new, detached procfs, and crosses no mount point that could redirect a write.
pub fn apply(linux: &Linux) -> Result<()> {
    let Some(sysctls) = linux.sysctl().as_ref().filter(|all| !all.is_empty()) else {
        return Ok(());
    };
    let proc = rootfs::new_filesystem("proc", false).or_else(|_| open_host_proc())?;
    let mut sysctls: Vec<_> = sysctls.iter().collect();
    sysctls.sort();
    sysctls.into_iter().try_for_each(|(key, value)| {
        write_sysctl(&proc, key, value).with_context(|| format!("set sysctl {key:?} to {value:?}"))
    })
}

/// The fallback for a user namespace that may not mount a procfs, because it does not own its PID
/// namespace (user_namespaces(7)).
fn open_host_proc() -> Result<OwnedFd> {
    let proc = rustix::fs::open("/proc", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    ensure!(rustix::fs::fstatfs(&proc)?.f_type == PROC_SUPER_MAGIC, "/proc is not a procfs");
    Ok(proc)
}

fn write_sysctl(proc: &OwnedFd, key: &str, value: &str) -> Result<()> {
    let path = format!("sys/{}", sysctl_path(key));
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
    let file = openat2(proc, path, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty(), resolve)?;
    Ok(File::from(file).write_all(value.as_bytes())?)
}

/// The path of `key` below /proc/sys. As in sysctl.d(5), if the first separator is a dot, then dots
/// and slashes are swapped.
fn sysctl_path(key: &str) -> String {
    if key.find('/').is_some_and(|slash| !key[..slash].contains('.')) {
        return key.to_owned();
    }
    key.split('.').map(|name| name.replace('/', ".")).collect::<Vec<_>>().join("/")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sysctl_may_name_an_interface_with_a_dot() {
        assert_eq!(sysctl_path("net.ipv4.conf.eth0/7.mtu"), "net/ipv4/conf/eth0.7/mtu");
        assert_eq!(sysctl_path("net/ipv4/conf/eth0.7/mtu"), "net/ipv4/conf/eth0.7/mtu");
    }
}

//! Cpusets on cgroup v2, where a cgroup has the controllers that its parent passes down.

use berth_config::CpuSet;
use berth_sys::{describe, files};

use crate::cgroup::Cgroup;
use crate::error::Error;

/// Passes every available controller down to the cgroup, since limits can arrive in any later
/// update and statistics need them too.
pub(super) fn prepare(cgroup: &Cgroup, cpus: &CpuSet) -> Result<(), Error> {
    let mut dir = cgroup.layout().cpuset().mount.clone();
    for name in cgroup.path().components() {
        let control = dir.join("cgroup.subtree_control");
        let available = files::read(&dir.join("cgroup.controllers"))?;
        let enabled = files::read(&control)?;
        for controller in available.split_whitespace() {
            if enabled.split_whitespace().any(|name| name == controller) {
                continue;
            }
            match files::write(&control, format_args!("+{controller}")) {
                Err(error) if controller == "cpuset" => return Err(error.into()),
                // A limit that needs this controller will fail by name.
                Err(error) => log::debug!("{}", describe(&error)),
                Ok(()) => {}
            }
        }
        dir.push(name);
    }
    // What systemd has written may be newer than `cpus`, and the file must not differ from that.
    let file = dir.join("cpuset.cpus");
    if cgroup.is_scope() && files::parse::<CpuSet>(&file).is_ok_and(|set| !set.is_empty()) {
        return Ok(());
    }
    match files::write(&file, cpus) {
        Err(error) if error.is_gone() => Err(Error::NoCpuset(cgroup.path().clone())),
        result => Ok(result?),
    }
}

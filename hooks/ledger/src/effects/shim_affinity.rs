//! The CPU affinity of berth's own processes, which leaves out every reserved CPU.
//!
//! A shim stays in containerd's cgroup, which berth must not change, so it is moved by its affinity.

use std::fmt;
use std::path::Path;

use berth_config::CpuSet;
use berth_sys::{affinity, describe, files};
use rustix::process::{Pid, getpgid, getsid};

use super::interface::{Effect, Released};
use crate::claim::Claim;
use crate::claims::Claims;
use crate::error::Error;
use crate::shims;

pub struct ShimAffinity;

#[derive(Debug)]
pub struct Affinity {
    pub server: u32,
    /// The CPUs that the operator has kept it off. It uses them only if no others are left.
    pub avoids: CpuSet,
    pub reserved: CpuSet,
}

impl Effect for ShimAffinity {
    type Change = Affinity;

    fn desired(&self, claims: &Claims<'_>, _: &Claim) -> Result<Vec<Affinity>, Error> {
        of_every_shim(claims)
    }

    fn restored(&self, claims: &Claims<'_>, _: &[Released]) -> Result<Vec<Affinity>, Error> {
        let warn = |error: &Error| log::warn!("the shims did not regain CPUs: {}", describe(error));
        Ok(of_every_shim(claims).inspect_err(warn).unwrap_or_default())
    }

    /// The server moves first, so that workers which start from then on inherit its new affinity.
    fn apply(
        &self,
        &Affinity { server, ref avoids, ref reserved }: &Affinity,
    ) -> Result<(), Error> {
        let unreserved = &CpuSet::every() - reserved;
        let masks = [&unreserved - avoids, unreserved];
        let Some(mask) = masks.iter().find(|mask| affinity::set_all(server, mask).is_ok()) else {
            if Path::new(&format!("/proc/{server}")).exists() {
                log::warn!("shim {server} stays on reserved CPUs: its cgroup has no others");
            }
            return Ok(());
        };
        let children = files::read(Path::new(&format!("/proc/{server}/task/{server}/children")));
        let children = children.unwrap_or_default();
        for child in children.split_whitespace().filter_map(|pid| pid.parse().ok()) {
            if is_worker(child, server) {
                // It may have exited.
                let _ = affinity::set_all(child, mask);
            }
        }
        Ok(())
    }
}

impl fmt::Display for Affinity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "set the CPU affinity of shim {}", self.server)
    }
}

fn of_every_shim(claims: &Claims<'_>) -> Result<Vec<Affinity>, Error> {
    let reserved = claims.reserved_cpus();
    let affinity = |(server, avoids)| Affinity { server, avoids, reserved: reserved.clone() };
    Ok(shims::live(&claims.store)?.into_iter().map(affinity).collect())
}

/// Containers' processes are the server's children too. But only a worker leads a process group in
/// the server's session: the others are in their worker's group until they have their own session.
fn is_worker(child: u32, server: u32) -> bool {
    let [child, server] = [child, server].map(|pid| Pid::from_raw(pid as i32));
    // A process that gets its own session between the two calls fails one of them, in this order.
    getpgid(child).ok() == child && getsid(child).ok() == server
}

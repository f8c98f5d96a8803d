//! The cgroup that kubelet makes for a pod. It exists from before the pod's first container until the
//! pod has ended.

use berth_cgroups::{Cgroup, Driver, Layout, Version};
use berth_config::CgroupPath;
use berth_sys::describe;

/// kubelet gives this many for each CPU that is requested (`MilliCPUToShares`).
pub const SHARES_PER_CPU: u64 = 1024;
const DEFAULT_WEIGHT: u64 = 100;
/// The length of a UID without its dashes.
const UID_DIGITS: usize = 32;

/// Whether a cgroup is one pod's. Without kubelet's `cgroupsPerQOS`, all pods have the same parent.
pub fn is_one_pods(path: &CgroupPath) -> bool {
    path.parent().is_some_and(|above| above.relative().contains("kubepods"))
}

/// The whole CPUs that the scheduler counts for a pod. `None` for a cgroup that kubelet has not set up.
pub fn requested_cpus(pod: &Cgroup) -> Option<usize> {
    let weight = is_one_pods(pod.path()).then(|| pod.cpu_weight())??;
    let is_v1 = pod.version() == Version::V1;
    let is_default = weight == if is_v1 { SHARES_PER_CPU } else { DEFAULT_WEIGHT };
    let is_set_up = !is_default || pod.cpu_limit().is_some() || uid_of(pod.path()).is_some();
    let shares = if is_v1 { weight } else { most_shares_with(weight) };
    is_set_up.then(|| (shares / SHARES_PER_CPU).try_into().unwrap_or(usize::MAX))
}

/// The inverse of kubelet's `getCPUWeight`, which is linear and rounds down.
fn most_shares_with(weight: u64) -> u64 {
    (weight.saturating_mul(262_142).saturating_sub(1)) / 9999 + 2
}

/// The UID in the name of a pod's cgroup: `podUID`, or a slice whose name ends so.
pub fn uid_of(path: &CgroupPath) -> Option<String> {
    let name = path.leaf();
    let uid = name.strip_suffix(".slice").unwrap_or(name).rsplit_once("pod")?.1.replace('_', "-");
    let digits = uid.replace('-', "");
    (digits.len() == UID_DIGITS && digits.bytes().all(|it| it.is_ascii_hexdigit())).then_some(uid)
}

/// Notes that a container has had a reservation, so that a request too small for it can only come from
/// a resize. In a user namespace no such attribute can be set.
pub fn mark_reserved(container: &Cgroup, name: &str) {
    let Some(pod) = container.path().parent().filter(is_one_pods) else { return };
    let pod = Cgroup::new(container.layout(), pod, Driver::Cgroupfs);
    if let Err(error) = pod.set_attribute(&attribute_of(name), b"1") {
        log::debug!("{}", describe(&error));
    }
}

/// Whether [`mark_reserved`] has been called in the pod's life.
pub fn has_reserved(pod: &CgroupPath, name: &str) -> Result<bool, berth_cgroups::Error> {
    let pod = Cgroup::new(&Layout::detect()?, pod.clone(), Driver::Cgroupfs);
    Ok(pod.attribute(&attribute_of(name)).is_some())
}

fn attribute_of(name: &str) -> String {
    format!("trusted.berth.reserved.{name}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_weight_of_whole_cpus_gives_those_cpus_and_a_little_less_does_not() {
        let cpus_of = |shares: u64| most_shares_with(1 + (shares - 2) * 9999 / 262_142) / 1024;
        for cpus in 1..=256 {
            assert_eq!([cpus_of(cpus * 1024), cpus_of(cpus * 1024 - 30)], [cpus, cpus - 1]);
        }
    }

    #[test]
    fn a_uid_is_read_under_either_driver() {
        let uid = "0f3c1b9e-5d1a-4c55-9d0e-7a1b2c3d4e5f";
        let of = |path: String| uid_of(&path.parse().unwrap());
        assert_eq!(of(format!("/kubepods/burstable/pod{uid}")).unwrap(), uid);
        let slice = format!("/kubepods.slice/kubepods-pod{}.slice", uid.replace('-', "_"));
        assert_eq!(of(slice).unwrap(), uid);
        assert_eq!([of("/kubepods".into()), of("/kubepods/pod1".into())], [None, None]);
    }
}

//! Finds the reservations that their pod's CFS quota throttles. That quota is kubelet's, so berth
//! cannot remove it as it does a container's.

use std::time::Duration;

use berth_config::CpuSet;

use super::finding::{Check, Finding, key_of};
use crate::inventory::Container;

const FIX: &str = "remove the pod's CPU limit or that of one of its containers, or raise it by what the others use";

pub fn check(containers: &[Container]) -> Vec<Finding> {
    let check = |owner: &Container| {
        let pod = owner.pod_cgroup()?;
        let limit = pod.cpu_limit()?;
        let is_in_pod = |it: &&Container| {
            it.identity.container.is_some() && it.claim.cgroup.parent().as_ref() == Some(pod.path())
        };
        let (owners, others): (Vec<_>, Vec<_>) =
            containers.iter().filter(is_in_pod).partition(|it| it.claim.is_reserved());
        let reserved: CpuSet =
            Vec::from_iter(owners.iter().map(|it| it.claim.own_cpus())).iter().sum();
        let leaves_nothing = limit <= reserved.len() as f64 && !others.is_empty();
        let problem = match pod.usage().throttled_time().filter(|time| !time.is_zero()) {
            Some(time) => {
                let time = Duration::from_millis(time.as_millis().try_into().unwrap_or(u64::MAX));
                format!("has throttled it for {time:?}")
            }
            None => leaves_nothing
                .then(|| "will throttle it when the pod's other containers run".to_owned())?,
        };
        let message = format!("{}: its pod's CPU limit of {limit} {problem}", owner.title());
        Some(Check("quota").warn(message, FIX).with_keys([key_of(&owner.claim)]))
    };
    containers.iter().filter(|it| it.claim.is_reserved()).filter_map(check).collect()
}

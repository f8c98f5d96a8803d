//! The CPUs that the DRA driver `dra-driver-cpu` has given a container.
//!
//! For each claim, the driver writes a CDI file that sets a variable. Its NRI plugin then makes the
//! union of those variables the container's cpuset.

use berth_cgroups::Layout;
use berth_config::{CgroupPath, CpuSet};
use berth_sys::files;

use crate::host::Host;
use crate::spec::RawSpec;

const PREFIX: &str = "DRA_CPUSET_";
const CDI_DIR: &str = "/var/run/cdi";
const MAX_CDI_BYTES: u64 = 1 << 20;

/// Whether the claims in the environment are exactly `cpuset`. An image or a pod can set such a variable
/// to the shared pool. So the container and its pod must request that many CPUs, or the driver's files
/// must agree.
pub fn has_claimed(spec: &RawSpec, pod: &CgroupPath, cpuset: &CpuSet) -> bool {
    let claims = Vec::from_iter(spec.environment().filter(|entry| entry.starts_with(PREFIX)));
    let sets = claims.iter().map(|entry| entry.split_once('=')?.1.parse::<CpuSet>().ok());
    let claimed = sets.collect::<Option<Vec<_>>>().map(|sets| sets.iter().sum::<CpuSet>());
    let is_requested = || {
        let of_pod = Layout::detect().ok().and_then(|layout| layout.request_of_pod(pod));
        of_pod.into_iter().chain([spec.requested_cpus()]).all(|count| count >= cpuset.len())
    };
    claimed.as_ref() == Some(cpuset) && (is_requested() || are_in_cdi_files(&claims))
}

fn are_in_cdi_files(entries: &[&str]) -> bool {
    let paths = std::fs::read_dir(CDI_DIR).into_iter().flatten().flatten().map(|it| it.path());
    let contents =
        paths.filter(|it| it.is_file()).flat_map(|it| files::read_bounded(&it, MAX_CDI_BYTES));
    let texts = Vec::from_iter(contents.flat_map(String::from_utf8));
    // A file is JSON or YAML, and in both an entry is one word.
    let words = || texts.iter().flat_map(|it| it.split(|c: char| c == '"' || c.is_whitespace()));
    entries.iter().all(|entry| words().any(|word| word == *entry))
}

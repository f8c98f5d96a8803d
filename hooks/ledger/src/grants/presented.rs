//! Finding a container's grant among the mounts of its spec.

use std::path::{Path, PathBuf};

use berth_config::CgroupPath;
use berth_config::names::GRANT_DESTINATION;

use super::file::{Grant, Owner, folder};
use crate::error::Error;
use crate::pod;
use crate::spec::RawSpec;

/// What a spec has where a grant would be mounted.
pub enum Presented {
    Nothing,
    Grant {
        path: PathBuf,
        count: usize,
    },
    /// With what is wrong with it.
    Invalid(&'static str),
}

/// An image can forge a variable, and a pod an annotation or a volume. So a mount counts only by its
/// source, and only for the container `name` of the `pod` that the grant is for.
pub fn presented(
    state_dir: &Path,
    spec: &RawSpec,
    pod: &CgroupPath,
    name: &str,
) -> Result<Presented, Error> {
    let mut found = Presented::Nothing;
    for mount in spec.mounts().filter(|mount| mount["destination"] == GRANT_DESTINATION) {
        let path = Path::new(mount["source"].as_str().unwrap_or_default());
        let is_read_only =
            mount["options"].as_array().is_some_and(|all| all.contains(&"ro".into()));
        if path.parent() != Some(&folder(state_dir)) || !is_read_only {
            found = Presented::Invalid("it is not a read-only mount of a file under state_dir");
            continue;
        }
        let grant = Grant::read(path).ok_or_else(|| Error::GrantLost(path.to_owned()))?;
        let is_owner =
            |it: &Owner| it.container == name && pod::uid_of(pod).as_ref() == Some(&it.pod_uid);
        if grant.owner.as_ref().is_none_or(is_owner) && grant.pod.is_none_or(|it| it == *pod) {
            return Ok(Presented::Grant { path: path.to_owned(), count: grant.ids.len() });
        }
        found = Presented::Invalid("it is another container's");
    }
    Ok(found)
}

//! Which cgroup a container gets: the one in its spec, or one under a parent that berth chooses.

use berth_cgroups::Driver;
use berth_config::settings::Cgroups;
use berth_config::{CgroupPath, CgroupPathError, Quoted};

const DEFAULT_SLICE: &str = "system.slice";

/// Why no cgroup could be chosen.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say it")]
pub enum ParentError {
    #[error(transparent)]
    Path(#[from] CgroupPathError),
    #[error("annotation berth.cgroup-parent = \"{0}\" is not under any of cgroups.allowed_parents")]
    NotAllowed(CgroupPath),
    #[error("annotation berth.cgroup-parent would take {0} out of its limits")]
    WouldEscape(&'static str),
    #[error("the container's cgroup cannot be the root of the hierarchy")]
    Root,
    #[error("{0} is not a valid name for a systemd {1}")]
    UnitName(Quoted, &'static str),
}

/// Who started a container, as far as its cgroup is concerned.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    Plain,
    /// kubelet accounts for and limits a pod through its parent cgroup.
    Pod,
    /// For a task without cores, Nomad writes its shared cpuset to Docker's own path.
    Nomad {
        has_cores: bool,
    },
    /// Docker gives a real-time budget to its own parent, and a child can only draw on that.
    Realtime,
}

/// What the choice of a cgroup depends on.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Inputs<'a> {
    pub namespace: &'a str,
    pub id: &'a str,
    /// The spec's `linux.cgroupsPath`.
    pub cgroups_path: &'a str,
    pub requested: Option<&'a CgroupPath>,
    pub origin: Origin,
    pub reserves: bool,
}

/// A container's cgroup.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct CgroupLocation {
    /// Its directory, below each mount point.
    pub path: CgroupPath,
    /// The container manager's cgroup driver, which the form of its `cgroupsPath` shows.
    pub driver: Driver,
    /// As `cgroupsPath` spells it: the path, or `SLICE:PREFIX:NAME`.
    pub in_spec: String,
}

pub(crate) fn choose(
    settings: &Cgroups,
    inputs: Inputs<'_>,
) -> Result<CgroupLocation, ParentError> {
    let Inputs { namespace, id, cgroups_path, .. } = inputs;
    // Monitors find a container by the name that its manager gave its cgroup, so a name with a random
    // id stays. Any other id is unique only within its namespace. `--` is unambiguous, since
    // containerd allows no two separators in a row in either (`identifiers.Validate`).
    let is_random = id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
    let leaf = |given: &str| match is_random && given.contains(id) {
        true => given.to_owned(),
        false => format!("{namespace}--{id}"),
    };
    if let Some([slice, prefix, name]) = systemd_parts(cgroups_path) {
        let slice = if slice.is_empty() { DEFAULT_SLICE } else { slice };
        let is_default = slice == DEFAULT_SLICE || (slice, prefix) == ("machine.slice", "libpod");
        return match replacement(settings, inputs, is_default)? {
            Some(parent) => scope(&slice_of(parent), prefix, &leaf(name)),
            None => scope(slice, prefix, name),
        };
    }

    let root = CgroupPath::root();
    let containerds = root.join(namespace)?.join(id)?;
    let given =
        if cgroups_path.is_empty() { containerds.clone() } else { root.join(cgroups_path)? };
    if given == root {
        return Err(ParentError::Root);
    }
    let others = [format!("docker/{id}"), format!("libpod_parent/libpod-{id}")];
    let is_default =
        given == containerds || others.iter().any(|path| root.join(path).as_ref() == Ok(&given));
    let path = match replacement(settings, inputs, is_default)? {
        Some(parent) => parent.join(&leaf(given.leaf()))?,
        None => given,
    };
    Ok(CgroupLocation { in_spec: path.to_string(), path, driver: Driver::Cgroupfs })
}

/// The slice, the prefix and the name, if a `cgroupsPath` is for the systemd driver.
pub(crate) fn systemd_parts(cgroups_path: &str) -> Option<[&str; 3]> {
    let parts: Vec<_> = cgroups_path.split(':').collect();
    parts.try_into().ok().filter(|_| !cgroups_path.contains('/'))
}

/// kubelet puts a Guaranteed pod directly under `kubepods`, and the others under their class.
pub(crate) fn is_in_guaranteed_pod(cgroups_path: &str) -> bool {
    let above_pod = match systemd_parts(cgroups_path) {
        Some([slice, ..]) => slice.rsplit('-').nth(1),
        None => cgroups_path.rsplit('/').nth(2),
    };
    above_pod == Some("kubepods")
}

/// The parent that replaces the one in the spec, if one does.
fn replacement<'a>(
    settings: &'a Cgroups,
    inputs: Inputs<'a>,
    is_default: bool,
) -> Result<Option<&'a CgroupPath>, ParentError> {
    match (inputs.requested, inputs.origin) {
        (Some(_), Origin::Pod) => Err(ParentError::WouldEscape("a pod's container")),
        (Some(_), Origin::Nomad { .. }) => Err(ParentError::WouldEscape("a Nomad task")),
        (Some(parent), Origin::Plain | Origin::Realtime) => {
            if !settings.allowed_parents.iter().any(|allowed| parent.is_within(allowed)) {
                return Err(ParentError::NotAllowed(parent.clone()));
            }
            Ok(Some(parent))
        }
        (None, Origin::Pod | Origin::Nomad { has_cores: false } | Origin::Realtime) => Ok(None),
        (None, _) if !is_default => Ok(None),
        (None, _) if inputs.reserves => Ok(settings.reserved_parent.as_ref()),
        (None, _) => Ok(settings.shared_parent.as_ref()),
    }
}

/// `/a/b` is `a-b.slice`, and so is the directory of that slice, `/a.slice/a-b.slice`. A dash within
/// a name is escaped, or it could lead to a slice outside the allowed parent.
fn slice_of(path: &CgroupPath) -> String {
    if slice_path(path.leaf()).is_ok_and(|own| own == *path) {
        return path.leaf().to_owned();
    }
    let name = path.leaf().replace('\\', r"\x5c").replace('-', r"\x2d");
    match path.parent() {
        None => "-.slice".to_owned(),
        Some(parent) if parent == CgroupPath::root() => format!("{name}.slice"),
        Some(parent) => {
            let above = slice_of(&parent);
            format!("{}-{name}.slice", above.strip_suffix(".slice").unwrap_or(&above))
        }
    }
}

/// A slice lies within the slices whose names it starts with.
fn slice_path(slice: &str) -> Result<CgroupPath, ParentError> {
    let invalid = || ParentError::UnitName(Quoted::new(slice), "slice");
    match slice.strip_suffix(".slice").filter(|_| is_unit_name(slice)).ok_or_else(invalid)? {
        "-" => Ok(CgroupPath::root()),
        stem if stem.split('-').any(str::is_empty) => Err(invalid()),
        stem => {
            let ends = stem.match_indices('-').map(|(at, _)| at).chain([stem.len()]);
            let dirs: String = ends.map(|end| format!("/{}.slice", &stem[..end])).collect();
            Ok(dirs.parse()?)
        }
    }
}

fn scope(slice: &str, prefix: &str, name: &str) -> Result<CgroupLocation, ParentError> {
    let unit = format!("{prefix}-{name}.scope");
    if !is_unit_name(&unit) || name.ends_with(".slice") {
        return Err(ParentError::UnitName(Quoted::new(&unit), "scope"));
    }
    let path = slice_path(slice)?.join(&unit)?;
    Ok(CgroupLocation {
        path,
        driver: Driver::Systemd,
        in_spec: format!("{slice}:{prefix}:{name}"),
    })
}

/// systemd gives a unit that starts with `_` or `.` a directory of another name.
fn is_unit_name(name: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.\\".contains(c);
    name.len() < 256 && name.chars().all(is_allowed) && !name.starts_with(['_', '.'])
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: Inputs<'_> = Inputs {
        namespace: "ns",
        id: "c",
        cgroups_path: "/ns/c",
        requested: None,
        origin: Origin::Plain,
        reserves: false,
    };

    fn outcome(settings: &Cgroups, inputs: Inputs<'_>) -> String {
        choose(settings, inputs).map_or_else(|error| error.to_string(), |location| location.in_spec)
    }

    #[test]
    fn a_container_managers_default_parent_is_replaced() {
        let settings = Cgroups::default();
        for cgroups_path in ["/ns/c", "/docker/c", "/libpod_parent/libpod-c", ""] {
            let inputs = Inputs { cgroups_path, ..PLAIN };
            assert_eq!(outcome(&settings, inputs), "/berth/shared/ns--c");
            assert_eq!(
                outcome(&settings, Inputs { reserves: true, ..inputs }),
                "/berth/reserved/ns--c"
            );
        }
    }

    #[test]
    fn a_parent_that_someone_depends_on_is_kept() {
        let settings = Cgroups::default();
        assert_eq!(outcome(&settings, Inputs { cgroups_path: "/team/c", ..PLAIN }), "/team/c");
        assert_eq!(outcome(&settings, Inputs { cgroups_path: "team/c", ..PLAIN }), "/team/c");
        for origin in [Origin::Pod, Origin::Nomad { has_cores: false }] {
            assert_eq!(outcome(&settings, Inputs { origin, ..PLAIN }), "/ns/c");
        }
        assert_eq!(outcome(&Cgroups { shared_parent: None, ..settings }, PLAIN), "/ns/c");
    }

    #[test]
    fn a_requested_parent_must_be_allowed() {
        let settings =
            Cgroups { allowed_parents: vec!["/a".parse().unwrap()], ..Cgroups::default() };
        let ask = |parent: &str, origin| {
            outcome(
                &settings,
                Inputs { requested: Some(&parent.parse().unwrap()), origin, ..PLAIN },
            )
        };
        assert_eq!(ask("/a/b", Origin::Plain), "/a/b/ns--c");
        assert!(ask("/ab", Origin::Plain).contains("not under any of cgroups.allowed_parents"));
        assert!(ask("/a", Origin::Pod).contains("out of its limits"));
        assert!(ask("/a", Origin::Nomad { has_cores: true }).contains("out of its limits"));
    }

    #[test]
    fn under_systemd_parents_are_slices() {
        let allowed_parents = vec!["/a".parse().unwrap(), "/b.slice".parse().unwrap()];
        let settings = Cgroups { allowed_parents, ..Cgroups::default() };
        let path = |cgroups_path, requested: &str| {
            let requested = requested.parse().ok();
            let inputs =
                Inputs { cgroups_path, requested: requested.as_ref(), reserves: true, ..PLAIN };
            choose(&settings, inputs).map(|location| location.path.to_string())
        };
        let default = "system.slice:docker:c";
        assert_eq!(
            outcome(&settings, Inputs { cgroups_path: default, ..PLAIN }),
            "berth-shared.slice:docker:ns--c"
        );
        assert_eq!(
            path(default, "").unwrap(),
            "/berth.slice/berth-reserved.slice/docker-ns--c.scope"
        );
        assert_eq!(path("a-b.slice:docker:c", "").unwrap(), "/a.slice/a-b.slice/docker-c.scope");
        assert_eq!(path(default, "/a/x-y").unwrap(), r"/a.slice/a-x\x2dy.slice/docker-ns--c.scope");
        assert_eq!(
            path(default, "/b.slice/b-c.slice").unwrap(),
            "/b.slice/b-c.slice/docker-ns--c.scope"
        );
        assert!(path(default, "/b.slice/system.slice").unwrap().starts_with("/b.slice/"));
        for invalid in ["a--b.slice:x:c", "a:x:c", "a.slice:x:c d", "a.slice:x:c.slice"] {
            assert!(matches!(path(invalid, ""), Err(ParentError::UnitName(..))), "{invalid}");
        }
    }

    #[test]
    fn the_root_and_paths_above_it_are_refused() {
        for cgroups_path in ["/", "/a/../.."] {
            assert!(choose(&Cgroups::default(), Inputs { cgroups_path, ..PLAIN }).is_err());
        }
    }
}

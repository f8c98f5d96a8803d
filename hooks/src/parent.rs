//! Which cgroup a container gets: the engine's, or one under a parent that berth chooses.

use berth_config::{CgroupPath, CgroupPathError, Cgroups, Quoted};

/// Why no cgroup could be chosen.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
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
    #[error(
        "cgroupsPath {0} is for the systemd cgroup driver, which this version of berth lacks; \
         set the engine to cgroupfs"
    )]
    Systemd(Quoted),
}

/// Who started a container, as far as its cgroup is concerned.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    Plain,
    /// kubelet accounts for and limits a pod through its parent cgroup.
    Pod,
    /// Nomad writes to the engine's path of a task without cores.
    Nomad {
        has_cores: bool,
    },
}

/// The facts that choose a cgroup.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Facts<'a> {
    pub namespace: &'a str,
    pub id: &'a str,
    /// The spec's `linux.cgroupsPath`.
    pub engine_path: &'a str,
    pub requested: Option<&'a CgroupPath>,
    pub origin: Origin,
    pub reserves: bool,
}

pub(crate) fn choose(settings: &Cgroups, facts: Facts<'_>) -> Result<CgroupPath, ParentError> {
    let Facts { namespace, id, engine_path, origin, .. } = facts;
    if !engine_path.contains('/') && engine_path.split(':').count() == 3 {
        return Err(ParentError::Systemd(Quoted::new(engine_path)));
    }
    let root = CgroupPath::root();
    let engine_default = root.join(namespace)?.join(id)?;
    let engine =
        if engine_path.is_empty() { engine_default.clone() } else { root.join(engine_path)? };
    if engine == root {
        return Err(ParentError::Root);
    }

    let is_default = engine == engine_default || engine == root.join("docker")?.join(id)?;
    let parent = match (facts.requested, origin) {
        (Some(_), Origin::Pod) => return Err(ParentError::WouldEscape("a pod's container")),
        (Some(_), Origin::Nomad { .. }) => return Err(ParentError::WouldEscape("a Nomad task")),
        (Some(parent), Origin::Plain) => {
            if !settings.allowed_parents.iter().any(|allowed| parent.is_within(allowed)) {
                return Err(ParentError::NotAllowed(parent.clone()));
            }
            Some(parent)
        }
        (None, Origin::Pod | Origin::Nomad { has_cores: false }) => None,
        (None, _) if !is_default => None,
        (None, _) if facts.reserves => settings.reserved_parent.as_ref(),
        (None, _) => settings.shared_parent.as_ref(),
    };
    match parent {
        // containerd allows no two separators in a row in a namespace or an id.
        Some(parent) => Ok(parent.join(&format!("{namespace}--{id}"))?),
        None => Ok(engine),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: Facts<'_> = Facts {
        namespace: "ns",
        id: "c",
        engine_path: "/ns/c",
        requested: None,
        origin: Origin::Plain,
        reserves: false,
    };

    fn outcome(settings: &Cgroups, facts: Facts<'_>) -> String {
        choose(settings, facts).map_or_else(|error| error.to_string(), |path| path.to_string())
    }

    #[test]
    fn an_engines_default_parent_is_replaced() {
        let settings = Cgroups::default();
        for engine_path in ["/ns/c", "/docker/c", ""] {
            let facts = Facts { engine_path, ..PLAIN };
            assert_eq!(outcome(&settings, facts), "/berth/shared/ns--c");
            assert_eq!(
                outcome(&settings, Facts { reserves: true, ..facts }),
                "/berth/reserved/ns--c"
            );
        }
    }

    #[test]
    fn a_parent_that_someone_depends_on_is_kept() {
        let settings = Cgroups::default();
        assert_eq!(outcome(&settings, Facts { engine_path: "/team/c", ..PLAIN }), "/team/c");
        assert_eq!(outcome(&settings, Facts { engine_path: "team/c", ..PLAIN }), "/team/c");
        for origin in [Origin::Pod, Origin::Nomad { has_cores: false }] {
            assert_eq!(outcome(&settings, Facts { origin, ..PLAIN }), "/ns/c");
        }
        assert_eq!(outcome(&Cgroups { shared_parent: None, ..settings }, PLAIN), "/ns/c");
    }

    #[test]
    fn a_requested_parent_must_be_allowed() {
        let settings =
            Cgroups { allowed_parents: vec!["/a".parse().unwrap()], ..Cgroups::default() };
        let ask = |parent: &str, origin| {
            outcome(&settings, Facts { requested: Some(&parent.parse().unwrap()), origin, ..PLAIN })
        };
        assert_eq!(ask("/a/b", Origin::Plain), "/a/b/ns--c");
        assert!(ask("/ab", Origin::Plain).contains("not under any of cgroups.allowed_parents"));
        assert!(ask("/a", Origin::Pod).contains("out of its limits"));
        assert!(ask("/a", Origin::Nomad { has_cores: true }).contains("out of its limits"));
    }

    #[test]
    fn the_root_and_paths_above_it_are_refused() {
        for engine_path in ["/", "/a/../.."] {
            assert!(choose(&Cgroups::default(), Facts { engine_path, ..PLAIN }).is_err());
        }
    }
}

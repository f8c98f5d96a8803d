//! Paths inside a cgroup hierarchy.

use std::fmt;
use std::str::FromStr;

use crate::deserialize::deserialize_from_str;
use crate::text::Quoted;

/// An absolute cgroup path that is normalised and cannot escape its hierarchy.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct CgroupPath(String);

/// Text that is not a cgroup path.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("cgroup path {path} {problem}")]
pub struct CgroupPathError {
    path: Quoted,
    problem: &'static str,
}

impl CgroupPath {
    /// The root of the hierarchy.
    pub fn root() -> Self {
        Self("/".to_owned())
    }

    /// The components, starting at the root.
    pub fn components(&self) -> impl DoubleEndedIterator<Item = &str> {
        self.0.split('/').filter(|name| !name.is_empty())
    }

    /// The path without its leading slash, to join to a mount point.
    pub fn relative(&self) -> &str {
        &self.0[1..]
    }

    /// The last component; empty for the root.
    pub fn leaf(&self) -> &str {
        self.components().next_back().unwrap_or_default()
    }

    /// The path one level up, unless this is the root.
    pub fn parent(&self) -> Option<Self> {
        let (above, leaf) = self.0.rsplit_once('/')?;
        match (above, leaf) {
            (_, "") => None,
            ("", _) => Some(Self::root()),
            _ => Some(Self(above.to_owned())),
        }
    }

    /// This path extended by `below`.
    pub fn join(&self, below: &str) -> Result<Self, CgroupPathError> {
        format!("{}/{below}", self.0).parse()
    }

    /// Whether this is `ancestor` or lies under it. `/ab` is not within `/a`.
    pub fn is_within(&self, ancestor: &Self) -> bool {
        let mut names = self.components();
        ancestor.components().all(|name| names.next() == Some(name))
    }
}

impl FromStr for CgroupPath {
    type Err = CgroupPathError;

    fn from_str(text: &str) -> Result<Self, CgroupPathError> {
        let names = || text.split('/').filter(|name| !matches!(*name, "" | "."));
        let problem = if !text.starts_with('/') {
            "must start with /"
        } else if text.len() > 2048 || names().any(|name| name.len() > 255) {
            "is too long: the limits are 2048 bytes, and 255 for each name"
        } else if names().any(|name| name == "..") {
            "must not contain .."
        } else if text.contains(char::is_control) {
            "must not contain control characters"
        } else {
            return Ok(Self(format!("/{}", names().collect::<Vec<_>>().join("/"))));
        };
        Err(CgroupPathError { path: Quoted::new(text), problem })
    }
}

impl fmt::Display for CgroupPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl serde::Serialize for CgroupPath {
    fn serialize<S: serde::Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.serialize_str(&self.0)
    }
}

deserialize_from_str!(CgroupPath);

#[cfg(test)]
mod tests {
    use super::*;

    fn path(text: &str) -> CgroupPath {
        text.parse().unwrap()
    }

    #[test]
    fn paths_are_normalised() {
        assert_eq!(path("//a/./b/").to_string(), "/a/b");
        assert_eq!(path("/a/b").parent(), Some(path("/a")));
        assert_eq!(path("/a").parent(), Some(CgroupPath::root()));
        assert_eq!(CgroupPath::root().parent(), None);
    }

    #[test]
    fn a_path_cannot_escape_its_hierarchy() {
        for text in ["a", "", "/a/../b", "/..", "/a\nb"] {
            assert!(text.parse::<CgroupPath>().is_err(), "{text:?}");
        }
        assert!(path("/a").join("../b").is_err());
    }

    #[test]
    fn containment_is_by_component() {
        assert!(path("/a/b").is_within(&path("/a")));
        assert!(path("/a").is_within(&path("/a")));
        assert!(!path("/ab").is_within(&path("/a")));
        assert!(!path("/a").is_within(&path("/a/b")));
    }

    #[test]
    fn fuzz_a_path_that_is_accepted_stays_below_the_root() {
        berth_fuzz::fuzz(&["/berth/reserved", "/a/./b//c.slice"], |_, text| {
            if let Ok(path) = text.parse::<CgroupPath>() {
                assert!(
                    path.components()
                        .all(|it| !["", ".", ".."].contains(&it) && !it.contains('\0'))
                );
                assert_eq!(path.to_string().parse::<CgroupPath>().unwrap(), path);
            }
        });
    }
}

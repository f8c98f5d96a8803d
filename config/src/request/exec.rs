//! Options for processes that are started in a running container.

use crate::keyword::impl_keywords;

/// `berth.exec-cpus`: which CPUs an exec'd process runs on.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ExecCpus {
    /// The container's lowest-numbered one.
    First,
    /// All of the container's.
    #[default]
    All,
    /// None of its reserved CPUs, but those of the pool.
    Shared,
}

/// `berth.exec-oom`: how the OOM killer ranks an exec'd process.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum ExecOom {
    /// It is killed before the application.
    #[default]
    First,
    /// It has the same `oom_score_adj` as the application.
    Equal,
}

impl_keywords!(ExecCpus { "first" => First, "all" => All, "shared" => Shared });
impl_keywords!(ExecOom { "first" => First, "equal" => Equal });

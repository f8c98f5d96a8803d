//! Options for processes that are started in a running container.

use crate::keyword::impl_keywords;

/// `berth.exec-cpus`: which of the container's CPUs an exec'd process runs on.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ExecCpus {
    /// The lowest-numbered one.
    First,
    /// All of them.
    #[default]
    All,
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

impl_keywords!(ExecCpus { "first" => First, "all" => All });
impl_keywords!(ExecOom { "first" => First, "equal" => Equal });

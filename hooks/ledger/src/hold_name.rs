//! Whose a hold is.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A value of `berth.hold`, with what keeps it apart from the same value of another user.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct HoldName {
    /// The containerd namespace.
    pub namespace: String,
    /// The annotation's value.
    pub name: String,
    /// In a pod, the pod's namespace.
    pub pod_namespace: Option<String>,
    /// In a pod, the container's name.
    pub container: Option<String>,
}

/// What a claim records of its hold.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct HoldTerms {
    /// Whose it is.
    #[serde(flatten)]
    pub name: HoldName,
    /// `cores.hold_for`, as it was at the create.
    pub length: Duration,
}

/// As `berth release` takes it: `NAME`, or `POD-NAMESPACE/NAME`.
impl fmt::Display for HoldName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.pod_namespace {
            Some(namespace) => write!(f, "{namespace}/{}", self.name),
            None => f.write_str(&self.name),
        }
    }
}

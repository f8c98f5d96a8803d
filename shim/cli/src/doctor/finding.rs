//! The result of a check.

use std::fmt::Display;

use berth_ledger::Claim;
use serde::Serialize;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    Warn,
    Fail,
}

#[derive(PartialEq, Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub status: Status,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fix: Option<String>,
    /// What it is about. Two audits have found the same thing if their findings share a key.
    #[serde(skip)]
    pub keys: Vec<String>,
}

impl Finding {
    pub fn with_keys(self, keys: impl IntoIterator<Item = impl Display>) -> Self {
        Self { keys: keys.into_iter().map(|key| key.to_string()).collect(), ..self }
    }
}

/// The key that tells a container from an earlier one with the same name.
pub fn key_of(claim: &Claim) -> String {
    format!("{} {:?}", claim.cgroup, claim.creator)
}

/// The name of a check, with constructors for its findings. The name is part of the JSON output.
#[derive(Clone, Copy)]
pub struct Check(pub &'static str);

impl Check {
    pub fn ok(self, message: impl Display) -> Finding {
        let (keys, message) = (vec![message.to_string()], message.to_string());
        Finding { check: self.0, status: Status::Ok, message, fix: None, keys }
    }

    pub fn warn(self, message: impl Display, fix: impl Display) -> Finding {
        Finding { status: Status::Warn, fix: Some(fix.to_string()), ..self.ok(message) }
    }

    pub fn fail(self, message: impl Display, fix: impl Display) -> Finding {
        Finding { status: Status::Fail, ..self.warn(message, fix) }
    }
}

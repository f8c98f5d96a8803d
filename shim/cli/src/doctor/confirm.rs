//! Telling a fault from a change in progress. The audit takes no lock, so on a busy host it sees many
//! of those.

use std::time::Duration;

use super::finding::{Finding, Status};

/// The pauses between audits. A failure counts if all of them find it, and a warning if two do.
const PAUSES: [Duration; 3] =
    [Duration::from_millis(500), Duration::from_millis(500), Duration::from_secs(1)];

/// The findings of `audit` that last. A check that has any of those loses its `ok`.
pub fn confirmed(mut audit: impl FnMut() -> Vec<Finding>, sleep: fn(Duration)) -> Vec<Finding> {
    let mut findings = audit();
    for (round, pause) in PAUSES.into_iter().enumerate() {
        let is_unsure = |it: &Finding| it.status == Status::Fail || (round == 0 && is_problem(it));
        if !findings.iter().any(is_unsure) {
            break;
        }
        sleep(pause);
        let earlier = std::mem::replace(&mut findings, audit());
        findings.retain_mut(|finding| {
            let same_check = || earlier.iter().filter(|it| it.check == finding.check);
            finding.keys.retain(|key| same_check().any(|it| it.keys.contains(key)));
            !is_problem(finding) || !finding.keys.is_empty()
        });
    }
    let failing = Vec::from_iter(findings.iter().filter(|it| is_problem(it)).map(|it| it.check));
    findings.retain(|finding| is_problem(finding) || !failing.contains(&finding.check));
    findings
}

fn is_problem(finding: &Finding) -> bool {
    finding.status != Status::Ok
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::doctor::finding::Check;

    /// The messages that are left of audits that each fail for some containers.
    fn after(audits: &[&[&str]]) -> Vec<String> {
        let mut audits = audits.iter();
        let audit = || {
            let failures = audits.next().unwrap().iter().map(|it| Check("c").fail(it, ""));
            failures.chain([Check("c").ok("fine")]).collect()
        };
        confirmed(audit, drop).into_iter().map(|finding| finding.message).collect()
    }

    #[test]
    fn only_a_failure_that_every_audit_finds_is_reported() {
        assert_eq!(after(&[&[]]), ["fine"]);
        assert_eq!(after(&[&["a"], &["b"]]), ["fine"]);
        assert_eq!(after(&[&["a"], &["a"], &["a", "b"], &["b"]]), ["fine"]);
        assert_eq!(after(&[&["a", "b"], &["a"], &["a", "b"], &["a", "b"]]), ["a"]);
    }
}

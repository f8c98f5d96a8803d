//! The files of the holds, and what each means given the live claims. Nothing here changes one.
//!
//! A hold has its file from the end of its first container's create. So it survives whoever removes
//! that container's record, even a shim that knows no holds.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use berth_config::{CpuSet, plain};
use berth_placement::Held;
use berth_sys::files::{self, FileError, unless_gone};
use serde::{Deserialize, Serialize};

use crate::claim::{Claim, Lease};
use crate::hold_name::{HoldName, HoldTerms};
use crate::store::{self, Store};

pub const FOLDER: &str = "holds";
/// So that short-lived pods cannot keep a host's CPUs from everyone else.
const MAX_IDLE_PER_POD_NAMESPACE: usize = 4;

/// CPUs that belong to a name.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Hold {
    #[serde(flatten)]
    terms: HoldTerms,
    /// The claim of its last container, which has its CPUs.
    pub last: Claim,
    /// Set while it is idle.
    end: Option<End>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
struct End {
    /// This decides, since the wall clock can be set.
    lease: Lease,
    at: SystemTime,
}

/// What a hold is now. Its file may not show that yet.
#[derive(Debug, PartialEq, Eq)]
pub enum State {
    InUse,
    /// In use, by a container that has other CPUs than the file.
    Moved,
    /// Its last container has ended since the file was written.
    NewlyIdle,
    Idle,
    Expired,
    /// It ends early, for this reason.
    Ended(String),
}

impl Hold {
    /// The hold of a running container, if it has one.
    pub(crate) fn of(claim: &Claim) -> Option<Self> {
        Some(Self { terms: claim.terms.hold.clone()?, last: claim.clone(), end: None })
    }

    /// Whose it is.
    pub fn name(&self) -> &HoldName {
        &self.terms.name
    }

    /// Its CPUs, idle siblings included.
    pub fn cpus(&self) -> &CpuSet {
        &self.last.placement.cpus
    }

    /// When it ends, if it is idle.
    pub fn ends_at(&self) -> Option<SystemTime> {
        self.end.map(|end| end.at)
    }

    /// How long it still lasts, if it is idle.
    pub fn remaining(&self) -> Option<Duration> {
        self.end.map(|end| end.lease.remaining())
    }

    /// Its name and its end, for a message.
    pub fn title(&self) -> String {
        let end = self.end.map(|End { lease, at }| {
            let left = Duration::from_secs(lease.remaining().as_millis().div_ceil(1000) as u64);
            let (at, left) =
                (humantime::format_rfc3339_seconds(at), humantime::format_duration(left));
            format!(" until {at}, in {left}")
        });
        plain(format_args!("{}{}", self.name(), end.unwrap_or_default()))
    }

    pub(crate) fn held(&self) -> Held {
        Held::new(self.title(), self.cpus().clone())
    }

    pub(crate) fn write(&self, store: &Store) -> Result<(), FileError> {
        store::write_file(&self.path(store), self)
    }

    pub(crate) fn path(&self, store: &Store) -> PathBuf {
        let key = serde_json::to_vec(self.name()).unwrap_or_default();
        store.file(FOLDER).join(store::file_name(&self.name().name, &key))
    }

    /// `ended` are the claims that are being released.
    fn review(&mut self, reserved: &[Claim], ended: &[Claim]) -> State {
        let name = self.name().clone();
        let is_user = |claim: &&Claim| claim.hold() == Some(&name);
        let (user, mut state) = (reserved.iter().find(is_user), State::Idle);
        if self.end.is_none() {
            let has_cpus = |it: &&Claim| {
                (&it.placement, &it.terms.idle) == (&self.last.placement, &self.last.terms.idle)
            };
            let is_moving = reserved.iter().any(|claim| claim.moves(&self.last));
            if is_moving || reserved.iter().filter(is_user).any(|it| has_cpus(&it)) {
                return State::InUse;
            } else if let Some(moved) = user.and_then(Self::of) {
                *self = moved;
                return State::Moved;
            } else if let Some(last) = ended.iter().filter(is_user).find(has_cpus) {
                self.last = last.clone();
            }
            let (length, now) = (self.terms.length, SystemTime::now());
            let at = now.checked_add(length).unwrap_or(now);
            self.end = Some(End { lease: Lease::starting_now(length, false), at });
            state = State::NewlyIdle;
        }
        let overlaps = |it: &&Claim| !is_user(it) && it.placement.cpus.intersects(self.cpus());
        if user.is_none() && self.remaining() == Some(Duration::ZERO) {
            State::Expired
        } else if let Some(taker) = reserved.iter().find(overlaps) {
            State::Ended(format!("{} has taken the CPUs of its hold", taker.name()))
        } else {
            state
        }
    }
}

impl State {
    pub fn is_idle(&self) -> bool {
        matches!(self, Self::NewlyIdle | Self::Idle)
    }
}

/// Every hold as it should be now, in the order in which they became idle.
pub fn review(
    store: &Store,
    reserved: &[Claim],
    ended: &[Claim],
) -> Result<Vec<(Hold, State)>, FileError> {
    let mut holds = Vec::new();
    for path in store.files_in(&store.file(FOLDER))? {
        let Some(json) = unless_gone(files::read_bounded(&path, store::MAX_FILE_BYTES))? else {
            continue;
        };
        match serde_json::from_slice::<Hold>(&json) {
            Ok(mut hold) => {
                let state = hold.review(reserved, ended);
                holds.push((hold, state));
            }
            Err(error) if store.is_locked() => {
                log::warn!("removing the unreadable hold {path:?}: {error}");
                files::remove(&path)?;
            }
            Err(_) => {}
        }
    }
    holds.sort_by_key(|(hold, _)| hold.ends_at().and_then(|at| at.checked_sub(hold.terms.length)));
    end_oldest_of_pods(&mut holds);
    Ok(holds)
}

/// `holds` are in the order in which they became idle.
fn end_oldest_of_pods(holds: &mut [(Hold, State)]) {
    let mut newer = Vec::new();
    for (hold, state) in holds.iter_mut().rev().filter(|(_, state)| state.is_idle()) {
        let Some(namespace) = &hold.terms.name.pod_namespace else { continue };
        if newer.iter().filter(|&&it| it == namespace).count() >= MAX_IDLE_PER_POD_NAMESPACE {
            let reason =
                format!("its pod namespace has {MAX_IDLE_PER_POD_NAMESPACE} newer idle holds");
            *state = State::Ended(reason);
        }
        newer.push(namespace);
    }
}

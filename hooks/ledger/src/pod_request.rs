//! What a pod's container may reserve: what its grant or its annotation says, and no more than the
//! scheduler counts for it.

use std::path::PathBuf;

use berth_config::CgroupPath;
use berth_config::names::CORES_RESOURCE;
use berth_config::request::{CoresFull, Request, Reservation, Smt};
use berth_config::settings::Settings;
use berth_placement::{Reason, Refusal};

use crate::error::Error;
use crate::grants::{self, Presented};
use crate::pod;
use crate::spec::RawSpec;

/// What a container has from being in a pod.
#[derive(Debug, Clone, Default)]
pub struct PodRequest {
    /// The most CPUs that it may reserve.
    pub requested: usize,
    /// The file of its grant.
    pub grant: Option<PathBuf>,
    /// Why it gets no reservation, though it asks for one.
    pub unmet: Option<String>,
}

/// A container, by its name in the pod that has the cgroup `pod`.
#[derive(Debug, Clone, Copy)]
pub struct InPod<'a> {
    pub pod: &'a CgroupPath,
    pub name: &'a str,
}

impl PodRequest {
    /// Has `request` ask for the CPUs of the container's grant, if it has one. An annotation that
    /// names the container says how to use the grant, and one for the whole pod gives way to it.
    pub fn with_grant(
        settings: &Settings,
        container: InPod<'_>,
        spec: &RawSpec,
        requested: usize,
        request: &mut Request,
    ) -> Result<Self, Error> {
        let InPod { pod, name } = container;
        let (path, granted) = match grants::presented(&settings.state_dir, spec, pod, name)? {
            Presented::Nothing => return Ok(Self { requested, ..Self::default() }),
            Presented::Invalid(problem) => {
                let unmet = format!("its mount is not a grant of {CORES_RESOURCE}: {problem}");
                log::warn!("{name}: {unmet}");
                return Ok(Self { requested, grant: None, unmet: Some(unmet) });
            }
            Presented::Grant { path, count } => (path, count),
        };
        match request.reservation.as_ref().filter(|_| request.reservation_is_targeted) {
            Some(own) if own.count() > granted => {
                return Err(Error::AboveGrant { wanted: own.count(), granted });
            }
            Some(_) => {}
            None => request.reservation = Reservation::of(granted),
        }
        request.reservation_is_targeted = true;
        // A pod that was deleted by force has no grant any more, but may still be stopping.
        if request.cores_full == CoresFull::Fail {
            request.cores_full = CoresFull::Wait;
        }
        if request.hold.take().is_some() {
            log::warn!("ignoring berth.hold of {name}: its grant lasts as long as its pod");
        }
        Ok(Self { requested: requested.min(granted), grant: Some(path), unmet: None })
    }

    /// For a create. A container that requests too few CPUs is refused, or goes without if only an
    /// annotation for the whole pod asks. After a resize it restarts with what that has left it.
    pub fn limit(mut self, container: InPod<'_>, request: &mut Request) -> Result<Self, Error> {
        let (wanted, requested) =
            (request.reservation.as_ref().map_or(0, Reservation::count), self.requested);
        // Idle siblings count towards the request too, so placement may yet find it too small.
        let may_exceed = wanted > requested || (wanted > 0 && request.smt != Smt::Pack);
        let is_resized = may_exceed && pod::has_reserved(container.pod, container.name)?;
        request.reservation_is_targeted &= !is_resized;
        if wanted <= requested {
            return Ok(self);
        }
        let reason = Reason::AboveRequest { wanted, requested };
        if request.reservation_is_targeted {
            return Err(Refusal::from(reason).into());
        }
        request.reservation = Reservation::of(if is_resized { requested } else { 0 });
        log::info!("{}: {reason}", container.name);
        self.unmet = request.reservation.is_none().then(|| reason.to_string());
        Ok(self)
    }
}

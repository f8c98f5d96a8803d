//! The host's containers, as the ledger, their bundles and the kernel describe them.

use anyhow::Result;
use berth_cgroups::{Cgroup, Driver, Layout, Part};
use berth_config::CpuSet;
use berth_config::names::CORES_RESOURCE;
use berth_config::request::{Balance, CoresFull, Numa, Request, Reservation, Smt};
use berth_config::settings::Settings;
use berth_engine::Bundle;
use berth_ledger::{Claim, RawSpec, Snapshot, names};
use berth_placement::Class;
use serde::Serialize;

use crate::shim_client::ShimAddress;
use crate::unmet::{self, Pod};

/// The only release that recorded no version.
pub const FIRST_RELEASE: &str = "0.1.0";

pub struct Container {
    pub claim: Claim,
    pub cgroup: Cgroup,
    pub identity: Identity,
    /// `native`, an OCI runtime's name, or `hook`.
    pub engine: String,
    /// Why it has its class.
    pub reason: String,
    /// Why it has no reservation, though it asked for one.
    pub unmet: Option<String>,
    /// Whether it has `berth.cores-full=share`.
    pub falls_back: bool,
    /// Its pod's other annotations that name none of the pod's containers.
    pub unused_keys: Vec<String>,
    /// `None` if the hooks placed it.
    pub shim_version: Option<String>,
    /// Docker's name for a Nomad task.
    pub docker_name: Option<String>,
    /// `None` for a claim whose container has not been created yet.
    pub bundle: Option<Bundle>,
}

/// The names of a container, as they appear in JSON and in metric labels.
#[derive(Clone, Serialize)]
pub struct Identity {
    pub id: String,
    pub namespace: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod_namespace: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub container: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nomad_job: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub task: Option<String>,
}

/// The live containers, sorted by namespace and id.
pub fn list(settings: &Settings) -> Result<Vec<Container>> {
    let layout = Layout::detect()?;
    from_snapshot(&take_snapshot(settings, &layout)?, &layout)
}

/// Reads the ledger without locking it, and warns about corrupt records.
pub fn take_snapshot<'a>(settings: &Settings, layout: &'a Layout) -> Result<Snapshot<'a>> {
    let snapshot = Snapshot::take(&settings.state_dir, layout)?;
    for (corrupt, _) in snapshot.corrupt_records()? {
        log::warn!(
            "{:?} is unreadable, so a container may be missing; see berth doctor",
            corrupt.path
        );
    }
    Ok(snapshot)
}

pub fn from_snapshot(snapshot: &Snapshot<'_>, layout: &Layout) -> Result<Vec<Container>> {
    let mut claims = snapshot.claims()?;
    claims.sort_by(|a, b| (&a.namespace, &a.id).cmp(&(&b.namespace, &b.id)));
    let describe = |claim: Claim| {
        let bundle = claim.bundle.is_absolute().then(|| Bundle::new(&claim.bundle));
        let spec = bundle.as_ref().and_then(|bundle| bundle.read_spec().ok()).map(RawSpec::from);
        let pod = spec.as_ref().and_then(Pod::of);
        (Container::new(claim, layout, bundle, spec.as_ref()), pod)
    };
    let (mut containers, pods): (Vec<_>, Vec<_>) = claims.into_iter().map(describe).unzip();
    for (container, pod) in containers.iter_mut().zip(&pods) {
        let mut keys =
            pod.as_ref().map(|it| unmet::keys_for_no_container(it, &pods)).unwrap_or_default();
        if let Some(at) = keys.iter().position(|key| unmet::reserves(key))
            && container.unmet.is_none()
            && !container.claim.is_reserved()
        {
            container.unmet = Some(unmet::describe(&keys.remove(at)));
        }
        container.unused_keys = keys;
    }
    Ok(containers)
}

impl Container {
    fn new(claim: Claim, layout: &Layout, bundle: Option<Bundle>, spec: Option<&RawSpec>) -> Self {
        let Claim { namespace, id, .. } = &claim;
        let annotation =
            |name| spec?.annotation(&format!("io.kubernetes.cri.{name}")).map(names::truncate);
        let variable = |name| spec?.env(name).map(names::truncate);
        // Docker can rename a container, so the claim's name comes last.
        let name = spec.and_then(|spec| names::of(spec, namespace, id)).or(claim.user_name.clone());
        let identity = Identity {
            id: id.clone(),
            namespace: namespace.clone(),
            name,
            pod: annotation("sandbox-name"),
            pod_namespace: annotation("sandbox-namespace"),
            container: annotation("container-name"),
            nomad_job: variable("NOMAD_JOB_NAME"),
            task: variable("NOMAD_TASK_NAME"),
        };
        let of_task = spec.filter(|_| identity.task.is_some());
        let record = bundle.as_ref().and_then(|bundle| bundle.read_record().ok()?);
        let request = spec.and_then(|spec| spec.request().ok());
        let unmet = unmet::of(&claim, request.as_ref());
        Self {
            cgroup: claim.cgroup_in(layout),
            engine: record.as_ref().map_or_else(|| "hook".to_owned(), |it| it.engine_name()),
            shim_version: record.map(|it| it.shim_version.unwrap_or_else(|| FIRST_RELEASE.into())),
            docker_name: of_task.and_then(|spec| names::dockers(spec, namespace, id)),
            reason: reason(&claim, request.as_ref(), unmet.is_some()),
            claim,
            identity,
            unmet,
            falls_back: request.is_some_and(|it| it.cores_full == CoresFull::Share),
            unused_keys: Vec::new(),
            bundle,
        }
    }

    /// The cgroup of the processes that run on its CPUs. Execs that run in the pool are not in it.
    pub fn cpuset_cgroup(&self) -> Cgroup {
        if self.claim.terms.execs.is_some() {
            self.cgroup.part(Part::Init)
        } else {
            self.cgroup.clone()
        }
    }

    /// The cgroup of its pod, if it has one.
    pub fn pod_cgroup(&self) -> Option<Cgroup> {
        let path = self.claim.cgroup.parent().filter(|_| self.identity.pod.is_some())?;
        Some(Cgroup::new(self.cgroup.layout(), path, Driver::Cgroupfs))
    }

    /// The effective CPUs of [`cpuset_cgroup`](Self::cpuset_cgroup); `None` until it exists.
    pub fn cpus(&self) -> Option<CpuSet> {
        let cgroup = self.cpuset_cgroup();
        cgroup.effective_cpus().ok().filter(|_| cgroup.exists())
    }

    /// The pid of init. Only a shim writes it to the bundle; without one, this is the oldest
    /// process in the cgroup.
    pub fn pid(&self) -> Option<u32> {
        let start_time =
            |&pid: &u32| (berth_sys::start_time(pid).ok().flatten().unwrap_or(u64::MAX), pid);
        let oldest = || self.cgroup.processes().ok()?.into_iter().min_by_key(start_time);
        self.bundle.as_ref().and_then(|bundle| bundle.read_pid().ok()?).or_else(oldest)
    }

    pub fn class(&self) -> &'static str {
        match self.claim.placement.class {
            Class::Reserved => "reserved",
            Class::Pinned => "pinned",
            Class::Shared => "shared",
        }
    }

    pub fn short_id(&self) -> &str {
        names::short_id(&self.claim.id)
    }

    /// How messages refer to the container.
    pub fn title(&self) -> String {
        names::title(&self.claim.namespace, &self.claim.id, self.identity.name.as_deref())
    }

    /// Its shim's socket, if it has a shim.
    pub fn shim_address(&self) -> Option<ShimAddress> {
        let address = self.bundle.as_ref()?.read_address().ok()??;
        Some(ShimAddress { address, id: self.claim.id.clone() })
    }
}

fn reason(claim: &Claim, request: Option<&Request>, is_unmet: bool) -> String {
    let annotations = request.and_then(reservation_annotations);
    match (claim.placement.class, &claim.terms) {
        (_, terms) if !terms.resized.is_empty() => format!("berth resize {}", terms.resized),
        (Class::Shared, _)
            if is_unmet && request.is_some_and(|it| it.cores_full == CoresFull::Share) =>
        {
            "it could not reserve CPUs, and has berth.cores-full=share".to_owned()
        }
        (Class::Shared, terms) if terms.grant.is_some() => {
            "it requests less than one CPU".to_owned()
        }
        (Class::Shared, _) if annotations.is_some() => {
            "it requests too few CPUs for its pod's annotation".to_owned()
        }
        (Class::Shared, _) => "it asks for no CPUs".to_owned(),
        (Class::Pinned, _) => {
            format!("its container manager set the cpuset {}", claim.placement.cpus)
        }
        (_, terms) if terms.adopted.is_some() && terms.in_pod => "kubelet chose them".to_owned(),
        (_, terms) if terms.adopted.is_some() => "Nomad chose them".to_owned(),
        (_, terms) if terms.grant.is_some() => format!("kubelet granted it {CORES_RESOURCE}"),
        _ => annotations.unwrap_or_else(|| "it asked by annotation".into()),
    }
}

/// The annotations that describe a reservation, leaving out those at their defaults.
fn reservation_annotations(
    Request {
        reservation, smt, numa, near, core_type, isolation, balance, wake_latency, hold, ..
    }: &Request,
) -> Option<String> {
    let mut keys = vec![match reservation.as_ref()? {
        Reservation::Count(count) => format!("berth.cores={count}"),
        Reservation::Exact(cpus) => format!("berth.cpuset={cpus}"),
    }];
    keys.extend((*smt != Smt::default()).then(|| format!("berth.smt={smt}")));
    keys.extend((*numa != Numa::default()).then(|| format!("berth.numa={numa}")));
    keys.extend(near.as_ref().map(|near| format!("berth.near={near}")));
    keys.extend(core_type.map(|kind| format!("berth.core-type={kind}")));
    keys.extend(isolation.map(|isolation| format!("berth.isolation={isolation}")));
    keys.extend((*balance != Balance::default()).then(|| format!("berth.balance={balance}")));
    keys.extend(wake_latency.map(|micros| format!("berth.wake-latency={micros}us")));
    keys.extend(hold.as_ref().map(|name| format!("berth.hold={name}")));
    Some(keys.join(" "))
}

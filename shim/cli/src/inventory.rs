//! The host's containers, as the ledger, their bundles and the kernel describe them.

use anyhow::Result;
use berth_cgroups::{Cgroup, Layout};
use berth_config::CpuSet;
use berth_config::request::{Isolation, Numa, Request, Reservation, Smt};
use berth_config::settings::Settings;
use berth_engine::Bundle;
use berth_ledger::{Claim, RawSpec, Snapshot};
use berth_placement::Class;
use serde::Serialize;

const SHORT_ID_LENGTH: usize = 12;
/// The longest name that Kubernetes allows. Longer ones are truncated, since an image can set
/// Nomad's environment variables to anything.
const MAX_NAME_CHARS: usize = 253;

pub struct Container {
    pub claim: Claim,
    pub cgroup: Cgroup,
    pub identity: Identity,
    /// `native`, an OCI runtime's name, or `hook`.
    pub engine: String,
    /// Why it has its class.
    pub reason: String,
    /// `None` for a claim whose container has not been created yet.
    pub bundle: Option<Bundle>,
}

/// The names of a container, as they appear in JSON and in metric labels.
#[derive(Clone, Serialize)]
pub struct Identity {
    pub id: String,
    pub namespace: String,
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
    Ok(claims.into_iter().map(|claim| Container::new(claim, layout)).collect())
}

impl Container {
    fn new(claim: Claim, layout: &Layout) -> Self {
        let bundle = claim.bundle.is_absolute().then(|| Bundle::new(&claim.bundle));
        let spec = bundle.as_ref().and_then(|bundle| bundle.read_spec().ok()).map(RawSpec::from);
        let truncate = |name: &str| name.chars().take(MAX_NAME_CHARS).collect();
        let annotation = |name: &str| {
            let annotations = &spec.as_ref()?.value()["annotations"];
            annotations[format!("io.kubernetes.cri.{name}")].as_str().map(truncate)
        };
        let variable = |name| spec.as_ref()?.env(name).map(truncate);
        let identity = Identity {
            id: claim.id.clone(),
            namespace: claim.namespace.clone(),
            pod: annotation("sandbox-name"),
            pod_namespace: annotation("sandbox-namespace"),
            container: annotation("container-name"),
            nomad_job: variable("NOMAD_JOB_NAME"),
            task: variable("NOMAD_TASK_NAME"),
        };
        let record = bundle.as_ref().and_then(|bundle| bundle.read_record().ok()?);
        let engine = record.map_or_else(|| "hook".to_owned(), |record| record.engine_name());
        let reason = reason(&claim, spec.as_ref());
        let cgroup = claim.cgroup_in(layout);
        Self { claim, cgroup, identity, engine, reason, bundle }
    }

    /// The effective CPUs of its cgroup; `None` until the cgroup exists.
    pub fn cpus(&self) -> Option<CpuSet> {
        self.cgroup.effective_cpus().ok().filter(|_| self.cgroup.exists())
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

    /// The id, shortened as Docker and crictl do if it consists of 64 hex digits.
    pub fn short_id(&self) -> &str {
        let id = &self.claim.id;
        let is_random = id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
        if is_random { &id[..SHORT_ID_LENGTH] } else { id }
    }

    /// `POD/CONTAINER` under Kubernetes, and `JOB/TASK` under Nomad.
    pub fn name(&self) -> Option<String> {
        let Identity { pod, container, nomad_job, task, .. } = &self.identity;
        let in_pod =
            pod.as_ref().map(|pod| format!("{pod}/{}", container.as_deref().unwrap_or("POD")));
        in_pod.or_else(|| Some(format!("{}/{}", nomad_job.as_ref()?, task.as_ref()?)))
    }

    /// How messages refer to the container.
    pub fn title(&self) -> String {
        let name = self.name().map(|name| format!(" ({name})")).unwrap_or_default();
        format!("{}/{}{name}", self.claim.namespace, self.short_id())
    }
}

fn reason(claim: &Claim, spec: Option<&RawSpec>) -> String {
    let annotations = spec.and_then(|spec| reservation_annotations(&spec.request().ok()?));
    match (claim.placement.class, &claim.terms) {
        (Class::Shared, _) if annotations.is_some() => {
            "it requests too few CPUs for its pod's annotation".to_owned()
        }
        (Class::Shared, _) => "it asks for no CPUs".to_owned(),
        (Class::Pinned, _) => {
            format!("its container manager set the cpuset {}", claim.placement.cpus)
        }
        (_, terms) if terms.adopted.is_some() && terms.in_pod => "kubelet chose them".to_owned(),
        (_, terms) if terms.adopted.is_some() => "Nomad chose them".to_owned(),
        _ => annotations.unwrap_or_else(|| "it asked by annotation".into()),
    }
}

/// The annotations that describe a reservation, leaving out those at their defaults.
fn reservation_annotations(
    Request { reservation, smt, numa, isolation, .. }: &Request,
) -> Option<String> {
    let mut keys = vec![match reservation.as_ref()? {
        Reservation::Count(count) => format!("berth.cores={count}"),
        Reservation::Exact(cpus) => format!("berth.cpuset={cpus}"),
    }];
    keys.extend((*smt != Smt::default()).then(|| format!("berth.smt={smt}")));
    keys.extend((*numa != Numa::default()).then(|| format!("berth.numa={numa}")));
    keys.extend(
        (*isolation != Isolation::default()).then(|| format!("berth.isolation={isolation}")),
    );
    Some(keys.join(" "))
}

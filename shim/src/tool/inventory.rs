//! The node's containers, as the ledger, their bundles and the kernel describe them.

use anyhow::Result;
use berth_config::{CpuSet, Isolation, Numa, Request, Reservation, Settings, Smt};
use berth_hooks::cgroup::{Cgroup, Layout};
use berth_hooks::ledger::Claim;
use berth_hooks::placement::Class;
use berth_hooks::{RawSpec, Survey};
use serde::Serialize;

use crate::bundle::Bundle;

const SHORT_ID: usize = 12;
/// The longest name that Kubernetes allows. An image can give Nomad's variables any length.
const MAX_NAME_CHARS: usize = 253;

pub struct Container {
    pub claim: Claim,
    pub cgroup: Cgroup,
    pub identity: Identity,
    /// `native`, an OCI runtime's name, or `hook`.
    pub engine: String,
    /// Why it has its class.
    pub reason: String,
    /// A claim that waits for its container has none.
    pub bundle: Option<Bundle>,
}

/// What a container is called, in JSON and in labels.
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

/// The live containers, by namespace and id.
pub fn list(settings: &Settings) -> Result<Vec<Container>> {
    let layout = Layout::detect()?;
    of(&survey(settings, &layout)?, &layout)
}

/// Warns of the records that it cannot read.
pub fn survey<'a>(settings: &Settings, layout: &'a Layout) -> Result<Survey<'a>> {
    let survey = Survey::take(&settings.state_dir, layout)?;
    for (corrupt, _) in survey.unreadable()? {
        log::warn!(
            "{:?} is unreadable, so a container may be missing; see berth doctor",
            corrupt.path
        );
    }
    Ok(survey)
}

pub fn of(survey: &Survey<'_>, layout: &Layout) -> Result<Vec<Container>> {
    let mut claims = survey.claims()?;
    claims.sort_by(|a, b| (&a.namespace, &a.id).cmp(&(&b.namespace, &b.id)));
    Ok(claims.into_iter().map(|claim| Container::new(claim, layout)).collect())
}

impl Container {
    fn new(claim: Claim, layout: &Layout) -> Self {
        let bundle = claim.bundle.is_absolute().then(|| Bundle::new(&claim.bundle));
        let spec = bundle.as_ref().and_then(|bundle| bundle.read_spec().ok());
        let cut = |name: &str| name.chars().take(MAX_NAME_CHARS).collect();
        let annotation = |name: &str| {
            let annotations = &spec.as_ref()?.value()["annotations"];
            annotations[format!("io.kubernetes.cri.{name}")].as_str().map(cut)
        };
        let variable = |name| spec.as_ref()?.env(name).map(cut);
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
        let engine = match record.map(|record| record.runtime) {
            Some(Some(runtime)) => runtime.file_name().unwrap_or_default().display().to_string(),
            Some(None) => "native".to_owned(),
            None => "hook".to_owned(),
        };
        let reason = reason(&claim, spec.as_ref());
        let cgroup = claim.cgroup_in(layout);
        Self { claim, cgroup, identity, engine, reason, bundle }
    }

    /// As the kernel has them; `None` until the cgroup exists.
    pub fn cpus(&self) -> Option<CpuSet> {
        self.cgroup.effective_cpus().ok().filter(|_| self.cgroup.exists())
    }

    /// Init's. Only a shim writes that to the bundle, so otherwise it is the oldest process's.
    pub fn pid(&self) -> Option<u32> {
        let started =
            |&pid: &u32| (berth_hooks::start_time(pid).ok().flatten().unwrap_or(u64::MAX), pid);
        let oldest = || self.cgroup.processes().ok()?.into_iter().min_by_key(started);
        self.bundle.as_ref().and_then(|bundle| bundle.read_pid().ok()?).or_else(oldest)
    }

    pub fn class(&self) -> &'static str {
        match self.claim.placement.class {
            Class::Reserved => "reserved",
            Class::Pinned => "pinned",
            Class::Shared => "shared",
        }
    }

    /// Docker's and CRI's ids are 64 digits, of which they show the first few.
    pub fn short_id(&self) -> &str {
        let id = &self.claim.id;
        let is_random = id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
        if is_random { &id[..SHORT_ID] } else { id }
    }

    /// Its pod's or its job's name, with its own in that.
    pub fn name(&self) -> Option<String> {
        let Identity { pod, container, nomad_job, task, .. } = &self.identity;
        let in_pod =
            pod.as_ref().map(|pod| format!("{pod}/{}", container.as_deref().unwrap_or("POD")));
        in_pod.or_else(|| Some(format!("{}/{}", nomad_job.as_ref()?, task.as_ref()?)))
    }

    /// What to call it in a sentence.
    pub fn title(&self) -> String {
        let name = self.name().map(|name| format!(" ({name})")).unwrap_or_default();
        format!("{}/{}{name}", self.claim.namespace, self.short_id())
    }
}

fn reason(claim: &Claim, spec: Option<&RawSpec>) -> String {
    let asked = spec.and_then(|spec| asked(&spec.request().ok()?));
    match (claim.placement.class, &claim.terms) {
        (Class::Shared, _) if asked.is_some() => {
            "it requests too few CPUs for its pod's annotation".to_owned()
        }
        (Class::Shared, _) => "it asks for no CPUs".to_owned(),
        (Class::Pinned, _) => format!("its engine gave it the cpuset {}", claim.placement.cpus),
        (_, terms) if terms.adopted.is_some() && terms.in_pod => "kubelet chose them".to_owned(),
        (_, terms) if terms.adopted.is_some() => "Nomad chose them".to_owned(),
        _ => asked.unwrap_or_else(|| "it asked by annotation".into()),
    }
}

/// The annotations that shape a reservation, but for those with their defaults.
fn asked(Request { reservation, smt, numa, isolation, .. }: &Request) -> Option<String> {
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

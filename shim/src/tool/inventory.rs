//! The node's containers, as the ledger, their bundles and the kernel describe them.

use std::time::Duration;

use anyhow::{Result, bail};
use berth_config::{CpuSet, Isolation, Numa, Quoted, Request, Reservation, Settings, Smt};
use berth_hooks::cgroup::{Cgroup, Layout};
use berth_hooks::ledger::Claim;
use berth_hooks::placement::Class;
use berth_hooks::{RawSpec, Survey};
use serde::Serialize;
use tokio::net::UnixStream;
use tokio::task::JoinSet;

use super::table::some_of;
use crate::bundle::Bundle;
use crate::socket;
use crate::task::Account;
use crate::wire::{Client, SHIM};

/// How long a shim has to answer.
const PATIENCE: Duration = Duration::from_secs(2);
/// How many are asked at a time. Each takes a descriptor.
const AT_ONCE: usize = 128;
const SHORT_ID: usize = 12;

/// Which containers a command is about.
#[derive(clap::Args)]
pub struct Selection {
    /// Containers' ids, or their beginnings [default: all]
    #[arg(value_name = "ID")]
    ids: Vec<String>,
    /// Only those in this containerd namespace
    #[arg(short, long)]
    namespace: Option<String>,
}

pub struct Container {
    pub claim: Claim,
    pub cgroup: Cgroup,
    pub identity: Identity,
    /// `native`, an OCI runtime's name, or `hook`.
    pub engine: String,
    /// Why it has its class.
    pub reason: String,
    /// A claim that waits for its container has none.
    bundle: Option<Bundle>,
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
    let survey = Survey::take(&settings.state_dir, &layout)?;
    for (corrupt, _) in survey.unreadable()? {
        log::warn!(
            "{:?} is unreadable, so a container may be missing; see berth doctor",
            corrupt.path
        );
    }
    of(&survey, &layout)
}

pub fn of(survey: &Survey<'_>, layout: &Layout) -> Result<Vec<Container>> {
    let mut claims = survey.claims()?;
    claims.sort_by(|a, b| (&a.namespace, &a.id).cmp(&(&b.namespace, &b.id)));
    Ok(claims.into_iter().map(|claim| Container::new(claim, layout)).collect())
}

/// What each container's shim has counted. A hook's container has none, and nor has one whose
/// shim is stuck or is of a release that counts nothing.
pub fn accounts(containers: &[Container]) -> Result<Vec<Option<Account>>> {
    let mut accounts = vec![None; containers.len()];
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        for (containers, accounts) in containers.chunks(AT_ONCE).zip(accounts.chunks_mut(AT_ONCE)) {
            let mut calls = JoinSet::new();
            for (at, container) in containers.iter().enumerate() {
                let address = container.bundle.as_ref().and_then(|it| it.read_address().ok()?);
                let Some(address) = address else { continue };
                let call = tokio::time::timeout(PATIENCE, ask(address, container.claim.id.clone()));
                calls.spawn(async move { (at, call.await.ok().flatten()) });
            }
            calls.join_all().await.into_iter().for_each(|(at, account)| accounts[at] = account);
        }
    });
    Ok(accounts)
}

async fn ask(address: String, id: String) -> Option<Account> {
    let mut shim = Client::new(UnixStream::connect(socket::path(&address)).await.ok()?);
    serde_json::from_slice(&shim.call(SHIM, "Account", id.into()).await.ok()?.ok()?).ok()
}

impl Selection {
    /// Fails unless each id is that of one container. The result selects the same ones later.
    pub fn resolve(&self, containers: &[Container]) -> Result<impl Fn(&Container) -> bool + use<>> {
        let namespace = self.namespace.clone();
        let is_within =
            move |it: &Container| namespace.iter().all(|name| *name == it.claim.namespace);
        let names = || {
            let within = containers.iter().filter(|it| is_within(it));
            within.map(|it| (it.claim.namespace.as_str(), it.claim.id.as_str()))
        };
        let mut chosen = Vec::new();
        for id in &self.ids {
            let Some((namespace, id)) = find(names(), id)? else {
                bail!("no container {} is running under berth", Quoted::new(id))
            };
            chosen.push((namespace.to_owned(), id.to_owned()));
        }
        Ok(move |it: &Container| {
            let is_it =
                |(namespace, id): &(_, _)| (namespace, id) == (&it.claim.namespace, &it.claim.id);
            is_within(it) && (chosen.is_empty() || chosen.iter().any(is_it))
        })
    }
}

/// The one namespace and id among `names` whose id is `typed`, or else begins with it.
pub fn find<'a>(
    names: impl Iterator<Item = (&'a str, &'a str)>,
    typed: &str,
) -> Result<Option<(&'a str, &'a str)>> {
    let mut names =
        Vec::from_iter(names.filter(|(_, id)| !typed.is_empty() && id.starts_with(typed)));
    let is_exact = names.iter().any(|(_, id)| *id == typed);
    names.retain(|(_, id)| !is_exact || *id == typed);
    if names.len() > 1 {
        let fix = if is_exact { "give --namespace" } else { "give more of the id" };
        let names = some_of(names.iter().map(|(namespace, id)| format!("{namespace}/{id}")));
        bail!("{} could be {names}; {fix}", Quoted::new(typed));
    }
    Ok(names.pop())
}

impl Container {
    fn new(claim: Claim, layout: &Layout) -> Self {
        let bundle = claim.bundle.is_absolute().then(|| Bundle::new(&claim.bundle));
        let spec = bundle.as_ref().and_then(|bundle| bundle.read_spec().ok());
        let annotation = |name: &str| {
            let annotations = &spec.as_ref()?.value()["annotations"];
            Some(annotations[format!("io.kubernetes.cri.{name}")].as_str()?.to_owned())
        };
        let variable = |name| Some(spec.as_ref()?.env(name)?.to_owned());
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

    /// Init's. A hook is not told it, so there it is the oldest process's.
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
    match (claim.placement.class, &claim.terms) {
        (Class::Shared, _) => "it asks for no CPUs".to_owned(),
        (Class::Pinned, _) => format!("its engine gave it the cpuset {}", claim.placement.cpus),
        (_, terms) if terms.adopted.is_some() && terms.in_pod => "kubelet chose them".to_owned(),
        (_, terms) if terms.adopted.is_some() => "Nomad chose them".to_owned(),
        _ => spec
            .and_then(|spec| asked(&spec.request().ok()?))
            .unwrap_or_else(|| "it asked by annotation".into()),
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

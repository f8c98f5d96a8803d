//! The container that an engine works on.

use std::path::PathBuf;

use anyhow::Context;
use berth_cgroups::{Cgroup, DevicePolicy, Layout, Part};
use berth_config::CpuSet;
use oci_spec::runtime::{LinuxResources, Spec};
use serde_json::Value;

use crate::bundle::Bundle;
use crate::error::{Error, ErrorKind};
use crate::record::Record;
use crate::spec::{self, CheckedSpec, Skipped};

/// A container that has been placed.
#[derive(Debug)]
#[non_exhaustive]
pub struct Container {
    /// Its bundle.
    pub bundle: Bundle,
    /// Its `berth.json`.
    pub record: Record,
    /// Its `config.json`, with its cgroup and its CPUs injected. It has `linux.seccomp` only during
    /// the create, and [`load_for_exec`](Self::load_for_exec) leaves out more.
    pub spec: Spec,
    /// Its cgroup.
    pub cgroup: Cgroup,
}

impl Container {
    /// A container that is being created. `json` is the `checked` spec after the injection.
    pub fn new(
        bundle: Bundle,
        record: Record,
        mut checked: CheckedSpec,
        mut json: Value,
        cgroup: Cgroup,
    ) -> Result<Self, Error> {
        // The injection leaves the profile alone, so it is not decoded again.
        json["linux"].as_object_mut().map(|linux| linux.remove("seccomp"));
        let mut spec = spec::reread(&json)?;
        if let (Some(linux), Some(checked)) = (spec.linux_mut(), checked.spec.linux_mut()) {
            linux.set_seccomp(checked.seccomp_mut().take());
        }
        Ok(Self { bundle, record, spec, cgroup })
    }

    /// A container that has been created. Also [enters its bundle](Bundle::enter).
    pub fn load(bundle: Bundle) -> Result<Self, Error> {
        // The seccomp profile is most of a usual spec.
        Self::load_without(bundle, Skipped { top: &[], linux: &["seccomp"] })
    }

    /// [`load`](Self::load), without the spec's mounts and limits, which an exec finds in place.
    pub fn load_for_exec(bundle: Bundle) -> Result<Self, Error> {
        let linux = &["seccomp", "resources", "devices", "maskedPaths", "readonlyPaths"];
        Self::load_without(bundle, Skipped { top: &["mounts"], linux })
    }

    fn load_without(bundle: Bundle, skipped: Skipped) -> Result<Self, Error> {
        let gone = || Error::new(ErrorKind::NotFound, "the container is gone");
        let record = bundle.read_record()?.ok_or_else(gone)?;
        let cgroup = record.cgroup_in(&Layout::detect()?);
        bundle.enter()?;
        let spec = spec::reread(&spec::parse_without(&bundle.spec_bytes()?, skipped)?.into())?;
        Ok(Self { bundle, record, spec, cgroup })
    }

    /// The cgroup that init is in, and that the container sees as its own.
    pub(crate) fn cgroup_of_init(&self) -> Cgroup {
        if self.record.is_split { self.cgroup.entered_as(Part::Init) } else { self.cgroup.clone() }
    }

    /// [`Cgroup::update_limits`], also for a cgroup that is split.
    pub fn update_limits(
        &self,
        resources: &LinuxResources,
        devices: &DevicePolicy,
    ) -> Result<(), Error> {
        self.prepare_parts(resources)?;
        self.cgroup.update_limits(resources, devices)?;
        self.show_limits_to_init()
    }

    /// Comes before `resources` are set.
    pub(crate) fn prepare_parts(&self, resources: &LinuxResources) -> Result<(), Error> {
        let nodes =
            resources.cpu().as_ref().and_then(|cpu| cpu.mems().as_ref()?.parse::<CpuSet>().ok());
        let nodes = nodes.filter(|nodes| self.record.is_split && !nodes.is_empty());
        Ok(nodes.map_or(Ok(()), |nodes| self.cgroup.set_mems_of_parts(&nodes))?)
    }

    pub(crate) fn show_limits_to_init(&self) -> Result<(), Error> {
        Ok(if self.record.is_split { self.cgroup.copy_limits_to_init() } else { Ok(()) }?)
    }

    /// The spec's `linux.resources`.
    pub fn resources(&self) -> Option<&LinuxResources> {
        spec::resources(&self.spec)
    }

    /// Where its root is on the host, without links. Fails if that does not exist.
    pub fn rootfs_path(&self) -> Result<PathBuf, Error> {
        let root = self.spec.root().as_ref().context("config.json has no root")?;
        let path = self.bundle.dir().join(root.path());
        Ok(path.canonicalize().with_context(|| format!("root filesystem {path:?}"))?)
    }
}

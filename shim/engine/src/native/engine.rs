//! The native implementation of [`Engine`].

use berth_cgroups::{Cgroup, DevicePolicy, Placeholder, ScopeStart, oom_group};
use oci_spec::runtime::{LinuxResources, Process, Spec};
use serde_json::Value;

use super::{exec, init};
use crate::bundle::Bundle;
use crate::container::Container;
use crate::error::Error;
use crate::hooks::{Stage, run_poststop};
use crate::interface::{CreatedProcess, Engine, InitProcess, ReconcileCpuset, StdioFds};
use crate::options::Checkpoint;
use crate::record::Record;
use crate::validate::check_process;
use crate::{delegate, spec};

#[derive(Default)]
pub struct Native {
    /// A process that keeps a systemd scope from being removed as empty until init is in it.
    placeholder: Option<Placeholder>,
    /// The limits that are set once the placeholder has exited.
    deferred_limits: LinuxResources,
}

impl Engine for Native {
    fn prepare_scope(
        &mut self,
        cgroup: &Cgroup,
        spec: &Spec,
        devices: &DevicePolicy,
    ) -> Result<Option<ScopeStart>, Error> {
        // An OOM kill in a child cgroup of the container's own must not end the whole container.
        let stops_at_oom =
            spec::resources(spec).and_then(oom_group) == Some(true) && !can_write_cgroups(spec);
        let placeholder =
            cgroup.is_scope().then(|| Placeholder::fork(cgroup, stops_at_oom, devices));
        self.placeholder = placeholder.transpose()?;
        Ok(self.placeholder.as_ref().map(Placeholder::scope_start).cloned())
    }

    fn annotations(&self, _: &Cgroup) -> &'static [(&'static str, &'static str)] {
        &[]
    }

    fn set_limits(&mut self, container: &Container, devices: &DevicePolicy) -> Result<(), Error> {
        let mut limits = container.resources().cloned().unwrap_or_default();
        if self.placeholder.is_some() {
            // The placeholder would count against the pids limit.
            self.deferred_limits.set_pids(limits.pids_mut().take());
            let unified = limits.unified_mut().as_mut().and_then(|it| it.remove_entry("pids.max"));
            self.deferred_limits.set_unified(unified.map(|entry| [entry].into()));
        }
        container.prepare_parts(&limits)?;
        container.cgroup.set_limits(&limits, devices)?;
        Ok(container.cgroup.restrict_devices(devices)?)
    }

    /// [`select`](crate::select) delegates every restore.
    fn create(
        &mut self,
        container: &Container,
        stdio: StdioFds,
        _: Option<&str>,
    ) -> Result<CreatedProcess, Error> {
        Ok(init::create(container, stdio)?)
    }

    /// Only the ledger has written the cpuset, so there is nothing to reconcile.
    fn finish_cgroup(
        &mut self,
        container: &Container,
        devices: &DevicePolicy,
        _: ReconcileCpuset<'_>,
    ) -> Result<(), Error> {
        self.placeholder = None;
        container.cgroup.set_limits(&self.deferred_limits, devices)?;
        container.show_limits_to_init()
    }

    fn needs_start(&self, container: &Container) -> bool {
        !Stage::Poststart.hooks(container).is_empty()
    }

    fn start(&self, container: &Container, pid: u32) -> Result<(), Error> {
        Ok(Stage::Poststart.run(container, Some(pid))?)
    }

    fn check_exec(&self, container: &Container, process: &Value) -> Result<Process, Error> {
        let process = spec::read::<Process>(process)?.accept(container.record.native_only)?;
        check_process(&process).map(|()| process)
    }

    fn exec(
        &self,
        container: &Container,
        init: InitProcess,
        process: &Value,
        stdio: StdioFds,
    ) -> Result<CreatedProcess, Error> {
        Ok(exec::create(container, &init, spec::read(process)?.typed, stdio)?)
    }

    fn checkpoint(&self, container: &Container, checkpoint: &Checkpoint) -> Result<(), Error> {
        Ok(delegate::checkpoint_native(container, checkpoint)?)
    }

    fn delete(&self, bundle: &Bundle, record: &Record, _: bool) -> Result<(), Error> {
        // The runtime option `Root` can be relative.
        bundle.enter()?;
        delegate::remove_runc_state(record);
        if record.skips_poststop {
            return Ok(());
        }
        Ok(run_poststop(&Container::load(bundle.clone())?)?)
    }
}

fn can_write_cgroups(spec: &Spec) -> bool {
    spec.mounts().iter().flatten().any(|mount| {
        let access = mount.options().iter().flatten().rfind(|it| ["ro", "rw"].contains(&&***it));
        matches!(mount.typ().as_deref(), Some("cgroup" | "cgroup2"))
            && access.is_none_or(|it| it == "rw")
    })
}

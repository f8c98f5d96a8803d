//! The [`Engine`] interface as commands of an OCI runtime.

use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use berth_cgroups::{Cgroup, DevicePolicy, ScopeStart, Systemd};
use berth_config::names::CHECK_COMMAND;
use berth_config::request::ExecCpus;
use berth_sys::{affinity, files};
use oci_spec::runtime::{Process, Spec};
use serde_json::Value;

use super::checkpoint;
use super::command::{RuntimeCommand, criu_work_path_args, proc_fd_path, state_root};
use crate::bundle::Bundle;
use crate::container::Container;
use crate::error::Error;
use crate::exec_affinity::exec_cpus;
use crate::hooks::run_poststop;
use crate::interface::{CreatedProcess, Engine, InitProcess, ReconcileCpuset, StdioFds};
use crate::options::Checkpoint;
use crate::record::Record;
use crate::spec;
use crate::validate::{check_process, process_and_linux};

pub struct Delegate {
    runtime: PathBuf,
}

#[derive(Debug, thiserror::Error)]
#[error("set the cpuset after the runtime")]
struct ReconcileError(#[source] Box<dyn std::error::Error + Send + Sync>);

impl Engine for Delegate {
    /// The runtime starts the scope, with init as its first process. It would wait without a bound
    /// for a systemd that is stopped.
    fn prepare_scope(
        &mut self,
        cgroup: &Cgroup,
        _: &Spec,
        _: &DevicePolicy,
    ) -> Result<Option<ScopeStart>, Error> {
        if cgroup.is_scope() {
            Systemd::default().connect(Systemd::TIMEOUT).map_err(berth_cgroups::Error::from)?;
        }
        Ok(None)
    }

    /// crun would keep a second copy of every limit in a child of the scope, which no update of
    /// berth's reaches. See `run.oci.systemd.subgroup` in crun(1).
    fn annotations(&self, cgroup: &Cgroup) -> &'static [(&'static str, &'static str)] {
        let name = self.runtime.file_name().and_then(|name| name.to_str());
        match cgroup.is_scope() && name.is_some_and(|name| name.contains("crun")) {
            true => &[("run.oci.systemd.subgroup", "")],
            false => &[],
        }
    }

    /// The runtime sets them.
    fn set_limits(&mut self, _: &Container, _: &DevicePolicy) -> Result<(), Error> {
        Ok(())
    }

    fn create(
        &mut self,
        container: &Container,
        stdio: StdioFds,
        checkpoint: Option<&str>,
    ) -> Result<CreatedProcess, Error> {
        Ok(self.run_create(container, stdio, checkpoint)?)
    }

    /// The runtime has written the spec's cpuset, which a reservation may have outdated meanwhile.
    fn finish_cgroup(
        &mut self,
        container: &Container,
        _: &DevicePolicy,
        reconcile_cpuset: ReconcileCpuset<'_>,
    ) -> Result<(), Error> {
        container.cgroup.rejoin_devices_cgroup()?;
        Ok(reconcile_cpuset().map_err(|error| anyhow::Error::from(ReconcileError(error)))?)
    }

    fn needs_start(&self, _: &Container) -> bool {
        true
    }

    fn start(&self, container: &Container, _: u32) -> Result<(), Error> {
        Ok(RuntimeCommand::new(&self.runtime, container, "start")?.run()?)
    }

    /// What berth does not understand is left for the runtime to judge.
    fn check_exec(&self, _: &Container, process: &Value) -> Result<Process, Error> {
        let process = spec::read::<Process>(process)?.typed;
        check_process(&process).map(|()| process)
    }

    fn exec(
        &self,
        container: &Container,
        _: InitProcess,
        process: &Value,
        stdio: StdioFds,
    ) -> Result<CreatedProcess, Error> {
        let created = self.run_exec(container, process.clone(), stdio);
        // The runtime's own refusal has no status code.
        if created.is_err() {
            container.cgroup.check_thawed()?;
        }
        Ok(created?)
    }

    fn checkpoint(&self, container: &Container, checkpoint: &Checkpoint) -> Result<(), Error> {
        Ok(checkpoint::run(&self.runtime, container, checkpoint)?)
    }

    fn delete(&self, bundle: &Bundle, _: &Record, had_cgroup: bool) -> Result<(), Error> {
        let container = &Container::load(bundle.clone())?;
        if !had_cgroup {
            // The runtime's `delete` would kill the container that has the cgroup now.
            return Ok(remove_state(container)?);
        }
        let mut runtime = RuntimeCommand::new(&self.runtime, container, "delete")?;
        runtime.command.arg("--force");
        Ok(runtime.run()?)
    }
}

impl Delegate {
    pub fn new(runtime: PathBuf) -> Self {
        Self { runtime }
    }

    fn run_create(
        &self,
        container: &Container,
        stdio: StdioFds,
        checkpoint: Option<&str>,
    ) -> Result<CreatedProcess> {
        let mut runtime = RuntimeCommand::new(
            &self.runtime,
            container,
            if checkpoint.is_none() { "create" } else { "restore" },
        )?;
        runtime.command.arg("--bundle").arg(container.bundle.dir());
        runtime.command.args(container.record.no_pivot_root.then_some("--no-pivot"));
        match checkpoint {
            None => {
                runtime.command.args(container.record.no_new_keyring.then_some("--no-new-keyring"))
            }
            Some(dir) => runtime
                .command
                .args(["--detach", "--image-path", dir])
                .args(criu_work_path_args(container)),
        };
        let terminal = process_and_linux(&container.spec)?.0.terminal() == Some(true);
        let created = runtime.create_process(stdio, terminal, Some(container.bundle.pid_file()))?;
        let check_affinity = || {
            if checkpoint.is_none() {
                affinity::reset(created.pid).context("reset the CPU affinity")?;
            }
            let mut reserved = container.record.reserved.iter();
            anyhow::Ok(reserved.try_for_each(|cpus| affinity::expect(created.pid, cpus))?)
        };
        // An init that has died already is a task that has stopped, with its own exit status.
        if let Err(error) = check_affinity()
            && berth_sys::start_time(created.pid)?.is_some()
        {
            return Err(error);
        }
        Ok(created)
    }

    fn run_exec(
        &self,
        container: &Container,
        mut process: Value,
        stdio: StdioFds,
    ) -> Result<CreatedProcess> {
        if container.record.exec_cpus == ExecCpus::First {
            let first = exec_cpus(container, &container.cgroup, &spec::read(&process)?.typed)?;
            let first = first.map(|cpu| cpu.to_string());
            // Outside a partition, no process can have its CPUs.
            let initial = first.as_deref().filter(|_| !container.record.has_partition);
            let given = process["execCPUAffinity"]["initial"].as_str().filter(|it| !it.is_empty());
            let initial = given.or(initial);
            process["execCPUAffinity"] = serde_json::json!({"initial": initial, "final": first});
        }
        // runc gives an exec the container's score if the spec has one, and otherwise its own.
        let set_score = |pid: &str| {
            let score = process["oomScoreAdj"].as_i64();
            score.map_or(Ok(()), |score| {
                files::write(Path::new(&format!("/proc/{pid}/oom_score_adj")), score)
            })
        };
        set_score("self")?;
        // In memory, for its environment may hold secrets.
        let mut definition = files::memfd()?;
        definition.write_all(process.to_string().as_bytes())?;
        // The process stays below the worker when the runtime has exited, so that the server can
        // find it there if the exec is cancelled.
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        let mut runtime = RuntimeCommand::new(&self.runtime, container, "exec")?;
        runtime.command.args(["--detach", "--process", &proc_fd_path(&definition)]);
        let created = match runtime.create_process(stdio, process["terminal"] == true, None) {
            Err(error) if process["args"][0] == CHECK_COMMAND => {
                let runtime = self.runtime.display();
                return Err(error.context(format!("{CHECK_COMMAND} needs the native engine, and this container is delegated to {runtime}")));
            }
            created => created?,
        };
        // It may have exited already.
        let _ = set_score(&created.pid.to_string());
        Ok(created)
    }
}

/// Does without the runtime what its `delete` does once the processes are gone.
fn remove_state(container: &Container) -> Result<()> {
    match std::fs::remove_dir_all(state_root(&container.record).join(&container.record.id)) {
        // It never had the container, or has run the poststop hooks itself.
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => run_poststop(container).and(removed.context("remove the runtime's state")),
    }
}

/// The output of a runtime's `features` command.
pub fn features(runtime: &Path) -> Result<Value> {
    let context = || format!("{} features", runtime.display());
    let output = Command::new(runtime)
        .arg("features")
        .stderr(Stdio::null())
        .output()
        .with_context(context)?;
    serde_json::from_slice(&output.stdout).with_context(context)
}

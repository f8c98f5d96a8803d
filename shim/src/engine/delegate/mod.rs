//! The delegate engine: runc, crun, or any runtime with their command line.
//!
//! The runtime gets the injected spec and the server's pipes. It builds the cgroup, launches and
//! runs the hooks. Signals, pauses, updates and statistics go straight to the kernel, as with the
//! native engine, so they cost no execution of the runtime.

mod loan;
mod run;

use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use berth_config::ExecCpus;
use berth_hooks::{affinity, files};
use serde_json::Value;

pub use self::loan::{checkpoint_native, end_loan};
use self::run::{Run, path_of, state_root};
use super::validate::sections;
use super::{Checkpoint, Engine, Init, Parked, Subject, exec_cpus, run_poststop, scratch_file};
use crate::spec;
use crate::stdio::ChildEnds;

/// The runtime's path.
pub struct Delegate(pub PathBuf);

impl Engine for Delegate {
    fn create(&self, subject: &Subject, stdio: ChildEnds, restore: &str) -> Result<Parked> {
        let mut run =
            Run::new(self, subject, if restore.is_empty() { "create" } else { "restore" })?;
        run.command.arg("--bundle").arg(subject.bundle.dir());
        run.command.args(subject.record.no_pivot_root.then_some("--no-pivot"));
        if restore.is_empty() {
            run.command.args(subject.record.no_new_keyring.then_some("--no-new-keyring"));
        } else {
            run.command.args(["--detach", "--image-path", restore]).args(work_path(subject));
        }
        let terminal = sections(&subject.spec)?.0.terminal() == Some(true);
        let parked = run.launch(stdio, terminal, Some(subject.bundle.pid_file()))?;
        let pin = || {
            if restore.is_empty() {
                affinity::reset(parked.pid).context("reset the CPU affinity")?;
            }
            let mut reserved = subject.record.reserved.iter();
            anyhow::Ok(reserved.try_for_each(|cpus| affinity::expect(parked.pid, cpus))?)
        };
        // An init that has died already is a task that has stopped, with its own exit status.
        if let Err(error) = pin()
            && berth_hooks::start_time(parked.pid)?.is_some()
        {
            return Err(error);
        }
        Ok(parked)
    }

    fn exec(
        &self,
        subject: &Subject,
        _: Init,
        process: &Value,
        stdio: ChildEnds,
    ) -> Result<Parked> {
        let mut process = process.clone();
        if subject.record.exec_cpus == ExecCpus::First {
            let first = exec_cpus(subject, &subject.cgroup, &spec::read(&process)?.typed)?;
            let first = first.map(|cpu| cpu.to_string());
            // Outside a partition, no process can have its CPUs.
            let initial = first.as_deref().filter(|_| !subject.record.has_partition);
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
        let mut definition = scratch_file()?;
        definition.write_all(process.to_string().as_bytes())?;
        // The process stays below the worker when the runtime has exited, so that the server can
        // find it there if the exec is cancelled.
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        let mut run = Run::new(self, subject, "exec")?;
        run.command.args(["--detach", "--process", &path_of(&definition)]);
        let parked = run.launch(stdio, process["terminal"] == true, None)?;
        // It may have exited already.
        let _ = set_score(&parked.pid.to_string());
        Ok(parked)
    }

    fn needs_start(&self, _: &Subject) -> bool {
        true
    }

    fn start(&self, subject: &Subject, _: u32) -> Result<()> {
        Run::new(self, subject, "start")?.finish()
    }

    fn checkpoint(&self, subject: &Subject, checkpoint: &Checkpoint) -> Result<()> {
        let mut run = Run::new(self, subject, "checkpoint")?;
        run.command.args(["--image-path", &checkpoint.path]);
        // Of two work paths the runtime takes the later, which is the request's.
        run.command.args(work_path(subject)).args(&checkpoint.flags);
        run.command.args((!checkpoint.exit).then_some("--leave-running"));
        run.finish()
    }

    fn deleted(&self, subject: &Subject, had_cgroup: bool) -> Result<()> {
        if !had_cgroup {
            // The runtime would kill whatever is in there now.
            return match std::fs::remove_dir_all(state_root(subject).join(&subject.record.id)) {
                // It never had the container, or has run the poststop hooks itself.
                Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
                removed => run_poststop(subject).and(removed.context("remove the runtime's state")),
            };
        }
        let mut run = Run::new(self, subject, "delete")?;
        run.command.arg("--force");
        run.finish()
    }
}

fn work_path(subject: &Subject) -> impl Iterator<Item = &Path> {
    subject.record.criu_work_path.iter().flat_map(|path| [Path::new("--work-path"), path])
}

/// What a runtime says that it can do.
pub fn features(runtime: &Path) -> Result<Value> {
    let context = || format!("{} features", runtime.display());
    let output = Command::new(runtime)
        .arg("features")
        .stderr(Stdio::null())
        .output()
        .with_context(context)?;
    serde_json::from_slice(&output.stdout).with_context(context)
}

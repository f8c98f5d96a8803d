//! Tasks and their processes, driven through containerd's API one call at a time.

use std::cell::RefCell;
use std::ops::Deref;
use std::rc::Rc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use prost::Message;
use serde_json::{Value, json};

use crate::api::{self, Any, ProcessRequest, State};
use crate::grpc::{Connection, Proto};
use crate::{
    BERTH, Code, CommandOutput, NAMESPACE, ROOTFS, Status, TestEnv, default_timeout, with_deadline,
};

const SIGKILL: u32 = 9;

/// A process's streams, as containerd's API names them, and the other options of a create.
#[derive(Debug, Clone, Default)]
#[allow(missing_docs, reason = "the protocol names them")]
pub struct Io {
    pub stdin: String,
    pub stdout: String,
    pub stderr: String,
    pub terminal: bool,
    /// A descriptor from [`Task::checkpoint`], to restore the task from.
    pub checkpoint: Option<Vec<u8>>,
    /// The runtime's options.
    pub options: api::RuncOptions,
    /// The root filesystem. By default an overlay on the busybox root, unless the spec's root is an
    /// absolute path.
    pub snapshot: Option<api::Mount>,
}

impl Io {
    /// Sends stdout and stderr to a new file, which [`Process::output`] reads.
    pub fn to_file() -> Self {
        let uri = format!("file:///run/output/{}", unique("log"));
        Self { stdout: uri.clone(), stderr: uri, ..Self::default() }
    }
}

/// Init or an exec.
pub struct Process<'a> {
    env: &'a TestEnv,
    connection: Rc<RefCell<Connection>>,
    /// The container's id.
    pub id: String,
    /// Empty for init.
    pub exec_id: String,
    io: Io,
}

/// A container with a task. It dereferences to its init [`Process`].
pub struct Task<'a> {
    init: Process<'a>,
    /// Init's pid in the sandbox.
    pub pid: u32,
    /// How long containerd took to create the task.
    pub created_in: Duration,
    spec: Value,
}

impl<'a> Deref for Task<'a> {
    type Target = Process<'a>;

    fn deref(&self) -> &Process<'a> {
        &self.init
    }
}

impl TestEnv {
    /// The spec that `ctr run --seccomp` would send for `sh -c script`.
    pub fn spec(&self, script: &str) -> Result<Value> {
        static DEFAULT: Mutex<Option<Value>> = Mutex::new(None);
        let mut default = DEFAULT.lock().unwrap_or_else(PoisonError::into_inner);
        let mut spec = match &*default {
            Some(spec) => spec.clone(),
            None => {
                self.ctr(
                    "container create --seccomp --env PATH=/bin --rootfs",
                    &[ROOTFS, "template", "sh"],
                )?
                .ok()?;
                let spec = self.ctr("container info --spec template", &[])?.ok()?;
                self.ctr("container delete template", &[])?.ok()?;
                default.insert(serde_json::from_str(&spec)?).clone()
            }
        };
        spec["root"] = json!({"path": "rootfs"});
        spec["process"]["args"] = json!(["sh", "-c", script]);
        spec["linux"]["cgroupsPath"] = Value::Null;
        Ok(spec)
    }

    /// Creates a task under berth, with its output in a file.
    pub fn create(&self, id: &str, spec: &Value) -> Result<Task<'_>> {
        self.create_with(BERTH, id, spec, Io::to_file())
    }

    /// Creates and starts one.
    pub fn launch(&self, id: &str, spec: &Value) -> Result<Task<'_>> {
        let task = self.create(id, spec)?;
        task.start()?;
        Ok(task)
    }

    /// Force-removes a container in whatever state it is, as a container manager does after losing
    /// track of it. Returns the exit status of its task, if it had one.
    pub fn purge(&self, id: &str) -> Result<Option<u32>> {
        let is_gone = |error: &anyhow::Error| {
            error.downcast_ref().is_some_and(|it: &Status| it.code == Code::NOT_FOUND)
        };
        crate::eventually(|| {
            let connection = Rc::new(RefCell::new(self.connect()?));
            let (id, exec_id, io) = (id.to_owned(), String::new(), Io::default());
            let init = Process { env: self, connection, id, exec_id, io };
            // containerd's `getTask` finds a task only through its container record, which may
            // already be deleted. So this creates the record again.
            let runtime = Some(api::Runtime { name: BERTH.to_owned() });
            let container = Some(api::Container {
                id: init.id.clone(),
                runtime,
                spec: Any::oci("Spec", &json!({})),
            });
            let _ = init.container_call("Create", &api::CreateContainer { container });
            let _ = init.kill(SIGKILL);
            let status = match init.call::<api::DeleteResponse>("Delete", &init.request(0, 0)) {
                Err(error) if is_gone(&error) => None,
                deleted => Some(deleted?.status),
            };
            match init.container_call("Delete", &init.request(0, 0)) {
                Err(error) if !is_gone(&error) => Err(error),
                _ => Ok(status),
            }
        })
    }

    /// Has containerd ask every task for its statistics.
    pub fn poll_metrics(&self) -> Result<()> {
        let method = "containerd.services.tasks.v1.Tasks/Metrics";
        self.connect()?.call::<_, api::Metrics>(method, &api::Filters::default()).map(drop)
    }

    /// Runs a spec from create to delete.
    pub fn run_spec(&self, runtime: &str, spec: &Value) -> Result<CommandOutput> {
        self.create_with(runtime, &unique("run"), spec, Io::to_file())?.run()
    }

    /// Creates a task on an overlay of the busybox root. Without a cgroup path, it gets ctr's.
    pub fn create_with(&self, runtime: &str, id: &str, spec: &Value, io: Io) -> Result<Task<'_>> {
        let mut spec = spec.clone();
        if spec["linux"].is_object() && spec["linux"]["cgroupsPath"].is_null() {
            let default = if self.systemd {
                format!("system.slice:test:{id}")
            } else {
                format!("/{NAMESPACE}/{id}")
            };
            spec["linux"]["cgroupsPath"] = default.into();
        }
        if io.terminal {
            spec["process"]["terminal"] = true.into();
        }
        let layer = format!("/var/lib/layers/{}", unique(id));
        for dir in ["upper", "work"] {
            std::fs::create_dir_all(self.path(format!("{layer}/{dir}")))?;
        }
        let options = vec![
            format!("lowerdir={ROOTFS}"),
            format!("upperdir={layer}/upper"),
            format!("workdir={layer}/work"),
        ];
        let overlay = api::Mount { kind: "overlay".into(), source: "overlay".into(), options };

        let connection = Rc::new(RefCell::new(self.connect()?));
        let init = Process {
            env: self,
            connection,
            id: id.to_owned(),
            exec_id: String::new(),
            io: io.clone(),
        };
        let runtime = Some(api::Runtime { name: runtime.to_owned() });
        let container =
            Some(api::Container { id: id.to_owned(), runtime, spec: Any::oci("Spec", &spec) });
        with_deadline(default_timeout(), || {
            init.container_call("Create", &api::CreateContainer { container })
        })?;
        let Io { stdin, stdout, stderr, terminal, checkpoint, options, snapshot } = io;
        let has_own_root = spec["root"]["path"].as_str().is_some_and(|path| path.starts_with('/'));
        let rootfs = Vec::from_iter(snapshot.or((!has_own_root).then_some(overlay)));
        // The stock shim has to be told the driver.
        let systemd_cgroup =
            spec["linux"]["cgroupsPath"].as_str().is_some_and(|path| path.contains(':'));
        let options = Some(api::RuncOptions { systemd_cgroup, ..options });
        let options = options.filter(|options| *options != api::RuncOptions::default());
        let options = options.map(|options| Any {
            type_url: "containerd.runc.v1.Options".into(),
            value: options.encode_to_vec(),
        });
        let began = Instant::now();
        match init.call::<api::CreateResponse>(
            "Create",
            &api::CreateTask {
                id: id.to_owned(),
                rootfs,
                stdin,
                stdout,
                stderr,
                terminal,
                checkpoint,
                options,
            },
        ) {
            Ok(created) => Ok(Task { init, pid: created.pid, created_in: began.elapsed(), spec }),
            Err(error) => {
                let _ = init.container_call("Delete", &init.request(0, 0));
                Err(error)
            }
        }
    }
}

impl<'a> Task<'a> {
    /// Init's OCI process, running `sh -c script` instead.
    pub fn process(&self, script: &str) -> Value {
        let mut process = self.spec["process"].clone();
        process["args"] = json!(["sh", "-c", script]);
        process
    }

    /// Adds an exec without starting it.
    pub fn add_exec(&self, exec_id: &str, process: &Value, io: Io) -> Result<Process<'a>> {
        let mut process = process.clone();
        process["terminal"] = io.terminal.into();
        let Io { stdin, stdout, stderr, terminal, .. } = io.clone();
        let (id, exec_id, spec) =
            (self.id.clone(), exec_id.to_owned(), Any::oci("Process", &process));
        self.call::<()>(
            "Exec",
            &api::Exec {
                id: id.clone(),
                stdin,
                stdout,
                stderr,
                terminal,
                spec,
                exec_id: exec_id.clone(),
            },
        )?;
        Ok(Process { env: self.env, connection: Rc::clone(&self.connection), id, exec_id, io })
    }

    /// Runs an OCI process in the container, from exec to delete.
    pub fn exec_process(&self, process: &Value) -> Result<CommandOutput> {
        self.add_exec(&unique("exec"), process, Io::to_file())?.run()
    }

    /// Runs a script in the container that must succeed, and returns its trimmed output.
    pub fn exec(&self, script: &str) -> Result<String> {
        self.exec_process(&self.process(script))?.ok()
    }

    /// Freezes it.
    pub fn pause(&self) -> Result<()> {
        self.call("Pause", &self.request(0, 0))
    }

    /// Thaws it.
    pub fn resume(&self) -> Result<()> {
        self.call("Resume", &self.request(0, 0))
    }

    /// Signals every process.
    pub fn kill_all(&self, signal: u32) -> Result<()> {
        self.call("Kill", &self.request(signal, 1))
    }

    /// Sends OCI resources.
    pub fn update(&self, resources: &Value) -> Result<()> {
        self.call(
            "Update",
            &api::Update { id: self.id.clone(), resources: Any::oci("LinuxResources", resources) },
        )
    }

    /// The pids that the shim lists.
    pub fn pids(&self) -> Result<Vec<u32>> {
        let listed: api::Pids = self.call("ListPids", &self.request(0, 0))?;
        Ok(listed.processes.iter().map(|process| process.value).collect())
    }

    /// The type and the bytes of its metrics.
    pub fn metrics(&self) -> Result<(String, Vec<u8>)> {
        let mut answer: api::Metrics =
            self.call("Metrics", &api::Filters { filters: vec![format!("id=={}", self.id)] })?;
        let data = answer.metrics.pop().and_then(|metric| metric.data).context("no metrics")?;
        Ok((data.type_url, data.value))
    }

    /// Writes a checkpoint to containerd's content store, and returns its descriptor.
    pub fn checkpoint(&self) -> Result<Vec<u8>> {
        // Without a containerd lease, the checkpoint could be garbage-collected before it is
        // restored.
        let lease = ProcessRequest { id: unique("lease"), ..ProcessRequest::default() };
        let connection = self.connection.borrow();
        connection.call::<_, ()>("containerd.services.leases.v1.Leases/Create", &lease)?;
        let method = "containerd.services.tasks.v1.Tasks/Checkpoint";
        let written: api::CheckpointResponse =
            connection.call_leased(&lease.id, method, &self.request(0, 0))?;
        written.descriptors.into_iter().next().context("no checkpoint was written")
    }

    /// Writes a checkpoint, and has the task exit.
    pub fn checkpoint_and_exit(&self) -> Result<()> {
        // Field 1 of the options is `exit`.
        let options =
            Any { type_url: "containerd.runc.v1.CheckpointOptions".into(), value: vec![8, 1] };
        let request = api::CheckpointTask { id: self.id.clone(), options: Some(options) };
        self.call::<api::CheckpointResponse>("Checkpoint", &request).map(drop)
    }

    /// Kills and deletes it.
    pub fn remove(self) -> Result<()> {
        self.kill(SIGKILL)?;
        self.wait()?;
        self.delete().map(drop)
    }
}

impl Process<'_> {
    /// Returns its pid in the sandbox.
    pub fn start(&self) -> Result<u32> {
        Ok(self.call::<api::Number>("Start", &self.request(0, 0))?.value)
    }

    /// Returns its exit status.
    pub fn wait(&self) -> Result<u32> {
        Ok(self.call::<api::Number>("Wait", &self.request(0, 0))?.value)
    }

    /// Returns its exit status. For init, deletes the container as well.
    pub fn delete(&self) -> Result<u32> {
        let method = if self.exec_id.is_empty() { "Delete" } else { "DeleteProcess" };
        let deleted: api::DeleteResponse = self.call(method, &self.request(0, 0))?;
        if self.exec_id.is_empty() {
            self.container_call("Delete", &self.request(0, 0))?;
        }
        Ok(deleted.status)
    }

    /// Starts it, waits for it and deletes it. Both of its outputs are in `stdout`.
    pub fn run(&self) -> Result<CommandOutput> {
        self.start().inspect_err(|_| drop(self.delete()))?;
        let status = self.wait()?;
        self.delete()?;
        Ok(CommandOutput { status, stdout: self.output()?, stderr: String::new() })
    }

    /// Sends a signal.
    pub fn kill(&self, signal: u32) -> Result<()> {
        self.call("Kill", &self.request(signal, 0))
    }

    /// Resizes its terminal.
    pub fn resize(&self, rows: u32, columns: u32) -> Result<()> {
        self.call("ResizePty", &self.request(columns, rows))
    }

    /// Closes the shim's write end of its standard input.
    pub fn close_stdin(&self) -> Result<()> {
        self.call("CloseIO", &self.request(1, 0))
    }

    /// Its state, as the shim reports it.
    pub fn state(&self) -> Result<State> {
        self.call::<api::GetResponse>("Get", &self.request(0, 0))?.process.context("no process")
    }

    /// What it has written so far, if its output goes to a file.
    pub fn output(&self) -> Result<String> {
        self.env
            .read(self.io.stdout.strip_prefix("file://").context("the output is not in a file")?)
    }

    /// Waits until its output contains `text`.
    pub fn await_output(&self, text: &str) -> Result<()> {
        crate::eventually(|| {
            let output = self.output()?;
            anyhow::ensure!(output.contains(text), "{text:?} is not in {output:?}");
            Ok(())
        })
    }

    /// Connects again after containerd has been restarted.
    pub fn reconnect(&self) -> Result<()> {
        self.connection.replace(self.env.connect()?);
        Ok(())
    }

    fn request(&self, third: u32, fourth: u32) -> ProcessRequest {
        ProcessRequest { id: self.id.clone(), exec_id: self.exec_id.clone(), third, fourth }
    }

    fn call<A: Proto>(&self, method: &str, request: &impl Proto) -> Result<A> {
        self.connection
            .borrow()
            .call(&format!("containerd.services.tasks.v1.Tasks/{method}"), request)
    }

    fn container_call(&self, method: &str, request: &impl Proto) -> Result<()> {
        self.connection
            .borrow()
            .call(&format!("containerd.services.containers.v1.Containers/{method}"), request)
    }
}

fn unique(prefix: &str) -> String {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    format!("{prefix}{}", NEXT.fetch_add(1, Ordering::Relaxed))
}

//! The task service: protobuf messages in and out of the `task` module.

use std::path::PathBuf;

use anyhow::{Context, Result};
use containerd_shim_protos::api::{self, Empty, Status};
use containerd_shim_protos::events::task::{TaskCreate, TaskIO};
use containerd_shim_protos::protobuf::well_known_types::any::Any;
use containerd_shim_protos::protobuf::{Message, MessageField};
use containerd_shim_protos::shim::oci::ProcessDetails;
use ttrpc::Request;

use super::call::Call;
use super::lifetime::Lifetime;
use crate::VERSION;
use crate::bundle::Bundle;
use crate::cgroup::controls;
use crate::fault::{Fault, Kind};
use crate::options::{self, Options};
use crate::socket::Socket;
use crate::stdio::{Endpoints, WindowSize};
use crate::task::{Phase, Registry};
use crate::wire::{SHIM, pack};
use crate::worker::{Create, Mount};

/// Version 2 is the one that every containerd from 1.6 on accepts.
const TASK: &str = "containerd.task.v2.Task";
const MAX_SIGNAL: u32 = 64;

pub struct Service {
    pub tasks: Registry,
    pub socket: Socket,
    /// Where containerd keeps the bundles of this namespace, each under its container's id.
    pub bundles: PathBuf,
    pub lifetime: Lifetime,
}

impl Service {
    pub async fn dispatch(&self, request: &Request, call: Call) -> Result<Vec<u8>> {
        let (service, method) = (request.service.as_str(), request.method.as_str());
        if service == TASK {
            self.socket.reached();
        }
        // containerd makes only the other calls of its own accord, when it reconnects.
        if service == TASK
            && !matches!(method, "Connect" | "Pids" | "State" | "Wait" | "Stats" | "Shutdown")
        {
            self.tasks.shared.events.client_called();
        }
        // The long calls are boxed, so that a pending Wait does not take as much memory as they do.
        match (service, method) {
            (SHIM, "Lease") => {
                let id = str::from_utf8(&request.payload)?;
                self.lifetime
                    .lease(id.to_owned(), Some(self.bundles.join(id)).filter(|it| it.exists()));
                Ok(Vec::new())
            }
            (SHIM, "Ping") => {
                self.tasks.forget_removed();
                Ok(Vec::new())
            }
            (SHIM, "Account") => {
                let container = self.tasks.get(str::from_utf8(&request.payload)?)?;
                Ok(serde_json::to_vec(&container.account())?)
            }
            (TASK, "Create") => encode(Box::pin(self.create(decode(request)?, call)).await),
            (TASK, "Start") => encode(Box::pin(self.start(decode(request)?, call)).await),
            (TASK, "State") => encode(self.state(&decode(request)?)),
            (TASK, "Wait") => encode(self.wait(decode(request)?, call).await),
            (TASK, "Kill") => encode(Box::pin(self.kill(decode(request)?)).await),
            (TASK, "Delete") => encode(Box::pin(self.delete(decode(request)?)).await),
            (TASK, "Exec") => encode(self.exec(decode(request)?)),
            (TASK, "Pids") => encode(self.pids(&decode(request)?)),
            (TASK, "Pause") => {
                encode(Box::pin(self.pause(decode::<api::PauseRequest>(request)?.id, true)).await)
            }
            (TASK, "Resume") => {
                encode(Box::pin(self.pause(decode::<api::ResumeRequest>(request)?.id, false)).await)
            }
            (TASK, "ResizePty") => encode(self.resize_pty(&decode(request)?)),
            (TASK, "CloseIO") => encode(self.close_io(&decode(request)?)),
            (TASK, "Update") => encode(Box::pin(self.update(decode(request)?)).await),
            (TASK, "Checkpoint") => encode(Box::pin(self.checkpoint(decode(request)?)).await),
            (TASK, "Stats") => encode(self.stats(&decode(request)?)),
            (TASK, "Connect") => encode(Ok(self.connect(&decode(request)?))),
            (TASK, "Shutdown") => encode(Ok(self.shutdown(&decode(request)?))),
            _ => Err(Kind::Unimplemented
                .because(format_args!("berth does not serve {service:?} {method:?}"))
                .into()),
        }
    }

    async fn create(
        &self,
        request: api::CreateTaskRequest,
        call: Call,
    ) -> Result<api::CreateTaskResponse> {
        self.lifetime.end_lease(&request.id);
        let api::CreateTaskRequest {
            id,
            bundle,
            rootfs,
            terminal,
            stdin,
            stdout,
            stderr,
            options,
            checkpoint,
            ..
        } = request;
        let mount = |mount: &api::Mount| Mount {
            kind: mount.type_.clone(),
            source: mount.source.clone(),
            target: mount.target.clone(),
            options: mount.options.clone(),
        };
        let io = TaskIO {
            stdin: stdin.clone(),
            stdout: stdout.clone(),
            stderr: stderr.clone(),
            terminal,
            ..Default::default()
        };
        let endpoints = Endpoints { stdin, stdout, stderr, terminal };
        let job = Create {
            namespace: self.tasks.shared.namespace.clone(),
            id: id.clone(),
            rootfs: rootfs.iter().map(mount).collect(),
            terminal,
            options: Options::decode(&options)?,
            restore: checkpoint.clone(),
            outputs: endpoints.outputs()?,
        };
        let container =
            self.tasks.create(Bundle::new(&bundle), job, endpoints, call.abandoned()).await?;
        // Nothing has been awaited since the container came to exist, so this event is its first.
        let pid = container.init.pid();
        let event = TaskCreate {
            container_id: id,
            bundle,
            rootfs,
            io: Some(io).into(),
            checkpoint,
            pid,
            ..Default::default()
        };
        self.tasks.shared.events.publish(container.id(), &event);
        Ok(api::CreateTaskResponse { pid, ..Default::default() })
    }

    async fn start(&self, request: api::StartRequest, call: Call) -> Result<api::StartResponse> {
        let container = self.tasks.get(&request.id)?;
        let pid = match request.exec_id.as_str() {
            "" => container.start_init().await?,
            exec_id => container.start_exec(container.process(exec_id)?, call.abandoned()).await?,
        };
        Ok(api::StartResponse { pid, ..Default::default() })
    }

    fn state(&self, request: &api::StateRequest) -> Result<api::StateResponse> {
        let container = self.tasks.get(&request.id)?;
        let process = container.process(&request.exec_id)?;
        let status = match process.phase() {
            Phase::Created | Phase::Starting => Status::CREATED,
            Phase::Running | Phase::Paused if container.init.phase() == Phase::Paused => {
                Status::PAUSED
            }
            Phase::Running | Phase::Paused | Phase::Exiting(_) => Status::RUNNING,
            // As under the stock shim, an exec that could not be started stays so.
            Phase::Stopped(_) if process.pid() == 0 => Status::CREATED,
            Phase::Stopped(_) => Status::STOPPED,
        };
        let Endpoints { stdin, stdout, stderr, terminal } = process.endpoints.clone();
        let exit = process.phase().exit();
        Ok(api::StateResponse {
            id: process.id.clone(),
            exec_id: request.exec_id.clone(),
            bundle: container.bundle.dir().to_string_lossy().into_owned(),
            pid: process.pid(),
            status: status.into(),
            stdin,
            stdout,
            stderr,
            terminal,
            exit_status: exit.map_or(0, |exit| exit.status),
            exited_at: exit.map(|exit| exit.at.into()).into(),
            ..Default::default()
        })
    }

    async fn wait(&self, request: api::WaitRequest, call: Call) -> Result<api::WaitResponse> {
        let process = self.tasks.get(&request.id)?.process(&request.exec_id)?;
        let exit = tokio::select! {
            biased;
            exit = process.wait() => exit,
            fault = call.abandoned() => return Err(fault.into()),
        };
        Ok(api::WaitResponse {
            exit_status: exit.status,
            exited_at: Some(exit.at.into()).into(),
            ..Default::default()
        })
    }

    async fn kill(&self, request: api::KillRequest) -> Result<Empty> {
        if request.signal > MAX_SIGNAL {
            return Err(Kind::InvalidArgument
                .because(format_args!("{} is not a signal", request.signal))
                .into());
        }
        let container = self.tasks.get(&request.id)?;
        container.kill(&*container.process(&request.exec_id)?, request.signal, request.all).await?;
        Ok(Empty::new())
    }

    async fn delete(&self, request: api::DeleteRequest) -> Result<api::DeleteResponse> {
        let (pid, exit) = if request.exec_id.is_empty() {
            self.tasks.delete(&request.id).await?
        } else {
            let container = self.tasks.get(&request.id)?;
            let exec = container.process(&request.exec_id)?;
            let exit = container.delete_exec(&exec).await?;
            (exec.pid(), exit)
        };
        Ok(api::DeleteResponse {
            pid,
            exit_status: exit.status,
            exited_at: Some(exit.at.into()).into(),
            ..Default::default()
        })
    }

    fn exec(&self, request: api::ExecProcessRequest) -> Result<Empty> {
        let api::ExecProcessRequest { id, exec_id, terminal, stdin, stdout, stderr, spec, .. } =
            request;
        let endpoints = Endpoints { stdin, stdout, stderr, terminal };
        self.tasks.get(&id)?.add_exec(exec_id, endpoints, json(spec, "process")?)?;
        Ok(Empty::new())
    }

    fn pids(&self, request: &api::PidsRequest) -> Result<api::PidsResponse> {
        let container = self.tasks.get(&request.id)?;
        let mut pids = container.cgroup.processes()?;
        if pids.is_empty() {
            // A restarting containerd takes a task without processes for a leak, and its exit
            // status would go with it.
            pids.push(container.init.pid());
        }
        let execs = container.execs();
        let describe = |pid| {
            let exec = execs.iter().find(|exec| exec.pid() == pid && !exec.phase().is_dead());
            let details =
                exec.map(|exec| ProcessDetails { exec_id: exec.id.clone(), ..Default::default() });
            let info = details.map(|details| pack("containerd.runc.v1.ProcessDetails", &details));
            Ok(api::ProcessInfo { pid, info: info.transpose()?.into(), ..Default::default() })
        };
        Ok(api::PidsResponse {
            processes: pids.into_iter().map(describe).collect::<Result<_>>()?,
            ..Default::default()
        })
    }

    async fn pause(&self, id: String, paused: bool) -> Result<Empty> {
        self.tasks.get(&id)?.set_paused(paused).await?;
        Ok(Empty::new())
    }

    fn resize_pty(&self, request: &api::ResizePtyRequest) -> Result<Empty> {
        let cells = |count: u32| {
            u16::try_from(count).map_err(|_| {
                Kind::InvalidArgument.because(format_args!("a terminal cannot be {count} across"))
            })
        };
        let size = WindowSize { rows: cells(request.height)?, columns: cells(request.width)? };
        self.tasks
            .get(&request.id)?
            .process(&request.exec_id)?
            .resize(size)
            .context("resize the terminal")?;
        Ok(Empty::new())
    }

    fn close_io(&self, request: &api::CloseIORequest) -> Result<Empty> {
        let process = self.tasks.get(&request.id)?.process(&request.exec_id)?;
        if request.stdin {
            process.close_stdin();
        }
        Ok(Empty::new())
    }

    async fn update(&self, request: api::UpdateTaskRequest) -> Result<Empty> {
        if let Some(key) = request.annotations.keys().find(|key| berth_config::Request::is_key(key))
        {
            return Err(Kind::InvalidArgument
                .because(format_args!("annotation {key:?} cannot be updated"))
                .into());
        }
        self.tasks.get(&request.id)?.update(json(request.resources, "resources")?).await?;
        Ok(Empty::new())
    }

    async fn checkpoint(&self, request: api::CheckpointTaskRequest) -> Result<Empty> {
        let checkpoint = options::checkpoint(request.path, &request.options)?;
        self.tasks.get(&request.id)?.checkpoint(checkpoint).await?;
        Ok(Empty::new())
    }

    fn stats(&self, request: &api::StatsRequest) -> Result<api::StatsResponse> {
        let stats = controls(&self.tasks.get(&request.id)?.cgroup).stats()?;
        Ok(api::StatsResponse { stats: Some(stats).into(), ..Default::default() })
    }

    fn connect(&self, request: &api::ConnectRequest) -> api::ConnectResponse {
        api::ConnectResponse {
            shim_pid: std::process::id(),
            task_pid: self.tasks.get(&request.id).map_or(0, |container| container.init.pid()),
            version: VERSION.to_owned(),
            ..Default::default()
        }
    }

    fn shutdown(&self, request: &api::ShutdownRequest) -> Empty {
        self.lifetime.dismiss(&request.id);
        Empty::new()
    }
}

fn decode<M: Message>(request: &Request) -> Result<M, Fault> {
    M::parse_from_bytes(&request.payload)
        .map_err(|error| Kind::InvalidArgument.because(format_args!("{}: {error}", M::NAME)))
}

fn encode(response: Result<impl Message>) -> Result<Vec<u8>> {
    Ok(response?.write_to_bytes()?)
}

/// Parts of a spec travel as JSON inside an `Any`.
fn json(any: MessageField<Any>, what: &str) -> Result<String, Fault> {
    let text = any.into_option().and_then(|any| String::from_utf8(any.value).ok());
    text.ok_or_else(|| {
        Kind::InvalidArgument.because(format_args!("the request has no {what} in JSON"))
    })
}

//! The task service: protobuf messages in and out of the `task` module.

use std::path::PathBuf;

use anyhow::{Context, Result};
use berth_engine::Bundle;
use berth_engine::snapshot::Mount;
use berth_io::{Endpoints, WindowSize, blocking};
use containerd_shim_protos::api::{self, Empty};
use containerd_shim_protos::events::task::{TaskCreate, TaskIO};
use containerd_shim_protos::protobuf::well_known_types::any::Any;
use containerd_shim_protos::protobuf::{Message, MessageField};
use containerd_shim_protos::shim::oci::ProcessDetails;
use ttrpc::Request;

use super::call::Call;
use crate::metrics;
use crate::options::{self, Options};
use crate::socket::Socket;
use crate::status::{Code, Status};
use crate::task::{CreateTask, Phase, Registry};
use crate::wire::{BERTH_SERVICE, pack};
use crate::worker::Create;

/// Version 2 is the one that every containerd from 1.6 on accepts.
const TASK: &str = "containerd.task.v2.Task";
const MAX_SIGNAL: u32 = 64;

pub struct Service {
    pub tasks: Registry,
    pub socket: Socket,
    /// Where containerd keeps the bundles of this namespace, each under its container's id.
    pub bundles: PathBuf,
}

impl Service {
    pub async fn dispatch(&self, request: &Request, call: Call) -> Result<Vec<u8>> {
        let (service, method) = (request.service.as_str(), request.method.as_str());
        if service == TASK {
            self.socket.mark_reached();
        }
        // containerd makes only the other calls of its own accord, when it reconnects.
        if service == TASK
            && !matches!(method, "Connect" | "Pids" | "State" | "Wait" | "Stats" | "Shutdown")
        {
            self.tasks.shared.events.client_called();
        }
        // The long calls are boxed, so that a pending Wait does not take as much memory as they do.
        match (service, method) {
            (BERTH_SERVICE, "Lease") => {
                let id = str::from_utf8(&request.payload)?;
                let bundle =
                    Some(self.bundles.join(id)).filter(|dir| dir.exists()).map(Bundle::new);
                self.tasks.lifetime.add_pending(id.to_owned(), bundle);
                Ok(Vec::new())
            }
            (BERTH_SERVICE, "Ping") => {
                self.tasks.drop_abandoned();
                Ok(Vec::new())
            }
            (BERTH_SERVICE, "Account") => {
                let container = self.tasks.get(str::from_utf8(&request.payload)?)?;
                Ok(serde_json::to_vec(&container.counters())?)
            }
            (BERTH_SERVICE, "Resize") => {
                let (id, keys): (String, _) = serde_json::from_slice(&request.payload)?;
                Box::pin(self.tasks.get(&id)?.resize(keys)).await.map(|()| Vec::new())
            }
            (TASK, "Create") => encode(Box::pin(self.create(decode(request)?, call)).await),
            (TASK, "Start") => encode(Box::pin(self.start(decode(request)?, call)).await),
            (TASK, "State") => encode(self.state(&decode(request)?)),
            (TASK, "Wait") => encode(self.wait(decode(request)?, call).await),
            (TASK, "Kill") => encode(Box::pin(self.kill(decode(request)?)).await),
            (TASK, "Delete") => encode(Box::pin(self.delete(decode(request)?)).await),
            (TASK, "Exec") => encode(self.exec(decode(request)?)),
            (TASK, "Pids") => encode(Box::pin(self.pids(decode(request)?)).await),
            (TASK, "Pause") => {
                encode(Box::pin(self.pause(decode::<api::PauseRequest>(request)?.id, true)).await)
            }
            (TASK, "Resume") => {
                encode(Box::pin(self.pause(decode::<api::ResumeRequest>(request)?.id, false)).await)
            }
            (TASK, "ResizePty") => encode(Box::pin(self.resize_pty(decode(request)?)).await),
            (TASK, "CloseIO") => encode(self.close_io(&decode(request)?)),
            (TASK, "Update") => encode(Box::pin(self.update(decode(request)?)).await),
            (TASK, "Checkpoint") => encode(Box::pin(self.checkpoint(decode(request)?)).await),
            (TASK, "Stats") => encode(Box::pin(self.stats(decode(request)?)).await),
            (TASK, "Connect") => encode(Ok(self.connect(&decode(request)?))),
            (TASK, "Shutdown") => encode(Ok(self.shutdown(&decode(request)?))),
            _ => Err(Status::new(
                Code::Unimplemented,
                format_args!("berth does not serve {service:?} {method:?}"),
            )
            .into()),
        }
    }

    async fn create(
        &self,
        request: api::CreateTaskRequest,
        call: Call,
    ) -> Result<api::CreateTaskResponse> {
        self.tasks.lifetime.remove_pending(&request.id);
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
        let endpoints = Endpoints::new(stdin.clone(), stdout.clone(), stderr.clone(), terminal);
        let job = Create {
            namespace: self.tasks.shared.namespace.clone(),
            id: id.clone(),
            rootfs: rootfs.iter().map(snapshot_mount).collect(),
            terminal,
            options: Options::decode(&options)?,
            checkpoint: Some(checkpoint.clone()).filter(|dir| !dir.is_empty()),
            outputs: endpoints.outputs()?,
        };
        let io = Some(TaskIO { stdin, stdout, stderr, terminal, ..Default::default() }).into();
        let event =
            TaskCreate { container_id: id, bundle, rootfs, io, checkpoint, ..Default::default() };
        let request = CreateTask { bundle: Bundle::new(&event.bundle), job, endpoints, event };
        let container = self.tasks.create(request, call.cancelled()).await?;
        Ok(api::CreateTaskResponse { pid: container.init.pid(), ..Default::default() })
    }

    async fn start(&self, request: api::StartRequest, call: Call) -> Result<api::StartResponse> {
        let container = self.tasks.get(&request.id)?;
        let pid = match request.exec_id.as_str() {
            "" => container.start_init().await?,
            exec_id => container.start_exec(container.process(exec_id)?, call.cancelled()).await?,
        };
        Ok(api::StartResponse { pid, ..Default::default() })
    }

    fn state(&self, request: &api::StateRequest) -> Result<api::StateResponse> {
        let container = self.tasks.get(&request.id)?;
        let process = container.process(&request.exec_id)?;
        let status = match process.phase() {
            Phase::Created | Phase::Starting => api::Status::CREATED,
            Phase::Running | Phase::Paused if container.init.phase() == Phase::Paused => {
                api::Status::PAUSED
            }
            Phase::Running | Phase::Paused | Phase::Exiting(_) => api::Status::RUNNING,
            // As under the stock shim, an exec that could not be started stays so.
            Phase::Stopped(_) if process.pid() == 0 => api::Status::CREATED,
            Phase::Stopped(_) => api::Status::STOPPED,
        };
        let Endpoints { stdin, stdout, stderr, terminal, .. } = process.endpoints.clone();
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
            status = call.cancelled() => return Err(status.into()),
        };
        Ok(api::WaitResponse {
            exit_status: exit.status,
            exited_at: Some(exit.at.into()).into(),
            ..Default::default()
        })
    }

    async fn kill(&self, request: api::KillRequest) -> Result<Empty> {
        if request.signal > MAX_SIGNAL {
            return Err(Status::new(
                Code::InvalidArgument,
                format_args!("{} is not a signal", request.signal),
            )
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
        let endpoints = Endpoints::new(stdin, stdout, stderr, terminal);
        self.tasks.get(&id)?.add_exec(exec_id, endpoints, json(spec, "process")?)?;
        Ok(Empty::new())
    }

    async fn pids(&self, request: api::PidsRequest) -> Result<api::PidsResponse> {
        let container = self.tasks.get(&request.id)?;
        let cgroup = container.cgroup.clone();
        let mut pids = blocking::run(move || cgroup.processes()).await?;
        if pids.is_empty() {
            // A restarting containerd deletes a task that has no processes (`ShimManager.loadShim`),
            // and its exit status would be lost.
            pids.push(container.init.pid());
        }
        let execs = container.execs();
        let describe = |pid| {
            let exec = execs.iter().find(|exec| exec.pid() == pid && !exec.phase().has_exited());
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

    async fn resize_pty(&self, request: api::ResizePtyRequest) -> Result<Empty> {
        let cells = |count: u32| {
            u16::try_from(count).map_err(|_| {
                Status::new(
                    Code::InvalidArgument,
                    format_args!("a terminal cannot be {count} across"),
                )
            })
        };
        let size = WindowSize::new(cells(request.height)?, cells(request.width)?);
        self.tasks
            .get(&request.id)?
            .process(&request.exec_id)?
            .resize(size)
            .await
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
        if let Some(key) =
            request.annotations.keys().find(|key| berth_config::request::Request::is_key(key))
        {
            return Err(Status::new(
                Code::InvalidArgument,
                format_args!("annotation {key:?} cannot be updated"),
            )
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

    async fn stats(&self, request: api::StatsRequest) -> Result<api::StatsResponse> {
        let cgroup = self.tasks.get(&request.id)?.cgroup.clone();
        let stats = blocking::run(move || metrics::read(&cgroup)).await?;
        Ok(api::StatsResponse { stats: Some(stats).into(), ..Default::default() })
    }

    fn connect(&self, request: &api::ConnectRequest) -> api::ConnectResponse {
        api::ConnectResponse {
            shim_pid: std::process::id(),
            task_pid: self.tasks.get(&request.id).map_or(0, |container| container.init.pid()),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            ..Default::default()
        }
    }

    fn shutdown(&self, request: &api::ShutdownRequest) -> Empty {
        self.tasks.lifetime.request_shutdown(&request.id);
        Empty::new()
    }
}

fn snapshot_mount(message: &api::Mount) -> Mount {
    let mut mount = Mount::default();
    mount.kind.clone_from(&message.type_);
    mount.source.clone_from(&message.source);
    mount.target.clone_from(&message.target);
    mount.options.clone_from(&message.options);
    mount
}

fn decode<M: Message>(request: &Request) -> Result<M, Status> {
    M::parse_from_bytes(&request.payload)
        .map_err(|error| Status::new(Code::InvalidArgument, format_args!("{}: {error}", M::NAME)))
}

fn encode(response: Result<impl Message>) -> Result<Vec<u8>> {
    Ok(response?.write_to_bytes()?)
}

/// Parts of a spec travel as JSON inside an `Any`.
fn json(any: MessageField<Any>, what: &str) -> Result<String, Status> {
    let text = any.into_option().and_then(|any| String::from_utf8(any.value).ok());
    text.ok_or_else(|| {
        Status::new(Code::InvalidArgument, format_args!("the request has no {what} in JSON"))
    })
}

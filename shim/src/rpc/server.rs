//! The server: one event loop, a task for each connection and for each call.

use std::mem::ManuallyDrop;
use std::os::unix::net::UnixListener as StdListener;
use std::path::PathBuf;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use berth_engine::Bundle;
use containerd_shim_protos::protobuf::Message;
use tokio::io::AsyncWriteExt;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Mutex, watch};
use tokio::task::{LocalSet, spawn_local};
use tokio::time::{Instant, sleep};
use ttrpc::Request;
use ttrpc::proto::MESSAGE_TYPE_REQUEST;

use super::call::Call;
use super::service::Service;
use crate::reaper::Reaper;
use crate::socket::Socket;
use crate::status::{Code, Status};
use crate::task::{Events, Registry, Shared};
use crate::wire;
use crate::worker::Workers;

/// What `start` hands to the server.
pub struct Setup {
    pub listener: StdListener,
    pub socket: Socket,
    pub events_socket: PathBuf,
    pub namespace: String,
    /// The container that the server was started for.
    pub id: String,
    pub bundle: PathBuf,
}

/// Serves until the server has no containers and containerd needs it no more, or the host shuts down.
pub fn serve(setup: Setup) -> Result<()> {
    berth_sys::attributes::use_one_heap();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_io_events_per_tick(32)
        .build();
    // It is never shut down, because a stream's task may still be using its timers.
    let runtime = ManuallyDrop::new(runtime.context("start the event loop")?);
    LocalSet::new().block_on(&runtime, run(setup))
}

async fn run(setup: Setup) -> Result<()> {
    let Setup { listener, socket, events_socket, namespace, id, bundle } = setup;
    listener.set_nonblocking(true)?;
    let listener = UnixListener::from_std(listener)?;
    let reaper = Reaper::install().context("become a subreaper")?;
    let events = Events::new(events_socket, namespace.clone());
    spawn_local(Rc::clone(&reaper).run());
    spawn_local(Rc::clone(&events).run());
    let workers = Workers::new(Rc::clone(&reaper), socket.dir());
    let tasks = Registry::new(Shared { namespace, reaper, workers, events });
    tasks.shared.expect_job();
    let bundles = bundle.parent().unwrap_or(&bundle).to_owned();
    let service = Rc::new(Service { tasks, socket, bundles });
    service.tasks.lifetime.add_pending(id, Some(Bundle::new(bundle)));

    let mut host_shutdown = pin!(service.tasks.stopped_by_host());
    loop {
        tokio::select! {
            biased;
            accepted = listener.accept() => match accepted {
                Ok((stream, _)) => accept(&service, stream),
                Err(error) => {
                    log::error!("accept a connection: {error}");
                    sleep(Duration::from_millis(100)).await;
                }
            },
            () = service.tasks.finished() => break,
            () = &mut host_shutdown => break,
        }
    }
    service.socket.remove();
    Ok(())
}

fn accept(service: &Rc<Service>, stream: UnixStream) {
    if !stream.peer_cred().is_ok_and(|peer| peer.uid() == rustix::process::geteuid().as_raw()) {
        return log::warn!("refused a connection from another user");
    }
    let service = Rc::clone(service);
    service.tasks.lifetime.count_connection(1);
    service.tasks.shared.events.containerd_connected();
    spawn_local(async move {
        serve_connection(&service, stream).await;
        if service.tasks.lifetime.count_connection(-1) == 0 && !service.tasks.is_empty() {
            service.tasks.shared.events.containerd_disconnected();
        }
    });
}

async fn serve_connection(service: &Rc<Service>, stream: UnixStream) {
    let (mut reader, writer) = stream.into_split();
    let writer = Rc::new(Mutex::new(writer));
    let open = watch::Sender::new(());
    while let Ok((header, body)) = wire::read(&mut reader).await {
        if header.type_ != MESSAGE_TYPE_REQUEST {
            continue; // The task service has no streams.
        }
        let (service, writer, connection) =
            (Rc::clone(service), Rc::clone(&writer), open.subscribe());
        service.tasks.lifetime.count_call(1);
        spawn_local(async move {
            let result = answer(&service, body, connection).await;
            match wire::response(header.stream_id, result) {
                Ok(frame) => drop(writer.lock().await.write_all(&frame).await),
                Err(error) => log::error!("encode a response: {error:#}"),
            }
            service.tasks.lifetime.count_call(-1);
        });
    }
}

async fn answer(
    service: &Service,
    body: Option<Vec<u8>>,
    connection: watch::Receiver<()>,
) -> Result<Vec<u8>, Status> {
    let body = body
        .ok_or_else(|| Status::new(Code::ResourceExhausted, "the request is larger than 4 MiB"))?;
    let request = Request::parse_from_bytes(&body)
        .map_err(|error| Status::new(Code::InvalidArgument, error))?;
    drop(body);
    let timeout = u64::try_from(request.timeout_nano).ok().filter(|&nanoseconds| nanoseconds > 0);
    let deadline = timeout
        .and_then(|nanoseconds| Instant::now().checked_add(Duration::from_nanos(nanoseconds)));
    let result =
        service.dispatch(&request, Call { connection, deadline }).await.map_err(Status::from);
    match &result {
        // The caller gets every error, so only those that it cannot have caused are warnings.
        Err(status) if status.code == Code::Unknown => log::warn!("{}: {status}", request.method),
        Err(status) => log::debug!("{}: {status}", request.method),
        Ok(_) => log::debug!("{}", request.method),
    }
    result
}

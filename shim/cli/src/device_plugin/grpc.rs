//! The plugin's gRPC server, and its call to register with kubelet.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::future::ready;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use berth_config::names::{CORES_RESOURCE, GRANT_DESTINATION};
use berth_sys::describe;
use http::uri::PathAndQuery;
use tokio::net::UnixListener;
use tokio::sync::watch;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::{UnixListenerStream, WatchStream};
use tonic::body::Body;
use tonic::server::Grpc;
use tonic::transport::{Endpoint, Server};
use tonic::{Request, Response, Status};
use tonic_prost::ProstCodec;
use tower::service_fn;

use super::api::{self, AllocateRequest, AllocateResponse, Empty, ListAndWatchResponse};
use super::node::{Node, Offer};

const REGISTER_TIMEOUT: Duration = Duration::from_secs(10);

/// Serves the `DevicePlugin` service until the task is aborted. The connections that it has accepted
/// stay open after that.
pub async fn serve(listener: UnixListener, node: Arc<Node>, offers: watch::Receiver<Offer>) {
    let service = service_fn(move |request| {
        let (node, offers) = (Arc::clone(&node), offers.clone());
        async move { Ok::<_, Infallible>(respond(&node, offers, request).await) }
    });
    let connections = UnixListenerStream::new(listener);
    if let Err(error) = Server::builder().serve_with_incoming(service, connections).await {
        log::error!("{}", describe(&error));
    }
}

async fn respond(
    node: &Node,
    offers: watch::Receiver<Offer>,
    request: http::Request<Body>,
) -> http::Response<Body> {
    match request.uri().path().strip_prefix("/v1beta1.DevicePlugin/") {
        Some("GetDevicePluginOptions" | "PreStartContainer") => {
            let answer = service_fn(|_: Request<Empty>| ready(Ok(Response::new(Empty {}))));
            Grpc::new(ProstCodec::default()).unary(answer, request).await
        }
        Some("ListAndWatch") => {
            let lists = || WatchStream::new(offers.clone()).map(|offer| Ok(list(offer)));
            let answer = service_fn(|_: Request<Empty>| ready(Ok(Response::new(lists()))));
            Grpc::new(ProstCodec::default()).server_streaming(answer, request).await
        }
        Some("Allocate") => {
            let allocate = |it: Request<_>| allocate(node, it.into_inner()).map(Response::new);
            let answer = service_fn(|request| ready(allocate(request)));
            Grpc::new(ProstCodec::default()).unary(answer, request).await
        }
        _ => Status::unimplemented("berth does not have this method").into_http(),
    }
}

fn list(offer: Offer) -> ListAndWatchResponse {
    let Offer::Ids(ids) = offer else { return ListAndWatchResponse::default() };
    let device = |id: u32| api::Device { id: id.to_string(), health: api::HEALTHY.to_owned() };
    ListAndWatchResponse { devices: ids.into_iter().map(device).collect() }
}

/// This blocks the only thread: the ledger's lock is a process's, and keeps no two threads apart.
fn allocate(node: &Node, request: AllocateRequest) -> Result<AllocateResponse, Status> {
    let grant = |container: api::ContainerAllocateRequest| {
        let ids = container.devices_ids.iter().map(|id| id.parse().ok());
        let ids = ids.collect::<Option<BTreeSet<u32>>>().filter(|ids| !ids.is_empty());
        let ids =
            ids.ok_or_else(|| Status::invalid_argument("these are not berth's device ids"))?;
        let path = node.grant(ids).map_err(|error| {
            log::warn!("{}", describe(error.as_ref()));
            Status::failed_precondition(describe(error.as_ref()))
        })?;
        let (container_path, host_path) = (GRANT_DESTINATION.into(), path.display().to_string());
        let mounts = vec![api::Mount { container_path, host_path, read_only: true }];
        Ok(api::ContainerAllocateResponse { mounts })
    };
    let responses = request.container_requests.into_iter().map(grant);
    Ok(AllocateResponse { container_responses: responses.collect::<Result<_, Status>>()? })
}

/// Tells the kubelet at `socket` of the plugin's socket, which is `endpoint` in the same directory.
pub async fn register(socket: &Path, endpoint: &str) -> Result<()> {
    let call = async {
        let address = Endpoint::from_shared(format!("unix://{}", socket.display()))?;
        let mut client = tonic::client::Grpc::new(address.connect().await?);
        let request = Request::new(api::RegisterRequest {
            version: api::VERSION.into(),
            endpoint: endpoint.into(),
            resource_name: CORES_RESOURCE.into(),
        });
        let method = PathAndQuery::from_static("/v1beta1.Registration/Register");
        client.ready().await?;
        let _: Response<Empty> = client.unary(request, method, ProstCodec::default()).await?;
        anyhow::Ok(())
    };
    let result = tokio::time::timeout(REGISTER_TIMEOUT, call).await.context("it does not answer");
    result.flatten().with_context(|| format!("register with kubelet at {socket:?}"))
}

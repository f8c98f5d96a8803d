//! Queries a running containerd for the handlers that its CRI plugin has loaded, and for its pods.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use prost::Message;
use serde_json::{Value, json};

use crate::setup::containerd::Handler;

const TIMEOUT: Duration = Duration::from_secs(2);
const MAX_BYTES: usize = 16 << 20;
/// A gRPC frame, uncompressed and of two bytes: a `StatusRequest` with `verbose` set.
const STATUS_REQUEST: &[u8] = b"\0\0\0\0\x02\x08\x01";
/// The same of four bytes: a `ListPodSandboxRequest` for the pods that are ready.
const PODS_REQUEST: &[u8] = b"\0\0\0\0\x04\x0a\x02\x12\x00";
const FRAME_HEADER_BYTES: usize = 5;
/// gRPC's status for a service that the server does not have.
const UNIMPLEMENTED: &str = "12";

/// The CRI plugin's handlers, and the name of the default one.
pub struct CriConfig {
    pub default: String,
    pub handlers: Vec<Handler>,
}

#[derive(Message)]
struct StatusResponse {
    #[prost(map = "string, string", tag = "2")]
    info: HashMap<String, String>,
}

#[derive(Message)]
struct PodsResponse {
    #[prost(message, repeated, tag = "1")]
    pods: Vec<Pod>,
}

/// A `PodSandbox`.
#[derive(Message)]
pub struct Pod {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(message, optional, tag = "2")]
    metadata: Option<PodMetadata>,
    #[prost(map = "string, string", tag = "6")]
    pub annotations: HashMap<String, String>,
}

#[derive(Message)]
struct PodMetadata {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "3")]
    namespace: String,
}

impl Pod {
    pub fn name(&self) -> String {
        self.metadata
            .as_ref()
            .map_or_else(|| self.id.clone(), |it| format!("{}/{}", it.namespace, it.name))
    }
}

/// The pods that are ready, under any handler.
pub fn pods(socket: &Path) -> Result<Vec<Pod>> {
    let response: Option<PodsResponse> = call(socket, "ListPodSandbox", PODS_REQUEST)?;
    Ok(response.map(|it| it.pods).unwrap_or_default())
}

/// `None` if that containerd does not serve CRI.
pub fn query(socket: &Path) -> Result<Option<CriConfig>> {
    let Some(StatusResponse { info }) = call(socket, "Status", STATUS_REQUEST)? else {
        return Ok(None);
    };
    let config: Value = serde_json::from_str(info.get("config").context("it gave no config")?)?;
    let describe = |(name, it): (&String, &Value)| Handler {
        name: name.clone(),
        table: json!({
            "runtime_type": it["runtimeType"],
            "runtime_path": it["runtimePath"],
            "pod_annotations": it["PodAnnotations"],
            "options": it["options"],
        }),
    };
    let cri = &config["containerd"];
    Ok(Some(CriConfig {
        default: cri["defaultRuntimeName"].as_str().context("it named no default")?.to_owned(),
        handlers: cri["runtimes"].as_object().into_iter().flatten().map(describe).collect(),
    }))
}

fn call<M: Message + Default>(
    socket: &Path,
    method: &str,
    frame: &'static [u8],
) -> Result<Option<M>> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let response = runtime
        .block_on(async { tokio::time::timeout(TIMEOUT, exchange(socket, method, frame)).await });
    response.ok().with_context(|| format!("no answer in {} s", TIMEOUT.as_secs()))?
}

async fn exchange<M: Message + Default>(
    socket: &Path,
    method: &str,
    frame: &'static [u8],
) -> Result<Option<M>> {
    let stream = tokio::net::UnixStream::connect(socket).await?;
    let (client, connection) = h2::client::handshake(stream).await?;
    tokio::spawn(connection);
    let request =
        http::Request::post(format!("http://localhost/runtime.v1.RuntimeService/{method}"))
            .header("content-type", "application/grpc")
            .header("te", "trailers");
    let (response, mut sender) = client.ready().await?.send_request(request.body(())?, false)?;
    // A server without the service may have answered and closed the stream already.
    let _ = sender.send_data(Bytes::from_static(frame), true);

    let (head, mut body) = response.await?.into_parts();
    // An immediate error has its status in the headers and no body ("Trailers-Only" in gRPC).
    let header = |name| head.headers.get(name).and_then(|value| value.to_str().ok());
    match header("grpc-status") {
        None => {}
        Some(UNIMPLEMENTED) => return Ok(None),
        Some(_) => bail!("{}", header("grpc-message").unwrap_or("it refused")),
    }
    let mut frame = Vec::new();
    while let Some(chunk) = body.data().await.transpose()? {
        body.flow_control().release_capacity(chunk.len())?;
        frame.extend_from_slice(&chunk);
        ensure!(frame.len() <= MAX_BYTES, "its answer is larger than {MAX_BYTES} bytes");
    }
    let message = frame.get(FRAME_HEADER_BYTES..).context("its answer is empty")?;
    Ok(Some(M::decode(message)?))
}

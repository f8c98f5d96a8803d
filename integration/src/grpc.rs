//! A blocking wrapper around tonic's client, for containerd's API and CRI.
//!
//! It runs on one HTTP/2 connection, not on tonic's `Channel`, which would reconnect by itself and
//! enforce deadlines in the client. The tests of restarts and cancellation need a connection that
//! ends with containerd, and deadlines that containerd enforces.

use std::cell::Cell;
use std::error::Error;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use containerd_shim_protos::protobuf::Enum;
use hyper::client::conn::http2::{self, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use tokio::net::UnixStream;
use tokio::runtime::Runtime;
use tonic::body::Body;
use tonic::client::{Grpc, GrpcService};
use tonic::{Request, Streaming};
use tonic_prost::ProstCodec;
pub use ttrpc::Code;

use crate::{NAMESPACE, default_timeout};

/// An error's message is sent as a header, and may quote a program's output.
const MAX_HEADER_BYTES: u32 = 16 << 20;

thread_local!(static DEADLINE: Cell<Option<Duration>> = const { Cell::new(None) });

/// Has containerd cancel each call that `calls` makes, once that has taken `deadline`.
pub fn with_deadline<T>(deadline: Duration, calls: impl FnOnce() -> T) -> T {
    let outer = DEADLINE.replace(Some(deadline));
    let result = calls();
    DEADLINE.set(outer);
    result
}

/// An error that the server returned. A broken connection is not one.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Status {
    /// The status code, which container managers act on.
    pub code: Code,
    /// The message for people.
    pub message: String,
}

impl Status {
    /// The status of a call that is expected to fail.
    pub fn of<T>(result: Result<T>) -> Result<Self> {
        result.err().context("the call succeeded")?.downcast()
    }
}

impl std::fmt::Display for Status {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?}: {}", self.code, self.message)
    }
}

impl Error for Status {}

/// A connection to a gRPC server on a Unix socket. It makes progress only during a call, on the
/// caller's thread.
pub struct Connection {
    sender: SendRequest<Body>,
    runtime: Runtime,
}

/// The responses of a server-streaming call, with the connection that carries them.
pub struct ResponseStream<R> {
    responses: Streaming<R>,
    connection: Connection,
}

impl Connection {
    pub fn open(socket: &Path) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let sender = runtime.block_on(async {
            let stream = TokioIo::new(UnixStream::connect(socket).await?);
            let (sender, connection) = http2::Builder::new(TokioExecutor::new())
                .max_header_list_size(MAX_HEADER_BYTES)
                .handshake(stream)
                .await?;
            tokio::spawn(connection);
            anyhow::Ok(sender)
        })?;
        Ok(Self { sender, runtime })
    }

    /// Calls `package.Service/Method`. An error from the server is a [`Status`].
    pub fn call<Q: Proto, R: Proto>(&self, method: &str, message: &Q) -> Result<R> {
        self.unary(method, request(message)?)
    }

    /// Like [`call`](Self::call), under a containerd lease, which protects the content that the
    /// call writes from garbage collection.
    pub fn call_leased<R: Proto>(
        &self,
        lease: &str,
        method: &str,
        message: &impl Proto,
    ) -> Result<R> {
        let mut request = request(message)?;
        request.metadata_mut().insert("containerd-lease", lease.parse()?);
        self.unary(method, request)
    }

    /// Makes a server-streaming call. It returns when the server has sent its headers, which
    /// containerd does only with the first response.
    pub fn stream<R: Proto>(self, method: &str, message: &impl Proto) -> Result<ResponseStream<R>> {
        let (request, path) = (request(message)?, format!("/{method}").parse()?);
        let responses =
            self.wait(self.client().server_streaming(request, path, ProstCodec::default()))?;
        Ok(ResponseStream { responses: responses.into_inner(), connection: self })
    }

    fn unary<R: Proto>(&self, method: &str, request: Request<impl Proto>) -> Result<R> {
        let path = format!("/{method}").parse()?;
        Ok(self.wait(self.client().unary(request, path, ProstCodec::default()))?.into_inner())
    }

    fn client(
        &self,
    ) -> Grpc<impl GrpcService<Body, ResponseBody = hyper::body::Incoming, Error = hyper::Error>>
    {
        let mut sender = self.sender.clone();
        let service = tower::service_fn(move |request| sender.send_request(request));
        Grpc::with_origin(service, hyper::Uri::from_static("http://localhost"))
            .max_decoding_message_size(usize::MAX)
    }

    fn wait<T>(&self, call: impl Future<Output = tonic::Result<T>>) -> Result<T> {
        let result =
            self.runtime.block_on(async { tokio::time::timeout(default_timeout(), call).await });
        result.context("the call timed out")?.map_err(|status| {
            // tonic also reports transport errors as statuses. Only those have a source.
            match Code::from_i32(status.code().into()).filter(|_| status.source().is_none()) {
                Some(code) => Status { code, message: status.message().to_owned() }.into(),
                None => anyhow::Error::new(status),
            }
        })
    }
}

impl<R> ResponseStream<R> {
    pub fn next(&mut self) -> Result<R> {
        self.connection.wait(self.responses.message())?.context("the stream has ended")
    }
}

fn request<Q: Proto>(message: &Q) -> Result<Request<Q>> {
    let mut request = Request::new(message.clone());
    request.metadata_mut().insert("containerd-namespace", NAMESPACE.parse()?);
    if let Some(deadline) = DEADLINE.get() {
        request.set_timeout(deadline.max(Duration::from_micros(1)));
    }
    Ok(request)
}

/// A protobuf message that can be sent or received.
pub trait Proto: Message + Clone + Default + 'static {}

impl<T: Message + Clone + Default + 'static> Proto for T {}

/// Declares protobuf messages with only the fields that the tests use.
macro_rules! messages {
    ($($name:ident { $($(#[$about:meta])* $field:ident: $type:ty = ($($how:tt)*)),* $(,)? })*) => {$(
        #[allow(missing_docs, reason = "the protocol names them")]
        #[derive(Clone, PartialEq, prost::Message)]
        pub struct $name { $($(#[$about])* #[prost($($how)*)] pub $field: $type),* }
    )*};
}
pub(crate) use messages;

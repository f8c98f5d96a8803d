//! Just enough of a blocking gRPC client for containerd's API and CRI.

use std::cell::{Cell, RefCell};
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::{Buf, BufMut, Bytes, BytesMut};
use containerd_shim_protos::protobuf::Enum;
use prost::Message;
use tokio::runtime::Runtime;
pub use ttrpc::Code;

use crate::{NAMESPACE, patience};

thread_local!(static DEADLINE: Cell<Option<Duration>> = const { Cell::new(None) });

/// Has containerd cancel each call that `calls` makes, once that has taken `deadline`.
pub fn with_deadline<T>(deadline: Duration, calls: impl FnOnce() -> T) -> T {
    let outer = DEADLINE.replace(Some(deadline));
    let result = calls();
    DEADLINE.set(outer);
    result
}

/// A call that the server refused.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Status {
    /// What engines act on.
    pub code: Code,
    /// What people read.
    pub message: String,
}

impl Status {
    /// The status of a call that had to be refused.
    pub fn of<T>(result: Result<T>) -> Result<Self> {
        result.err().context("the call succeeded")?.downcast()
    }

    fn check(headers: &http::HeaderMap) -> Result<(), Self> {
        let text =
            |name| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
        match text("grpc-status").parse().ok().and_then(Code::from_i32) {
            None | Some(Code::OK) => Ok(()),
            Some(code) => Err(Self { code, message: text("grpc-message").to_owned() }),
        }
    }
}

impl std::fmt::Display for Status {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?}: {}", self.code, self.message)
    }
}

impl std::error::Error for Status {}

/// A connection to a gRPC server on a Unix socket.
pub struct Connection {
    runtime: Rc<Runtime>,
    sender: RefCell<h2::client::SendRequest<Bytes>>,
}

/// The messages that answer one call.
pub struct Replies {
    runtime: Rc<Runtime>,
    response: Option<h2::client::ResponseFuture>,
    body: Option<h2::RecvStream>,
    buffer: BytesMut,
}

impl Connection {
    pub fn open(socket: &Path) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let sender = runtime.block_on(async {
            let (sender, connection) =
                h2::client::handshake(tokio::net::UnixStream::connect(socket).await?).await?;
            tokio::spawn(connection);
            anyhow::Ok(sender)
        })?;
        Ok(Self { runtime: Rc::new(runtime), sender: RefCell::new(sender) })
    }

    /// Calls `package.Service/Method`. A refusal is a [`Status`].
    pub fn call<Q: Message, A: Message + Default>(&self, method: &str, request: &Q) -> Result<A> {
        self.send(method, request)?.next()
    }

    /// Makes a call without waiting for its answers.
    pub fn send(&self, method: &str, request: &impl Message) -> Result<Replies> {
        self.send_with(http::Request::builder(), method, request)
    }

    /// As [`call`](Self::call), and keeps the content that the call writes from being collected.
    pub fn call_leased<A: Message + Default>(
        &self,
        lease: &str,
        method: &str,
        request: &impl Message,
    ) -> Result<A> {
        let head = http::Request::builder().header("containerd-lease", lease);
        self.send_with(head, method, request)?.next()
    }

    fn send_with(
        &self,
        head: http::request::Builder,
        method: &str,
        request: &impl Message,
    ) -> Result<Replies> {
        let mut head = head.method("POST").uri(format!("http://localhost/{method}"));
        if let Some(deadline) = DEADLINE.get() {
            // It may have eight digits.
            let timeout = match deadline.as_secs() {
                0..100 => format!("{}u", deadline.as_micros().max(1)),
                seconds => format!("{seconds}S"),
            };
            head = head.header("grpc-timeout", timeout);
        }
        let head = head
            .header("content-type", "application/grpc")
            .header("te", "trailers")
            .header("containerd-namespace", NAMESPACE)
            .body(())?;
        let mut frame = BytesMut::new();
        frame.put_u8(0);
        frame.put_u32(request.encoded_len().try_into()?);
        request.encode(&mut frame)?;
        let sender = self.sender.borrow().clone();
        let response = self.runtime.block_on(async {
            let (response, mut body) = sender.ready().await?.send_request(head, false)?;
            body.send_data(frame.freeze(), true)?;
            // Lets the connection write it.
            tokio::task::yield_now().await;
            anyhow::Ok(response)
        })?;
        Ok(Replies {
            runtime: Rc::clone(&self.runtime),
            response: Some(response),
            body: None,
            buffer: BytesMut::new(),
        })
    }
}

impl Replies {
    pub fn next<A: Message + Default>(&mut self) -> Result<A> {
        let runtime = Rc::clone(&self.runtime);
        let bytes =
            runtime.block_on(async { tokio::time::timeout(patience(), self.next_bytes()).await });
        Ok(A::decode(bytes.context("the call hangs")??)?)
    }

    async fn next_bytes(&mut self) -> Result<Bytes> {
        if let Some(response) = self.response.take() {
            let response = response.await?;
            Status::check(response.headers())?;
            self.body = Some(response.into_body());
        }
        let body = self.body.as_mut().context("the call has failed")?;
        loop {
            let length = self.buffer.get(1..5).map(|mut length| length.get_u32() as usize);
            if let Some(length) = length.filter(|length| self.buffer.len() >= 5 + length) {
                self.buffer.advance(5);
                return Ok(self.buffer.split_to(length).freeze());
            }
            let Some(chunk) = body.data().await.transpose()? else {
                Status::check(&body.trailers().await?.unwrap_or_default())?;
                anyhow::bail!("the answers have ended");
            };
            body.flow_control().release_capacity(chunk.len())?;
            self.buffer.extend(chunk);
        }
    }
}

/// Declares protobuf messages by the few fields that the tests use.
macro_rules! messages {
    ($($name:ident { $($(#[$about:meta])* $field:ident: $type:ty = ($($how:tt)*)),* $(,)? })*) => {$(
        #[allow(missing_docs, reason = "the protocol names them")]
        #[derive(Clone, PartialEq, prost::Message)]
        pub struct $name { $($(#[$about])* #[prost($($how)*)] pub $field: $type),* }
    )*};
}
pub(crate) use messages;

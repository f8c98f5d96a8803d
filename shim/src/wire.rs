//! ttrpc frames: a ten-byte header, then a protobuf request or response.

use anyhow::{Context, Result, ensure};
use containerd_shim_protos::protobuf::Message;
use containerd_shim_protos::protobuf::well_known_types::any::Any;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use ttrpc::proto::{MESSAGE_HEADER_LENGTH, MESSAGE_LENGTH_MAX};
use ttrpc::{MessageHeader, Request, Response};

use crate::status::{Code, Status};

/// berth's own service. Shims and tools of different releases call each other, so its names stay.
///
/// | Method | Payload | Does |
/// |---|---|---|
/// | `Lease` | a container's id | Keeps a pod's server alive until that container's `Create`. |
/// | `Account` | a container's id | Returns its counters, as JSON. |
/// | `Resize` | JSON: an id, and the keys of `berth resize` | Changes its reservation. |
/// | `Ping` | none | Has the server look for abandoned containers, after a `delete` command. |
pub const BERTH_SERVICE: &str = "berth.Shim";

/// containerd looks types up by their bare names, without a URL in front.
pub fn pack(type_name: &str, message: &impl Message) -> Result<Any> {
    Ok(Any { type_url: type_name.to_owned(), value: message.write_to_bytes()?, ..Any::default() })
}

/// A frame's header, and its body unless that was over the limit and has been skipped.
pub type Frame = (MessageHeader, Option<Vec<u8>>);

pub async fn read(stream: &mut (impl AsyncRead + Unpin)) -> std::io::Result<Frame> {
    let mut header = [0; MESSAGE_HEADER_LENGTH];
    stream.read_exact(&mut header).await?;
    let header = MessageHeader::from(header);
    if header.length as usize > MESSAGE_LENGTH_MAX {
        tokio::io::copy(&mut stream.take(header.length.into()), &mut tokio::io::sink()).await?;
        return Ok((header, None));
    }
    let mut body = vec![0; header.length as usize];
    stream.read_exact(&mut body).await?;
    Ok((header, Some(body)))
}

/// The frame that answers a request.
pub fn response(stream_id: u32, result: Result<Vec<u8>, Status>) -> Result<Vec<u8>> {
    let (code, message, payload) = match result {
        Ok(payload) => (ttrpc::Code::OK, String::new(), payload),
        Err(Status { code, message }) => (ttrpc_code(code), message, Vec::new()),
    };
    let status = ttrpc::get_status(code, message);
    let body = Response { status: Some(status).into(), payload, ..Response::default() }
        .write_to_bytes()?;
    Ok([MessageHeader::new_response(stream_id, body.len().try_into()?).into(), body].concat())
}

fn ttrpc_code(code: Code) -> ttrpc::Code {
    match code {
        Code::InvalidArgument => ttrpc::Code::INVALID_ARGUMENT,
        Code::NotFound => ttrpc::Code::NOT_FOUND,
        Code::AlreadyExists => ttrpc::Code::ALREADY_EXISTS,
        Code::FailedPrecondition => ttrpc::Code::FAILED_PRECONDITION,
        Code::ResourceExhausted => ttrpc::Code::RESOURCE_EXHAUSTED,
        Code::Unavailable => ttrpc::Code::UNAVAILABLE,
        Code::Cancelled => ttrpc::Code::CANCELLED,
        Code::Unimplemented => ttrpc::Code::UNIMPLEMENTED,
        Code::Unknown => ttrpc::Code::UNKNOWN,
    }
}

/// Makes one call at a time.
pub struct Client {
    stream: UnixStream,
    /// A client's stream ids are odd and rising.
    next_id: u32,
}

impl Client {
    pub fn new(stream: UnixStream) -> Self {
        Self { stream, next_id: 1 }
    }

    /// The outer error is the connection's; the inner one is the server's refusal.
    pub async fn call(
        &mut self,
        service: &str,
        method: &str,
        payload: Vec<u8>,
    ) -> Result<Result<Vec<u8>, String>> {
        let id = self.next_id;
        self.next_id = id.checked_add(2).context("the connection has run out of streams")?;
        let request = Request {
            service: service.into(),
            method: method.into(),
            payload,
            ..Request::default()
        };
        let body = request.write_to_bytes()?;
        let header = MessageHeader::new_request(id, body.len().try_into()?);
        self.stream.write_all(&[header.into(), body].concat()).await?;

        let (header, body) = read(&mut self.stream).await?;
        ensure!(header.stream_id == id, "the answer is for stream {}, not {id}", header.stream_id);
        let Response { status, payload, .. } =
            Response::parse_from_bytes(&body.context("the answer is too long")?)?;
        Ok(if status.code.value() == ttrpc::Code::OK as i32 {
            Ok(payload)
        } else {
            Err(status.message.clone())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_a_frame_takes_its_own_bytes_and_no_more() {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        berth_fuzz::fuzz(&["\0\0\0\x02\0\0\0\x01\x01\0ab\0\0\0\0\0\0\0\x03\x01\0"], |bytes, _| {
            let mut rest = bytes;
            if let Ok((header, Some(body))) = runtime.block_on(read(&mut rest)) {
                assert_eq!(body.len(), header.length as usize);
                assert_eq!([&body, rest].concat(), bytes[MESSAGE_HEADER_LENGTH..]);
            }
        });
    }
}

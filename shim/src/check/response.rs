//! Reading the head of an HTTP response.

use std::io::Read;

use anyhow::{Context, Result, ensure};
use httparse::{EMPTY_HEADER, Response, Status};

/// For the head, and any interim responses before it.
const MAX_BYTES: usize = 32 << 10;
const MAX_HEADERS: usize = 256;

/// The status of the first response that is not an interim one.
pub fn read_status(mut server: impl Read) -> Result<u16> {
    let (mut bytes, mut start, mut end) = (vec![0; MAX_BYTES], 0, 0);
    loop {
        let mut headers = [EMPTY_HEADER; MAX_HEADERS];
        let mut response = Response::new(&mut headers);
        match (
            response.parse(&bytes[start..end]).context("the answer is not valid HTTP")?,
            response.code,
        ) {
            (Status::Complete(length), Some(100 | 102..200)) => start += length,
            (Status::Complete(_), Some(status)) => return Ok(status),
            _ => {
                ensure!(end < MAX_BYTES, "the answer's headers are longer than {MAX_BYTES} bytes");
                let count = server.read(&mut bytes[end..]).context("read the answer")?;
                ensure!(count > 0, "the server closed the connection before it had answered");
                end += count;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interim_response_is_skipped_and_an_endless_head_is_refused() {
        let answer = b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\nHTTP/1.0 503\r\n\r\nbody";
        assert_eq!(read_status(&answer[..]).unwrap(), 503);
        let endless = b"HTTP/1.1 200 OK\r\nA: ".chain(std::io::repeat(b'a'));
        assert!(read_status(endless).unwrap_err().to_string().contains("longer than 32768 bytes"));
    }

    #[test]
    fn fuzz_the_status_does_not_depend_on_how_the_bytes_arrive() {
        let samples =
            [&b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 204 No Content\r\nA: b\r\n\r\n"[..]];
        berth_fuzz::fuzz_bytes(&samples, |bytes| {
            let (first, second) = bytes.split_at(bytes.len() / 2);
            assert_eq!(read_status(bytes).ok(), read_status(first.chain(second)).ok());
        });
    }
}

//! Serving one page over HTTP.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::fault::describe;

/// Clients beyond these wait their turn.
const CLIENTS: usize = 16;
/// How long a client has for its request, and again for the answer.
const PATIENCE: Duration = Duration::from_secs(5);
const MAX_HEAD_BYTES: usize = 16 << 10;

/// Answers `GET /metrics` with `page`, which is made for one client at a time. Returns only if it
/// cannot listen.
pub fn serve(address: SocketAddr, page: impl Fn() -> Result<String> + Send) -> Result<()> {
    let listener = TcpListener::bind(address).with_context(|| format!("listen on {address}"))?;
    let _ = writeln!(std::io::stderr(), "berth: serving http://{}/metrics", listener.local_addr()?);
    let page = Mutex::new(page);
    let make = || page.lock().unwrap_or_else(PoisonError::into_inner)();
    let attend = || {
        for client in listener.incoming() {
            match client {
                // Whatever goes wrong there is the client's doing.
                Ok(client) => drop(converse(client, &make)),
                Err(error) => {
                    log::warn!("accept a connection: {error}");
                    std::thread::sleep(Duration::from_secs(1));
                }
            }
        }
    };
    std::thread::scope(|scope| {
        (0..CLIENTS)
            .try_for_each(|_| std::thread::Builder::new().spawn_scoped(scope, attend).map(drop))
    })?;
    Ok(())
}

fn converse(mut client: TcpStream, page: &impl Fn() -> Result<String>) -> Result<()> {
    let request = read_request(&mut client)?;
    let (status, body) = match request.as_ref().map(|(method, path)| (&**method, &**path)) {
        Some(("GET" | "HEAD", "/metrics")) => match page() {
            Ok(page) => ("200 OK", page),
            Err(error) => {
                log::error!("{}", describe(&error));
                ("500 Internal Server Error", "berth's own log has the reason.\n".to_owned())
            }
        },
        Some(("GET" | "HEAD", _)) => ("404 Not Found", "There is only /metrics.\n".to_owned()),
        Some(_) => ("501 Not Implemented", String::new()),
        None => ("400 Bad Request", String::new()),
    };
    let mut answer = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
        Content-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    if request.is_some_and(|(method, _)| method != "HEAD") {
        answer += &body;
    }
    let (deadline, mut rest) = (Instant::now() + PATIENCE, answer.as_bytes());
    while !rest.is_empty() {
        client.set_write_timeout(Some(deadline.saturating_duration_since(Instant::now())))?;
        rest = &rest[client.write(rest)?..];
    }
    Ok(())
}

/// The method and the path, or `None` for what is not HTTP.
fn read_request(client: &mut TcpStream) -> Result<Option<(String, String)>> {
    let (deadline, mut head, mut length) = (Instant::now() + PATIENCE, vec![0; MAX_HEAD_BYTES], 0);
    loop {
        // A timeout of zero is an error.
        client.set_read_timeout(Some(deadline.saturating_duration_since(Instant::now())))?;
        let count = client.read(&mut head[length..])?;
        ensure!(count > 0, "the request is cut short or too long");
        length += count;
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(&head[..length]) {
            Ok(status) if status.is_partial() => {}
            Ok(_) => {
                let path = request.path.and_then(|path| path.split('?').next());
                return Ok(request
                    .method
                    .zip(path)
                    .map(|(method, path)| (method.into(), path.into())));
            }
            Err(_) => return Ok(None),
        }
    }
}

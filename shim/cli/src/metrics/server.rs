//! A minimal HTTP server for `/metrics`.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use berth_sys::describe;

/// The number of threads. Further clients wait in the listen backlog.
const MAX_CLIENTS: usize = 16;
/// How long a client has to send its request, and again to read the response.
const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_HEAD_BYTES: usize = 16 << 10;

/// Responds to `GET /metrics` with the result of `page`, which is called by one thread at a time.
/// Returns only if it cannot listen.
pub fn serve(address: SocketAddr, page: impl Fn() -> Result<String> + Send) -> Result<()> {
    let listener = TcpListener::bind(address).with_context(|| format!("listen on {address}"))?;
    let _ = writeln!(std::io::stderr(), "berth: serving http://{}/metrics", listener.local_addr()?);
    let page = Mutex::new(page);
    let render = || page.lock().unwrap_or_else(PoisonError::into_inner)();
    let accept_loop = || {
        for client in listener.incoming() {
            match client {
                // An error here is caused by the client, and is not logged.
                Ok(client) => drop(handle_connection(client, &render)),
                Err(error) => {
                    log::warn!("accept a connection: {error}");
                    std::thread::sleep(Duration::from_secs(1));
                }
            }
        }
    };
    std::thread::scope(|scope| {
        (0..MAX_CLIENTS).try_for_each(|_| {
            std::thread::Builder::new().spawn_scoped(scope, accept_loop).map(drop)
        })
    })?;
    Ok(())
}

fn handle_connection(mut client: TcpStream, page: &impl Fn() -> Result<String>) -> Result<()> {
    let request = read_request(&mut client)?;
    let (status, body) = match request.as_ref().map(|(method, path)| (&**method, &**path)) {
        Some(("GET" | "HEAD", "/metrics")) => match page() {
            Ok(page) => ("200 OK", page),
            Err(error) => {
                log::error!("{}", describe(error.as_ref()));
                ("500 Internal Server Error", "berth's own log has the reason.\n".to_owned())
            }
        },
        Some(("GET" | "HEAD", _)) => ("404 Not Found", "There is only /metrics.\n".to_owned()),
        Some(_) => ("501 Not Implemented", String::new()),
        None => ("400 Bad Request", String::new()),
    };
    let mut response = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
        Content-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    if request.is_some_and(|(method, _)| method != "HEAD") {
        response += &body;
    }
    let (deadline, mut rest) = (Instant::now() + TIMEOUT, response.as_bytes());
    while !rest.is_empty() {
        client.set_write_timeout(Some(deadline.saturating_duration_since(Instant::now())))?;
        rest = &rest[client.write(rest)?..];
    }
    Ok(())
}

/// Returns the method and the path, or `None` if the request is not HTTP.
fn read_request(client: &mut TcpStream) -> Result<Option<(String, String)>> {
    let (deadline, mut head, mut length) = (Instant::now() + TIMEOUT, vec![0; MAX_HEAD_BYTES], 0);
    loop {
        // `set_read_timeout` rejects zero, which ends the loop at the deadline.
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

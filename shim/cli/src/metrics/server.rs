//! A minimal HTTP server for `/metrics`.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use berth_sys::describe;

/// Each has a thread. A further one replaces the oldest that the server is waiting for.
const MAX_CLIENTS: usize = 256;
/// How long a client has to send its request, and again to read the response.
const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_HEAD_BYTES: usize = 16 << 10;

struct Client {
    stream: TcpStream,
    /// Set while it is the client that waits.
    awaits_page: AtomicBool,
}

/// The page, or `None` if it could not be made.
type Page = Option<Arc<str>>;

/// Responds to `GET /metrics` with the result of `render`, which is called by one thread at a time.
/// The requests that come during a call share its result.
pub fn serve(listener: TcpListener, render: impl Fn() -> Result<String> + Sync) -> Result<()> {
    let _ = writeln!(std::io::stderr(), "berth: serving http://{}/metrics", listener.local_addr()?);
    let last = Mutex::new(None::<(Instant, Page)>);
    let page = || {
        let asked_at = Instant::now();
        let mut last = last.lock().unwrap_or_else(PoisonError::into_inner);
        last.take_if(|(finished_at, _)| *finished_at < asked_at);
        let render_now = || {
            let page = render().inspect_err(|error| log::error!("{}", describe(error.as_ref())));
            (Instant::now(), page.ok().map(Arc::from))
        };
        last.get_or_insert_with(render_now).1.clone()
    };
    let mut clients = Vec::new();
    std::thread::scope(|scope| {
        for stream in listener.incoming() {
            let served = stream.and_then(|stream| {
                make_room(&mut clients);
                let client = Arc::new(Client { stream, awaits_page: AtomicBool::new(false) });
                clients.push(Arc::downgrade(&client));
                // An error here is caused by the client, and is not logged.
                let handle = move || drop(handle_connection(&client, page));
                std::thread::Builder::new().spawn_scoped(scope, handle)
            });
            if let Err(error) = served {
                log::warn!("accept a connection: {error}");
                std::thread::sleep(Duration::from_millis(100));
            }
        }
    });
    Ok(())
}

/// Returns when there are fewer than [`MAX_CLIENTS`].
fn make_room(clients: &mut Vec<Weak<Client>>) {
    loop {
        clients.retain(|client| client.strong_count() > 0);
        if clients.len() < MAX_CLIENTS {
            return;
        }
        let is_slow = |client: &Weak<Client>| {
            client.upgrade().is_none_or(|client| !client.awaits_page.load(Ordering::Relaxed))
        };
        match clients.iter().position(is_slow).and_then(|at| clients.remove(at).upgrade()) {
            Some(client) => drop(client.stream.shutdown(Shutdown::Both)),
            None => std::thread::sleep(Duration::from_millis(10)),
        }
    }
}

fn handle_connection(client: &Client, page: impl FnOnce() -> Page) -> Result<()> {
    let request = read_request(&client.stream)?;
    client.awaits_page.store(true, Ordering::Relaxed);
    let (status, body) = match request.as_ref().map(|(method, path)| (&**method, &**path)) {
        Some(("GET" | "HEAD", "/metrics")) => match page() {
            Some(page) => ("200 OK", page),
            None => ("500 Internal Server Error", "berth's own log has the reason.\n".into()),
        },
        Some(("GET" | "HEAD", _)) => ("404 Not Found", "There is only /metrics.\n".into()),
        Some(_) => ("501 Not Implemented", "".into()),
        None => ("400 Bad Request", "".into()),
    };
    client.awaits_page.store(false, Ordering::Relaxed);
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
        client
            .stream
            .set_write_timeout(Some(deadline.saturating_duration_since(Instant::now())))?;
        rest = &rest[(&client.stream).write(rest)?..];
    }
    await_close(&client.stream, deadline)
}

/// Closing a socket that has unread bytes resets the connection, and the client may lose the response.
fn await_close(mut client: &TcpStream, deadline: Instant) -> Result<()> {
    client.shutdown(Shutdown::Write)?;
    loop {
        client.set_read_timeout(Some(deadline.saturating_duration_since(Instant::now())))?;
        if client.read(&mut [0; 4096])? == 0 {
            return Ok(());
        }
    }
}

/// Returns the method and the path, or `None` if the request is not HTTP.
fn read_request(mut client: &TcpStream) -> Result<Option<(String, String)>> {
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

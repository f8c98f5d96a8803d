//! A Redis client that sends requests on a schedule.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use berth_integration::eventually;

const PERIOD: Duration = Duration::from_micros(500);

/// The microseconds that each GET takes. The requests that fall due during a slow one count from when
/// they were due, since real clients would have sent them.
pub fn latencies(socket: &Path, length: Duration) -> Result<Vec<f64>> {
    let mut server = eventually(|| Ok(UnixStream::connect(socket)?))?;
    let mut call = |request: &str, expected: &str| {
        let mut answer = vec![0; expected.len()];
        server.write_all(request.as_bytes()).and_then(|()| server.read_exact(&mut answer))?;
        ensure!(
            answer == expected.as_bytes(),
            "Redis answered {:?}",
            String::from_utf8_lossy(&answer)
        );
        Ok(())
    };
    call("SET key value\r\n", "+OK\r\n")?;
    let (began, mut times) = (Instant::now(), Vec::new());
    let mut due = began;
    while due - began < length {
        // Its own lateness in waking is not the server's.
        if let Some(left) = due.checked_duration_since(Instant::now()) {
            std::thread::sleep(left);
            due = Instant::now();
        }
        call("GET key\r\n", "$5\r\nvalue\r\n")?;
        times.push(due.elapsed().as_secs_f64() * 1e6);
        due += PERIOD;
    }
    Ok(times)
}

//! berth's own diagnostics, which containerd copies from the bundle's `log` FIFO to its log.

use berth_config::Quoted;
use log::{LevelFilter, Log, Metadata, Record};

/// Up to this size a write to a FIFO is whole or nothing.
const PIPE_BUF: usize = 4096;

/// The fields that every line has. containerd adds none of its own.
struct Stderr(String);

/// Sends `log` records to standard error. `id` is that of the container, or of the first in a pod.
pub fn init(debug: bool, id: &str) {
    let logger = Stderr(format!("runtime=berth id={}", Quoted::new(id)));
    if log::set_logger(Box::leak(Box::new(logger))).is_ok() {
        log::set_max_level(if debug { LevelFilter::Debug } else { LevelFilter::Info });
    }
}

pub fn is_debug() -> bool {
    log::max_level() >= LevelFilter::Debug
}

impl Log for Stderr {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        let level = record.level().as_str().to_lowercase();
        let message = record.args().to_string();
        let mut line = format!("level={level} {} msg={message:?}", self.0).into_bytes();
        if line.len() >= PIPE_BUF {
            line.truncate(PIPE_BUF - 2);
            line.push(b'"');
        }
        line.push(b'\n');
        // The FIFO is non-blocking: when nobody reads it, lines are dropped and the shim goes on.
        let _ = rustix::io::write(std::io::stderr(), &line);
    }

    fn flush(&self) {}
}

//! The logger of the shim, `berth-hook` and `berth`. It writes one line per record to standard error.

use std::io::Write;

use berth_config::{Quoted, plain};
use log::{Level, LevelFilter, Log, Metadata, Record};

/// Up to this size a write to a FIFO is atomic; see pipe(7).
const PIPE_BUF: usize = 4096;

enum Logger {
    /// `PROGRAM: warning: MESSAGE`, for a person.
    Plain { program: &'static str },
    /// `level=warn FIELDS msg="MESSAGE"`, for containerd, which copies the bundle's `log` FIFO to
    /// its own log and adds no fields.
    Logfmt { fields: String },
}

/// Logs warnings and errors, each as a line that begins with `program`.
pub fn init_for_command(program: &'static str) {
    install(Logger::Plain { program }, LevelFilter::Warn);
}

/// Logs in containerd's format. `id` is that of the container, or of the first in a pod.
pub fn init_for_shim(debug: bool, id: &str) {
    let fields = format!("runtime=berth id={}", Quoted::new(id));
    install(Logger::Logfmt { fields }, if debug { LevelFilter::Debug } else { LevelFilter::Info });
}

/// Whether debug records are logged.
pub fn is_debug() -> bool {
    log::max_level() >= LevelFilter::Debug
}

fn install(logger: Logger, level: LevelFilter) {
    if log::set_logger(Box::leak(Box::new(logger))).is_ok() {
        log::set_max_level(level);
    }
}

impl Log for Logger {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        match self {
            Self::Plain { program } => {
                let kind = if record.level() == Level::Warn { "warning: " } else { "" };
                let _ = writeln!(std::io::stderr(), "{program}: {kind}{}", plain(record.args()));
            }
            // The FIFO is non-blocking: when nobody reads it, lines are dropped and the shim goes on.
            Self::Logfmt { fields } => {
                let _ = rustix::io::write(std::io::stderr(), &logfmt_line(fields, record));
            }
        }
    }

    fn flush(&self) {}
}

fn logfmt_line(fields: &str, record: &Record<'_>) -> Vec<u8> {
    let level = record.level().as_str().to_lowercase();
    let message = record.args().to_string();
    let mut line = format!("level={level} {fields} msg={message:?}").into_bytes();
    if line.len() >= PIPE_BUF {
        line.truncate(PIPE_BUF - 2);
        line.push(b'"');
    }
    line.push(b'\n');
    line
}

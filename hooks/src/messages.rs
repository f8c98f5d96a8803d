//! What `berth-hook` and `berth` say on standard error.

use std::io::Write;

use berth_config::plain;
use log::{Level, LevelFilter, Log, Metadata, Record};

struct Stderr(&'static str);

/// Sends warnings and errors to standard error, each as one line that begins with `program`.
pub fn to_stderr(program: &'static str) {
    if log::set_logger(Box::leak(Box::new(Stderr(program)))).is_ok() {
        log::set_max_level(LevelFilter::Warn);
    }
}

/// An error with all of its causes.
pub fn chain(error: &(dyn std::error::Error + 'static)) -> String {
    Vec::from_iter(anyhow::Chain::new(error).map(ToString::to_string)).join(": ")
}

impl Log for Stderr {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        let kind = if record.level() == Level::Warn { "warning: " } else { "" };
        let _ = writeln!(std::io::stderr(), "{}: {kind}{}", self.0, plain(record.args()));
    }

    fn flush(&self) {}
}

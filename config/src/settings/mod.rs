//! The operator's settings for a host. Start at [`Settings::load`].

mod document;
mod error;
mod load;
mod source;
#[cfg(test)]
mod tests;
mod values;

pub use error::SettingsError;
pub use source::Source;
pub use values::{Cgroups, Cores, Engine, Settings};

pub use crate::logs::{LogFormat, LogTo, Logs, WhenFull, WhenSlow};

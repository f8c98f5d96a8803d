//! The operator's settings for a host. Start at [`Settings::load`].

mod error;
mod load;
mod source;
mod values;

pub use error::SettingsError;
pub use source::Source;
pub use values::{Cgroups, Cores, Engine, Settings};

pub use crate::logs::{LogFormat, LogTo, Logs, WhenFull};

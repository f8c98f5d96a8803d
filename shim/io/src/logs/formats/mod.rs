//! The values of `logs.format`: one file for each, and `dispatch`, which chooses among them.

mod cri;
mod dispatch;
mod json;
pub mod raw;
pub mod record;

pub use dispatch::{Encoder, decode, has_records};
pub use record::format_time;

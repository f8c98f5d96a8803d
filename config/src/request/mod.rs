//! What one container requests with its `berth.*` annotations. Start at [`Request::parse`].

mod annotations;
mod error;
mod exec;
mod hold;
mod near;
mod nomad_meta;
mod reservation;
mod resize;
mod wake_latency;

pub use annotations::{KEYS, Request, Scope};
pub use error::RequestError;
pub use exec::{ExecCpus, ExecOom};
pub use near::Near;
pub use reservation::Reservation;
pub use resize::Resize;

pub use crate::placement_options::{Balance, CoreType, CoresFull, Isolation, Numa, Smt};

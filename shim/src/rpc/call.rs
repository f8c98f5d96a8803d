//! Whether the caller of one call is still waiting for it.

use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use crate::status::{Code, Status};

/// A call always runs to its end; those that can wait long ask here whether anyone still waits for
/// them.
pub struct Call {
    /// Its sender is dropped with the connection.
    pub connection: watch::Receiver<()>,
    pub deadline: Option<Instant>,
}

impl Call {
    /// Returns when the caller has gone or has given up.
    pub async fn cancelled(mut self) -> Status {
        tokio::select! {
            _ = self.connection.changed() => Status::new(Code::Cancelled, "the caller has gone"),
            () = sleep_until(self.deadline.unwrap_or_else(Instant::now)), if self.deadline.is_some() => {
                Status::new(Code::Cancelled, "the call ran past its deadline")
            }
        }
    }
}

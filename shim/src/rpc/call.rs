//! The circumstances of one call.

use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use crate::fault::{Fault, Kind};

/// A call always runs to its end; those that can wait long ask here whether anyone still waits for
/// them.
pub struct Call {
    /// Its sender is dropped with the connection.
    pub connection: watch::Receiver<()>,
    pub deadline: Option<Instant>,
}

impl Call {
    /// Returns when the caller has gone or has given up.
    pub async fn abandoned(mut self) -> Fault {
        tokio::select! {
            _ = self.connection.changed() => Kind::Cancelled.because("the caller has gone"),
            () = sleep_until(self.deadline.unwrap_or_else(Instant::now)), if self.deadline.is_some() => {
                Kind::Cancelled.because("the call ran past its deadline")
            }
        }
    }
}

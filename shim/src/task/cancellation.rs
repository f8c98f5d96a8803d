//! The cancellation of a call that has several steps.

use std::pin::Pin;

use anyhow::Result;

use crate::status::Status;

/// A step may succeed just as it is cancelled. The next one then sees the same cancellation.
pub struct Cancellation<'a> {
    future: Pin<&'a mut dyn Future<Output = Status>>,
    status: Option<Status>,
}

impl<'a> Cancellation<'a> {
    pub fn new(future: Pin<&'a mut dyn Future<Output = Status>>) -> Self {
        Self { future, status: None }
    }

    /// Returns once the call has been cancelled.
    pub async fn wait(&mut self) -> Status {
        let status = match self.status.take() {
            Some(status) => status,
            None => self.future.as_mut().await,
        };
        self.status.insert(status).clone()
    }

    /// `step`, unless the cancellation comes first.
    pub async fn or<T>(
        &mut self,
        step: impl Future<Output = Result<T, berth_io::Error>>,
    ) -> Result<T> {
        tokio::select! {
            biased;
            done = step => Ok(done?),
            status = self.wait() => Err(status.into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::status::Code;

    #[tokio::test]
    async fn a_cancellation_that_one_step_has_seen_also_ends_the_next() {
        let future = std::pin::pin!(async { Status::new(Code::Cancelled, "gone") });
        let mut cancellation = Cancellation::new(future);
        assert_eq!(cancellation.wait().await.message, "gone");
        let next = cancellation.or(std::future::pending::<Result<(), _>>()).await;
        assert_eq!(next.unwrap_err().to_string(), "gone");
    }
}

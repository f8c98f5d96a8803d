//! The running jobs of one container, and giving up on their workers.

use std::time::Duration;

use berth_sys::process::SIGKILL;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use crate::reaper::Child;
use crate::status::{Code, Status};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// How long a worker may stay stopped before it is killed.
const STOPPED_TIMEOUT: Duration = Duration::from_secs(60);
/// The same, once a later call asks for its container to be killed or deleted.
const URGENT_STOPPED_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a delete waits for other jobs before it has them killed.
const FINISH_TIMEOUT: Duration = Duration::from_secs(30);

/// Each job holds a receiver. The value says whether they are cancelled.
#[derive(Default)]
pub struct Jobs(watch::Sender<bool>);

/// Counts as a running job for as long as it exists.
pub struct RunningJob(watch::Receiver<bool>);

impl Jobs {
    pub fn begin(&self) -> RunningJob {
        RunningJob(self.0.subscribe())
    }

    /// Shortens the time for which the workers that run now may stay stopped.
    pub fn hurry(&self) {
        self.0.send_modify(|_| ());
    }

    /// Returns when no job runs.
    pub async fn finish(&self) {
        self.hurry();
        if timeout(FINISH_TIMEOUT, self.0.closed()).await.is_err() {
            self.0.send_replace(true);
            self.0.closed().await;
            self.0.send_replace(false);
        }
    }
}

impl RunningJob {
    /// Keeps the job running until a worker that has answered exits, and kills one that is overdue.
    /// While it lives, the server cannot reap the process that it forked.
    pub(super) async fn until_exit(self, worker: Child) {
        tokio::select! {
            biased;
            _ = worker.exit() => {}
            status = self.overdue(&worker) => {
                log::warn!("{}", status.message);
                let _ = worker.signal(SIGKILL);
            }
        }
    }

    /// Returns when its worker is to be killed.
    pub(super) async fn overdue(&self, worker: &Child) -> Status {
        let (pid, mut running_at) = (worker.pid(), Instant::now());
        loop {
            sleep(POLL_INTERVAL).await;
            if *self.0.borrow() {
                return Status::new(Code::Cancelled, "the task is being deleted");
            } else if !worker.is_stopped() {
                running_at = Instant::now();
            }
            let is_urgent = self.0.has_changed().unwrap_or(false);
            let limit = if is_urgent { URGENT_STOPPED_TIMEOUT } else { STOPPED_TIMEOUT };
            if running_at.elapsed() >= limit {
                let message =
                    format!("worker {pid} was stopped for {limit:?}, and has been killed");
                return Status::new(Code::Unavailable, message);
            }
        }
    }
}

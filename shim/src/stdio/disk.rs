//! Using a disk from the event loop.
//!
//! Linux has no way to wait for a regular file, and a write to a disk that has stalled never
//! returns. So such calls are made on a thread, which ends when they stop coming. tokio's own pool
//! would abort the shim if the host had no thread to give.

use std::collections::VecDeque;
use std::io;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::oneshot;

/// A disk gives no sign when it has room again.
pub const RETRY: Duration = Duration::from_secs(1);
/// How long a thread waits for more.
const LINGER: Duration = Duration::from_millis(5);

/// Does its work, calls its argument, and only then reports. So the thread counts as idle by the
/// time that the next job can follow from this one.
type Job = Box<dyn FnOnce(&dyn Fn()) + Send>;

struct Queue {
    jobs: VecDeque<Job>,
    idle_threads: usize,
    /// Whether more jobs are likely to follow the last.
    expects_more: bool,
}

static QUEUE: Mutex<Queue> =
    Mutex::new(Queue { jobs: VecDeque::new(), idle_threads: 0, expects_more: false });
static ARRIVED: Condvar = Condvar::new();

/// Has `job` work on `state`, off the event loop. If the caller is dropped meanwhile, so is the
/// state, on the thread.
pub async fn run<S, T>(state: &mut S, job: impl FnOnce(&mut S) -> T + Send + 'static) -> T
where
    S: Default + Send + 'static,
    T: Send + 'static,
{
    let (mut taken, (sender, done)) = (std::mem::take(state), oneshot::channel());
    submit(Box::new(move |finished| {
        let result = job(&mut taken);
        // Checked first, since dropping the state may take as long as the job did.
        if sender.is_closed() {
            drop((result, taken));
            return finished();
        }
        finished();
        let _ = sender.send((result, taken));
    }));
    let Ok((result, taken)) = done.await else { return std::future::pending().await };
    *state = taken;
    result
}

/// [`run`] for a job that opens or closes, after which no thread lingers.
pub async fn once<T: Send + 'static>(job: impl FnOnce() -> T + Send + 'static) -> T {
    let result = run(&mut (), |()| job()).await;
    queue().expects_more = false;
    ARRIVED.notify_all();
    result
}

/// Drops something that may be a file. Closing one can wait for its disk too.
pub fn discard<T: Send + 'static>(file: Option<T>) {
    if let Some(file) = file {
        submit(Box::new(move |finished| {
            drop(file);
            finished();
        }));
    }
}

/// No job waits for another, which may be one that never ends.
fn submit(job: Job) {
    let mut queue = queue();
    if queue.idle_threads == queue.jobs.len() {
        if std::thread::Builder::new().name("berth-disk".to_owned()).spawn(serve).is_err() {
            drop(queue);
            return job(&|| ()); // A disk that stalls now as well stalls the shim.
        }
        queue.idle_threads += 1;
    }
    queue.jobs.push_back(job);
    queue.expects_more = true;
    drop(queue);
    ARRIVED.notify_one();
}

fn serve() {
    loop {
        let waited = ARRIVED.wait_timeout_while(queue(), LINGER, |queue| {
            queue.jobs.is_empty() && queue.expects_more
        });
        let (mut waiting, _) = waited.unwrap_or_else(PoisonError::into_inner);
        waiting.idle_threads -= 1;
        let Some(job) = waiting.jobs.pop_front() else { return };
        drop(waiting);
        job(&|| queue().idle_threads += 1);
    }
}

fn queue() -> MutexGuard<'static, Queue> {
    QUEUE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Logs a run of failures once.
#[derive(Default)]
pub struct Complaint(bool);

impl Complaint {
    /// Returns whether `result` is a success.
    pub fn note(&mut self, result: io::Result<()>, consequence: impl FnOnce() -> String) -> bool {
        if let (Err(error), false) = (&result, self.0) {
            log::warn!("{}: {error}", consequence());
        }
        self.0 = result.is_err();
        result.is_ok()
    }
}

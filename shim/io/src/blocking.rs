//! System calls that may block, run off the event loop.
//!
//! A write to a stalled disk may never return, and neither may a call that waits for a lock in the
//! kernel. So such calls run on threads, which exit when idle. tokio's blocking pool is not used,
//! because it would abort the shim if the host could not create a thread.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::oneshot;

/// How long an idle thread waits for another job before it exits.
const IDLE_TIMEOUT: Duration = Duration::from_millis(5);

/// A job does its work, calls its argument to mark the thread idle, and only then sends its result.
/// So a job that is submitted in response to that result reuses the thread.
type Job = Box<dyn FnOnce(&dyn Fn()) + Send>;

struct Queue {
    jobs: VecDeque<Job>,
    idle_threads: usize,
    /// Whether another job is likely to follow, so that idle threads should wait for it.
    expects_more: bool,
}

static QUEUE: Mutex<Queue> =
    Mutex::new(Queue { jobs: VecDeque::new(), idle_threads: 0, expects_more: false });
static ARRIVED: Condvar = Condvar::new();

/// Runs `job` on `state` on another thread. If the future is dropped meanwhile, the state is dropped
/// on that thread.
pub async fn run<S, T>(state: &mut S, job: impl FnOnce(&mut S) -> T + Send + 'static) -> T
where
    S: Default + Send + 'static,
    T: Send + 'static,
{
    let (mut taken, (sender, done)) = (std::mem::take(state), oneshot::channel());
    submit(Box::new(move |finished| {
        let result = job(&mut taken);
        // Checked before the thread is marked idle, because dropping the state may block too.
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

/// Like [`run`], for a single job such as an open or a close. Idle threads exit right after it.
pub async fn once<T: Send + 'static>(job: impl FnOnce() -> T + Send + 'static) -> T {
    let result = run(&mut (), |()| job()).await;
    queue().expects_more = false;
    ARRIVED.notify_all();
    result
}

/// Drops a value on another thread, because closing a file can block too.
pub fn discard<T: Send + 'static>(file: Option<T>) {
    if let Some(file) = file {
        submit(Box::new(move |finished| {
            drop(file);
            finished();
        }));
    }
}

/// Starts a thread unless one is idle. A job never queues behind another, which might block
/// forever.
fn submit(job: Job) {
    let mut queue = queue();
    if queue.idle_threads == queue.jobs.len() {
        if std::thread::Builder::new().name("berth-blocking".to_owned()).spawn(serve).is_err() {
            drop(queue);
            return job(&|| ()); // Without a thread, a stalled disk blocks the event loop.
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
        let waited = ARRIVED.wait_timeout_while(queue(), IDLE_TIMEOUT, |queue| {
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

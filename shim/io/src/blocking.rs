//! Work that may block, run off the event loop.
//!
//! A write to a stalled disk may never return. Nor may a read, a write, an open or a close of a
//! pipe: each takes the pipe's mutex whatever `O_NONBLOCK` says, and a process holds that for as long
//! as it waits in splice(2) or sendfile(2) (`splice_file_to_pipe` in fs/splice.c).
//!
//! So such work is a future that is polled, and dropped, on a pool of threads. While it waits for a
//! descriptor or a timer, the event loop waits for it, and it has no thread. tokio's blocking pool is
//! not used, because it would abort the shim if the host could not create a thread.

use std::cell::Cell;
use std::collections::VecDeque;
use std::io;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

pub use async_task::Task;
use async_task::{Runnable, ScheduleInfo, WithInfo};
use tokio::runtime::Handle;

/// How long an idle thread waits for work before it exits. The last one stays, with no timeout.
const IDLE_TIMEOUT: Duration = Duration::from_millis(5);
/// How often a thread is asked for again, while the host refuses one.
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

struct Pool {
    queue: VecDeque<(Runnable, Handle)>,
    threads: usize,
    idle_threads: usize,
    is_retrying: bool,
}

static POOL: Mutex<Pool> =
    Mutex::new(Pool { queue: VecDeque::new(), threads: 0, idle_threads: 0, is_retrying: false });
static QUEUED: Condvar = Condvar::new();

thread_local!(static IS_POOL_THREAD: Cell<bool> = const { Cell::new(false) });

/// Runs `future` on the pool, with the timers and descriptors of the current tokio runtime. That must
/// never shut down. Dropping the task cancels it, without waiting for a call that blocks.
pub fn spawn<T: Send + 'static>(future: impl Future<Output = T> + Send + 'static) -> Task<T> {
    let runtime = Handle::current();
    let schedule = move |runnable, info| schedule(runnable, &runtime, info);
    let (runnable, task) = async_task::spawn(future, WithInfo(schedule));
    runnable.schedule();
    task
}

/// Runs `job` on the pool.
pub fn run<T: Send + 'static>(job: impl FnOnce() -> T + Send + 'static) -> Task<T> {
    spawn(async move { job() })
}

/// Drops `value` on the pool.
pub fn discard<T: Send + 'static>(value: T) {
    if !IS_POOL_THREAD.get() && Handle::try_current().is_ok() {
        run(|| drop(value)).detach();
    }
}

/// Work never waits behind other work, which might block for ever, while a thread can be had.
fn schedule(runnable: Runnable, runtime: &Handle, info: ScheduleInfo) {
    let mut pool = pool();
    pool.queue.push_back((runnable, runtime.clone()));
    // The thread that has just polled it is about to look at the queue.
    if info.woken_while_running {
        return;
    }
    let must_retry = pool.grow().is_err() && !std::mem::replace(&mut pool.is_retrying, true);
    drop(pool);
    QUEUED.notify_one();
    if must_retry {
        runtime.spawn(retry());
    }
}

async fn retry() {
    loop {
        tokio::time::sleep(RETRY_INTERVAL).await;
        let mut pool = pool();
        if pool.grow().is_ok() {
            pool.is_retrying = false;
            return;
        }
    }
}

impl Pool {
    /// Starts threads until there is an idle one for everything in the queue.
    fn grow(&mut self) -> io::Result<()> {
        while self.idle_threads < self.queue.len() {
            std::thread::Builder::new().name("berth-blocking".to_owned()).spawn(serve)?;
            (self.threads, self.idle_threads) = (self.threads + 1, self.idle_threads + 1);
        }
        Ok(())
    }
}

fn serve() {
    IS_POOL_THREAD.set(true);
    let mut waiting = pool();
    loop {
        let is_empty = |pool: &mut Pool| pool.queue.is_empty();
        waiting = match waiting.threads {
            1 => QUEUED.wait_while(waiting, is_empty).unwrap_or_else(PoisonError::into_inner),
            _ => {
                let waited = QUEUED.wait_timeout_while(waiting, IDLE_TIMEOUT, is_empty);
                waited.unwrap_or_else(PoisonError::into_inner).0
            }
        };
        if let Some((runnable, runtime)) = waiting.queue.pop_front() {
            waiting.idle_threads -= 1;
            drop(waiting);
            let context = runtime.enter();
            runnable.run();
            drop(context);
            waiting = pool();
            waiting.idle_threads += 1;
        } else if waiting.threads > 1 {
            (waiting.threads, waiting.idle_threads) =
                (waiting.threads - 1, waiting.idle_threads - 1);
            return;
        }
    }
}

fn pool() -> MutexGuard<'static, Pool> {
    POOL.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[tokio::test]
    async fn work_that_blocks_delays_no_other_and_is_dropped_on_the_pool() {
        struct ReportsThread(mpsc::Sender<bool>);
        impl Drop for ReportsThread {
            fn drop(&mut self) {
                self.0.send(IS_POOL_THREAD.get()).unwrap();
            }
        }

        let ((unblock, blocked), (report, reports)) = (mpsc::channel::<()>(), mpsc::channel());
        let (value, (begin, begun)) = (ReportsThread(report.clone()), mpsc::channel());
        let stuck = spawn(async move {
            let _value = value;
            begin.send(()).unwrap();
            blocked.recv().unwrap_err();
            std::future::pending::<()>().await;
        });
        begun.recv().unwrap();
        assert_eq!(run(|| 7).await, 7);
        drop((stuck, unblock));
        discard(ReportsThread(report));
        assert_eq!(Vec::from_iter(reports), [true, true]);
    }
}

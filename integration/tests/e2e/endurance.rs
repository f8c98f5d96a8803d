//! Long-running and concurrent load on one shim.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use anyhow::{Result, anyhow};
use berth_integration::{BERTH, Io, TestEnv, await_eq};

use crate::{GROUP, IDLE, annotated, soak_iterations};

/// How much the shim's memory may grow after the warm-up. It follows the most threads and buffers that
/// have been in use at once, which depends on the host's load.
const SLACK_KIB: u64 = 256;
/// A leak grows in every round, and such a peak only now and then. In a soak's round, the smallest
/// allocation for each container would come to twice this.
const ROUND_SLACK_KIB: u64 = 8;

#[test]
fn memory_and_descriptors_stay_flat_over_many_execs_and_containers() -> Result<()> {
    let env = TestEnv::native()?;
    let long_lived = env.launch("host", &annotated(&env, "exec sleep 86000", &[GROUP])?)?;
    let (shim, short_lived) =
        (env.shims()[0].pid, annotated(&env, "echo lived", &[GROUP, ("berth.cores", "1")])?);
    let work = |containers: usize| {
        for _ in 0..containers {
            assert_eq!(env.run_spec(BERTH, &short_lived)?.ok()?, "lived");
            (0..5).try_for_each(|_| {
                long_lived.exec("echo ran").map(|output| assert_eq!(output, "ran"))
            })?;
        }
        await_eq(|| env.status(shim, "Threads"), "2")?;
        let memory: u64 = env.status(shim, "RssAnon")?.trim_end_matches(" kB").parse()?;
        anyhow::Ok((memory, env.descriptors(shim)))
    };
    let before = work(soak_iterations(30, 100).len())?;
    let mut memory = vec![before.0];
    for _ in 0..4 {
        memory.push(work(soak_iterations(25, 500).len())?.0);
    }
    println!("KiB after each round: {memory:?}");
    assert!(memory.windows(2).any(|pair| pair[1] <= pair[0] + ROUND_SLACK_KIB));
    assert!(memory.iter().all(|&now| now <= before.0 + SLACK_KIB));
    await_eq(|| Ok(work(0)?.1 <= before.1), true)
}

#[test]
fn cycles_of_create_exec_and_delete_all_finish_32_at_once_with_statistics_polled() -> Result<()> {
    let env = TestEnv::new()?;
    // Half of them share a shim, as a pod's containers do.
    let specs = [env.spec(IDLE)?, annotated(&env, IDLE, &[GROUP])?];
    let (next, cycles, is_done) =
        (AtomicUsize::new(0), soak_iterations(128, 1000).len(), AtomicBool::new(false));
    let cycle = |number: usize| {
        let task =
            env.create_with(BERTH, &format!("c{number}"), &specs[number % 2], Io::to_file())?;
        task.start().and_then(|_| task.metrics())?;
        assert_eq!(task.exec("echo ran")?, "ran");
        task.remove()
    };
    let take = || Some(next.fetch_add(1, Ordering::Relaxed)).filter(|&number| number < cycles);
    std::thread::scope(|scope| {
        let poller = scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                env.poll_metrics()?;
                std::thread::sleep(std::time::Duration::from_millis(20));
            }
            Ok(())
        });
        let workers = Vec::from_iter(
            (0..32).map(|_| scope.spawn(|| std::iter::from_fn(take).try_for_each(cycle))),
        );
        let join = |thread: std::thread::ScopedJoinHandle<'_, _>| {
            thread.join().map_err(|_| anyhow!("a thread panicked"))?
        };
        let finished = workers.into_iter().map(join).fold(Ok(()), Result::and);
        is_done.store(true, Ordering::Relaxed);
        finished.and(join(poller))
    })?;
    env.assert_clean()
}

//! Much work in one shim.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use anyhow::{Result, anyhow};
use berth_integration::{BERTH, Bed, Io, await_eq};

use crate::{GROUP, IDLE, annotated, soak};

/// What the allocator may keep beyond what the first rounds have made it take: two buffers of output.
const SLACK_KIB: u64 = 128;

#[test]
fn memory_and_descriptors_stay_flat_over_execs_and_lives() -> Result<()> {
    let bed = Bed::native()?;
    let host = bed.launch("host", &annotated(&bed, IDLE, &[GROUP])?)?;
    let (shim, guest) =
        (bed.shims()[0].pid, annotated(&bed, "echo lived", &[GROUP, ("berth.cores", "1")])?);
    let work = |lives: usize| {
        for _ in 0..lives {
            assert_eq!(bed.run_spec(BERTH, &guest)?.ok()?, "lived");
            (0..5)
                .try_for_each(|_| host.exec("echo ran").map(|output| assert_eq!(output, "ran")))?;
        }
        await_eq(|| bed.status(shim, "Threads"), "1")?;
        let memory: u64 = bed.status(shim, "RssAnon")?.trim_end_matches(" kB").parse()?;
        anyhow::Ok((memory, bed.descriptors(shim)))
    };
    let (before, after) = (work(soak(30, 100).len())?, work(soak(100, 2000).len())?);
    println!("KiB and descriptors: {before:?}, then {after:?}");
    assert!(after.0 <= before.0 + SLACK_KIB);
    await_eq(|| Ok(work(0)?.1 <= before.1), true)
}

#[test]
fn cycles_of_create_exec_and_delete_all_finish_32_at_once_with_statistics_polled() -> Result<()> {
    let bed = Bed::new()?;
    // Half of them share a shim, as a pod's containers do.
    let specs = [bed.spec(IDLE)?, annotated(&bed, IDLE, &[GROUP])?];
    let (next, cycles, is_done) =
        (AtomicUsize::new(0), soak(128, 1000).len(), AtomicBool::new(false));
    let cycle = |number: usize| {
        let task =
            bed.create_with(BERTH, &format!("c{number}"), &specs[number % 2], Io::to_file())?;
        task.start().and_then(|_| task.metrics())?;
        assert_eq!(task.exec("echo ran")?, "ran");
        task.remove()
    };
    let take = || Some(next.fetch_add(1, Ordering::Relaxed)).filter(|&number| number < cycles);
    std::thread::scope(|scope| {
        let poller = scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                bed.poll_metrics()?;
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
    bed.assert_clean()
}

//! How figures are taken.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use berth_integration::{BERTH, Bed, Io, RUNC, Task};
use serde_json::Value;

pub const RUNTIMES: [&str; 2] = [RUNC, BERTH];
pub const ROUNDS: usize = 50;
/// Back to back, operations share one wait for the kernel's grace period, which hides it.
pub const PAUSE: Duration = Duration::from_millis(60);

/// The median of what `measure` gives for each runtime, taking them in turn.
pub fn medians<const N: usize>(
    mut measure: impl FnMut(usize) -> Result<[f64; N]>,
) -> Result<[[f64; 2]; N]> {
    let mut samples = [(); N].map(|()| [Vec::new(), Vec::new()]);
    for _ in 0..ROUNDS {
        for runtime in 0..RUNTIMES.len() {
            sleep(PAUSE);
            for (figure, value) in samples.iter_mut().zip(measure(runtime)?) {
                figure[runtime].push(value);
            }
        }
    }
    Ok(samples.map(|figure| figure.map(median)))
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

pub fn launch<'a>(bed: &'a Bed, runtime: &str, id: &str, spec: &Value) -> Result<Task<'a>> {
    let task = bed.create_with(runtime, id, spec, Io::to_file())?;
    task.start()?;
    Ok(task)
}

/// The milliseconds that Create and Start take for a task, which is then removed.
pub fn time_start(bed: &Bed, runtime: &str, spec: &Value) -> Result<f64> {
    let task = bed.create_with(runtime, "timed", spec, Io::to_file())?;
    let began = Instant::now();
    task.start()?;
    let time = task.created_in + began.elapsed();
    task.remove()?;
    Ok(milliseconds(time))
}

pub fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

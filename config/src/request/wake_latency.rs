//! `berth.wake-latency`.

const MAX_MICROSECONDS: u32 = 1_000_000;

/// Returns microseconds, which is the kernel's unit.
pub(super) fn parse_wake_latency(text: &str) -> Result<u32, String> {
    // The micro sign and the Greek letter look the same.
    let time = humantime::parse_duration(&text.to_lowercase().replace(['µ', 'μ'], "u")).ok();
    let time = time.filter(|time| time.subsec_nanos().is_multiple_of(1000));
    let micros = time.and_then(|time| u32::try_from(time.as_micros()).ok());
    micros
        .filter(|&micros| micros <= MAX_MICROSECONDS)
        .ok_or_else(|| "give 0, or a time from 1us to 1s with its unit, such as 10us".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_needs_its_unit_unless_it_is_zero() {
        let good = ["0", "0us", "10 µs", "10US", "2ms"].map(parse_wake_latency);
        assert_eq!(good, [0, 0, 10, 10, 2000].map(Ok));
        assert!(
            ["10", "500ns", "-1us", "2s", ""].map(parse_wake_latency).iter().all(Result::is_err)
        );
    }
}

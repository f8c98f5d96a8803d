//! Parsers for the values that several subcommands take.

use std::time::{Duration, SystemTime};

use chrono::{DateTime, NaiveDate, NaiveTime};

/// `KEY=VALUE`, where the key may lack `berth.`.
pub fn parse_annotation(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("give KEY=VALUE, such as berth.cores=2")?;
    Ok((
        format!("berth.{}", key.trim().strip_prefix("berth.").unwrap_or(key.trim())),
        value.to_owned(),
    ))
}

pub fn parse_since(text: &str) -> Result<SystemTime, &'static str> {
    let text = text.trim();
    let exact = || DateTime::parse_from_rfc3339(text).ok().map(SystemTime::from);
    let day = || Some(text.parse::<NaiveDate>().ok()?.and_time(NaiveTime::MIN).and_utc().into());
    let unix = || {
        SystemTime::UNIX_EPOCH.checked_add(Duration::try_from_secs_f64(text.parse().ok()?).ok()?)
    };
    // `humantime` reads `M` as months, but whoever types it most likely means minutes.
    let age =
        || SystemTime::now().checked_sub(humantime::parse_duration(&text.to_lowercase()).ok()?);
    (exact().or_else(day).or_else(unix).or_else(age))
        .ok_or("give a time with its zone, such as 2027-01-15T08:00:00Z, or an age such as 10m")
}

pub fn parse_interval(text: &str) -> Result<Duration, &'static str> {
    let seconds = || Duration::try_from_secs_f64(text.trim().parse().ok()?).ok();
    let time = seconds().or_else(|| humantime::parse_duration(&text.to_lowercase()).ok());
    let range = Duration::from_millis(100)..=Duration::from_secs(3600);
    time.filter(|time| range.contains(time)).ok_or("give a time from 100ms to 1h")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_whitespace_around_a_time_is_ignored() {
        berth_fuzz::fuzz(&["2027-01-15T01:00:00+01:00", "1799971200.5", "1h 10m"], |_, text| {
            assert_eq!(parse_since(text).is_ok(), parse_since(&format!(" {text}\n")).is_ok());
        });
    }

    #[test]
    fn since_accepts_timestamps_dates_unix_seconds_and_ages() {
        let midnight = Ok(SystemTime::UNIX_EPOCH + Duration::from_secs(1_799_971_200));
        for text in
            ["2027-01-15T00:00:00Z", "2027-01-15 01:00:00+01:00", "2027-01-15", " 1799971200"]
        {
            assert_eq!(parse_since(text), midnight, "{text}");
        }
        let age = parse_since("1H 30M").unwrap().elapsed().unwrap();
        assert_eq!(age.as_secs() / 60, 90);
        for text in ["", "soon", "2027-01-15T00:00:00", "1e400", "-1", "99999999999999999999d"] {
            assert!(parse_since(text).is_err(), "{text}");
        }
    }
}

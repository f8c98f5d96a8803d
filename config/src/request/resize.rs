//! The keys of `berth resize`, which override a running container's annotations.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::annotations::{KEYS, Request, Scope};
use super::error::RequestError;
use crate::keyword::nearest;

const CORES: &str = "berth.cores";
const CPUSET: &str = "berth.cpuset";
const NEAR: &str = "berth.near";
const RESIZABLE: [&str; 6] = [CORES, CPUSET, "berth.smt", "berth.numa", NEAR, "berth.core-type"];

/// Annotations that a running container has been given. `berth.cores` may be 0.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resize(BTreeMap<String, String>);

impl Resize {
    /// Checks the keys and their values.
    pub fn parse<'a>(
        keys: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> Result<Self, RequestError> {
        let mut resize = Self::default();
        for (key, value) in keys {
            let bad = |problem: String| RequestError::bad_value(key, value, problem);
            // Case matters in the name of an interface.
            let value = if key == NEAR { value.to_owned() } else { value.to_lowercase() };
            if KEYS.contains(&key) && !RESIZABLE.contains(&key) {
                return Err(bad(format!("a resize changes only {}", RESIZABLE.join(", "))));
            } else if !RESIZABLE.contains(&key) {
                return Err(bad(format!("the nearest valid key is {}", nearest(key, RESIZABLE))));
            } else if resize.0.insert(key.to_owned(), value.trim().to_owned()).is_some() {
                return Err(bad("the key is given twice".to_owned()));
            }
        }
        if resize.0.contains_key(CORES) && resize.0.contains_key(CPUSET) {
            return Err(RequestError::BothReservations);
        }
        let request = resize.apply(Request::default())?;
        match request.key_that_needs_a_reservation().filter(|_| resize.is_to_pool()) {
            Some(key) => Err(RequestError::NoReservation(key)),
            None => Ok(resize),
        }
    }

    /// Whether it has no key.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether it has `berth.near`.
    pub fn has_near(&self) -> bool {
        self.0.contains_key(NEAR)
    }

    /// Whether it has `berth.cores=0`.
    pub fn is_to_pool(&self) -> bool {
        self.0.get(CORES).is_some_and(|count| count.parse() == Ok(0_u32))
    }

    /// These keys, overridden by those of a `later` resize.
    pub fn then(&self, later: &Self) -> Self {
        let is_count = |key: &str| [CORES, CPUSET].contains(&key);
        let has_count = later.0.keys().any(|key| is_count(key));
        let mut keys = self.0.clone();
        keys.retain(|key, _| !(later.is_to_pool() || (has_count && is_count(key))));
        keys.extend(later.0.clone());
        Self(keys)
    }

    /// The container's `request` with these keys in place of its own.
    pub fn apply(&self, mut request: Request) -> Result<Request, RequestError> {
        if self.is_to_pool() {
            request = Request::default();
        }
        for (key, value) in &self.0 {
            if key == CORES && self.is_to_pool() {
                continue;
            }
            let given = Request::parse([(key.as_str(), value.as_str())], Scope::Alone)?;
            match key.as_str() {
                "berth.smt" => request.smt = given.smt,
                "berth.numa" => request.numa = given.numa,
                NEAR => request.near = given.near,
                "berth.core-type" => request.core_type = given.core_type,
                _ => request.reservation = given.reservation,
            }
        }
        Ok(request)
    }
}

impl fmt::Display for Resize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = |(key, value): (&String, _)| format!("{}={value}", key.replace("berth.", ""));
        f.write_str(&Vec::from_iter(self.0.iter().map(key)).join(" "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(words: &str) -> Result<Resize, String> {
        let keys = words.split(' ').filter_map(|word| word.split_once('='));
        let keys = Vec::from_iter(keys.map(|(key, value)| (format!("berth.{key}"), value)));
        Resize::parse(keys.iter().map(|(key, value)| (&**key, *value))).map_err(|it| it.to_string())
    }

    #[test]
    fn a_later_resize_keeps_the_keys_that_it_does_not_name() {
        let after = |steps: &[&str]| {
            let steps = steps.iter().map(|words| parse(words).unwrap());
            steps.fold(Resize::default(), |all, step| all.then(&step)).to_string()
        };
        assert_eq!(after(&["cores=2 smt=OFF", "cpuset=4"]), "cpuset=4 smt=off");
        assert_eq!(after(&["cpuset=4", "numa=1"]), "cpuset=4 numa=1");
        assert_eq!(after(&["cores=2 smt=off", "cores=0", "cores=1"]), "cores=1");
    }

    #[test]
    fn an_error_names_the_key_and_the_fix() {
        for (words, fix) in [
            ("core=1", "the nearest valid key is berth.cores"),
            ("hold=a", "a resize changes only berth.cores"),
            ("cores=1 cpuset=1", "both set"),
            ("cores=0 cpuset=1", "both set"),
            ("cores=1 cores=2", "given twice"),
            ("cores=-1", "whole number"),
            ("cores=0 smt=off", "berth.smt applies to reserved CPUs"),
        ] {
            let error = parse(words).unwrap_err();
            assert!(error.contains(fix), "{error}");
        }
    }
}

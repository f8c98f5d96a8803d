//! A spec's ordered device rules, reduced to a default and its exceptions.

use std::fmt;

use oci_spec::runtime::{LinuxDeviceCgroup, LinuxDeviceType};

use crate::error::Error;

/// Access bits, as a cgroup v2 device program is given them.
const ACCESS: [(char, u8); 3] = [('r', 2), ('w', 4), ('m', 1)];
pub const ALL_ACCESS: u8 = 7;
const MKNOD: u8 = 1;

/// What every container may use, after its own rules: null, zero, full, random, urandom, tty,
/// ptmx, the terminals, and tun. These are the devices that runc allows (`specconv.AllowedDevices`).
const DEFAULT_DEVICES: [(u32, Option<u32>); 9] = [
    (1, Some(3)),
    (1, Some(5)),
    (1, Some(7)),
    (1, Some(8)),
    (1, Some(9)),
    (5, Some(0)),
    (5, Some(2)),
    (136, None),
    (10, Some(200)),
];

/// Devices of one type; `None` stands for any number.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rule {
    pub block: bool,
    pub major: Option<u32>,
    pub minor: Option<u32>,
    pub access: u8,
}

/// Which devices a container may use.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct DevicePolicy {
    pub(crate) allow_by_default: bool,
    pub(crate) exceptions: Vec<Rule>,
}

impl DevicePolicy {
    /// Starts from "deny all", and gives each rule the meaning it has on cgroup v1.
    pub fn new(rules: &[LinuxDeviceCgroup]) -> Result<Self, Error> {
        let mut policy = Self::default();
        for rule in rules {
            let invalid =
                |problem| Error::InvalidResources(format!("device rule {rule:?} {problem}"));
            let block = match rule.typ() {
                None | Some(LinuxDeviceType::A) => {
                    policy = Self { allow_by_default: rule.allow(), exceptions: Vec::new() };
                    continue;
                }
                Some(LinuxDeviceType::B) => true,
                Some(LinuxDeviceType::C | LinuxDeviceType::U) => false,
                Some(LinuxDeviceType::P) => return Err(invalid("names a FIFO")),
            };
            let number = |number: Option<i64>| match number {
                None | Some(-1) => Ok(None),
                Some(number @ 0..=0x7fff_ffff) => Ok(Some(number as u32)),
                Some(_) => Err(invalid("has a number out of range")),
            };
            let letters = rule.access().as_deref().ok_or_else(|| invalid("needs r, w or m"))?;
            let bits = ACCESS.iter().filter(|(letter, _)| letters.contains(*letter));
            let access = bits.fold(0, |all, (_, bit)| all | bit);
            if letters.contains(|letter| !"rwm".contains(letter)) {
                log::warn!(
                    "ignoring all but r, w and m in the device access {letters:?}, as runc does"
                );
            }
            let (major, minor) = (number(rule.major())?, number(rule.minor())?);
            policy.add(rule.allow(), Rule { block, major, minor, access })?;
        }
        for block in [false, true] {
            policy.add(true, Rule { block, major: None, minor: None, access: MKNOD })?;
        }
        for (major, minor) in DEFAULT_DEVICES {
            policy
                .add(true, Rule { block: false, major: Some(major), minor, access: ALL_ACCESS })?;
        }
        Ok(policy)
    }

    fn add(&mut self, allow: bool, rule: Rule) -> Result<(), Error> {
        if allow != self.allow_by_default && rule.access != 0 {
            match self.exceptions.iter_mut().find(|known| known.same_devices(&rule)) {
                Some(known) => known.access |= rule.access,
                None => self.exceptions.push(rule),
            }
            return Ok(());
        }
        for known in &mut self.exceptions {
            if known.same_devices(&rule) {
                known.access &= !rule.access;
            } else if known.covers(&rule) && known.access & rule.access != 0 {
                // The kernel would accept the rule and go on applying the wider one.
                let problem = format!("device rule {rule} cannot make a hole in {known}");
                return Err(Error::InvalidResources(problem));
            }
        }
        self.exceptions.retain(|known| known.access != 0);
        Ok(())
    }
}

impl Rule {
    /// Its access, such as `rw`.
    pub fn letters(&self) -> String {
        ACCESS.iter().filter(|(_, bit)| self.access & bit != 0).map(|(letter, _)| letter).collect()
    }

    fn same_devices(&self, other: &Self) -> bool {
        (self.block, self.major, self.minor) == (other.block, other.major, other.minor)
    }

    fn covers(&self, other: &Self) -> bool {
        self.block == other.block
            && (self.major.is_none() || self.major == other.major)
            && (self.minor.is_none() || self.minor == other.minor)
    }
}

/// As v1's `devices.allow` takes it: `c 1:* rw`.
impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let number = |number: Option<u32>| number.map_or_else(|| "*".to_owned(), |n| n.to_string());
        let access = self.letters();
        let kind = if self.block { 'b' } else { 'c' };
        write!(f, "{kind} {}:{} {access}", number(self.major), number(self.minor))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn policy(rules: &str) -> Result<DevicePolicy, Error> {
        DevicePolicy::new(&serde_json::from_str::<Vec<_>>(rules).unwrap())
    }

    #[test]
    fn fuzz_no_rules_that_are_accepted_take_the_null_device_away() {
        let samples = [
            r#"[{"allow":true},{"allow":false,"type":"c","major":1,"minor":3,"access":"rw"}]"#,
            r#"[{"allow":true,"type":"c","major":1,"access":"r"},{"allow":false,"type":"b","access":"m"}]"#,
        ];
        let null = Rule { block: false, major: Some(1), minor: Some(3), access: ALL_ACCESS };
        berth_fuzz::fuzz(&samples, |_, text| {
            let Ok(Ok(policy)) =
                serde_json::from_str::<Vec<_>>(text).map(|it| DevicePolicy::new(&it))
            else {
                return;
            };
            let named = policy.exceptions.iter().filter(|rule| rule.covers(&null));
            let excepted = named.fold(0, |bits, rule| bits | rule.access);
            assert_eq!(excepted, if policy.allow_by_default { 0 } else { ALL_ACCESS });
        });
    }

    #[test]
    fn without_rules_only_the_standard_devices_are_allowed() {
        let policy = policy("[]").unwrap();
        assert!(!policy.allow_by_default);
        let rules: Vec<_> = policy.exceptions.iter().map(Rule::to_string).collect();
        assert_eq!(rules[..3], ["c *:* m", "b *:* m", "c 1:3 rwm"]);
        assert_eq!(rules.len(), 11);
    }

    #[test]
    fn later_rules_override_earlier_ones() {
        let all = policy(r#"[{"allow":false,"access":"rwm"},{"allow":true,"access":"rwm"}]"#);
        assert_eq!(all.unwrap(), DevicePolicy { allow_by_default: true, exceptions: Vec::new() });
        let narrowed = policy(
            r#"[{"allow":true,"type":"b","major":8,"minor":0,"access":"rw"},
                {"allow":false,"type":"b","major":8,"minor":0,"access":"w"}]"#,
        );
        assert_eq!(narrowed.unwrap().exceptions[0].to_string(), "b 8:0 r");
    }

    #[test]
    fn a_denial_that_the_kernel_would_ignore_is_refused() {
        let refused = policy(
            r#"[{"allow":true,"type":"b","major":8,"access":"rw"},
                {"allow":false,"type":"b","major":8,"minor":1,"access":"w"}]"#,
        );
        assert!(
            refused.unwrap_err().to_string().contains("b 8:1 w cannot make a hole in b 8:* rw")
        );
    }
}

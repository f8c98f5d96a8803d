//! `berth.near`: the device on whose NUMA node a reservation's CPUs should be.

use std::fmt;

/// `IFNAMSIZ`, without the terminator.
const MAX_INTERFACE_BYTES: usize = 15;

/// The value of `berth.near`. A name is safe to use as one component of a path.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Near {
    /// The devices in the container's spec.
    Devices,
    /// A network interface of the host.
    Interface(String),
    /// A PCI function, as sysfs names it: `0000:3b:00.0`.
    Pci(String),
}

impl Near {
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        // The rules of `dev_valid_name` in net/core/dev.c, and only printable ASCII.
        let is_interface = (1..=MAX_INTERFACE_BYTES).contains(&text.len())
            && ![".", ".."].contains(&text)
            && text.chars().all(|c| c.is_ascii_graphic() && c != '/' && c != ':');
        match pci_address(text) {
            Some(address) => Ok(Self::Pci(address)),
            None if text.eq_ignore_ascii_case("devices") => Ok(Self::Devices),
            None if is_interface => Ok(Self::Interface(text.to_owned())),
            None => {
                Err("give devices, a network interface, or a PCI address such as 0000:3b:00.0"
                    .into())
            }
        }
    }
}

/// lspci leaves out a domain of 0, and nvidia-smi gives it eight digits.
fn pci_address(text: &str) -> Option<String> {
    let number = |digits: &str, limit| {
        let is_plain = digits.bytes().all(|digit| digit.is_ascii_hexdigit());
        u32::from_str_radix(digits, 16).ok().filter(|&number| is_plain && number <= limit)
    };
    let (rest, function) = text.split_once('.')?;
    let (rest, slot) = rest.rsplit_once(':')?;
    let (domain, bus) = rest.split_once(':').unwrap_or(("0", rest));
    let (domain, bus) = (number(domain, u32::MAX)?, number(bus, 0xff)?);
    Some(format!("{domain:04x}:{bus:02x}:{:02x}.{}", number(slot, 0x1f)?, number(function, 7)?))
}

impl fmt::Display for Near {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Devices => f.write_str("devices"),
            Self::Interface(name) | Self::Pci(name) => f.write_str(name),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pci_address_is_taken_as_any_tool_prints_it() {
        for text in ["0000:3b:00.1", "3b:00.1", "00000000:3B:00.1"] {
            assert_eq!(Near::parse(text), Ok(Near::Pci("0000:3b:00.1".into())));
        }
        assert_eq!(Near::parse("enP2s0.100"), Ok(Near::Interface("enP2s0.100".into())));
    }

    #[test]
    fn fuzz_a_name_is_one_component_of_a_path() {
        berth_fuzz::fuzz(&["eth0", "0000:3b:00.0", "../lo", "Devices"], |_, text| {
            if let Ok(name) = Near::parse(text).map(|near| near.to_string()) {
                assert!(!name.contains(['/', '\0']) && !["", ".", ".."].contains(&&*name));
                assert_eq!(Near::parse(&name), Near::parse(text));
            }
        });
    }
}

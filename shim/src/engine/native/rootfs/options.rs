//! A mount's options, sorted by which system call takes them.

use anyhow::{Result, bail};
use libc::{
    MOUNT_ATTR__ATIME as ATIME, MOUNT_ATTR_NOATIME as NOATIME, MOUNT_ATTR_NODEV as NODEV,
    MOUNT_ATTR_NODIRATIME as NODIRATIME, MOUNT_ATTR_NOEXEC as NOEXEC, MOUNT_ATTR_NOSUID as NOSUID,
    MOUNT_ATTR_NOSYMFOLLOW as NOSYMFOLLOW, MOUNT_ATTR_RDONLY as RDONLY,
    MOUNT_ATTR_STRICTATIME as STRICTATIME,
};
use oci_spec::runtime::{Linux, Mount};
use rustix::mount::MountPropagationFlags as Propagation;

use crate::sys::MountAttr;

/// Options of the mount itself: the name, the bits that it decides, and their new value. With an
/// `r` in front, each applies to the mounts below as well.
const ATTRIBUTES: [(&str, u64, u64); 18] = [
    ("ro", RDONLY, RDONLY),
    ("rw", RDONLY, 0),
    ("nosuid", NOSUID, NOSUID),
    ("suid", NOSUID, 0),
    ("nodev", NODEV, NODEV),
    ("dev", NODEV, 0),
    ("noexec", NOEXEC, NOEXEC),
    ("exec", NOEXEC, 0),
    ("nosymfollow", NOSYMFOLLOW, NOSYMFOLLOW),
    ("symfollow", NOSYMFOLLOW, 0),
    ("nodiratime", NODIRATIME, NODIRATIME),
    ("diratime", NODIRATIME, 0),
    ("noatime", ATIME, NOATIME),
    ("strictatime", ATIME, STRICTATIME),
    // The rest leave the kernel's default, which is relatime.
    ("relatime", ATIME, 0),
    ("norelatime", ATIME, 0),
    ("atime", ATIME, 0),
    ("nostrictatime", ATIME, 0),
];

const PROPAGATIONS: [(&str, Propagation); 4] = [
    ("private", Propagation::PRIVATE),
    ("slave", Propagation::DOWNSTREAM),
    ("shared", Propagation::SHARED),
    ("unbindable", Propagation::UNBINDABLE),
];

/// Options that only restate a default, or that govern the kernel's logging.
const WITHOUT_EFFECT: [&str; 7] =
    ["defaults", "async", "nolazytime", "nomand", "noiversion", "silent", "loud"];

/// The parsed options of one mount.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct MountOptions {
    pub bind: bool,
    pub bind_submounts: bool,
    pub attributes: MountAttr,
    pub recursive_attributes: MountAttr,
    pub propagation: Vec<Propagation>,
    /// For the filesystem: `key=value` or a flag.
    pub data: Vec<String>,
}

impl MountOptions {
    pub fn parse(mount: &Mount) -> Result<Self> {
        let mut options = Self { bind: mount.typ().as_deref() == Some("bind"), ..Self::default() };
        let place = mount.destination();
        for option in mount.options().iter().flatten().map(String::as_str) {
            let attribute = |name: &str| ATTRIBUTES.iter().find(|(known, ..)| *known == name);
            if let Some(&(_, bits, value)) = attribute(option) {
                decide(&mut options.attributes, bits, value);
            } else if let Some(&(_, bits, value)) = option.strip_prefix('r').and_then(attribute) {
                decide(&mut options.recursive_attributes, bits, value);
            } else if let Some(flags) = propagation(option) {
                options.propagation.push(flags);
            } else if matches!(option, "bind" | "rbind") {
                options.bind = true;
                options.bind_submounts |= option == "rbind";
            } else if !WITHOUT_EFFECT.contains(&option) && !option.is_empty() {
                options.data.push(option.to_owned());
            }
        }
        let has_source = mount.source().as_ref().is_some_and(|path| !path.as_os_str().is_empty());
        match options.data.first() {
            Some(option) if options.bind => {
                bail!("bind mount {place:?} cannot take option {option:?}")
            }
            _ if options.bind && !has_source => bail!("bind mount {place:?} has no source"),
            _ => Ok(options),
        }
    }

    /// Every option that is not simply passed to the filesystem.
    pub fn known() -> impl Iterator<Item = String> {
        let attributes = ATTRIBUTES.iter().map(|(name, ..)| *name);
        let recursive = attributes.chain(PROPAGATIONS.map(|(name, _)| name)).chain(["bind"]);
        let both = recursive.flat_map(|name| [name.to_owned(), format!("r{name}")]);
        both.chain(WITHOUT_EFFECT.map(str::to_owned))
    }

    pub fn is_read_only(&self) -> bool {
        self.attributes.set & RDONLY != 0
    }

    /// Leaves `ro` out, and says whether it was there.
    pub fn take_read_only(&mut self) -> bool {
        let was_set = self.is_read_only();
        if was_set {
            self.attributes.set &= !RDONLY;
            self.attributes.clear &= !RDONLY;
        }
        was_set
    }
}

/// The kernel clears, then sets.
fn decide(attributes: &mut MountAttr, bits: u64, value: u64) {
    attributes.clear |= bits;
    attributes.set = attributes.set & !bits | value;
}

fn propagation(option: &str) -> Option<Propagation> {
    let find =
        |name: &str| PROPAGATIONS.iter().find(|(known, _)| *known == name).map(|entry| entry.1);
    find(option).or_else(|| Some(find(option.strip_prefix('r')?)? | Propagation::REC))
}

pub fn root_propagation(linux: &Linux) -> Result<Option<Propagation>> {
    match linux.rootfs_propagation().as_deref().unwrap_or_default() {
        "" => Ok(None),
        name => match propagation(name) {
            None => bail!("linux.rootfsPropagation {name:?} is not a propagation mode"),
            flags => Ok(flags),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mount(options: &[&str]) -> Mount {
        let json = serde_json::json!({"destination": "/a", "source": "/b", "options": options});
        serde_json::from_value(json).unwrap()
    }

    #[test]
    fn fuzz_a_mount_is_read_only_if_that_is_the_last_word_on_it() {
        crate::fuzz::fuzz(&["rbind,ro,rprivate,rw", "rw,rnosuid,mode=755,rro,ro"], |_, text| {
            let words = Vec::from_iter(text.split(','));
            let last = words.iter().rfind(|word| ["ro", "rw"].contains(word));
            if let Ok(options) = MountOptions::parse(&mount(&words)) {
                assert_eq!(options.is_read_only(), last == Some(&"ro"));
            }
        });
    }

    #[test]
    fn the_last_of_two_opposed_options_wins() {
        let options =
            MountOptions::parse(&mount(&["ro", "noatime", "rw", "strictatime", "size=1m"]));
        let options = options.unwrap();
        assert_eq!(
            (options.attributes.set, options.attributes.clear),
            (STRICTATIME, RDONLY | ATIME)
        );
        assert_eq!(options.data, ["size=1m"]);
    }

    #[test]
    fn a_leading_r_makes_an_option_recursive() {
        let options = MountOptions::parse(&mount(&["rbind", "rro", "relatime", "rslave"])).unwrap();
        assert!(options.bind_submounts && !options.is_read_only());
        assert_eq!(options.recursive_attributes.set, RDONLY);
        assert_eq!(options.propagation, [Propagation::DOWNSTREAM | Propagation::REC]);
    }

    #[test]
    fn an_option_that_would_have_no_effect_is_refused() {
        assert!(MountOptions::parse(&mount(&["bind", "size=1m"])).is_err());
    }
}

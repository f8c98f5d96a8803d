//! Parsing a mount's options by the system call that takes them. See runc's `parseMountOptions`.

use anyhow::{Result, bail};
use berth_sys::mount::MountAttr;
use libc::{
    MOUNT_ATTR__ATIME, MOUNT_ATTR_NOATIME, MOUNT_ATTR_NODEV, MOUNT_ATTR_NODIRATIME,
    MOUNT_ATTR_NOEXEC, MOUNT_ATTR_NOSUID, MOUNT_ATTR_NOSYMFOLLOW, MOUNT_ATTR_RDONLY,
    MOUNT_ATTR_RELATIME, MOUNT_ATTR_STRICTATIME, MS_BIND, MS_DIRSYNC, MS_I_VERSION, MS_LAZYTIME,
    MS_MANDLOCK, MS_NOATIME, MS_NODEV, MS_NODIRATIME, MS_NOEXEC, MS_NOSUID, MS_NOSYMFOLLOW,
    MS_RDONLY, MS_REC, MS_RELATIME, MS_SILENT, MS_STRICTATIME, MS_SYNCHRONOUS,
};
use oci_spec::runtime::{Linux, Mount};
use rustix::mount::MountPropagationFlags as Propagation;

use crate::validate::first_true;

/// Flags as mount(2) takes them.
pub type Flags = libc::c_ulong;

/// The flags of a mount: the option that sets each, the one that clears it, and its bit for
/// mount_setattr(2). With an `r` in front, an option applies to the mounts below as well.
const MOUNT_FLAGS: [(&str, &str, Flags, u64); 9] = [
    ("ro", "rw", MS_RDONLY, MOUNT_ATTR_RDONLY),
    ("nosuid", "suid", MS_NOSUID, MOUNT_ATTR_NOSUID),
    ("nodev", "dev", MS_NODEV, MOUNT_ATTR_NODEV),
    ("noexec", "exec", MS_NOEXEC, MOUNT_ATTR_NOEXEC),
    ("nosymfollow", "symfollow", MS_NOSYMFOLLOW, MOUNT_ATTR_NOSYMFOLLOW),
    ("nodiratime", "diratime", MS_NODIRATIME, MOUNT_ATTR_NODIRATIME),
    ("noatime", "atime", MS_NOATIME, MOUNT_ATTR_NOATIME),
    ("relatime", "norelatime", MS_RELATIME, MOUNT_ATTR_RELATIME),
    ("strictatime", "nostrictatime", MS_STRICTATIME, MOUNT_ATTR_STRICTATIME),
];
pub const ATIME_FLAGS: Flags = MS_NODIRATIME | MS_NOATIME | MS_RELATIME | MS_STRICTATIME;

/// The other flags of mount(2). Those of a superblock have no effect on a bind mount.
const OTHER_FLAGS: [(&str, &str, Flags); 8] = [
    ("bind", "", MS_BIND),
    ("rbind", "", MS_BIND | MS_REC),
    ("sync", "async", MS_SYNCHRONOUS),
    ("dirsync", "", MS_DIRSYNC),
    ("lazytime", "nolazytime", MS_LAZYTIME),
    ("mand", "nomand", MS_MANDLOCK),
    ("iversion", "noiversion", MS_I_VERSION),
    ("silent", "loud", MS_SILENT),
];

const PROPAGATIONS: [(&str, Propagation); 4] = [
    ("private", Propagation::PRIVATE),
    ("slave", Propagation::DOWNSTREAM),
    ("shared", Propagation::SHARED),
    ("unbindable", Propagation::UNBINDABLE),
];

/// Which mounts of a bind mount are idmapped.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Idmap {
    /// `idmap`, or mappings without an option: only the top one, even with `rbind`.
    Top,
    /// `ridmap`.
    Recursive,
}

/// The parsed options of one mount.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct MountOptions {
    pub flags: Flags,
    /// The flags that an option turned off.
    pub cleared: Flags,
    pub recursive_attributes: MountAttr,
    pub propagation: Vec<Propagation>,
    pub idmap: Option<Idmap>,
    /// For the filesystem: `key=value` or a flag.
    pub data: Vec<String>,
}

impl MountOptions {
    pub fn parse(mount: &Mount) -> Result<Self> {
        let flags = if mount.typ().as_deref() == Some("bind") { MS_BIND } else { 0 };
        let has_mappings = mount.uid_mappings().is_some() || mount.gid_mappings().is_some();
        let idmap = has_mappings.then_some(Idmap::Top);
        let mut options = Self { flags, idmap, ..Self::default() };
        let names = mount.options().iter().flatten().map(String::as_str);
        names.filter(|name| !["", "defaults"].contains(name)).for_each(|name| options.add(name));
        let destination = mount.destination();
        match options.data.first() {
            Some(option) if options.is_bind() => {
                bail!("bind mount {destination:?} cannot take option {option:?}")
            }
            // runc would bind-mount the bundle itself (`createLibcontainerMount`).
            _ if options.is_bind() && mount.source().is_none() => {
                bail!("bind mount {destination:?} has no source")
            }
            _ if !options.is_bind() && options.idmap.is_some() => {
                bail!("mount {destination:?} cannot be idmapped, since it is not a bind mount")
            }
            _ => Ok(options),
        }
    }

    fn add(&mut self, option: &str) {
        let matches = |name, on, off| (name == on || name == off).then_some(name == on);
        let recursive = option.strip_prefix('r').unwrap_or_default();
        let flag = all_flags().find_map(|(on, off, flag)| Some((matches(option, on, off)?, flag)));
        let mut attributes = MOUNT_FLAGS.into_iter();
        let attribute =
            attributes.find_map(|(on, off, _, bit)| Some((matches(recursive, on, off)?, bit)));
        if let Some((is_on, flag)) = flag {
            set_or_clear(&mut self.flags, &mut self.cleared, flag, is_on);
        } else if let Some((is_on, bit)) = attribute {
            let MountAttr { set, clear, .. } = &mut self.recursive_attributes;
            set_or_clear(set, clear, bit, is_on);
            // The three atime modes are values of one field, which mount_setattr(2) requires to be
            // cleared as a whole.
            if bit & !MOUNT_ATTR__ATIME == 0 {
                *clear |= MOUNT_ATTR__ATIME;
            }
        } else if let Some(flags) = propagation(option) {
            self.propagation.push(flags);
        } else if option == "idmap" {
            self.idmap = Some(Idmap::Top);
        } else if option == "ridmap" {
            self.idmap = Some(Idmap::Recursive);
        } else {
            self.data.push(option.to_owned());
        }
    }

    /// Every option that is not simply passed to the filesystem.
    pub fn known_options() -> impl Iterator<Item = String> {
        let recursive = MOUNT_FLAGS.into_iter().flat_map(|(on, off, ..)| [on, off]);
        let propagations = PROPAGATIONS.map(|(name, _)| name);
        let recursive = recursive.chain(propagations).map(|name| format!("r{name}"));
        let plain = all_flags().flat_map(|(on, off, _)| [on, off]).filter(|name| !name.is_empty());
        let others = ["defaults", "idmap", "ridmap"];
        plain.chain(propagations).chain(others).map(str::to_owned).chain(recursive)
    }

    /// The options of `mount` that have no effect on it.
    pub fn ignored_options(&self, mount: &Mount) -> Option<&'static str> {
        let is_cgroup = mount.typ().as_deref() == Some("cgroup");
        first_true([
            (
                "recursive options, which runc applies only to a bind mount",
                !self.is_bind() && self.recursive_attributes != MountAttr::default(),
            ),
            (
                "filesystem options, since the host's cgroup mounts keep their own",
                is_cgroup && !self.data.is_empty(),
            ),
        ])
    }

    pub fn is_bind(&self) -> bool {
        self.flags & MS_BIND != 0
    }

    pub fn is_read_only(&self) -> bool {
        self.flags & MS_RDONLY != 0
    }
}

/// The mount_setattr(2) equivalent of mount(2) with `MS_REMOUNT | MS_BIND | flags`. That resets the
/// flags that are not given, but keeps the atime flags if none of them is given.
pub fn remount_attributes(flags: Flags) -> MountAttr {
    let kept = if flags & ATIME_FLAGS == 0 { ATIME_FLAGS } else { 0 };
    // strictatime overrides noatime (mount(2)).
    let flags = if flags & MS_STRICTATIME != 0 { flags & !MS_NOATIME } else { flags };
    let bits = |wanted: Flags| {
        let selected = MOUNT_FLAGS.into_iter().filter(|(.., flag, _)| flag & wanted != 0);
        selected.fold(0, |all, (.., bit)| all | bit)
    };
    let clear = bits(!kept) | if kept == 0 { MOUNT_ATTR__ATIME } else { 0 };
    MountAttr { set: bits(flags), clear, ..MountAttr::default() }
}

fn all_flags() -> impl Iterator<Item = (&'static str, &'static str, Flags)> {
    MOUNT_FLAGS.into_iter().map(|(on, off, flag, _)| (on, off, flag)).chain(OTHER_FLAGS)
}

/// Of two opposed options, the later one wins.
fn set_or_clear(set: &mut u64, cleared: &mut u64, bits: u64, is_on: bool) {
    let (add_to, remove_from) = if is_on { (set, cleared) } else { (cleared, set) };
    *add_to |= bits;
    *remove_from &= !bits;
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
    fn fuzz_the_last_of_ro_and_rw_wins() {
        berth_fuzz::fuzz(&["rbind,ro,rprivate,rw", "rw,rnosuid,mode=755,rro,ro"], |_, text| {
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
        assert_eq!((options.flags, options.cleared), (MS_NOATIME | MS_STRICTATIME, MS_RDONLY));
        assert_eq!(remount_attributes(options.flags).set, MOUNT_ATTR_STRICTATIME);
        assert_eq!(options.data, ["size=1m"]);
    }

    #[test]
    fn a_leading_r_makes_an_option_recursive() {
        let options = MountOptions::parse(&mount(&["rbind", "rro", "relatime", "rslave"])).unwrap();
        assert!(options.flags & MS_REC != 0 && !options.is_read_only());
        assert_eq!(options.recursive_attributes.set, MOUNT_ATTR_RDONLY);
        assert_eq!(options.propagation, [Propagation::DOWNSTREAM | Propagation::REC]);
    }

    #[test]
    fn a_filesystem_option_on_a_bind_mount_is_refused() {
        assert!(MountOptions::parse(&mount(&["bind", "size=1m"])).is_err());
    }
}

//! The runtime options that an engine sends, whichever message type carries them.

use anyhow::{Context, Result};
use berth_config::{Quoted, Source};
use containerd_shim_protos::protobuf::well_known_types::any::Any;
use containerd_shim_protos::protobuf::well_known_types::empty::Empty;
use containerd_shim_protos::protobuf::{Message, UnknownValueRef};
use containerd_shim_protos::shim::oci::{CheckpointOptions, Options as RuncOptions};
use serde::{Deserialize, Serialize};
use toml::de::DeValue;

/// Options that containerd knows and berth has no use for, in lower case. The cgroup driver is read
/// from each spec's path, runc ignores `CriuPath`, and the rest are containerd's own.
const UNUSED: [&str; 7] = [
    "systemdcgroup",
    "criupath",
    "taskapiaddress",
    "taskapiversion",
    "typeurl",
    "configpath",
    "configbody",
];

/// The options that bear on berth.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Options {
    pub settings: Source,
    pub binary_name: String,
    pub shim_cgroup: String,
    pub no_pivot_root: bool,
    pub no_new_keyring: bool,
    /// The OCI runtime's state directory.
    pub root: String,
    /// The owner of a process's pipes.
    pub io_uid: u32,
    pub io_gid: u32,
    pub criu_image_path: String,
    pub criu_work_path: String,
}

/// Where and how to write a checkpoint.
#[derive(Debug, Serialize, Deserialize)]
pub struct Checkpoint {
    pub path: String,
    /// The task ends with it.
    pub exit: bool,
    /// Options for the runtime's `checkpoint` command.
    pub flags: Vec<String>,
}

impl Options {
    /// A type that berth does not know is meant for some other runtime, and yields the defaults.
    pub fn decode(any: &Any) -> Result<Self> {
        let context = || format!("decode runtime options of type {:?}", any.type_url);
        match any.type_url.rsplit('/').next().unwrap_or_default() {
            "containerd.runc.v1.Options" => {
                let runc = RuncOptions::parse_from_bytes(&any.value).with_context(context)?;
                Ok(Self {
                    binary_name: runc.binary_name,
                    shim_cgroup: runc.shim_cgroup,
                    no_pivot_root: runc.no_pivot_root,
                    no_new_keyring: runc.no_new_keyring,
                    root: runc.root,
                    io_uid: runc.io_uid,
                    io_gid: runc.io_gid,
                    criu_image_path: runc.criu_image_path,
                    criu_work_path: runc.criu_work_path,
                    settings: Source::default(),
                })
            }
            "runtimeoptions.v1.Options" | "cri.runtimeoptions.v1.Options" => {
                // containerd-shim-protos lacks this type: 2 is config_path and 3 is config_body.
                let message = Empty::parse_from_bytes(&any.value).with_context(context)?;
                let field = |number| match message.unknown_fields().get(number) {
                    Some(UnknownValueRef::LengthDelimited(bytes)) => bytes.to_vec(),
                    _ => Vec::new(),
                };
                let path = String::from_utf8(field(2)).with_context(context)?;
                Self::from_generic(Source { path, body: field(3) })
            }
            other => {
                if !other.is_empty() {
                    log::debug!("runtime options of type {other} are not for berth");
                }
                Ok(Self::default())
            }
        }
    }

    fn from_generic(settings: Source) -> Result<Self> {
        let mut options = Self::default();
        for (key, value) in settings.other_options() {
            let name = Quoted::new(&key);
            if !options.set(&key, &value).with_context(|| format!("runtime option {name}"))? {
                log::warn!("ignoring unknown runtime option {name}");
            }
        }
        Ok(Self { settings, ..options })
    }

    /// Sets one of runc's options, and returns whether it is one. containerd matches the names of
    /// its Go fields in any letter case.
    fn set(&mut self, key: &str, value: &DeValue<'_>) -> Result<bool> {
        let text = || value.as_str().map(str::to_owned).context("it must be a string");
        let switch = || value.as_bool().context("it must be true or false");
        let id = || {
            let id = value.as_integer().map(|it| u32::from_str_radix(it.as_str(), it.radix()));
            id.and_then(Result::ok).context("it must be a number from 0 to 4294967295")
        };
        match key.to_ascii_lowercase().as_str() {
            "binaryname" => self.binary_name = text()?,
            "shimcgroup" => self.shim_cgroup = text()?,
            "nopivotroot" => self.no_pivot_root = switch()?,
            "nonewkeyring" => self.no_new_keyring = switch()?,
            "root" => self.root = text()?,
            "iouid" => self.io_uid = id()?,
            "iogid" => self.io_gid = id()?,
            "criuimagepath" => self.criu_image_path = text()?,
            "criuworkpath" => self.criu_work_path = text()?,
            other => return Ok(UNUSED.contains(&other)),
        }
        Ok(true)
    }
}

/// A checkpoint into `path`, with runc's options for one.
pub fn checkpoint(path: String, any: &Any) -> Result<Checkpoint> {
    let options =
        CheckpointOptions::parse_from_bytes(&any.value).context("decode the checkpoint options")?;
    let switches = [
        ("--tcp-established", options.open_tcp),
        ("--ext-unix-sk", options.external_unix_sockets),
        ("--shell-job", options.terminal),
        ("--file-locks", options.file_locks),
    ];
    let values =
        [("work-path", &options.work_path), ("manage-cgroups-mode", &options.cgroups_mode)];
    let values =
        values.into_iter().chain(options.empty_namespaces.iter().map(|name| ("empty-ns", name)));
    let values = values
        .filter(|(_, value)| !value.is_empty())
        .map(|(name, value)| format!("--{name}={value}"));
    let switches =
        switches.into_iter().filter(|(_, is_on)| *is_on).map(|(name, _)| name.to_owned());
    Ok(Checkpoint { path, exit: options.exit, flags: switches.chain(values).collect() })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(type_url: &str, value: &[u8]) -> Result<Options> {
        Options::decode(&Any { type_url: type_url.into(), value: value.into(), ..Any::default() })
    }

    #[test]
    fn fuzz_the_settings_are_no_more_than_the_message_holds() {
        crate::fuzz::fuzz(&["\x0a\x01t\x12\x02/p\x1a\x01b", "\x32\x04crun"], |bytes, _| {
            let Source { path, body } =
                decode("runtimeoptions.v1.Options", bytes).unwrap_or_default().settings;
            assert!(path.len() + body.len() <= bytes.len());
        });
    }

    #[test]
    fn generic_options_carry_the_settings() {
        let options = decode("runtimeoptions.v1.Options", b"\x0a\x01t\x12\x02/p\x1a\x01b").unwrap();
        assert_eq!(options.settings, Source { path: "/p".into(), body: b"b".into() });
    }

    fn decode_body(body: &str) -> Result<Options> {
        let mut message = Empty::new();
        message.mut_unknown_fields().add_length_delimited(3, body.into());
        let options = decode("runtimeoptions.v1.Options", &message.write_to_bytes()?)?;
        Ok(Options { settings: Source::default(), ..options })
    }

    #[test]
    fn runcs_options_mean_the_same_in_either_message_and_in_any_letter_case() {
        let runc = RuncOptions {
            binary_name: "crun".into(),
            shim_cgroup: "/shims".into(),
            no_pivot_root: true,
            no_new_keyring: true,
            root: "/r".into(),
            io_uid: 5,
            io_gid: 16,
            criu_image_path: "/i".into(),
            criu_work_path: "/w".into(),
            ..RuncOptions::default()
        };
        let typed = decode("containerd.runc.v1.Options", &runc.write_to_bytes().unwrap()).unwrap();
        assert_eq!((&*typed.root, typed.io_uid, &*typed.criu_work_path), ("/r", 5, "/w"));
        let body = "BinaryName = 'crun'\nShimCgroup = '/shims'\nNoPivotRoot = true\n\
                    NoNewKeyring = true\nRoot = '/r'\nIoUID = 5\nIoGid = 0x10\nCriuPath = ''\n\
                    CriuImagePath = '/i'\nCriuWorkPath = '/w'\nSystemdCgroup = true\nNextYear = 1";
        assert_eq!(decode_body(body).unwrap(), typed);
        assert_eq!(decode_body(&body.to_lowercase()).unwrap(), typed);
        // containerd's empty default stands beside the operator's spelling.
        assert_eq!(decode_body("binaryName = 'a'\nBinaryName = ''").unwrap().binary_name, "a");
    }

    #[test]
    fn an_option_of_the_wrong_type_is_named() {
        for body in ["IoUid = -1", "NoPivotRoot = 'yes'", "BinaryName = 1"] {
            let error = format!("{:#}", decode_body(body).unwrap_err());
            let key = body.split(' ').next().unwrap();
            assert!(error.starts_with(&format!("runtime option {key:?}: it must be")), "{error}");
        }
    }

    #[test]
    fn unknown_types_are_passed_over_and_broken_messages_are_not() {
        assert_eq!(
            decode("containerd.linux.runc.CreateOptions", b"\xff").unwrap(),
            Options::default()
        );
        assert!(decode("containerd.runc.v1.Options", b"\xff").is_err());
    }
}

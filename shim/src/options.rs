//! The runtime options that containerd sends, whichever message type carries them.

use anyhow::{Context, Result};
use berth_config::Quoted;
use berth_config::settings::Source;
use berth_engine::{Checkpoint, RuncOptions};
use containerd_shim_protos::protobuf::well_known_types::any::Any;
use containerd_shim_protos::protobuf::well_known_types::empty::Empty;
use containerd_shim_protos::protobuf::{Message, UnknownValueRef};
use containerd_shim_protos::shim::oci::{CheckpointOptions, Options as RuncMessage};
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

/// The options that apply to berth.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Options {
    pub settings: Source,
    pub shim_cgroup: String,
    pub runc: RuncOptions,
}

impl Options {
    /// A type that berth does not know is meant for some other runtime, and yields the defaults.
    pub fn decode(any: &Any) -> Result<Self> {
        let context = || format!("decode runtime options of type {:?}", any.type_url);
        match any.type_url.rsplit('/').next().unwrap_or_default() {
            "containerd.runc.v1.Options" => {
                let message = RuncMessage::parse_from_bytes(&any.value).with_context(context)?;
                let mut runc = RuncOptions::default();
                runc.binary_name = message.binary_name;
                runc.no_pivot_root = message.no_pivot_root;
                runc.no_new_keyring = message.no_new_keyring;
                runc.root = message.root;
                runc.io_uid = message.io_uid;
                runc.io_gid = message.io_gid;
                runc.criu_image_path = message.criu_image_path;
                runc.criu_work_path = message.criu_work_path;
                Ok(Self { settings: Source::default(), shim_cgroup: message.shim_cgroup, runc })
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
            "binaryname" => self.runc.binary_name = text()?,
            "shimcgroup" => self.shim_cgroup = text()?,
            "nopivotroot" => self.runc.no_pivot_root = switch()?,
            "nonewkeyring" => self.runc.no_new_keyring = switch()?,
            "root" => self.runc.root = text()?,
            "iouid" => self.runc.io_uid = id()?,
            "iogid" => self.runc.io_gid = id()?,
            "criuimagepath" => self.runc.criu_image_path = text()?,
            "criuworkpath" => self.runc.criu_work_path = text()?,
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
    let mut checkpoint = Checkpoint::default();
    checkpoint.path = path;
    checkpoint.exit = options.exit;
    checkpoint.flags = switches.chain(values).collect();
    Ok(checkpoint)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(type_url: &str, value: &[u8]) -> Result<Options> {
        Options::decode(&Any { type_url: type_url.into(), value: value.into(), ..Any::default() })
    }

    #[test]
    fn fuzz_the_settings_are_no_more_than_the_message_holds() {
        berth_fuzz::fuzz(&["\x0a\x01t\x12\x02/p\x1a\x01b", "\x32\x04crun"], |bytes, _| {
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
        let runc = RuncMessage {
            binary_name: "crun".into(),
            shim_cgroup: "/shims".into(),
            no_pivot_root: true,
            no_new_keyring: true,
            root: "/r".into(),
            io_uid: 5,
            io_gid: 16,
            criu_image_path: "/i".into(),
            criu_work_path: "/w".into(),
            ..RuncMessage::default()
        };
        let typed = decode("containerd.runc.v1.Options", &runc.write_to_bytes().unwrap()).unwrap();
        assert_eq!(
            (&*typed.runc.root, typed.runc.io_uid, &*typed.runc.criu_work_path),
            ("/r", 5, "/w")
        );
        let body = "BinaryName = 'crun'\nShimCgroup = '/shims'\nNoPivotRoot = true\n\
                    NoNewKeyring = true\nRoot = '/r'\nIoUID = 5\nIoGid = 0x10\nCriuPath = ''\n\
                    CriuImagePath = '/i'\nCriuWorkPath = '/w'\nSystemdCgroup = true\nNextYear = 1";
        assert_eq!(decode_body(body).unwrap(), typed);
        assert_eq!(decode_body(&body.to_lowercase()).unwrap(), typed);
        // containerd's empty default stands beside the operator's spelling.
        assert_eq!(decode_body("binaryName = 'a'\nBinaryName = ''").unwrap().runc.binary_name, "a");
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
    fn unknown_types_are_ignored_and_broken_messages_are_not() {
        assert_eq!(
            decode("containerd.linux.runc.CreateOptions", b"\xff").unwrap(),
            Options::default()
        );
        assert!(decode("containerd.runc.v1.Options", b"\xff").is_err());
    }
}

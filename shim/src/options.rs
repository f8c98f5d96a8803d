//! The runtime options that an engine sends, whichever message type carries them.

use anyhow::{Context, Result};
use berth_config::Source;
use containerd_shim_protos::protobuf::well_known_types::any::Any;
use containerd_shim_protos::protobuf::well_known_types::empty::Empty;
use containerd_shim_protos::protobuf::{Message, UnknownValueRef};
use containerd_shim_protos::shim::oci::{CheckpointOptions, Options as RuncOptions};
use serde::{Deserialize, Serialize};

/// The options that bear on berth.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Options {
    pub settings: Source,
    pub binary_name: String,
    pub shim_cgroup: String,
    pub no_pivot_root: bool,
    pub no_new_keyring: bool,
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
                    ..Self::default()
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
                Ok(Self { settings: Source { path, body: field(3) }, ..Self::default() })
            }
            other => {
                if !other.is_empty() {
                    log::debug!("runtime options of type {other} are not for berth");
                }
                Ok(Self::default())
            }
        }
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

    #[test]
    fn unknown_types_are_passed_over_and_broken_messages_are_not() {
        assert_eq!(
            decode("containerd.linux.runc.CreateOptions", b"\xff").unwrap(),
            Options::default()
        );
        assert!(decode("containerd.runc.v1.Options", b"\xff").is_err());
    }
}

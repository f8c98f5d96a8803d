//! containerd's task protocol, over ttrpc.

mod lifetime;
mod server;
mod service;
mod wire;

use anyhow::Result;
use containerd_shim_protos::protobuf::Message;
use containerd_shim_protos::protobuf::well_known_types::any::Any;

pub use self::server::{Setup, serve};
pub use self::wire::Client;

/// berth's own service. `Lease` keeps a pod's server alive for the container whose id is the
/// payload, `Account` gives what has been counted for that container, and `Ping` only answers.
pub const SHIM: &str = "berth.Shim";

/// containerd looks types up by their bare names, without a URL in front.
pub fn pack(type_name: &str, message: &impl Message) -> Result<Any> {
    Ok(Any { type_url: type_name.to_owned(), value: message.write_to_bytes()?, ..Any::default() })
}

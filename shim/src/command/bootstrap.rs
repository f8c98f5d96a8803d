//! What containerd tells `start`, and how it wants the answer. Up to 2.2 it uses flags, the
//! environment and an options message; from 2.3, one `BootstrapParams` message.

use anyhow::{Result, ensure};
use containerd_shim::bootstrap::{BootstrapParams, BootstrapResult};
use containerd_shim::{Flags, StartOpts};
use containerd_shim_protos::protobuf::Message;
use containerd_shim_protos::protobuf::well_known_types::any::Any;

const TASK_VERSION: i32 = 2;

pub struct Bootstrap {
    pub opts: StartOpts,
    wants_message: bool,
}

impl Bootstrap {
    pub fn read(flags: &Flags, input: &[u8], ttrpc_address: String) -> Result<Self> {
        // An options message has the same first two fields, but never an address.
        let params = BootstrapParams::parse_from_bytes(input).ok();
        let params = params.filter(|params| !params.containerd_ttrpc_address.is_empty());
        let wants_message = params.is_some();
        let mut opts = params.map(StartOpts::from).unwrap_or_else(|| StartOpts {
            id: flags.id.clone(),
            namespace: flags.namespace.clone(),
            address: flags.address.clone(),
            ttrpc_address,
            extensions: Any::parse_from_bytes(input).into_iter().collect(),
            ..StartOpts::default()
        });
        opts.debug |= flags.debug;
        for (name, flag, value) in
            [("id", &flags.id, &opts.id), ("namespace", &flags.namespace, &opts.namespace)]
        {
            ensure!(!value.is_empty(), "-{name} is missing");
            ensure!(
                flag.is_empty() || flag == value,
                "-{name} is {flag:?}, but the bootstrap input says {value:?}"
            );
        }
        ensure!(!opts.ttrpc_address.is_empty(), "TTRPC_ADDRESS is not set");
        Ok(Self { opts, wants_message })
    }

    /// A bare address is the one answer that every older containerd accepts.
    pub fn answer(&self, address: &str) -> Result<Vec<u8>> {
        if !self.wants_message {
            return Ok(address.into());
        }
        let (address, protocol) = (address.to_owned(), "ttrpc".to_owned());
        Ok(BootstrapResult { version: TASK_VERSION, address, protocol, ..Default::default() }
            .write_to_bytes()?)
    }
}

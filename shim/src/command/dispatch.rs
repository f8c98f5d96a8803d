//! Choosing the command from the arguments, and the two that only print: `-v` and `-info`.

use std::io::Write;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use berth_config::names::{RUNTIME_TYPE, SHIM_BINARY};
use berth_config::settings::Settings;
use berth_ledger::events;
use berth_sys::describe;
use containerd_shim_protos::protobuf::Message;
use containerd_shim_protos::protobuf::well_known_types::any::Any;
use containerd_shim_protos::types::introspection::{RuntimeInfo, RuntimeVersion};

use super::invocation::{input, print};
use super::{delete, start};
use crate::options::Options;
use crate::worker;

const VERSION: &str = env!("CARGO_PKG_VERSION");
const FEATURES_TYPE: &str = "types.containerd.io/opencontainers/runtime-spec/1/features/Features";

/// Runs `containerd-shim-berth-v2`.
pub fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(std::io::stderr(), "{SHIM_BINARY}: {}", describe(error.as_ref()));
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result<()> {
    let flags = containerd_shim::parse(&std::env::args_os().skip(1).collect::<Vec<_>>())?;
    match flags.action.as_str() {
        _ if flags.version => print(format!("{SHIM_BINARY} {VERSION}\n").as_bytes()),
        _ if flags.info => print(&info()?.write_to_bytes()?),
        "start" => start::start(&flags, &input()?),
        "delete" => print(&delete::delete(&flags)?.write_to_bytes()?),
        worker::ACTION => worker::serve(),
        worker::recover::ACTION => worker::recover::run(),
        events::WRITER_ACTION => {
            let state_dir = std::env::args_os().nth(2).context("no state directory")?;
            Ok(events::run_writer(state_dir.as_ref())?)
        }
        _ => bail!("containerd runs this program for the runtime {RUNTIME_TYPE}; by hand, try -v"),
    }
}

fn info() -> Result<RuntimeInfo> {
    let options = Any::parse_from_bytes(&input()?).context("decode the runtime options")?;
    let decoded = Options::decode(&options)?;
    let value = serde_json::to_vec(&berth_engine::features(
        &Settings::load(&decoded.settings)?.engine,
        &decoded.runc,
    )?)?;
    Ok(RuntimeInfo {
        name: RUNTIME_TYPE.to_owned(),
        version: Some(RuntimeVersion { version: VERSION.to_owned(), ..Default::default() }).into(),
        options: Some(options).filter(|options| !options.type_url.is_empty()).into(),
        features: Some(Any { type_url: FEATURES_TYPE.to_owned(), value, ..Any::default() }).into(),
        ..Default::default()
    })
}

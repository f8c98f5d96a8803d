//! Choosing the command from the arguments, and the two that only print: `-v` and `-info`.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use berth_config::names::{CHECK_COMMAND, RUNTIME_TYPE, SHIM_BINARY};
use berth_config::settings::Settings;
use berth_ledger::{detached, events, watch_host};
use berth_sys::describe;
use containerd_shim_protos::protobuf::Message;
use containerd_shim_protos::protobuf::well_known_types::any::Any;
use containerd_shim_protos::types::introspection::{RuntimeInfo, RuntimeVersion};

use super::invocation::{input, print};
use super::{delete, start};
use crate::options::Options;
use crate::{check, worker};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const FEATURES_TYPE: &str = "types.containerd.io/opencontainers/runtime-spec/1/features/Features";

/// Runs `containerd-shim-berth-v2`.
pub fn main() -> ExitCode {
    if std::env::args_os().next().is_some_and(|name| name == CHECK_COMMAND) {
        return check::main();
    }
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
    let state_dir = || std::env::args_os().nth(2).map(PathBuf::from).context("no state directory");
    match flags.action.as_str() {
        _ if flags.version => print(format!("{SHIM_BINARY} {VERSION}\n").as_bytes()),
        _ if flags.info => print(&info()?.write_to_bytes()?),
        "start" => start::start(&flags, &input()?),
        "delete" => print(&delete::delete(&flags)?.write_to_bytes()?),
        worker::ACTION => worker::serve(),
        worker::recover::ACTION => worker::recover::run(),
        detached::WRITE_EVENTS => Ok(events::run_writer(&state_dir()?)?),
        detached::WATCH_HOST => Ok(watch_host(&state_dir()?)?),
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

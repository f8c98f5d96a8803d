//! The binary as containerd runs it: `start`, `delete`, `-info` and `-v`.

mod bootstrap;
mod delete;
mod start;

use std::io::{IsTerminal, Read, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use berth_config::Settings;
use containerd_shim_protos::protobuf::Message;
use containerd_shim_protos::protobuf::well_known_types::any::Any;
use containerd_shim_protos::types::introspection::{RuntimeInfo, RuntimeVersion};

use crate::options::Options;
use crate::{BINARY, RUNTIME, VERSION, engine, fault, worker};

const FEATURES_TYPE: &str = "types.containerd.io/opencontainers/runtime-spec/1/features/Features";
const MAX_INPUT_BYTES: u64 = 10 << 20;

/// Runs `containerd-shim-berth-v2`.
pub fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(std::io::stderr(), "{BINARY}: {}", fault::describe(&error));
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result<()> {
    let flags = containerd_shim::parse(&std::env::args_os().skip(1).collect::<Vec<_>>())?;
    match flags.action.as_str() {
        _ if flags.version => print(format!("{BINARY} {VERSION}\n").as_bytes()),
        _ if flags.info => print(&info()?.write_to_bytes()?),
        "start" => start::start(&flags, &input()?),
        "delete" => print(&delete::delete(&flags)?.write_to_bytes()?),
        worker::ACTION => worker::serve(),
        _ => bail!("containerd runs this program for the runtime {RUNTIME}; by hand, try -v"),
    }
}

fn info() -> Result<RuntimeInfo> {
    let options = Any::parse_from_bytes(&input()?).context("decode the runtime options")?;
    let decoded = Options::decode(&options)?;
    let value = serde_json::to_vec(&engine::features(
        &Settings::load(&decoded.settings)?.engine,
        &decoded,
    )?)?;
    Ok(RuntimeInfo {
        name: RUNTIME.to_owned(),
        version: Some(RuntimeVersion { version: VERSION.to_owned(), ..Default::default() }).into(),
        options: Some(options).filter(|options| !options.type_url.is_empty()).into(),
        features: Some(Any { type_url: FEATURES_TYPE.to_owned(), value, ..Any::default() }).into(),
        ..Default::default()
    })
}

fn input() -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if !std::io::stdin().is_terminal() {
        std::io::stdin()
            .take(MAX_INPUT_BYTES)
            .read_to_end(&mut bytes)
            .context("read standard input")?;
    }
    Ok(bytes)
}

fn print(bytes: &[u8]) -> Result<()> {
    let mut stdout = std::io::stdout();
    stdout.write_all(bytes).and_then(|()| stdout.flush()).context("write standard output")
}

/// containerd runs a command in the bundle. While it clears away a create that was cancelled, it can
/// remove the bundle of the next.
fn bundle_dir() -> Result<PathBuf> {
    let last_known = || std::fs::read_link("/proc/self/cwd").unwrap_or_default();
    std::env::current_dir().with_context(|| format!("bundle {:?}", last_known()))
}

//! The binary as containerd runs it: `start`, `delete`, `-info` and `-v`.

mod bootstrap;
mod socket;
mod start;

use std::io::{IsTerminal, Read, Write};
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use containerd_shim::Flags;
use containerd_shim_protos::api::DeleteResponse;
use containerd_shim_protos::protobuf::Message;
use containerd_shim_protos::protobuf::well_known_types::any::Any;
use containerd_shim_protos::types::introspection::{RuntimeInfo, RuntimeVersion};

use crate::bundle::Bundle;
use crate::task::Exit;
use crate::{BINARY, VERSION, engine, fault, logger, worker};

const RUNTIME: &str = "io.containerd.berth.v2";
const FEATURES_TYPE: &str = "types.containerd.io/opencontainers/runtime-spec/1/features/Features";
const MAX_INPUT_BYTES: u64 = 10 << 20;
/// The status of a container that `delete` had to kill.
const KILLED: u32 = 137;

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
        "delete" => print(&delete(&flags)?.write_to_bytes()?),
        worker::ACTION => worker::serve(),
        _ => bail!("containerd runs this program for the runtime {RUNTIME}; by hand, try -v"),
    }
}

fn info() -> Result<RuntimeInfo> {
    let options = Any::parse_from_bytes(&input()?).context("decode the runtime options")?;
    let value = serde_json::to_vec(&engine::features())?;
    Ok(RuntimeInfo {
        name: RUNTIME.to_owned(),
        version: Some(RuntimeVersion { version: VERSION.to_owned(), ..Default::default() }).into(),
        options: Some(options).filter(|options| !options.type_url.is_empty()).into(),
        features: Some(Any { type_url: FEATURES_TYPE.to_owned(), value, ..Any::default() }).into(),
        ..Default::default()
    })
}

/// Cleans up after a server that has died. containerd also runs this after every clean exit, and
/// waits for it; then there is no record, and nothing to do.
fn delete(flags: &Flags) -> Result<DeleteResponse> {
    logger::init(flags.debug);
    let bundle = Bundle::new(match flags.bundle.as_str() {
        "" => std::env::current_dir()?,
        dir => std::path::absolute(dir)?,
    });
    // A failure would make containerd report status 255, and remove the bundle all the same.
    let warn =
        |error: anyhow::Error| log::warn!("delete {}: {}", flags.id, fault::describe(&error));
    worker::delete(&bundle).unwrap_or_else(warn);
    if let Ok(Some(address)) = bundle.read_address() {
        socket::remove_if_dead(&address).unwrap_or_else(warn);
    }
    let exit = bundle.read_exit().ok().flatten().unwrap_or_else(|| Exit::now(KILLED));
    Ok(DeleteResponse {
        pid: bundle.read_pid().ok().flatten().unwrap_or(0),
        exit_status: exit.status,
        exited_at: Some(exit.at.into()).into(),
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

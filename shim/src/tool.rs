//! The `berth` program: `berth-cli`, with a client for the shims' sockets.

use std::io;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use berth_cli::{ShimAddress, ShimClient};
use berth_config::request::Resize;
use tokio::net::UnixStream;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::socket;
use crate::wire::{BERTH_SERVICE, Client};

/// How long the shims have to answer, all together.
const TIMEOUT: Duration = Duration::from_secs(2);
/// Longer than any wait for the ledger and for systemd.
const RESIZE_TIMEOUT: Duration = Duration::from_secs(180);
/// How many are asked at a time. Each takes a descriptor.
const MAX_CALLS: usize = 512;

/// Runs `berth`.
pub fn main() -> ExitCode {
    berth_cli::main(&Ttrpc)
}

struct Ttrpc;

impl ShimClient for Ttrpc {
    fn counters(&self, shims: &[ShimAddress]) -> io::Result<Vec<Option<Vec<u8>>>> {
        let mut answers = vec![None; shims.len()];
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            let (mut calls, mut unasked) = (JoinSet::new(), shims.iter().cloned().enumerate());
            let ask_all = async {
                loop {
                    for (at, shim) in unasked.by_ref().take(MAX_CALLS - calls.len()) {
                        calls.spawn(async move { (at, ask(shim).await) });
                    }
                    let Some(Ok((at, answer))) = calls.join_next().await else { return };
                    answers[at] = answer;
                }
            };
            let _ = timeout(TIMEOUT, ask_all).await;
        });
        Ok(answers)
    }

    fn resize(&self, shim: &ShimAddress, keys: &Resize) -> io::Result<()> {
        let payload = serde_json::to_vec(&(&shim.id, keys))?;
        let call = async {
            let mut client = Client::new(UnixStream::connect(socket::path(&shim.address)).await?);
            // A call runs to its end, so one is not left with a shim that is stopped.
            timeout(TIMEOUT, client.call(BERTH_SERVICE, "Account", shim.id.clone().into()))
                .await
                .context("its shim does not answer; see berth doctor")??
                .map_err(anyhow::Error::msg)?;
            timeout(RESIZE_TIMEOUT, client.call(BERTH_SERVICE, "Resize", payload))
                .await
                .context("its shim has not finished; berth ps will show the outcome")??
                .map_err(anyhow::Error::msg)
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(call).map(drop).map_err(|error| io::Error::other(error.to_string()))
    }
}

async fn ask(shim: ShimAddress) -> Option<Vec<u8>> {
    let mut client = Client::new(UnixStream::connect(socket::path(&shim.address)).await.ok()?);
    client.call(BERTH_SERVICE, "Account", shim.id.into()).await.ok()?.ok()
}

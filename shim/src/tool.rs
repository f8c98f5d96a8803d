//! The `berth` program: `berth-cli`, with a client for the shims' sockets.

use std::io;
use std::process::ExitCode;
use std::time::Duration;

use berth_cli::{ShimAddress, ShimClient};
use tokio::net::UnixStream;
use tokio::task::JoinSet;

use crate::socket;
use crate::wire::{BERTH_SERVICE, Client};

/// How long the shims have to answer, all together.
const TIMEOUT: Duration = Duration::from_secs(2);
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
            let _ = tokio::time::timeout(TIMEOUT, ask_all).await;
        });
        Ok(answers)
    }
}

async fn ask(shim: ShimAddress) -> Option<Vec<u8>> {
    let mut client = Client::new(UnixStream::connect(socket::path(&shim.address)).await.ok()?);
    client.call(BERTH_SERVICE, "Account", shim.id.into()).await.ok()?.ok()
}

//! The `berth` program: `berth-cli`, with a client for the shims' sockets.

use std::io;
use std::process::ExitCode;
use std::time::Duration;

use berth_cli::{ShimAddress, ShimClient};
use tokio::net::UnixStream;
use tokio::task::JoinSet;

use crate::socket;
use crate::wire::{BERTH_SERVICE, Client};

/// How long a shim has to answer.
const TIMEOUT: Duration = Duration::from_secs(2);
/// How many are asked at a time. Each takes a descriptor.
const BATCH: usize = 128;

/// Runs `berth`.
pub fn main() -> ExitCode {
    berth_cli::main(&Ttrpc)
}

struct Ttrpc;

impl ShimClient for Ttrpc {
    fn counters(&self, shims: &[ShimAddress]) -> io::Result<Vec<Option<Vec<u8>>>> {
        let mut answers = vec![None; shims.len()];
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            for (shims, answers) in shims.chunks(BATCH).zip(answers.chunks_mut(BATCH)) {
                let mut calls = JoinSet::new();
                for (at, shim) in shims.iter().cloned().enumerate() {
                    let call = tokio::time::timeout(TIMEOUT, ask(shim));
                    calls.spawn(async move { (at, call.await.ok().flatten()) });
                }
                calls.join_all().await.into_iter().for_each(|(at, answer)| answers[at] = answer);
            }
        });
        Ok(answers)
    }
}

async fn ask(shim: ShimAddress) -> Option<Vec<u8>> {
    let mut client = Client::new(UnixStream::connect(socket::path(&shim.address)).await.ok()?);
    client.call(BERTH_SERVICE, "Account", shim.id.into()).await.ok()?.ok()
}

//! Asking the shims for what they have counted.

use std::time::Duration;

use anyhow::Result;
use tokio::net::UnixStream;
use tokio::task::JoinSet;

use super::inventory::Container;
use crate::socket;
use crate::task::Account;
use crate::wire::{Client, SHIM};

/// How long a shim has to answer.
const PATIENCE: Duration = Duration::from_secs(2);
/// How many are asked at a time. Each takes a descriptor.
const AT_ONCE: usize = 128;

/// What each container's shim has counted. A hook's container has none, and nor has one whose
/// shim is stuck or is of a release that counts nothing.
pub fn of(containers: &[Container]) -> Result<Vec<Option<Account>>> {
    let mut accounts = vec![None; containers.len()];
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        for (containers, accounts) in containers.chunks(AT_ONCE).zip(accounts.chunks_mut(AT_ONCE)) {
            let mut calls = JoinSet::new();
            for (at, container) in containers.iter().enumerate() {
                let address = container.bundle.as_ref().and_then(|it| it.read_address().ok()?);
                let Some(address) = address else { continue };
                let call = tokio::time::timeout(PATIENCE, ask(address, container.claim.id.clone()));
                calls.spawn(async move { (at, call.await.ok().flatten()) });
            }
            calls.join_all().await.into_iter().for_each(|(at, account)| accounts[at] = account);
        }
    });
    Ok(accounts)
}

async fn ask(address: String, id: String) -> Option<Account> {
    let mut shim = Client::new(UnixStream::connect(socket::path(&address)).await.ok()?);
    serde_json::from_slice(&shim.call(SHIM, "Account", id.into()).await.ok()?.ok()?).ok()
}

//! The ledger that commit 4b80264 wrote must open whole.

use std::error::Error;
use std::fs;
use std::path::{Path, PathBuf};

use berth_ledger::{Folder, Store};
use serde_json::Value;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn fixture(folder: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/4b80264/ledger").join(folder)
}

#[test]
fn every_record_is_read_and_is_written_back_the_same_under_the_same_name() -> Result<()> {
    let (old, new) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let mut summaries = Vec::new();
    for (folder, name) in [(Folder::Reserved, "reserved"), (Folder::Pooled, "pooled")] {
        // Taking the lock creates a file, so the test reads a copy.
        let copy = old.path().join("ledger").join(name);
        fs::create_dir_all(&copy)?;
        for entry in fs::read_dir(fixture(name))? {
            let entry = entry?;
            fs::copy(entry.path(), copy.join(entry.file_name()))?;
        }

        let (old, new) = (Store::lock(old.path())?, Store::lock(new.path())?);
        for claim in old.claims(folder)? {
            let claim = claim.map_err(|corrupt| corrupt.problem)?;
            new.write(&claim)?;
            let [stored, rewritten] =
                [&old, &new].map(|store| fs::read(store.path(folder, &claim.cgroup)));
            assert_eq!(
                serde_json::from_slice::<Value>(&rewritten?)?,
                serde_json::from_slice::<Value>(&stored?)?
            );
            summaries.push(format!(
                "{} {:?} {}",
                claim.name(),
                claim.placement.class,
                claim.placement.cpus
            ));
        }
    }
    let expected = [
        "default/adopted Reserved 0",
        "default/db Reserved 1",
        "default/pinned Pinned 0-1",
        "default/web Shared 0-1",
        "oci/leased Shared 0-1",
    ];
    assert_eq!(summaries, expected);
    Ok(())
}

//! The bundles that commit 4b80264 wrote must open whole.

use std::path::Path;

use anyhow::{Context, Result};
use berth_engine::{Bundle, spec};
use serde_json::Value;

fn bundle(name: &str) -> Bundle {
    Bundle::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/4b80264").join(name))
}

#[test]
fn every_field_of_a_record_is_read_and_would_be_written_back() -> Result<()> {
    for (name, engine, pid) in [("native", "native", 235), ("delegated", "runc", 218)] {
        let bundle = bundle(name);
        let record = bundle.read_record()?.context("no record")?;
        assert_eq!((record.engine_name().as_str(), bundle.read_pid()?), (engine, Some(pid)));

        let stored: Value = bundle.read_json("berth.json")?.context("no record")?;
        let rewritten = serde_json::to_value(&record)?;
        for (key, value) in stored.as_object().context("not an object")? {
            assert_eq!(rewritten.get(key), Some(value), "{name}: {key}");
        }
    }
    Ok(())
}

#[test]
fn an_injected_spec_is_understood_in_full() -> Result<()> {
    for (name, cpus) in [("native", "1"), ("delegated", "0-1")] {
        let checked = spec::check(&bundle(name).read_spec()?.into())?;
        let cpu = spec::resources(&checked.spec).and_then(|it| it.cpu().clone());
        assert_eq!(cpu.context("no cpu section")?.cpus().as_deref(), Some(cpus));
        assert_eq!(checked.unknown, None);
    }
    Ok(())
}

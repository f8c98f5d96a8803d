//! What a crate may depend on, and which files it may read.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use berth_integration::workspace_dir;

use crate::sources::{cargo, packages, rust_files};

#[test]
fn a_crate_depends_only_on_those_above_it_in_the_manual() -> Result<()> {
    let page = fs::read_to_string(workspace_dir().join("docs/architecture.md"))?;
    let table = page.split("\n## ").find(|it| it.starts_with("Crates")).context("no section")?;
    let folders = table.lines().filter_map(|row| row.strip_prefix("| `")?.split('`').next());
    let order = ["hooks/link", "integration/fuzz"].into_iter().chain(folders);
    let order =
        order.map(|it| workspace_dir().join(it).canonicalize()).collect::<Result<Vec<_>, _>>()?;
    let rank = |dir: &Path| {
        let dir = dir.canonicalize()?;
        order
            .iter()
            .position(|it| *it == dir)
            .with_context(|| format!("{dir:?} is not in the manual"))
    };
    for package in packages()? {
        let (own, dependencies) =
            (rank(&package.dir)?, package.metadata["dependencies"].as_array());
        for path in dependencies.into_iter().flatten().filter_map(|it| it["path"].as_str()) {
            assert!(rank(path.as_ref())? < own, "{} depends on {path}", package.name);
        }
    }
    Ok(())
}

#[test]
fn the_engine_and_the_hook_know_neither_the_event_loop_nor_the_protocol() -> Result<()> {
    // libcontainer has protobuf for its client of CRIU, which berth does not use.
    for (package, options) in [("berth-engine", &["--prune=rust-criu"][..]), ("berth-hooks", &[])] {
        let tree = ["tree", "--locked", "--edges=normal", "--prefix=none", "-p", package];
        let tree = cargo(&[&tree, options].concat())?;
        assert!(tree.contains("berth-cgroups"), "{tree}");
        for name in tree.lines().filter_map(|line| line.split(' ').next()) {
            let forbidden = ["tokio", "ttrpc", "protobuf", "prost", "containerd-shim"];
            assert!(
                !forbidden.iter().any(|it| name.starts_with(it)),
                "{package} depends on {name}"
            );
        }
    }
    Ok(())
}

#[test]
fn no_crate_is_built_from_a_file_outside_its_folder() -> Result<()> {
    // In two parts, so that this file does not match.
    let openings = ["include_str", "include_bytes", "include"].map(|name| format!("{name}!(\""));
    let openings = [&openings[..], &[format!("#[{} = \"", "path")]].concat();
    for package in packages()? {
        let own = rust_files(&package.dir)?;
        for target in package.metadata["targets"].as_array().into_iter().flatten() {
            let root = Path::new(target["src_path"].as_str().unwrap_or_default());
            assert!(own.iter().any(|file| file == root), "{} is built from {root:?}", package.name);
        }
        for file in &own {
            let text = fs::read_to_string(file)?;
            for rest in openings.iter().flat_map(|opening| text.split(opening).skip(1)) {
                let included = file.with_file_name(rest.split('"').next().unwrap_or_default());
                let included = included.canonicalize()?;
                let owner = included.ancestors().find(|dir| dir.join("Cargo.toml").exists());
                assert_eq!(
                    owner,
                    Some(&*package.dir.canonicalize()?),
                    "{file:?} reads {included:?}"
                );
            }
        }
    }
    Ok(())
}

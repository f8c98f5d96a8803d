//! The workspace's packages and their source files.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use berth_integration::workspace_dir;
use serde_json::Value;

pub struct Package {
    pub name: String,
    pub dir: PathBuf,
    /// Its entry in `cargo metadata`.
    pub metadata: Value,
}

/// The standard output of cargo, run in the workspace.
pub fn cargo(arguments: &[&str]) -> Result<String> {
    let output =
        Command::new(env!("CARGO")).args(arguments).current_dir(workspace_dir()).output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

pub fn packages() -> Result<Vec<Package>> {
    let metadata: Value =
        serde_json::from_str(&cargo(&["metadata", "--no-deps", "--format-version=1"])?)?;
    let package = |metadata: &Value| {
        let dir = Path::new(metadata["manifest_path"].as_str()?).parent()?.to_owned();
        Some(Package {
            name: metadata["name"].as_str()?.to_owned(),
            dir,
            metadata: metadata.clone(),
        })
    };
    let packages = metadata["packages"].as_array().into_iter().flatten();
    packages.map(|it| package(it).context("cargo metadata has changed")).collect()
}

/// The Rust files below `dir`, except those of other crates.
pub fn rust_files(dir: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in dir.read_dir()? {
        let path = entry?.path();
        if path.is_dir() && !path.join("Cargo.toml").exists() {
            files.extend(rust_files(&path)?);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            files.push(path);
        }
    }
    Ok(files)
}

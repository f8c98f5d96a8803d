//! Locates the programs under test, the fetched programs and the examples.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow, ensure};

const SHIM: &str = "containerd-shim-berth-v2";

/// The runc that tests use, as `fetch-engines.sh` names it.
pub const RUNC_PROGRAM: &str =
    if cfg!(feature = "without-conda") { "runc-1.1" } else { "runc-1.4" };

/// The `bin` directory of a program that `fetch-engines.sh` has fetched under `name`.
pub fn program_dir(name: &str) -> Result<PathBuf> {
    let root = std::env::var_os("BERTH_ENGINES")
        .map_or_else(|| workspace_dir().join("target/engines"), PathBuf::from);
    let dir = root.join(name).join("bin");
    ensure!(dir.is_dir(), "{name} has not been fetched; `make test` and `make demo` do that");
    Ok(dir)
}

/// `config/examples`, or `$BERTH_EXAMPLES` (set by `guest.sh`). The Helm chart is beside it.
pub fn examples_dir() -> PathBuf {
    std::env::var_os("BERTH_EXAMPLES")
        .map_or_else(|| workspace_dir().join("config/examples"), PathBuf::from)
}

/// Reads a shipped example.
pub fn read_example(name: &str) -> Result<String> {
    let path = examples_dir().join(name);
    std::fs::read_to_string(&path).with_context(|| format!("read the example {path:?}"))
}

/// Whether the tests run in the QEMU guest of `guest.sh`, which is slow and which tests may change
/// freely.
pub fn is_guest() -> bool {
    std::env::var_os("BERTH_GUEST").is_some()
}

/// Fails unless the tests run in the guest.
pub fn require_guest() -> Result<()> {
    ensure!(is_guest(), "this test changes the whole host, and runs only in the guest");
    Ok(())
}

/// The shim, with `berth-hook` beside it: `$BERTH_SHIM`, or else a release build, which is brought
/// up to date first.
pub fn shim_binary() -> Result<PathBuf> {
    static BUILT: OnceLock<Result<PathBuf, String>> = OnceLock::new();
    given_or_built("BERTH_SHIM", &BUILT, &["--release"])
}

/// A shim that has failpoints: `$BERTH_FAILPOINT_SHIM`, or else a debug build with that feature.
pub fn failpoint_shim_binary() -> Result<PathBuf> {
    static BUILT: OnceLock<Result<PathBuf, String>> = OnceLock::new();
    let arguments = ["--workspace", "--bin", SHIM, "--features", "berth/failpoints"];
    given_or_built("BERTH_FAILPOINT_SHIM", &BUILT, &arguments)
}

fn given_or_built(
    variable: &str,
    built: &OnceLock<Result<PathBuf, String>>,
    arguments: &[&str],
) -> Result<PathBuf> {
    if let Some(path) = std::env::var_os(variable) {
        return Ok(std::path::absolute(path)?);
    }
    let built = built.get_or_init(|| build(arguments).map_err(|error| format!("{error:#}")));
    built.clone().map_err(|error| anyhow!(error))
}

/// `berth-probe`, which cargo builds beside the running program or one directory above it.
pub fn probe_binary() -> Option<PathBuf> {
    let program = std::env::current_exe().ok()?;
    program
        .ancestors()
        .skip(1)
        .take(2)
        .map(|dir| dir.join("berth-probe"))
        .find(|path| path.exists())
}

fn build(arguments: &[&str]) -> Result<PathBuf> {
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.args(["build", "--locked", "--message-format=json-render-diagnostics"]).args(arguments);
    // cargo sets these variables for a running test. Passing them on would rebuild every crate that
    // depends on them.
    for (name, _) in std::env::vars_os() {
        let describes_package =
            |name: &str| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
        if name.to_str().is_some_and(describes_package) {
            cargo.env_remove(name);
        }
    }
    let output =
        cargo.current_dir(workspace_dir()).stderr(std::process::Stdio::inherit()).output()?;
    ensure!(output.status.success(), "the build failed");
    let messages =
        serde_json::Deserializer::from_slice(&output.stdout).into_iter::<serde_json::Value>();
    let mut programs =
        messages.filter_map(|message| Some(PathBuf::from(message.ok()?["executable"].as_str()?)));
    programs.find(|path| path.ends_with(SHIM)).context("cargo built no shim")
}

/// The root of the checkout that this crate was built from. The guest does not have it.
pub fn workspace_dir() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
}

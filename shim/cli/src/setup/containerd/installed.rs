//! Finds the containerd that will read the files, and runs `containerd config dump` on them.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use berth_sys::program::{find, is_program};
use toml_edit::{Array, DocumentMut};

use super::files::{Files, parse};
use super::paths::{RANCHER_FILE, file_of};
use super::view::{Rules, View};
use crate::host::daemon::Daemon;
use crate::host::subprocess::output;
use crate::setup::edit::{Edit, resolve};

pub struct Installed {
    program: PathBuf,
    /// The major and minor version.
    pub release: (u32, u32),
}

impl Installed {
    /// Prefers the daemon that uses this main file, then the containerd bundled with k3s or RKE2 if
    /// the file is theirs, and then the one on `PATH`.
    pub fn find(main: &Path) -> Result<Option<Self>> {
        let uses_file = |daemon: &Daemon| resolve(&file_of(daemon)) == resolve(main);
        let running = Daemon::all("containerd").into_iter().find(uses_file);
        let bundled = || {
            let data = main.ancestors().nth(4).filter(|_| main.ends_with(RANCHER_FILE))?;
            let dirs = ["data/current/bin", "bin"].into_iter();
            dirs.map(|dir| data.join(dir).join("containerd")).find(|it| is_program(it))
        };
        let program = running.and_then(|it| it.program()).or_else(bundled);
        program.or_else(|| find("containerd")).map(Self::at).transpose()
    }

    pub fn at(program: PathBuf) -> Result<Self> {
        let release = output(Command::new(&program).arg("--version")).and_then(|banner| {
            release(&banner).with_context(|| format!("it says {:?}", banner.trim()))
        });
        let release = release.with_context(|| format!("ask {program:?} for its version"))?;
        Ok(Self { program, release })
    }

    pub fn rules(&self) -> Rules {
        match self.release {
            (..2, _) => Rules::Replace,
            (2, ..3) => Rules::Merge,
            _ => Rules::Migrate,
        }
    }

    /// The configuration that this containerd loads from the current files.
    pub fn view(&self, files: &Files) -> Result<View> {
        if let Some(file) = files.all.iter().find(|file| file.original.has_bom()) {
            let path = file.path();
            ensure!(
                self.rules() == Rules::Replace,
                "{path:?} begins with a byte order mark (BOM), which containerd 2 cannot read; save it without one"
            );
        }
        let context =
            || format!("{:?} config dump fails even without berth's change", self.program);
        self.dump(files.main().path()).with_context(context)
    }

    /// The configuration that it would load after the edits. It reads temporary copies, of which
    /// the first imports all the others, so that no import leads back to an unedited file.
    pub fn view_after(&self, files: &Files, edits: &[Edit]) -> Result<View> {
        // The directory is private, since the files may contain registry credentials.
        let mut builder = tempfile::Builder::new();
        let dir =
            builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700)).tempdir();
        let dir = dir.context("create a temporary directory")?;
        let texts = Vec::from_iter(files.after(edits));
        let name = |at: usize| format!("{at}.toml");
        for (at, (file, text)) in texts.iter().enumerate() {
            let mut document: DocumentMut = text.parse()?;
            document.remove("imports");
            if at == 0 {
                document["imports"] =
                    toml_edit::value(Array::from_iter((1..texts.len()).map(name)));
            }
            std::fs::write(dir.path().join(name(at)), file.original.encode(&document.to_string()))
                .context("write a temporary file")?;
        }
        let context = || format!("{:?} config dump refuses the result", self.program);
        self.dump(&dir.path().join(name(0))).with_context(context)
    }

    fn dump(&self, main: &Path) -> Result<View> {
        let mut command = Command::new(&self.program);
        // containerd 1.6 resolves a relative import pattern against its working directory, which is
        // `/` under systemd.
        command.current_dir("/").arg("--config").arg(main).args(["config", "dump"]);
        Ok(View::merge([parse(&output(&mut command)?)?], self.rules()))
    }
}

/// Parses a line such as `containerd github.com/containerd/containerd/v2 v2.1.4 75cb2b7`.
fn release(banner: &str) -> Option<(u32, u32)> {
    banner.split_whitespace().find_map(|word| {
        let mut numbers = word.trim_start_matches('v').split('.').map(str::parse);
        Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
    })
}

//! Links berth's binaries statically and at a fixed address.
//!
//! A shim runs once per container and is executed again for every worker. With no dynamic loader
//! and no relocations, each of those starts sooner and shares every page of code and constants.
//!
//! Rust's own switch, `crt-static`, cannot be set for one package, and `cargo install` would not
//! see it in a `.cargo/config.toml`. So the libraries that rustc asks for are put first on the
//! linker's path in their static form.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// Each library that rustc links, and the archives that stand in for it.
const LIBRARIES: [(&str, &[&str]); 4] = [
    ("c", &["libc.a", "libgcc.a", "libgcc_eh.a"]),
    ("gcc_s", &["libgcc_eh.a"]),
    ("m", &["libm.a"]),
    ("seccomp", &["libseccomp.a"]),
];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=../hooks/build.rs");
    if env::var("CARGO_CFG_TARGET_ENV")? != "gnu" {
        return Ok(());
    }
    let dir = PathBuf::from(env::var("OUT_DIR")?);
    // berth-hooks is also a library, whose users need nothing static.
    let is_hooks = env::var("CARGO_PKG_NAME")? == "berth-hooks";
    for (library, archives) in LIBRARIES.into_iter().filter(|it| !is_hooks || it.0 != "seccomp") {
        let mut script = "GROUP(".to_owned();
        for archive in archives {
            let Some(path) = locate(archive)? else {
                if is_hooks {
                    println!("cargo::warning={archive} is missing, so berth-hook is not static");
                    return Ok(());
                }
                return Err(
                    format!("{archive} is missing; install libc6-dev and libseccomp-dev").into()
                );
            };
            println!("cargo::rerun-if-changed={path}");
            script += &format!(" \"{path}\"");
        }
        fs::write(dir.join(format!("lib{library}.a")), script + " )\n")?;
    }
    for argument in [&format!("-L{}", dir.display()), "-static", "-no-pie"] {
        println!("cargo::rustc-link-arg-bins={argument}");
    }
    Ok(())
}

fn locate(archive: &str) -> Result<Option<String>, Box<dyn Error>> {
    let linker = env::var("RUSTC_LINKER").unwrap_or_else(|_| "cc".to_owned());
    let answer = Command::new(linker).arg(format!("-print-file-name={archive}")).output()?;
    let path = String::from_utf8(answer.stdout)?.trim().to_owned();
    Ok(Path::new(&path).is_absolute().then_some(path))
}

//! Links a package's programs statically and at a fixed address. For build scripts.
//!
//! A shim runs once per container and is executed again for every worker. With no dynamic loader
//! and no relocations, each of those starts sooner and shares every page of code and constants.
//!
//! With `BERTH_PIE=1` in the environment they are position-independent instead, and still static.
//!
//! Rust's own switch, `crt-static`, cannot be set for one package, and `cargo install` would not
//! see it in a `.cargo/config.toml`. So the libraries that rustc asks for are put first on the
//! linker's path in their static form.

mod order;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fmt, fs, io};

/// Each library that rustc links into every program, and the archives that replace it.
const LIBC: [(&str, &[&str]); 3] = [
    ("c", &["libc.a", "libgcc.a", "libgcc_eh.a"]),
    ("gcc_s", &["libgcc_eh.a"]),
    ("m", &["libm.a"]),
];
const SECCOMP: (&str, &[&str]) = ("seccomp", &["libseccomp.a"]);

/// Why the programs cannot be linked statically.
#[derive(Debug)]
#[non_exhaustive]
pub enum Error {
    /// The linker does not find this archive.
    MissingArchive(&'static str),
    /// `BERTH_PIE` is neither 0 nor 1.
    BadSwitch,
    /// The linker could not be run, or a linker script could not be written.
    Io(io::Error),
}

/// Links the calling package's programs with the static libc.
pub fn link_libc() -> Result<(), Error> {
    link(&LIBC)
}

/// Links the calling package's programs with the static libc and libseccomp.
pub fn link_libc_and_seccomp() -> Result<(), Error> {
    link(&[&LIBC[..], &[SECCOMP]].concat())
}

/// Has the linker put the functions of `list` together and in that order, in the program `bin`.
///
/// Each line is a symbol, in which `*` stands for any text, or `ARCHIVE:MEMBER`, or a comment that
/// begins with `#`. One that matches nothing has no effect.
pub fn order_functions(bin: &str, list: &str) -> Result<(), Error> {
    order::pass_script(&linker(), bin, list).map_err(Error::Io)
}

fn link(libraries: &[(&str, &[&'static str])]) -> Result<(), Error> {
    println!("cargo::rerun-if-changed=build.rs");
    // Programs for musl are static already.
    if env::var_os("CARGO_CFG_TARGET_ENV").is_none_or(|libc| libc != "gnu") {
        return Ok(());
    }
    let dir = PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default());
    for (library, archives) in libraries {
        let mut script = "GROUP(".to_owned();
        for archive in *archives {
            let path = locate(archive)?;
            println!("cargo::rerun-if-changed={path}");
            script += &format!(" \"{path}\"");
        }
        fs::write(dir.join(format!("lib{library}.a")), script + " )\n").map_err(Error::Io)?;
    }
    println!("cargo::rerun-if-env-changed=BERTH_PIE");
    let kind = match env::var_os("BERTH_PIE").unwrap_or_default().to_str() {
        Some("" | "0") => &["-static", "-no-pie"][..],
        Some("1") => &["-static-pie"],
        _ => return Err(Error::BadSwitch),
    };
    for argument in [&*format!("-L{}", dir.display())].iter().chain(kind) {
        println!("cargo::rustc-link-arg-bins={argument}");
    }
    Ok(())
}

fn linker() -> String {
    env::var("RUSTC_LINKER").unwrap_or_else(|_| "cc".to_owned())
}

fn locate(archive: &'static str) -> Result<String, Error> {
    let answer = Command::new(linker()).arg(format!("-print-file-name={archive}")).output();
    let path = String::from_utf8_lossy(&answer.map_err(Error::Io)?.stdout).trim().to_owned();
    // For an archive that it does not find, the compiler prints the name back.
    Some(path).filter(|path| Path::new(path).is_absolute()).ok_or(Error::MissingArchive(archive))
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::MissingArchive(archive) => write!(f, "{archive} is missing"),
            Self::BadSwitch => f.write_str("BERTH_PIE must be 0 or 1"),
            Self::Io(_) => f.write_str("prepare static linking"),
        }
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::MissingArchive(_) | Self::BadSwitch => None,
            Self::Io(error) => Some(error),
        }
    }
}

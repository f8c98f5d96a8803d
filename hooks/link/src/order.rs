//! Putting the functions that a program usually runs next to each other.
//!
//! The kernel maps a program 64 KiB at a time, at each first touch. A process that runs a few
//! functions from all over its program pays for mapping and unmapping nearly all of it.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs, io};

pub(crate) fn pass_script(linker: &str, bin: &str, list: &str) -> io::Result<()> {
    // A debug build would only take longer to link.
    if variable("PROFILE") != "release" || !has_insert(linker)? {
        return Ok(());
    }
    let path = PathBuf::from(variable("OUT_DIR")).join("function-order.ld");
    fs::write(&path, script(list))?;
    println!("cargo::rustc-link-arg-bin={bin}=-T{}", path.display());
    Ok(())
}

/// GNU ld and lld, which are rustc's defaults, have `INSERT` in their scripts. Another linker can be
/// the system's `ld`, or be named in rustc's flags.
fn has_insert(linker: &str) -> io::Result<bool> {
    let version = Command::new(linker).arg("-Wl,--version").output()?.stdout;
    let flags = variable("CARGO_ENCODED_RUSTFLAGS");
    let names = format!("{} {flags}", String::from_utf8_lossy(&version)).to_lowercase();
    Ok(["gold", "mold", "wild"].iter().all(|name| !names.contains(name)))
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_default()
}

fn script(list: &str) -> String {
    let rule = |line: &str| match line.contains(':') {
        true => format!("*{line}(.text .text.*)\n"),
        false => format!("*(.text.{line}* .text.unlikely.{line}*)\n"),
    };
    let lines = list.lines().map(str::trim).filter(|it| !it.is_empty() && !it.starts_with('#'));
    let rules = String::from_iter(lines.map(rule));
    // The stubs of libc's string functions follow `.text`, and every process runs those too.
    format!("SECTIONS {{ .text.ordered : {{\n{rules}*crt*.o(.text)\n}} }} INSERT AFTER .text;\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_with_crlf_comments_and_blank_lines_gives_its_rules_in_order() {
        let script = script("# note\r\nmain\r\n\r\nlibc.a:malloc.o\r\n");
        let rules = Vec::from_iter(script.lines().skip(1).take(3));
        let main = "*(.text.main* .text.unlikely.main*)";
        assert_eq!(rules, [main, "*libc.a:malloc.o(.text .text.*)", "*crt*.o(.text)"]);
    }
}

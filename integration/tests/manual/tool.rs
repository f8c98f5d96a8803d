//! The manual and the shipped examples must agree with the `berth` tool.
//!
//! `berth-cli` embeds its `templates/`, and its unit tests compare its output with its `testdata/`.

use anyhow::{Context, Result};
use berth_integration::{read_example, workspace_dir};

use crate::read_page;

fn read_cli_file(name: &str) -> Result<String> {
    let path = workspace_dir().join("shim/cli").join(name);
    std::fs::read_to_string(&path).with_context(|| format!("read {path:?}"))
}

#[test]
fn the_manual_has_every_flag() -> Result<()> {
    let manual = read_page("tool.md")? + &read_page("logs.md")?;
    for line in read_cli_file("testdata/flags.txt")?.lines() {
        let mut parts = line.split(" --");
        let command = parts.next().unwrap_or_default();
        let has_heading = |it: &&str| it.lines().next().is_some_and(|it| it.contains(command));
        let section = manual.split("\n## ").find(has_heading).unwrap_or_default();
        for flag in parts {
            assert!(section.contains(&format!("--{flag}")), "{command} --{flag}");
        }
    }
    Ok(())
}

#[test]
fn the_manual_shows_the_cpu_map_as_it_is_drawn() -> Result<()> {
    let map = read_cli_file("testdata/cpu-map.txt")?;
    assert!(read_page("tool.md")?.contains(&map), "{map}");
    Ok(())
}

#[test]
fn the_examples_are_the_templates_that_setup_installs() -> Result<()> {
    for name in [
        "daemon.json",
        "hooks.d/berth-create-runtime.json",
        "hooks.d/berth-poststop.json",
        "hooks.d/berth-precreate.json",
        "nomad.hcl",
        "runtimeclass.yaml",
    ] {
        assert_eq!(read_example(name)?, read_cli_file(&format!("templates/{name}"))?, "{name}");
    }
    Ok(())
}

#[test]
fn the_containerd_examples_are_what_setup_prints() -> Result<()> {
    for name in ["containerd-v2.toml", "containerd-v3.toml"] {
        let example = read_example(name)?;
        let example = example.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
        let printed = read_cli_file(&format!("testdata/{name}"))?;
        assert_eq!(Vec::from_iter(example), Vec::from_iter(printed.lines()), "{name}");
    }
    Ok(())
}

//! `docs/settings.md` and the example file must list exactly what the code accepts.

use std::collections::BTreeSet;

use anyhow::Result;
use berth_config::request::{KEYS, Request, Scope};
use berth_config::settings::{Settings, Source};
use berth_integration::read_example;

use crate::read_page;

/// The first two cells of each row in a section's table, without their backticks.
fn rows(page: &str, heading: &str) -> Vec<(String, String)> {
    let section = page.split("\n## ").find(|it| it.starts_with(heading)).unwrap_or_default();
    let row = |line: &str| {
        let mut cells = line.strip_prefix("| `")?.split(" | ").map(|cell| cell.replace('`', ""));
        cells.next().zip(cells.next())
    };
    section.lines().filter_map(row).collect()
}

fn load(text: &str) -> Result<Settings, String> {
    // With a blank body, the host's own settings file would be read.
    let body = format!("cgroups.allowed_parents = []\n{text}").into();
    Settings::load(&Source { body, ..Source::default() }).map_err(|it| it.to_string())
}

/// The keys of a table, as the error about an unknown table in it lists them.
fn keys_of(table: &str) -> Vec<String> {
    let error = load(&format!("{table}unknown.key = 1")).err().unwrap_or_default();
    let names = error.split_once("expected").unwrap_or_default().1.split('`').skip(1).step_by(2);
    let own = names.filter(|name| name.starts_with(char::is_lowercase));
    own.map(|name| format!("{table}{name}")).collect()
}

#[test]
fn the_manual_and_the_example_have_exactly_the_settings() -> Result<()> {
    let page = read_page("settings.md")?;
    let nested = |key: String| {
        Some(keys_of(&format!("{key}."))).filter(|it| !it.is_empty()).unwrap_or(vec![key])
    };
    let accepted = BTreeSet::from_iter(keys_of("").into_iter().flat_map(nested));
    assert_eq!(
        BTreeSet::from_iter(rows(&page, "Settings").into_iter().map(|(key, _)| key)),
        accepted
    );

    let (mut table, mut shown) = (String::new(), BTreeSet::new());
    let examples = read_example("config.toml")? + &read_example("config.d/50-cores.toml")?;
    for line in examples.lines().map(|line| line.trim_start_matches("# ")) {
        if let Some(name) = line.strip_prefix('[') {
            table = name.replace(']', ".");
        } else if let Some((key, _)) = line.split_once(" = ") {
            shown.insert(format!("{table}{key}"));
        }
    }
    assert_eq!(shown, accepted);
    Ok(())
}

#[test]
fn the_manuals_defaults_are_the_defaults() -> Result<()> {
    let page = read_page("settings.md")?;
    let is_literal = |default: &str| !["none", "[]"].contains(&default) && !default.contains(' ');
    for (key, default) in
        rows(&page, "Settings").into_iter().filter(|(_, default)| is_literal(default))
    {
        let loaded =
            load(&format!("{key} = {default}")).or_else(|_| load(&format!("{key} = '{default}'")));
        assert_eq!(loaded, Ok(Default::default()), "{key}");
    }
    Ok(())
}

#[test]
fn the_manuals_values_of_annotations_are_accepted_and_its_defaults_are_the_defaults() -> Result<()>
{
    let page = read_page("settings.md")?;
    for line in page.lines().filter(|line| line.starts_with("| `berth.")) {
        let cells = Vec::from_iter(line.split(" | "));
        let key = cells[0].trim_matches(['|', ' ', '`']);
        for word in cells[1].split('`').skip(1).step_by(2) {
            let request = Request::parse([(key, word)], Scope::Alone).unwrap();
            assert_eq!(
                request == Request::default(),
                cells[1].contains(&format!("`{word}` (default)")),
                "{key}={word}"
            );
        }
    }
    Ok(())
}

#[test]
fn the_manual_lists_exactly_the_annotations() -> Result<()> {
    let page = read_page("settings.md")?;
    let keys = page.lines().filter_map(|row| row.strip_prefix("| `")?.split('`').next());
    assert_eq!(Vec::from_iter(keys.filter(|key| key.starts_with("berth."))), KEYS);
    Ok(())
}

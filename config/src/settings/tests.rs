//! Finding, parsing and merging settings.

use std::path::Path;
use std::time::Duration;

use super::document::{Text, merge};
use super::load::Found;
use super::source::KEYS;
use super::*;

fn parse_bytes(bytes: &[u8]) -> Result<Settings, String> {
    merge(&[Text::new(bytes, "here")]).map_err(|error| error.to_string())
}

fn parse(text: &str) -> Result<Settings, String> {
    parse_bytes(text.as_bytes())
}

#[test]
fn the_example_file_states_the_defaults() {
    let example = include_str!("../../examples/config.toml");
    assert_eq!(parse(example), Ok(Settings::default()));
    assert_eq!(parse(include_str!("../../examples/config.d/50-cores.toml")), parse(""));
}

#[test]
fn a_bom_and_crlf_change_nothing() {
    let settings = parse("\u{feff}[cores]\r\nsystem = \"0-1\"\r\n").unwrap();
    assert_eq!(settings.cores.system, Some("0-1".parse().unwrap()));
}

#[test]
fn values_ignore_case_and_white_space_and_numbers_need_no_quotes() {
    let typed = "engine = ' RunC '\nstate_dir = ' /a '\n[cores]\nsystem = 3\n\
                     [logs]\nformat = 'JSON'\nmax_size = 4096\nspool = '64 Mi'";
    let clean = "engine = 'runc'\nstate_dir = '/a'\n[cores]\nsystem = '3'\n\
                     [logs]\nformat = 'json'\nmax_size = '4k'\nspool = '64m'";
    assert_eq!(parse(typed).unwrap(), parse(clean).unwrap());
    for blank in ["", "\u{feff}", " \r\n", "engine = 'Auto'"] {
        assert_eq!(parse(blank), Ok(Settings::default()));
    }
}

#[test]
fn invalid_utf8_is_rejected_with_its_line_number() {
    let error = parse_bytes(b"\n# caf\xe9").unwrap_err();
    assert!(error.contains("line 2 is not UTF-8"), "{error}");
}

#[test]
fn an_empty_parent_keeps_the_container_managers_parent() {
    let cgroups = parse("[cgroups]\nshared_parent = ''").unwrap().cgroups;
    assert_eq!(cgroups.shared_parent, None);
    assert_eq!(cgroups.reserved_parent, Cgroups::default().reserved_parent);
}

#[test]
fn errors_name_the_line_and_the_key() {
    for (text, expected) in [
        ("\n[cores]\nsytem = '0'", "line 3, \"sytem = '0'\": unknown field `sytem`"),
        ("[cores]\nsystem = '3-1'", "line 2, \"system = '3-1'\": the range 3-1 runs backwards"),
        ("state_dir = 'run'", "line 1, \"state_dir = 'run'\": the path must be absolute"),
        ("[cores\n", "line 1"),
        ("[logs]\nspool = 'lots'", "line 2, \"spool = 'lots'\": \"lots\" is not a size"),
        ("[logs]\nto = 'files'", "line 2, \"to = 'files'\": the nearest valid value is file"),
        ("[logs]\nmax_files = 0", "line 2, \"max_files = 0\""),
        ("[logs]\nmax_size = '0m'", "the size must be above 0"),
        ("[Cores]", "line 1, \"[Cores]\": unknown field `Cores`"),
        ("[cores]\nsystem = '0-4294967295'", "line 2"),
        ("[cores]\nwait = 30", "line 2, \"wait = 30\": give a time"),
        ("[cores]\nhold_for = '-1s'", "give a time"),
        ("[cores]\nhold_for = '9999999999999y'", "give a time of up to 365d"),
        ("[cores]\nmax_reserved = -1", "line 2, \"max_reserved = -1\""),
    ] {
        let error = parse(text).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn sources_are_tried_in_order() {
    let dir = tempfile::tempdir().unwrap();
    let file = |name: &str| {
        let path = dir.path().join(name);
        std::fs::write(&path, format!("state_dir = '/{name}'")).unwrap();
        path
    };
    let (option, from_env, default) = (file("option"), file("named"), file("default"));
    let missing = dir.path().join("missing");
    let load = |path: &Path, body: &str, from_env: Option<&Path>, default: &Path| {
        let source = Source { path: path.to_str().unwrap().into(), body: body.into() };
        Found::find(&source, from_env, default).and_then(Found::load).ok().map(|it| it.state_dir)
    };
    let (none, body) = (Path::new(""), "state_dir = '/body'");
    assert_eq!(load(&option, body, Some(&from_env), &default), Some("/option".into()));
    assert_eq!(load(none, body, Some(&from_env), &default), Some("/body".into()));
    assert_eq!(
        load(none, "SystemdCgroup = true", Some(&from_env), &default),
        Some("/named".into())
    );
    assert_eq!(load(none, "", None, &default), Some("/default".into()));
    assert_eq!(load(none, "", None, &missing), Some("/run/berth".into()));
    assert_eq!(load(none, "", Some(&missing), &default), None);
    assert_eq!(load(&missing, "", None, &default), None);
}

#[test]
fn a_handlers_options_may_hold_other_keys_but_no_misspelled_setting() {
    let source = |body: &str| Source { body: body.into(), ..Source::default() };
    let load = |body| Found::find(&source(body), None, Path::new("/nonexistent/a"))?.load();
    let mixed = "BinaryName = ''\nRoot = '/r'\nnext_year = [1]\nengine = 'crun'\n[cores]";
    assert_eq!(load(mixed).unwrap().engine, Engine::Runtime("crun".into()));
    let others = Vec::from_iter(source(mixed).other_options().into_iter().map(|it| it.0));
    assert_eq!(others, ["BinaryName", "Root", "next_year"]);
    for body in ["Engine = 'runc'", "engnie = 'runc'", "StateDir = '/a'", "[cpus]", "cores.a=1"] {
        let error = load(body).err().unwrap().to_string();
        assert!(error.contains("unknown field"), "{error}");
    }
    let expected = KEYS.map(|key| format!("`{key}`, ")).concat() + "`SystemdCgroup`";
    assert!(parse("BinaryName = ''").unwrap_err().contains(&expected));
}

#[test]
fn an_oversized_file_is_rejected() {
    let error = merge(&[Text::read(Path::new("/dev/zero")).unwrap()]).unwrap_err();
    assert!(error.to_string().contains("larger than"), "{error}");
}

#[test]
fn fuzz_settings_parse_or_fail_with_a_one_line_error() {
    berth_fuzz::fuzz(
        &[
            "[cores]\nsystem = '0-1'\nmax_reserved = 4",
            "[logs]\nmax_size = '1m'\nto = 'file'\ndir = '/a'",
            "cgroups.allowed_parents = ['/a']",
        ],
        |bytes, _| {
            assert!(parse_bytes(bytes).err().is_none_or(|it| !it.contains(char::is_control)));
        },
    );
}

#[test]
fn a_time_may_have_capitals_and_spaces_and_zero_needs_no_unit() {
    let cores = parse("[cores]\nhold_for = 0\nwait = ' 1M 30S '").unwrap().cores;
    assert_eq!((cores.hold_for, cores.wait), (Duration::ZERO, Duration::from_secs(90)));
}

#[test]
fn config_d_overrides_the_file_key_by_key_in_the_order_of_its_names() {
    let dir = tempfile::tempdir().unwrap();
    std::fs::create_dir(dir.path().join("config.d")).unwrap();
    let write = |name: &str, text: &str| std::fs::write(dir.path().join(name), text).unwrap();
    let main = dir.path().join("config.toml");
    let load = || Found::find(&Source::default(), None, &main)?.load();
    write("config.d/20.toml", "\u{feff}[cores]\r\nwait = '2s'\r\n");
    write("config.d/10.toml", "cores = { wait = '1s', max_reserved = 1 }");
    for ignored in ["30.toml.bak", "30.toml~", ".#30.toml"] {
        write(&format!("config.d/{ignored}"), "[");
    }
    assert_eq!(load().unwrap().cores.wait, Duration::from_secs(2));

    write("config.toml", "state_dir = '/a'\n[cores]\nmax_reserved = 9\nshare_system = false");
    let Settings { state_dir, cores, .. } = load().unwrap();
    assert_eq!((state_dir, cores.max_reserved, cores.share_system), ("/a".into(), Some(1), false));

    write("config.d/15.toml", "\n[cores]\nwiat = '1s'");
    let error = load().unwrap_err().to_string();
    assert!(error.contains("15.toml\": line 3"), "{error}");
}

#[test]
fn a_new_key_is_noticed_in_the_main_file_even_at_its_default() {
    let source = Source { body: "cores.wait = '30s'".into(), ..Source::default() };
    assert_eq!(Settings::keys_unknown_to_first_release(&source).unwrap(), ["cores.wait"]);
}

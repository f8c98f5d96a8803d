//! Tests of complete changes, on files in a temporary directory and without a containerd.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};

use super::files::Files;
use super::handler::RUNC;
use super::plan::{check_is_imported, compute_edits};
use super::snippet::render;
use super::view::{self, CRI_V2, Rules, View};
use crate::setup::edit::{Edit, apply};
use crate::setup::goal::{Goal, NAME};

const SHIM: &str = "/usr/bin/containerd-shim-berth-v2";
const ADD: Goal = Goal::Add { default: false };
const AS_DEFAULT: Goal = Goal::Add { default: true };
const MAIN: &str = "config.toml";
const DROP_IN: &str = "conf.d/berth.toml";
const ALL_RULES: [Rules; 3] = [Rules::Replace, Rules::Merge, Rules::Migrate];
const SYSTEMD_V2: &str = "version = 2\nimports = ['conf.d/*.toml']\n\n[V2.runtimes.runc]\n\
    runtime_type = 'io.containerd.runc.v2'\noptions.SystemdCgroup = true\n";

/// A directory of files, in which `V2` and `V3` stand for the `containerd` tables of the versions.
struct ConfigDir {
    dir: tempfile::TempDir,
    rules: Rules,
}

impl ConfigDir {
    fn new(rules: Rules, files: &[(&str, &str)]) -> Self {
        let config = Self { dir: tempfile::tempdir().unwrap(), rules };
        for (name, text) in files {
            let table = |plugin| format!("plugins.'{plugin}'.containerd");
            let text = text.replace("V2", &table(CRI_V2)).replace("V3", &table(view::CRI_V3));
            fs::create_dir_all(config.path(name).parent().unwrap()).unwrap();
            fs::write(config.path(name), text).unwrap();
        }
        config
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Applies a change, and returns the names of the files that it touched.
    fn run(&self, name: &str, goal: Goal) -> Result<Vec<String>, String> {
        let files = Files::around(&self.path(name), &[self.path(MAIN)]);
        let edits = files.and_then(|files| Ok(compute_edits(&files, self.rules, SHIM, goal)?.0));
        let edits = edits.map_err(|error| format!("{error:#}"))?;
        apply(&edits).unwrap();
        let name =
            |edit: &Edit| edit.file.path.strip_prefix(&self.dir).unwrap().display().to_string();
        Ok(edits.iter().map(name).collect())
    }

    #[track_caller]
    fn assert_refused(&self, name: &str, goal: Goal, parts: &[&str]) {
        let error = self.run(name, goal).unwrap_err();
        assert!(parts.iter().all(|part| error.contains(part)), "{error}");
    }

    fn view(&self) -> View {
        Files::load(&self.path(MAIN)).unwrap().view(self.rules)
    }

    fn berth(&self) -> Value {
        self.view().handler(NAME).unwrap().table
    }

    fn texts(&self) -> BTreeMap<PathBuf, String> {
        let paths = glob::glob(self.path("**/*.toml").to_str().unwrap()).unwrap().flatten();
        paths.map(|path| (path.clone(), fs::read_to_string(path).unwrap())).collect()
    }
}

/// `berth-integration` checks that the shipped examples have the same content.
#[test]
fn the_snippet_suits_the_version_of_the_format() {
    for (view, expected) in [
        (View::merge([], Rules::Replace), include_str!("../../../testdata/containerd-v2.toml")),
        (
            View::merge([json!({"version": 3})], Rules::Merge),
            include_str!("../../../testdata/containerd-v3.toml"),
        ),
    ] {
        assert_eq!(
            Vec::from_iter(render(&view, SHIM, false).unwrap().lines()),
            Vec::from_iter(expected.lines())
        );
    }
}

#[test]
fn every_way_of_writing_tables_gains_a_handler_once_and_loses_it_again() {
    for old in [
        "version = 2 # note\n[debug]\n",
        "\u{feff}version = 2\r\n# note\r\n",
        "version = 2\n# note\nV2.snapshotter = 'x'\n",
        "version = 2\n[V2]\n  default_runtime_name = 'a' # note\n  [V2.runtimes.a]\n\n# note\n[debug]\n",
        "version = 2\n[plugins.'io.containerd.grpc.v1.cri']\ncontainerd = { runtimes = { runc = {} } } # note\n",
        "version = 2\n[V2]\nruntimes.runc.options.SystemdCgroup = true\n",
        SYSTEMD_V2,
    ] {
        for rules in ALL_RULES {
            let config = ConfigDir::new(rules, &[(MAIN, old)]);
            let before = config.texts();
            for goal in [ADD, AS_DEFAULT, Goal::Remove] {
                assert_eq!(config.run(MAIN, goal).unwrap(), [MAIN], "{old}");
                assert_eq!(config.run(MAIN, goal).unwrap(), [""; 0]);
                assert_eq!(config.view().default_name() == NAME, goal == AS_DEFAULT);
                assert_eq!(config.view().handler(NAME).is_some(), goal != Goal::Remove);
            }
            let without_spaces = |texts: BTreeMap<_, String>| {
                Vec::from_iter(texts.values().map(|it| it.replace(' ', "")))
            };
            match old.contains('{') {
                true => assert_eq!(without_spaces(config.texts()), without_spaces(before)),
                false => assert_eq!(config.texts(), before),
            }
        }
    }
}

#[test]
fn a_file_that_is_missing_or_has_only_comments_gets_a_version() {
    for files in [&[][..], &[(MAIN, "# only a note")]] {
        let config = ConfigDir::new(Rules::Replace, files);
        config.run(MAIN, ADD).unwrap();
        assert_eq!(
            (config.view().merged["version"].as_i64(), config.view().handlers().len()),
            (Some(2), 2)
        );
    }
}

#[test]
fn the_default_handler_is_copied_except_for_its_shim_and_a_plain_runtime() {
    for (binary, is_kept) in
        [("", false), ("/usr/sbin/runc", false), ("crun", false), ("/opt/gpu-runc", true)]
    {
        let old = format!(
            "version = 3\n[V3]\ndefault_runtime_name = 'a'\n[V3.runtimes.a]\n\
             runtime_type = 'io.containerd.runc.v2'\nruntime_path = '/shim'\npod_annotations = ['a.*']\n\
             base_runtime_spec = '/base'\nnext_year = 1\ncni_conf_dir = ''\n\
             options = {{ binaryName = '{binary}', SystemdCgroup = true, IoUid = 0 }}\n\
             [plugins.'io.containerd.cri.v1.images'.runtime_platforms.a]\nsnapshotter = 'soci'\n"
        );
        let config = ConfigDir::new(Rules::Merge, &[(MAIN, &old)]);
        let before = config.texts();
        config.run(MAIN, ADD).unwrap();
        let mut expected = json!({
            "runtime_type": RUNC,
            "runtime_path": SHIM,
            "pod_annotations": ["a.*", "berth.*", "berth.*/*"],
            "base_runtime_spec": "/base",
            "next_year": 1,
            "options": {"SystemdCgroup": true, "IoUid": 0},
        });
        if is_kept {
            expected["options"]["binaryName"] = binary.into();
        }
        assert_eq!(config.berth(), expected);
        let platforms = &config.view().merged["plugins"][view::IMAGES]["runtime_platforms"];
        assert_eq!(platforms[NAME], json!({"snapshotter": "soci"}));
        config.run(MAIN, Goal::Remove).unwrap();
        assert_eq!(config.texts(), before);
    }
}

#[test]
fn the_options_of_another_kind_of_shim_are_not_copied() {
    let with_kata = format!(
        "{SYSTEMD_V2}[V2]\ndefault_runtime_name = 'vm'\n\
         [V2.runtimes.vm]\nruntime_type = 'io.containerd.kata.v2'\noptions.ConfigPath = '/vm.toml'\n"
    );
    let config = ConfigDir::new(Rules::Replace, &[(MAIN, &with_kata)]);
    config.run(MAIN, ADD).unwrap();
    assert_eq!(config.berth()["options"], json!({"SystemdCgroup": true}));
}

#[test]
fn an_existing_handler_gains_missing_keys_and_keeps_its_values() {
    let old = format!(
        "{SYSTEMD_V2}options.BinaryName = 'gpu'\n[V2.runtimes.berth]\nruntime_type = 'io.containerd.berth.v2'\n\
         pod_annotations = [\n 'a.*', # note\n]\noptions.binaryname = ''\n"
    );
    let config = ConfigDir::new(Rules::Replace, &[(MAIN, &old)]);
    config.run(MAIN, ADD).unwrap();
    assert_eq!(config.berth()["options"], json!({"binaryname": "", "SystemdCgroup": true}));
    assert_eq!(config.berth()["pod_annotations"], json!(["a.*", "berth.*", "berth.*/*"]));
    assert!(config.texts()[&config.path(MAIN)].contains("# note"));

    let narrowed = config.texts()[&config.path(MAIN)].replace("berth.*", "berth.cores");
    let config = ConfigDir::new(Rules::Replace, &[(MAIN, &narrowed)]);
    assert_eq!(config.run(MAIN, ADD).unwrap(), [""; 0]);
    assert_eq!(
        config.view().handler(NAME).unwrap().restricted_patterns(),
        ["berth.cores", "berth.cores/*"]
    );
}

#[test]
fn a_default_that_would_change_kubelets_cgroup_driver_is_refused() {
    let old = format!(
        "{SYSTEMD_V2}[V2.runtimes.berth]\nruntime_type = 'io.containerd.berth.v2'\n\
         [V2.runtimes.crun]\nruntime_type = 'io.containerd.runc.v2'\noptions.BinaryName = 'crun'\n"
    );
    let config = ConfigDir::new(Rules::Merge, &[(MAIN, &old)]);
    config.assert_refused(MAIN, AS_DEFAULT, &["cgroup driver"]);
    config.run(MAIN, Goal::Remove).and_then(|_| config.run(MAIN, AS_DEFAULT)).unwrap();
    assert_eq!(config.view().reports_systemd(), Some(true));
}

#[test]
fn under_containerd_1_the_handler_goes_to_the_last_file_with_a_cri_section() {
    let inner = SYSTEMD_V2.replace("conf.d/*.toml", "../config.toml");
    let files = [(MAIN, SYSTEMD_V2), ("conf.d/a.toml", &inner), ("conf.d/z.toml", "[debug]")];
    let config = ConfigDir::new(Rules::Replace, &files);
    config.assert_refused(DROP_IN, ADD, &["whole CRI section", "--file", "conf.d/a.toml"]);
    assert_eq!(config.run(MAIN, AS_DEFAULT).unwrap(), ["conf.d/a.toml"]);

    let config =
        ConfigDir::new(Rules::Replace, &[(MAIN, "version = 2\nimports = ['conf.d/*.toml']")]);
    let before = config.texts();
    assert_eq!(config.run(DROP_IN, ADD).unwrap(), [DROP_IN]);
    config.run(MAIN, Goal::Remove).unwrap();
    assert_eq!(config.texts(), before);
}

#[test]
fn under_containerd_2_the_handler_goes_to_a_file_of_the_effective_version() {
    let v3 = SYSTEMD_V2.replace("V2", "V3").replace("= 2", "= 3");
    for (main, import, changed) in [
        (SYSTEMD_V2, "version = 3", "conf.d/a.toml"),
        (SYSTEMD_V2, "[debug]", MAIN),
        (&v3, "version = 2\n[V2.runtimes.gpu]", MAIN),
        ("version = 3\nimports = ['conf.d/a.toml']", SYSTEMD_V2, "conf.d/a.toml"),
    ] {
        let config = ConfigDir::new(Rules::Merge, &[(MAIN, main), ("conf.d/a.toml", import)]);
        assert_eq!(config.run(MAIN, ADD).unwrap(), [changed], "{main} with {import}");
        config.run(MAIN, Goal::Remove).unwrap();
        assert!(config.view().handler(NAME).is_none() && config.path(changed).exists());
    }
}

#[test]
fn a_drop_in_inherits_from_the_main_file_and_is_deleted_when_empty() {
    for rules in [Rules::Merge, Rules::Migrate] {
        let config = ConfigDir::new(rules, &[(MAIN, SYSTEMD_V2)]);
        let before = config.texts();
        assert_eq!(config.run(DROP_IN, AS_DEFAULT).unwrap(), [DROP_IN]);
        assert_eq!(config.berth()["options"]["SystemdCgroup"], true);
        assert_eq!(config.run(MAIN, AS_DEFAULT).unwrap(), [""; 0]);
        config.run(DROP_IN, Goal::Remove).unwrap();
        assert_eq!(config.texts(), before);
    }
}

#[test]
fn the_default_is_set_where_nothing_overrides_it_and_no_backup_is_imported() {
    let main = SYSTEMD_V2.replace("*.toml", "*");
    let config = ConfigDir::new(
        Rules::Merge,
        &[(MAIN, &main), ("conf.d/z.toml", "V2.default_runtime_name = 'runc'\n")],
    );
    let before = config.texts();
    config.assert_refused(DROP_IN, AS_DEFAULT, &["overridden by", "z.toml"]);
    assert_eq!(config.run(MAIN, AS_DEFAULT).unwrap(), [MAIN, "conf.d/z.toml"]);
    assert_eq!(config.view().default_name(), NAME);
    config.run(MAIN, Goal::Remove).unwrap();
    assert_eq!((config.texts(), config.path("conf.d").read_dir().unwrap().count()), (before, 1));
}

#[test]
fn comments_above_a_removed_handler_are_kept() {
    let berth = "# note\n[V2.runtimes.berth]\nruntime_type = 'io.containerd.berth.v2'\n";
    for rest in ["", "[debug]\n"] {
        let config =
            ConfigDir::new(Rules::Merge, &[(MAIN, &format!("version = 2\n{berth}{rest}"))]);
        config.run(MAIN, Goal::Remove).unwrap();
        assert_eq!(config.texts()[&config.path(MAIN)], format!("version = 2\n# note\n{rest}"));
    }
}

#[test]
fn a_generated_file_is_refused_with_what_to_use_instead() {
    for (header, rules, parts) in [
        (
            "# Generated. DO NOT EDIT. Use config.toml.tmpl.",
            Rules::Replace,
            ["generated; change", "/config.toml.tmpl"],
        ),
        ("# generated, do not edit", Rules::Merge, ["drop-in", DROP_IN]),
        ("#\n# Don't   edit!", Rules::Replace, ["generated", "template"]),
        ("# k0s_managed=true", Rules::Replace, ["drop-in", "containerd.d/berth.toml"]),
        ("# Ansible managed", Rules::Replace, ["generated", "template"]),
    ] {
        let config = ConfigDir::new(rules, &[(MAIN, &format!("{header}\n{SYSTEMD_V2}"))]);
        config.assert_refused(MAIN, ADD, &parts);
    }
    let config = ConfigDir::new(Rules::Replace, &[(MAIN, SYSTEMD_V2), ("config-v3.toml.tmpl", "")]);
    config.assert_refused(MAIN, ADD, &["config-v3.toml.tmpl"]);
    let once = format!("# Generated by containerd config default\n{SYSTEMD_V2}# do not edit that");
    assert_eq!(ConfigDir::new(Rules::Replace, &[(MAIN, &once)]).run(MAIN, ADD).unwrap(), [MAIN]);
}

#[test]
fn a_refusal_says_why() {
    for (old, reason) in [
        ("version = 2\n[plugins", "line 2 is not TOML"),
        ("disabled_plugins = ['cri']", "version 1"),
        ("version = '2'", "not one that containerd has"),
        ("version = 2\nplugins = 4", "not a table"),
        ("version = 2\nV2.runtimes.berth.runtime_type = 'x'", "another handler"),
        ("version = 2\nV2.default_runtime_name = 'gone'", "\"gone\" would not exist"),
        ("version = 2\nimports = 'a'", "not a list"),
        ("version = 2\nimports = ['gone.toml']", "gone.toml\": it does not exist"),
        ("version = 2\nimports = ['bad']", "bad\": line 1 is not TOML"),
    ] {
        ConfigDir::new(Rules::Replace, &[(MAIN, old), ("bad", "[")]).assert_refused(
            MAIN,
            ADD,
            &[reason],
        );
    }
}

#[test]
fn a_drop_in_that_nothing_imports_is_refused_where_containerd_is_installed() {
    let check = |files: &[_], is_installed| {
        let files = Files::around(&ConfigDir::new(Rules::Merge, files).path(DROP_IN), &[]).unwrap();
        check_is_imported(&files, is_installed).map_err(|error| error.to_string())
    };
    assert!(check(&[], true).unwrap_err().contains("no main file"));
    assert_eq!(check(&[], false), Ok(()));
    let config = ConfigDir::new(Rules::Merge, &[(MAIN, "version = 3")]);
    let error = check_is_imported(&Files::around(&config.path(DROP_IN), &[]).unwrap(), false);
    assert!(error.unwrap_err().to_string().contains("does not import it"));
}

#[test]
fn fuzz_a_file_that_is_accepted_gains_one_handler() {
    let samples = [
        "version = 2\n[plugins.'io.containerd.grpc.v1.cri']\ncontainerd.runtimes.runc.options.a = 1 # b\n",
        "version = 3\nplugins = { 'io.containerd.cri.v1.runtime'.containerd.runtimes.berth = {} }",
    ];
    berth_fuzz::fuzz(&samples, |bytes, text| {
        let config = ConfigDir::new(ALL_RULES[bytes.len() % 3], &[(MAIN, text)]);
        let Ok(files) = Files::load(&config.path(MAIN)) else { return };
        let _ = compute_edits(&files, config.rules, SHIM, Goal::Remove);
        if let Ok((edits, _)) = compute_edits(&files, config.rules, SHIM, AS_DEFAULT) {
            fs::write(config.path(MAIN), edits[0].text.as_ref().unwrap()).unwrap();
            assert_eq!(config.view().default_name(), NAME);
            assert_eq!(config.run(MAIN, AS_DEFAULT).unwrap(), [""; 0]);
        }
    });
}

//! `berth_config`: the settings.

use std::io;
use std::num::NonZeroU32;
use std::path::PathBuf;

use anyhow::Result;
use berth_config::{
    CgroupPath, Cgroups, Cores, CpuSet, Engine, LogFormat, LogTo, Logs, Settings, SettingsError,
    Size, Source, WhenFull,
};
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::shape::{Data, Keyword, SendError, Serde};
use crate::support::{assert_json, assert_keywords, cpus, path};

const EVERY_SETTING: &str = "
state_dir = '/run/other'
engine = 'crun'
[cores]
system = '0-1'
share_system = false
allow_host_isolation = true
max_per_container = 2
max_reserved = 3
[cgroups]
reserved_parent = '/reserved'
shared_parent = ''
allowed_parents = ['/allowed']
[logs]
to = 'both'
dir = '/logs'
format = 'json'
max_size = '1k'
max_files = 2
keep = '3k'
spool = '4k'
when_full = 'drop'
nomad_alloc_dir = '/alloc'
";

#[test]
fn types_and_signatures_are_unchanged() {
    exhaustive_struct!(Settings {
        state_dir: PathBuf,
        engine: Engine,
        cores: Cores,
        cgroups: Cgroups
    });
    exhaustive_struct!(Cores {
        system: Option<CpuSet>,
        share_system: bool,
        allow_host_isolation: bool,
        max_per_container: Option<usize>,
        max_reserved: Option<usize>,
    });
    exhaustive_struct!(Cgroups {
        reserved_parent: Option<CgroupPath>,
        shared_parent: Option<CgroupPath>,
        allowed_parents: Vec<CgroupPath>,
    });
    exhaustive_struct!(Source { path: String, body: Vec<u8> });
    public_fields!(Logs {
        to: LogTo,
        dir: PathBuf,
        format: LogFormat,
        max_size: Size,
        max_files: NonZeroU32,
        keep: Size,
        spool: Size,
        when_full: WhenFull,
        nomad_alloc_dir: Option<PathBuf>,
    });
    exhaustive_enum!(Engine { Auto, Native, Runtime(name: String) });
    exhaustive_enum!(LogTo { Engine, File, Both });
    exhaustive_enum!(LogFormat { Cri, Json, Raw });
    exhaustive_enum!(WhenFull { Block, Drop });
    exhaustive_enum!(SettingsError {
        Read { path: PathBuf, source: io::Error },
        Invalid { origin: String, problem: String },
    });

    implements!([Settings, Engine]: Data + Default);
    implements!([Cores, Cgroups]: Data + Default + DeserializeOwned);
    implements!([Source, Logs]: Data + Default + Serde);
    implements!([LogTo, LogFormat, WhenFull]: Keyword);
    implements!([SettingsError]: SendError);

    let _: fn(&Source) -> Result<Settings, SettingsError> = Settings::load;
    let _: fn(&Source) -> Result<(Settings, Logs), SettingsError> = Settings::load_with_logs;
}

#[test]
fn every_setting_is_loaded_from_a_body_or_a_file() -> Result<()> {
    let expected = Settings {
        state_dir: "/run/other".into(),
        engine: Engine::Runtime("crun".to_owned()),
        cores: Cores {
            system: Some(cpus("0-1")),
            share_system: false,
            allow_host_isolation: true,
            max_per_container: Some(2),
            max_reserved: Some(3),
        },
        cgroups: Cgroups {
            reserved_parent: Some(path("/reserved")),
            shared_parent: None,
            allowed_parents: vec![path("/allowed")],
        },
    };
    let body = Source { path: String::new(), body: EVERY_SETTING.into() };
    assert_eq!(Settings::load(&body)?, expected);

    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, EVERY_SETTING)?;
    let source = Source { path: file.path().display().to_string(), body: Vec::new() };
    let (settings, logs) = Settings::load_with_logs(&source)?;
    assert_eq!(settings, expected);
    assert_eq!((logs.to, logs.format), (LogTo::Both, LogFormat::Json));
    assert_eq!([logs.max_size, logs.keep, logs.spool], [1024, 3072, 4096].map(Size));
    assert_eq!((logs.max_files.get(), logs.when_full), (2, WhenFull::Drop));
    assert_eq!(serde_json::from_value::<Logs>(serde_json::to_value(&logs)?)?, logs);
    assert_eq!((logs.dir, logs.nomad_alloc_dir), ("/logs".into(), Some("/alloc".into())));
    Ok(())
}

#[test]
fn the_defaults_are_unchanged() -> Result<()> {
    let cores = Cores {
        system: None,
        share_system: true,
        allow_host_isolation: false,
        max_per_container: None,
        max_reserved: None,
    };
    let cgroups = Cgroups {
        reserved_parent: Some(path("/berth/reserved")),
        shared_parent: Some(path("/berth/shared")),
        allowed_parents: Vec::new(),
    };
    assert_eq!((&Cores::default(), &Cgroups::default()), (&cores, &cgroups));
    let engine = Engine::Auto;
    assert_eq!(Engine::default(), engine);
    assert_eq!(
        Settings::default(),
        Settings { state_dir: "/run/berth".into(), engine, cores, cgroups }
    );
    let logs = json!({
        "to": "engine", "dir": "/var/log/berth", "format": "cri", "max_size": "10MiB",
        "max_files": 5, "keep": "512MiB", "spool": "64MiB", "when_full": "block",
    });
    assert_eq!(serde_json::from_value::<Logs>(logs)?, Logs::default());
    Ok(())
}

#[test]
fn serde_forms_are_unchanged() -> Result<()> {
    let cores: Cores = serde_json::from_value(json!({"max_reserved": 4}))?;
    assert_eq!(cores, Cores { max_reserved: Some(4), ..Cores::default() });
    assert!(serde_json::from_value::<Cores>(json!({"unknown": 1})).is_err());
    let cgroups: Cgroups = serde_json::from_value(json!({"shared_parent": ""}))?;
    assert_eq!(cgroups, Cgroups { shared_parent: None, ..Cgroups::default() });
    assert_json(&Source { path: "/a".into(), body: vec![1] }, json!({"path": "/a", "body": [1]}));
    assert_keywords(&[(LogTo::Engine, "engine"), (LogTo::File, "file"), (LogTo::Both, "both")]);
    assert_keywords(&[(LogFormat::Cri, "cri"), (LogFormat::Json, "json"), (LogFormat::Raw, "raw")]);
    assert_keywords(&[(WhenFull::Block, "block"), (WhenFull::Drop, "drop")]);
    Ok(())
}

#[test]
fn a_missing_file_and_an_invalid_value_are_different_errors() {
    let missing = Settings::load(&Source { path: "/nonexistent".into(), ..Source::default() });
    let error = missing.unwrap_err();
    assert!(std::error::Error::source(&error).is_some_and(|cause| cause.is::<io::Error>()));
    assert!(matches!(error, SettingsError::Read { path, source }
        if path.as_os_str() == "/nonexistent" && source.kind() == io::ErrorKind::NotFound));
    let invalid =
        Settings::load(&Source { body: "cores.system = 'x'".into(), ..Source::default() });
    assert!(matches!(invalid, Err(SettingsError::Invalid { .. })));
}

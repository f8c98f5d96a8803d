//! `berth_hooks`: `Error`, its conversions, and the `messages` module.

use std::io;
use std::path::{Path, PathBuf};

use berth_config::{CgroupPath, CgroupPathError, Quoted, RequestError};
use berth_hooks::cgroup::systemd::BusError;
use berth_hooks::files::FileError;
use berth_hooks::ledger::Corrupt;
use berth_hooks::placement::{Reason, Refusal};
use berth_hooks::{Error, ParentError, messages};

use crate::shape::{Auto, SendError};

#[test]
fn types_and_signatures_are_unchanged() {
    exhaustive_enum!(Error {
        Request(error: RequestError),
        Parent(error: ParentError),
        Refused(refusal: Refusal),
        File(error: FileError),
        Systemd(error: BusError),
        Spec(problem: String),
        CgroupInUse(cgroup: CgroupPath),
        NotRecorded(cgroup: CgroupPath),
        CorruptRecord { path: PathBuf, problem: String },
        NoCpuset(cgroup: CgroupPath),
        HostIsolationForbidden,
        NoPartition(problem: String),
    });
    exhaustive_enum!(ParentError {
        Path(error: CgroupPathError),
        NotAllowed(parent: CgroupPath),
        WouldEscape(what: &'static str),
        Root,
        UnitName(name: Quoted, kind: &'static str),
    });
    exhaustive_enum!(BusError {
        Connect(error: io::Error),
        Io(error: io::Error),
        Refused { method: &'static str, name: String, reason: String },
        Job { method: &'static str, result: String },
    });
    implements!([Error, BusError]: SendError);
    implements!([ParentError]: SendError + Auto + Eq);

    let _: fn(&'static str) = messages::to_stderr;
    let _: fn(&(dyn std::error::Error + 'static)) -> String = messages::chain;
}

#[test]
fn each_cause_converts_to_its_variant() {
    let path_error: CgroupPathError = "a".parse::<CgroupPath>().unwrap_err();
    assert!(matches!(ParentError::from(path_error).into(), Error::Parent(ParentError::Path(_))));
    let bus_error = BusError::from(io::Error::other("cause"));
    assert!(matches!(bus_error.into(), Error::Systemd(BusError::Io(_))));
    assert!(matches!(
        RequestError::BothReservations.into(),
        Error::Request(RequestError::BothReservations)
    ));
    assert!(matches!(
        Refusal::from(Reason::TooFew { wanted: 1 }).into(),
        Error::Refused(Refusal { reason: Reason::TooFew { wanted: 1 }, .. })
    ));
    let corrupt = Corrupt { path: "/a".into(), problem: "b".into() };
    assert!(matches!(corrupt.into(), Error::CorruptRecord { path, problem }
        if path == Path::new("/a") && problem == "b"));
}

#[test]
fn an_error_keeps_its_cause() {
    let error = Error::from(FileError::at("read", Path::new("/a"))(io::Error::other("the cause")));
    assert!(matches!(error, Error::File(_)));
    assert!(std::error::Error::source(&error).is_some_and(|cause| cause.is::<io::Error>()));
    assert_eq!(messages::chain(&error), format!("{error}: the cause"));
}

#[test]
fn the_logger_can_be_installed_twice() {
    messages::to_stderr("release");
    messages::to_stderr("release");
    assert_eq!(log::max_level(), log::LevelFilter::Warn);
}

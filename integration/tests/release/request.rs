//! `berth_config`: annotations.

use std::fmt::Display;
use std::num::NonZeroU32;

use berth_config::{
    CgroupPath, CpuSet, ExecCpus, ExecOom, Isolation, LogTo, Numa, Quoted, Request, RequestError,
    Reservation, Scope, Smt, WhenFull,
};

use crate::shape::{Auto, Data, Keyword, SendError};
use crate::support::{assert_keywords, cpus, path};

#[test]
fn types_and_signatures_are_unchanged() {
    exhaustive_struct!(Request {
        reservation: Option<Reservation>,
        reservation_is_targeted: bool,
        smt: Smt,
        numa: Numa,
        isolation: Isolation,
        cgroup_parent: Option<CgroupPath>,
        exec_cpus: ExecCpus,
        exec_oom: ExecOom,
        log: Option<LogTo>,
        log_full: Option<WhenFull>,
    });
    exhaustive_enum!(Reservation { Count(count: NonZeroU32), Exact(cpus: CpuSet) });
    exhaustive_enum!(Scope { Alone, Pause, InPod(name: &str) });
    exhaustive_enum!(Smt { Pack, Whole, Off });
    exhaustive_enum!(Numa { Prefer, Require, Spread, Node(node: u32) });
    exhaustive_enum!(Isolation { Containers, Host });
    exhaustive_enum!(ExecCpus { First, All });
    exhaustive_enum!(ExecOom { First, Equal });
    exhaustive_enum!(RequestError {
        UnknownKey { key: Quoted, value: Quoted, nearest: &'static str },
        BadValue { key: Quoted, value: Quoted, problem: String },
        BothReservations,
        NoReservation(key: &'static str),
    });

    implements!([Request]: Data + Default);
    implements!([Reservation]: Data);
    implements!([Scope<'_>]: Data + Copy);
    implements!([Numa]: Data + Copy + Default + Display);
    implements!([Smt, Isolation, ExecCpus, ExecOom]: Keyword + Default);
    implements!([RequestError]: SendError + Auto + Eq);

    type Annotation = (&'static str, &'static str);
    let _: fn(Vec<Annotation>, Scope<'_>) -> Result<Request, RequestError> = Request::parse;
    let _: fn(&[Annotation], Vec<&'static str>) -> Result<Request, RequestError> =
        Request::parse_with_meta;
    let _: fn(&str) -> bool = Request::is_key;
    let _: fn(&Request) -> Option<&'static str> = Request::key_that_needs_a_reservation;
    let _: fn(&Reservation) -> usize = Reservation::count;
    let _: fn(Numa) -> bool = Numa::binds_memory;
}

#[test]
fn every_annotation_is_parsed() {
    let annotations = [
        ("berth.cores", "1"),
        ("berth.cpuset/app", "2-3"),
        ("berth.smt", "whole"),
        ("berth.numa", "1"),
        ("berth.isolation", "host"),
        ("berth.cgroup-parent", "/a"),
        ("berth.exec-cpus", "first"),
        ("berth.exec-oom", "equal"),
        ("berth.log", "file"),
        ("berth.log-full", "drop"),
    ];
    let expected = Request {
        reservation: Some(Reservation::Exact(cpus("2-3"))),
        reservation_is_targeted: true,
        smt: Smt::Whole,
        numa: Numa::Node(1),
        isolation: Isolation::Host,
        cgroup_parent: Some(path("/a")),
        exec_cpus: ExecCpus::First,
        exec_oom: ExecOom::Equal,
        log: Some(LogTo::File),
        log_full: Some(WhenFull::Drop),
    };
    assert_eq!(Request::parse(annotations, Scope::InPod("app")).as_ref(), Ok(&expected));
    assert_eq!(expected.reservation.as_ref().map(Reservation::count), Some(2));
    let reservation = |scope| Request::parse(annotations, scope).unwrap().reservation;
    assert_eq!(reservation(Scope::InPod("other")), Some(Reservation::Count(NonZeroU32::MIN)));
    assert_eq!(reservation(Scope::Pause), None);
    assert_eq!(["Berth.x", "berthing"].map(Request::is_key), [true, false]);
}

#[test]
fn the_defaults_are_unchanged() {
    let expected = Request {
        reservation: None,
        reservation_is_targeted: false,
        smt: Smt::Pack,
        numa: Numa::Prefer,
        isolation: Isolation::Containers,
        cgroup_parent: None,
        exec_cpus: ExecCpus::All,
        exec_oom: ExecOom::First,
        log: None,
        log_full: None,
    };
    assert_eq!(Request::default(), expected);
    assert_eq!(expected.key_that_needs_a_reservation(), None);
    let isolated = Request { isolation: Isolation::Host, ..expected };
    assert_eq!(isolated.key_that_needs_a_reservation(), Some("berth.isolation"));
}

#[test]
fn an_annotation_overrides_a_nomad_meta_key() {
    let environment = ["NOMAD_META_berth_exec_cpus=first", "NOMAD_META_berth_log=both"];
    let expected =
        Request { exec_cpus: ExecCpus::First, log: Some(LogTo::File), ..Request::default() };
    assert_eq!(Request::parse_with_meta(&[("berth.log", "file")], environment), Ok(expected));
}

#[test]
fn invalid_annotations_give_their_errors() {
    let error = |annotations: &[(&str, &str)]| {
        Request::parse(annotations.iter().copied(), Scope::Alone).unwrap_err()
    };
    let (key, value) = (Quoted::new("berth.core"), Quoted::new("1"));
    let unknown = RequestError::UnknownKey { key, value, nearest: "berth.cores" };
    assert_eq!(error(&[("berth.core", "1")]), unknown);
    assert!(matches!(error(&[("berth.cores", "0")]), RequestError::BadValue { key, value, .. }
        if key == Quoted::new("berth.cores") && value == Quoted::new("0")));
    assert_eq!(
        error(&[("berth.cores", "1"), ("berth.cpuset", "1")]),
        RequestError::BothReservations
    );
}

#[test]
fn keywords_are_unchanged() {
    assert_keywords(&[(Smt::Pack, "pack"), (Smt::Whole, "whole"), (Smt::Off, "off")]);
    assert_keywords(&[(Isolation::Containers, "containers"), (Isolation::Host, "host")]);
    assert_keywords(&[(ExecCpus::First, "first"), (ExecCpus::All, "all")]);
    assert_keywords(&[(ExecOom::First, "first"), (ExecOom::Equal, "equal")]);
    let numa = [Numa::Prefer, Numa::Require, Numa::Spread, Numa::Node(1)];
    assert_eq!(numa.map(|numa| numa.to_string()), ["prefer", "require", "spread", "1"]);
    assert_eq!(numa.map(Numa::binds_memory), [false, true, false, true]);
}

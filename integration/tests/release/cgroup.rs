//! `berth_hooks::cgroup`, on real cgroups of either version.

use std::fmt::Debug;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use berth_config::{CgroupPath, CpuSet};
use berth_hooks::Error;
use berth_hooks::cgroup::systemd::{BusError, Opening, Property, Scope, Value};
use berth_hooks::cgroup::{Cgroup, Driver, Hierarchy, Layout, Version};
use berth_hooks::files::FileError;
use serde_json::json;

use crate::shape::{Auto, Data, Serde};
use crate::support::{IdleProcess, assert_json, cpus, in_sandbox, in_systemd_sandbox, path};

#[test]
fn types_and_signatures_are_unchanged() {
    exhaustive_enum!(Version { V1, V2 });
    exhaustive_enum!(Driver { Cgroupfs, Systemd });
    exhaustive_struct!(Hierarchy { mount: PathBuf, controllers: String });
    implements!([Version]: Data + Copy);
    implements!([Driver]: Data + Copy + Default + Serde);
    implements!([Hierarchy]: Data);
    implements!([Layout, Cgroup]: Debug + Clone + Unpin + UnwindSafe + RefUnwindSafe + 'static);

    let _: fn(&Hierarchy) -> bool = Hierarchy::is_unified;
    let _: fn() -> Result<Layout, Error> = Layout::detect;
    let _: fn(&Layout, CgroupPath) -> Cgroup = Layout::cgroup;
    let _: fn(&Layout) -> Version = Layout::version;
    let _: fn(&Layout) -> &[Hierarchy] = Layout::hierarchies;

    let _: fn(Cgroup, Driver) -> Cgroup = Cgroup::with_driver;
    let _: fn(&Cgroup) -> Driver = Cgroup::driver;
    let _: fn(&Cgroup) -> Option<Scope<'_>> = Cgroup::scope;
    let _: fn(&Cgroup) -> &CgroupPath = Cgroup::path;
    let _: fn(&Cgroup) -> &Layout = Cgroup::layout;
    let _: fn(&Cgroup, &Hierarchy) -> PathBuf = Cgroup::dir_in;
    let _: fn(&Cgroup, &str) -> Option<PathBuf> = Cgroup::dir;
    let _: fn(&Cgroup) -> Option<PathBuf> = Cgroup::unified_dir;
    let _: fn(&Cgroup) -> bool = Cgroup::exists;
    let _: fn(&Cgroup, &CpuSet, Option<&Opening>) -> Result<(), Error> = Cgroup::create;
    let _: fn(&Cgroup) -> Result<bool, FileError> = Cgroup::is_populated;
    let _: fn(&Cgroup) -> Result<Vec<u32>, FileError> = Cgroup::processes;
    let _: fn(&Cgroup) -> Result<Vec<CgroupPath>, FileError> = Cgroup::subtree;
    let _: fn(&Cgroup) -> Result<(), Error> = Cgroup::remove;
    let _: fn(&Cgroup) -> Result<CpuSet, Error> = Cgroup::cpus_of_parent;
    let _: fn(&Cgroup) -> Result<CpuSet, Error> = Cgroup::effective_cpus;
    let _: fn(&Cgroup, &CpuSet) -> Result<(), Error> = Cgroup::set_cpus;
    let _: fn(&Cgroup) -> Result<(), Error> = Cgroup::check_can_isolate;
}

#[test]
fn systemd_types_and_signatures_are_unchanged() {
    exhaustive_struct!(Opening { pid: u32, properties: Vec<Property> });
    exhaustive_enum!(Value {
        Bool(value: bool),
        Number(value: u64),
        Text(value: String),
        Bytes(value: Vec<u8>),
        Numbers(value: Vec<u32>),
        Pairs(value: Vec<(String, String)>),
        Properties(value: Vec<Property>),
        NoUnits,
    });
    implements!([Opening]: Auto + Debug + Clone);
    implements!([Value]: Data + for<'a> From<&'a CpuSet>);
    implements!([Scope<'_>]: Auto + Debug + Copy);
    let _: fn(Property) -> (&'static str, Value) = std::convert::identity;
    let _: fn(Scope<'static>, &[Property]) -> Result<(), BusError> = Scope::set;
}

#[test]
fn drivers_and_cpu_masks_have_their_encodings() {
    assert_json(&Driver::default(), json!("cgroupfs"));
    assert_json(&Driver::Systemd, json!("systemd"));
    assert_eq!(Value::from(&cpus("0,9")), Value::Bytes(vec![1, 2, 0, 0, 0, 0, 0, 0]));
}

#[test]
fn the_layout_matches_the_mounts() -> Result<()> {
    in_sandbox(|| {
        let layout = Layout::detect()?;
        let cgroup = layout.cgroup(path("/test/a"));
        assert_eq!((cgroup.path(), cgroup.driver()), (&path("/test/a"), Driver::Cgroupfs));
        assert_eq!(cgroup.layout().hierarchies(), layout.hierarchies());
        for hierarchy @ Hierarchy { mount, controllers } in layout.hierarchies() {
            assert_eq!(cgroup.dir_in(hierarchy), mount.join("test/a"));
            assert_eq!(hierarchy.is_unified(), mount.join("cgroup.controllers").exists());
            assert_eq!(hierarchy.is_unified(), controllers.is_empty());
        }
        let unified = layout.hierarchies().iter().find(|hierarchy| hierarchy.is_unified());
        assert_eq!(cgroup.unified_dir(), unified.map(|hierarchy| cgroup.dir_in(hierarchy)));

        if Path::new("/sys/fs/cgroup/cgroup.controllers").exists() {
            assert_eq!(layout.version(), Version::V2);
            assert_eq!(cgroup.dir("cpuset"), Some("/sys/fs/cgroup/test/a".into()));
            cgroup.check_can_isolate()?;
        } else {
            assert_eq!(layout.version(), Version::V1);
            assert_eq!(cgroup.dir("cpuset"), Some("/sys/fs/cgroup/cpuset/test/a".into()));
            assert!(matches!(cgroup.check_can_isolate(), Err(Error::NoPartition(_))));
        }
        Ok(())
    })
}

#[test]
fn a_cgroup_is_created_narrowed_and_removed_with_its_children() -> Result<()> {
    in_sandbox(|| {
        let layout = Layout::detect()?;
        let [parent, child] = ["/test/a", "/test/a/b"].map(|text| layout.cgroup(path(text)));
        assert!(!parent.exists());
        assert_eq!(parent.cpus_of_parent()?, cpus("0-1"));
        parent.create(&cpus("0-1"), None)?;
        child.create(&cpus("0-1"), None)?;
        assert!(parent.exists() && !parent.is_populated()?);
        assert_eq!(parent.subtree()?, [path("/test/a"), path("/test/a/b")]);

        let process = IdleProcess::spawn_in(&child)?;
        assert!(parent.is_populated()?);
        assert_eq!(parent.processes()?, [process.pid()]);
        parent.set_cpus(&cpus("1"))?;
        assert_eq!((child.effective_cpus()?, process.mask()), (cpus("1"), "1".into()));
        assert!(matches!(child.set_cpus(&cpus("8191")), Err(Error::File(_))));

        drop(process);
        parent.remove()?;
        assert!(layout.hierarchies().iter().all(|hierarchy| !parent.dir_in(hierarchy).exists()));
        Ok(())
    })
}

#[test]
fn a_scope_needs_systemd() -> Result<()> {
    in_sandbox(|| {
        let cgroup = Layout::detect()?.cgroup(path("/system.slice/test.scope"));
        assert!(cgroup.scope().is_none());
        let cgroup = cgroup.with_driver(Driver::Systemd);
        let scope = cgroup.scope().context("no scope")?;
        assert!(matches!(scope.set(&[("TasksMax", Value::Number(9))]), Err(BusError::Connect(_))));

        cgroup.create(&cpus("0"), None)?;
        assert!(!cgroup.exists());
        let opening = Opening { pid: std::process::id(), properties: Vec::new() };
        assert!(matches!(
            cgroup.create(&cpus("0"), Some(&opening)),
            Err(Error::Systemd(BusError::Connect(_)))
        ));
        Ok(())
    })
}

#[test]
#[ignore = "needs systemd"]
fn a_scope_is_started_changed_and_stopped() -> Result<()> {
    in_systemd_sandbox(|| {
        let tasks_max = || {
            let arguments = ["show", "--value", "--property=TasksMax", "test.scope"];
            Command::new("systemctl").args(arguments).output().map(|output| output.stdout)
        };
        let cgroup = Layout::detect()?.cgroup(path("/system.slice/test.scope"));
        let cgroup = cgroup.with_driver(Driver::Systemd);
        let process = IdleProcess::spawn()?;
        // On cgroup v1, systemd removes a scope's directory from each hierarchy that no property needs.
        let accounting = ["BlockIOAccounting", "CPUAccounting", "MemoryAccounting"];
        let mut properties = Vec::from(accounting.map(|name| (name, Value::Bool(true))));
        properties.push(("TasksMax", Value::Number(8)));
        properties.push(("DevicePolicy", Value::Text("closed".to_owned())));
        cgroup.create(&cpus("1"), Some(&Opening { pid: process.pid(), properties }))?;
        assert_eq!((cgroup.effective_cpus()?, tasks_max()?), (cpus("1"), "8\n".into()));

        let scope = cgroup.scope().context("no scope")?;
        scope.set(&[("TasksMax", Value::Number(9))])?;
        assert_eq!(tasks_max()?, b"9\n");
        let unknown = scope.set(&[("NoSuchProperty", Value::Bool(true))]);
        assert!(matches!(unknown, Err(BusError::Refused { method: "SetUnitProperties", .. })));

        drop(process);
        cgroup.remove()?;
        assert!(!cgroup.exists());
        Ok(())
    })
}

//! Values, processes and the sandbox that the tests share.

use std::fmt::Debug;
use std::path::Path;
use std::process::{Child, Command};

use anyhow::{Result, ensure};
use berth_config::{CgroupPath, Cores, CpuSet, Settings};
use berth_hooks::cgroup::{Cgroup, Driver};
use berth_hooks::ledger::{Creator, Record, VERSION};
use berth_hooks::placement::{Class, Placement};
use berth_hooks::{RawSpec, affinity};
use berth_integration::Sandbox;
use serde_json::Value;

use crate::shape::{Keyword, Serde};

/// Exists only in the sandbox, whose `/run` is private.
const SANDBOX_MARKER: &str = "/run/berth-release-test";

pub fn cpus(list: &str) -> CpuSet {
    list.parse().unwrap()
}

pub fn path(text: &str) -> CgroupPath {
    text.parse().unwrap()
}

pub fn spec(json: Value) -> RawSpec {
    RawSpec::parse(json.to_string().as_bytes()).unwrap()
}

/// The default settings, in which CPU 1 can be reserved even if it is a sibling of CPU 0.
pub fn settings() -> Settings {
    Settings { cores: Cores { system: Some(cpus("0")), ..Cores::default() }, ..Settings::default() }
}

/// A record that this process created, for the cgroup `/test/ID`.
pub fn record(id: &str, class: Class, list: &str) -> Record {
    Record {
        version: VERSION,
        namespace: "default".to_owned(),
        id: id.to_owned(),
        bundle: Path::new("/run/bundles").join(id),
        cgroup: path(&format!("/test/{id}")),
        driver: Driver::Cgroupfs,
        placement: Placement { class, cpus: cpus(list) },
        creator: Creator::current().unwrap(),
    }
}

/// Asserts that `value` is serialized as `json`, and deserialized from it.
#[track_caller]
pub fn assert_json<T: Serde + PartialEq + Debug>(value: &T, json: Value) {
    assert_eq!(serde_json::to_value(value).unwrap(), json);
    assert_eq!(serde_json::from_value::<T>(json).unwrap(), *value);
}

/// Asserts that each variant has its keyword as its text and as its serde form.
#[track_caller]
pub fn assert_keywords<T: Keyword>(keywords: &[(T, &str)]) {
    for &(value, keyword) in keywords {
        assert_eq!(value.to_string(), keyword);
        assert_eq!(keyword.to_uppercase().parse(), Ok(value));
        assert_json(&value, keyword.into());
    }
    assert!("no such keyword".parse::<T>().is_err());
}

/// An idle child process, which is killed on drop.
pub struct IdleProcess(Child);

impl IdleProcess {
    pub fn spawn() -> Result<Self> {
        Ok(Self(Command::new("sleep").arg("600").spawn()?))
    }

    /// One that is in `cgroup` in every hierarchy, as a container's init is.
    pub fn spawn_in(cgroup: &Cgroup) -> Result<Self> {
        let process = Self::spawn()?;
        for hierarchy in cgroup.layout().hierarchies() {
            let procs = cgroup.dir_in(hierarchy).join("cgroup.procs");
            std::fs::write(procs, process.pid().to_string())?;
        }
        affinity::reset(process.pid())?;
        Ok(process)
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    /// Its affinity mask as the kernel prints it.
    pub fn mask(&self) -> String {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let list = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
        list.unwrap().trim().to_owned()
    }
}

impl Drop for IdleProcess {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Runs `body` in a sandbox with CPUs 0-1 and a cgroup root of its own, by executing the calling
/// test again there. `body` must be a closure in the test function: its type names the test.
pub fn in_sandbox(body: impl FnOnce() -> Result<()>) -> Result<()> {
    run_in_sandbox(false, 0, body)
}

/// Like [`in_sandbox`], with systemd as the sandbox's first process.
pub fn in_systemd_sandbox(body: impl FnOnce() -> Result<()>) -> Result<()> {
    run_in_sandbox(true, 0, body)
}

/// Like [`in_sandbox`], for a `body` that ends the process with `status`.
pub fn exits_in_sandbox(status: u32, body: impl FnOnce() -> Result<()>) -> Result<()> {
    run_in_sandbox(false, status, body)
}

fn run_in_sandbox(systemd: bool, status: u32, body: impl FnOnce() -> Result<()>) -> Result<()> {
    if Path::new(SANDBOX_MARKER).exists() {
        return body();
    }
    let closure = std::any::type_name_of_val(&body);
    let test = closure.trim_start_matches("release::").trim_end_matches("::{{closure}}");
    let program = std::env::current_exe()?;
    let sandbox = Sandbox::start("0-1", &[], systemd)?;
    sandbox.write(SANDBOX_MARKER, "")?;
    let ran = sandbox.run(&[&program.to_string_lossy(), test, "--exact", "--include-ignored"])?;
    let has_run = ran.stdout.contains("running 1 test");
    ensure!(has_run && ran.status == status, "{}{}", ran.stdout, ran.stderr);
    Ok(())
}

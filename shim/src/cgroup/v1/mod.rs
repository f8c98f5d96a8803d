//! Cgroup v1 and hybrid hosts.

mod limits;
mod stats;

use std::fmt::Display;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use berth_hooks::cgroup::Cgroup;
use berth_hooks::files;
use containerd_shim_protos::protobuf::well_known_types::any::Any;
use oci_spec::runtime::LinuxResources;
use rustix::event::{EventfdFlags, eventfd};
use tokio::io::Interest;

use super::systemd::Journal;
use super::{Alarm, Controls, DevicePolicy, FREEZE_TIMEOUT, Files, scope_devices};
use crate::fault::Fault;
use crate::wire::pack;

pub struct V1 {
    pub cgroup: Cgroup,
    pub journal: Journal,
}

impl V1 {
    /// Each file's name starts with its controller's.
    fn path(&self, file: &str) -> Result<PathBuf> {
        let controller = file.split('.').next().unwrap_or(file);
        let dir = self.cgroup.dir(controller);
        Ok(dir
            .with_context(|| format!("set {file}: the host has no {controller} cgroup"))?
            .join(file))
    }

    fn write(&self, file: &str, value: impl Display) -> Result<()> {
        Ok(self.journal.write(&self.path(file)?, value)?)
    }

    fn tell_systemd(&self, devices: &DevicePolicy) -> Result<()> {
        let bandwidth =
            || Some((files::parse(&self.path("cpu.cfs_quota_us").ok()?).ok()?, self.cpu_period()?));
        let Some((scope, news)) = self.journal.news(bandwidth) else { return Ok(()) };
        scope_devices::keep_during(self, devices, || Ok(scope.set(&news)?))
    }
}

impl Controls for V1 {
    fn check(&self, resources: &LinuxResources) -> Result<(), Fault> {
        limits::check(resources)
    }

    fn apply(&self, resources: &LinuxResources, devices: &DevicePolicy) -> Result<()> {
        limits::apply(self, resources).and(self.tell_systemd(devices))
    }

    fn update(&self, resources: &LinuxResources, devices: &DevicePolicy) -> Result<()> {
        let applied = self.journal.all_or_nothing(|| limits::apply(self, resources));
        applied.and(self.tell_systemd(devices))
    }

    fn cpu_period(&self) -> Option<u64> {
        files::parse(&self.path("cpu.cfs_period_us").ok()?).ok()
    }

    fn restrict_devices(&self, policy: &DevicePolicy) -> Result<()> {
        let (default, exceptions) = match policy.allow_by_default {
            true => ("devices.allow", "devices.deny"),
            false => ("devices.deny", "devices.allow"),
        };
        self.write(default, "a")?;
        policy.exceptions.iter().try_for_each(|rule| self.write(exceptions, rule))
    }

    /// The v1 freezer announces nothing, so its state has to be polled.
    fn set_frozen(&self, frozen: bool) -> Result<()> {
        if !frozen {
            return self.write("freezer.state", "THAWED");
        }
        let deadline = Instant::now() + FREEZE_TIMEOUT;
        let mut pause = Duration::from_micros(50);
        while Instant::now() < deadline {
            self.write("freezer.state", "FROZEN")?;
            std::thread::sleep(pause);
            if files::read(&self.path("freezer.state")?)?.trim() == "FROZEN" {
                return Ok(());
            }
            pause *= 2;
            if pause > Duration::from_millis(100) {
                // A process that waits for one already frozen can finish only after a thaw.
                self.set_frozen(false)?;
                pause = Duration::from_millis(1);
                std::thread::sleep(pause);
            }
        }
        self.set_frozen(false)?;
        bail!("cgroup {} did not freeze within {FREEZE_TIMEOUT:?}", self.cgroup.path())
    }

    fn is_frozen(&self) -> Result<bool> {
        Ok(files::parse::<u8>(&self.path("freezer.self_freezing")?)? == 1)
    }

    fn stats(&self) -> Result<Any> {
        pack("io.containerd.cgroups.v1.Metrics", &stats::read(|name| self.cgroup.dir(name)))
    }

    fn oom_kills(&self) -> Option<u64> {
        Files::new(self.cgroup.dir("memory")).table("memory.oom_control").get("oom_kill")
    }

    fn oom_alarm(&self) -> Result<Alarm> {
        let path = self.path("memory.oom_control")?;
        let control = File::open(&path).with_context(|| format!("open {path:?}"))?;
        let alarm = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let request = format!("{} {}", alarm.as_raw_fd(), control.as_raw_fd());
        files::write(&path.with_file_name("cgroup.event_control"), request)?;
        Ok(Alarm { file: alarm.into(), interest: Interest::READABLE })
    }
}

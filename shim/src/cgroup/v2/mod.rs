//! Cgroup v2 hosts.

mod filter;
mod limits;
mod stats;

use std::fmt::Display;
use std::fs::File;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use berth_hooks::files::{self, FileError};
use containerd_shim_protos::protobuf::well_known_types::any::Any;
use oci_spec::runtime::LinuxResources;
use rustix::event::PollFlags;
use tokio::io::Interest;

use super::systemd::Journal;
use super::{Alarm, Controls, DevicePolicy, FREEZE_TIMEOUT, Files};
use crate::fault::Fault;
use crate::wire::pack;
use crate::{ready, sys};

pub struct V2 {
    pub dir: PathBuf,
    pub journal: Journal,
}

impl V2 {
    fn write(&self, file: &str, value: impl Display) -> Result<(), FileError> {
        self.journal.write(&self.dir.join(file), value)
    }

    fn tell_systemd(&self) -> Result<()> {
        let Some((scope, news)) = self.journal.news(|| self.bandwidth()) else { return Ok(()) };
        Ok(scope.set(&news)?)
    }

    /// The quota, negative if there is none, and the period.
    fn bandwidth(&self) -> Option<(i64, u64)> {
        let text = files::read(&self.dir.join("cpu.max")).ok()?;
        let (quota, period) = text.trim().split_once(' ')?;
        Some((quota.parse().unwrap_or(-1), period.parse().ok()?))
    }

    fn files(&self) -> Files {
        Files::new(self.dir.clone())
    }

    fn open(&self, file: &str) -> Result<File> {
        let path = self.dir.join(file);
        File::open(&path).with_context(|| format!("open {path:?}"))
    }
}

impl Controls for V2 {
    fn check(&self, resources: &LinuxResources) -> Result<(), Fault> {
        limits::check(resources)
    }

    fn apply(&self, resources: &LinuxResources, _: &DevicePolicy) -> Result<()> {
        limits::apply(self, resources).and(self.tell_systemd())
    }

    fn update(&self, resources: &LinuxResources, _: &DevicePolicy) -> Result<()> {
        self.journal.all_or_nothing(|| limits::apply(self, resources)).and(self.tell_systemd())
    }

    fn cpu_period(&self) -> Option<u64> {
        self.bandwidth().map(|(_, period)| period)
    }

    fn restrict_devices(&self, policy: &DevicePolicy) -> Result<()> {
        if policy.allow_by_default && policy.exceptions.is_empty() {
            return Ok(());
        }
        sys::attach_device_filter(self.open(".")?.as_fd(), &filter::compile(policy))
            .with_context(|| format!("attach the device filter to {:?}", self.dir))
    }

    fn set_frozen(&self, frozen: bool) -> Result<()> {
        let events = self.open("cgroup.events")?;
        files::write(&self.dir.join("cgroup.freeze"), u8::from(frozen))?;
        let deadline = Instant::now() + FREEZE_TIMEOUT;
        let mut buffer = [0; 256];
        // Thawing takes effect at once, unless an ancestor is frozen, which no wait would change.
        if !frozen {
            return Ok(());
        }
        loop {
            let count = rustix::io::pread(&events, &mut buffer, 0)?;
            if String::from_utf8_lossy(&buffer[..count]).contains("frozen 1") {
                return Ok(());
            }
            if !ready::block_on(&events, PollFlags::PRI, deadline)? {
                self.set_frozen(false)?;
                bail!("cgroup {:?} did not freeze within {FREEZE_TIMEOUT:?}", self.dir);
            }
        }
    }

    fn is_frozen(&self) -> Result<bool> {
        Ok(files::parse::<u8>(&self.dir.join("cgroup.freeze"))? == 1)
    }

    fn stats(&self) -> Result<Any> {
        pack("io.containerd.cgroups.v2.Metrics", &stats::read(&self.files()))
    }

    fn oom_kills(&self) -> Option<u64> {
        self.files().table("memory.events").get("oom_kill")
    }

    fn oom_alarm(&self) -> Result<Alarm> {
        Ok(Alarm { file: self.open("memory.events")?, interest: Interest::PRIORITY })
    }
}

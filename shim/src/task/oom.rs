//! Noticing the OOM killer. An event stands for a kill that the kernel has counted.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use berth_hooks::cgroup::Cgroup;
use containerd_shim_protos::events::task::TaskOOM;
use tokio::task::JoinSet;

use super::Events;
use super::process::Process;
use crate::cgroup::{Alarm, Controls, KernelLog, controls};

/// On v1 the alarm goes off before a victim has been chosen, let alone counted.
const RECHECKS: [Duration; 2] = [Duration::from_millis(10), Duration::from_millis(200)];

/// Watches one container until it is dropped.
pub struct OomWatch {
    counter: Rc<Counter>,
    _task: JoinSet<()>,
}

struct Counter {
    id: String,
    controls: Box<dyn Controls>,
    /// For when systemd has removed the cgroup.
    log: Option<RefCell<KernelLog>>,
    events: Rc<Events>,
    reported: Cell<u64>,
}

impl OomWatch {
    pub fn start(init: &Process, cgroup: &Cgroup, events: Rc<Events>) -> Self {
        let (id, controls) = (&init.id, controls(cgroup));
        let alarm = controls.oom_alarm();
        let reported = Cell::new(controls.oom_kills().unwrap_or(0));
        let log = cgroup.scope().and_then(|_| {
            let opened = KernelLog::open(cgroup.path().leaf(), init.pid());
            opened.inspect_err(|error| log::debug!("open the kernel's log: {error}")).ok()
        });
        let log = log.map(RefCell::new);
        let counter = Rc::new(Counter { id: id.clone(), controls, log, events, reported });
        let mut task = JoinSet::new();
        match alarm {
            Ok(alarm) => drop(task.spawn_local(Rc::clone(&counter).follow(alarm))),
            Err(error) => log::warn!("{id}: OOM kills will be noticed only at an exit: {error:#}"),
        }
        Self { counter, _task: task }
    }

    /// Publishes any kill that has not been yet. Returns whether there has ever been one.
    pub fn check(&self) -> bool {
        self.counter.check();
        self.counter.reported.get() > 0
    }
}

impl Counter {
    async fn follow(self: Rc<Self>, alarm: Alarm) {
        while alarm.rung().await.is_ok() {
            for pause in RECHECKS {
                if self.check() {
                    break;
                }
                tokio::time::sleep(pause).await;
            }
            self.check();
        }
    }

    fn check(&self) -> bool {
        let logged = || Some(self.log.as_ref()?.borrow_mut().oom_kills());
        let kills = self.controls.oom_kills().or_else(logged).unwrap_or(0);
        let grew = kills > self.reported.get();
        if grew {
            self.reported.set(kills);
            self.events.publish(
                &self.id,
                &TaskOOM { container_id: self.id.clone(), ..TaskOOM::default() },
            );
        }
        grew
    }
}

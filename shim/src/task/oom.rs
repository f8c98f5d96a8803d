//! Noticing the OOM killer. An event stands for a kill that the kernel has counted.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use berth_cgroups::{Cgroup, KernelLog, OomNotifier};
use berth_io::ready;
use berth_sys::describe;
use containerd_shim_protos::events::task::TaskOOM;
use tokio::io::Interest;
use tokio::task::JoinSet;

use super::events::Events;
use super::process::Process;

/// On v1 the notification comes before a victim has been chosen and counted
/// (`mem_cgroup_oom_notify` in mm/memcontrol-v1.c).
const RECHECKS: [Duration; 2] = [Duration::from_millis(10), Duration::from_millis(200)];

/// Watches one container until it is dropped.
pub struct OomWatch {
    counter: Rc<Counter>,
    _task: JoinSet<()>,
}

struct Counter {
    id: String,
    cgroup: Cgroup,
    /// For when systemd has removed the cgroup.
    log: Option<RefCell<KernelLog>>,
    events: Rc<Events>,
    reported: Cell<u64>,
}

impl OomWatch {
    pub fn start(init: &Process, cgroup: &Cgroup, events: Rc<Events>) -> Self {
        let id = &init.id;
        let notifier = cgroup.oom_notifier();
        let reported = Cell::new(cgroup.oom_kills().unwrap_or(0));
        let log = cgroup.is_scope().then(|| {
            let opened = KernelLog::open(cgroup.path().leaf(), init.pid());
            opened.inspect_err(|error| log::debug!("open the kernel's log: {error}")).ok()
        });
        let log = log.flatten().map(RefCell::new);
        let counter =
            Rc::new(Counter { id: id.clone(), cgroup: cgroup.clone(), log, events, reported });
        let mut task = JoinSet::new();
        match notifier {
            Ok(notifier) => drop(task.spawn_local(Rc::clone(&counter).watch(notifier))),
            Err(error) => {
                log::warn!("{id}: OOM kills will be noticed only at an exit: {}", describe(&error))
            }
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
    async fn watch(self: Rc<Self>, notifier: OomNotifier) {
        let interest =
            if notifier.uses_pollpri() { Interest::PRIORITY } else { Interest::READABLE };
        while ready(&notifier, interest).await.and_then(|()| notifier.rearm()).is_ok() {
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
        let kills = self.cgroup.oom_kills().or_else(logged).unwrap_or(0);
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

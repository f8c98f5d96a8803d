//! Waiting for CPUs, without the ledger's lock.
//!
//! A waiter sleeps until a record, a hold or another waiter comes or goes. It watches their folders,
//! so it is woken by a shim of any release.

use std::path::Path;
use std::time::{Duration, Instant};

use berth_cgroups::Cgroup;
use berth_config::settings::Settings;
use berth_placement::Reason;
use berth_sys::files;

use crate::claim::{Claim, Lease};
use crate::demand::Demand;
use crate::error::Error;
use crate::ledger::Ledger;
use crate::plan::{ContainerRef, Plan};
use crate::process_id::ProcessId;
use crate::store::{self, Folder};
use crate::waiters::{self, Waiter};
use crate::{holds, names};

/// A grant ends when kubelet removes its pod's cgroup, which changes no file of the ledger.
const GRANT_INTERVAL: Duration = Duration::from_secs(1);

impl Ledger<'_> {
    /// Joins the waiters, and returns the container's claim once it has its turn and its CPUs.
    pub(crate) fn wait_for_cpus(
        &mut self,
        settings: &Settings,
        container: ContainerRef<'_>,
        plan: &Plan,
        cgroup: &Cgroup,
    ) -> Result<Claim, Error> {
        let ContainerRef { namespace, id, .. } = container;
        let waiter = Waiter {
            title: names::title(namespace, id, plan.user_name.as_deref()),
            process: ProcessId::current()?,
            lease: Lease::starting_now(settings.cores.wait, false),
            demand: Demand::new(&self.claims, plan, cgroup, None)?,
        };
        let path = waiters::new_path(&self.claims.store);
        // Under the `createRuntime` hook, the container itself is in the cgroup.
        let was_populated = self.claims.host.is_populated(cgroup.path())?;
        let mut wait = || loop {
            // This comes before the decision, so that nothing that ends after it is missed.
            let mut deadline = Instant::now() + self.watch_for_changes(&waiter, &path)?;
            let refusal = match self.decide(settings, container, plan, cgroup) {
                Err(Error::Refused(refusal)) if refusal.reason.is_shortage() => refusal,
                decided => return decided,
            };
            if !waiter.lease.is_running() {
                return Err(Error::WaitTimedOut { waited: settings.cores.wait, source: refusal });
            }
            let mut watch = self.watch.take().unwrap_or_default();
            // Other containers come and go all the time, and matter only for this reason.
            if matches!(refusal.reason, Reason::TakesLastCpu { .. }) {
                watch.add(&self.claims.store.folder(Folder::Pooled));
            }
            if matches!(refusal.reason, Reason::Granted { .. }) {
                deadline = deadline.min(Instant::now() + GRANT_INTERVAL);
            }
            let woken =
                self.unlocked(|| watch.wait(deadline.saturating_duration_since(Instant::now())));
            self.watch = Some(watch);
            woken?;
            match was_populated {
                true => self.check_unclaimed(cgroup.path())?,
                false => self.check_unused(cgroup.path())?,
            }
        };
        let decided = wait();
        files::remove_replaced(&path).map_err(Into::into).and(decided)
    }

    /// Lists `waiter` at `path`, and begins to watch the ledger afresh. Returns the time until a
    /// hold or a wait ends, at which no file changes.
    fn watch_for_changes(&mut self, waiter: &Waiter, path: &Path) -> Result<Duration, Error> {
        let store = &self.claims.store;
        if !path.exists() {
            store::write_file(path, waiter)?;
        }
        let (holds, ahead) = (self.claims.idle_holds()?, waiters::ahead(store)?);
        let watch = self.watch.get_or_insert_default();
        for dir in
            [store.folder(Folder::Reserved), store.file(holds::FOLDER), store.file(waiters::FOLDER)]
        {
            files::private_dir(&dir)?;
            watch.add(&dir);
        }
        watch.clear();
        let ends = holds.iter().filter_map(|hold| hold.remaining()).filter(|it| !it.is_zero());
        let ends = ends.chain(ahead.iter().map(Waiter::remaining));
        Ok(ends.fold(waiter.remaining(), Duration::min) + Duration::from_millis(1))
    }
}

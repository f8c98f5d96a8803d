//! Comparing the host with the saved values and the claims, and writing what differs.

use std::collections::BTreeSet;
use std::io::ErrorKind;

use berth_config::CpuSet;
use berth_sys::files::FileError;

use super::kernel::{KTHREADD, Kernel};
use super::object::Object;
use super::saved::{Entry, Saved};
use super::wanted::Wanted;

pub struct Review {
    /// What must be saved before the first step.
    pub saved: Saved,
    pub steps: Vec<Step>,
    /// What could not be read.
    pub failures: Vec<(Object, FileError)>,
    wanted: Wanted,
}

pub struct Step {
    pub object: Object,
    pub from: String,
    pub to: String,
}

impl Review {
    pub fn of(before: &Saved, kernel: &dyn Kernel, wanted: &Wanted) -> Self {
        let saved = Saved::default();
        let mut review =
            Self { saved, steps: Vec::new(), failures: Vec::new(), wanted: wanted.clone() };
        let mut objects = BTreeSet::from_iter(before.values.keys().cloned());
        objects.extend(wanted.wake_latency.keys().copied().map(Object::WakeLatency));
        // An interrupt that has begun with the narrowed default may not have been seen yet.
        if !wanted.quiet.is_empty() || before.values.contains_key(&Object::DefaultAffinity) {
            objects.extend(kernel.movable_objects());
        }
        for object in objects {
            let known = before.values.get(&object).cloned();
            match kernel.read(&object) {
                Ok(now) => {
                    let entry = match known {
                        Some(entry) if review.is_expected(&object, &entry, &now) => entry,
                        _ => review.new_entry(before, kernel, &object, &now),
                    };
                    review.add(object, entry, now);
                }
                Err(error) if error.is_gone() && object.comes_and_goes() => {}
                Err(error) => {
                    review.saved.values.extend(known.map(|entry| (object.clone(), entry)));
                    review.failures.push((object, error));
                }
            }
        }
        review
    }

    /// Carries on after a value that cannot be written, and returns those.
    pub fn apply(
        mut self,
        kernel: &dyn Kernel,
        save: impl Fn(&Saved) -> Result<(), FileError>,
    ) -> Result<Vec<(Object, FileError)>, FileError> {
        // On a full disk, the originals can still be restored.
        let only_restores =
            self.steps.iter().all(|step| self.saved.values[&step.object].original == step.to);
        save(&self.saved).or_else(|error| if only_restores { Ok(()) } else { Err(error) })?;
        if self.steps.is_empty() {
            return Ok(self.failures);
        }
        for Step { object, to, .. } in std::mem::take(&mut self.steps) {
            let Some(mut entry) = self.saved.values.remove(&object) else { continue };
            match kernel.write(&object, &to) {
                // It shows a change only after its next pass.
                Ok(()) if matches!(object, Object::Irqbalance(_)) => entry.is_writing = false,
                Ok(()) => (entry.expected, entry.is_writing) = (vec![to.clone()], false),
                Err(error) if error.is_gone() && object.comes_and_goes() => continue,
                Err(error) => {
                    let may_pass =
                        [ErrorKind::ResourceBusy, ErrorKind::StorageFull, ErrorKind::OutOfMemory];
                    if !may_pass.contains(&error.kind())
                        && matches!(object, Object::Interrupt(_) | Object::KernelThread { .. })
                    {
                        entry.refused = Some(to.clone());
                    }
                    self.failures.push((object.clone(), error));
                }
            }
            self.keep(object, entry, &to);
        }
        save(&self.saved).map(|()| self.failures)
    }

    fn add(&mut self, object: Object, mut entry: Entry, now: String) {
        let to = self.wanted.value(&object, &entry.original);
        // An earlier write may be yet to show.
        let is_last = !entry.is_writing && entry.expected.last() == Some(&to);
        let is_set = now == to && (is_last || !matches!(object, Object::Irqbalance(_)));
        if is_set {
            (entry.expected, entry.is_writing, entry.refused) = (vec![now], false, None);
        } else if entry.refused.as_ref() != Some(&to) {
            (entry.is_writing, entry.refused) = (true, None);
            entry.expected.retain(|value| *value != to);
            entry.expected.push(to.clone());
            self.steps.push(Step { object: object.clone(), from: now, to: to.clone() });
            self.saved.values.insert(object, entry);
            return;
        }
        self.keep(object, entry, &to);
    }

    /// While any CPU is quiet, even an entry that berth has not changed is kept. It tells an old
    /// interrupt from a new one, and has the affinity of a kernel thread before a partition resets that.
    fn keep(&mut self, object: Object, entry: Entry, to: &String) {
        let is_done =
            entry.expected.iter().all(|it| it == to) || entry.refused.as_ref() == Some(to);
        if !is_done
            || *to != entry.original
            || (!self.wanted.quiet.is_empty() && object.comes_and_goes())
        {
            self.saved.values.insert(object, entry);
        }
    }

    fn is_expected(&self, object: &Object, entry: &Entry, now: &str) -> bool {
        if !matches!(object, Object::KernelThread { .. }) {
            return entry.expected.iter().any(|it| it == now);
        }
        // When a partition comes or goes, the kernel gives its threads the other CPUs: all of them, or
        // those of an affinity that has been set.
        let Wanted { online, unpartitioned, .. } = &self.wanted;
        let masks = entry.expected.iter().chain([&entry.original]).map(|it| parse(it));
        masks.chain([online.clone()]).any(|it| [&it & unpartitioned, it].contains(&parse(now)))
    }

    /// For an object that is new, or that someone else has changed. Its original is what it would
    /// have without berth.
    fn new_entry(&self, before: &Saved, kernel: &dyn Kernel, object: &Object, now: &str) -> Entry {
        let default = before
            .values
            .get(&Object::DefaultAffinity)
            .filter(|_| !before.values.contains_key(object));
        let original = match (object, default) {
            // Whoever has added to its bans has left berth's in place.
            (Object::Irqbalance(_), _) if before.values.contains_key(object) => {
                let Entry { original, expected, .. } = &before.values[object];
                let sent: CpuSet = Vec::from_iter(expected.iter().map(|it| parse(it))).iter().sum();
                (&parse(now) - &(&sent - &parse(original))).to_string()
            }
            (Object::Interrupt(number), Some(default)) => {
                // As `irq_setup_affinity` in kernel/irq/manage.c has it.
                let local = kernel.local_cpus(*number);
                let from = |default: &String| {
                    let all = &parse(default) & &self.wanted.online;
                    Some(&all & &local).filter(|it| !it.is_empty()).unwrap_or(all).to_string()
                };
                if default.expected.iter().any(|it| from(it) == now) {
                    from(&default.original)
                } else if default.expected.iter().any(|it| it == now) {
                    // No driver has started it yet.
                    default.original.clone()
                } else {
                    now.to_owned()
                }
            }
            (Object::KernelThread { .. }, _) => {
                // A new thread has the affinity that berth has given kthreadd.
                let is_inherited = |(it, entry): &(&Object, &Entry)| {
                    matches!(it, Object::KernelThread { pid: KTHREADD, .. })
                        && !before.values.contains_key(object)
                        && entry.expected.iter().any(|it| it == now)
                };
                match before.values.iter().find(is_inherited) {
                    Some((_, kthreadd)) => kthreadd.original.clone(),
                    None if parse(now) == self.wanted.unpartitioned => {
                        self.wanted.online.to_string()
                    }
                    None => now.to_owned(),
                }
            }
            _ => now.to_owned(),
        };
        Entry { original, expected: vec![now.to_owned()], is_writing: false, refused: None }
    }
}

fn parse(list: &str) -> CpuSet {
    list.parse().unwrap_or_default()
}

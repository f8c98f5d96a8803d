//! Any order of owners, crashes, and changes by others, on a host in memory.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::path::Path;

use berth_config::CpuSet;
use berth_sys::files::FileError;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use rustix::io::Errno;

use super::kernel::Kernel;
use super::object::Object;
use super::review::Review;
use super::saved::Saved;
use super::wanted::Wanted;

const THREAD: Object = Object::KernelThread { pid: 9, start_time: 1 };
const OWNERS: [&str; 3] = ["2", "4-5", "6-7"];

#[derive(Debug, Clone)]
enum Event {
    /// The owner comes or goes, and the update crashes after this many writes.
    Toggle(usize, Option<usize>),
    /// The operator sets an interrupt, the default or the workqueues.
    Set(Index, &'static str),
    NewDevice,
    IrqbalancePass,
    IrqbalanceRestart,
}

#[derive(Default)]
struct Fake {
    values: RefCell<BTreeMap<Object, String>>,
    /// The ban that irqbalance has been sent since its last pass.
    sent: RefCell<Option<String>>,
    saved: RefCell<Saved>,
    writes_left: Cell<Option<usize>>,
}

impl Fake {
    /// After a crash, nothing more is written.
    fn has_crashed(&self) -> bool {
        self.writes_left.replace(self.writes_left.get().map(|it| it.saturating_sub(1))) == Some(0)
    }

    fn update(&self, wanted: &Wanted, crash: Option<usize>) {
        self.writes_left.set(crash);
        let review = Review::of(&self.saved.borrow(), self, wanted);
        let save = |saved: &Saved| {
            if !self.has_crashed() {
                self.saved.replace(saved.clone());
            }
            Ok(())
        };
        assert!(review.apply(self, save).unwrap().is_empty());
    }

    fn irqbalance_pass(&self) {
        if let Some(ban) = self.sent.take() {
            *self.values.borrow_mut().first_entry().unwrap().get_mut() = ban;
        }
    }
}

impl Kernel for Fake {
    fn movable_objects(&self) -> Vec<Object> {
        self.values
            .borrow()
            .keys()
            .filter(|it| !matches!(it, Object::WakeLatency(_)))
            .cloned()
            .collect()
    }

    fn read(&self, object: &Object) -> Result<String, FileError> {
        let gone = || FileError::at("read", Path::new(""))(Errno::NOENT);
        self.values.borrow().get(object).cloned().ok_or_else(gone)
    }

    fn write(&self, object: &Object, value: &str) -> Result<(), FileError> {
        match object {
            _ if self.has_crashed() => None,
            Object::Irqbalance(_) => self.sent.replace(Some(value.to_owned())),
            _ => self.values.borrow_mut().insert(object.clone(), value.to_owned()),
        };
        Ok(())
    }

    fn local_cpus(&self, _: u32) -> CpuSet {
        CpuSet::default()
    }
}

fn set(list: &str) -> CpuSet {
    list.parse().unwrap()
}

/// The first owner also has `berth.wake-latency=0`, and the second `10us`.
fn wanted(is_live: [bool; 3]) -> Wanted {
    let live = Vec::from_iter(OWNERS.iter().zip(is_live).filter(|it| it.1).map(|it| set(it.0)));
    let quiet: CpuSet = live.iter().sum();
    let wake_latency =
        [(2, 0), (4, 10), (5, 10)].into_iter().filter(|it| quiet.contains(it.0)).collect();
    Wanted {
        online: set("0-7"),
        reserved: quiet.clone(),
        unpartitioned: &set("0-7") - &quiet,
        quiet,
        wake_latency,
        ..Wanted::default()
    }
}

fn events() -> impl Strategy<Value = Vec<Event>> {
    let event = prop_oneof![
        6 => (0..3_usize, proptest::option::of(0..12_usize)).prop_map(|(at, crash)| Event::Toggle(at, crash)),
        // berth never writes these, so that it can tell them from its own.
        1 => (any::<Index>(), select(&["3-4", "1,6"])).prop_map(|(at, cpus)| Event::Set(at, cpus)),
        1 => Just(Event::NewDevice),
        2 => Just(Event::IrqbalancePass),
        1 => Just(Event::IrqbalanceRestart),
    ];
    vec(event, 0..24)
}

#[test]
fn quiet_cpus_are_left_and_in_the_end_the_host_is_as_it_would_have_been() {
    berth_fuzz::check_cases(400, events(), |events| {
        let values = [
            (Object::Irqbalance(0), "1"),
            (Object::DefaultAffinity, "0-7"),
            (Object::Interrupt(1), "0-7"),
            (Object::Interrupt(2), "5"),
            (Object::Interrupt(3), "0"),
            (Object::Workqueues, "0-6"),
            (THREAD, "0-3"),
            (Object::WakeLatency(2), "0"),
            (Object::WakeLatency(4), "50"),
            (Object::WakeLatency(5), "3"),
        ];
        let mut without_berth =
            BTreeMap::from(values.map(|(object, value)| (object, value.to_owned())));
        let (fake, mut is_live) =
            (Fake { values: without_berth.clone().into(), ..Fake::default() }, [false; 3]);
        for (step, event) in (10..).zip(events) {
            let mut both = |object: Object, value: &str, own: &str| {
                fake.values.borrow_mut().insert(object.clone(), value.to_owned());
                without_berth.insert(object, own.to_owned());
            };
            match event {
                Event::Toggle(at, crash) => {
                    // A create writes the values before it makes its partition.
                    let unpartitioned = wanted(is_live).unpartitioned;
                    is_live[at] ^= true;
                    if is_live[at] {
                        fake.update(&Wanted { unpartitioned, ..wanted(is_live) }, crash);
                        is_live[at] = crash.is_none();
                    }
                    // What the kernel does when a partition comes or goes.
                    if fake.saved.borrow().values.contains_key(&THREAD) {
                        fake.values
                            .borrow_mut()
                            .insert(THREAD, wanted(is_live).unpartitioned.to_string());
                    }
                    fake.update(&wanted(is_live), crash);
                }
                Event::Set(at, cpus) => {
                    let object = at
                        .get(&[Object::Interrupt(1), Object::Interrupt(2), Object::Workqueues])
                        .clone();
                    both(object, cpus, cpus);
                }
                Event::NewDevice => {
                    both(
                        Object::Interrupt(step),
                        &fake.read(&Object::DefaultAffinity).unwrap(),
                        "0-7",
                    );
                    // The watcher has yet to see it.
                    continue;
                }
                Event::IrqbalancePass => fake.irqbalance_pass(),
                Event::IrqbalanceRestart => {
                    both(Object::Irqbalance(step), "1", "1");
                    fake.sent.take();
                    fake.values.borrow_mut().pop_first();
                    without_berth.pop_first();
                }
            }
            let wanted = wanted(is_live);
            fake.update(&wanted, None);
            for (object, value) in fake.values.borrow().iter() {
                match object {
                    Object::WakeLatency(2) => assert_eq!(value == "n/a", is_live[0]),
                    Object::WakeLatency(4) => assert_eq!(value == "10", is_live[1]),
                    Object::WakeLatency(_) => assert_eq!(value, "3"),
                    Object::Irqbalance(_) => {
                        assert_eq!(
                            set(fake.sent.borrow().as_ref().unwrap_or(value)),
                            &wanted.quiet | &set("1")
                        );
                    }
                    _ => assert!(
                        !set(value).intersects(&wanted.quiet) && !value.is_empty(),
                        "{object}"
                    ),
                }
            }
        }
        for _ in 0..2 {
            fake.update(&wanted([false; 3]), None);
            fake.irqbalance_pass();
        }
        assert_eq!((fake.values.take(), fake.saved.take()), (without_berth, Saved::default()));
    });
}

#[test]
fn a_kernel_thread_that_starts_meanwhile_ends_with_the_affinity_of_kthreadd() {
    let (fake, kthreadd) = (Fake::default(), Object::KernelThread { pid: 2, start_time: 0 });
    fake.values.borrow_mut().insert(kthreadd.clone(), "0-7".to_owned());
    fake.values.borrow_mut().insert(Object::DefaultAffinity, "0-7".to_owned());
    let (reserved, wake_latency) = (set("1-5"), BTreeMap::new());
    fake.update(&Wanted { reserved, wake_latency, ..wanted([false, true, false]) }, None);
    assert_eq!(fake.read(&kthreadd).unwrap(), "0,6-7");
    fake.values.borrow_mut().insert(THREAD, "0,6-7".to_owned());
    fake.update(&wanted([false; 3]), None);
    assert_eq!(fake.read(&THREAD).unwrap(), "0-7");
}

#[test]
fn what_an_earlier_boot_has_saved_does_not_count() {
    let (dir, fake) = (tempfile::tempdir().unwrap(), Fake::default());
    fake.values.borrow_mut().insert(Object::Interrupt(1), "0-7".to_owned());
    fake.update(&wanted([false, false, true]), None);
    fake.saved.borrow().write(dir.path()).unwrap();
    assert_eq!(Saved::read(dir.path()).unwrap().values[&Object::Interrupt(1)].original, "0-7");
    let text = std::fs::read_to_string(Saved::path(dir.path())).unwrap();
    std::fs::write(Saved::path(dir.path()), text.replace(r#""boot_id":""#, r#""boot_id":"0"#))
        .unwrap();
    assert_eq!(Saved::read(dir.path()).unwrap(), Saved::default());
}

//! The queue and the log, on temporary directories.

use std::fs;
use std::path::Path;

use super::log_file::{MAX_BYTES, append};
use super::queue::MAX_QUEUED;
use super::writer::write_queued;
use super::*;

fn event(id: impl ToString) -> Event {
    Event::new(Kind::Refused, "ns", &id.to_string(), None)
}

fn ids(state_dir: &Path, log_dir: &Path) -> Vec<String> {
    read(state_dir, log_dir).unwrap().into_iter().map(|event| event.id).collect()
}

#[test]
fn an_event_is_read_once_from_the_queue_the_log_or_both_and_a_torn_line_hides_none() {
    let dir = tempfile::tempdir().unwrap();
    let (state, logs) = (&dir.path().join("state"), &dir.path().join("logs"));
    let first = event("a");
    queue(state, logs, first.clone());
    assert_eq!(ids(state, logs), ["a"]);
    // As after a writer that was killed before it could empty the queue.
    append(logs, &[first]).unwrap();
    assert_eq!(ids(state, logs), ["a"]);

    let file = logs.join("events.jsonl");
    fs::write(&file, [fs::read(&file).unwrap(), b"\0\xff{\"time\":\"20".to_vec()].concat())
        .unwrap();
    queue(state, logs, event("b"));
    queue(state, &dir.path().join("other"), event("c"));
    write_queued(state).unwrap();
    assert_eq!(
        (ids(state, logs), queued(state, logs).unwrap()),
        (vec!["a".into(), "b".into()], vec![])
    );
}

#[test]
fn the_log_and_the_queue_keep_only_the_newest() {
    let dir = tempfile::tempdir().unwrap();
    let (state, logs) = (&dir.path().join("state"), &dir.path().join("logs"));
    let long = |id| event(id).because(&"x".repeat(10_000));
    append(logs, &Vec::from_iter((0..5000).map(long))).unwrap();
    let sizes = fs::read_dir(logs).unwrap().map(|it| it.unwrap().metadata().unwrap().len());
    assert!((MAX_BYTES..=2 * MAX_BYTES).contains(&sizes.sum()));
    let kept = ids(state, logs);
    assert_eq!(kept, Vec::from_iter((5000 - kept.len()..5000).map(|id| id.to_string())));

    let unwritable = &logs.join("events.jsonl/below");
    (0..MAX_QUEUED + 2).for_each(|id| queue(state, unwritable, event(id)));
    assert!(write_queued(state).is_err());
    let waiting = queued(state, unwritable).unwrap();
    assert_eq!((waiting.len(), &*waiting[0].id), (MAX_QUEUED, "2"));
}

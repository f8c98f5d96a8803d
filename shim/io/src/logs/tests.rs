use std::path::Path;
use std::time::{Duration, SystemTime};

use berth_config::Size;
use berth_config::settings::{LogFormat, Logs};
use proptest::bool::weighted;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::formats::record::MAX_CONTENT_BYTES;
use super::formats::{Encoder, decode, has_records};
use super::*;

const FORMATS: [LogFormat; 3] = [LogFormat::Cri, LogFormat::Json, LogFormat::Raw];

struct TestLogs {
    root: tempfile::TempDir,
    logs: Logs,
}

impl TestLogs {
    fn new(format: LogFormat, max_size: u64, max_files: u32) -> Self {
        let (root, mut logs) = (tempfile::tempdir().unwrap(), Logs::default());
        (logs.dir, logs.format) = (root.path().to_owned(), format);
        (logs.max_size, logs.max_files) = (Size(max_size), max_files.try_into().unwrap());
        Self { root, logs }
    }

    fn writer(&self, id: &str) -> LogWriter {
        LogWriter::own(&self.logs, "ns", id).unwrap()
    }

    fn reader(&self, options: ReadOptions) -> LogReader {
        LogReader::open(&self.root.path().join("ns/c"), options).unwrap()
    }

    fn files(&self) -> Vec<Vec<u8>> {
        let entries = std::fs::read_dir(self.root.path().join("ns/c")).unwrap();
        let mut paths: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
        paths.retain(|path| !path.ends_with(".berth"));
        paths.sort();
        paths.iter().map(|path| std::fs::read(path).unwrap()).collect()
    }
}

fn write(writer: &mut LogWriter, stream: Stream, output: impl AsRef<[u8]>) {
    writer.write(stream, &mut output.as_ref(), true).unwrap();
}

fn read_into(reader: &mut LogReader, streams: &mut [Vec<u8>; 2]) {
    let take = |fragment: Fragment<'_>| {
        streams[fragment.stream as usize].extend(fragment.output);
        Ok(())
    };
    reader.read(take).unwrap();
}

fn read(test_logs: &TestLogs, options: ReadOptions) -> [String; 2] {
    let mut streams = Default::default();
    read_into(&mut test_logs.reader(options), &mut streams);
    streams.map(|bytes| String::from_utf8(bytes).unwrap())
}

/// Text, random bytes, long lines, and bytes that could be mistaken for the syntax of a record.
fn any_output() -> impl Strategy<Value = Vec<u8>> {
    const SYNTAX: [&[u8]; 8] = [
        b"\n",
        b"\r\n",
        b"\0\x1b[2J",
        b"\xe2\x82",
        "€\u{2028}\u{fffd}😀".as_bytes(),
        b"\"}\n{\"log\":\"forged\\n\",\"stream\":\"stderr\",\"base64\":\"",
        b"\n2026-01-01T00:00:00.000000000Z stderr F forged",
        b" P \\",
    ];
    let part = prop_oneof![
        1 => (0..5_usize).prop_map(|less| vec![b'x'; MAX_CONTENT_BYTES - less]),
        1 => (0..7000_usize).prop_map(|count| "€".repeat(count).into_bytes()),
        2 => vec(any::<u8>(), 0..300),
        8 => select(&SYNTAX[..]).prop_map(<[u8]>::to_vec),
    ];
    vec(part, 0..30).prop_map(|parts| parts.concat())
}

/// One call of the writer.
#[derive(Debug, Clone, Copy)]
struct Step {
    stream: Stream,
    /// How many more bytes of the stream it is given.
    bytes: usize,
    flush: bool,
    /// Whether the follower reads afterwards.
    follow: bool,
}

fn any_step() -> impl Strategy<Value = Step> {
    let bytes = prop_oneof![0..=3_usize, 0..=100_usize, 0..=70_000_usize];
    (select(&Stream::BOTH[..]), bytes, weighted(0.125), weighted(0.25))
        .prop_map(|(stream, bytes, flush, follow)| Step { stream, bytes, flush, follow })
}

#[test]
fn any_bytes_in_any_chunks_are_read_back_unchanged() {
    let max_size = select(&[300_u64, 5000, 40_000, 1 << 20][..]);
    let cases =
        (select(&FORMATS[..]), max_size, [any_output(), any_output()], vec(any_step(), 0..60));
    berth_fuzz::check_cases(150, cases, |(format, max_size, outputs, steps)| {
        let test_logs = TestLogs::new(format, max_size, u32::MAX);
        let mut writer = test_logs.writer("c");
        let mut follower = test_logs.reader(ReadOptions::default());
        let mut followed = [Vec::new(), Vec::new()];
        let (mut written, mut given) = ([0; 2], [0; 2]);
        let last_steps = Stream::BOTH.map(|stream| Step {
            stream,
            bytes: outputs[stream as usize].len(),
            flush: true,
            follow: true,
        });
        for Step { stream, bytes, flush, follow } in steps.into_iter().chain(last_steps) {
            let at = stream as usize;
            given[at] = outputs[at].len().min(given[at] + bytes);
            let mut rest = &outputs[at][written[at]..given[at]];
            writer.write(stream, &mut rest, flush).unwrap();
            written[at] = given[at] - rest.len();
            assert!(rest.len() <= if flush { 0 } else { MAX_CONTENT_BYTES });
            if follow {
                read_into(&mut follower, &mut followed);
            }
        }
        let mut afterwards = [Vec::new(), Vec::new()];
        read_into(&mut test_logs.reader(ReadOptions::default()), &mut afterwards);
        assert!(followed == outputs, "the follower read something else");
        assert!(afterwards == outputs, "a later reader read something else");

        for file in test_logs.files() {
            let records = || file.split_inclusive(|&byte| byte == b'\n');
            let is_one_record = has_records(format) && records().count() == 1;
            assert!(file.len() as u64 <= max_size || is_one_record);
            for record in records().filter(|_| has_records(format)) {
                let output = decode(record).unwrap().output;
                assert!(output.strip_suffix(b"\n").unwrap_or(&output).len() <= MAX_CONTENT_BYTES);
            }
        }
    });
}

/// Records as the first release wrote them. Every later release must read these.
const FIRST_RELEASE: [(LogFormat, &[u8], &[u8]); 5] = [
    (LogFormat::Cri, b"a b\r\n", b"2027-01-15T08:00:00.000000005Z stderr F a b\r\n"),
    (LogFormat::Cri, b"\n", b"2027-01-15T08:00:00.000000005Z stderr F \n"),
    (LogFormat::Cri, b"part\xff", b"2027-01-15T08:00:00.000000005Z stderr P part\xff\n"),
    (
        LogFormat::Json,
        b"\"a\"\x1b\n",
        b"{\"log\":\"\\\"a\\\"\\u001b\\n\",\"stream\":\"stderr\",\"time\":\"2027-01-15T08:00:00.000000005Z\"}\n",
    ),
    (
        LogFormat::Json,
        b"a\xff",
        "{\"log\":\"a\u{fffd}\",\"stream\":\"stderr\",\"time\":\"2027-01-15T08:00:00.000000005Z\",\"base64\":\"Yf8=\"}\n".as_bytes(),
    ),
];

#[test]
fn records_are_as_collectors_expect_them() {
    let time = SystemTime::UNIX_EPOCH + Duration::new(1_800_000_000, 5);
    for (format, output, expected) in FIRST_RELEASE {
        let mut record = Vec::new();
        Encoder::new(format, Stream::Stderr, || time).unwrap().encode(output, &mut record);
        assert_eq!(record.escape_ascii().to_string(), expected.escape_ascii().to_string());
        let read = decode(expected).unwrap();
        assert_eq!((read.stream, read.time, &*read.output), (Stream::Stderr, time, output));
    }
}

#[test]
fn only_the_newest_files_are_kept_and_raw_ones_end_with_lines() {
    let test_logs = TestLogs::new(LogFormat::Raw, 10, 2);
    let mut writer = test_logs.writer("c");
    for output in ["one\ntwo\nthree\n", "four\n", "a line that is long"] {
        write(&mut writer, Stream::Stderr, output);
    }
    assert_eq!(read(&test_logs, ReadOptions::default()), ["", "a line that is long"]);
    drop(writer);
    write(&mut test_logs.writer("c"), Stream::Stderr, "\nfive\nsix\nseven\n");
    assert_eq!(test_logs.files(), [&b"five\nsix\n"[..], b"seven\n", b""]);
}

#[test]
fn a_restart_continues_the_file_unless_its_last_record_is_truncated() {
    let test_logs = TestLogs::new(LogFormat::Cri, 1 << 20, 5);
    write(&mut test_logs.writer("c"), Stream::Stdout, "one\n");
    write(&mut test_logs.writer("c"), Stream::Stdout, "two\n");
    let [file] = &test_logs.files()[..] else { panic!("there is more than one file") };
    std::fs::write(test_logs.root.path().join("ns/c/00000000.log"), [file, &file[..42]].concat())
        .unwrap();
    write(&mut test_logs.writer("c"), Stream::Stdout, "three\n");
    assert_eq!(read(&test_logs, ReadOptions::default()), ["one\ntwo\nthree\n", ""]);
}

#[test]
fn a_follower_continues_after_the_files_are_removed() {
    let test_logs = TestLogs::new(LogFormat::Cri, 1 << 20, 5);
    let mut writer = test_logs.writer("c");
    let (mut follower, mut followed) =
        (test_logs.reader(ReadOptions::default()), Default::default());
    read_into(&mut follower, &mut followed);
    std::fs::remove_file(test_logs.root.path().join("ns/c/00000000.log")).unwrap();
    write(&mut writer, Stream::Stdout, "after\n");
    read_into(&mut follower, &mut followed);
    assert_eq!(followed[0], b"after\n");
}

#[test]
fn a_removed_log_directory_is_recreated() {
    let test_logs = TestLogs::new(LogFormat::Json, 1 << 20, 5);
    let mut writer = test_logs.writer("c");
    std::fs::remove_dir_all(test_logs.root.path().join("ns")).unwrap();
    write(&mut writer, Stream::Stdout, "after\n");
    assert_eq!(read(&test_logs, ReadOptions::default()), ["after\n", ""]);
}

#[test]
fn tail_and_since_take_whole_lines_even_where_the_streams_interleave() {
    let test_logs = TestLogs::new(LogFormat::Cri, 100, 100);
    let mut writer = test_logs.writer("c");
    write(&mut writer, Stream::Stdout, "1\n2 begins");
    let since = Some(SystemTime::now());
    write(&mut writer, Stream::Stderr, "3\n");
    write(&mut writer, Stream::Stdout, " and ends\n4");
    let tail = |count| read(&test_logs, ReadOptions { tail: Some(count), since: None });
    assert_eq!([tail(0), tail(1), tail(2)], [["", ""], ["4", ""], ["4", "3\n"]]);
    assert_eq!(
        [tail(3), tail(9)],
        [["2 begins and ends\n4", "3\n"], ["1\n2 begins and ends\n4", "3\n"]]
    );
    assert_eq!(read(&test_logs, ReadOptions { tail: None, since }), ["4", "3\n"]);
}

#[test]
fn pruning_removes_the_oldest_unlocked_logs_and_no_foreign_file() {
    let mut test_logs = TestLogs::new(LogFormat::Cri, 1 << 20, 5);
    let log_dir = |id: &str| test_logs.root.path().join("ns").join(id);
    let _running = test_logs.writer("running");
    drop(["old", "older", "new"].map(|id| test_logs.writer(id)));
    for (age, id) in [(4, "running"), (3, "older"), (2, "old"), (1, "new")] {
        let file = std::fs::File::open(log_dir(id).join("00000000.log")).unwrap();
        file.set_modified(SystemTime::now() - Duration::from_secs(age * 60)).unwrap();
    }
    std::fs::write(log_dir("old").join("notes.log"), "").unwrap();
    std::fs::create_dir(log_dir("foreign")).unwrap();
    std::fs::File::create(log_dir("foreign/20270115.log"))
        .unwrap()
        .set_modified(SystemTime::UNIX_EPOCH)
        .unwrap();
    test_logs.logs.keep = Size(1 << 20);
    prune(&test_logs.logs).unwrap();
    let has = |path: &Path| path.exists();
    let kept = ["running", "new", "old", "older"].map(|id| has(&log_dir(id).join("00000000.log")));
    assert_eq!(kept, [true, true, false, false]);
    assert!(has(&log_dir("old").join("notes.log")) && !has(&log_dir("older")));
    assert!(has(&log_dir("foreign/20270115.log")));
}

#[test]
fn fuzz_a_damaged_record_never_decodes_to_more_than_its_length() {
    let samples = [
        "2027-01-15T08:00:00.000000005Z stdout P text\n",
        r#"{"log":"a\n","stream":"stderr","time":"2027-01-15T08:00:00Z","base64":"/wo="}"#,
    ];
    berth_fuzz::fuzz(&samples, |bytes, _| {
        assert!(
            decode(bytes).is_none_or(
                |it| it.output.len() < bytes.len() && format_time(it.time).ends_with('Z')
            )
        );
    });
}

#[test]
fn a_rotation_lists_no_directory_when_written_or_read() {
    let test_logs = TestLogs::new(LogFormat::Raw, 1024, 500);
    let line = format!("{}\n", "x".repeat(1023));
    let mut writer = test_logs.writer("c");
    (0..1000).for_each(|_| write(&mut writer, Stream::Stdout, &line));
    assert_eq!(read(&test_logs, ReadOptions::default())[0], line.repeat(500));
    let listings = super::rotation::LISTINGS.get();
    assert!(listings < 20, "{listings} listings");
}

use std::path::Path;
use std::time::{Duration, SystemTime};

use berth_config::{LogFormat, Logs, Size};
use fastrand::Rng;

use super::record::{Encoder, MAX_CONTENT, decode};
use super::*;

const FORMATS: [LogFormat; 3] = [LogFormat::Cri, LogFormat::Json, LogFormat::Raw];

struct Bench {
    root: tempfile::TempDir,
    logs: Logs,
}

impl Bench {
    fn new(format: LogFormat, max_size: u64, max_files: u32) -> Self {
        let (root, mut logs) = (tempfile::tempdir().unwrap(), Logs::default());
        (logs.dir, logs.format) = (root.path().to_owned(), format);
        (logs.max_size, logs.max_files) = (Size(max_size), max_files.try_into().unwrap());
        Self { root, logs }
    }

    fn recorder(&self, id: &str) -> Recorder {
        Recorder::own(&self.logs, "ns", id).unwrap()
    }

    fn reader(&self, start: Start) -> Reader {
        Reader::new(store::open(&self.root.path().join("ns/c")).unwrap(), start).unwrap()
    }

    fn files(&self) -> Vec<Vec<u8>> {
        let entries = std::fs::read_dir(self.root.path().join("ns/c")).unwrap();
        let mut paths: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
        paths.retain(|path| !path.ends_with(".berth"));
        paths.sort();
        paths.iter().map(|path| std::fs::read(path).unwrap()).collect()
    }
}

fn write(recorder: &mut Recorder, stream: Stream, output: impl AsRef<[u8]>) {
    recorder.write(stream, &mut output.as_ref(), true).unwrap();
}

fn read_into(reader: &mut Reader, streams: &mut [Vec<u8>; 2]) {
    let take = |piece: Piece<'_>| {
        streams[piece.stream as usize].extend(piece.output);
        Ok(())
    };
    reader.read(take).unwrap();
}

fn read(bench: &Bench, start: Start) -> [String; 2] {
    let mut streams = Default::default();
    read_into(&mut bench.reader(start), &mut streams);
    streams.map(|bytes| String::from_utf8(bytes).unwrap())
}

/// Text, noise, long runs, and whatever could pass for the syntax of a record.
fn any_output(rng: &mut Rng) -> Vec<u8> {
    const TRICKS: [&[u8]; 8] = [
        b"\n",
        b"\r\n",
        b"\0\x1b[2J",
        b"\xe2\x82",
        "€\u{2028}\u{fffd}😀".as_bytes(),
        b"\"}\n{\"log\":\"forged\\n\",\"stream\":\"stderr\",\"base64\":\"",
        b"\n2026-01-01T00:00:00.000000000Z stderr F forged",
        b" P \\",
    ];
    let mut output = Vec::new();
    for _ in 0..rng.u32(0..30) {
        match rng.u8(0..12) {
            0 => output.resize(output.len() + MAX_CONTENT - rng.usize(0..5), b'x'),
            1 => output.extend("€".repeat(rng.usize(0..7000)).bytes()),
            2 | 3 => output.extend((0..rng.u32(0..300)).map(|_| rng.u8(..))),
            _ => output.extend(TRICKS[rng.usize(..TRICKS.len())]),
        }
    }
    output
}

#[test]
fn any_bytes_in_any_chunks_come_back_the_same() {
    let mut rng = Rng::with_seed(5);
    for round in 0..150 {
        let (format, max_size) = (FORMATS[round % 3], [300, 5000, 40_000, 1 << 20][round % 4]);
        let bench = Bench::new(format, max_size, u32::MAX);
        let mut recorder = bench.recorder("c");
        let (mut follower, mut followed) = (bench.reader(Start::default()), Default::default());
        let outputs = [any_output(&mut rng), any_output(&mut rng)];
        let (mut written, mut given) = ([0; 2], [0; 2]);
        while (0..2).any(|at| written[at] < outputs[at].len()) {
            let (at, most) = (rng.usize(..2), [3, 100, 70_000][rng.usize(..3)]);
            given[at] = outputs[at].len().min(given[at] + rng.usize(0..=most));
            let (mut rest, flush) = (&outputs[at][written[at]..given[at]], rng.u8(..8) == 0);
            recorder.write(Stream::BOTH[at], &mut rest, flush).unwrap();
            written[at] = given[at] - rest.len();
            assert!(rest.len() <= if flush { 0 } else { MAX_CONTENT });
            if rng.u8(..4) == 0 {
                read_into(&mut follower, &mut followed);
            }
        }
        read_into(&mut follower, &mut followed);
        let mut afterwards = Default::default();
        read_into(&mut bench.reader(Start::default()), &mut afterwards);
        assert!(followed == outputs && afterwards == outputs, "round {round}");

        for file in bench.files() {
            let records = || file.split_inclusive(|&byte| byte == b'\n');
            let is_one_record = format != LogFormat::Raw && records().count() == 1;
            assert!(file.len() as u64 <= max_size || is_one_record, "round {round}");
            for record in records().filter(|_| format != LogFormat::Raw) {
                let output = decode(record).unwrap().output;
                assert!(output.strip_suffix(b"\n").unwrap_or(&output).len() <= MAX_CONTENT);
            }
        }
    }
}

/// As the first release with log files wrote them. Every later one must read these.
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
        Encoder::new(format, Stream::Stderr, time).encode(output, &mut record);
        assert_eq!(record.escape_ascii().to_string(), expected.escape_ascii().to_string());
        let read = decode(expected).unwrap();
        assert_eq!((read.stream, read.time, &*read.output), (Stream::Stderr, time, output));
    }
}

#[test]
fn only_the_newest_files_are_kept_and_raw_ones_end_with_lines() {
    let bench = Bench::new(LogFormat::Raw, 10, 2);
    let mut recorder = bench.recorder("c");
    for output in ["one\ntwo\nthree\n", "four\n", "a line that is long"] {
        write(&mut recorder, Stream::Stderr, output);
    }
    assert_eq!(read(&bench, Start::default()), ["", "a line that is long"]);
    drop(recorder);
    write(&mut bench.recorder("c"), Stream::Stderr, "\nfive\nsix\nseven\n");
    assert_eq!(bench.files(), [&b"five\nsix\n"[..], b"seven\n", b""]);
}

#[test]
fn a_restart_continues_the_file_unless_its_last_record_is_torn() {
    let bench = Bench::new(LogFormat::Cri, 1 << 20, 5);
    write(&mut bench.recorder("c"), Stream::Stdout, "one\n");
    write(&mut bench.recorder("c"), Stream::Stdout, "two\n");
    let [file] = &bench.files()[..] else { panic!("there is more than one file") };
    std::fs::write(bench.root.path().join("ns/c/00000000.log"), [file, &file[..42]].concat())
        .unwrap();
    write(&mut bench.recorder("c"), Stream::Stdout, "three\n");
    assert_eq!(read(&bench, Start::default()), ["one\ntwo\nthree\n", ""]);
}

#[test]
fn a_follower_goes_on_after_the_files_are_removed() {
    let bench = Bench::new(LogFormat::Cri, 1 << 20, 5);
    let mut recorder = bench.recorder("c");
    let (mut follower, mut followed) = (bench.reader(Start::default()), Default::default());
    read_into(&mut follower, &mut followed);
    std::fs::remove_file(bench.root.path().join("ns/c/00000000.log")).unwrap();
    write(&mut recorder, Stream::Stdout, "after\n");
    read_into(&mut follower, &mut followed);
    assert_eq!(followed[0], b"after\n");
}

#[test]
fn a_folder_that_is_removed_is_made_again() {
    let bench = Bench::new(LogFormat::Json, 1 << 20, 5);
    let mut recorder = bench.recorder("c");
    std::fs::remove_dir_all(bench.root.path().join("ns")).unwrap();
    write(&mut recorder, Stream::Stdout, "after\n");
    assert_eq!(read(&bench, Start::default()), ["after\n", ""]);
}

#[test]
fn tail_and_since_take_whole_lines_even_where_the_streams_interleave() {
    let bench = Bench::new(LogFormat::Cri, 100, 100);
    let mut recorder = bench.recorder("c");
    write(&mut recorder, Stream::Stdout, "1\n2 begins");
    let since = Some(SystemTime::now());
    write(&mut recorder, Stream::Stderr, "3\n");
    write(&mut recorder, Stream::Stdout, " and ends\n4");
    let tail = |count| read(&bench, Start { tail: Some(count), since: None });
    assert_eq!([tail(0), tail(1), tail(2)], [["", ""], ["4", ""], ["4", "3\n"]]);
    assert_eq!(
        [tail(3), tail(9)],
        [["2 begins and ends\n4", "3\n"], ["1\n2 begins and ends\n4", "3\n"]]
    );
    assert_eq!(read(&bench, Start { tail: None, since }), ["4", "3\n"]);
}

#[test]
fn pruning_takes_the_oldest_that_have_ended_and_nothing_foreign() {
    let mut bench = Bench::new(LogFormat::Cri, 1 << 20, 5);
    let folder = |id: &str| bench.root.path().join("ns").join(id);
    let _running = bench.recorder("running");
    drop(["old", "older", "new"].map(|id| bench.recorder(id)));
    for (age, id) in [(4, "running"), (3, "older"), (2, "old"), (1, "new")] {
        let file = std::fs::File::open(folder(id).join("00000000.log")).unwrap();
        file.set_modified(SystemTime::now() - Duration::from_secs(age * 60)).unwrap();
    }
    std::fs::write(folder("old").join("notes.log"), "").unwrap();
    std::fs::create_dir(folder("foreign")).unwrap();
    std::fs::File::create(folder("foreign/20270115.log"))
        .unwrap()
        .set_modified(SystemTime::UNIX_EPOCH)
        .unwrap();
    bench.logs.keep = Size(1 << 20);
    store::prune(&bench.logs).unwrap();
    let has = |path: &Path| path.exists();
    let kept = ["running", "new", "old", "older"].map(|id| has(&folder(id).join("00000000.log")));
    assert_eq!(kept, [true, true, false, false]);
    assert!(has(&folder("old").join("notes.log")) && !has(&folder("older")));
    assert!(has(&folder("foreign/20270115.log")));
}

#[test]
fn fuzz_a_damaged_record_gives_no_more_than_it_holds() {
    let samples = [
        "2027-01-15T08:00:00.000000005Z stdout P text\n",
        r#"{"log":"a\n","stream":"stderr","time":"2027-01-15T08:00:00Z","base64":"/wo="}"#,
    ];
    crate::fuzz::fuzz(&samples, |bytes, _| {
        assert!(
            decode(bytes).is_none_or(
                |it| it.output.len() < bytes.len() && format_time(it.time).ends_with('Z')
            )
        );
    });
}

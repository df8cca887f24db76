use std::path::Path;

use drover_schemas::protocol::LogStream::{Stderr, Stdout};
use drover_schemas::protocol::{GapReason, LogFrame, LogOptions, LogStream};
use drover_schemas::{LogPolicy, Memory};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use jiff::Timestamp;

use super::attach::Frames;
use super::*;
use crate::supervisor::protocol::RunFiles;

const NOW: &str = "2026-01-31T12:00:00.000Z";

fn small(max_files: u32) -> LogPolicy {
    LogPolicy { max_files: Some(max_files), max_file_size: Some(Memory(64 << 10)) }
}

fn written(policy: LogPolicy, pieces: &[(LogStream, &str)]) -> tempfile::TempDir {
    let dir = tempfile::tempdir().unwrap();
    let mut writer = LogWriter::new(dir.path(), "task", policy);
    pieces.iter().for_each(|(stream, text)| writer.append(NOW, *stream, text.as_bytes()));
    dir
}

fn open(dir: &Path, options: LogOptions, state: RunState) -> Option<Reader> {
    Reader::open(LogFiles::new(dir, "task"), options, state).ok()
}

async fn text(reader: Reader) -> String {
    String::from_utf8(reader.stream(|| true).map_ok(Vec::from).try_concat().await.unwrap()).unwrap()
}

async fn read(dir: &Path, options: LogOptions) -> String {
    text(open(dir, options, RunState::Current).unwrap()).await
}

fn tail(lines: u64) -> LogOptions {
    LogOptions { tail_lines: Some(lines), ..LogOptions::default() }
}

fn unframe(piece: &[u8]) -> (LogFrame, String) {
    let (head, output) = str::from_utf8(piece).unwrap().split_once('\n').unwrap();
    (serde_json::from_str(head).unwrap(), output.into())
}

fn numbers(range: std::ops::Range<usize>) -> String {
    range.map(|number| format!("{number}\n")).collect()
}

#[tokio::test]
async fn a_log_is_bounded_and_what_is_kept_has_no_gap() {
    let dir = tempfile::tempdir().unwrap();
    // A new writer for each run of the task, and pieces that end in the middle of lines and fill more than a file.
    for run in 0..6 {
        let mut writer = LogWriter::new(dir.path(), "task", small(10));
        let output = numbers(run * 5000..(run + 1) * 5000);
        output.as_bytes().chunks(16_384).for_each(|piece| writer.append(NOW, Stdout, piece));
    }
    let sizes: Vec<u64> = dir.path().read_dir().unwrap().map(|it| it.unwrap().metadata().unwrap().len()).collect();
    assert!(sizes.len() == 10 && sizes.iter().all(|size| *size <= 64 << 10), "{sizes:?}");
    assert!(read(dir.path(), tail(12_000)).await == numbers(18_000..30_000));
    assert_eq!(read(dir.path(), tail(0)).await, "");
}

#[tokio::test]
async fn lines_are_whole_from_wherever_they_are_read() {
    let pieces = [(Stdout, "one\nbe"), (Stderr, "wa"), (Stdout, "g"), (Stderr, "rn\nno end"), (Stdout, "un\nlast")];
    let dir = written(small(1), &pieces);
    assert_eq!(read(dir.path(), LogOptions::default()).await, "one\nwarn\nbegun\nno end\nlast");
    assert_eq!(read(dir.path(), tail(3)).await, "begun\nno end\nlast");
    assert_eq!(read(dir.path(), tail(1)).await, "last");
    assert_eq!(read(dir.path(), LogOptions { stream: Some(Stderr), ..tail(2) }).await, "warn\nno end");
    let stamped = read(dir.path(), LogOptions { timestamps: true, stream: Some(Stdout), ..tail(2) }).await;
    assert_eq!(stamped, "2026-01-31T12:00:00.000000000Z begun\n2026-01-31T12:00:00.000000000Z last");
}

#[tokio::test]
async fn reading_goes_on_from_any_frame_with_each_byte_once() {
    let mut random = fastrand::Rng::with_seed(1);
    let texts: Vec<(LogStream, String)> = (0..3000)
        .map(|at| {
            let length = if random.u8(..) == 0 { 40_000 } else { random.usize(..100) };
            let end = if random.u8(..4) == 0 { "\n" } else { "" };
            (STREAMS[random.usize(..2)], format!("{at}{}{end}", "x".repeat(length)))
        })
        .collect();
    let dir = written(small(100), &texts.iter().map(|(stream, text)| (*stream, &**text)).collect::<Vec<_>>());
    for options in [LogOptions::default(), LogOptions { timestamps: true, ..tail(500) }] {
        let (mut pieced, mut asked) = (String::new(), LogOptions { framed: true, ..options.clone() });
        loop {
            // The first frame of each answer only repeats the cursor.
            let frames = open(dir.path(), asked.clone(), RunState::Current).unwrap().stream(|| true);
            let (frame, output) = unframe(&frames.take(2).try_collect::<Vec<_>>().await.unwrap()[1]);
            (pieced, asked.cursor) = (pieced + &output, Some(frame.cursor));
            if frame.end {
                break;
            }
        }
        assert!(pieced.len() > 200_000 && pieced == read(dir.path(), options).await);
    }
}

#[tokio::test]
async fn a_tail_and_a_time_read_only_the_files_that_they_need() {
    let dir = tempfile::tempdir().unwrap();
    let mut writer =
        LogWriter::new(dir.path(), "task", LogPolicy { max_file_size: Some(Memory(1 << 20)), ..small(100) });
    let at = |second: usize| Timestamp::from_second(1_800_000_000 + second as i64).unwrap();
    let line = |second: usize| format!("{second:0999}\n");
    (0..8000).for_each(|second| writer.append(&at(second).to_string(), Stdout, line(second).as_bytes()));
    // Reading a folder fails.
    std::fs::remove_file(dir.path().join("task.0.log")).unwrap();
    std::fs::create_dir(dir.path().join("task.0.log")).unwrap();
    assert_eq!(read(dir.path(), tail(1)).await, line(7999));
    for first in [5000, 6543, 7999, 9000] {
        let since = LogOptions { since_time: Some(at(first).into()), ..LogOptions::default() };
        assert!(read(dir.path(), since).await == (first..8000).map(line).collect::<String>(), "{first}");
    }
}

#[tokio::test]
async fn what_is_missing_is_announced_where_it_is_missing() {
    let dir = written(small(2), &[(Stdout, "first\n")]);
    let following = LogOptions { follow: true, framed: true, ..LogOptions::default() };
    let mut frames = Box::pin(open(dir.path(), following.clone(), RunState::Current).unwrap().stream(|| true));
    assert_eq!(unframe(&frames.by_ref().skip(1).next().await.unwrap().unwrap()).1, "first\n");
    LogWriter::new(dir.path(), "task", small(2)).append(NOW, Stdout, numbers(0..20_000).as_bytes());
    let gaps = async |frames: BoxStream<'static, std::io::Result<bytes::Bytes>>| {
        let all: Vec<_> = frames.try_collect().await.unwrap();
        all.iter().filter_map(|piece| unframe(piece).0.gap).map(|gap| gap.reason).collect::<Vec<_>>()
    };
    assert_eq!(gaps(frames.boxed()).await, [GapReason::Overtaken]);
    let late = open(dir.path(), following, RunState::Current).unwrap().stream(|| true);
    assert_eq!(gaps(late.boxed()).await, [GapReason::Rotated]);

    // What a power cut leaves.
    std::fs::write(dir.path().join("torn.0.log"), format!("{NOW} stdout F whole\n\0\0\0")).unwrap();
    LogWriter::new(dir.path(), "torn", small(2)).append(NOW, Stdout, b"after\n");
    assert_eq!(last_lines(dir.path(), "torn").await, "whole\n[drover: 4 bytes of its file are damaged here]\nafter\n");
}

#[tokio::test]
async fn output_that_could_not_be_stored_is_counted_in_the_log() {
    let dir = tempfile::tempdir().unwrap();
    let missing = dir.path().join("runs");
    let mut writer = LogWriter::new(&missing, "task", small(2));
    ["lost\n", "too"].iter().for_each(|text| writer.append(NOW, Stdout, text.as_bytes()));
    std::fs::create_dir(&missing).unwrap();
    writer.append(NOW, Stdout, b"stored\n");
    let log = read(&missing, LogOptions::default()).await;
    assert!(
        log.starts_with("[drover: 8 bytes of output could not be stored: ") && log.ends_with("]\nstored\n"),
        "{log}"
    );
}

#[tokio::test]
async fn the_previous_run_is_the_last_that_has_been_followed_by_a_restart() {
    let dir = tempfile::tempdir().unwrap();
    let run = |number: u32, output: &str| {
        (0..2).for_each(|_| begin_run(&RunFiles::new(dir.path(), "task", number), small(2)));
        LogWriter::new(dir.path(), "task", small(2)).append(NOW, Stdout, output.as_bytes());
    };
    let previous = async |state| {
        Some(text(open(dir.path(), LogOptions { previous: true, ..LogOptions::default() }, state)?).await)
    };
    run(1, "one");
    assert_eq!(previous(RunState::Current).await, None);
    assert_eq!(previous(RunState::Restarting(None)).await.unwrap(), "one");
    run(2, "two\n");
    assert_eq!(previous(RunState::Current).await.unwrap(), "one\n");
    run(3, "");
    assert_eq!(previous(RunState::Restarting(Some(3))).await.unwrap(), "two\n");
    assert_eq!(read(dir.path(), LogOptions::default()).await, "one\ntwo\n");
}

#[test]
fn dockers_frames_are_taken_apart_wherever_a_read_ends() {
    let stream = b"\x01\0\0\0\0\0\0\x03a\xffc\x02\0\0\0\0\0\0\0\x02\0\0\0\0\0\0\x02de\x01\0\0\0\0\0\0\x01f";
    for size in 1..=stream.len() {
        let (mut frames, mut outputs) = (Frames::default(), [Vec::new(), Vec::new()]);
        stream
            .chunks(size)
            .for_each(|read| frames.split(read, |of, bytes| outputs[index_of(of)].extend_from_slice(bytes)));
        assert_eq!(outputs, [b"a\xffcf".to_vec(), b"de".to_vec()]);
    }
}

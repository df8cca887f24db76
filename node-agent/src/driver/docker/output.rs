//! How a container's output gets into its task's log.
//!
//! A process that is attached to the container writes the log (`logs::attach`). Where a container has none, or has lost it
//! to a restart of Docker, the agent reads on from Docker's own copy. It asks for the newest records again and again,
//! since Docker's follow mode loses and repeats records when it rotates its files.

use std::fs::File;
use std::io;
use std::ops::ControlFlow;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::pin::pin;
use std::time::Duration;

use bollard::container::LogOutput;
use bollard::query_parameters::LogsOptions;
use drover_schemas::LogPolicy;
use drover_schemas::protocol::LogStream;
use futures::StreamExt;
use jiff::{SignedDuration, Timestamp};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{sleep, timeout};

use super::{Failure, rotation};
use crate::driver::{RunId, RunSpec, Spawner};
use crate::logs::attach::{Attach, Copied};
use crate::logs::{self, LogFiles, LogWriter, STREAMS, Tag, index_of};
use crate::state::{blocking, file};
use crate::supervisor::protocol::{Command, RunFiles, line};

/// After a container's end, its attached process has only what Docker has buffered left to write.
const DRAIN_WITHIN: Duration = Duration::from_secs(30);
const POLL_EVERY: Duration = Duration::from_millis(500);
const TRY_AGAIN_AFTER: Duration = Duration::from_secs(5);
/// How many records are asked for, until the first of them is one that the log has. `None` is all.
const TAILS: [Option<usize>; 5] = [Some(16), Some(256), Some(4096), Some(65_536), None];
/// The end of a long line has the time of its start, which can be well before that of the other stream's last record.
const SINCE_MARGIN_SECONDS: i64 = 60;
const RECORDS_AT_ONCE: usize = 256;
const LOOK_BACK: u64 = 2 << 20;
/// How much later than the attached process Docker is taken to stamp the same line.
const STAMP_LAG: SignedDuration = SignedDuration::from_millis(100);
/// Docker cuts a longer line into records of this length, which share one time.
const DOCKER_RECORD: usize = 16 << 10;

/// For a container that is about to start. It can be repeated. If it fails, the log comes from Docker's copy.
pub(super) async fn attach(spawner: &Spawner, socket: &str, name: &str, id: &RunId, spec: &RunSpec) {
    let attach = async {
        let docker = std::path::absolute(socket.trim_start_matches("unix://"))?;
        let (files, logs, tty) = (id.files(), spec.task.logs, spec.task.config.tty);
        let order = Command::Attach(Attach { files: files.clone(), logs, docker, container: name.into(), tty }.into());
        let (listener, connection) = blocking(move || {
            if let Ok(connection) = connect(&files) {
                return Ok((None, connection));
            }
            logs::begin_run(&files, logs);
            let _ = std::fs::remove_file(files.socket());
            files.with_short_socket_path(|path| Ok((Some(UnixListener::bind(path)?), UnixStream::connect(path)?)))
        })
        .await??;
        let mut connection = for_tokio(connection)?;
        if let Some(listener) = listener {
            spawner.spawn(listener.as_fd()).await?;
            connection.write_all(&line(&order)).await?;
        }
        connection.read_u8().await
    };
    if let Err(error) = attach.await {
        tracing::warn!("cannot attach to container {name}, so its log is read from Docker's copy: {error}");
    }
}

fn connect(files: &RunFiles) -> io::Result<UnixStream> {
    files.with_short_socket_path(|path| UnixStream::connect(path))
}

fn for_tokio(connection: UnixStream) -> io::Result<tokio::net::UnixStream> {
    connection.set_nonblocking(true)?;
    tokio::net::UnixStream::from_std(connection)
}

/// A connection to the run's attached process, if that is alive.
async fn attached(id: &RunId) -> io::Result<Option<tokio::net::UnixStream>> {
    use io::ErrorKind::{ConnectionRefused, NotADirectory, NotFound};
    let files = id.files();
    match blocking(move || connect(&files)).await? {
        Err(error) if matches!(error.kind(), ConnectionRefused | NotFound | NotADirectory) => Ok(None),
        connection => for_tokio(connection?).map(Some),
    }
}

async fn closing_of(connection: &mut tokio::net::UnixStream) {
    while connection.read_u8().await.is_ok() {}
}

/// Sees to it that the log gets all of the output. With `follow` it goes on until the container ends.
pub(super) async fn copy_log(
    docker: &bollard::Docker,
    name: &str,
    id: &RunId,
    policy: LogPolicy,
    follow: bool,
) -> Result<(), Failure> {
    if !follow {
        if let Some(mut process) = attached(id).await?
            && timeout(DRAIN_WITHIN, closing_of(&mut process)).await.is_err()
        {
            let _ = process.write_all(b"\n").await;
            return Ok(());
        }
        return match Poller::take_over(docker, name, id, policy).await? {
            Some(poller) => poller.poll(docker, name).await.map(drop),
            None => Ok(()),
        };
    }
    let copy_on = async {
        // Docker can refuse for a moment, and for good if its logging driver keeps no copy.
        while let Err(failure) = follow_on(docker, name, id, policy).await {
            tracing::debug!("cannot read Docker's copy of the log of {name}: {failure}");
            sleep(TRY_AGAIN_AFTER).await;
        }
    };
    let mut exit = docker.wait_container(name, None);
    tokio::select! {
        () = copy_on => Ok(()),
        _ = exit.next() => Ok(()),
    }
}

async fn follow_on(docker: &bollard::Docker, name: &str, id: &RunId, policy: LogPolicy) -> Result<(), Failure> {
    if let Some(mut process) = attached(id).await? {
        closing_of(&mut process).await;
    }
    let Some(mut poller) = Poller::take_over(docker, name, id, policy).await? else { return Ok(()) };
    loop {
        poller = poller.poll(docker, name).await?;
        sleep(POLL_EVERY).await;
    }
}

/// How far the log has one stream: to this time, and this many of the records that have exactly that time.
#[derive(Clone, Copy)]
struct Mark {
    time: Timestamp,
    count: usize,
}

/// Records keep Docker's own times, so the log itself says where to resume after any crash.
struct Poller {
    log: LogWriter,
    marks: [Mark; 2],
    /// The latest time in the log.
    newest: Timestamp,
    /// The log ends with records from Docker's copy, so an answer without any of those has a gap before it.
    has_copied: bool,
    /// A write can outlast the future that began it. The next poller waits for that.
    _lock: File,
}

impl Poller {
    /// `None` if the attached process has seen the container to its end.
    async fn take_over(
        docker: &bollard::Docker,
        name: &str,
        id: &RunId,
        policy: LogPolicy,
    ) -> Result<Option<Self>, Failure> {
        let state = docker.inspect_container(name, None).await?.state.unwrap_or_default();
        let time = |text: &Option<String>| text.as_deref()?.parse::<Timestamp>().ok();
        let finished = time(&state.finished_at).filter(|_| state.running != Some(true));
        let (files, started) = (id.files(), time(&state.started_at).unwrap_or_default());
        Ok(blocking(move || Self::resume(&files, policy, started, finished)).await??)
    }

    fn resume(
        files: &RunFiles,
        policy: LogPolicy,
        started: Timestamp,
        finished: Option<Timestamp>,
    ) -> io::Result<Option<Self>> {
        let lock = File::open(files.launched())?;
        lock.lock()?;
        let copied = file::read::<Copied>(&files.copied()).unwrap_or(Some(Copied { until: None }));
        let until = copied.and_then(|copied| copied.until);
        if finished.is_some() && finished <= until {
            return Ok(None);
        }
        let mut log = LogWriter::new(&files.dir, &files.task, policy);
        let mut marks = marks_in(&LogFiles::new(&files.dir, &files.task))?;
        let newest = marks[0].time.max(marks[1].time);
        let floor = until.or(copied.map(|_| newest.checked_add(STAMP_LAG).unwrap_or(newest)));
        if let (None, Some(floor)) = (until, floor) {
            let message = "the process that copied the container's output has ended early, so lines may be missing or repeated here";
            let _ = log.announce_gap(&Timestamp::now().to_string(), message);
            let _ = file::write_atomically(&files.copied(), &Copied { until: Some(floor) });
        }
        for mark in marks.iter_mut().filter(|mark| Some(mark.time) <= floor) {
            *mark = Mark { time: floor.unwrap_or(mark.time), count: 0 };
        }
        Ok(Some(Self { log, marks, newest, has_copied: newest > started && Some(newest) > floor, _lock: lock }))
    }

    /// Copies what is new.
    async fn poll(mut self, docker: &bollard::Docker, name: &str) -> Result<Self, Failure> {
        for tail in TAILS {
            // This spares Docker unpacking its older files. It lets through the record that the log has last.
            let since = i32::try_from(self.newest.as_second() - SINCE_MARGIN_SECONDS).unwrap_or(0).max(0);
            let asked = tail.map_or_else(|| "all".into(), |count| count.to_string());
            let options =
                LogsOptions { stdout: true, stderr: true, timestamps: true, since, tail: asked, ..Default::default() };
            let mut batches = pin!(docker.logs(name, Some(options)).chunks(RECORDS_AT_ONCE));
            let mut batch = batches.next().await;
            let is_whole = tail.is_none_or(|tail| batch.as_ref().map_or(0, Vec::len) < tail.min(RECORDS_AT_ONCE));
            let first = batch.iter().flatten().flatten().find_map(parse).map(|(time, stream, _)| (time, stream));
            if let Some((time, stream)) = first {
                let known = self.marks[index_of(stream)].time;
                if time >= known && !is_whole {
                    continue;
                }
                if time > known && self.has_copied {
                    let message = "output is missing here: Docker rotated its copy away before the agent had read it";
                    let _ = self.log.announce_gap(&time.to_string(), message);
                } else if time > known && may_have_rotated_past(docker, name, self.marks).await? {
                    let message = "output may be missing here: Docker's copy was full before the agent first read it";
                    let _ = self.log.announce_gap(&time.to_string(), message);
                }
            }
            let mut repeats = self.marks.map(|mark| mark.count);
            while let Some(records) = batch {
                let records: Vec<LogOutput> = records.into_iter().collect::<Result<_, _>>()?;
                (self, repeats) = blocking(move || {
                    records.iter().filter_map(parse).for_each(|record| self.take_in(record, &mut repeats));
                    (self, repeats)
                })
                .await?;
                batch = batches.next().await;
            }
            break;
        }
        Ok(self)
    }

    /// `repeats` counts down the records with a mark's own time that the log already has.
    fn take_in(&mut self, (time, stream, text): (Timestamp, LogStream, &[u8]), repeats: &mut [usize; 2]) {
        let (mark, repeats) = (&mut self.marks[index_of(stream)], &mut repeats[index_of(stream)]);
        if time < mark.time {
            return;
        }
        if time == mark.time && *repeats > 0 {
            *repeats -= 1;
            return;
        }
        let goes_on = time == mark.time;
        (*mark, *repeats) = (Mark { time, count: if goes_on { mark.count + 1 } else { 1 } }, 0);
        // Docker 20.10's `local` driver leaves the newline out of the last record of a long line.
        let lacks_newline = goes_on && text.len() < DOCKER_RECORD && !text.ends_with(b"\n");
        let mut text = text.to_vec();
        text.extend(lacks_newline.then_some(b'\n'));
        self.log.append(&format!("{time:.9}"), stream, &text);
        (self.newest, self.has_copied) = (self.newest.max(time), true);
    }
}

/// For a log that has nothing from Docker's copy yet, and so no record by which a gap would show.
async fn may_have_rotated_past(docker: &bollard::Docker, name: &str, marks: [Mark; 2]) -> Result<bool, Failure> {
    let host = docker.inspect_container(name, None).await?.host_config;
    let mut left = rotation::least_after_loss(&host.and_then(|it| it.log_config?.config).unwrap_or_default());
    let options =
        LogsOptions { stdout: true, stderr: true, timestamps: true, tail: "all".into(), ..Default::default() };
    let mut records = pin!(docker.logs(name, Some(options)));
    while let Some(record) = records.next().await {
        let record = record?;
        if parse(&record).is_some_and(|(time, stream, _)| time <= marks[index_of(stream)].time) {
            return Ok(false);
        }
        left = left.saturating_sub(rotation::most_stored(record.as_ref()));
        if left == 0 {
            return Ok(true);
        }
    }
    Ok(false)
}

fn parse(record: &LogOutput) -> Option<(Timestamp, LogStream, &[u8])> {
    let stream = if matches!(record, LogOutput::StdErr { .. }) { LogStream::Stderr } else { LogStream::Stdout };
    let mut parts = record.as_ref().splitn(2, |byte| *byte == b' ');
    Some((str::from_utf8(parts.next()?).ok()?.parse().ok()?, stream, parts.next()?))
}

fn marks_in(files: &LogFiles) -> io::Result<[Mark; 2]> {
    let (mut marks, mut is_counted, mut oldest) = ([None::<Mark>; 2], [false; 2], Timestamp::default());
    files.scan_newest(LOOK_BACK, |record| {
        let Some(time) = record.timestamp().filter(|_| record.tag != Tag::Gap) else {
            return ControlFlow::Continue(());
        };
        let stream = index_of(record.stream);
        oldest = time;
        let mark = marks[stream].get_or_insert(Mark { time, count: 0 });
        is_counted[stream] |= mark.time != time;
        mark.count += usize::from(!is_counted[stream]);
        if is_counted == [true; 2] { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    })?;
    // Records are copied in Docker's order, so a stream that has none among these has none due from long before them.
    Ok(STREAMS.map(|stream| marks[index_of(stream)].unwrap_or(Mark { time: oldest, count: 0 })))
}

//! What flows out of a container and into it: its log, exec sessions, and its usage.

use std::cmp::Ordering;

use bollard::container::LogOutput;
use bollard::exec::StartExecResults;
use bollard::models::{ContainerStatsResponse, ExecConfig};
use bollard::query_parameters::{LogsOptions, ResizeExecOptions, StatsOptions};
use drover_client::Frame;
use drover_schemas::protocol::{LogStream, Usage};
use drover_schemas::{Cpu, LogPolicy, Memory};
use futures::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use tokio::io::AsyncWriteExt;

use super::Failure;
use crate::driver::{RunId, Terminal};
use crate::logs::LogWriter;
use crate::state::blocking;

const RECORDS_AT_ONCE: usize = 256;

/// Copies what Drover's log does not have yet. With `follow` it goes on until the container ends.
///
/// Records keep Docker's own times, so the log itself says where to resume after any crash.
pub(super) async fn copy_log(
    docker: &bollard::Docker,
    name: &str,
    id: &RunId,
    policy: LogPolicy,
    follow: bool,
) -> Result<(), Failure> {
    let writer = LogWriter::new(&id.dir, &id.task, policy);
    let (last, mut writer) = blocking(move || (writer.last_times(), writer)).await?;
    // The pieces of a long line share one time, so they are counted.
    let last = last.map(|last| last.and_then(|(time, count)| Some((time.parse::<Timestamp>().ok()?, count))));
    // The two streams can be a moment out of order. One that has no recent record has none before the other's.
    let newest = last.into_iter().flatten().map(|(time, _)| time).max();
    let mut known = last.map(|own| own.or(newest.map(|time| (time, 0))));
    let since = newest.map_or(0, |time| i32::try_from(time.as_second() - 1).unwrap_or(0));
    let options = LogsOptions { follow, stdout: true, stderr: true, timestamps: true, since, ..LogsOptions::default() };
    let mut batches = docker.logs(name, Some(options)).ready_chunks(RECORDS_AT_ONCE);
    while let Some(batch) = batches.next().await {
        let batch: Vec<LogOutput> = batch.into_iter().collect::<Result<_, _>>()?;
        let append = move || {
            for record in batch {
                let stream =
                    if matches!(record, LogOutput::StdErr { .. }) { LogStream::Stderr } else { LogStream::Stdout };
                let mut parts = record.as_ref().splitn(2, |byte| *byte == b' ');
                let (time, text) =
                    (String::from_utf8_lossy(parts.next().unwrap_or_default()), parts.next().unwrap_or_default());
                let known = &mut known[usize::from(stream == LogStream::Stderr)];
                *known =
                    known.zip(time.parse::<Timestamp>().ok()).and_then(|((last, count), time)| match time.cmp(&last) {
                        Ordering::Less => Some((last, count)),
                        Ordering::Equal => Some((last, count.checked_sub(1)?)),
                        Ordering::Greater => None,
                    });
                if known.is_none() {
                    writer.append(&time, stream, text);
                }
            }
            (known, writer)
        };
        (known, writer) = blocking(append).await?;
    }
    Ok(())
}

pub(super) async fn exec(docker: &bollard::Docker, name: &str, terminal: Terminal) -> Result<i32, Failure> {
    let Terminal { options, input: mut frames, output: to_client } = terminal;
    let (yes, env) = (Some(true), options.tty.then(|| vec!["TERM=xterm".to_owned()]));
    let (cmd, tty) = (Some(options.command), Some(options.tty));
    let config = ExecConfig {
        attach_stdin: yes,
        attach_stdout: yes,
        attach_stderr: yes,
        tty,
        cmd,
        env,
        ..ExecConfig::default()
    };
    let id = docker.create_exec(name, config).await?.id;
    let start = bollard::exec::StartExecOptions { tty: options.tty, ..Default::default() };
    let StartExecResults::Attached { mut output, mut input } = docker.start_exec(&id, Some(start)).await? else {
        return Err(Failure::Refused("Docker did not attach to the command".into()));
    };
    let feed = async {
        while let Some(frame) = frames.next().await {
            match frame {
                Frame::Stdin(data) => drop(input.write_all(&data).await),
                Frame::StdinClosed if options.tty => drop(input.write_all(b"\x04").await),
                Frame::StdinClosed => drop(input.shutdown().await),
                Frame::Resize(w, h) => {
                    drop(docker.resize_exec(&id, ResizeExecOptions { w: w.into(), h: h.into() }).await)
                }
                _ => {}
            }
        }
    };
    let work = async {
        while let Some(piece) = output.try_next().await? {
            let frame = if matches!(piece, LogOutput::StdErr { .. }) { Frame::Stderr } else { Frame::Stdout };
            let _ = to_client.send(frame(piece.into_bytes())).await;
        }
        // Its output can end before it does.
        for waits in 0.. {
            let state = docker.inspect_exec(&id).await?;
            match state.exit_code.filter(|_| state.running != Some(true)) {
                Some(code) => return Ok(i32::try_from(code).unwrap_or(-1)),
                None => tokio::time::sleep(drover_client::retry_delay(waits)).await,
            }
        }
        Err(Failure::Refused("it does not end".into()))
    };
    tokio::select! {
        outcome = work => outcome,
        () = feed => Err(Failure::Refused("the client has left".into())),
    }
}

pub(super) async fn usage(docker: &bollard::Docker, name: &str) -> Result<Usage, Failure> {
    let sample = async || {
        let stats = docker.stats(name, Some(StatsOptions { stream: false, one_shot: true })).try_next().await?;
        Ok::<_, Failure>((stats.unwrap_or_default(), std::time::Instant::now()))
    };
    let nanos = |stats: &ContainerStatsResponse| {
        stats.cpu_stats.as_ref().and_then(|it| it.cpu_usage.as_ref()?.total_usage).unwrap_or(0)
    };
    let (before, began) = sample().await?;
    tokio::time::sleep(crate::driver::usage::SAMPLE).await;
    let (after, ended) = sample().await?;
    let cpu = Cpu((nanos(&after).saturating_sub(nanos(&before)) as f64 / 1e6 / (ended - began).as_secs_f64()) as u64);
    let periods = |stats: &ContainerStatsResponse| {
        stats.cpu_stats.as_ref().and_then(|it| it.throttling_data.as_ref()?.throttled_periods).unwrap_or(0)
    };
    let throttled = crate::driver::throttling::percent(periods(&before), periods(&after), ended - began);
    // Without the cache that the kernel would give up first, as `docker stats` counts.
    let memory = after.memory_stats.unwrap_or_default();
    let cache = memory
        .stats
        .as_ref()
        .and_then(|stats| stats.get("total_inactive_file").or(stats.get("inactive_file")).copied());
    Ok(Usage { cpu, memory: Memory(memory.usage.unwrap_or(0).saturating_sub(cache.unwrap_or(0))), throttled })
}

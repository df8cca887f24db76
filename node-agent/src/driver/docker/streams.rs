//! What flows out of a container and into it: exec sessions, and its usage.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use bollard::container::LogOutput;
use bollard::exec::StartExecResults;
use bollard::models::{ContainerStatsResponse, ExecConfig};
use bollard::query_parameters::{ResizeExecOptions, StatsOptions};
use drover_client::Frame;
use drover_schemas::protocol::Usage;
use drover_schemas::{Cpu, Memory};
use futures::{StreamExt, TryStreamExt};
use tokio::io::AsyncWriteExt;

use super::Failure;
use super::abandoned::Guard;
use crate::driver::Terminal;

pub(super) async fn exec(
    docker: &bollard::Docker,
    name: &str,
    terminal: Terminal,
    is_out_of_reach: &Arc<AtomicBool>,
) -> Result<i32, Failure> {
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
    let mut guard =
        Guard { docker: docker.clone(), exec: id.clone(), has_ended: false, is_out_of_reach: is_out_of_reach.clone() };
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
    let code = tokio::select! {
        outcome = work => outcome,
        () = feed => Err(Failure::Refused("the client has left".into())),
    }?;
    guard.dismiss();
    Ok(code)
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

//! Tells whether a container that has ended did so by itself.
//!
//! A container's state does not show that `docker stop` or Docker's own shutdown has signalled it. Only Docker's events
//! do, and Docker keeps just the latest of those, in memory. So the agent follows them, and asks for the rest at the end.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bollard::models::{ContainerInspectResponse, ContainerState, EventMessage};
use bollard::query_parameters::EventsOptions;
use drover_schemas::Time;
use futures::{Stream, StreamExt, TryStreamExt};
use jiff::Timestamp;
use nix::sys::signal::Signal;
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::{Attempt, Error, Failure, label};
use crate::driver::{Exit, ExitStatus, Outcome, Progress};
use crate::state::blocking;

/// How many events Docker keeps.
const KEPT_EVENTS: usize = 256;
/// Docker sends the events that it has kept at once. If this passes all the same, they are asked for in a slower way.
const REPLAY_WITHIN: Duration = Duration::from_millis(500);
const FOLLOW_AGAIN_AFTER: Duration = Duration::from_secs(1);
/// What Docker records for a container that it finds gone as it starts.
const NO_EXIT_CODE: i32 = 255;
/// Any other is taken for a message, such as to reload, unless it is the container's stop signal.
const ENDING: [Signal; 4] = [Signal::SIGTERM, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGKILL];

type Sent = Mutex<HashMap<String, BTreeSet<i32>>>;

#[derive(Default)]
pub(super) struct Signals {
    /// The signals that Docker has sent to this node's containers, by the container's name.
    sent: Arc<Sent>,
    follower: OnceLock<JoinSet<()>>,
}

/// What Docker still knows of a container's end.
#[derive(Clone, Copy, PartialEq)]
enum Witness {
    /// As far as can be told, the Docker that runs now has seen it.
    Present,
    /// Docker has forgotten the events, and knows only that it has sent some signal.
    Vague,
    /// Docker has started since, and had left its containers running.
    Away,
    /// Docker has started since, and so has stopped whatever still ran.
    Restarted,
}

fn events(
    docker: &bollard::Docker,
    filters: &[(&str, &[&str])],
    until: Option<String>,
) -> impl Stream<Item = Result<EventMessage, Error>> {
    let filters = filters.iter().map(|(key, values)| ((*key).into(), values.iter().map(|it| (*it).into()).collect()));
    // Without a start, Docker replays nothing.
    docker.events(Some(EventsOptions { since: Some("1".into()), until, filters: Some(filters.collect()) }))
}

fn attribute<'a>(event: &'a EventMessage, name: &str) -> Option<&'a str> {
    event.actor.as_ref()?.attributes.as_ref()?.get(name).map(String::as_str)
}

fn note(sent: &Sent, event: &EventMessage) {
    let Some(name) = attribute(event, "name") else { return };
    match (event.action.as_deref(), attribute(event, "signal").and_then(|number| number.parse().ok())) {
        (Some("kill"), Some(signal)) => drop(sent.lock().entry(name.into()).or_default().insert(signal)),
        (Some("destroy"), _) => drop(sent.lock().remove(name)),
        _ => {}
    }
}

fn is_ending(signal: i32, stop_signal: Option<&str>) -> bool {
    let name = stop_signal.unwrap_or_default().to_uppercase();
    let own = format!("SIG{}", name.trim_start_matches("SIG")).parse::<Signal>().map(|it| it as i32).or(name.parse());
    // The real-time signals have no names here, and a container that gets one can hardly mean another.
    let is_own = own.map_or(name.contains("RTM") && signal > Signal::SIGSYS as i32, |own| own == signal);
    is_own || ENDING.iter().any(|it| *it as i32 == signal)
}

/// Docker keeps this in a file of its own, and not in its API. `None` if the agent may not read that, or it has changed.
async fn was_signalled(root: Option<String>, container: &ContainerInspectResponse) -> Option<bool> {
    let path = format!("{}/containers/{}/config.v2.json", root?, container.id.as_ref()?);
    let content = blocking(move || std::fs::read(path)).await.flatten().ok()?;
    serde_json::from_slice::<serde_json::Value>(&content).ok()?.get("HasBeenManuallyStopped")?.as_bool()
}

impl Signals {
    /// From the first call on, for as long as the agent runs.
    pub fn follow(&self, docker: &bollard::Docker, node: &str) {
        self.follower.get_or_init(|| {
            let (docker, sent, own) = (docker.clone(), self.sent.clone(), format!("{}={node}", label("node")));
            JoinSet::from_iter([async move {
                loop {
                    let filters = [("label", &[&*own][..]), ("event", &["kill", "destroy"][..])];
                    let mut events = std::pin::pin!(events(&docker, &filters, None));
                    while let Some(Ok(event)) = events.next().await {
                        note(&sent, &event);
                    }
                    sleep(FOLLOW_AGAIN_AFTER).await;
                }
            }])
        });
    }

    pub fn forget(&self, name: &str) {
        self.sent.lock().remove(name);
    }

    /// `stopped` says that the agent has told the container to stop.
    pub async fn outcome(
        &self,
        docker: &bollard::Docker,
        run: &Attempt<'_>,
        container: &ContainerInspectResponse,
        state: &ContainerState,
        stopped: bool,
    ) -> Result<Outcome, Failure> {
        let code = state.exit_code.and_then(|code| i32::try_from(code).ok()).unwrap_or(-1);
        let at = state.finished_at.as_deref().and_then(|text| text.parse().ok()).unwrap_or_else(Time::now);
        // Any other code is a failure, whoever has caused it.
        let is_in_doubt = !stopped && [0, NO_EXIT_CODE].contains(&code);
        let witness = match if is_in_doubt {
            self.catch_up(docker, &run.name, container, at).await
        } else {
            Ok(Witness::Present)
        } {
            // An engine that refuses to tell its events would otherwise keep the run from ending for good.
            Err(Failure::Refused(cause)) => {
                return Ok(Outcome::Unknown(format!("Docker keeps its events back: {cause}")));
            }
            other => other?,
        };
        if code == NO_EXIT_CODE && matches!(witness, Witness::Away | Witness::Restarted) {
            return Ok(Outcome::Unknown("Docker did not see it end".into()));
        }
        let stop_signal = container.config.as_ref().and_then(|config| config.stop_signal.as_deref());
        let sent = self.sent.lock().get(&run.name).cloned().unwrap_or_default();
        let interruption = match sent.into_iter().find(|signal| is_ending(*signal, stop_signal)) {
            _ if stopped => None,
            Some(signal) => Some(format!("Docker has sent it the signal {signal}, and Drover had not told it to stop")),
            None if witness == Witness::Vague => Some("Docker has sent it a signal, and no longer knows which".into()),
            None => (witness == Witness::Restarted).then(|| "Docker was restarted before its end was seen".into()),
        };
        interruption.iter().for_each(|cause| (run.report)(Progress::notice("Interrupted", cause)));
        let status = if (129..=192).contains(&code) { ExitStatus::Signal(code - 128) } else { ExitStatus::Code(code) };
        let stopped = stopped || interruption.is_some();
        Ok(Outcome::Exited(Exit { status, stopped, at, out_of_memory: state.oom_killed == Some(true) }))
    }

    /// Reads what Docker has kept of the events of a container that has ended.
    async fn catch_up(
        &self,
        docker: &bollard::Docker,
        name: &str,
        container: &ContainerInspectResponse,
        ended_at: Time,
    ) -> Result<Witness, Failure> {
        let is_end = |event: &EventMessage| {
            note(&self.sent, event);
            event.action.as_deref() == Some("die")
        };
        let filters = [("container", &[name][..]), ("event", &["kill", "die"][..])];
        let replay = events(docker, &filters, None).try_any(|event| std::future::ready(is_end(&event)));
        if let Ok(Ok(true)) = timeout(REPLAY_WITHIN, replay).await {
            return Ok(Witness::Present);
        }

        let engine = docker.info().await?;
        let now = engine.system_time.and_then(|text| text.parse().ok()).unwrap_or_else(Timestamp::now);
        let until = format!("{}.{:09}", now.as_second(), now.subsec_nanosecond());
        let kept: Vec<EventMessage> = events(docker, &[], Some(until)).try_collect().await?;
        if kept.iter().filter(|event| attribute(event, "name") == Some(name)).any(is_end) {
            return Ok(Witness::Present);
        }
        // Later events may have pushed its end out. But Docker also makes its default network anew as it starts.
        let has_started_since = kept.len() < KEPT_EVENTS || {
            let bridge = docker.inspect_network("bridge", None).await.ok();
            bridge.and_then(|it| it.created?.parse::<Time>().ok()).is_none_or(|created| created > ended_at)
        };
        Ok(match (has_started_since, engine.live_restore_enabled) {
            (false, _) if was_signalled(engine.docker_root_dir, container).await == Some(true) => Witness::Vague,
            (false, _) => Witness::Present,
            (true, Some(true)) => Witness::Away,
            (true, _) => Witness::Restarted,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signal_ends_a_container_if_it_usually_does_or_the_container_says_so() {
        assert!(is_ending(15, None) && is_ending(9, Some("SIGWINCH")) && !is_ending(1, None));
        assert!(
            ["SIGWINCH", "winch", "28"].into_iter().all(|own| is_ending(28, Some(own)) && !is_ending(1, Some(own)))
        );
        assert!(is_ending(37, Some("SIGRTMIN+3")) && !is_ending(10, Some("SIGRTMIN+3")) && !is_ending(37, None));
    }
}

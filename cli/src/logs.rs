//! `drover logs`: the output of one task as it is, or of several with each line's source before it.

mod choose;
mod find;
mod print;

use std::collections::{BTreeSet, HashSet};

use anyhow::{Result, bail};
use drover_schemas::protocol::{LogOptions, LogStream};
use drover_schemas::{Allocation, Duration, Group, JobPhase, Kind, Time};
use futures::stream::FuturesUnordered;
use futures::{StreamExt, TryStreamExt};
use kube::runtime::watcher::Event;
use serde::Deserialize;
use serde_json::Value;

use self::choose::Source;
use self::find::Found;
use self::print::{NoPreviousRun, Printer};
use crate::args::LogsArgs;
use crate::connect::Target;
use crate::objects::{Scope, typed};
use crate::output;
use crate::table::Columns;

/// Well within the streams that one connection carries.
const MOST_FOLLOWED: usize = 500;

#[derive(Clone, Copy)]
pub(crate) enum Since {
    Ago(Duration),
    Time(Time),
}

impl std::str::FromStr for Since {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let since = text.parse().map(Self::Time).or_else(|_| text.parse().map(Self::Ago));
        since.map_err(|_| "give a span such as 10m, or a time with its zone such as 2026-01-31T12:00:00Z".into())
    }
}

pub(crate) async fn run(target: &Target, args: LogsArgs) -> Result<()> {
    let client = target.connect()?;
    let typed = Scope::job_or_allocation(&args.subject, &client)?;
    let mut found = find::find(&client, typed, args.previous || args.list).await?;
    if args.list {
        return list(found.sources, &args);
    }
    let own_uid = found.job.as_ref().filter(|job| !job.spec.is_launcher()).and_then(|job| job.metadata.uid.clone());
    let uid = own_uid.or_else(|| choose::latest_job(&found.sources).map(String::from)).unwrap_or_default();
    turn_to_launched(&client, &mut found, &uid).await?;
    let Found { subject, job, allocation, sources } = &found;
    let latest = choose::latest(sources, &uid, job.as_ref());

    let groups: Vec<&Group> =
        job.iter().flat_map(|it| &it.spec.groups).chain(allocation.iter().map(|it| &it.spec.group)).collect();
    let of_spec = groups.iter().flat_map(|group| group.tasks.iter().map(|task| (&group.name, &task.name)));
    let of_logs = latest.iter().flat_map(|it| it.log.tasks.iter().map(|task| (&it.log.group, task)));
    let all: BTreeSet<(&String, &String)> = of_spec.chain(of_logs).collect();
    if !all.iter().any(|(group, task)| args.wants(group, task)) {
        let tasks: Vec<String> = all.iter().map(|(group, task)| format!("{group}/{task}")).collect();
        bail!("{} has no such group or task; it has: {}", subject.title(), tasks.join(", "));
    }
    let wanted = |group: &Group| group.tasks.iter().filter(|task| args.wants(&group.name, &task.name)).count();
    let expected: usize = groups.iter().map(|group| wanted(group) * group.count().max(1) as usize).sum();
    let present: usize = latest.iter().map(|source| args.tasks(source).len()).sum();
    let with_source = expected.max(present) > 1 || job.as_ref().is_some_and(|job| job.spec.job_type.is_per_node());
    let printer = Printer { client: &client, with_source, has_ended: false.into() };

    if args.follow && (job.is_some() || allocation.is_some()) {
        return follow(&printer, &args, &found, &latest).await;
    }
    match (&latest[..], job) {
        ([], _) => bail!("{0} has no allocation with logs; `drover describe {0}` says why", subject.title()),
        ([only], Some(job))
            if only.log.serial < job.status.serial && only.log.finished_at.is_some() && groups.len() == 1 =>
        {
            note!("{} has had a later allocation than {}, of which there is no log", subject.title(), only.log.name);
        }
        _ => {}
    }
    let (mut failures, mut without_previous, mut has_any) = (0, Vec::new(), false);
    for source in latest {
        for task in args.tasks(source) {
            let mut outcome = printer.print(source.clone(), task.clone(), args.options()).await;
            if outcome.as_ref().is_err_and(|error| error.is::<NoPreviousRun>())
                && let Some(earlier) = choose::before(sources, source).filter(|it| it.log.tasks.contains(&task))
            {
                note!("Using allocation {}.", earlier.log.name);
                outcome = printer.print(earlier.clone(), task, LogOptions { previous: false, ..args.options() }).await;
            }
            match outcome {
                Err(error) if error.is::<NoPreviousRun>() => without_previous.push(error),
                outcome => (failures, has_any) = (failures + count_failure(outcome)?, true),
            }
        }
    }
    // Few of a job's tasks have restarted as a rule, so that is an error only if none has.
    without_previous.into_iter().find(|_| !has_any).map_or_else(|| conclude(failures), Err)
}

/// A periodic or parameterized job has no logs of its own, so the latest job that it has launched takes its place.
async fn turn_to_launched(client: &drover_client::Client, found: &mut Found, uid: &str) -> Result<()> {
    let is_launcher = found.job.as_ref().is_some_and(|job| job.spec.is_launcher());
    let own = found.sources.iter().map(|source| &source.log).find(|log| log.job_uid == uid);
    let Some(log) = own else {
        if is_launcher {
            bail!("{} only launches other jobs, and none of them has a log", found.subject.title());
        }
        return Ok(());
    };
    if found.subject.kind == Kind::of::<Allocation>() || (!is_launcher && found.subject.name.as_ref() == Some(&log.job))
    {
        return Ok(());
    }
    note!("Using job {}.", log.job);
    found.subject.name = Some(log.job.clone());
    found.job = match client.get::<drover_schemas::Job>(&found.subject.path()).await {
        Err(error) if error.code() == Some(404) => None,
        job => Some(job?).filter(|job| job.metadata.uid.as_deref() == Some(uid)),
    };
    Ok(())
}

fn list(mut sources: Vec<Source>, args: &LogsArgs) -> Result<()> {
    sources.retain(|source| !args.tasks(source).is_empty());
    sources.sort_by_key(|source| (source.log.created_at, source.log.serial));
    let time = |time: Option<Time>| time.map(|time| time.to_string()).unwrap_or_default();
    let rows = sources
        .into_iter()
        .map(|Source { log, .. }| vec![log.name, log.job, log.node, time(log.created_at), time(log.finished_at)]);
    let header = ["ALLOCATION", "JOB", "NODE", "CREATED", "FINISHED"].map(String::from).to_vec();
    output::write(Columns::default().render(&Vec::from_iter([header].into_iter().chain(rows))).as_bytes())
}

/// One node that is down does not keep the others' logs back.
fn count_failure(outcome: Result<()>) -> Result<u32> {
    match outcome {
        Err(error) if !error.is::<output::ReaderLeft>() => {
            output::error(&error);
            Ok(1)
        }
        other => other.map(|()| 0),
    }
}

fn conclude(failures: u32) -> Result<()> {
    if failures > 0 { bail!("{failures} of the logs could not be read whole") } else { Ok(()) }
}

impl LogsArgs {
    fn wants(&self, group: &str, task: &str) -> bool {
        self.group.as_deref().is_none_or(|only| only == group) && self.task.as_deref().is_none_or(|only| only == task)
    }

    fn tasks(&self, Source { log, .. }: &Source) -> Vec<String> {
        log.tasks.iter().filter(|task| self.wants(&log.group, task)).cloned().collect()
    }

    fn options(&self) -> LogOptions {
        let Self { follow, tail, stdout, stderr, timestamps, previous, .. } = *self;
        let (since_seconds, since_time) = match self.since {
            Some(Since::Ago(span)) => (Some(span.as_millis().div_ceil(1000)), None),
            Some(Since::Time(time)) => (None, Some(time)),
            None => (None, None),
        };
        let stream = stdout.then_some(LogStream::Stdout).or(stderr.then_some(LogStream::Stderr));
        LogOptions {
            follow,
            tail_lines: tail,
            stream,
            since_seconds,
            since_time,
            timestamps,
            previous,
            ..LogOptions::default()
        }
    }
}

/// Takes up each allocation as it starts, until the subject has ended and all has been printed.
async fn follow(printer: &Printer<'_>, args: &LogsArgs, found: &Found, latest: &[&Source]) -> Result<()> {
    let (client, subject) = (printer.client, &found.subject);
    let allocations = if found.job.is_some() { subject.children(Kind::of::<Allocation>()) } else { subject.clone() };
    let (mut subject_events, mut events) = (subject.watch(client), allocations.watch(client));
    let mut seen: HashSet<String> = found.sources.iter().map(|source| source.log.uid.clone()).collect();
    let (mut printing, mut failures) = (FuturesUnordered::new(), 0);
    let (mut due, mut options): (Vec<Source>, _) = (latest.iter().copied().cloned().collect(), args.options());
    loop {
        for source in std::mem::take(&mut due) {
            printing.extend(
                args.tasks(&source).into_iter().map(|task| printer.print(source.clone(), task, options.clone())),
            );
        }
        // All that a later allocation writes is new, however much of it is there by the time that it is asked for.
        (options.tail_lines, options.since_seconds) = (None, None);
        if printing.len() > MOST_FOLLOWED {
            bail!("more than {MOST_FOLLOWED} tasks cannot be followed at once; give --group, --task or alloc/NAME");
        }
        if printer.has_ended.get() && printing.is_empty() {
            return conclude(failures);
        }
        let news: Vec<Allocation> = tokio::select! {
            Some(outcome) = printing.next() => {
                failures += count_failure(outcome)?;
                continue;
            }
            event = events.try_next() => match event? {
                Some(Event::InitApply(object) | Event::Apply(object)) => vec![typed(&object)?],
                _ => continue,
            },
            event = subject_events.try_next(), if !printer.has_ended.get() => {
                printer.has_ended.set(match event? {
                    Some(Event::InitApply(object) | Event::Apply(object)) => is_over(&typed(&object)?),
                    // A new list does not say what has been deleted meanwhile.
                    Some(Event::InitDone) => client.get::<Value>(&subject.path()).await.is_err_and(|it| it.code() == Some(404)),
                    event => matches!(event, Some(Event::Delete(_))),
                });
                // The other watch may be behind this one.
                if printer.has_ended.get() { allocations.fetch(client).await.unwrap_or_default() } else { continue }
            }
        };
        let started = news.into_iter().filter(|it| it.status.acknowledged);
        due.extend(started.filter(|it| seen.insert(it.metadata.uid.clone().unwrap_or_default())).map(Source::from));
    }
}

fn is_over(subject: &Value) -> bool {
    let phase = &subject["status"]["phase"];
    phase == "Lost"
        || matches!(JobPhase::deserialize(phase), Ok(JobPhase::Complete | JobPhase::Failed | JobPhase::Stopped))
}

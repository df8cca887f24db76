//! The planner of a periodic or parameterized job: it launches the runs of a schedule, and collects finished ones.
//!
//! Creating a run is the only write that a launch takes. Its name is its instant, so a repeat collides, and it is held
//! until the stored schedule has moved past that instant. The check for an overlap is made on a view that has every
//! earlier launch, and the write holds only in the term of that view.

use std::cmp::Reverse;

use drover_schemas::names::{self, LAUNCH_FINALIZER};
use drover_schemas::protocol::{Verb, Write};
use drover_schemas::{Condition, Duration, Job, JobPhase, Periodic, ScheduleStatus, Time, short_hash};
use jiff::Timestamp;

use super::{Cause, Context, status};
use crate::events::Note;
use crate::view::{Family, JobRecord};
use crate::{Plan, View};

/// With `catchUp: 0`, a run that cannot start this soon after its instant is passed over.
const ON_TIME: Duration = Duration::minutes(1);
/// So that a clock that has been set is noticed.
const LOOK_EVERY: Duration = Duration::minutes(1);
/// Runs that may overlap still stop piling up somewhere.
const MOST_UNFINISHED: usize = 100;
const KEPT_DISPATCHED: usize = 1000;
/// An idempotency key holds for as long as its job exists.
const KEY_HOLDS_FOR: Duration = Duration::minutes(24 * 60);

struct Child<'a> {
    job: &'a JobRecord,
    has_processes: bool,
}

impl Child<'_> {
    fn is_going(&self) -> bool {
        self.has_processes || !(self.job.is_finished() || self.job.handle.deleting)
    }

    fn instant(&self) -> Option<Time> {
        let (_, seconds) = self.job.handle.name.rsplit_once('-')?;
        Timestamp::from_second(seconds.parse().ok()?).ok().map(Time::from)
    }

    fn finished_at(&self) -> Time {
        self.job.status.conditions.0.iter().map(|condition| condition.last_transition_time).max().unwrap_or_default()
    }
}

fn children<'a>(view: &'a View, family: &'a Family) -> impl Iterator<Item = Child<'a>> {
    family.children.iter().filter_map(|key| {
        let family = view.families.get(key)?;
        let job = family.job.as_ref()?;
        Some(Child { job, has_processes: job.handle.deleting && family.allocations.values().any(|it| it.is_live()) })
    })
}

/// Lets go of the runs that are being deleted. Their parent may be gone.
pub(super) fn release_children(view: &View, family: &Family, plan: &mut Plan) {
    for child in children(view, family).filter(|it| it.job.handle.deleting && !it.has_processes) {
        let handle = &child.job.handle;
        let parent = family.job.as_ref().filter(|it| it.spec().periodic.is_some() && !it.handle.deleting);
        let is_remembered = parent
            .filter(|parent| handle.is_owned_by(&parent.handle))
            .is_none_or(|parent| parent.status.schedule.as_ref().map(|schedule| schedule.through) >= child.instant());
        if is_remembered && handle.has_finalizer(LAUNCH_FINALIZER) {
            plan.tidy(|| handle.release(LAUNCH_FINALIZER));
        }
    }
}

pub(super) fn plan(context: &Context<'_>, plan: &mut Plan) {
    let (job, spec) = (context.job, context.job.spec());
    let own: Vec<Child<'_>> =
        children(context.view, context.family).filter(|it| it.job.handle.is_owned_by(&job.handle)).collect();
    let mut status = status::bare(context);
    let step = spec.periodic.as_ref().map(|periodic| follow_schedule(context, periodic, &own, plan));
    let (step, fault) = match step.transpose() {
        Ok(step) => (step.unwrap_or_default(), None),
        Err(fault) => (Step { schedule: job.status.schedule.clone(), ..Step::default() }, Some(fault)),
    };
    let fault = status::refusal(context).or(fault);
    let (reason, message) = fault.clone().or(step.held_by).unwrap_or_default();
    status.conditions.set(Condition::READY, !spec.stop && fault.is_none(), reason, &message, context.now.time);
    (status.phase, status.schedule) = (if spec.stop { JobPhase::Stopped } else { JobPhase::Running }, step.schedule);
    if status::store(context, status, plan)
        && let Some(instant) = step.passed_over
    {
        let why = if message.is_empty() { "it was missed" } else { &message };
        plan.tell(Note::warning(&job.handle, "RunSkipped", format!("the run of {instant} is not made up for: {why}")));
    }
    collect(context, own, plan);
}

#[derive(Default)]
struct Step {
    schedule: Option<ScheduleStatus>,
    held_by: Option<Cause>,
    /// The latest instant that gets no run.
    passed_over: Option<Time>,
}

fn follow_schedule(
    context: &Context<'_>,
    periodic: &Periodic,
    runs: &[Child<'_>],
    plan: &mut Plan,
) -> Result<Step, Cause> {
    let (job, now) = (context.job, context.now.time);
    let schedule = periodic.schedule().map_err(|problem| ("InvalidSchedule", problem.to_string()))?;
    let hash = short_hash(&(periodic.lines().join("\n"), &periodic.time_zone));
    // Nothing is made up for from before a schedule began, or from while it was stopped.
    let begins_anew =
        |stored: &ScheduleStatus| stored.hash != hash || (job.status.phase == JobPhase::Stopped && !job.spec().stop);
    let stored = job
        .status
        .schedule
        .as_ref()
        .map_or(job.handle.created, |it| if begins_anew(it) { it.through.max(now) } else { it.through });
    let mut through = runs.iter().filter_map(Child::instant).fold(stored, Time::max);
    if job.spec().stop {
        return Ok(Step { schedule: Some(ScheduleStatus { hash, through, next: None }), ..Step::default() });
    }

    let going: Vec<&Child<'_>> = runs.iter().filter(|run| run.is_going()).collect();
    let held_by = match going.first() {
        Some(run) if periodic.prohibit_overlap => {
            Some(("Overlap", format!("{} has not finished", run.job.handle.name)))
        }
        _ if going.len() >= MOST_UNFINISHED => Some(("TooManyRuns", format!("{} runs have not finished", going.len()))),
        _ => None,
    };
    let mut missed = schedule.back_from(now).take_while(|instant| *instant > through).peekable();
    let is_on_time = held_by.is_none() && missed.peek().is_some_and(|instant| now.since(*instant) <= ON_TIME);
    let earliest = missed.by_ref().take(periodic.catch_up().max(is_on_time.into()) as usize).last();
    let passed_over = missed.next();
    through = passed_over.unwrap_or(through);
    if let Some(instant) = earliest.filter(|_| held_by.is_none()) {
        launch(context, instant, plan);
    }

    let next = schedule.after(now.max(through));
    next.into_iter().for_each(|next| plan.wake_in(next.since(now).min(LOOK_EVERY).into()));
    let held_by = held_by.filter(|_| earliest.is_some() || passed_over.is_some());
    Ok(Step { schedule: Some(ScheduleStatus { hash, through, next }), held_by, passed_over })
}

fn launch(context: &Context<'_>, instant: Time, plan: &mut Plan) {
    let parent = &context.job.handle;
    let name = format!("{}-{}", parent.name, instant.unix_seconds());
    let metadata = names::launched_by(&parent.namespace, &parent.name, &parent.uid, name.clone());
    plan.push(Write::create(&Job::new(metadata, context.job.spec().launched())));
    plan.tell(Note::normal(parent, "RunLaunched", format!("{name}, for {instant}")));
}

fn collect(context: &Context<'_>, mut runs: Vec<Child<'_>>, plan: &mut Plan) {
    runs.retain(|run| !run.is_going() && !run.job.handle.deleting);
    runs.sort_by_cached_key(|run| Reverse((run.finished_at(), run.instant())));
    let last_failure = runs.iter().position(|run| run.job.status.phase == JobPhase::Failed);
    for (position, run) in runs.iter().enumerate().filter(|(position, _)| Some(*position) != last_failure) {
        let has_key = run.job.spec().dispatch.as_ref().is_some_and(|dispatch| dispatch.idempotency_key.is_some());
        let kept_for = match &context.job.spec().periodic {
            Some(periodic) if position < periodic.history_limit() as usize => continue,
            None if has_key => context.config.gc_after.max(KEY_HOLDS_FOR),
            None if position < KEPT_DISPATCHED => context.config.gc_after,
            _ => Duration::ZERO,
        };
        if plan.has_passed(run.finished_at() + kept_for, context.now) {
            plan.tidy(|| run.job.handle.swap(Verb::Delete, ()));
        }
    }
}

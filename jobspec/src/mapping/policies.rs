//! What happens after a failure or a change. Each starts from Nomad's defaults, and keeps what differs from Drover's.

use drover_schemas::{DisconnectPolicy, Duration, JobType, ReschedulePolicy, RestartPolicy, UpdatePolicy};

use super::fields::Fields;
use crate::draft::{At, Draft, Unless};

/// Stands in where Nomad has no limit and Drover needs one.
const COUNTLESS: i64 = 1_000_000;
const DAY: Duration = Duration::minutes(24 * 60);

fn kept<T: PartialEq>(setting: At<T>, ours: T) -> Option<At<T>> {
    Some(setting).unless(ours)
}

pub fn restart(mut fields: Fields, job_type: JobType) -> Draft {
    let (place, ours, is_batch) = (fields.place.clone(), RestartPolicy::default(), job_type.is_finite());
    fields.ignore(&["render_templates"], "templates are always kept current");
    let attempts = fields.amount("attempts").or_default_to(if is_batch { 3 } else { 2 }, &place);
    let interval =
        fields.duration("interval").or_default_to(if is_batch { DAY } else { Duration::minutes(30) }, &place);
    let delay = fields.duration("delay").or_default_to(Duration::seconds(15), &place);
    // Nomad's delay does not grow.
    let longest = RestartPolicy { delay: Some(delay.value), ..ours }.max_delay();
    let (mode, is_retried) = (fields.choice("mode", &["fail", "delay"]).unless("fail"), attempts.value > 0);
    Draft::new(&place)
        .and("attempts", kept(attempts, ours.attempts().into()))
        .and("interval", kept(interval, ours.interval()).filter(|_| is_retried || mode.is_some()))
        .and("delay", kept(delay.clone(), ours.delay()).filter(|_| is_retried))
        .and("maxDelay", kept(delay, longest).filter(|_| is_retried))
        .and("mode", mode)
}

pub fn reschedule(mut fields: Fields, job_type: JobType) -> Draft {
    let (place, log, ours) = (fields.place.clone(), fields.log.clone(), ReschedulePolicy::default());
    let (attempts, unlimited) = (fields.amount("attempts"), fields.flag("unlimited"));
    let (interval, delay, longest) =
        (fields.duration("interval"), fields.duration("delay"), fields.duration("max_delay"));
    let growth = fields.choice("delay_function", &["constant", "exponential", "fibonacci"]);
    if job_type.is_per_node() {
        // Nomad tries neither again. A node should keep its system job, and must not repeat its batch work.
        return Draft::new(&place).and("attempts", job_type.is_finite().then_some(0));
    }
    let is_batch = job_type.is_finite();
    let is_unlimited = unlimited.map_or(!is_batch && attempts.as_ref().is_none_or(|it| it.value == 0), |it| it.value);
    let attempts = match is_unlimited {
        true => is_batch.then(|| At { value: COUNTLESS, place: place.clone() }),
        false => Some(attempts.or_default_to(is_batch.into(), &place)),
    };
    if attempts.as_ref().is_some_and(|it| it.value == 0) {
        return Draft::new(&place).and("attempts", attempts);
    }
    if let Some(interval) = interval.unless(DAY).filter(|_| !is_unlimited) {
        let why = "attempts belong to the slot, and a service has them back once it has been healthy for max_delay";
        log.warn(&interval.place, format!("interval has no effect: {why}"));
    }
    if let Some(growth) = growth.as_ref().filter(|it| it.value == "fibonacci") {
        log.warn(&growth.place, "the delay doubles each time, and so grows faster than with fibonacci");
    }
    let delay = delay.or_default_to(Duration::seconds(if is_batch { 5 } else { 30 }), &place);
    let longest = match growth.map_or(is_batch, |it| it.value == "constant") {
        true => delay.clone(),
        false => {
            longest.unless(Duration::ZERO).or_default_to(Duration::minutes(60), &place).map(|it| it.max(delay.value))
        }
    };
    // One attempt has only the first delay.
    let is_repeated = !is_batch || attempts.as_ref().is_none_or(|it| it.value > 1);
    let our_longest = ReschedulePolicy { delay: Some(delay.value), ..ours }.max_delay();
    Draft::new(&place)
        .and("attempts", attempts.filter(|it| Some(it.value) != ours.attempts(job_type).map(Into::into)))
        .and("delay", kept(delay, ours.delay()))
        .and("maxDelay", kept(longest, our_longest).filter(|_| is_repeated))
}

/// Also returns how long an allocation has to become healthy.
pub fn update(mut fields: Fields, mut migrate: Fields, job_type: JobType) -> (Draft, Duration) {
    let (place, log, ours) = (fields.place.clone(), fields.log.clone(), UpdatePolicy::default());
    let at_once = fields.amount("max_parallel").or_default_to(1, &place).map(|it| if it == 0 { COUNTLESS } else { it });
    let steady = fields.duration("min_healthy_time").or_default_to(Duration::seconds(10), &place);
    let healthy_by =
        fields.duration("healthy_deadline").unless(Duration::ZERO).or_default_to(ours.healthy_deadline(), &place);
    // With 0, the first allocation that is not healthy in time fails the rollout.
    let progress = fields.duration("progress_deadline").or_default_to(ours.progress_deadline(), &place);
    let progress = progress.map(|it| if it == Duration::ZERO { healthy_by.value } else { it });
    let (mut canary, promotes, reverts) =
        (fields.amount("canary").unless(0), fields.switch("auto_promote"), fields.switch("auto_revert"));
    if let Some(stagger) = fields.duration("stagger").unless(Duration::seconds(30)).unless(Duration::ZERO) {
        log.warn(&stagger.place, "stagger has no effect: each step waits for min_healthy_time instead");
    }
    for block in [&mut fields, &mut migrate] {
        if let Some(kind) = block.choice("health_check", &["checks", "task_states", "manual"]).unless("checks") {
            log.warn(
                &kind.place,
                "health_check has no effect: an allocation is healthy when its tasks run and its checks pass",
            );
        }
    }
    let apart = [
        migrate.amount("max_parallel").unless(at_once.value).map(|it| it.with("max_parallel")),
        migrate.duration("min_healthy_time").unless(steady.value).map(|it| it.with("min_healthy_time")),
        migrate.duration("healthy_deadline").unless(healthy_by.value).map(|it| it.with("healthy_deadline")),
    ];
    for At { value: name, place } in apart.into_iter().flatten() {
        log.warn(&place, format!("{name} of migrate has no effect: a drain keeps to the group's update block"));
    }
    if let Some(canary) = canary.take_if(|_| job_type.is_per_node()) {
        log.warn(&canary.place, "canary has no effect: a system job is replaced max_parallel nodes at a time");
    }
    let deadline = healthy_by.value;
    let draft = Draft::new(&place)
        .and("maxParallel", kept(at_once, ours.max_parallel().into()))
        .and("canary", canary.clone())
        .and("autoPromote", promotes.filter(|_| canary.is_some()))
        .and("autoRevert", reverts)
        .and("minHealthyTime", kept(steady, ours.min_healthy_time()))
        .and("healthyDeadline", kept(healthy_by, ours.healthy_deadline()))
        .and("progressDeadline", kept(progress, ours.progress_deadline()));
    (draft, deadline)
}

/// With the older spellings, which the group itself has.
pub fn disconnect(group: &mut Fields, job_type: JobType) -> Draft {
    let mut fields = group.block_or_empty("disconnect");
    if let Some(rule) = fields.text("reconcile").unless("best_score") {
        fields.log.warn(
            &rule.place,
            "reconcile has no effect: Drover chooses between a returning allocation and its replacement",
        );
    }
    let kept_on_loss = group.switch("prevent_reschedule_on_lost").map(|it| it.with(false));
    let replace = fields.flag("replace").unless(true).or(kept_on_loss);
    let lost_after = fields.duration("lost_after").or(group.duration("max_client_disconnect")).unless(Duration::ZERO);
    if let Some(wait) = lost_after.as_ref().filter(|_| replace.is_none()) {
        fields.log.warn(&wait.place, "a replacement starts only after this long, where Nomad starts one at once");
    }
    let cut_off = fields.duration("stop_on_client_after").or(group.duration("stop_after_client_disconnect"));
    Draft::new(&fields.place)
        .and("lostAfter", lost_after.unless(DisconnectPolicy::default().lost_after(job_type)))
        .and("replace", replace)
        .and(
            "stopOnClientAfter",
            cut_off.unless(Duration::ZERO).map(|it| it.map(|it| it.max(drover_schemas::SHORTEST_CUT_OFF))),
        )
}

//! One group, with what its tasks add to it.

use std::collections::HashSet;

use drover_schemas::{Duration, Group};

use super::fields::Fields;
use super::names::{self, Statics};
use super::network::Network;
use super::placement::Wishes;
use super::services::{Offer, Setting};
use super::task::Outline;
use super::{Context, policies, storage, supplies};
use crate::draft::{Draft, Unless};

/// Nomad waits for a prestart task of a batch job for as long as it takes.
const PATIENT_START: Duration = Duration::minutes(24 * 60);

/// What a group and its tasks hand to each other.
pub struct Shared {
    pub statics: Statics,
    pub network: Network,
    pub wishes: Wishes,
    pub offers: Vec<Offer>,
    pub restart: Fields,
    pub shutdown_delay: Duration,
    pub start_within: Duration,
    /// Nomad's variables for the names that have had to change.
    pub kept_names: Vec<(&'static str, String)>,
    pub needs_account: bool,
}

/// Also returns whether a task has a token.
pub fn map(mut fields: Fields, context: &Context) -> (Draft, bool) {
    let (label, log, job_type) = (fields.label(), fields.log.clone(), context.job_type);
    let (name, meta) = (names::announced("group", &label, names::short(&label.value, 63), &log), fields.table("meta"));
    let statics = context.statics.clone().with(&["TASKGROUP", "NOMAD_GROUP_NAME"], &label.value);
    let statics = statics
        .clone()
        .with(&["BASE"], &statics.fill("${JOB}-${TASKGROUP}"))
        .with_all("NOMAD_META_", &context.fixed(&meta));
    let own_name = (name.value != label.value).then_some(("NOMAD_GROUP_NAME", label.value));
    let offer = |fields| Offer { fields, statics: statics.clone(), task: None };
    let mut shared = Shared {
        network: Network::default(),
        wishes: Wishes::default(),
        offers: fields.blocks("service").into_iter().map(offer).collect(),
        restart: fields.block_or_empty("restart"),
        shutdown_delay: fields.duration("shutdown_delay").map(|it| it.value).unwrap_or_default(),
        start_within: Duration::ZERO,
        kept_names: context.kept_names.iter().cloned().chain(own_name).collect(),
        needs_account: false,
        statics,
    };
    shared.network.read(&mut fields, None);
    shared.wishes.read(&mut fields, true);
    supplies::vault(&mut fields);
    fields.ignore(&["consul"], "services and keys are Drover's own");

    let outlines =
        Vec::from_iter(fields.blocks("task").into_iter().filter_map(|task| Outline::read(task, &mut shared)));
    if let Some(mode) =
        shared.network.mode.take_if(|_| !outlines.is_empty() && outlines.iter().all(Outline::has_own_network))
    {
        log.warn(&mode.place, "mode has no effect: each task names a network_mode of its own");
    }
    let lasting = outlines.iter().filter(|it| it.is_main()).chain(outlines.iter().filter(|it| it.is_sidecar()));
    let lasting_tasks = lasting.map(|it| it.label.value.clone()).collect();
    if job_type.is_finite() && outlines.iter().any(Outline::delays_the_start) {
        shared.start_within = PATIENT_START;
    }
    let tasks = Vec::from_iter(outlines.into_iter().map(|outline| outline.map(context, &mut shared)));
    let tasks = Vec::from_iter(tasks.into_iter().map(|task| task.finish(&shared)));

    let Shared { statics, network, wishes, offers, restart, mut start_within, needs_account, .. } = shared;
    let mut setting =
        Setting { network: &network, lasting_tasks, is_finite: job_type.is_finite(), taken: HashSet::new() };
    let services = Vec::from_iter(offers.into_iter().map(|offer| setting.service(offer)));
    let mut group =
        Draft::new(&fields.place).and("name", name).and("count", count(&mut fields, context)).and("meta", meta);
    wishes.write(job_type.is_per_node(), &log, &mut group);
    network.write(&log, &mut group);
    group.set("volumes", storage::volumes(&mut fields, &statics));
    group.set("ephemeralDisk", storage::disk(&mut fields));
    group.set("restart", policies::restart(restart, job_type));
    group.set("reschedule", policies::reschedule(context.inherited(&mut fields, "reschedule"), job_type));
    group.set("disconnect", policies::disconnect(&mut fields, job_type));
    if job_type.is_finite() {
        fields.ignore(&["update", "migrate"], super::NO_ROLLOUTS);
    } else {
        let (update, migrate) = (context.inherited(&mut fields, "update"), context.inherited(&mut fields, "migrate"));
        let (update, healthy_within) = policies::update(update, migrate, job_type);
        start_within = start_within.max(healthy_within);
        group.set("update", update);
    }
    group.set("startDeadline", (start_within > Group::default().start_deadline()).then_some(start_within));
    (group.and("services", services).and("tasks", tasks), needs_account)
}

fn count(group: &mut Fields, context: &Context) -> Option<crate::draft::At<i64>> {
    let least = group.block("scaling").and_then(|mut scaling| {
        scaling.log.warn(&scaling.place, "scaling has no effect but for a first count: Drover has no autoscaler");
        let least = scaling.amount("min");
        scaling.discard();
        least
    });
    let count = group.amount("count").or(least);
    if context.job_type.is_per_node() { count.unless(1) } else { count }
}

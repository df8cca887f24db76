//! What a job file means, as a draft of Drover's manifest. No I/O.
//!
//! A setting is mapped, or warned of if it does not change what runs, or refused with an alternative. The manifest's own
//! rules are not repeated here: they judge the draft afterwards.

mod docker;
mod drivers;
mod fields;
mod group;
mod launch;
mod names;
mod network;
mod placement;
mod policies;
mod resources;
mod services;
mod storage;
mod supplies;
mod task;

use std::num::NonZeroU32;

use drover_schemas::names::{DEFAULT_NAMESPACE, DEFAULT_POOL};
use drover_schemas::{JobSpec, JobType, LONGEST_LAUNCHER_NAME};

use self::fields::{Fields, Log};
use self::names::Statics;
pub use self::names::long as volume_name;
use self::placement::Wishes;
use crate::draft::{Draft, Table, Unless};
use crate::{Block, Remark};

const NO_ROLLOUTS: &str = "a batch job has no rollouts, and is not moved";
/// The blocks of a job that are the defaults of its groups'.
const INHERITED: [&str; 3] = ["reschedule", "update", "migrate"];
/// What a task finds on Nomad, and here does not or not always.
const LACKED: [(&str, &str); 8] = [
    ("NOMAD_PARENT_CGROUP", "a task does not get this variable; read /proc/self/cgroup"),
    ("NOMAD_ALLOC_INTERFACE_", "a task does not get this variable; the interface is eth0"),
    ("NOMAD_IPv4_", "a task does not get this variable; use NOMAD_IP_"),
    ("NOMAD_IPv6_", "a task does not get this variable; use NOMAD_IP_"),
    ("NOMAD_UNIX_ADDR", "there is no Task API; use identity, and Drover's API"),
    ("/api.sock", "there is no Task API; use identity, and Drover's API"),
    ("alloc/logs", "the tasks' output is not in this folder; read it with drover logs"),
    (".service.consul", "such names are answered by an agent with --dns, for the namespace default"),
];

pub struct Mapped {
    /// The objects that the job needs.
    pub companions: Vec<Draft>,
    pub job: Draft,
    pub remarks: Vec<Remark>,
}

/// What a job hands down to its groups and tasks.
struct Context {
    name: String,
    job_type: JobType,
    statics: Statics,
    kept_names: Vec<(&'static str, String)>,
    /// The keys of `meta` that a dispatch may give.
    dispatched: Vec<String>,
    defaults: Vec<(&'static str, Fields)>,
    mhz_per_core: NonZeroU32,
}

impl Context {
    fn inherited(&self, group: &mut Fields, kind: &'static str) -> Fields {
        let (is_own, mut fields) = (group.has(kind), group.block_or_empty(kind));
        for (_, defaults) in self.defaults.iter().filter(|(known, _)| *known == kind) {
            if !is_own {
                fields.place = defaults.place.clone();
            }
            fields.inherit(defaults.copy());
        }
        fields
    }

    /// Those entries that no dispatch can change.
    fn fixed(&self, meta: &Table) -> Table {
        Table(meta.0.clone().into_iter().filter(|(key, _)| !self.dispatched.contains(key)).collect())
    }
}

pub fn job(mut block: Block, mhz_per_core: NonZeroU32) -> Mapped {
    let log = Log::default();
    warn_of_references(&block, &log);
    // In the oldest spelling a task stands alone, and is a group of its own name.
    for task in block.blocks.iter_mut().filter(|it| it.kind == "task") {
        let group =
            Block { kind: "group".into(), labels: task.labels.clone(), place: task.place.clone(), ..Block::default() };
        *task = Block { blocks: vec![std::mem::take(task)], ..group };
    }
    let (companions, job) = map(Fields::new(block, &log), mhz_per_core);
    Mapped { companions, job, remarks: log.take() }
}

fn map(mut fields: Fields, mhz_per_core: NonZeroU32) -> (Vec<Draft>, Draft) {
    let (place, log, label) = (fields.place.clone(), fields.log.clone(), fields.label());
    let id = fields.text("id").unwrap_or(label);
    let title = fields.text("name").map_or(id.value.clone(), |it| it.value);
    let limit = if fields.has("periodic") || fields.has("parameterized") { LONGEST_LAUNCHER_NAME } else { 63 };
    let name = names::announced("job", &id, names::short(&id.value, limit), &log);
    let namespace = fields.text("namespace").unless(DEFAULT_NAMESPACE);
    let namespace = namespace.map(|it| names::announced("namespace", &it, names::short(&it.value, 63), &log));
    let kind = fields.choice("type", &["service", "batch", "system", "sysbatch"]).unless("service");
    let job_type =
        kind.as_ref().and_then(|it| serde_json::from_value(it.value.clone().into()).ok()).unwrap_or_default();
    pass_over(&mut fields, job_type);

    let meta = fields.table("meta");
    let mut spec = Draft::new(&place)
        .and("type", kind)
        .and("compatibility", "nomad")
        .and("priority", fields.number("priority").unless(i64::from(JobSpec::USUAL_PRIORITY)))
        // As Nomad's scheduler is set up at first.
        .and("preempt", (job_type == JobType::System).then_some(true))
        .and("nodePool", fields.text("node_pool").unless(DEFAULT_POOL))
        .and("meta", meta.clone());
    launch::write(&mut fields, &mut spec);
    let mut wishes = Wishes::default();
    fields.list("datacenters").into_iter().for_each(|names| wishes.keep_to(names));
    wishes.read(&mut fields, true);
    wishes.write(job_type.is_per_node(), &log, &mut spec);

    let keys = spec.get("parameterized").map(Draft::to_json).unwrap_or_default();
    let keys = ["metaRequired", "metaOptional"].into_iter().filter_map(|list| keys[list].as_array()).flatten();
    let own_names = [("NOMAD_JOB_ID", id.value.clone()), ("NOMAD_JOB_NAME", title.clone())];
    let mut context = Context {
        name: name.value.clone(),
        job_type,
        statics: Statics::default().with(&["JOB", "NOMAD_JOB_NAME"], &title).with(&["NOMAD_JOB_ID"], &id.value),
        kept_names: own_names.into_iter().filter(|(_, own)| *own != name.value).collect(),
        dispatched: keys.filter_map(|key| key.as_str().map(String::from)).collect(),
        defaults: INHERITED.into_iter().filter_map(|kind| Some((kind, fields.block(kind)?))).collect(),
        mhz_per_core,
    };
    let home = namespace.as_ref().map_or(DEFAULT_NAMESPACE, |it| &it.value);
    context.statics =
        context.statics.clone().with(&["NOMAD_NAMESPACE"], home).with_all("NOMAD_META_", &context.fixed(&meta));
    let (groups, accounts): (Vec<Draft>, Vec<bool>) =
        fields.blocks("group").into_iter().map(|it| group::map(it, &context)).unzip();
    // Each group has read its own copy.
    context.defaults.into_iter().for_each(|(_, defaults)| defaults.discard());

    let metadata = Draft::new(&place).and("name", name).and("namespace", namespace);
    let object = |version: &str, kind: &str| {
        Draft::new(&place).and("apiVersion", version).and("kind", kind).and("metadata", metadata.clone())
    };
    let account = accounts.contains(&true).then(|| object("v1", "ServiceAccount"));
    (account.into_iter().collect(), object("drover.dev/v1", "Job").and("spec", spec.and("groups", groups)))
}

/// They would pass for references that a node resolves.
fn warn_of_references(block: &Block, log: &Log) {
    for attribute in &block.attributes {
        let text = attribute.value.to_string();
        for (typed, meant) in [("locals", "local"), ("vars", "var"), ("variable", "var"), ("variables", "var")] {
            if text.contains(&format!("${{{typed}.")) {
                log.warn(
                    &attribute.place,
                    format!("${{{typed}.NAME}} stays as it is typed; did you mean ${{{meant}.NAME}}?"),
                );
            }
        }
        for (mention, instead) in LACKED.iter().filter(|(mention, _)| text.contains(mention)) {
            log.warn(&attribute.place, format!("{mention}: {instead}"));
        }
    }
    block.blocks.iter().for_each(|inner| warn_of_references(inner, log));
}

fn pass_over(fields: &mut Fields, job_type: JobType) {
    services::only_usual(
        fields,
        "region",
        "global",
        "a cluster is one region, so apply the job to the cluster that you mean",
    );
    fields.ignore(&["all_at_once"], "each allocation is placed when there is room for it");
    fields.ignore(&["consul_token", "vault_token"], "services, keys and secrets are Drover's own");
    fields.ignore(&["ui"], "Drover's web UI has no descriptions or links");
    fields.refuse(&["multiregion"], "apply the job to each cluster");
    supplies::vault(fields);
    if job_type.is_finite() {
        fields.ignore(&["update", "migrate"], NO_ROLLOUTS);
    }
}

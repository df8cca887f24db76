//! The rules of a group and its tasks that span several fields.

use std::collections::{BTreeMap, HashSet};

use crate::names::{self, NameRule};
use crate::{
    Affinity, Constraint, DistinctProperty, Duration, FieldPath, Group, Hook, JobType, Memory, Problem, RestartPolicy,
    Spread, Task, TaskIdentity, Text, UpdatePolicy,
};

/// The allocation's shared folder has this name, beside the folders of its tasks.
const RESERVED_TASK_NAME: &str = "alloc";
/// After `DROVER_`.
const OWN_VARIABLES: [&str; 13] = [
    "NAMESPACE",
    "JOB",
    "GROUP",
    "TASK",
    "TASK_ID",
    "NODE",
    "ALLOC",
    "ALLOC_INDEX",
    "ALLOC_DIR",
    "TASK_DIR",
    "SECRETS_DIR",
    "TOKEN",
    "SERVER",
];
pub(super) const HAS_NUL: &str = "a process cannot be given a NUL character";
const BAD_VARIABLE: &str = "a variable's name cannot be empty or hold \"=\"";
const SMALLEST_LOG: Memory = Memory(64 << 10);
const SHORTEST_RESCHEDULE_DELAY: Duration = Duration::millis(100);
/// Longer than an agent takes to notice a dead connection and replace it.
pub const SHORTEST_CUT_OFF: Duration = Duration::seconds(10);

impl Group {
    pub(crate) fn check(&self, job_type: JobType, path: &FieldPath, problems: &mut Vec<Problem>) {
        check_wishes(&self.constraints, &self.affinities, &self.spreads, path, problems);
        DistinctProperty::check_all(&self.distinct_properties, path, problems);
        check_restart(&self.restart, path, problems);
        check_policies(self, job_type, path, problems);
        let services = path.field("services");
        check_names(self.services.iter().map(|it| &*it.name), names::short_name, "service", &services, problems);
        self.services.iter().enumerate().for_each(|(index, it)| it.check(self, &services.item(index), problems));

        check_meta(&self.meta, path, problems);
        self.check_network(path, problems);
        self.check_storage(job_type, path, problems);

        let tasks = path.field("tasks");
        check_names(self.tasks.iter().map(|task| &*task.name), names::part_name, "task", &tasks, problems);
        if self.tasks.iter().all(|task| task.lifecycle.is_some()) {
            problems.push(tasks.problem("a group needs a main task, one without a lifecycle"));
        }
        for (index, _) in self.tasks.iter().enumerate().filter(|(_, task)| task.leader).skip(1) {
            problems.push(tasks.item(index).field("leader").problem("a group can have only one leader"));
        }
        for (index, task) in self.tasks.iter().enumerate() {
            check_task(task, job_type, &tasks.item(index), problems);
            check_meta(&task.meta, &tasks.item(index), problems);
            task.restart.iter().for_each(|policy| check_restart(policy, &tasks.item(index), problems));
            self.task_as_run(task).check_resources(&tasks.item(index).field("resources"), problems);
            task.check_supplies(job_type, &tasks.item(index), problems);
            task.config.check(task.driver, self, &tasks.item(index).field("config"), problems);
        }
    }
}

pub(super) fn check_names<'a>(
    names: impl Iterator<Item = &'a str>,
    rule: NameRule,
    what: &str,
    list: &FieldPath,
    problems: &mut Vec<Problem>,
) {
    let mut seen = HashSet::new();
    for (index, name) in names.enumerate() {
        let outcome = if seen.insert(name) { rule(name) } else { Err(format!("duplicate {what} name {name:?}")) };
        problems.extend(outcome.err().map(|cause| list.item(index).field("name").problem(cause)));
    }
}

/// The fields about nodes that a job and a group both have.
pub(super) fn check_wishes(
    constraints: &[Constraint],
    affinities: &[Affinity],
    spreads: &[Spread],
    parent: &FieldPath,
    problems: &mut Vec<Problem>,
) {
    let item = |list: &str, index: usize| parent.field(list).item(index);
    constraints.iter().enumerate().for_each(|(index, it)| it.check(&item("constraints", index), problems));
    affinities.iter().enumerate().for_each(|(index, it)| it.check(&item("affinities", index), problems));
    spreads.iter().enumerate().for_each(|(index, it)| it.check(&item("spreads", index), problems));
}

pub(super) fn check_meta(meta: &BTreeMap<String, Text>, parent: &FieldPath, problems: &mut Vec<Problem>) {
    for (key, value) in meta {
        let cause = match key.is_empty() || key.contains(['=', '\0']) {
            true => Some(BAD_VARIABLE),
            false => value.contains('\0').then_some(HAS_NUL),
        };
        problems.extend(cause.map(|cause| parent.field("meta").field(key).problem(cause)));
    }
}

fn at_least(delay: Duration) -> String {
    format!("must be at least the delay, {delay}")
}

fn check_restart(policy: &RestartPolicy, parent: &FieldPath, problems: &mut Vec<Problem>) {
    let field = |name: &str| parent.field("restart").field(name);
    problems.extend((policy.interval() == Duration::ZERO).then(|| field("interval").problem("must be longer than 0s")));
    problems.extend((policy.max_delay() < policy.delay()).then(|| field("maxDelay").problem(at_least(policy.delay()))));
}

fn check_policies(group: &Group, job_type: JobType, path: &FieldPath, problems: &mut Vec<Problem>) {
    let mut require = |holds: bool, field: &str, cause: &str| {
        if !holds {
            problems.push(field.split('.').fold(path.clone(), |path, name| path.field(name)).problem(cause));
        }
    };
    let Group { reschedule, update, disconnect, .. } = group;
    require(group.start_deadline() > Duration::ZERO, "startDeadline", "must be longer than 0s");
    require(reschedule.max_delay() >= reschedule.delay(), "reschedule.maxDelay", &at_least(reschedule.delay()));
    let shortest = SHORTEST_RESCHEDULE_DELAY;
    require(reschedule.delay() >= shortest, "reschedule.delay", &format!("must be at least {shortest}"));
    let is_patient = disconnect.stop_on_client_after.is_none_or(|limit| limit >= SHORTEST_CUT_OFF);
    require(is_patient, "disconnect.stopOnClientAfter", &format!("must be at least {SHORTEST_CUT_OFF}"));

    if job_type.is_finite() {
        require(*update == UpdatePolicy::default(), "update", "only a service or a system job has rollouts");
        require(group.services.is_empty(), "services", "only a service or a system job has them");
        return;
    }
    require(group.parallelism.is_none(), "parallelism", "only a batch or sysbatch job has it; see update.maxParallel");
    let healthy_after = update.min_healthy_time();
    let longer = format!("must be longer than minHealthyTime, {healthy_after}");
    require(update.healthy_deadline() > healthy_after, "update.healthyDeadline", &longer);
    require(update.progress_deadline() > healthy_after, "update.progressDeadline", &longer);
    let can_move = update.max_parallel() > 0 || update.max_surge > 0;
    require(can_move, "update.maxParallel", "with 0 and no maxSurge, nothing could ever be replaced");
    require(update.canary > 0 || !update.auto_promote, "update.autoPromote", "there is no canary to promote");
    for (field, extra) in [("update.canary", update.canary), ("update.maxSurge", update.max_surge)] {
        require(extra == 0 || !job_type.is_per_node(), field, "a system job has one allocation on a node at a time");
    }
}

fn check_task(task: &Task, job_type: JobType, path: &FieldPath, problems: &mut Vec<Problem>) {
    let mut refuse = |broken: bool, path: FieldPath, cause: &str| problems.extend(broken.then(|| path.problem(cause)));
    refuse(task.name == RESERVED_TASK_NAME, path.field("name"), "\"alloc\" names the group's shared folder");
    refuse(task.leader && task.lifecycle.is_some(), path.field("leader"), "only a main task can lead");
    let lingers = task.is_sidecar() && task.hook() == Some(Hook::Poststop);
    refuse(lingers, path.field("lifecycle").field("sidecar"), "a poststop task cannot be a sidecar");
    refuse(task.timeout == Some(Duration::ZERO), path.field("timeout"), "must be longer than 0s");
    let endless = task.timeout.is_some() && !task.is_finite(job_type);
    refuse(endless, path.field("timeout"), "only a task that is meant to end can have a timeout");

    if let Some(Err(cause)) = task.dispatch_payload.as_ref().map(|payload| names::file_name(&payload.file)) {
        refuse(true, path.field("dispatchPayload").field("file"), &cause);
    }

    if let Some(identity) = &task.identity {
        let (path, name) = (path.field("identity"), names::long_name(&identity.service_account));
        refuse(name.is_err(), path.field("serviceAccount"), &name.err().unwrap_or_default());
        refuse(!TaskIdentity::TTL_RANGE.contains(&identity.ttl()), path.field("ttl"), "must be from 10s to 24h");
    }

    let user = task.user.as_deref().unwrap_or("0");
    let is_name = |part: &str| !part.is_empty() && !part.contains(|c: char| c.is_control() || c.is_whitespace());
    let is_ids =
        |(uid, gid): (&str, &str)| [uid, gid].iter().all(|id| id.parse::<u32>().is_ok_and(|id| id != u32::MAX));
    refuse(
        !user.split_once(':').map_or(is_name(user), is_ids),
        path.field("user"),
        "expected a name, or uid:gid in numbers",
    );
    refuse(
        task.logs.max_file_size() < SMALLEST_LOG,
        path.field("logs").field("maxFileSize"),
        &format!("must be at least {SMALLEST_LOG}"),
    );
    for (name, value) in &task.env {
        let entry = || path.field("env").field(name);
        refuse(name.is_empty() || name.contains(['=', '\0']), entry(), BAD_VARIABLE);
        value.check().err().into_iter().for_each(|cause| refuse(true, entry(), &cause));
        let is_drovers = |own: &str| {
            OWN_VARIABLES.contains(&own) || ["PORT_", "HOST_PORT_", "IP_", "ADDR_"].iter().any(|it| own.starts_with(it))
        };
        refuse(name.strip_prefix("DROVER_").is_some_and(is_drovers), entry(), "Drover sets this variable itself");
    }
}

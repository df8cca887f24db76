//! The rules of a job that span several fields.

use std::collections::HashSet;

use crate::names::{self, NameRule};
use crate::resource::Rules;
use crate::{Constraint, Duration, FieldPath, Group, Hook, Job, JobType, Operator, Problem, Task, Time, UpdatePolicy};

/// The allocation's shared folder has this name, beside the folders of its tasks.
const RESERVED_TASK_NAME: &str = "alloc";
/// After `DROVER_`.
const OWN_VARIABLES: [&str; 11] = [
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
];
const SHORTEST_RESCHEDULE_DELAY: Duration = Duration::millis(100);

impl Rules for Job {
    fn admit(&mut self, stored: Option<&Self>, _: Time, problems: &mut Vec<Problem>) {
        let spec = FieldPath::of("spec");
        if stored.is_some_and(|stored| stored.spec.job_type != self.spec.job_type) {
            problems.push(spec.field("type").problem("cannot be changed; delete the job and create it again"));
        }
        for group in &mut self.spec.groups {
            let live = stored.and_then(|stored| stored.spec.groups.iter().find(|live| live.name == group.name));
            group.count = group.count.or(live.map(Group::count)).or(Some(1));
        }
        check_constraints(&self.spec.constraints, &spec, problems);
        let groups = spec.field("groups");
        check_names(self.spec.groups.iter().map(|group| &*group.name), names::short_name, "group", &groups, problems);
        for (index, group) in self.spec.groups.iter().enumerate() {
            group.check(self.spec.job_type, &groups.item(index), problems);
        }
    }
}

impl Group {
    pub(crate) fn check(&self, job_type: JobType, path: &FieldPath, problems: &mut Vec<Problem>) {
        check_constraints(&self.constraints, path, problems);
        check_policies(self, job_type, path, problems);

        let ports = path.field("ports");
        check_names(self.ports.iter().map(|port| &*port.name), names::part_name, "port", &ports, problems);
        let mut numbers = HashSet::new();
        for (index, port) in self.ports.iter().enumerate() {
            if let Some(number) = port.fixed.filter(|number| !numbers.insert(*number)) {
                problems.push(ports.item(index).field("static").problem(format!("port {number} is listed twice")));
            }
        }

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
        }
    }
}

fn check_names<'a>(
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

fn check_constraints(constraints: &[Constraint], parent: &FieldPath, problems: &mut Vec<Problem>) {
    for (index, constraint) in constraints.iter().enumerate() {
        let path = parent.field("constraints").item(index);
        problems.extend(names::label_key(&constraint.key).err().map(|cause| path.field("key").problem(cause)));
        let operator = constraint.operator;
        let cause = match (operator, constraint.values.len()) {
            (Operator::In | Operator::NotIn, 0) => Some(format!("{operator:?} needs at least one value")),
            (Operator::Exists | Operator::DoesNotExist, 1..) => Some(format!("{operator:?} takes no values")),
            _ => constraint.values.iter().find_map(|value| names::label_value(value).err()),
        };
        problems.extend(cause.map(|cause| path.field("values").problem(cause)));
    }
}

fn check_policies(group: &Group, job_type: JobType, path: &FieldPath, problems: &mut Vec<Problem>) {
    let mut require = |holds: bool, field: &str, cause: String| {
        if !holds {
            problems.push(field.split('.').fold(path.clone(), |path, name| path.field(name)).problem(cause));
        }
    };
    let Group { restart, reschedule, update, .. } = group;
    require(group.start_deadline() > Duration::ZERO, "startDeadline", "must be longer than 0s".into());
    require(restart.interval() > Duration::ZERO, "restart.interval", "must be longer than 0s".into());
    let at_least = |delay: Duration| format!("must be at least the delay, {delay}");
    require(restart.max_delay() >= restart.delay(), "restart.maxDelay", at_least(restart.delay()));
    require(reschedule.max_delay() >= reschedule.delay(), "reschedule.maxDelay", at_least(reschedule.delay()));
    let shortest = SHORTEST_RESCHEDULE_DELAY;
    require(reschedule.delay() >= shortest, "reschedule.delay", format!("must be at least {shortest}"));
    let rolls_out = job_type == JobType::Service;
    require(rolls_out || *update == UpdatePolicy::default(), "update", "only a service has rollouts".into());
    let healthy_after = update.min_healthy_time();
    let longer = || format!("must be longer than minHealthyTime, {healthy_after}");
    require(update.healthy_deadline() > healthy_after, "update.healthyDeadline", longer());
    require(update.progress_deadline() > healthy_after, "update.progressDeadline", longer());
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

    const HAS_NUL: &str = "a process cannot be given a NUL character";
    let config = path.field("config");
    let command = task.config.command.as_deref().unwrap_or_default();
    refuse(command.trim().is_empty(), config.field("command"), "required field is missing");
    refuse(command.contains('\0'), config.field("command"), HAS_NUL);
    for (index, argument) in task.config.args.iter().enumerate() {
        refuse(argument.contains('\0'), config.field("args").item(index), HAS_NUL);
    }
    for (name, value) in &task.env {
        let entry = || path.field("env").field(name);
        refuse(
            name.is_empty() || name.contains(['=', '\0']),
            entry(),
            "a variable's name cannot be empty or hold \"=\"",
        );
        refuse(value.contains('\0'), entry(), HAS_NUL);
        let is_drovers = |own: &str| OWN_VARIABLES.contains(&own) || own.starts_with("PORT_");
        refuse(name.strip_prefix("DROVER_").is_some_and(is_drovers), entry(), "Drover sets this variable itself");
    }
}

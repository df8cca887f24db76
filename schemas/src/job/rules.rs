//! The rules of a job that span several fields.

use std::collections::HashSet;

use crate::names::{self, NameRule};
use crate::resource::Rules;
use crate::{
    Constraint, Cpu, Driver, Duration, FieldPath, Group, Hook, Job, JobType, Memory, Operator, Problem, Task, Time,
    UpdatePolicy,
};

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
pub(super) const HAS_NUL: &str = "a process cannot be given a NUL character";
const SMALLEST_LOG: Memory = Memory(64 << 10);
/// The least that the kernel and Docker take.
const LEAST_CPU: Cpu = Cpu(10);
const LEAST_MEMORY: Memory = Memory(6 << 20);
const SHORTEST_RESCHEDULE_DELAY: Duration = Duration::millis(100);

impl Rules for Job {
    fn admit(&mut self, stored: Option<&Self>, _: Time, problems: &mut Vec<Problem>) {
        let spec = FieldPath::of("spec");
        if stored.is_some_and(|stored| stored.spec.job_type != self.spec.job_type) {
            problems.push(spec.field("type").problem("cannot be changed; delete the job and create it again"));
        }
        // Or else a manifest without it would restart the job once more.
        self.spec.restarted_at = self.spec.restarted_at.or(stored.and_then(|stored| stored.spec.restarted_at));
        for group in &mut self.spec.groups {
            let live = stored.and_then(|stored| stored.spec.groups.iter().find(|live| live.name == group.name));
            group.count = group.count.or(live.map(Group::count)).or(Some(1));
        }
        check_constraints(&self.spec.constraints, &spec, problems);
        let groups = spec.field("groups");
        check_names(self.spec.groups.iter().map(|group| &*group.name), names::short_name, "group", &groups, problems);
        for (index, group) in self.spec.groups.iter().enumerate() {
            if group.restarted_at.is_some() {
                problems.push(groups.item(index).field("restartedAt").problem("set spec.restartedAt instead"));
            }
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
            let containers = self.tasks.iter().filter(|task| task.config.ports.contains(&port.name)).count();
            if containers > 1 || (containers == 0 && port.to.is_some()) {
                problems.push(
                    ports.item(index).problem("a mapped port must be in the config.ports of exactly one docker task"),
                );
            }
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
            task.config.check(task.driver, self, &tasks.item(index).field("config"), problems);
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
    let is_limited = task.driver != Driver::RawExec;
    refuse(
        is_limited && task.resources.cpu < LEAST_CPU,
        path.field("resources").field("cpu"),
        &format!("as a limit it must be at least {LEAST_CPU}"),
    );
    refuse(
        is_limited && task.resources.memory < LEAST_MEMORY,
        path.field("resources").field("memory"),
        &format!("as a limit it must be at least {LEAST_MEMORY}"),
    );
    for (name, value) in &task.env {
        let entry = || path.field("env").field(name);
        refuse(
            name.is_empty() || name.contains(['=', '\0']),
            entry(),
            "a variable's name cannot be empty or hold \"=\"",
        );
        refuse(value.contains('\0'), entry(), HAS_NUL);
        let is_drovers =
            |own: &str| OWN_VARIABLES.contains(&own) || own.trim_start_matches("HOST_").starts_with("PORT_");
        refuse(name.strip_prefix("DROVER_").is_some_and(is_drovers), entry(), "Drover sets this variable itself");
    }
}

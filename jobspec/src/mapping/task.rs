//! One task.

use drover_schemas::{Driver, Duration, LogPolicy};

use super::fields::Fields;
use super::group::Shared;
use super::names::{self, Statics};
use super::services::{NO_MESH, Offer};
use super::supplies::{self, Recipient};
use super::{Context, docker, drivers, policies, resources, storage};
use crate::draft::{Always, At, Draft, Part, Table, Unless};

/// What has to be known of all the tasks of a group before any is mapped.
pub struct Outline {
    pub label: At<String>,
    fields: Fields,
    config: Fields,
    resources: Fields,
    driver: Option<Driver>,
    secrets: Vec<(String, Draft)>,
    hook: Option<At<String>>,
    sidecar: Option<At<bool>>,
}

/// A task but for its environment, which depends on the ports of the others.
pub struct Task {
    label: String,
    head: Draft,
    env: Draft,
    tail: Vec<(&'static str, Option<Draft>)>,
}

impl Outline {
    /// `None` if it runs nothing.
    pub fn read(mut fields: Fields, shared: &mut Shared) -> Option<Self> {
        let (label, name) = (fields.label(), fields.text("driver"));
        if name.is_none() && !fields.has("config") {
            fields
                .log
                .warn(&label.place, "this task is left out: it has neither a driver nor a config, and so runs nothing");
            fields.discard();
            return None;
        }
        if name.is_none() {
            fields.log.refuse(&label.place, "the task has no driver; use raw_exec, exec, docker, java or qemu");
        }
        let (driver, secrets) = (name.and_then(|name| drivers::named(&name, &fields)), supplies::secrets(&mut fields));
        let (config, mut resources) = (fields.block_or_empty("config"), fields.block_or_empty("resources"));
        shared.network.read(&mut resources, Some(&label.value));
        let mut lifecycle = fields.block_or_empty("lifecycle");
        let (hook, sidecar) = (lifecycle.text("hook"), lifecycle.switch("sidecar"));
        Some(Self { label, fields, config, resources, driver, secrets, hook, sidecar })
    }

    pub fn is_main(&self) -> bool {
        self.hook.is_none()
    }

    pub fn is_sidecar(&self) -> bool {
        self.sidecar.is_some()
    }

    pub fn delays_the_start(&self) -> bool {
        self.hook.as_ref().is_some_and(|hook| hook.value == "prestart") && !self.is_sidecar()
    }

    pub fn has_own_network(&self) -> bool {
        self.driver == Some(Driver::Docker) && self.config.has("network_mode")
    }

    pub fn map(mut self, context: &Context, shared: &mut Shared) -> Task {
        let is_finite = if self.is_main() { context.job_type.is_finite() } else { !self.is_sidecar() };
        let (env, meta) = (self.fields.table("env"), self.fields.table("meta"));
        let base = format!("{}-{}", shared.statics.fill("${JOB}-${TASKGROUP}"), self.label.value);
        let statics =
            shared.statics.clone().with(&["TASK", "NOMAD_TASK_NAME"], &self.label.value).with(&["BASE"], &base);
        let statics = statics.with_all("NOMAD_META_", &context.fixed(&meta)).with_all("", &env);
        let (mut config, hard_limit, has_cpu_limit) = self.config(shared, &statics);
        let Self { label, mut fields, resources, driver, secrets, hook, sidecar, .. } = self;
        // In place of one that is refused, so that the rest is still checked.
        let driver = driver.unwrap_or(Driver::Docker);
        let resources = resources::read(resources, driver, hard_limit, context.mhz_per_core);
        // To Nomad, CPU is a share. A limit is left unsaid, as it always was: the field is part of the process hash, so
        // another spelling would replace the allocations of a file that has not changed. See `Group::task_as_run`.
        let is_shared = driver != Driver::RawExec && !has_cpu_limit && resources.get("cores").is_none();
        config.set("cpuHardLimit", is_shared.then_some(false));

        shared.wishes.read(&mut fields, false);
        let offer = |fields| Offer { fields, statics: statics.clone(), task: Some(label.value.clone()) };
        shared.offers.extend(fields.blocks("service").into_iter().map(offer));
        pass_over(&mut fields);
        let command =
            config.get("command").and_then(|it| Some(statics.path(it.to_json().as_str()?, driver.is_sandbox())));
        let command = command.filter(|_| driver != Driver::Docker);
        let recipient = Recipient { statics: &statics, is_isolated: driver.is_sandbox(), is_finite, command };
        let artifacts = Vec::from_iter(fields.blocks("artifact").into_iter().map(|it| recipient.artifact(it)));
        let templates = Vec::from_iter(fields.blocks("template").into_iter().map(|it| recipient.template(it)));
        let identity = supplies::identity(&mut fields, &context.name);
        shared.needs_account |= identity.is_some();

        let (place, name) =
            (fields.place.clone(), names::announced("task", &label, names::part(&label.value), &fields.log));
        let mut variables = Draft::new(&place);
        let kept_names = shared
            .kept_names
            .iter()
            .cloned()
            .chain((name.value != label.value).then(|| ("NOMAD_TASK_NAME", label.value.clone())));
        kept_names.for_each(|(name, value)| variables.set(name, value));
        let head = Draft::new(&place)
            .and("name", name)
            .and("driver", driver.name())
            .and("lifecycle", hook.map(|hook| Draft::new(&hook.place).and("hook", hook).and("sidecar", sidecar)))
            .and("leader", fields.switch("leader"))
            .and("user", fields.text("user"))
            .and("config", Always(config));
        let tail = vec![
            ("meta", meta.into_draft(&place)),
            ("resources", Some(resources)),
            ("identity", identity.into_draft(&place)),
            ("volumeMounts", storage::mounts(&mut fields, &statics).into_draft(&place)),
            ("csiPlugin", storage::plugin(&mut fields)),
            (
                "dispatchPayload",
                fields.block("dispatch_payload").map(|mut it| Draft::new(&it.place).and("file", it.text("file"))),
            ),
            ("restart", own_restart(&mut fields, context, shared)),
            ("killSignal", kill_signal(&mut fields, driver).into_draft(&place)),
            ("killTimeout", fields.duration("kill_timeout").unless(Duration::seconds(5)).into_draft(&place)),
            ("shutdownDelay", shutdown_delay(&mut fields, shared.shutdown_delay).into_draft(&place)),
            ("logs", Some(logs(&mut fields))),
            ("artifacts", artifacts.into_draft(&place)),
            ("templates", templates.into_draft(&place)),
        ];
        Task { label: label.value, head, env: with_env(variables, env, secrets), tail }
    }

    /// With Docker's limit of memory, and whether CPU has one.
    fn config(&mut self, shared: &mut Shared, statics: &Statics) -> (Draft, Option<At<i64>>, bool) {
        let (fields, task, network) = (&mut self.config, &self.label.value, &mut shared.network);
        if let Some(place) =
            network.dns.place.as_ref().filter(|_| network.mode.is_none() && self.driver.is_some_and(Driver::is_sandbox))
        {
            fields.log.refuse(
                place,
                "on the host's network only a container has a resolver of its own; set mode = \"bridge\"",
            );
        }
        let config = match self.driver {
            Some(Driver::RawExec) => drivers::raw_exec(fields),
            Some(Driver::Exec) => drivers::exec(fields),
            Some(Driver::Java) => drivers::java(fields),
            Some(Driver::Qemu) => drivers::qemu(fields, task, network),
            Some(Driver::Docker) => {
                let container = docker::container(fields, task, network, statics);
                shared.start_within = shared.start_within.max(container.pull_within.unwrap_or_default());
                return (container.config, container.memory_limit, container.has_cpu_limit);
            }
            None => {
                fields.clear();
                Draft::new(&fields.place).and("image", "none")
            }
        };
        (config, None, false)
    }
}

impl Task {
    pub fn finish(self, shared: &Shared) -> Draft {
        let mut env = Draft::new(&self.head.place);
        shared.network.variables(&self.label).into_iter().for_each(|(name, value)| env.set(&name, value));
        env.extend(self.env);
        let mut task = self.head.and("env", env);
        for (name, part) in self.tail {
            match part {
                // An empty one stands for Drover's defaults, in place of the group's policy.
                Some(policy) if name == "restart" => task.set(name, Always(policy)),
                part => task.set(name, part),
            }
        }
        task
    }
}

/// An entry that is nothing but a secret names its key itself.
fn with_env(mut variables: Draft, env: Table, secrets: Vec<(String, Draft)>) -> Draft {
    let mut unused = Vec::from_iter(secrets.iter().map(Some));
    for (name, entry) in env.0 {
        let whole = unused.iter_mut().find(|it| it.is_some_and(|(known, _)| entry.value == format!("${{{known}}}")));
        match whole.and_then(Option::take) {
            Some((_, reference)) => variables.set(&name, reference.clone()),
            None => variables.set(&name, entry),
        }
    }
    unused.into_iter().flatten().for_each(|(name, reference)| variables.set(name, reference.clone()));
    variables
}

fn pass_over(fields: &mut Fields) {
    supplies::vault(fields);
    fields.ignore(&["consul"], "services and keys are Drover's own");
    fields.ignore(&["action"], "run its command with drover exec");
    fields.ignore(&["scaling"], "Drover has no autoscaler");
    fields.refuse(&["schedule"], "start and stop the job from periodic jobs");
    fields.refuse(&["kind"], NO_MESH);
}

fn own_restart(task: &mut Fields, context: &Context, shared: &Shared) -> Option<Draft> {
    let mut own = task.block("restart")?;
    own.inherit(shared.restart.copy());
    let (own, of_group) =
        (policies::restart(own, context.job_type), policies::restart(shared.restart.copy(), context.job_type));
    (own.to_json() != of_group.to_json()).then_some(own)
}

fn kill_signal(fields: &mut Fields, driver: Driver) -> Option<At<String>> {
    let given = fields.text("kill_signal").map(|it| it.map(|it| it.to_uppercase()));
    match driver {
        // Without one, a container gets its image's.
        Driver::Docker => given,
        Driver::Qemu => given.unless("SIGTERM"),
        _ => Some(given.or_default_to("SIGINT".into(), &fields.place)).unless("SIGTERM"),
    }
}

/// Nomad waits for the group's, and then for the task's.
fn shutdown_delay(fields: &mut Fields, of_group: Duration) -> Option<At<Duration>> {
    let own = fields.duration("shutdown_delay").or_default_to(Duration::ZERO, &fields.place);
    Some(own.map(|own| Duration::millis(own.as_millis() + of_group.as_millis()))).unless(Duration::ZERO)
}

fn logs(task: &mut Fields) -> Draft {
    let (mut fields, ours) = (task.block_or_empty("logs"), LogPolicy::default());
    if let Some(off) = fields.switch("disabled").or(fields.flag("enabled").unless(true)) {
        fields
            .log
            .warn(&off.place, "this has no effect: a task's output is always kept, within max_files and max_file_size");
    }
    let size = fields.amount("max_file_size").map(|it| it.map(resources::mebibytes));
    let files = fields.amount("max_files").unless(i64::from(ours.max_files()));
    Draft::new(&fields.place).and("maxFiles", files).and("maxFileSize", size.unless(ours.max_file_size()))
}

//! `drover describe`: an object for people, with what belongs to it.

mod page;

use anyhow::Result;
use drover_client::Client;
use drover_schemas::protocol::Usage;
use drover_schemas::table::{age, pairs, text};
use drover_schemas::{
    Allocation, Cpu, Deployment, Event, Job, JobSpec, Kind, Memory, Node, ScheduleStatus, Time, names, yaml,
};
use serde::Deserialize;
use serde_json::{Value, json};

use self::page::{LISTED, Page, ago};
use crate::args::Selection;
use crate::connect::Target;
use crate::objects::Scope;
use crate::output;
use crate::table::Layout;

pub(crate) async fn run(target: &Target, selection: Selection) -> Result<()> {
    selection.scopes("")?;
    let client = target.connect()?;
    let scopes = selection.scopes(client.namespace())?;
    let mut pages = Vec::new();
    for scope in &scopes {
        for object in scope.clone().resolve(&client).await?.fetch::<Value>(&client).await? {
            pages.push(describe(&client, scope.kind, object).await?.0);
        }
    }
    if pages.is_empty() {
        crate::get::note_nothing(&scopes);
    }
    output::write(pages.join("\n\n").as_bytes())
}

async fn describe(client: &Client, kind: &'static Kind, mut object: Value) -> Result<Page> {
    let (mut page, metadata) = (Page::default(), &object["metadata"]);
    page.field("Name", text(&metadata["name"]));
    page.field("Namespace", text(&metadata["namespace"]));
    page.field("Labels", pairs(&metadata["labels"]));
    page.field("Created", format!("{} ago", age(&object, Time::now())));
    if !metadata["deletionTimestamp"].is_null() {
        page.field("Deleting", format!("waits for {}", metadata["finalizers"]));
    }
    let scope = Scope::of(kind, &object);
    match kind.name {
        "Job" => job(&mut page, Job::deserialize(object)?, client, &scope).await?,
        "Allocation" => allocation(&mut page, Allocation::deserialize(object)?, client, &scope).await,
        "Node" => node(&mut page, Node::deserialize(object)?, client).await?,
        _ => {
            for value in
                object.get_mut("data").and_then(Value::as_object_mut).into_iter().flatten().filter(|_| kind.sealed)
            {
                *value.1 = json!(format!("{} bytes", text(value.1).trim_end_matches('=').len() * 3 / 4));
            }
            let fields = object.as_object().into_iter().flatten();
            for (name, value) in fields.filter(|(name, _)| !["apiVersion", "kind", "metadata"].contains(&name.as_str()))
            {
                page.section(name, &yaml::to_string(value)?);
            }
        }
    }
    Ok(page)
}

/// Those that may have processes come first, and then the latest to end.
async fn allocations(client: &Client, scope: &Scope) -> Result<Vec<Value>> {
    let mut allocations: Vec<Value> = scope.fetch(client).await?;
    allocations
        .sort_by_cached_key(|it| it["status"]["finishedAt"].as_str().map(|time| std::cmp::Reverse(time.to_owned())));
    Ok(allocations)
}

async fn job(page: &mut Page, Job { spec, status, .. }: Job, client: &Client, scope: &Scope) -> Result<()> {
    page.field("Type", text(&json!(spec.job_type)));
    page.field("Phase", format!("{:?}", status.phase));
    page.field("Version", status.version);
    page.field("Constraints", spec.constraints.iter().map(ToString::to_string).collect::<Vec<_>>().join(", "));
    page.field("Stable", status.stable_version.map(|version| format!("version {version}")).unwrap_or_default());
    page.field("Priority", spec.priority());
    page.field("After", spec.after.join(", "));
    launching(page, &spec, status.schedule);
    page.conditions(&status.conditions);
    let counts = status.groups.iter().map(|it| {
        let [a, b, c, d, e, f] =
            [it.desired, it.running, it.healthy, it.complete, it.failed, it.unplaced].map(|n| n.to_string());
        [it.name.clone(), a, b, c, d, e, f]
    });
    page.table("Groups", ["NAME", "DESIRED", "RUNNING", "HEALTHY", "COMPLETE", "FAILED", "UNPLACED"], counts);
    let held = status.groups.iter().filter(|group| !group.reason.is_empty());
    page.table(
        "Held back",
        ["GROUP", "REASON", "MESSAGE"],
        held.map(|it| [&it.name, &it.reason, &it.message].map(String::clone)),
    );
    let tasks =
        spec.groups.iter().flat_map(|group| group.tasks.iter().map(move |task| (group, task))).map(|(group, task)| {
            let config = &task.config;
            let program = [&config.image, &config.command, &config.jar_path, &config.class, &config.image_path];
            let words = Vec::from_iter(program.into_iter().flatten().chain(&config.args).map(|word| &**word));
            let (cpu, memory) = (task.reserved().cpu.to_string(), task.reserved().memory.to_string());
            [
                group.name.clone(),
                task.name.clone(),
                task.driver.name().into(),
                cpu,
                memory,
                format!("{:.80}", words.join(" ")),
            ]
        });
    page.table("Tasks", ["GROUP", "TASK", "DRIVER", "CPU", "MEMORY", "COMMAND"], tasks);

    let layout = |kind| Layout { kind, wide: true, with_namespace: false };
    let mut deployments: Vec<Value> = scope.children(Kind::of::<Deployment>()).fetch(client).await?;
    deployments.sort_by_key(|deployment| std::cmp::Reverse(deployment["spec"]["version"].as_u64()));
    page.objects("Deployments", layout(Kind::of::<Deployment>()), &deployments[..deployments.len().min(3)]);
    let children = scope.children(Kind::of::<Allocation>());
    let allocations = allocations(client, &children).await?;
    page.objects("Allocations", layout(children.kind), &allocations);
    let labels = format!("{}={}", names::PARENT_LABEL, scope.name.as_deref().unwrap_or_default());
    let mut runs: Vec<Value> = Scope { labels, ..scope.children(scope.kind) }.fetch(client).await?;
    runs.sort_by_cached_key(|run| std::cmp::Reverse(text(&run["metadata"]["creationTimestamp"])));
    page.objects("Launched jobs", Layout { wide: false, ..layout(scope.kind) }, &runs);

    let failed = allocations.iter().filter(|it| it["status"]["phase"] == "Failed").flat_map(Allocation::deserialize);
    let mut groups = std::collections::HashSet::new();
    for last in failed.filter(|it| !it.status.was_given_up() && groups.insert(it.spec.group.name.clone())) {
        last_output(page, &last);
    }
    events(page, client, &scope.children(Kind::of::<Event>())).await
}

fn launching(page: &mut Page, spec: &JobSpec, schedule: Option<ScheduleStatus>) {
    if let Some(periodic) = &spec.periodic {
        page.field(
            "Schedule",
            format!("{} ({})", periodic.lines().join("; "), periodic.time_zone.as_deref().unwrap_or("UTC")),
        );
        let next = schedule.and_then(|schedule| schedule.next);
        page.field(
            "Next run",
            next.map(|time| format!("{time}, in {}", time.since(Time::now()).rounded())).unwrap_or_default(),
        );
    }
    if let Some(parameterized) = &spec.parameterized {
        page.field("Payload", text(&json!(parameterized.payload)));
        page.field("Needs meta", parameterized.meta_required.join(", "));
        page.field("Takes meta", parameterized.meta_optional.join(", "));
    }
    page.field("Meta", spec.dispatch.as_ref().map(|dispatch| pairs(&json!(dispatch.meta))).unwrap_or_default());
}

fn last_output(page: &mut Page, allocation: &Allocation) {
    let name = allocation.metadata.name.as_deref().unwrap_or_default();
    for task in allocation.status.tasks.iter().filter(|task| !task.last_output.is_empty()) {
        page.section(&format!("Last output of task {} in {name}", task.name), &task.last_output);
    }
}

/// The latest last.
async fn events(page: &mut Page, client: &Client, scope: &Scope) -> Result<()> {
    let mut events: Vec<Event> = scope.fetch(client).await?;
    let last_seen = |event: &Event| {
        event.last_timestamp.as_ref().or(event.metadata.creation_timestamp.as_ref()).map(|time| Time::from(time.0))
    };
    events.sort_by_key(|event| {
        (last_seen(event), drover_schemas::protocol::version_number(&event.metadata.resource_version))
    });
    let rows = events.drain(events.len().saturating_sub(LISTED)..).map(|event| {
        let (when, count) = (last_seen(&event).map(ago), Some(event.count.unwrap_or(1).to_string()));
        [when, count, event.type_, event.reason, event.message].map(Option::unwrap_or_default)
    });
    page.table("Events", ["LAST", "COUNT", "TYPE", "REASON", "MESSAGE"], rows);
    Ok(())
}

async fn allocation(page: &mut Page, allocation: Allocation, client: &Client, scope: &Scope) {
    let Allocation { spec, status, .. } = &allocation;
    page.field("Node", &spec.node_name);
    page.field("Version", spec.job_version);
    page.field("Ports", pairs(&json!(spec.ports)));
    page.field("Desired", format!("{:?}", spec.desired));
    page.field(
        "Role",
        [(spec.canary, "canary"), (spec.surge, "surge")].iter().find(|role| role.0).map_or("", |role| role.1),
    );
    page.field("Preempted by", spec.preemption.as_ref().map_or("", |preemption| &preemption.job));
    page.field("Phase", format!("{:?}", status.phase));
    page.field("Healthy", text(&json!(status.healthy)));
    page.field("Reason", &status.reason);
    page.field("Message", &status.message);
    page.field(
        "Deadline",
        status.deadline.map(|time| format!("in {}", time.since(Time::now()).rounded())).unwrap_or_default(),
    );
    let rows = status.tasks.iter().map(|task| async {
        let path = format!("{}/usage?task={}", scope.path(), task.name);
        // A node that is down is the very case in which the rest is wanted.
        let is_running = task.pid.is_some() && !status.phase.is_final();
        let usage: Option<Usage> = if is_running { client.get(&path).await.ok() } else { None };
        let (cpu, memory) = usage
            .map(|it| (it.cpu.to_string(), format!("{:.1}Mi", it.memory.0 as f64 / 1_048_576.0)))
            .unwrap_or_default();
        let [pid, code] = [json!(task.pid), json!(task.exit_code)].map(|number| text(&number));
        [task.name.clone(), format!("{:?}", task.state), pid, cpu, memory, task.restarts.to_string(), code]
    });
    page.table(
        "Tasks",
        ["NAME", "STATE", "PID", "CPU", "MEMORY", "RESTARTS", "EXIT CODE"],
        futures::future::join_all(rows).await,
    );
    let checks =
        status.checks.iter().map(|it| [it.name.clone(), it.passing.to_string(), ago(it.since), it.message.clone()]);
    page.table("Checks", ["NAME", "PASSING", "SINCE", "MESSAGE"], checks);
    for task in &status.tasks {
        let events = task.events.iter().map(|event| [ago(event.time), event.kind.clone(), event.message.clone()]);
        page.table(&format!("Events of task {}", task.name), ["WHEN", "TYPE", "MESSAGE"], events);
    }
    last_output(page, &allocation);
}

async fn node(page: &mut Page, Node { metadata, spec, status, .. }: Node, client: &Client) -> Result<()> {
    let fields = format!("spec.nodeName={}", metadata.name.unwrap_or_default());
    let scope = Scope { fields, ..Scope::all(Kind::of::<Allocation>(), None) };
    let allocations = allocations(client, &scope).await?;
    let live = allocations.iter().flat_map(Allocation::deserialize).filter(|it| !it.status.phase.is_final());
    let (cpu, memory) =
        live.map(|it| it.spec.group.resources()).fold((0, 0), |(a, b), it| (a + it.cpu.0, b + it.memory.0));
    page.field("Agent", &status.agent_version);
    page.field("Addresses", status.host.addresses.join(", "));
    page.field("Kernel", &status.host.kernel);
    page.field("CPU ids", &status.host.cpus);
    page.field("Reservable cores", &status.cores);
    page.field("NUMA nodes", pairs(&json!(status.host.numa)));
    page.field("Disk", text(&json!(status.host.disk)));
    page.field("Cgroups", &status.host.cgroups);
    page.field(
        "Landlock",
        if status.host.landlock == 0 { "missing".into() } else { format!("version {}", status.host.landlock) },
    );
    page.field("Cordoned", spec.unschedulable);
    page.field(
        "Drain",
        spec.drain.map(|drain| format!("with its deadline at {}", drain.ends_at())).unwrap_or_default(),
    );
    page.field("CPU", format!("{} of {} reserved", Cpu(cpu), status.capacity.cpu));
    page.field("Memory", format!("{} of {} reserved", Memory(memory), status.capacity.memory));
    page.conditions(&status.conditions);
    for (title, all) in [("Drivers", &status.drivers), ("Networks", &status.network_modes)] {
        let rows = all.iter().map(|(name, it)| [name.clone(), it.healthy.to_string(), it.message.clone()]);
        page.table(title, ["NAME", "HEALTHY", "MESSAGE"], rows);
    }
    page.table("Devices", ["NAME", "PATHS"], status.devices.iter().map(|(name, all)| [name.clone(), all.join(", ")]));
    page.objects("Allocations", Layout { kind: scope.kind, wide: false, with_namespace: true }, &allocations);
    let fields = format!("involvedObject.uid={}", metadata.uid.unwrap_or_default());
    events(page, client, &Scope { fields, ..Scope::all(Kind::of::<Event>(), Some(names::DEFAULT_NAMESPACE)) }).await
}

//! `drover describe`: an object for people, with what belongs to it.

use anyhow::Result;
use drover_client::Client;
use drover_schemas::protocol::Usage;
use drover_schemas::table::{age, pairs, text};
use drover_schemas::{Allocation, Conditions, Cpu, Deployment, Job, Kind, Memory, Node, Time, printable, yaml};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::args::Selection;
use crate::connect::Target;
use crate::objects::Scope;
use crate::output;
use crate::table::{Columns, Layout};

/// The most rows of a list within a description.
const LISTED: usize = 50;

pub(crate) async fn run(target: &Target, selection: Selection) -> Result<()> {
    selection.scopes("")?;
    let client = target.connect()?;
    let scopes = selection.scopes(client.namespace())?;
    let mut pages = Vec::new();
    for scope in &scopes {
        for object in scope.fetch::<Value>(&client).await? {
            pages.push(describe(&client, scope.kind, object).await?.0);
        }
    }
    if pages.is_empty() {
        crate::get::note_nothing(&scopes);
    }
    output::write(pages.join("\n\n").as_bytes())
}

#[derive(Default)]
struct Page(String);

impl Page {
    /// An empty value is left out.
    fn field(&mut self, name: &str, value: impl ToString) {
        let value = printable(&value.to_string());
        if !value.is_empty() {
            self.0 += &format!("{:14}{value}\n", format!("{name}:"));
        }
    }

    fn section(&mut self, title: &str, body: &str) {
        self.0 += &format!("\n{}:\n", printable(title));
        body.lines().for_each(|line| self.0 += &format!("  {}\n", printable(line)));
    }

    fn table<const N: usize>(&mut self, title: &str, header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
        let rows: Vec<Vec<String>> = [header.map(String::from)].into_iter().chain(rows).map(Vec::from).collect();
        if rows.len() > 1 {
            self.section(title, &Columns::default().render(&rows));
        }
    }

    fn objects(&mut self, title: &str, layout: Layout, objects: &[Value]) {
        let more = objects.len().checked_sub(LISTED + 1).map(|count| format!("and {} more\n", count + 1));
        if !objects.is_empty() {
            self.section(title, &(layout.render(&objects[..objects.len().min(LISTED)]) + &more.unwrap_or_default()));
        }
    }

    fn conditions(&mut self, conditions: &Conditions) {
        let rows = conditions.0.iter().map(|it| {
            [
                it.kind.clone(),
                format!("{:?}", it.status),
                ago(it.last_transition_time),
                it.reason.clone(),
                it.message.clone(),
            ]
        });
        self.table("Conditions", ["TYPE", "STATUS", "SINCE", "REASON", "MESSAGE"], rows);
    }
}

fn ago(time: Time) -> String {
    format!("{} ago", Time::now().since(time).rounded())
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
            let words: Vec<&str> = task
                .config
                .image
                .iter()
                .chain(&task.config.command)
                .chain(&task.config.args)
                .map(|word| &**word)
                .collect();
            let (cpu, memory) = (task.resources.cpu.to_string(), task.resources.memory.to_string());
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
    page.objects("Allocations", layout(children.kind), &allocations(client, &children).await?);
    Ok(())
}

async fn allocation(page: &mut Page, Allocation { spec, status, .. }: Allocation, client: &Client, scope: &Scope) {
    page.field("Node", &spec.node_name);
    page.field("Version", spec.job_version);
    page.field("Ports", pairs(&json!(spec.ports)));
    page.field("Desired", format!("{:?}", spec.desired));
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
    for task in &status.tasks {
        let events = task.events.iter().map(|event| [ago(event.time), event.kind.clone(), event.message.clone()]);
        page.table(&format!("Events of task {}", task.name), ["WHEN", "TYPE", "MESSAGE"], events);
    }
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
    page.field("NUMA nodes", pairs(&json!(status.host.numa)));
    page.field("Disk", text(&json!(status.host.disk)));
    page.field("Cgroups", &status.host.cgroups);
    page.field(
        "Landlock",
        if status.host.landlock == 0 { "missing".into() } else { format!("version {}", status.host.landlock) },
    );
    page.field("Cordoned", spec.unschedulable);
    page.field("CPU", format!("{} of {} reserved", Cpu(cpu), status.capacity.cpu));
    page.field("Memory", format!("{} of {} reserved", Memory(memory), status.capacity.memory));
    page.conditions(&status.conditions);
    let drivers = status.drivers.iter().map(|(name, it)| [name.clone(), it.healthy.to_string(), it.message.clone()]);
    page.table("Drivers", ["NAME", "HEALTHY", "MESSAGE"], drivers);
    page.objects("Allocations", Layout { kind: scope.kind, wide: false, with_namespace: true }, &allocations);
    Ok(())
}

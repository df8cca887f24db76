//! `drover top`: what tasks use at present, by node, by job, or one by one.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use console::Term;
use drover_client::Client;
use drover_schemas::protocol::{NodeUsage, TaskUsage, Usage};
use drover_schemas::{Allocation, Cpu, Job, Kind, Memory, Node, TaskState};
use futures::{StreamExt, stream};
use serde::Serialize;

use crate::args::TopArgs;
use crate::connect::Target;
use crate::objects::Scope;
use crate::output;
use crate::table::Columns;

const ASKED_AT_ONCE: usize = 256;
const PAUSE: Duration = Duration::from_millis(1500);

#[derive(Default, Serialize)]
struct Survey {
    #[serde(skip_serializing_if = "Option::is_none")]
    nodes: Option<Vec<Row>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    jobs: Option<Vec<Row>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tasks: Option<Vec<Row>>,
    /// Why something is not counted.
    missing: Vec<String>,
}

#[derive(Serialize)]
struct Row {
    name: String,
    tasks: usize,
    used: Usage,
    reserved: Usage,
    #[serde(skip_serializing_if = "Option::is_none")]
    capacity: Option<Usage>,
}

impl Row {
    fn of(name: String, tasks: &[&TaskUsage]) -> Self {
        let (used, reserved) = (tasks.iter().map(|it| it.usage).sum(), tasks.iter().map(|it| it.reserved).sum());
        Self { name, tasks: tasks.len(), used, reserved, capacity: None }
    }
}

pub(crate) async fn run(target: &Target, args: TopArgs) -> Result<()> {
    let (client, terminal) = (target.connect()?, Term::stdout());
    let job = match args.subject.as_deref() {
        None | Some("nodes" | "jobs") => None,
        Some(word) => Some(Scope::job(word, &client)?.resolve(&client).await?),
    };
    loop {
        let mut survey = match &job {
            Some(job) => of_job(&client, job).await?,
            None => of_cluster(&client, target.namespace.as_deref()).await?,
        };
        survey.nodes.take_if(|_| args.subject.as_deref() == Some("jobs"));
        survey.jobs.take_if(|_| args.subject.as_deref() == Some("nodes"));
        for rows in [&mut survey.nodes, &mut survey.jobs, &mut survey.tasks].into_iter().flatten() {
            rows.sort_by_key(|row| std::cmp::Reverse((row.used.cpu, row.used.memory)));
        }
        if let Some(format) = args.output {
            return format.print(&survey);
        }
        if args.once || !terminal.is_term() {
            survey.missing.iter().for_each(|cause| note!("not counted: {cause}"));
            return output::write(render(&survey, usize::MAX).as_bytes());
        }
        let missing = survey.missing.first().map(|first| {
            format!("\n{} not counted, such as {}\n", survey.missing.len(), drover_schemas::printable(first))
        });
        let page = render(&survey, usize::from(terminal.size().0).saturating_sub(4)) + &missing.unwrap_or_default();
        terminal.clear_screen()?;
        output::write(page.as_bytes())?;
        tokio::time::sleep(PAUSE).await;
    }
}

/// With a `namespace`, only its jobs are listed.
async fn of_cluster(client: &Client, namespace: Option<&str>) -> Result<Survey> {
    let nodes: Vec<Node> = Scope::all(Kind::of::<Node>(), None).fetch(client).await?;
    let ask = async |node: Node| {
        let name = node.metadata.name.clone().unwrap_or_default();
        let path = format!("{}/usage", Scope::one(Kind::of::<Node>(), "", &name).path());
        match node.status.is_ready() {
            true => client
                .get::<NodeUsage>(&path)
                .await
                .map(|it| (name.clone(), node, it))
                .map_err(|it| format!("node {name}: {it}")),
            false => Err(format!("node {name}, which is not ready")),
        }
    };
    let (mut answers, mut survey) = (Vec::new(), Survey::default());
    for answer in stream::iter(nodes).map(ask).buffered(ASKED_AT_ONCE).collect::<Vec<_>>().await {
        answers.extend(answer.map_err(|cause| survey.missing.push(cause)));
    }
    let mut jobs: BTreeMap<String, Vec<&TaskUsage>> = BTreeMap::new();
    for task in answers
        .iter()
        .flat_map(|(.., usage)| &usage.tasks)
        .filter(|it| namespace.is_none_or(|only| only == it.namespace))
    {
        jobs.entry(format!("{}/{}", task.namespace, task.job)).or_default().push(task);
    }
    let of_node = |(name, node, usage): &(String, Node, NodeUsage)| {
        let capacity = Some(Usage { cpu: node.status.capacity.cpu, memory: node.status.capacity.memory, throttled: 0 });
        Row { capacity, ..Row::of(name.clone(), &Vec::from_iter(&usage.tasks)) }
    };
    let jobs = jobs.into_iter().map(|(name, tasks)| Row::of(name, &tasks)).collect();
    Ok(Survey { nodes: Some(answers.iter().map(of_node).collect()), jobs: Some(jobs), ..survey })
}

/// It asks for each task, which needs no right beyond the job's namespace.
async fn of_job(client: &Client, job: &Scope) -> Result<Survey> {
    job.fetch::<Job>(client).await?;
    let allocations: Vec<Allocation> = job.children(Kind::of::<Allocation>()).fetch(client).await?;
    let running = allocations.iter().filter(|it| !it.status.phase.is_final()).flat_map(|allocation| {
        let is_running =
            |name: &str| allocation.status.tasks.iter().any(|it| it.name == name && it.state == TaskState::Running);
        allocation
            .spec
            .group
            .tasks
            .iter()
            .filter(move |task| is_running(&task.name))
            .map(move |task| (allocation, task))
    });
    let asked = running.map(|(allocation, task)| async move {
        let name = allocation.metadata.name.as_deref().unwrap_or_default();
        let path = format!(
            "{}/usage?task={}",
            Scope::one(Kind::of::<Allocation>(), client.namespace(), name).path(),
            task.name
        );
        let (name, reserved) = (
            format!("{name}/{}", task.name),
            Usage { cpu: task.reserved().cpu, memory: task.reserved().memory, throttled: 0 },
        );
        let used = client.get(&path).await.map_err(|error| format!("{name}: {error}"))?;
        Ok(Row { name, tasks: 1, used, reserved, capacity: None })
    });
    let (answers, mut missing) =
        (stream::iter(asked).buffered(ASKED_AT_ONCE).collect::<Vec<Result<Row, String>>>().await, Vec::new());
    let tasks = answers.into_iter().filter_map(|answer| answer.map_err(|cause| missing.push(cause)).ok()).collect();
    Ok(Survey { tasks: Some(tasks), missing, ..Survey::default() })
}

fn render(Survey { nodes, jobs, tasks, .. }: &Survey, height: usize) -> String {
    let tables = [("NODE", nodes), ("JOB", jobs), ("TASK", tasks)].map(|(title, rows)| Some((title, rows.as_ref()?)));
    let most = (height / tables.iter().flatten().count().max(1)).saturating_sub(2).max(1);
    let cpu = |Cpu(millicores)| format!("{millicores}m");
    let memory = |Memory(bytes)| format!("{}Mi", bytes.div_ceil(1 << 20));
    let table = |(title, rows): (&str, &Vec<Row>)| {
        let header = [title, "TASKS", "CPU", "CPU-RESERVED", "MEMORY", "MEMORY-RESERVED"].into_iter();
        let header = header
            .chain(["CPU-OFFERED", "MEMORY-OFFERED"].into_iter().filter(|_| title == "NODE"))
            .chain(["THROTTLED"]);
        let cells = rows.iter().take(most).map(|Row { name, tasks, used, reserved, capacity }| {
            let own = [
                name.clone(),
                tasks.to_string(),
                cpu(used.cpu),
                cpu(reserved.cpu),
                memory(used.memory),
                memory(reserved.memory),
            ];
            let offered = capacity.iter().flat_map(|it| [cpu(it.cpu), memory(it.memory)]);
            own.into_iter().chain(offered).chain([format!("{}%", used.throttled)]).collect()
        });
        Columns::default().render(&[header.map(String::from).collect()].into_iter().chain(cells).collect::<Vec<_>>())
    };
    tables.into_iter().flatten().map(table).collect::<Vec<_>>().join("\n")
}

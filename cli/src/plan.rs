//! `drover plan`: prints what the server foresees for some manifests.

use anyhow::{Result, bail};
use console::style;
use drover_client::{Client, Deadlines};
use drover_schemas::forecast::{Action, FieldChange, Forecast, GroupChange, JobChange, ObjectChange};
use drover_schemas::protocol::PLAN_PATH;
use drover_schemas::{Restarts, printable};
use http::Method;
use serde_json::Value;

use crate::args::PlanArgs;
use crate::connect::Target;
use crate::{Exit, input, output};

const WOULD_CHANGE: u8 = 3;
const WOULD_BE_UNPLACED: u8 = 4;
const LISTED_NODES: usize = 6;

pub(crate) async fn run(target: &Target, args: PlanArgs) -> Result<()> {
    let (manifests, client) =
        (input::read(&args.input.files, &args.input.job_files, target.namespace.as_deref())?, target.connect()?);
    let objects: Vec<&Value> = manifests.iter().map(|manifest| &manifest.document.object).collect();
    let mut request =
        Client::request(Method::POST, &format!("{PLAN_PATH}?namespace={}", client.namespace()), Some(&objects))?;
    request.extensions_mut().insert(Deadlines::THOUGHT);
    let mut forecast: Forecast = client.fetch(request).await?;
    let problems = forecast.problems.iter().map(|problem| match problem.object.and_then(|at| manifests.get(at)) {
        Some(manifest) => {
            format!("{}: {}", manifest.place(Some(&*problem.field).filter(|it| !it.is_empty())), problem.message)
        }
        None => format!("{}: {}", problem.field, problem.message),
    });
    if !forecast.problems.is_empty() {
        bail!("{}", problems.collect::<Vec<_>>().join("\n"));
    }
    // They hold a Secret's values.
    forecast.objects.iter_mut().for_each(|object| object.request = None);
    match args.output {
        Some(format) => format.print(&forecast)?,
        None => output::write(render(&forecast, client.namespace()).as_bytes())?,
    }
    match args.exit_code {
        true if forecast.jobs.iter().flat_map(|job| &job.groups).any(|it| it.unplaced > 0) => {
            Err(Exit(WOULD_BE_UNPLACED).into())
        }
        true if forecast.objects.iter().any(|it| it.action != Action::Unchanged) => Err(Exit(WOULD_CHANGE).into()),
        _ => Ok(()),
    }
}

fn render(Forecast { objects, jobs, restarts, is_partial, .. }: &Forecast, home: &str) -> String {
    let title = |kind: &str, namespace: &str, name: &str| {
        let elsewhere =
            if ["", home].contains(&namespace) { String::new() } else { format!(" in namespace {namespace}") };
        style(printable(&format!("{}/{name}{elsewhere}", kind.to_lowercase()))).bold()
    };
    let is = |object: &ObjectChange, job: &JobChange| {
        object.kind == "Job" && (&object.namespace, &object.name) == (&job.namespace, &job.name)
    };
    let mut lines = Vec::new();
    for object in objects {
        let fate = match object.action {
            Action::Create => "would be created",
            Action::Update => "would be changed",
            Action::Unchanged => "is unchanged",
        };
        let job = jobs.iter().find(|job| is(object, job));
        let version =
            job.filter(|_| object.action == Action::Update).map(|job| format!(", and be at version {}", job.version));
        lines.push(format!(
            "{} {fate}{}",
            title(&object.kind, &object.namespace, &object.name),
            version.unwrap_or_default()
        ));
        lines.extend(object.fields.iter().flat_map(field));
        lines.extend(job.into_iter().flat_map(|job| &job.groups).flat_map(group));
    }
    for job in jobs.iter().filter(|job| !objects.iter().any(|object| is(object, job))) {
        lines.push(format!("{} would be preempted", title("job", &job.namespace, &job.name)));
        lines.extend(job.groups.iter().flat_map(group));
    }
    for Restarts { namespace, job, group, allocations, unsupplied, sources } in restarts {
        let sources = Vec::from_iter(sources.iter().map(String::as_str)).join(", ");
        let (job, sources) = (title("job", namespace, job), printable(&sources));
        if *allocations > 0 {
            lines.push(format!("{job} would restart for {sources}"));
            lines.push(printable(&format!("  group {group}: {allocations} restarted in place")));
        }
        if *unsupplied > 0 {
            lines.push(format!("{job} would lack what it reads of {sources}"));
            lines.push(printable(&format!("  group {group}: {unsupplied} would run on, and could not start again")));
        }
    }
    lines.extend(is_partial.then(|| "The planners ran out of time, so these counts are only the beginning.".into()));
    lines.iter().map(|line| format!("{line}\n")).collect()
}

fn field(FieldChange { path, before, after }: &FieldChange) -> Vec<String> {
    let line = match (before, after) {
        (Value::String(old), Value::String(new)) if old.contains('\n') || new.contains('\n') => {
            return [style(printable(&format!("  ~ {path}:"))).yellow().to_string()]
                .into_iter()
                .chain(changed_lines(old, new))
                .collect();
        }
        (Value::Null, _) => style(printable(&format!("  + {path}: {after}"))).green(),
        (_, Value::Null) => style(printable(&format!("  - {path}: {before}"))).red(),
        _ => style(printable(&format!("  ~ {path}: {before} => {after}"))).yellow(),
    };
    vec![line.to_string()]
}

/// All between the first line that differs and the last.
fn changed_lines(old: &str, new: &str) -> Vec<String> {
    let [old, new] = [old, new].map(|text| Vec::from_iter(text.split('\n')));
    let head = old.iter().zip(&new).take_while(|(old, new)| old == new).count();
    let tail = old[head..].iter().rev().zip(new[head..].iter().rev()).take_while(|(old, new)| old == new).count();
    let removed = old[head..old.len() - tail].iter().map(|line| style(format!("      - {}", printable(line))).red());
    let added = new[head..new.len() - tail].iter().map(|line| style(format!("      + {}", printable(line))).green());
    removed.chain(added).map(|line| line.to_string()).collect()
}

fn group(change: &GroupChange) -> Vec<String> {
    let counts = [
        (change.create, "created"),
        (change.replace, "replaced"),
        (change.in_place, "changed in place"),
        (change.stop, "stopped"),
        (change.unplaced, "left unplaced"),
        (change.unchanged, "unchanged"),
    ];
    let counts: Vec<String> =
        counts.iter().filter(|(count, _)| *count > 0).map(|(count, fate)| format!("{count} {fate}")).collect();
    let mut lines = vec![format!(
        "  group {}: {}",
        change.name,
        if counts.is_empty() { "nothing to run".into() } else { counts.join(", ") }
    )];
    lines.extend((change.canaries > 0).then(|| format!("    {} first as canaries", change.canaries)));
    let mut nodes: Vec<String> =
        change.nodes.iter().take(LISTED_NODES).map(|(node, count)| format!("{node} ({count})")).collect();
    nodes.extend(change.nodes.len().checked_sub(LISTED_NODES + 1).map(|more| format!("and {} more", more + 1)));
    lines.extend((!nodes.is_empty()).then(|| format!("    on {}", nodes.join(", "))));
    lines.extend((!change.message.is_empty()).then(|| format!("    {}", change.message)));
    lines.extend((!change.nearest_miss.is_empty()).then(|| format!("    the nearest miss is {}", change.nearest_miss)));
    lines.iter().map(|line| printable(line)).collect()
}

//! What an agent tells of itself: what its tasks use, its metrics, and its part of a bundle.

use std::collections::HashMap;
use std::sync::Arc;

use drover_schemas::protocol::{NodeUsage, TaskUsage, Usage};
use drover_schemas::{Driver, TaskState, names};
use drover_telemetry::metrics::Page;
use futures::{StreamExt, stream};
use serde_json::{Value, json};

use crate::driver::{RunId, usage};
use crate::runner::Published;
use crate::session::Session;

/// Each takes two requests to Docker, with a pause between.
const CONTAINERS_AT_ONCE: usize = 128;

fn snapshot(session: &Session) -> Vec<Published> {
    let all = session.allocations.all_published().into_values();
    all.map(|published| published.borrow().clone()).filter(|it| it.allocation.metadata.uid.is_some()).collect()
}

/// A task that ends meanwhile is left out.
pub(crate) async fn usage(session: &Session) -> NodeUsage {
    let (host, mut running) = (&session.host, Vec::new());
    for Published { allocation, status, runs, .. } in snapshot(session) {
        let is_running = |name: &str| status.tasks.iter().any(|it| it.name == name && it.state == TaskState::Running);
        let (metadata, group) = (&allocation.metadata, &allocation.spec.group);
        let [uid, namespace, name] =
            [&metadata.uid, &metadata.namespace, &metadata.name].map(|it| it.clone().unwrap_or_default());
        for (task, number) in
            group.tasks.iter().filter(|it| is_running(&it.name)).filter_map(|it| Some((it, *runs.get(&it.name)?)))
        {
            let id = RunId { dir: host.dir.runs(&uid), allocation: uid.clone(), task: task.name.clone(), number };
            let entry = TaskUsage {
                namespace: namespace.clone(),
                job: names::label(metadata, names::JOB_LABEL).into(),
                group: group.name.clone(),
                allocation: name.clone(),
                task: task.name.clone(),
                usage: Usage::default(),
                reserved: Usage { cpu: task.reserved().cpu, memory: task.reserved().memory, throttled: 0 },
            };
            running.push((task.driver == Driver::Docker, id, entry));
        }
    }
    let (containers, processes): (Vec<_>, Vec<_>) = running.into_iter().partition(|(is_container, ..)| *is_container);
    let [of_containers, of_processes] =
        [&containers, &processes].map(|all| Vec::from_iter(all.iter().map(|it| it.1.clone())));
    let docker = host.drivers.get(Driver::Docker);
    let of_container = move |id| {
        let docker = Arc::clone(&docker);
        async move { docker.usage(id).await.ok() }
    };
    let of_containers = stream::iter(of_containers).map(of_container).buffered(CONTAINERS_AT_ONCE).collect::<Vec<_>>();
    let (of_containers, of_processes) = tokio::join!(of_containers, usage::of_runs(of_processes));
    let measured = containers.into_iter().zip(of_containers).chain(processes.into_iter().zip(of_processes));
    let tasks: Vec<TaskUsage> =
        measured.filter_map(|((.., entry), usage)| Some(TaskUsage { usage: usage?, ..entry })).collect();
    NodeUsage { total: tasks.iter().map(|task| task.usage).sum(), tasks }
}

/// The copies of a task add up, and so do the runs of a job, so that no label changes with each.
pub(crate) async fn metrics(session: &Session) -> String {
    let (NodeUsage { tasks, .. }, mut page, published) = (usage(session).await, Page::new(), snapshot(session));
    let parents: HashMap<&str, &str> = published
        .iter()
        .filter_map(|it| Some((it.allocation.job_name(), names::parent(&it.allocation.metadata)?)))
        .collect();
    let labels = |[namespace, job, group, task]: [&str; 4]| {
        let [namespace, job, group, task] =
            [namespace, parents.get(job).unwrap_or(&job), group, task].map(String::from);
        // `job` is Prometheus's own.
        [("namespace", namespace), ("drover_job", job), ("group", group), ("task", task)]
    };
    let each = |value: fn(&TaskUsage) -> f64| {
        tasks.iter().map(move |it| (labels([&it.namespace, &it.job, &it.group, &it.task]), value(it)))
    };
    page.gauges("drover_task_copies", "Copies of the task that run here", each(|_| 1.0));
    page.gauges("drover_task_cpu_cores", "CPU in use", each(|it| it.usage.cpu.0 as f64 / 1000.0));
    let mut copies: HashMap<_, f64> = HashMap::new();
    each(|_| 1.0).for_each(|(labels, one)| *copies.entry(labels).or_default() += one);
    let throttled = each(|it| f64::from(it.usage.throttled) / 100.0).map(|(labels, ratio)| {
        let share_of_mean = ratio / copies.get(&labels).unwrap_or(&1.0);
        (labels, share_of_mean)
    });
    page.gauges(
        "drover_task_cpu_throttled_ratio",
        "Share of the time in which the CPU limit holds a copy back",
        throttled,
    );
    page.gauges("drover_task_memory_bytes", "Memory in use", each(|it| it.usage.memory.0 as f64));
    page.gauges("drover_task_reserved_cpu_cores", "CPU that is reserved", each(|it| it.reserved.cpu.0 as f64 / 1000.0));
    page.gauges("drover_task_reserved_memory_bytes", "Memory that is reserved", each(|it| it.reserved.memory.0 as f64));
    let live = || published.iter().filter(|it| !it.status.phase.is_final());
    let restarts = live().flat_map(|Published { allocation, status, .. }| {
        let (namespace, group) =
            (allocation.metadata.namespace.as_deref().unwrap_or_default(), &allocation.spec.group.name);
        status
            .tasks
            .iter()
            .map(move |it| (labels([namespace, allocation.job_name(), group, &it.name]), it.restarts.into()))
    });
    page.gauges("drover_task_restarts", "Restarts within the allocations that are live", restarts);
    let count = |phase: &str| live().filter(|it| format!("{:?}", it.status.phase) == phase).count() as f64;
    page.gauges(
        "drover_agent_allocations",
        "Live allocations",
        ["Pending", "Running"].map(|it| ([("phase", it.into())], count(it))),
    );
    let unsaved = published.iter().filter(|it| !it.is_saved).count();
    page.gauge("drover_agent_unsaved_allocations", "Allocations whose state is not on the disk yet", unsaved as f64);
    let unreported = published.iter().filter(|it| !it.is_reported).count();
    page.gauge("drover_agent_unreported_allocations", "Allocations whose report awaits its answer", unreported as f64);
    page.text()
}

/// Without specs, output and checks' messages, which may quote a secret.
pub(crate) fn state(session: &Session) -> Value {
    let describe = |Published { allocation, status, is_saved, is_reported, .. }: Published| {
        let tasks = status
            .tasks
            .iter()
            .map(|it| json!({"name": it.name, "state": it.state, "pid": it.pid, "restarts": it.restarts}));
        json!({
            "namespace": allocation.metadata.namespace,
            "name": allocation.metadata.name,
            "desired": allocation.spec.desired,
            "phase": status.phase,
            "reason": status.reason,
            "deadline": status.deadline,
            "isSaved": is_saved,
            "isReported": is_reported,
            "tasks": tasks.collect::<Value>(),
        })
    };
    json!({
        "node": session.host.credential.node,
        "isReady": *session.ready.borrow(),
        "serverHeardSecondsAgo": session.host.contact.lock().heard_at().map(|at| at.elapsed().as_secs_f64()),
        "complaints": session.profile.borrow().complaints,
        "allocations": snapshot(session).into_iter().filter(|it| !it.is_settled() || !it.is_reported).map(describe).collect::<Value>(),
    })
}

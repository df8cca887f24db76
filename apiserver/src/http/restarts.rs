//! For a plan: which running allocations would restart for the Secrets and ConfigMaps that it changes.
//!
//! Each group's templates are rendered from the old content and from the new, as an agent would, so a change of a key
//! that nothing reads restarts nothing. Where that gives no answer, a template that reads the object counts as changed.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use drover_schemas::forecast::Forecast;
use drover_schemas::template::{Content, Contents, Dialect, Halt, Source, SourceKind};
use drover_schemas::variables::{Subject, Variables};
use drover_schemas::{
    Allocation, AllocationPhase, ChangeMode, ConfigMap, EnvValue, Job, Kind, Restarts, Secret, Service, Task,
    TaskTemplate,
};
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::{Semaphore, oneshot};

use super::authorize;
use super::plan::HIDDEN;
use super::request::Request;
use super::route::Target;
use crate::cache::{Cache, Filter};
use crate::error::ApiError;

/// For templates that call each other as deeply as the engine allows. Only what is touched takes memory.
const STACK_BYTES: usize = 64 << 20;
/// A client waits for the answer meanwhile.
const RENDER_FOR: Duration = Duration::from_secs(10);

/// `objects` are those of the plan, as they would be stored.
pub(super) async fn foresee(request: &Request, objects: &[Value]) -> Result<Vec<Restarts>, ApiError> {
    static TURN: Semaphore = Semaphore::const_new(1);
    let mut changes: BTreeMap<String, Contents> = BTreeMap::new();
    for (namespace, source, content) in objects.iter().filter_map(content_of) {
        if stored(&request.api.storage.cache, namespace, &source) != content {
            changes.entry(namespace.into()).or_default().insert(source, content);
        }
    }
    if changes.is_empty() {
        return Ok(Vec::new());
    }
    let (turn, api, (done, result)) = (TURN.acquire().await, request.api.clone(), oneshot::channel());
    let work = move || {
        let (_turn, cache, give_up_at) = (turn, &*api.storage.cache, Instant::now() + RENDER_FOR);
        let of_each = changes.iter().map(|(namespace, changes)| Trial { cache, namespace, changes, give_up_at });
        let _ = done.send(Vec::from_iter(of_each.flat_map(|trial| trial.restarts())));
    };
    std::thread::Builder::new()
        .name("template".into())
        .stack_size(STACK_BYTES)
        .spawn(work)
        .map_err(ApiError::internal)?;
    let mut all = result.await.map_err(ApiError::internal)?;
    for restarts in &mut all {
        let job = Target { kind: Kind::of::<Job>(), namespace: restarts.namespace.clone(), name: restarts.job.clone() };
        if authorize::read(request, &job, "").is_err() {
            (restarts.job, restarts.group) = (HIDDEN.into(), HIDDEN.into());
        }
    }
    Ok(all)
}

/// An allocation that the same plan stops or replaces does not restart.
pub(super) fn spare_the_replaced(Forecast { jobs, restarts, .. }: &mut Forecast) {
    restarts.retain_mut(|restarts| {
        let job = jobs.iter().find(|job| (&job.namespace, &job.name) == (&restarts.namespace, &restarts.job));
        if let Some(job) = job {
            let group = job.groups.iter().find(|group| group.name == restarts.group);
            let kept = group.map_or(0, |it| it.unchanged + it.in_place);
            (restarts.allocations, restarts.unsupplied) =
                (restarts.allocations.min(kept), restarts.unsupplied.min(kept));
        }
        restarts.allocations + restarts.unsupplied > 0
    });
}

fn content_of(object: &Value) -> Option<(&str, Source, Content)> {
    let field = |name: &str| object["metadata"][name].as_str();
    let source = Source::of_configuration(object["kind"].as_str()?, field("name")?)?;
    let content = match source.kind {
        SourceKind::Secret => Secret::deserialize(object).ok()?.into(),
        _ => ConfigMap::deserialize(object).ok()?.into(),
    };
    Some((field("namespace")?, source, content))
}

fn stored(cache: &Cache, namespace: &str, source: &Source) -> Content {
    let content = cache.get(source.kind.kind(), namespace, &source.name).and_then(|object| match source.kind {
        SourceKind::ConfigMap => object.parse::<ConfigMap>().ok().map(Content::from),
        SourceKind::Secret => object.parse::<Secret>().ok().map(Content::from),
        SourceKind::Service => object.parse::<Service>().ok().map(|it| Content::Service(it.spec.into())),
    });
    content.unwrap_or(Content::Absent)
}

/// The changes of one namespace.
struct Trial<'a> {
    cache: &'a Cache,
    namespace: &'a str,
    changes: &'a Contents,
    give_up_at: Instant,
}

/// What one template comes to, and the changed objects that it has read for that.
struct Outcome {
    text: Option<String>,
    read: BTreeSet<Source>,
}

impl Trial<'_> {
    fn restarts(&self) -> Vec<Restarts> {
        let filter = Filter { namespace: Some(self.namespace.into()), ..Filter::of_kind(Kind::of::<Allocation>()) };
        let (mut causes, mut counts) = (HashMap::new(), BTreeMap::<_, Restarts>::new());
        for object in &self.cache.list(&filter).0 {
            let is_reader = object.reads().is_some_and(|reads| self.changes.keys().any(|source| reads.covers(source)));
            let Some(allocation) = is_reader.then(|| object.parse::<Allocation>().ok()).flatten() else { continue };
            if !allocation.should_run() || allocation.status.phase != AllocationPhase::Running {
                continue;
            }
            // The allocations of one spec differ only in what their templates compute names from.
            let read = Vec::from_iter(self.changes.keys().filter(|it| allocation.status.delivery.lists(it)));
            let alike = (object.shared_hash().map(String::from), allocation.job_name().to_owned(), read);
            let (causes, is_unsupplied) = &*causes.entry(alike).or_insert_with(|| self.causes(&allocation));
            if !causes.is_empty() {
                let key = (allocation.job_name().to_owned(), allocation.spec.group.name.clone());
                let restarts = counts.entry(key).or_default();
                *(if *is_unsupplied { &mut restarts.unsupplied } else { &mut restarts.allocations }) += 1;
                restarts.sources.extend(causes.iter().cloned());
            }
        }
        let named = |((job, group), restarts)| Restarts { namespace: self.namespace.into(), job, group, ..restarts };
        counts.into_iter().map(named).collect()
    }

    /// The titles of the changed objects for which the allocation would restart. With `true`, those that it could not take.
    fn causes(&self, allocation: &Allocation) -> (BTreeSet<String>, bool) {
        let lasting = allocation.spec.group.tasks.iter().filter(|task| !task.is_finite(allocation.spec.job_type));
        let (mut taken, mut refused) = (BTreeSet::new(), BTreeSet::new());
        for task in lasting {
            match self.causes_of(allocation, task) {
                Ok(sources) => taken.extend(sources),
                Err(sources) => refused.extend(sources),
            }
        }
        let is_unsupplied = !refused.is_empty();
        (if is_unsupplied { refused } else { taken }.iter().map(Source::title).collect(), is_unsupplied)
    }

    /// It fails with those from which the task would no longer render, so that it keeps what it has.
    fn causes_of(&self, allocation: &Allocation, task: &Task) -> Result<BTreeSet<Source>, BTreeSet<Source>> {
        let mut causes = BTreeSet::new();
        for (source, key) in task.env.values().filter_map(EnvValue::source) {
            let Some(new) = self.changes.get(&source) else { continue };
            let value = new.item(&source, key).map_err(|_| [source.clone()])?;
            if stored(self.cache, self.namespace, &source).item(&source, key).ok() != Some(value) {
                causes.insert(source);
            }
        }
        let (env, dialect) = (self.variables(allocation, task), Dialect::of(&allocation.spec.group));
        for template in &task.templates {
            let [old, new] =
                [&Contents::new(), self.changes].map(|changes| self.render(template, dialect, &env, changes));
            let changed = match (old.text, new.text) {
                (Some(_), None) if !new.read.is_empty() => return Err(new.read),
                (Some(old), Some(text)) if old == text => BTreeSet::new(),
                (_, Some(_)) => &old.read | &new.read,
                (_, None) => self.presumably_read(allocation, template),
            };
            causes.extend(changed.into_iter().filter(|_| template.change_mode(false) == ChangeMode::Restart));
        }
        Ok(causes)
    }

    /// For a template that only the agent can render, as one that is in an artifact.
    fn presumably_read(&self, allocation: &Allocation, template: &TaskTemplate) -> BTreeSet<Source> {
        let reads = template.data.as_ref().and_then(|data| template.program(data).ok()).map(|program| program.reads);
        let is_read = |source: &&Source| match &reads {
            Some(reads) if reads.named.contains(*source) => true,
            Some(reads) if !reads.covers(source) => false,
            _ => allocation.status.delivery.lists(source),
        };
        self.changes.keys().filter(is_read).cloned().collect()
    }

    /// From what is stored, with `changes` in its place.
    fn render(&self, template: &TaskTemplate, dialect: Dialect, env: &Variables, changes: &Contents) -> Outcome {
        let mut outcome = Outcome { text: None, read: BTreeSet::new() };
        let Some(program) = template.data.as_ref().and_then(|data| template.program(data).ok()) else { return outcome };
        let program = program.in_dialect(dialect);
        let fetch = |it: &Source| changes.get(it).cloned().unwrap_or_else(|| stored(self.cache, self.namespace, it));
        let mut contents: Contents = program.reads.named.iter().map(|it| (it.clone(), fetch(it))).collect();
        while Instant::now() < self.give_up_at {
            let rendering = program.render(contents.clone(), env.clone());
            match rendering.outcome {
                Err(Halt::Unheard(source)) if source.is_directory() => break,
                Err(Halt::Unheard(source)) => drop(contents.insert(source.clone(), fetch(&source))),
                ended => {
                    outcome.read = rendering.read.into_iter().filter(|it| self.changes.contains_key(it)).collect();
                    outcome.text = ended.ok();
                    break;
                }
            }
        }
        outcome
    }

    /// All that the task's templates are given, but for its folders and addresses.
    fn variables(&self, allocation: &Allocation, task: &Task) -> Variables {
        let Allocation { metadata, spec, .. } = allocation;
        let subject = Subject {
            namespace: self.namespace,
            job: allocation.job_name(),
            parent: None,
            allocation: metadata.name.as_deref().unwrap_or_default(),
            uid: metadata.uid.as_deref().unwrap_or_default(),
            spec,
            group: &spec.group,
            task,
            address_of: &|_| Ipv4Addr::UNSPECIFIED.into(),
        };
        let mut env = subject.drover();
        if spec.group.is_like_nomad() {
            env.extend(subject.nomad(&env, None));
        }
        env.extend(task.env.iter().filter_map(|(name, value)| Some((name.clone(), value.text()?.0.clone()))));
        env
    }
}

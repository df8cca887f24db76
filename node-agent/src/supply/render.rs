//! Renders all that one task is supplied with.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use drover_schemas::template::{self, Content, Contents, Dialect, Halt, Source, SourceKind};
use drover_schemas::{Place, Task, TaskTemplate};
use tokio::sync::{Semaphore, oneshot};

use crate::environment::Variables;
use crate::folder::Folder;

/// For templates that call each other as deeply as the engine allows. Only what is touched takes memory.
const STACK_BYTES: usize = 64 << 20;
const LARGEST_SOURCE: u64 = 1 << 20;
const AT_ONCE: usize = 2;

#[derive(Default)]
pub(super) struct Rendered {
    /// In the order of the templates.
    pub results: Vec<Output>,
    /// The variables that name a key.
    pub direct: Variables,
    /// Those that templates make.
    pub env: Variables,
    pub secrets: BTreeSet<String>,
}

pub(super) struct Output {
    pub text: String,
    pub has_bytes: bool,
    pub has_secrets: bool,
    /// It may have some after the next change.
    pub reads_secrets: bool,
}

/// What a task's group and job decide about its templates.
#[derive(Clone, Copy)]
pub(super) struct Flavor {
    pub is_like_nomad: bool,
    pub dialect: Dialect,
    pub is_finite: bool,
}

/// On a thread of its own. Returns the outcome, and the sources on which it depends.
pub(super) async fn apart(
    task: Task,
    flavor: Flavor,
    task_dir: PathBuf,
    contents: Contents,
    env: Variables,
) -> (Result<Rendered, Halt>, BTreeSet<Source>) {
    static TURNS: Semaphore = Semaphore::const_new(AT_ONCE);
    // In a task, since a caller that is busy with something else would not give its turn back.
    let in_turn = tokio::spawn(async move {
        let (_turn, (done, result)) = (TURNS.acquire().await, oneshot::channel());
        let work = move || {
            let mut read = BTreeSet::new();
            let _ = done.send((render(&task, flavor, &task_dir, &contents, &env, &mut read), read));
        };
        std::thread::Builder::new().name("template".into()).stack_size(STACK_BYTES).spawn(work).ok()?;
        result.await.ok()
    });
    in_turn
        .await
        .ok()
        .flatten()
        .unwrap_or_else(|| (Err(Halt::Failed("the agent cannot render it".into())), BTreeSet::new()))
}

fn render(
    task: &Task,
    Flavor { is_like_nomad, dialect, is_finite }: Flavor,
    task_dir: &Path,
    contents: &Contents,
    env: &Variables,
    read: &mut BTreeSet<Source>,
) -> Result<Rendered, Halt> {
    let (mut rendered, mut missing) = (Rendered::default(), Vec::new());
    for (name, (source, key)) in task.env.iter().filter_map(|(name, value)| Some((name, value.source()?))) {
        let content = contents.get(&source).ok_or_else(|| Halt::Unheard(source.clone()))?;
        let found = content.item(&source, key).map_err(|cause| missing.push(format!("env.{name}: {cause}")));
        let Ok(value) = found else { continue };
        if value.contains('\0') {
            return Err(Halt::Failed(format!("env.{name}: its value has a NUL character")));
        }
        rendered.secrets.extend((source.kind == SourceKind::Secret).then(|| value.to_owned()));
        rendered.direct.insert(name.clone(), value.into());
    }
    for spec in &task.templates {
        let within = |cause: String| format!("template {}: {cause}", spec.title());
        let program = text_of(spec, task_dir).and_then(|text| spec.program(&text)).map(|it| it.in_dialect(dialect));
        let program = program.map_err(|cause| Halt::Failed(within(cause)))?;
        let rendering = program.render(spec.view_of(contents, is_finite), env.clone());
        read.extend(rendering.read.iter().cloned());
        let text = match rendering.outcome {
            Ok(text) => text,
            Err(Halt::Missing(cause)) => {
                missing.push(within(cause));
                continue;
            }
            Err(Halt::Failed(cause)) => return Err(Halt::Failed(within(cause))),
            Err(unheard) => return Err(unheard),
        };
        if spec.env && rendering.has_bytes {
            return Err(Halt::Failed(within("it decodes what is not text, which no variable can hold".into())));
        }
        let secrets: Vec<&Source> = rendering.read.iter().filter(|source| source.kind == SourceKind::Secret).collect();
        for content in secrets.iter().filter_map(|source| contents.get(source)) {
            if let Content::Items(items) = content {
                rendered.secrets.extend(items.values().cloned());
            }
        }
        if spec.env {
            rendered
                .env
                .extend(template::variables(&text, is_like_nomad).map_err(|cause| Halt::Failed(within(cause)))?);
        }
        let reads_secrets = program.reads.has(SourceKind::Secret);
        rendered.results.push(Output {
            text,
            has_bytes: rendering.has_bytes,
            has_secrets: !secrets.is_empty(),
            reads_secrets,
        });
    }
    if missing.is_empty() { Ok(rendered) } else { Err(Halt::Missing(missing.join("; "))) }
}

fn text_of(template: &TaskTemplate, task_dir: &Path) -> Result<String, String> {
    let Some(source) = &template.source else { return Ok(template.data.clone().unwrap_or_default().0) };
    let place = Place::of(source)?;
    let read = || {
        let (folder, name) = Folder::root_of(&place, task_dir)?.holder_of(&place.parts)?;
        folder.read(name, LARGEST_SOURCE)
    };
    read().map_err(|error| format!("cannot read {source}: {error}"))
}

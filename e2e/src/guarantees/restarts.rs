//! Restarts in place: there are no more than their causes explain, and enough to bring every change to its tasks.

use std::collections::BTreeMap;

use drover_schemas::template::{Content, Contents, SourceKind};
use drover_schemas::{Allocation, Hook, Task};

use super::chronicle::{name, task_of};
use super::{Chronicle, End, Object, Run, require};

/// What a task of the load reads, which is its one template. `None` while that has no result.
pub(crate) fn render(task: &Task, contents: &Contents) -> Option<String> {
    let template = task.templates.first()?;
    let program = template.program(template.data.as_deref()?).ok()?;
    program.render(template.view_of(contents, false), BTreeMap::new()).outcome.ok()
}

/// A restart follows a change of the Secret, or an instance's joining or leaving a Service that the task reads. An
/// instance does each once, and again for each fault. So a restart that causes restarts soon runs out of causes.
pub(super) fn are_few(chronicle: &Chronicle) -> Result<(), String> {
    let lives = chronicle.lives();
    let rotations = chronicle.changes.iter().filter(|change| matches!(change.object, Object::Secret(_))).count();
    let mut stopped: BTreeMap<(&str, &str), usize> = BTreeMap::new();
    for run in &chronicle.runs {
        let Some(life) = lives.get(&*run.allocation) else { continue };
        let restarts = stopped.entry((&run.allocation, &run.task)).or_default();
        if *restarts > 0 {
            let services = life[0].it.spec.group.reads().named.into_iter().filter(|it| it.kind == SourceKind::Service);
            let changes_of = |service: &str| {
                let offers = |it: &Allocation| it.spec.group.services.iter().any(|own| own.name == service);
                2 * (lives.values().filter(|life| offers(life[0].it)).count() + chronicle.faults.len())
            };
            let causes = rotations
                + services.map(|service| changes_of(&service.name)).sum::<usize>()
                + chronicle.faults.iter().filter(|fault| fault.is_on(&run.node)).count();
            require!(*restarts <= causes, "{run:?} is restart number {restarts}, of {causes} that have a cause");
        }
        *restarts += usize::from(run.end == End::Signalled);
    }
    Ok(())
}

/// At rest, each Service lists all that offer it, and each process has read what there is now and has had its hooks.
pub(super) fn have_left_all_current(chronicle: &Chronicle) -> Result<(), String> {
    let mut contents = Contents::new();
    for change in &chronicle.changes {
        let source = change.object.as_source();
        contents
            .extend(source.map(|(source, content)| (source, if change.exists { content } else { Content::Absent })));
    }
    let live: Vec<&Allocation> = chronicle.last_allocations().into_iter().filter(|it| it.should_run()).collect();
    for (source, content) in contents.iter().filter(|(source, _)| source.kind == SourceKind::Service) {
        let offering = live.iter().flat_map(|it| &it.spec.group.services).filter(|it| it.name == source.name).count();
        let listed =
            if let Content::Service(it) = content { it.instances().filter(|it| it.is_healthy).count() } else { 0 };
        require!(listed == offering, "{source} lists {listed} healthy instances of {offering}");
    }
    for run in chronicle.runs.iter().filter(|run| run.end == End::Going) {
        let Some(allocation) = live.iter().find(|it| name(it) == run.allocation) else { continue };
        let task = task_of(allocation, run);
        if task.is_supplied() {
            let current = render(task, &contents);
            require!(current.as_ref() == Some(&run.read), "{run:?} has not read {current:?}");
        }
        if task.lifecycle.is_none() {
            has_had_hooks(chronicle, allocation, run)?;
        }
    }
    Ok(())
}

/// A boot undoes what a hook has set up.
fn has_had_hooks(chronicle: &Chronicle, allocation: &Allocation, main: &Run) -> Result<(), String> {
    let boots = chronicle.faults.iter().filter(|fault| fault.kind.reboots() && fault.is_on(&main.node));
    let booted_at = boots.map(|fault| fault.from).max().unwrap_or(0);
    let hooks = allocation.spec.group.tasks.iter().filter(|task| !task.is_sidecar());
    for hook in hooks.filter(|task| matches!(task.hook(), Some(Hook::Prestart | Hook::Poststart))) {
        let has_run = chronicle.runs.iter().any(|run| {
            (&run.allocation, &run.task, run.end) == (&main.allocation, &hook.name, End::Succeeded)
                && run.began >= booted_at
        });
        require!(has_run, "the hook {} has not run since the boot, for {main:?}", hook.name);
    }
    Ok(())
}

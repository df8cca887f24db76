//! Tells a running task that its files have changed, by a signal or a script.

use std::time::Duration;

use drover_schemas::{Task, TaskTemplate};
use tokio::time::{sleep, timeout};

use super::Courier;
use super::ledger::{Debt, Ledger};
use crate::checks::Probe;
use crate::driver::RunId;

/// Most signals end a process that has yet to install its handler.
const SETTLES_WITHIN: Duration = Duration::from_secs(1);
const SIGNAL_WITHIN: Duration = Duration::from_secs(10);

impl Courier {
    /// Waits for a task that is owed something, and is not starting.
    pub(super) async fn next_creditor(&self, ledger: &Ledger) -> &Task {
        let (mut published, mut has_waited) = (self.published.clone(), false);
        loop {
            let is_owed = |task: &&Task| ledger.tasks.get(&task.name).is_some_and(|it| it.debt.is_some());
            let owed: Vec<&Task> = self.tasks().filter(is_owed).collect();
            if owed.is_empty() {
                return std::future::pending().await;
            }
            let ready = owed.into_iter().find(|task| self.run_of(task).is_none_or(|(_, is_running)| is_running));
            if let Some(task) = ready {
                sleep(if has_waited { SETTLES_WITHIN } else { Duration::ZERO }).await;
                return task;
            }
            has_waited = true;
            if published.changed().await.is_err() {
                return std::future::pending().await;
            }
        }
    }

    /// A later run has read the new files itself, and is owed nothing.
    pub(super) async fn pay(&self, task: &Task, ledger: &mut Ledger) {
        let Some(Debt { run, templates }) = ledger.tasks.get(&task.name).and_then(|entry| entry.debt.clone()) else {
            return;
        };
        let templates: Vec<_> = templates.iter().filter_map(|at| task.templates.get(*at)).collect();
        let id = RunId {
            allocation: self.uid().into(),
            task: task.name.clone(),
            number: run,
            dir: self.host.dir.runs(self.uid()),
        };
        let (mut signals, mut scripts) = (Vec::new(), Vec::new());
        if self.run_of(task) == Some((run, true)) {
            for template in &templates {
                signals.extend(template.change_signal.filter(|signal| !signals.contains(signal)));
                scripts.extend(template.change_script.as_ref().filter(|script| !scripts.contains(script)));
            }
        }
        let titles_of = |asks: &dyn Fn(&TaskTemplate) -> bool| {
            Vec::from_iter(templates.iter().filter(|it| asks(it)).map(|template| template.title())).join(", ")
        };
        for signal in signals {
            let titles = titles_of(&|template| template.change_signal == Some(signal));
            let driver = self.host.drivers.get(task.driver);
            match timeout(SIGNAL_WITHIN, driver.signal(id.clone(), signal))
                .await
                .unwrap_or_else(|_| Err("no answer".into()))
            {
                Ok(()) => self.note(task, "Signalled", format!("{} for {titles}", signal.name()), None),
                Err(cause) => {
                    self.note(task, "SignalFailed", format!("{} for {titles}: {cause}", signal.name()), None);
                    return sleep(super::TRY_AGAIN_AFTER).await;
                }
            }
        }
        for script in scripts {
            let titles = titles_of(&|template| template.change_script.as_ref() == Some(script));
            let (env, limit) = (self.supplies.borrow().env_of(&task.name), script.timeout());
            let words = (Some(script.command.clone()), script.args.clone());
            let attempt = async {
                Probe::script(&self.host, &self.allocation, task, words, id.clone(), &env)?.run(&self.host).await
            };
            match timeout(limit.into(), attempt).await.unwrap_or_else(|_| Err(format!("it did not end within {limit}")))
            {
                Ok(()) => self.note(task, "ScriptRan", format!("for {titles}"), None),
                Err(cause) => self.note(
                    task,
                    "ScriptFailed",
                    format!("for {titles}: {cause}"),
                    script.fail_on_error.then_some(run),
                ),
            }
        }
        ledger.tasks.entry(task.name.clone()).or_default().debt = None;
        // If that fails, a later agent tells it once more.
        let _ = ledger.save().await;
    }
}

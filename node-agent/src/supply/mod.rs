//! Keeps the tasks of one allocation supplied: renders their templates and variables, writes the files, and tells
//! running tasks of a change. Restarts are left to the state machine, since they wait for the disruption budget.

mod files;
mod initial;
mod ledger;
pub(crate) mod pins;
mod progress;
mod render;
mod tell;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use drover_schemas::template::{Contents, Dialect, Halt, Source};
use drover_schemas::{Allocation, ChangeMode, DeliveryStatus, Task, TaskState};
use futures::FutureExt;
use futures::channel::mpsc;
use futures::future::select_all;
use tokio::sync::watch;

use self::files::Drafts;
pub(crate) use self::files::behind_link;
use self::ledger::{Debt, Ledger};
pub(crate) use self::ledger::{LastingToken, provide_memory, wipe};
use self::progress::Round;
use self::render::{Flavor, Rendered};
use crate::driver::SetupStep;
use crate::environment::Variables;
use crate::lifecycle::Input;
use crate::runner::{Host, Published};
use crate::sources::{Heard, Subscription};
use crate::state::{DataDir, blocking};
use crate::{environment, tokens};

/// For what no change of a source would mend, such as a full disk.
const TRY_AGAIN_AFTER: Duration = Duration::from_secs(2);

#[derive(Clone, Default, PartialEq)]
pub(crate) struct Supplies {
    /// What each task is to be launched with, or else what it waits for.
    pub tasks: BTreeMap<String, Result<Supply, SetupStep>>,
    /// The values that no report may contain.
    pub secrets: BTreeSet<String>,
    pub delivery: DeliveryStatus,
}

#[derive(Clone, Default, PartialEq)]
pub(crate) struct Supply {
    pub env: Variables,
    /// Changes with whatever only a restart brings to the task. It tells nothing of the content.
    pub revision: String,
}

impl Supplies {
    /// What an earlier agent has delivered in this boot. It blocks.
    pub fn restore(dir: &DataDir, uid: &str, boot: String) -> Self {
        let ledger = Ledger::open(dir, uid, boot);
        let tasks = ledger.tasks.keys().filter_map(|task| Some((task.clone(), Ok(ledger.supply_of(task)?))));
        Self { tasks: tasks.collect(), secrets: ledger.secrets(), delivery: ledger.delivery() }
    }

    pub fn env_of(&self, task: &str) -> Variables {
        self.tasks
            .get(task)
            .and_then(|supply| supply.as_ref().ok())
            .map(|supply| supply.env.clone())
            .unwrap_or_default()
    }
}

pub(crate) struct Courier {
    pub host: Arc<Host>,
    pub allocation: Arc<Allocation>,
    pub published: watch::Receiver<Published>,
    pub supplies: watch::Sender<Arc<Supplies>>,
    pub inputs: mpsc::UnboundedSender<Input>,
}

/// Why a task's supplies are not current.
enum Setback {
    /// Something that it reads has yet to be fetched.
    Unheard(String),
    /// It does not render from what it reads.
    Refused(SetupStep),
    /// No change of a source would fix it, so it is tried again.
    Passing(SetupStep),
}

impl Setback {
    fn step(self) -> SetupStep {
        match self {
            Self::Unheard(message) => SetupStep::new(UNHEARD, message),
            Self::Refused(step) | Self::Passing(step) => step,
        }
    }
}

impl Courier {
    pub async fn run(self) -> Input {
        let (dir, uid, boot) = (self.host.dir.clone(), self.uid().to_owned(), self.host.boot.clone());
        let mut ledger = blocking(move || Ledger::open(&dir, &uid, boot)).await.unwrap_or_default();
        let (named, mut authorities) =
            (self.allocation.spec.group.reads().named, self.host.credential.authorities.subscribe());
        let (mut followed, mut wanted, mut complaints) = (BTreeMap::new(), named.clone(), BTreeMap::new());
        self.tasks().for_each(|task| self.show(task, &ledger, None));
        loop {
            let heard = self.follow(&mut followed, &wanted);
            let contents: Contents = heard.iter().map(|(source, it)| (source.clone(), it.content.clone())).collect();
            let (mut round, network) = (Round::default(), self.host.networks.standing(&self.allocation));
            wanted = named.clone();
            for task in self.tasks() {
                let mut read = BTreeSet::new();
                let setback = self.refresh(task, &contents, &mut read, &mut ledger).await.err();
                setback.iter().for_each(|setback| round.note(task, &read, setback));
                wanted.extend(read);
                let step = setback.map(Setback::step);
                if complaints.insert(&task.name, step.clone()).flatten() != step {
                    self.complain(task, &ledger, step.as_ref());
                }
                self.show(task, &ledger, step);
            }
            let is_urgent = round.is_pending;
            if let Some(status) =
                round.status(&heard, &wanted, &named, &ledger).filter(|it| *it != ledger.rendered_from)
            {
                ledger.rendered_from = status;
                // If that fails, a later agent reports an older state until it has rendered.
                let _ = ledger.save().await;
            }
            self.show_delivery(&ledger);
            if wanted.iter().any(|source| !followed.contains_key(source)) {
                continue;
            }
            // Only the wait is given up for a change. A script that has begun is seen to its end.
            loop {
                let changes = followed.values_mut().map(|it: &mut Subscription| it.heard.changed().boxed());
                let change = select_all(changes.chain([authorities.changed().boxed()]));
                tokio::select! {
                    biased;
                    task = self.next_creditor(&ledger) => {
                        self.pay(task, &mut ledger).await;
                        self.show_delivery(&ledger);
                    }
                    _ = change => break,
                    () = self.host.networks.change_from(network, &self.allocation) => break,
                    () = tokio::time::sleep(TRY_AGAIN_AFTER), if is_urgent => break,
                }
            }
        }
    }

    fn uid(&self) -> &str {
        self.allocation.metadata.uid.as_deref().unwrap_or_default()
    }

    fn tasks(&self) -> std::vec::IntoIter<&Task> {
        Vec::from_iter(self.allocation.spec.group.tasks.iter().filter(|task| task.is_supplied())).into_iter()
    }

    fn follow(
        &self,
        followed: &mut BTreeMap<Source, Subscription>,
        wanted: &BTreeSet<Source>,
    ) -> BTreeMap<Source, Heard> {
        let (host, namespace) = (&self.host, self.allocation.metadata.namespace.as_deref().unwrap_or_default());
        followed.retain(|source, _| wanted.contains(source));
        let heard = wanted.iter().filter_map(|source| {
            let follow = || host.sources.follow(&host.credential, namespace, source);
            let heard = followed.entry(source.clone()).or_insert_with(follow).heard.borrow_and_update().clone();
            Some((source.clone(), heard?))
        });
        heard.collect()
    }

    /// Nothing of a task is written unless all of it renders, so that a certificate and its key change together.
    async fn refresh(
        &self,
        task: &Task,
        contents: &Contents,
        read: &mut BTreeSet<Source>,
        ledger: &mut Ledger,
    ) -> Result<(), Setback> {
        let passing = |reason: &'static str| move |cause: String| Setback::Passing(SetupStep::new(reason, cause));
        if self.allocation.spec.group.network.is_some() && self.host.networks.standing(&self.allocation).is_none() {
            return Err(Setback::Unheard("waiting for its network".into()));
        }
        let token = self.lasting_token(task, ledger).await.map_err(passing("AwaitingToken"))?;
        let (spec, task_dir) = (&self.allocation.spec, self.host.dir.work(self.uid()).join(&task.name));
        let flavor = Flavor {
            is_like_nomad: spec.group.is_like_nomad(),
            dialect: ledger.dialect(&spec.group),
            is_finite: task.is_finite(spec.job_type),
        };
        let present = |task: &Task| environment::for_templates(&self.host, &self.allocation, task);
        let plain = if flavor.dialect == Dialect::Initial { initial::variables(task, present) } else { present(task) };
        let (outcome, sources) = render::apart(task.clone(), flavor, task_dir, contents.clone(), plain).await;
        read.extend(sources);
        let rendered = outcome.map_err(|halt| match halt {
            Halt::Unheard(source) => Setback::Unheard(format!("fetching {source}")),
            Halt::Missing(cause) => Setback::Refused(SetupStep::new("MissingKey", cause)),
            Halt::Failed(cause) => Setback::Refused(SetupStep::new("TemplateFailed", cause)),
        })?;
        self.deliver(task, rendered, token, ledger).await.map_err(passing("TemplateFailed"))
    }

    /// Tokens end with the authority that was in use.
    async fn lasting_token(&self, task: &Task, ledger: &Ledger) -> Result<Option<LastingToken>, String> {
        let authority = hex::encode(self.host.credential.authorities.borrow().latest());
        match ledger.tasks.get(&task.name).and_then(|known| known.token.as_ref()) {
            _ if !task.identity.as_ref().is_some_and(|identity| identity.env) => Ok(None),
            Some(known) if known.authority == authority => Ok(Some(known.clone())),
            _ => tokens::lasting(&self.host, &self.allocation, task, authority).await.map(Some),
        }
    }

    /// What is owed is stored before any file changes, so no crash can leave a new file unannounced.
    async fn deliver(
        &self,
        task: &Task,
        rendered: Rendered,
        token: Option<LastingToken>,
        ledger: &mut Ledger,
    ) -> Result<(), String> {
        let is_finite = task.is_finite(self.allocation.spec.job_type);
        let mut after = ledger.entry_for(task, is_finite, self.run_of(task).map(|(run, _)| run), &rendered, token);
        let before = ledger.tasks.get(&task.name);
        if before == Some(&after) {
            return Ok(());
        }
        let is_changed = |at: &usize| before.is_none_or(|before| before.digests.get(*at) != after.digests.get(*at));
        let changed: Vec<usize> = (0..task.templates.len()).filter(is_changed).collect();
        let is_told =
            |at: &usize| matches!(task.templates[*at].change_mode(is_finite), ChangeMode::Signal | ChangeMode::Script);
        let owed: BTreeSet<usize> = changed.iter().copied().filter(is_told).collect();
        // A run that is starting may have read the old file, unless this is the first.
        let is_known = before.is_some_and(|before| !before.digests.is_empty());
        let creditor = || self.run_of(task).filter(|(_, is_running)| (*is_running || is_known) && !owed.is_empty());
        let (spec, task_dir, positions) =
            (task.clone(), self.host.dir.work(self.uid()).join(&task.name), changed.clone());
        let draft = move || Drafts::of(rendered, &spec, &positions, &task_dir);
        let drafts = blocking(draft).await.map_err(|error| error.to_string())??;
        let known = ledger.tasks.entry(task.name.clone()).or_default();
        // Until the end, these files may be old or new.
        known.digests.iter_mut().enumerate().filter(|(at, _)| changed.contains(at)).for_each(|(_, it)| it.clear());
        let owes = creditor().map(|(run, _)| known.debt = Some(Debt::add(known.debt.take(), run, &owed)));
        after.debt.clone_from(&known.debt);
        if is_known || owes.is_some() {
            ledger.save().await?;
        }
        let runs = self.host.dir.runs(self.uid());
        let placed = blocking(move || drafts.put_in_place(&runs)).await.flatten();
        placed.map_err(|error| format!("cannot replace a file: {error}"))?;
        if let Some((run, _)) = creditor() {
            after.debt = Some(Debt::add(after.debt.take(), run, &owed));
        }
        let mut delivered = ledger.clone();
        delivered.tasks.insert(task.name.clone(), after);
        delivered.save().await.map(|()| *ledger = delivered)
    }

    /// The number of its run, and whether that has started.
    fn run_of(&self, task: &Task) -> Option<(u32, bool)> {
        let Published { runs, status, .. } = &*self.published.borrow();
        let is_running = status.tasks.iter().any(|it| it.name == task.name && it.state == TaskState::Running);
        Some((*runs.get(&task.name)?, is_running))
    }

    /// What was last delivered stays good, whatever has gone wrong since.
    fn show(&self, task: &Task, ledger: &Ledger, wait: Option<SetupStep>) {
        let Some(state) = ledger.supply_of(&task.name).map(Ok).or(wait.map(Err)) else { return };
        // First, so that the machine has heard of whatever a launch is given.
        if let Ok(Supply { revision, .. }) = &state {
            let _ = self.inputs.unbounded_send(Input::Supplied { task: task.name.clone(), revision: revision.clone() });
        }
        self.supplies.send_modify(|shown| {
            let shown = Arc::make_mut(shown);
            shown.secrets = ledger.secrets();
            shown.tasks.insert(task.name.clone(), state);
        });
    }

    /// After [`Self::show`], so that no report has a new version without the restart that is due for it.
    fn show_delivery(&self, ledger: &Ledger) {
        let delivery = ledger.delivery();
        if self.supplies.borrow().delivery != delivery {
            self.supplies.send_modify(|shown| Arc::make_mut(shown).delivery = delivery);
            let _ = self.inputs.unbounded_send(Input::Tick);
        }
    }

    /// Before the first delivery, the task's wait says it.
    fn complain(&self, task: &Task, ledger: &Ledger, step: Option<&SetupStep>) {
        if let Some(step) = step.filter(|step| step.reason != UNHEARD && ledger.supply_of(&task.name).is_some()) {
            self.note(task, &step.reason, format!("{}; it keeps what it has", step.message), None);
        }
    }

    fn note(&self, task: &Task, kind: &str, message: String, fails: Option<u32>) {
        let _ = self.inputs.unbounded_send(Input::Noted { task: task.name.clone(), kind: kind.into(), message, fails });
    }
}

const UNHEARD: &str = "Rendering";

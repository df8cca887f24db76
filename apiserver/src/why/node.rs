//! Why a node takes no work, or does not give it up.

use std::collections::BTreeSet;

use drover_schemas::selector::Selector;
use drover_schemas::why::Verdict::{Troubled, Waiting, Well};
use drover_schemas::{AGENT_STOPPED, Allocation, Condition, Drain, Job, Kind, Node, NodeStatus, names};

use super::{Inquiry, Lead, name_of};
use crate::cache::{Filter, NODE_FIELD, PHASE_FIELD};

const MOST_JOBS: usize = 5;

impl Inquiry<'_> {
    pub(super) fn node(&self, Node { metadata, spec, status, .. }: &Node) -> (String, Vec<Lead>) {
        let name = name_of(metadata);
        let (about, mut leads) = (format!("node/{name}"), Vec::from_iter(self.absence_of(name)));
        for (kind, advice) in [
            (Condition::EXHAUSTED, "Raise that limit, or end what uses it up. It then takes work by itself.".into()),
            (Condition::LAGGING, format!("See what its agent is waiting for: drover debug {name}")),
            (Condition::DISK_PRESSURE, "Free some disk, or lower its agent's --min-free-disk.".into()),
            (Condition::DEGRADED, "It takes work all the same. Mend that on its host, and restart its agent.".into()),
        ] {
            let holding = status.conditions.get(kind).filter(|it| it.holds());
            leads.extend(holding.map(|it| Lead::new(Troubled, kind, &about, &it.message).advise([advice])));
        }
        let reopen = format!("Open it again: drover node uncordon {name}");
        match &spec.drain {
            Some(drain) if !status.conditions.holds(Condition::DRAINED) => leads.extend(self.drain(name, drain)),
            Some(_) => {
                leads.push(Lead::new(Waiting, "Drained", &about, "is drained, and takes no work").advise([reopen]))
            }
            None if spec.unschedulable => leads
                .push(Lead::new(Waiting, "Cordoned", &about, "is cordoned, and takes no new work").advise([reopen])),
            None => {}
        }
        for (driver, state) in status.drivers.iter().filter(|(_, state)| !state.healthy) {
            let lead = Lead::new(
                Well,
                "DriverUnavailable",
                &about,
                format!("its driver {driver} does not work: {}", state.message),
            );
            leads
                .push(lead.advise(["Mend that on its host, or leave the driver out of its agent's --drivers.".into()]));
        }
        let is_closed = spec.unschedulable
            || spec.drain.is_some()
            || [Condition::EXHAUSTED, Condition::LAGGING, Condition::DISK_PRESSURE]
                .iter()
                .any(|it| status.conditions.holds(it));
        let state = match status.is_ready() {
            false => "is not ready",
            true if is_closed => "is ready, but takes no new work",
            true => "is ready, and takes work",
        };
        (format!("{about} {state}"), leads)
    }

    /// `None` if it is ready. Whoever may not ask about the node learns only that it is not.
    pub(super) fn absence_of(&self, name: &str) -> Option<Lead> {
        let (about, kind) = (format!("node/{name}"), Kind::of::<Node>());
        let Some(node) = self.cache.get(kind, "", name) else {
            return Some(
                Lead::new(Troubled, "NodeDeleted", &about, "has been deleted")
                    .advise(["Start its agent, or add another node.".into()]),
            );
        };
        let status: NodeStatus = serde_json::from_str(node.status()?).ok().filter(|it: &NodeStatus| !it.is_ready())?;
        let ready = status.conditions.get(Condition::READY).filter(|_| (self.may_ask)(kind, "", name));
        let text = ready.map(|it| format!("ceased to be ready {}: {}", self.when(it.last_transition_time), it.message));
        let advice = match ready.is_some_and(|it| it.reason == AGENT_STOPPED) {
            true => "Start its agent again. Its tasks have been left running.",
            false => {
                "See that its machine is up and reaches a server. There, SIGUSR1 has the agent write what it is waiting for."
            }
        };
        Some(
            Lead::new(Troubled, "NodeNotReady", &about, text.unwrap_or_else(|| "is not ready".into()))
                .advise([advice.into()]),
        )
    }

    fn drain(&self, name: &str, drain: &Drain) -> Vec<Lead> {
        let (about, kind) = (format!("node/{name}"), Kind::of::<Allocation>());
        let fields = Selector::fields(&format!("{NODE_FIELD}={name}"), kind).unwrap_or_default();
        let (mut left, _) = self.cache.list(&Filter { fields, ..Filter::of_kind(kind) });
        left.retain(|it| matches!(it.field(PHASE_FIELD), Some("Pending" | "Running")));
        let text = format!(
            "is draining; what is left of its {} allocations is stopped {}",
            left.len(),
            self.when(drain.ends_at())
        );
        let hurry = format!("Wait, or shorten that: drover node drain {name} --deadline 1m");
        let jobs: BTreeSet<_> =
            left.iter().filter_map(|it| Some((it.namespace(), it.label(names::JOB_LABEL)?))).collect();
        let jobs = jobs.into_iter().filter(|(namespace, job)| (self.may_ask)(Kind::of::<Job>(), namespace, job));
        let causes = jobs.filter_map(|(namespace, job)| self.cache.typed::<Job>(namespace, job)).filter_map(|job| {
            let about = format!("job/{}", name_of(&job.metadata));
            let is_finishing = job
                .spec
                .job_type
                .is_finite()
                .then(|| Lead::new(Waiting, "Draining", &about, "is batch work, which is left to finish"));
            is_finishing
                .or_else(|| self.job(&job, 1).1.into_iter().filter(|it| it.verdict != Well).max_by_key(|it| it.verdict))
        });
        let mut leads: Vec<Lead> = causes.take(MOST_JOBS).map(|lead| lead.explaining(&about, &text)).collect();
        leads.extend(leads.is_empty().then(|| Lead::new(Waiting, "Draining", &about, &text)));
        leads.into_iter().map(|lead| lead.advise([hurry.clone()])).collect()
    }
}

//! Follows statuses from a job, an allocation or a node to what holds it back. It only reads the cache.

mod advice;
mod allocation;
mod glance;
mod job;
mod limits;
mod node;

use std::sync::Arc;

use drover_schemas::names::JOB_LABEL;
use drover_schemas::selector::Selector;
use drover_schemas::why::{Diagnosis, Finding, Step, Verdict, command};
use drover_schemas::{Allocation, Duration, Kind, Time};

use crate::cache::{Cache, Filter, Object, PHASE_FIELD};

const MOST_FINDINGS: usize = 8;
/// Of each sort of a job's allocations, and of the volumes of one request.
const MOST_READ: usize = 200;

pub(crate) struct Inquiry<'a> {
    pub cache: &'a Cache,
    pub now: Time,
    /// Whether the asker may ask about another object, by its kind, namespace and name.
    pub may_ask: &'a (dyn Fn(&'static Kind, &str, &str) -> bool + Sync),
}

/// A finding, with how much it matters.
#[derive(Clone)]
struct Lead {
    verdict: Verdict,
    finding: Finding,
}

impl Lead {
    fn new(verdict: Verdict, reason: &str, about: &str, text: impl Into<String>) -> Self {
        Self { verdict, finding: Finding { reason: reason.into(), ..Finding::default() } }.then(about, text)
    }

    fn then(mut self, about: &str, text: impl Into<String>) -> Self {
        self.finding.chain.push(Step { about: about.into(), text: text.into() });
        self
    }

    /// Puts it forward as the cause of something else.
    fn explaining(mut self, about: &str, text: impl Into<String>) -> Self {
        self.finding.chain.insert(0, Step { about: about.into(), text: text.into() });
        self
    }

    fn advise(mut self, advice: impl IntoIterator<Item = String>) -> Self {
        self.finding.advice.extend(advice);
        self
    }
}

impl Inquiry<'_> {
    /// `None` if there is no such object.
    pub fn about(&self, kind: &Kind, namespace: &str, name: &str) -> Option<Diagnosis> {
        let (summary, mut leads) = match kind.name {
            "Job" => self.job(&self.cache.typed(namespace, name)?, 0),
            "Node" => self.node(&self.cache.typed("", name)?),
            _ => self.allocation(&self.cache.typed(namespace, name)?),
        };
        leads.extend(self.limits(kind, namespace, name));
        leads.sort_by_key(|lead| std::cmp::Reverse(lead.verdict));
        let verdict = leads.first().map(|lead| lead.verdict).unwrap_or_default();
        // What waits beside a trouble may well be waiting for it.
        for lead in leads.iter_mut().filter(|_| verdict == Verdict::Troubled) {
            lead.finding.advice.retain(|line| line != advice::NOTHING);
        }
        let findings = leads.into_iter().take(MOST_FINDINGS).map(|lead| lead.finding).collect();
        Some(Diagnosis { summary, verdict, findings })
    }

    /// The allocations that have the job's label, unparsed.
    fn allocations_of(&self, namespace: &str, job: &str) -> Vec<Arc<Object>> {
        let Ok(labels) = Selector::labels(&format!("{JOB_LABEL}={job}")) else { return Vec::new() };
        let filter = Filter { namespace: Some(namespace.into()), labels, ..Filter::of_kind(Kind::of::<Allocation>()) };
        self.cache.list(&filter).0
    }

    fn when(&self, time: Time) -> String {
        match (time.since(self.now), self.now.since(time)) {
            (Duration::ZERO, past) => format!("{} ago", past.rounded()),
            (ahead, _) => format!("in {}", ahead.max(Duration::seconds(1)).rounded()),
        }
    }
}

fn is_live(allocation: &Object) -> bool {
    matches!(allocation.field(PHASE_FIELD), Some("Pending" | "Running"))
}

fn name_of(metadata: &drover_schemas::ObjectMeta) -> &str {
    metadata.name.as_deref().unwrap_or_default()
}

fn home_of(metadata: &drover_schemas::ObjectMeta) -> &str {
    metadata.namespace.as_deref().unwrap_or_default()
}

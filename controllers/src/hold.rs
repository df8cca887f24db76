//! After a restore, nothing is placed, stopped or collected until the agents have said what they run and have finished.

use drover_schemas::protocol::{RESTORE_LEASE, Verb};
use drover_schemas::{Condition, Duration, Time};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use serde_json::json;

use crate::view::{Hold, JobKey};
use crate::{Now, Plan, View};

/// For the agents that joined after the snapshot, of which nothing else tells.
const SHORTEST: Duration = Duration::seconds(5);

impl Hold {
    /// `None` until a leader has started the clock.
    fn deadline(&self) -> Option<Time> {
        self.since.map(|since| since + self.duration)
    }
}

/// Starts the hold's clock, and ends it.
pub(crate) fn keep(view: &View, hold: &Hold, now: Now, plan: &mut Plan) {
    let Some((since, deadline)) = hold.since.zip(hold.deadline()) else {
        return plan.push(hold.handle.swap(Verb::Patch, json!({"spec": {"acquireTime": MicroTime(now.time.into())}})));
    };
    let has_heard_all = view.nodes.values().all(|node| !node.is_awaited);
    if plan.has_been_missed(if has_heard_all { deadline.min(since + SHORTEST) } else { deadline }, view, now) {
        plan.push(hold.handle.write(Verb::Delete, ()));
    }
}

/// Says on a job why nothing happens to it.
pub(crate) fn tell(view: &View, hold: &Hold, key: &JobKey, now: Now) -> Plan {
    let mut plan = Plan::default();
    let Some((job, deadline)) = view.job(key).zip(hold.deadline()) else { return plan };
    let message = format!(
        "the cluster has been restored, and waits for its agents until {deadline}; \
         to go on now, run: drover delete lease {RESTORE_LEASE} -n {}",
        hold.handle.namespace
    );
    let mut status = job.status.clone();
    status.conditions.set(Condition::HELD, true, "Restored", &message, now.time);
    if status != job.status {
        plan.push(job.handle.write(Verb::SetStatus, &status));
    }
    plan
}

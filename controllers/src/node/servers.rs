//! Records that a server is dead, and later removes its Lease.
//!
//! A leader can tell that a Lease has run out only by watching it for its whole duration, since clocks differ. So the
//! first leader to see that takes the list of silent nodes off the Lease, and no later one waits for that server's word.
//! A server that turns out to be alive writes its whole Lease again at its next renewal.

use drover_schemas::protocol::{SILENT_NODES_ANNOTATION, Verb};
use serde_json::json;

use crate::{Config, Now, Plan, View};

pub(crate) fn collect(view: &View, config: &Config, now: Now, plan: &mut Plan) {
    for server in view.servers.values() {
        if server.expires > now.instant {
            plan.wake_in(server.expires - now.instant);
        } else {
            let patch = json!({"metadata": {"annotations": {SILENT_NODES_ANNOTATION: null}}});
            plan.offer(|| server.handle.swap(Verb::Patch, patch));
        }
    }
    for (lease, renewed) in view.dead_servers.values().filter(|(lease, _)| !lease.deleting) {
        if plan.has_passed(*renewed + config.gc_after, now) {
            plan.tidy(|| lease.swap(Verb::Delete, ()));
        }
    }
}

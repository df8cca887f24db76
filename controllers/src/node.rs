//! Marks a node not ready once no server hears it. Only its agent makes it ready again.

use drover_schemas::Condition;
use drover_schemas::protocol::Verb;

use crate::view::ServerRecord;
use crate::{Now, Plan, View};

pub(crate) fn plan(view: &View, now: Now) -> Plan {
    let mut plan = Plan::default();
    let servers: Vec<&ServerRecord> = view.servers.values().filter(|server| server.expires > now.instant).collect();
    servers.iter().for_each(|server| plan.wake_in(server.expires - now.instant));
    for (name, session) in servers.first().into_iter().flat_map(|server| &server.silent) {
        let unheard = servers.iter().all(|server| server.silent.get(name) == Some(session));
        let node =
            view.nodes.get(name).filter(|node| unheard && node.status.session == *session && node.status.is_ready());
        let Some(node) = node else { continue };
        plan.offer(|| {
            let mut status = node.status.clone();
            status.conditions.set(Condition::READY, false, "Silent", "no server hears its agent", now.time);
            node.handle.swap(Verb::SetStatus, status)
        });
    }
    plan
}

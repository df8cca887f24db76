//! Quotas: whether a namespace has room for one more allocation, and what it has in use.

use drover_schemas::protocol::Verb;
use drover_schemas::{Amounts, Count, Cpu, Memory, QuotaStatus, Resources};

use crate::view::{QuotaRecord, Spent, Usages};
use crate::{Plan, View};

/// Why the namespace cannot have one more allocation that needs this much, if it cannot.
pub(crate) fn refusal(view: &View, booked: &Usages, namespace: &str, needs: Resources) -> Option<String> {
    refusal_beside(view, namespace, view.usages.spent(namespace).plus(booked.spent(namespace)), needs)
}

/// Whether there would be no room for one that needs `first`, beside this one.
pub(crate) fn crowds_out(view: &View, booked: &Usages, namespace: &str, needs: Resources, first: Resources) -> bool {
    let spent = view.usages.spent(namespace).plus(booked.spent(namespace)).plus(Spent::by_one(needs));
    refusal_beside(view, namespace, spent, first).is_some()
}

/// Whether there is room for it once the namespace's batch work has ended.
pub(crate) fn allows_in_time(view: &View, booked: &Usages, namespace: &str, needs: Resources) -> bool {
    let lasting = view.usages.spent_lastingly(namespace).plus(booked.spent_lastingly(namespace));
    refusal_beside(view, namespace, lasting, needs).is_none()
}

fn refusal_beside(view: &View, namespace: &str, spent: Spent, needs: Resources) -> Option<String> {
    let (mut quotas, Spent { millicores, bytes, count }) = (view.quotas.get(namespace)?.values(), spent);
    quotas.find_map(|QuotaRecord { handle, hard, .. }| {
        let cpu = hard.cpu.filter(|it| millicores.saturating_add(needs.cpu.0) > it.0);
        let memory = hard.memory.filter(|it| bytes.saturating_add(needs.memory.0) > it.0);
        let limit = (cpu.map(|limit| format!("{limit} of cpu in all, which leaves no room for {} more", needs.cpu)))
            .or_else(|| {
                memory.map(|limit| format!("{limit} of memory in all, which leaves no room for {} more", needs.memory))
            })
            .or_else(|| hard.pods.filter(|it| count >= it.0).map(|limit| format!("{limit} allocations")))?;
        Some(format!("the quota {} of the namespace allows {limit}", handle.name))
    })
}

pub(crate) fn report(view: &View, uid: &str, plan: &mut Plan) {
    let quota = view.ownership.get(uid).and_then(|object| view.quotas.get(&object.namespace)?.get(&object.name));
    let Some(QuotaRecord { handle, hard, status }) = quota.filter(|quota| *quota.handle.uid == *uid) else { return };
    let Spent { millicores, bytes, count } = view.usages.spent(&handle.namespace);
    let used = Amounts {
        cpu: hard.cpu.and(Some(Cpu(millicores))),
        memory: hard.memory.and(Some(Memory(bytes).as_quantity())),
        pods: hard.pods.and(Some(Count(count))),
    };
    let present = QuotaStatus { hard: *hard, used };
    if present != *status {
        plan.push(handle.write(Verb::SetStatus, present));
    }
}

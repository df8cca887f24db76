//! What must come to pass, given time without faults.

use drover_schemas::{Allocation, AllocationPhase, AllocationSpec, Condition, Job, JobPhase, Node, Time};

use super::chronicle::{Stage, name, slot};
use super::safety::fit;
use super::{Chronicle, End, Object, Run, fairness, require, restarts};

/// How long a deadline may be overdue while nothing is wrong. After a fault an agent first has to find its way back.
const OVERDUE_FOR: u64 = 20_000;
/// How long a cluster must have written and started nothing to count as at rest.
pub const QUIET_FOR: u64 = 6000;

pub fn no_silent_wait(chronicle: &Chronicle) -> Result<(), String> {
    for life in chronicle.lives().values() {
        let ends = life.iter().skip(1).map(|next| next.at).chain([chronicle.ended_at]);
        for (stage, end) in
            life.iter().zip(ends).filter(|(stage, _)| stage.exists && stage.it.status.phase == AllocationPhase::Pending)
        {
            let status = &stage.it.status;
            let deadline = status.deadline.filter(|_| !status.reason.is_empty());
            let deadline = deadline
                .ok_or_else(|| format!("{} waits without a reason and a deadline: {status:?}", name(stage.it)))?;
            let due = deadline.since(Time::default()).as_millis() + 2 * chronicle.skew;
            let overdue = chronicle.calm_within(due.max(stage.at), end);
            require!(
                overdue <= OVERDUE_FOR,
                "{} waits {overdue} ms past its deadline, for {}",
                name(stage.it),
                status.reason
            );
        }
    }
    for change in &chronicle.changes {
        let Object::Job(job) = &change.object else { continue };
        let is_silent = job
            .status
            .groups
            .iter()
            .any(|group| group.unplaced > 0 && (group.reason.is_empty() || group.message.is_empty()));
        require!(!is_silent, "job {:?} has unplaced slots and does not say why", job.metadata.name);
    }
    fairness::each_gets_its_turn(chronicle)
}

pub fn the_agent_starts(chronicle: &Chronicle) -> Result<(), String> {
    chronicle.failed_starts.first().cloned().map_or(Ok(()), Err)
}

pub fn convergence(chronicle: &Chronicle) -> Result<(), String> {
    restarts::are_few(chronicle)?;
    require!(!chronicle.was_cut_short, "it goes round in circles");
    let (nodes, allocations) = (chronicle.last_nodes(), chronicle.last_allocations());
    if let Some(node) =
        nodes.iter().find(|node| !node.status.is_ready() || node.status.conditions.holds(Condition::LAGGING))
    {
        return Err(format!("node {:?} is not ready, or lags", node.metadata.name));
    }
    let going = chronicle.runs.iter().filter(|run| run.end == End::Going);
    let mut going: Vec<(&str, &str)> = going.map(|run| (&*run.allocation, &*run.task)).collect();
    let mut live: Vec<(&str, &str)> = Vec::new();
    for it in allocations.iter().filter(|it| !it.status.phase.is_final()) {
        let is_batch = it.spec.job_type.is_finite();
        let lasting = it.spec.group.tasks.iter().filter(|task| is_batch || !task.is_finite(it.spec.job_type));
        live.extend(lasting.map(|task| (name(it), &*task.name)));
    }
    going.sort_unstable();
    live.sort_unstable();
    let odd = going.iter().find(|it| !live.contains(it)).or(live.iter().find(|it| !going.contains(it)));
    require!(going == live, "the processes that run and the allocations that are live differ in {odd:?}");
    let (jobs, lives) = (chronicle.last_jobs(), chronicle.lives());
    for it in &allocations {
        require!(
            jobs.iter().any(|job| job.metadata.uid.as_deref() == Some(slot(it).0)),
            "{} has outlived its job",
            name(it)
        );
    }
    let runs = chronicle.runs_by_slot(&lives);
    for Job { metadata, spec, status, .. } in jobs.into_iter().filter(|job| !job.spec.is_launcher()) {
        let (title, uid) = (metadata.name.as_deref().unwrap_or_default(), metadata.uid.as_deref().unwrap_or_default());
        require!(Some(status.observed_generation) == metadata.generation, "job {title} has not been looked at");
        for group in &spec.groups {
            let is_own = |slot: &super::chronicle::Slot<'_>| (slot.0, slot.1) == (uid, &*group.name);
            let others = allocations.iter().filter(|it| !is_own(&slot(it)) && !it.status.phase.is_final());
            let own =
                Allocation::new(Default::default(), AllocationSpec { group: group.clone(), ..Default::default() });
            let has_room = |node: &&&Node| {
                let tenants = others.clone().filter(|it| Some(&it.spec.node_name) == node.metadata.name.as_ref());
                fit(tenants.copied().chain([&own]), &node.status.capacity)
            };
            let wanted = if spec.job_type.is_per_node() {
                nodes.iter().filter(has_room).count()
            } else {
                group.count() as usize
            };
            if spec.job_type.is_finite() {
                let is_done = |runs: &[(&Run, &[Stage<'_>])]| {
                    let mut main_tasks = group.tasks.iter().filter(|task| task.lifecycle.is_none());
                    main_tasks
                        .all(|task| runs.iter().any(|(run, _)| run.task == task.name && run.end == End::Succeeded))
                };
                let succeeded = runs.iter().filter(|(slot, runs)| is_own(slot) && is_done(runs)).count();
                let is_over =
                    status.phase == JobPhase::Failed || (status.phase == JobPhase::Complete && succeeded == wanted);
                require!(
                    is_over,
                    "job {title} is {:?}, and {succeeded} of its {wanted} slots have succeeded",
                    status.phase
                );
                continue;
            }
            // A rollout that the faults have made fail leaves an earlier version running, and the job says so.
            let hash = (!status.conditions.holds(Condition::FAILED)).then(|| spec.template(group).process_hash());
            let own: Vec<_> =
                allocations.iter().filter(|it| is_own(&slot(it)) && !it.status.phase.is_final()).collect();
            let arrived = own.iter().filter(|it| {
                it.status.healthy == Some(true)
                    && hash.as_ref().is_none_or(|hash| *hash == it.spec.group.process_hash())
            });
            let counts = [own.len(), arrived.count()];
            require!(
                counts == [wanted; 2],
                "job {title} wants {wanted}, and has {counts:?} live and arrived: {:?}",
                status.groups
            );
        }
    }
    let last_start = chronicle.runs.iter().map(|run| run.began).max();
    let busy_until = chronicle.changes.last().map(|change| change.at).max(last_start).unwrap_or(0);
    let quiet = chronicle.ended_at.saturating_sub(busy_until);
    require!(quiet >= QUIET_FOR, "it has been at rest for only {quiet} ms");
    restarts::have_left_all_current(chronicle)
}

//! Keeps an instance's place in its Services while Drover restarts it in place.
//!
//! A task that lists its peers is restarted when the list changes. If that restart took it off the list, the peers
//! would be restarted in turn, without end. So an instance that was healthy is reported as `restarting`, and one that
//! was not stays unhealthy. That ends when its checks pass again, when a task fails, or when the checks are overdue.

use std::collections::BTreeMap;

use drover_schemas::{AllocationSpec, Duration, InstanceStatus, Time};
use serde::{Deserialize, Serialize};

use super::task::StopCause;
use super::{Input, Machine, World};

/// After a restart, checks have this long to pass, and twice the time that they took before.
const LEAST_PATIENCE: Duration = Duration::seconds(10);

/// By the name of the service. It is empty in a group that no template restarts.
pub(super) type Membership = BTreeMap<String, Member>;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Member {
    Healthy { patience: Duration },
    Restarting { patience: Duration },
    Unhealthy,
}

impl Machine {
    /// Before the input is taken, since the end of a run takes the cause of its stop with it.
    pub(super) fn end_membership_on_exit(&mut self, input: &Input, spec: &AllocationSpec) {
        let Input::Ended { task: name, run, .. } = input else { return };
        let is_unasked = self.pairs(spec).any(|(machine, task)| {
            (task.name == *name && machine.is_in_run(*run) && !task.is_finite(spec.job_type))
                && machine.stopping() != Some(StopCause::Restart)
        });
        if is_unasked {
            self.membership.clear();
        }
    }

    pub(super) fn follow_membership(&mut self, World { spec, now, .. }: World<'_>) {
        let before = std::mem::take(&mut self.membership);
        let has_failed = self.tasks.iter().any(|task| task.stopping().is_some_and(|it| it != StopCause::Restart));
        if self.ending.is_some() || has_failed || spec.group.restarting_templates().next().is_none() {
            return;
        }
        let (instances, up_since) = (self.instances(spec), self.up_since(spec));
        for service in &spec.group.services {
            let is_healthy = instances.iter().find(|it| it.name == service.name).map(|it| it.healthy);
            let member = match (is_healthy, before.get(&service.name).copied()) {
                (Some(true), _) => Member::Healthy { patience: self.patience(&service.name, spec) },
                // A check may well fail at first, while the task starts up.
                (None, Some(Member::Healthy { patience })) | (_, Some(Member::Restarting { patience }))
                    if up_since.is_none_or(|since| now < since + patience) =>
                {
                    Member::Restarting { patience }
                }
                (Some(false), _) | (None, Some(Member::Unhealthy)) => Member::Unhealthy,
                (None, _) => continue,
            };
            self.membership.insert(service.name.clone(), member);
        }
    }

    /// What is reported of its services.
    pub(super) fn listed_instances(&self, spec: &AllocationSpec) -> Vec<InstanceStatus> {
        if self.membership.is_empty() {
            return self.instances(spec);
        }
        let listed = self.membership.iter().map(|(name, member)| InstanceStatus {
            name: name.clone(),
            healthy: matches!(member, Member::Healthy { .. }),
            restarting: matches!(member, Member::Restarting { .. }),
            ..InstanceStatus::default()
        });
        listed.collect()
    }

    /// When the checks of an instance that is restarting are next overdue.
    pub(super) fn membership_ends_at(&self, spec: &AllocationSpec) -> Option<Time> {
        let patience = self.membership.values().filter_map(|member| match member {
            Member::Restarting { patience } => Some(*patience),
            Member::Healthy { .. } | Member::Unhealthy => None,
        });
        let shortest = patience.min()?;
        Some(self.up_since(spec)? + shortest)
    }

    /// Since when all of its lasting tasks have run.
    fn up_since(&self, spec: &AllocationSpec) -> Option<Time> {
        let lasting = self.pairs(spec).filter(|(_, task)| !task.is_finite(spec.job_type));
        let starts: Option<Vec<Time>> = lasting.map(|(it, _)| it.steady_run().and(it.running_since())).collect();
        starts?.into_iter().max()
    }

    /// It follows the last start, so a task that starts slowly is given up for down at most a few times.
    fn patience(&self, service: &str, spec: &AllocationSpec) -> Duration {
        let own = self.checks.results.iter().filter(|check| check.name.split('/').next() == Some(service));
        let passed = own.map(|check| check.since).max().zip(self.up_since(spec));
        let took = passed.map_or(0, |(passed, started)| passed.since(started).as_millis());
        let patience = Duration::millis(took.saturating_mul(2).saturating_add(LEAST_PATIENCE.as_millis()));
        patience.min(spec.group.update.healthy_deadline())
    }
}

#[cfg(test)]
mod tests {
    use drover_schemas::JobType;
    use serde_json::json;

    use super::*;
    use crate::driver::{Exit, ExitStatus, Outcome, Progress};
    use crate::lifecycle::{Finding, Verdict};

    /// A service with one check, of a task that a template restarts.
    struct Peer {
        spec: AllocationSpec,
        machine: Machine,
        now: Time,
    }

    impl Peer {
        /// Its check has given its first verdict 3 s after its start.
        fn listed(is_passing: bool) -> Self {
            let templates = [json!({"data": "", "destination": "local/peers"})];
            let task = json!({"name": "main", "driver": "raw_exec", "config": {}, "templates": templates});
            let services = [json!({"name": "s", "checks": [{"name": "c", "type": "script", "command": "test"}]})];
            let group = serde_json::from_value(json!({"name": "g", "tasks": [task], "services": services})).unwrap();
            let (spec, now) =
                (AllocationSpec { job_type: JobType::Service, group, ..Default::default() }, Time::default());
            let mut peer =
                Self { machine: Machine::new(World { spec: &spec, boot: "", now, shortage: None }), spec, now };
            peer.step(Input::Acknowledged).step(Input::Prepared(Ok(()))).start().wait("3s").check(is_passing);
            peer
        }

        fn step(&mut self, input: Input) -> &mut Self {
            self.machine.step(input, World { spec: &self.spec, boot: "", now: self.now, shortage: None });
            self
        }

        /// Ticks only when the machine has asked to be woken.
        fn wait(&mut self, span: &str) -> &mut Self {
            let end = self.now + span.parse().unwrap();
            while let Some(wake) =
                self.machine.next_wake(World { spec: &self.spec, boot: "", now: self.now, shortage: None })
                && wake <= end
            {
                self.now = wake;
                self.step(Input::Tick);
            }
            self.now = end;
            self
        }

        fn run(&self) -> u32 {
            self.machine.runs(&self.spec).next().unwrap().number
        }

        fn start(&mut self) -> &mut Self {
            let progress = Progress::Started { pid: 7, at: self.now };
            self.step(Input::Progress { task: "main".into(), run: self.run(), progress })
        }

        fn exit(&mut self) -> &mut Self {
            let exit = Exit { status: ExitStatus::Code(1), stopped: false, at: self.now, out_of_memory: false };
            self.step(Input::Ended { task: "main".into(), run: self.run(), outcome: Outcome::Exited(exit) })
        }

        fn ask_to_restart(&mut self) -> &mut Self {
            self.spec.restart_requests += 1;
            self.step(Input::Tick).step(Input::Parted)
        }

        fn check(&mut self, is_passing: bool) -> &mut Self {
            let verdict =
                if is_passing { Verdict::Passing } else { Verdict::Failing { message: "no".into(), restarts: None } };
            let epoch = self.machine.check_epoch().unwrap().clone();
            self.step(Input::Checked(Finding { epoch, check: "s/c".into(), verdict }))
        }

        fn state(&self) -> &'static str {
            match self.machine.status(&self.spec).services.first() {
                None => "unlisted",
                Some(it) if it.healthy => "healthy",
                Some(it) if it.restarting => "restarting",
                Some(_) => "unhealthy",
            }
        }
    }

    #[test]
    fn an_instance_keeps_its_place_through_a_restart_and_a_slow_start() {
        let mut peer = Peer::listed(true);
        assert_eq!(peer.ask_to_restart().state(), "restarting");
        assert_eq!(peer.exit().wait("1m").start().wait("10s").check(false).state(), "restarting");
        assert_eq!(peer.wait("5s").check(true).state(), "healthy");
        assert_eq!(peer.check(false).state(), "unhealthy");
        assert_eq!(Peer::listed(false).ask_to_restart().exit().start().state(), "unhealthy");
    }

    #[test]
    fn an_instance_that_is_really_down_loses_its_place() {
        assert_eq!(Peer::listed(true).exit().state(), "unlisted");
        assert_eq!(Peer::listed(true).ask_to_restart().exit().start().exit().state(), "unlisted");
        assert_eq!(Peer::listed(true).ask_to_restart().step(Input::Stop("told".into())).state(), "unlisted");
        let mut peer = Peer::listed(true);
        assert_eq!(peer.ask_to_restart().exit().start().check(false).wait("15999ms").state(), "restarting");
        assert_eq!(peer.wait("1ms").state(), "unhealthy");
    }
}

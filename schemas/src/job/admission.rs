//! The rules of a job as a whole, and what it takes over from the stored one.

use super::rules::{check_meta, check_names, check_wishes};
use crate::resource::Rules;
use crate::{DistinctProperty, FieldPath, Group, Job, JobSpec, PayloadRule, Problem, SchedulerAlgorithm, Time, names};

/// Leaves room for what the names of launched jobs add.
pub const LONGEST_LAUNCHER_NAME: usize = 50;

impl Rules for Job {
    fn admit(&mut self, stored: Option<&Self>, _: Time, problems: &mut Vec<Problem>) {
        let (path, spec) = (FieldPath::of("spec"), &mut self.spec);
        if let Some(Self { spec: stored, .. }) = stored {
            spec.check_change(stored, &path, problems);
        }
        spec.inherit(stored.map(|stored| &stored.spec));
        spec.check_launching(self.metadata.name.as_deref().unwrap_or_default(), &path, problems);
        if !spec.check_patterns(stored.map(|stored| &stored.spec), &path, problems) {
            return;
        }
        check_wishes(&spec.constraints, &spec.affinities, &spec.spreads, &path, problems);
        DistinctProperty::check_all(&spec.distinct_properties, &path, problems);
        check_meta(&spec.meta, &path, problems);
        if let Some(Err(cause)) = spec.node_pool.as_deref().map(names::label_value) {
            problems.push(path.field("nodePool").problem(cause));
        }
        if spec.job_type.is_per_node() {
            spec.check_per_node(&path, problems);
        }
        let groups = path.field("groups");
        check_names(spec.groups.iter().map(|group| &*group.name), names::short_name, "group", &groups, problems);
        for (index, group) in spec.groups.iter().enumerate() {
            spec.check_member(group, &groups.item(index), problems);
            let as_carried = spec.compatibility.map(|it| Group { compatibility: Some(it), ..group.clone() });
            as_carried.as_ref().unwrap_or(group).check(spec.job_type, &groups.item(index), problems);
        }
    }
}

impl JobSpec {
    fn check_change(&self, stored: &Self, path: &FieldPath, problems: &mut Vec<Problem>) {
        let cure = "delete the job and create it again";
        if stored.job_type != self.job_type {
            problems.push(path.field("type").problem(format!("cannot be changed; {cure}")));
        }
        for (field, before, after) in [
            ("periodic", stored.periodic.is_some(), self.periodic.is_some()),
            ("parameterized", stored.parameterized.is_some(), self.parameterized.is_some()),
        ] {
            problems.extend(
                (before != after).then(|| path.field(field).problem(format!("cannot be added or removed; {cure}"))),
            );
        }
    }

    fn inherit(&mut self, stored: Option<&Self>) {
        // Or else a manifest without it would restart the job once more.
        let restarted_at = self.restarted_at.or(stored.and_then(|stored| stored.restarted_at));
        self.restarted_at = restarted_at.filter(|time| *time != Time::default());
        for group in &mut self.groups {
            let live = stored.and_then(|stored| stored.groups.iter().find(|live| live.name == group.name));
            group.count = match self.job_type.is_per_node() {
                true => group.count.filter(|count| *count != 1),
                false => group.count.or(live.map(Group::count)).or(Some(1)),
            };
        }
    }

    fn check_launching(&self, name: &str, path: &FieldPath, problems: &mut Vec<Problem>) {
        for (index, other) in self.after.iter().enumerate() {
            let outcome =
                if other == name { Err("a job cannot wait for itself".into()) } else { names::short_name(other) };
            problems.extend(outcome.err().map(|cause| path.field("after").item(index).problem(cause)));
        }
        self.periodic.iter().for_each(|periodic| periodic.check(problems));
        self.parameterized.iter().for_each(|parameterized| parameterized.check(problems));
        self.dispatch.iter().for_each(|dispatch| dispatch.check(&path.field("dispatch"), problems));
        if !self.is_launcher() {
            return;
        }
        let field = path.field(if self.periodic.is_some() { "periodic" } else { "parameterized" });
        let mut refuse =
            |broken: bool, path: &FieldPath, cause: &str| problems.extend(broken.then(|| path.problem(cause)));
        refuse(!self.job_type.is_finite(), &field, "only a job of type batch or sysbatch can have it");
        refuse(self.periodic.is_some() && self.parameterized.is_some(), &field, "the job cannot also be parameterized");
        let needs_payload = self.parameterized.as_ref().is_some_and(|it| it.payload == PayloadRule::Required);
        refuse(needs_payload && !self.delivers_payload(), &field.field("payload"), super::dispatch::NO_RECEIVER);
        refuse(self.dispatch.is_some(), &path.field("dispatch"), "only a job that runs itself can have it");
        refuse(
            self.restarted_at.is_some(),
            &path.field("restartedAt"),
            "this job only launches others; restart one of those",
        );
        let too_long = format!("a job that launches others can have up to {LONGEST_LAUNCHER_NAME} characters");
        refuse(name.len() > LONGEST_LAUNCHER_NAME, &FieldPath::of("metadata.name"), &too_long);
    }

    fn check_per_node(&self, path: &FieldPath, problems: &mut Vec<Problem>) {
        let own = [
            ("affinities", !self.affinities.is_empty()),
            ("spreads", !self.spreads.is_empty()),
            ("distinctHosts", self.distinct_hosts),
            ("distinctProperties", !self.distinct_properties.is_empty()),
        ];
        let of_groups = self.groups.iter().enumerate().flat_map(|(index, group)| {
            let fields = [
                ("count", group.count.is_some()),
                ("affinities", !group.affinities.is_empty()),
                ("spreads", !group.spreads.is_empty()),
                ("distinctProperties", !group.distinct_properties.is_empty()),
                ("schedulerAlgorithm", group.scheduler_algorithm != SchedulerAlgorithm::default()),
            ];
            fields.map(|(field, is_set)| (path.field("groups").item(index).field(field), is_set))
        });
        let fields = own.map(|(field, is_set)| (path.field(field), is_set)).into_iter().chain(of_groups);
        let cause = "a system or sysbatch job runs each group once on every node that satisfies its constraints";
        problems.extend(fields.filter(|(_, is_set)| *is_set).map(|(path, _)| path.problem(cause)));
    }

    /// What a group must agree on with the rest of the job.
    fn check_member(&self, group: &Group, path: &FieldPath, problems: &mut Vec<Problem>) {
        let mut refuse =
            |broken: bool, path: FieldPath, cause: &str| problems.extend(broken.then(|| path.problem(cause)));
        refuse(group.restarted_at.is_some(), path.field("restartedAt"), "set spec.restartedAt instead");
        refuse(group.dispatch.is_some(), path.field("dispatch"), "set spec.dispatch instead");
        refuse(group.compatibility.is_some(), path.field("compatibility"), "set spec.compatibility instead");
        refuse(group.node_pool.is_some(), path.field("nodePool"), "set spec.nodePool instead");
        // An allocation carries the job's and the group's together.
        refuse(
            group.affinities.len() + self.affinities.len() > 100,
            path.field("affinities"),
            "with the job's there are over 100",
        );
        refuse(
            group.distinct_properties.len() + self.distinct_properties.len() > 20,
            path.field("distinctProperties"),
            "with the job's there are over 20",
        );
        refuse(
            group.spreads.len() + self.spreads.len() > 20,
            path.field("spreads"),
            "with the job's there are over 20",
        );
        refuse(
            group.update.canary > 0
                && !group.update.auto_promote
                && self.groups.iter().any(|it| it.update.auto_promote),
            path.field("update").field("autoPromote"),
            "a version is promoted as a whole, so set it in every group with canaries or in none",
        );
        let takes_payload = self.parameterized.as_ref().is_some_and(|it| it.payload != PayloadRule::Forbidden);
        for (index, task) in group.tasks.iter().enumerate() {
            refuse(
                task.dispatch_payload.is_some() && !takes_payload && self.dispatch.is_none(),
                path.field("tasks").item(index).field("dispatchPayload"),
                "only a parameterized job that takes a payload can have it",
            );
        }
    }
}

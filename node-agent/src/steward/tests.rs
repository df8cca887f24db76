use drover_schemas::{AllocationSpec, JobType, TaskState};
use serde_json::{Value, json};

use super::*;

/// An allocation with a `startDeadline` of 20 s, as the server has it, and its steward.
struct Story {
    seen: Allocation,
    steward: Steward,
    origin: Instant,
    seconds: u64,
    is_disk_full: bool,
    contact: Contact,
}

impl Story {
    fn new(job_type: JobType) -> Self {
        let task = json!({"name": "main", "driver": "raw_exec", "config": {"command": "run"}});
        let group = json!({"name": "g", "startDeadline": "20s", "disconnect": {"replace": false}, "tasks": [task]});
        let spec = AllocationSpec { job_type, group: serde_json::from_value(group).unwrap(), ..Default::default() };
        let (mut seen, origin) = (Allocation::new(ObjectMeta::default(), spec), Instant::now());
        seen.status.deadline = Some(Time::default() + drover_schemas::ACKNOWLEDGE_WITHIN);
        let steward = Steward::assigned(&seen, None, "boot", Time::default(), origin).unwrap();
        Self { seen, steward, origin, seconds: 0, is_disk_full: false, contact: Contact::default() }
    }

    /// Its task is to be launched, and nothing has been heard of it.
    fn launching(job_type: JobType) -> Self {
        let mut story = Self::new(job_type);
        story.seen.status.acknowledged = true;
        story.turn(0, [Input::Prepared(Ok(()))]);
        story
    }

    fn at(&self) -> Situation<'static> {
        Situation {
            assigned: Assignment::Present(Arc::new(self.seen.clone())),
            mode: Mode::Working,
            boot: "boot",
            contact: self.contact,
            shortage: None,
            time: Time::default() + drover_schemas::Duration::seconds(self.seconds),
            instant: self.origin + Duration::from_secs(self.seconds),
        }
    }

    fn turn(&mut self, seconds: u64, results: impl Into<Vec<Input>>) -> &mut Self {
        self.seconds = seconds;
        self.steward.take_in(&self.at(), results.into());
        let record = self.steward.record().clone();
        self.steward.note_save(if self.is_disk_full { Err("the disk is full".into()) } else { Ok(record) });
        self
    }

    /// Heartbeats are answered every 2 s, from and until those seconds.
    fn beat(&mut self, from: u64, until: u64) -> &mut Self {
        for seconds in (from..=until).step_by(2) {
            self.seconds = seconds;
            self.contact.hear(self.at().moment(), self.at().moment(), true);
        }
        self.turn(until, [])
    }

    /// Whether a write is sent that holds only for the version seen. The server answers with `code`.
    fn asks_for_confirmation(&mut self, code: u16) -> bool {
        let write = self.steward.report(&mut self.steward.status(), &self.at());
        self.steward.answered(Some(&WriteResult { code, ..WriteResult::default() }));
        self.turn(self.seconds, []);
        write.is_some_and(|write| write.resource_version.is_some())
    }

    /// The status that is sent, which the server takes.
    fn report(&mut self) -> Value {
        let write = self.steward.report(&mut self.steward.status(), &self.at()).unwrap();
        self.steward.answered(Some(&WriteResult { code: 200, ..WriteResult::default() }));
        serde_json::from_str(write.body.get()).unwrap()
    }

    /// For each run, whether it may be launched and whether it is to go on.
    fn runs(&self) -> Vec<(bool, bool)> {
        let runs = self.steward.runs(&self.at(), |_| false);
        runs.iter().map(|run| (run.launch_in.is_some(), run.order == Order::Run)).collect()
    }
}

fn started() -> Input {
    Input::Progress { task: "main".into(), run: 1, progress: Progress::Started { pid: 7, at: Time::default() } }
}

#[test]
fn nothing_is_acknowledged_before_it_is_recorded() {
    let mut story = Story { is_disk_full: true, ..Story::new(JobType::Batch) };
    let held = story.turn(1, []).report();
    assert!(held["acknowledged"] != true && held["reason"] == "RecordingState", "{held}");
    assert_eq!(held["deadline"], json!(story.seen.status.deadline));
    story.is_disk_full = false;
    assert_eq!(story.turn(2, []).report()["acknowledged"], true);
}

#[test]
fn a_task_that_was_launched_is_adopted_where_nothing_may_be_launched() {
    for (is_disk_full, phase) in [(true, AllocationPhase::Pending), (false, AllocationPhase::Lost)] {
        let mut story = Story { is_disk_full, ..Story::launching(JobType::Service) };
        story.seen.status.phase = phase;
        let record = story.steward.record().clone();
        for (found, expected) in [(Vec::new(), Vec::new()), (record.launches(), vec![(false, true)])] {
            story.steward = Steward::restored(record.clone(), found, Time::default(), story.origin);
            assert_eq!(story.turn(1, []).runs(), expected);
        }
    }
}

#[test]
fn a_start_is_not_late_for_its_agents_having_heard_of_it_late() {
    assert_eq!(Story::launching(JobType::Service).turn(20, [started()]).runs(), [(false, true)]);
    let mut frozen = Story::launching(JobType::Service);
    assert_eq!(frozen.turn(60, []).turn(61, [started()]).runs(), [(false, true)]);

    assert_eq!(Story::launching(JobType::Service).turn(20, []).runs(), [(true, false)]);
    let mut always_late = Story::launching(JobType::Service);
    assert_eq!(always_late.turn(60, []).turn(120, []).runs(), [(true, false)]);
}

#[test]
fn batch_work_of_unknown_outcome_does_not_pass_for_stopped() {
    let mut story = Story::launching(JobType::Batch);
    story.seen.spec.desired = Desired::Stop;
    let ended = Input::Ended { task: "main".into(), run: 1, outcome: Outcome::Unknown("its files are gone".into()) };
    let status = story.turn(1, [ended]).steward.status();
    assert_eq!((status.phase, &*status.reason), (AllocationPhase::Failed, reason::OUTCOME_UNKNOWN));
    assert_eq!(status.tasks[0].state, TaskState::Failed);
}

#[test]
fn batch_work_waits_for_a_confirmation_after_its_agent_starts() {
    for (job_type, launches) in [(JobType::Batch, 0), (JobType::Service, 1)] {
        let mut story = Story::launching(job_type);
        let record = story.turn(1, []).steward.record().clone();
        story.steward = Steward::restored(record, Vec::new(), Time::default(), story.origin);
        assert_eq!(story.beat(1, 9).runs().len(), launches, "the list may be from before it was given up");
        assert_eq!((story.asks_for_confirmation(200), story.runs().len()), (launches == 0, 1));
    }
}

/// Its task has failed at second 1, and is due again `delay` later.
fn backing_off(delay: &str) -> Story {
    let mut story = Story::launching(JobType::Batch);
    story.seen.spec.group.restart.delay = Some(delay.parse().unwrap());
    assert!(story.beat(0, 0).asks_for_confirmation(200));
    let exit = Exit { status: ExitStatus::Code(1), stopped: false, at: Time::default(), out_of_memory: false };
    story.turn(1, [started(), Input::Ended { task: "main".into(), run: 1, outcome: Outcome::Exited(exit) }]);
    story
}

#[test]
fn batch_work_needs_no_server_for_as_long_as_it_cannot_have_been_lost() {
    assert_eq!(backing_off("1h").beat(2, 3602).runs(), [(true, true)]);
    assert_eq!(backing_off("5m").turn(309, []).runs(), [(true, true)]);
    assert_eq!(backing_off("5m").turn(310, []).runs(), []);
}

#[test]
fn after_a_silence_batch_work_waits_with_its_reason_until_a_server_confirms_it() {
    let mut story = backing_off("10m");
    for seconds in (601..3600).step_by(7) {
        let status = story.turn(seconds, []).steward.status();
        assert!(status.reason == reason::AWAITING_SERVER && status.deadline > Some(story.at().time), "{status:?}");
    }
    assert!(!story.asks_for_confirmation(200), "a write proves nothing while the node may be marked as down");
    assert_eq!(story.beat(3600, 3602).runs(), [], "heartbeats say nothing about the allocation");
    assert!(story.asks_for_confirmation(409) && story.runs().is_empty());
    assert!(!story.asks_for_confirmation(200), "the watch has news to bring first");

    (story.seen.metadata.resource_version, story.seen.status.phase) = (Some("7".into()), AllocationPhase::Lost);
    assert!(!story.turn(3603, []).asks_for_confirmation(200) && story.runs().is_empty());
    (story.seen.metadata.resource_version, story.seen.status.phase) = (Some("9".into()), AllocationPhase::Pending);
    assert!(story.turn(3604, []).asks_for_confirmation(200));
    assert_eq!((story.runs(), &*story.steward.status().reason), (vec![(true, true)], "Launching"));
}

#[test]
fn neither_an_answer_from_before_a_freeze_nor_a_suspended_clock_passes_for_contact() {
    let mut story = backing_off("10m");
    let (sent, thawed) = (story.at().moment(), story.turn(601, []).at().moment());
    let confirmation = Confirmation { at: story.origin, lost_after: Duration::from_secs(300) };
    assert!(story.contact.upholds(confirmation, sent));
    assert!(!story.contact.upholds(confirmation, Moment { instant: sent.instant, ..thawed }));
    story.contact.hear(sent, thawed, true);
    assert!(!story.turn(601, []).asks_for_confirmation(200) && story.runs().is_empty());
}

#[test]
fn an_end_that_the_server_has_heard_is_not_told_anew_by_an_agent_without_its_record() {
    let mut story = Story::launching(JobType::Batch);
    (story.seen.status.phase, story.seen.status.reason) = (AllocationPhase::Failed, "StartDeadline".into());
    story.steward =
        Steward::assigned(&story.seen, Some(&BTreeMap::new()), "boot", Time::default(), story.origin).unwrap();
    story.turn(30, [Input::Ended { task: "main".into(), run: 1, outcome: Outcome::Unknown("no files".into()) }]);
    assert!(story.steward.report(&mut story.steward.status(), &story.at()).is_none());
}

#[test]
fn an_outdated_record_launches_nothing_until_the_server_is_heard() {
    let mut story = Story::launching(JobType::Service);
    let record = Record { is_outdated: true, ..story.turn(1, []).steward.record().clone() };
    story.steward = Steward::restored(record, Vec::new(), Time::default(), story.origin);
    story.seconds = 9;
    let unheard = Situation { assigned: Assignment::Unheard, ..story.at() };
    story.steward.take_in(&unheard, Vec::new());
    story.steward.note_save(Ok(story.steward.record().clone()));
    assert!(story.steward.runs(&unheard, |_| false).is_empty() && story.steward.record().is_outdated);
    assert_eq!(story.turn(9, []).runs(), [(true, true)]);
}

#[test]
fn no_poststop_task_follows_an_end_that_was_reported_and_not_saved() {
    let mut story = Story::new(JobType::Service);
    let hook = json!({"name": "cleanup", "driver": "raw_exec", "config": {}, "lifecycle": {"hook": "poststop"}});
    story.seen.spec.group.tasks.push(serde_json::from_value(hook).unwrap());
    story.steward = Steward::assigned(&story.seen, None, "boot", Time::default(), story.origin).unwrap();
    story.seen.status.acknowledged = true;
    story.turn(0, [Input::Prepared(Ok(()))]).seen.spec.desired = Desired::Stop;
    story.turn(1, []).turn(1, [Input::Ended { task: "main".into(), run: 1, outcome: Outcome::cancelled() }]);
    assert_eq!(story.steward.record().launches(), [("cleanup".to_owned(), 1)]);

    let record = Record { is_outdated: true, ..story.steward.record().clone() };
    story.steward = Steward::restored(record, Vec::new(), Time::default(), story.origin);
    story.seconds = 9;
    assert!(story.steward.runs(&Situation { assigned: Assignment::Unheard, ..story.at() }, |_| false).is_empty());
    story.seen.status.phase = AllocationPhase::Complete;
    story.turn(9, []);
    assert!(story.steward.runs(&story.at(), |_| false).iter().all(|run| run.order != Order::Run));
}

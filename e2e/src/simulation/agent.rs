//! A node's agent: a real steward for each allocation, a watch that can stall, and heartbeats.

use std::collections::BTreeMap;
use std::sync::Arc;

use drover_node_agent::steward::{Assignment, Contact, Input, Mode, Moment, Record, Situation, Steward};
use drover_schemas::protocol::{Verb, Write, WriteResult};
use drover_schemas::{Allocation, Condition, Kind, SPEC_LEVEL};
use serde_json::json;

use super::host::{Host, Launch, RunKey};
use super::supply::{Sources, Supplies};
use super::{Event, Simulation};
use crate::guarantees::Object;

const HEARTBEAT: u64 = 2000;
/// After this an agent takes a request or a watch for dead.
const GIVE_UP_AFTER: u64 = 3500;

pub(super) struct Node {
    pub name: String,
    pub host: Host,
    pub agent: Option<Agent>,
    pub starts: u32,
    /// How many faults keep its agent from running, from reaching the server, and from hearing its watch.
    pub down: u32,
    pub cut: u32,
    pub stalled: u32,
    /// Until when its agent is frozen.
    pub paused_until: u64,
}

#[derive(Default)]
pub(super) struct Agent {
    pub wards: BTreeMap<String, Ward>,
    pub sources: Sources,
    /// How much of the log its watch has passed. `None` until it has listed.
    pub cursor: Option<usize>,
    is_notified: bool,
    is_declared: bool,
    contact: Contact,
}

pub(super) struct Ward {
    pub steward: Option<Steward>,
    assigned: Assignment,
    inbox: Vec<Input>,
    supplies: Supplies,
    /// The runs that a driver sees to, each with what it was given to launch.
    seen_to: BTreeMap<RunKey, Option<Launch>>,
    told: Vec<Input>,
    wakes_at: Option<u64>,
}

pub(super) enum AgentEvent {
    Start,
    Heartbeat,
    Changes,
    Sources,
    Chores,
    Turn(String),
    Answer(String, Option<WriteResult>),
}

impl Node {
    pub fn new(name: String) -> Self {
        Self { name, host: Host::default(), agent: None, starts: 0, down: 0, cut: 0, stalled: 0, paused_until: 0 }
    }
}

impl Ward {
    fn new(steward: Option<Steward>, assigned: Assignment) -> Self {
        let (inbox, supplies, seen_to, told, wakes_at) = Default::default();
        Self { steward, assigned, inbox, supplies, seen_to, told, wakes_at }
    }
}

impl Simulation {
    pub(super) fn start_agent(&mut self, node: usize) {
        let (time, instant) = (self.time(self.nodes[node].host.clock_offset), self.instant());
        let Node { host, agent, starts, down: 0, .. } = &mut self.nodes[node] else { return };
        if agent.is_some() {
            return;
        }
        let restore = |(uid, (record, _)): (&String, &(Record, _))| {
            let record: Record = serde_json::from_str(&json!(record).to_string()).expect("a record reads back");
            let mut found = record.launches();
            found.retain(|(task, number)| host.traces.contains_key(&(uid.clone(), task.clone(), *number)));
            (uid.clone(), Ward::new(Some(Steward::restored(record, found, time, instant)), Assignment::Unheard))
        };
        *agent = Some(Agent { wards: host.records.iter().map(restore).collect(), ..Agent::default() });
        *starts += 1;
        host.records.keys().cloned().collect::<Vec<_>>().iter().for_each(|uid| self.wake_steward(node, uid));
        self.tell_agent(node, 1, AgentEvent::Heartbeat);
        self.notify_of_sources(node);
    }

    pub(super) fn tell_agent(&mut self, node: usize, delay: u64, event: AgentEvent) {
        self.after(delay, Event::Agent(node, self.nodes[node].starts, event));
    }

    /// The agent may die here, and is started again as by a service manager.
    fn crashes(&mut self, node: usize) -> bool {
        let crashes = self.mishap(60);
        if crashes {
            self.nodes[node].agent = None;
            let delay = self.random.u64(..1500);
            self.tell_agent(node, delay, AgentEvent::Start);
        }
        crashes
    }

    pub(super) fn is_connected(&self, node: usize) -> bool {
        self.nodes[node].cut == 0 && self.store.down == 0
    }

    pub(super) fn act(&mut self, node: usize, start: u32, event: AgentEvent) {
        let own = &mut self.nodes[node];
        match event {
            _ if own.starts != start => {}
            AgentEvent::Start => self.start_agent(node),
            _ if own.agent.is_none() => {}
            _ if own.paused_until > self.now => {
                let delay = own.paused_until - self.now;
                self.tell_agent(node, delay, event);
            }
            AgentEvent::Heartbeat => self.beat(node),
            AgentEvent::Changes => self.watch(node),
            AgentEvent::Sources => self.hear_sources(node),
            AgentEvent::Chores => self.release_claims(node),
            AgentEvent::Turn(uid) => self.take_turn(node, &uid),
            AgentEvent::Answer(uid, result) => {
                if let Some(Ward { steward: Some(steward), inbox, .. }) =
                    own.agent.as_mut().and_then(|it| it.wards.get_mut(&uid))
                {
                    inbox.extend(steward.answered(result.as_ref()));
                    self.take_turn(node, &uid);
                }
            }
        }
    }

    fn beat(&mut self, node: usize) {
        if !self.is_connected(node) || self.mishap(6) {
            return self.tell_agent(node, 1000, AgentEvent::Heartbeat);
        }
        self.tell_agent(node, HEARTBEAT, AgentEvent::Heartbeat);
        self.release_claims(node);
        let now = Moment { time: self.time(self.nodes[node].host.clock_offset), instant: self.instant() };
        let name = self.nodes[node].name.clone();
        let Some(agent) = &mut self.nodes[node].agent else { return };
        let is_ready = std::mem::replace(&mut agent.is_declared, true) && self.store.roll.hear(&name);
        agent.contact.hear(now, now, is_ready);
        if is_ready {
            return;
        }
        // The declaration that follows is stored at once.
        agent.contact.hear(now, now, true);
        let nodes = Kind::of::<drover_schemas::Node>();
        self.write(&Write::new(
            nodes,
            "",
            &name,
            Verb::Create,
            json!({"apiVersion": nodes.api_version, "kind": nodes.name}),
        ));
        let mut status = self.store.node(&name).map(|it| it.status.clone()).unwrap_or_default();
        status.conditions.set(Condition::READY, true, "", "", self.time(self.nodes[node].host.clock_offset));
        let (capacity, drivers) = (crate::load::capacity(node), json!({"raw_exec": {"healthy": true}}));
        let status = json!({
            "conditions": status.conditions,
            "session": status.session + 1,
            "capacity": capacity,
            "drivers": drivers,
            "specLevel": SPEC_LEVEL,
        });
        self.write(&Write::new(nodes, "", &name, Verb::SetStatus, status));
        self.notify_agent(&name);
    }

    pub(super) fn notify_agent(&mut self, name: &str) {
        let Some(node) = self.nodes.iter().position(|node| node.name == name) else { return };
        if self.nodes[node]
            .agent
            .as_mut()
            .is_some_and(|it| it.is_declared && !std::mem::replace(&mut it.is_notified, true))
        {
            let delay = self.latency();
            self.tell_agent(node, delay, AgentEvent::Changes);
        }
    }

    /// Passes on the next change of the node's allocations. A watch that has expired begins with a list.
    fn watch(&mut self, node: usize) {
        if !self.is_connected(node) || self.nodes[node].stalled > 0 {
            return self.tell_agent(node, 1000, AgentEvent::Changes);
        }
        let (name, has_expired) = (self.nodes[node].name.clone(), self.mishap(15));
        let own = |entry: &super::store::Entry| match &entry.object {
            Some(Object::Allocation(it)) if it.spec.node_name == name => Some((it.clone(), entry.exists)),
            _ => None,
        };
        let Some(agent) = &mut self.nodes[node].agent else { return };
        agent.is_notified = false;
        let Some(cursor) = agent.cursor.filter(|_| !has_expired) else {
            let is_first = agent.cursor.replace(self.store.log.len()).is_none();
            let listed: Vec<Arc<Allocation>> = self.store.present().filter_map(own).map(|(it, _)| it).collect();
            return self.take_list(node, listed, is_first);
        };
        let next =
            self.store.log[cursor..].iter().enumerate().find_map(|(skipped, entry)| Some((skipped, own(entry)?)));
        agent.cursor = Some(next.as_ref().map_or(self.store.log.len(), |(skipped, _)| cursor + skipped + 1));
        if let Some((_, (allocation, exists))) = next {
            let uid = allocation.metadata.uid.clone().unwrap_or_default();
            self.assign(node, uid, if exists { Assignment::Present(allocation) } else { Assignment::Gone });
            self.notify_agent(&name);
        }
    }

    fn take_list(&mut self, node: usize, listed: Vec<Arc<Allocation>>, is_first: bool) {
        let Node { host, agent: Some(agent), .. } = &self.nodes[node] else { return };
        let mut all: BTreeMap<String, Assignment> =
            agent.wards.keys().chain(&host.prepared).map(|uid| (uid.clone(), Assignment::Gone)).collect();
        all.extend(listed.into_iter().map(|it| (it.metadata.uid.clone().unwrap_or_default(), Assignment::Present(it))));
        self.kill_processes(node, |(uid, ..)| is_first && !all.contains_key(uid));
        all.into_iter().for_each(|(uid, assigned)| self.assign(node, uid, assigned));
    }

    fn assign(&mut self, node: usize, uid: String, assigned: Assignment) {
        let (time, instant) = (self.time(self.nodes[node].host.clock_offset), self.instant());
        let Node { host, agent: Some(agent), .. } = &mut self.nodes[node] else { return };
        let steward = || match &assigned {
            Assignment::Present(it) => {
                Steward::assigned(it, host.latest_runs(&uid).as_ref(), &host.boot(), time, instant)
            }
            _ => None,
        };
        agent.wards.entry(uid.clone()).or_insert_with(|| Ward::new(steward(), Assignment::Unheard)).assigned =
            assigned.clone();
        self.wake_steward(node, &uid);
    }

    pub(super) fn wake_steward(&mut self, node: usize, uid: &str) {
        let delay = self.random.u64(..3);
        self.wake_in(node, uid, delay);
    }

    fn wake_in(&mut self, node: usize, uid: &str, delay: u64) {
        let Some(ward) = self.nodes[node].agent.as_mut().and_then(|agent| agent.wards.get_mut(uid)) else { return };
        if ward.wakes_at.is_none_or(|known| self.now + delay < known) {
            ward.wakes_at = Some(self.now + delay);
            self.tell_agent(node, delay, AgentEvent::Turn(uid.into()));
        }
    }

    fn take_turn(&mut self, node: usize, uid: &str) {
        let Some(mut ward) = self.nodes[node].agent.as_mut().and_then(|agent| agent.wards.remove(uid)) else { return };
        ward.wakes_at.take_if(|at| *at <= self.now);
        let wake = self.turn_of(node, uid, &mut ward);
        if let (Some(agent), Some(wake)) = (&mut self.nodes[node].agent, wake) {
            agent.wards.insert(uid.into(), ward);
            wake.into_iter().for_each(|delay| self.wake_in(node, uid, delay));
        }
    }

    /// `None` if the ward is gone, with the agent or alone. Otherwise, when its next turn is due.
    fn turn_of(&mut self, node: usize, uid: &str, ward: &mut Ward) -> Option<Option<u64>> {
        let Node { host, agent, .. } = &self.nodes[node];
        let (boot, contact, time) = (host.boot(), agent.as_ref()?.contact, self.time(host.clock_offset));
        let at = Situation {
            assigned: ward.assigned.clone(),
            mode: Mode::Working,
            boot: &boot,
            contact,
            shortage: None,
            time,
            instant: self.instant(),
        };
        let Some(steward) = &mut ward.steward else {
            if !matches!(at.assigned, Assignment::Gone) {
                return Some(None);
            }
            let traced = self.nodes[node].host.latest_runs(uid).unwrap_or_default();
            self.kill_processes(node, |(own, task, _)| own == uid && traced.contains_key(task));
            self.nodes[node].host.remove_files(uid);
            return None;
        };
        steward.take_in(&at, std::mem::take(&mut ward.inbox));
        (!self.crashes(node)).then_some(())?;
        self.save(node, uid, steward);
        (!self.crashes(node)).then_some(())?;
        if steward.is_done(&at) {
            self.nodes[node].host.remove_files(uid);
            return None;
        }
        let Record { allocation, machine, .. } = steward.record();
        if machine.needs_preparing() {
            self.nodes[node].host.prepared.insert(uid.into());
            ward.inbox.push(Input::Prepared(Ok(())));
        }
        ward.inbox.extend(self.supply(node, steward.record(), &mut ward.supplies));
        let key = |run: &drover_node_agent::steward::WantedRun<'_>| (uid.to_owned(), run.task.name.clone(), run.number);
        let (runs, mut news) = (steward.runs(&at, |run| ward.seen_to.contains_key(&key(run))), Vec::new());
        let mut earlier = std::mem::take(&mut ward.seen_to);
        for run in runs {
            let launch = || Launch { allocation: allocation.clone(), task: run.task.clone() };
            let launch = earlier.remove(&key(&run)).unwrap_or_else(|| (run.launch_in == Some(&boot)).then(launch));
            news.extend(self.drive(node, &key(&run), launch.as_ref(), run.order));
            news.extend(launch.as_ref().and_then(|_| self.nodes[node].host.launching(&key(&run))));
            ward.seen_to.insert(key(&run), launch);
        }
        (!self.crashes(node)).then_some(())?;
        // A driver says each thing once.
        ward.inbox.extend(news.iter().filter(|input| !ward.told.contains(input)).cloned());
        ward.told = news;
        let mut status = steward.status();
        status.services.iter_mut().for_each(|it| it.endpoint = super::supply::endpoint(node, allocation).to_string());
        if machine.is_over() && super::volumes::is_claimed_by(allocation) {
            self.tell_agent(node, 1, AgentEvent::Chores);
        }
        if let Some(write) = steward.report(&mut status, &at) {
            self.send_report(node, uid, write);
        }
        Some(if ward.inbox.is_empty() {
            steward.next_wake(&at).map(|instant| self.until(instant))
        } else {
            Some(self.random.u64(1..10))
        })
    }

    fn save(&mut self, node: usize, uid: &str, steward: &mut Steward) {
        let host = &mut self.nodes[node].host;
        if steward.is_saved() {
            return;
        }
        if host.full > 0 {
            if let Some((earlier, lasting)) = host.records.get_mut(uid).filter(|_| steward.record().outdates_earlier())
            {
                earlier.is_outdated = true;
                *lasting = Some(earlier.clone());
            }
            return steward.note_save(Err("the disk is full".into()));
        }
        let record = steward.record().clone();
        // The kernel may write back what was not synced.
        let lasting = if record.must_be_synced() || self.random.u8(..3) == 0 {
            Some(record.clone())
        } else {
            host.records.remove(uid).and_then(|(_, lasting)| lasting)
        };
        host.records.insert(uid.into(), (record.clone(), lasting));
        steward.note_save(Ok(record));
    }

    fn send_report(&mut self, node: usize, uid: &str, write: Write) {
        let start = self.nodes[node].starts;
        let report = |is_answered| Event::Report { node, start, uid: uid.into(), write: write.clone(), is_answered };
        if self.is_connected(node) && !self.mishap(8) {
            let delay = self.latency();
            return self.after(delay, report(true));
        }
        // It may land all the same, even after what is sent next.
        if self.random.bool() {
            let delay = self.random.u64(..3 * GIVE_UP_AFTER);
            self.after(delay, report(false));
        }
        self.tell_agent(node, GIVE_UP_AFTER, AgentEvent::Answer(uid.into(), None));
    }

    pub(super) fn take_report(&mut self, node: usize, start: u32, uid: String, write: &Write, is_answered: bool) {
        let result = self.is_connected(node).then(|| self.write(write));
        assert!(result.as_ref().is_none_or(|it| it.succeeded() || it.is_outdated()), "a report is refused: {result:?}");
        if is_answered {
            let delay = if result.is_some() { self.latency() } else { GIVE_UP_AFTER };
            self.after(delay, Event::Agent(node, start, AgentEvent::Answer(uid, result)));
        }
    }
}

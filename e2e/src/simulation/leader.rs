//! The leading controllers: the real agenda, with a watch that lags and writes that each meet their own fate.

use drover_controllers::{Agenda, Batch, Config, Now};
use drover_schemas::Duration;
use drover_schemas::protocol::{Write, WriteResult};

use super::{Event, Simulation, unavailable};

#[derive(Default)]
pub(super) struct Leader {
    agenda: Option<Agenda>,
    /// A write lands only within the term in which it was sent, even if its leader has died since.
    term: u32,
    /// How much of the log it has seen.
    cursor: usize,
    is_notified: bool,
    wakes_at: Option<u64>,
    sent: Option<(Batch, Vec<WriteResult>)>,
}

pub(super) enum LeaderEvent {
    Elect,
    Changes,
    Wake,
    Lands(usize, Write),
    Answers,
}

impl Simulation {
    pub(super) fn elect(&mut self) {
        let config =
            Config { server_id: String::new(), gc_after: Duration::seconds(40), node_label_prefixes: Vec::new() };
        self.leader = Leader { term: self.leader.term, ..Leader::default() };
        self.begin_term();
        let (mut agenda, instant) = (Agenda::new(config), self.instant());
        self.store.present().for_each(|entry| agenda.observe(&entry.observed, true, instant));
        agenda.end_list();
        (self.leader.agenda, self.leader.cursor) = (Some(agenda), self.store.log.len());
        self.plan();
    }

    /// What it has sent may still land, until the next one takes over.
    pub(super) fn kill_leader(&mut self) {
        if self.leader.agenda.take().is_some() {
            let delay = self.random.u64(..6000);
            self.after(delay, Event::Leader(self.leader.term, LeaderEvent::Elect));
        }
    }

    fn begin_term(&mut self) {
        self.leader.term += 1;
        (self.leader.is_notified, self.leader.wakes_at) = (false, None);
        self.annotate_lease("term", "term", &self.leader.term.to_string());
    }

    pub(super) fn notify_leader(&mut self) {
        if self.leader.agenda.is_some() && !std::mem::replace(&mut self.leader.is_notified, true) {
            let delay = self.latency();
            self.after(delay, Event::Leader(self.leader.term, LeaderEvent::Changes));
        }
    }

    fn clocks(&self) -> Now {
        Now { time: self.time(self.store.clock_offset), instant: self.instant() }
    }

    pub(super) fn lead(&mut self, term: u32, event: LeaderEvent) {
        if term != self.leader.term {
            return;
        }
        if self.mishap(150) {
            self.kill_leader();
        }
        match event {
            LeaderEvent::Elect if self.store.down > 0 => self.after(500, Event::Leader(term, LeaderEvent::Elect)),
            LeaderEvent::Elect => self.elect(),
            LeaderEvent::Changes => self.deliver_changes(),
            LeaderEvent::Wake => drop(self.leader.wakes_at.take_if(|at| *at <= self.now)),
            LeaderEvent::Lands(position, write) if self.store.down == 0 => {
                let result = self.write(&write);
                assert!(result.succeeded() || result.is_outdated(), "the controllers are refused: {}", result.message);
                if let Some(slot) = self.leader.sent.as_mut().and_then(|(_, results)| results.get_mut(position)) {
                    *slot = result;
                }
            }
            LeaderEvent::Lands(..) => {}
            LeaderEvent::Answers => self.account(),
        }
        self.plan();
    }

    fn deliver_changes(&mut self) {
        let (instant, from) = (self.instant(), self.leader.cursor);
        let to = if self.mishap(3) { self.random.usize(from..=self.store.log.len()) } else { self.store.log.len() };
        let Some(agenda) = &mut self.leader.agenda else { return };
        self.store.log[from..to].iter().for_each(|entry| agenda.observe(&entry.observed, entry.exists, instant));
        (self.leader.cursor, self.leader.is_notified) = (to, false);
        if to < self.store.log.len() {
            self.notify_leader();
        }
    }

    fn plan(&mut self) {
        let (now, term) = (self.clocks(), self.leader.term);
        let Leader { agenda: Some(agenda), sent: None, .. } = &mut self.leader else { return };
        let batch = agenda.plan(now);
        if batch.writes.is_empty() {
            let turn = agenda.next_turn(now.instant).map(|turn| self.now + self.until(turn));
            if let Some(at) = turn.filter(|at| self.leader.wakes_at.is_none_or(|known| *at < known)) {
                self.leader.wakes_at = Some(at);
                self.after(at - self.now, Event::Leader(term, LeaderEvent::Wake));
            }
            return;
        }
        let mut delay = self.latency();
        for (position, write) in batch.writes.iter().enumerate() {
            delay += self.random.u64(..3);
            // Whatever is lost, late or repeated has an unknown outcome, which no result's place stands for.
            let landings = match self.mishap(12) {
                true => (0..self.random.u8(..3)).map(|_| (usize::MAX, delay + self.random.u64(..300))).collect(),
                false => vec![(position, delay)],
            };
            for (place, delay) in landings {
                self.after(delay, Event::Leader(term, LeaderEvent::Lands(place, write.clone())));
            }
        }
        let results = vec![unavailable(); batch.writes.len()];
        self.leader.sent = Some((batch, results));
        delay += self.latency();
        self.after(delay, Event::Leader(term, LeaderEvent::Answers));
    }

    fn account(&mut self) {
        let Some((batch, results)) = self.leader.sent.take().filter(|_| self.leader.agenda.is_some()) else { return };
        let is_settled = results.iter().all(|result| result.code < 500);
        if !is_settled {
            self.begin_term();
        }
        let (now, version) = (self.clocks(), self.store.log.len() as u64);
        if let Some(agenda) = &mut self.leader.agenda {
            agenda.await_version(if is_settled { 0 } else { version });
            agenda.account(batch, Some(&results), now);
        }
    }
}

//! The order in which keys are planned.
//!
//! Whoever is planned first gets the room. So a job that may take some lets those go first that wait for room, are
//! ahead of it in the queue, and have been woken.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use drover_schemas::JobSpec;

use crate::pace::effort;
use crate::view::{QueuePlace, Rank};
use crate::{Key, View};

/// A large job lets later large ones of its rank go first, until they have taken this many times its own effort.
const PATIENCE: usize = 100;
/// The first of the large jobs lets one small key of its rank go first for each of these that it has.
const ALLOCATIONS_PER_OVERTAKER: usize = 4;

/// The turn of jobs that have been put in the order of the queue, and that of all other small keys.
const IN_QUEUE_ORDER: usize = 0;
const BY_ARRIVAL: usize = 1;

pub(crate) fn rank(key: &Key, view: &View) -> Rank {
    match key {
        Key::Job(job) => (view.priority(job), view.job(job).is_some_and(|it| it.spec().job_type.is_per_node())),
        Key::Nodes => (u32::MAX, true),
        // Tasks wait for it before they stop.
        Key::Service(_) => (u32::MAX, false),
        Key::Node(_) | Key::Volume(_) | Key::Object(_) => (JobSpec::USUAL_PRIORITY, false),
    }
}

/// The least goes first: by rank, by the effort that may be spent before it, and by arrival.
type Place = (Reverse<Rank>, usize, u64);

/// Each key is in it once. Large jobs have a line of their own, so however many wait, a small key waits for few of them.
#[derive(Default)]
pub(crate) struct DueKeys {
    small: BTreeMap<Place, Key>,
    large: BTreeMap<Place, Key>,
    places: HashMap<Key, Place>,
    /// The jobs that want room and have been woken, whether they are due or still rest.
    queue: BTreeSet<(QueuePlace, Key)>,
    queue_places: HashMap<Key, QueuePlace>,
    arrivals: u64,
    /// The effort of all large jobs that have had their turn.
    spent: usize,
    /// How many small keys have gone before a large job since the last had its turn.
    overtaken: usize,
}

impl DueKeys {
    pub fn len(&self) -> usize {
        self.places.len()
    }

    pub fn is_empty(&self) -> bool {
        self.places.is_empty()
    }

    pub fn push(&mut self, key: Key, view: &View) {
        self.keep_place(&key, view);
        // A new leader can come to a job's allocations before the job, and its priority.
        let rank = rank(&key, view);
        if self.places.get(&key).is_none_or(|(Reverse(known), ..)| *known != rank) {
            match effort(&key, view) {
                0 => self.insert(key, rank, BY_ARRIVAL, false),
                effort => self.insert(key, rank, self.spent + PATIENCE * effort, true),
            }
        }
    }

    /// For a job that has been woken. If it wants room, it is planned before any later one that may take that room.
    pub fn keep_place(&mut self, key: &Key, view: &View) {
        let Key::Job(job) = key else { return };
        self.leave_queue(key);
        // A large job goes before small ones only once it has been found to lack room.
        if let Some(job) = view.job(job).filter(|it| it.is_waiting() || (it.may_place() && effort(key, view) == 0)) {
            let place = job.queue_place();
            self.queue.insert((place, key.clone()));
            self.queue_places.insert(key.clone(), place);
        }
    }

    fn leave_queue(&mut self, key: &Key) {
        if let Some((key, place)) = self.queue_places.remove_entry(key) {
            self.queue.remove(&(place, key));
        }
    }

    /// For a key whose deadline has come. A large job then lets no later one go first.
    pub fn hasten(&mut self, key: Key, view: &View) {
        self.push(key.clone(), view);
        if let Some(place @ (Reverse(rank), turn, _)) = self.places.get(&key).copied()
            && turn > self.spent
            && self.large.contains_key(&place)
        {
            self.insert(key, rank, self.spent, true);
        }
    }

    /// It moves a key that has a place already.
    fn insert(&mut self, key: Key, rank: Rank, turn: usize, is_large: bool) {
        self.arrivals += 1;
        let place = (Reverse(rank), turn, self.arrivals);
        if let Some(before) = self.places.insert(key.clone(), place) {
            self.small.remove(&before);
            self.large.remove(&before);
        }
        if is_large { &mut self.large } else { &mut self.small }.insert(place, key);
    }

    pub fn pop(&mut self, view: &View) -> Option<Key> {
        let is_turn_of_large = self.large.first_key_value().is_some_and(|((rank, ..), key)| {
            let has_waited = self.overtaken * ALLOCATIONS_PER_OVERTAKER >= effort(key, view);
            self.small.first_key_value().is_none_or(|((other, turn, _), _)| {
                rank < other || (rank == other && has_waited && *turn == BY_ARRIVAL)
            })
        });
        let ((_, turn, _), mut key) = if is_turn_of_large { &mut self.large } else { &mut self.small }.pop_first()?;
        self.overtaken = if is_turn_of_large || self.large.is_empty() { 0 } else { self.overtaken + 1 };
        // A job gives way only once, so that those which are woken again and again cannot keep it from being planned.
        if (is_turn_of_large || turn == BY_ARRIVAL) && self.give_way(&key, view) {
            key = self.small.pop_first()?.1;
        }
        self.spent += effort(&key, view);
        self.places.remove(&key);
        self.leave_queue(&key);
        Some(key)
    }

    /// If jobs are ahead of this one in the queue, makes them the next to be planned, and then this one.
    fn give_way(&mut self, key: &Key, view: &View) -> bool {
        let Key::Job(job) = key else { return false };
        let Some(own) = view.job(job).filter(|job| job.may_place()).map(|job| job.queue_place()) else { return false };
        let mut turns: Vec<_> = self.queue.iter().take_while(|(place, _)| *place < own).cloned().collect();
        if turns.is_empty() {
            return false;
        }
        turns.push((own, key.clone()));
        for (place, key) in turns {
            self.leave_queue(&key);
            self.insert(key, place.rank.0, IN_QUEUE_ORDER, false);
        }
        true
    }
}

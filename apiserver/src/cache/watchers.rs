//! The open watches, indexed so that a change meets only those that it may concern.

use std::collections::HashMap;

use drover_schemas::Kind;
use tokio::sync::mpsc;

use super::filter::{Term, Transition};
use super::{Event, Filter};

/// A watcher that falls this far behind is cut off, and resumes from the history. Its events are never skipped.
const QUEUE_LENGTH: usize = 16_384;

type Shelf = (Option<&'static Kind>, Option<Term>);

pub(super) struct WatcherId(Shelf, u64);

#[derive(Default)]
pub(super) struct Watchers {
    shelves: HashMap<Shelf, HashMap<u64, (Filter, mpsc::Sender<Event>)>>,
    added: u64,
}

impl Watchers {
    pub fn add(&mut self, filter: Filter) -> (WatcherId, mpsc::Receiver<Event>) {
        let (sender, receiver) = mpsc::channel(QUEUE_LENGTH);
        let shelf = (filter.kind, filter.kind.and(filter.term()));
        self.added += 1;
        self.shelves.entry(shelf.clone()).or_default().insert(self.added, (filter, sender));
        (WatcherId(shelf, self.added), receiver)
    }

    pub fn remove(&mut self, WatcherId(shelf, number): &WatcherId) {
        if let Some(watchers) = self.shelves.get_mut(shelf) {
            watchers.remove(number);
            if watchers.is_empty() {
                self.shelves.remove(shelf);
            }
        }
    }

    pub fn close_all(&mut self) {
        self.shelves.clear();
    }

    pub fn notify(&mut self, kind: &'static Kind, change: &Transition) {
        let mut shelves: Vec<Shelf> = vec![(None, None), (Some(kind), None)];
        for shelf in change.objects().flat_map(|object| Term::all_of(object)).map(|term| (Some(kind), Some(term))) {
            if !shelves.contains(&shelf) {
                shelves.push(shelf);
            }
        }
        for shelf in &shelves {
            if let Some(watchers) = self.shelves.get_mut(shelf) {
                watchers.retain(|_, (filter, queue)| filter.event(change).is_none_or(|e| queue.try_send(e).is_ok()));
            }
        }
    }
}

//! Puts records together to whole lines, so that no line of one stream lands inside a line of the other. No I/O.

use std::io::Write;

use jiff::Timestamp;

use super::files::Position;
use super::record::{Record, Tag, index_of, parse_time};

/// A longer line is passed on before it has ended, so that a task without newlines cannot fill the memory.
const LONGEST_HELD: usize = 1 << 20;

/// A line whose end has not been read yet.
#[derive(Default)]
struct Held {
    start: Option<Position>,
    time: Vec<u8>,
    text: Vec<u8>,
}

#[derive(Default)]
pub(super) struct Lines {
    held: [Held; 2],
    /// The index of the stream in the middle of whose line the output stands.
    pub open: Option<usize>,
    /// Lines that began earlier are left out.
    pub since: Option<Timestamp>,
    timestamps: bool,
    /// Many records share a time. This is the last one, its meaning, and how it is shown.
    last_time: (Vec<u8>, Timestamp, Vec<u8>),
    pub output: Vec<u8>,
}

impl Lines {
    pub fn new(open: Option<usize>, since: Option<Timestamp>, timestamps: bool) -> Self {
        Self { open, since, timestamps, ..Self::default() }
    }

    /// Where each stream's line begins that is not in the output yet.
    pub fn held(&self) -> [Option<Position>; 2] {
        self.held.each_ref().map(|held| held.start)
    }

    pub fn push(&mut self, at: Position, record: Record<'_>) {
        let stream = index_of(record.stream);
        let held = &mut self.held[stream];
        if held.start.is_none() {
            held.start = Some(at);
            held.time.clear();
            held.time.extend_from_slice(record.time);
        }
        held.text.extend_from_slice(record.text);
        if record.tag == Tag::Full {
            held.text.push(b'\n');
        }
        if record.tag == Tag::Full || held.text.len() > LONGEST_HELD {
            self.release(stream);
        }
    }

    /// Passes on the unfinished lines too, the older first.
    pub fn flush(&mut self) {
        let order = if self.held[0].start <= self.held[1].start { [0, 1] } else { [1, 0] };
        order.into_iter().for_each(|stream| self.release(stream));
    }

    /// For a gap, across which no line goes on.
    pub fn break_off(&mut self) {
        self.flush();
        self.output.extend(self.open.take().map(|_| b'\n'));
    }

    /// Whether a record of that time is late enough to be shown.
    pub fn includes(&mut self, time: &[u8]) -> bool {
        if self.since.is_none() && !self.timestamps {
            return true;
        }
        let (text, meaning, shown) = &mut self.last_time;
        if text != time || shown.is_empty() {
            // A time that is damaged counts as that of the record before.
            (*text, *meaning) = (time.to_vec(), parse_time(time).unwrap_or(*meaning));
            shown.clear();
            let _ = write!(shown, "{meaning:.9} ");
        }
        self.since.is_none_or(|since| *meaning >= since)
    }

    fn release(&mut self, stream: usize) {
        if self.held[stream].start.take().is_none() {
            return;
        }
        let mut held = std::mem::take(&mut self.held[stream]);
        let goes_on = self.open == Some(stream);
        if goes_on || self.includes(&held.time) {
            if !goes_on {
                self.output.extend(self.open.map(|_| b'\n'));
                if self.timestamps {
                    self.output.extend_from_slice(&self.last_time.2);
                }
            }
            self.output.extend_from_slice(&held.text);
            self.open = (held.text.last() != Some(&b'\n')).then_some(stream);
        }
        held.text.clear();
        self.held[stream] = held;
    }
}

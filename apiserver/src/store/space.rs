//! When the embedded store's file is worth defragmenting. No I/O.

/// Less free space than this is left for the next writes.
const LEAST_GAIN: u64 = 16 << 20;
/// Writers wait while every page is looked at, so a store that holds more keeps its free space, and uses it again.
const MOST_CONTENT: u64 = 256 << 20;
/// While more than this is written between two looks, the space would be needed again at once.
const MOST_WRITTEN: u64 = 8 << 20;

#[derive(Default)]
pub(super) struct Space {
    /// The bytes of the records in the log.
    content: u64,
    written_since_look: u64,
    /// What the last defragmenting could not give back.
    overhead: u64,
}

impl Space {
    pub fn add(&mut self, bytes: usize) {
        self.content += bytes as u64;
        self.written_since_look += bytes as u64;
    }

    pub fn remove(&mut self, bytes: usize) {
        self.content = self.content.saturating_sub(bytes as u64);
    }

    /// `on_disk` is what the file takes.
    pub fn is_worth_defragmenting(&mut self, on_disk: u64) -> bool {
        // Pages come in powers of two, so the overhead is about the content at most, and shrinks with that.
        self.overhead = self.overhead.min(2 * self.content);
        let gain = on_disk.saturating_sub(self.content + self.overhead);
        let is_calm = std::mem::take(&mut self.written_since_look) <= MOST_WRITTEN;
        is_calm && self.content <= MOST_CONTENT && gain >= LEAST_GAIN.max(self.content / 2)
    }

    pub fn defragmented(&mut self, on_disk: u64) {
        self.overhead = on_disk.saturating_sub(self.content);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_defragmented_once_the_writes_have_calmed_and_not_again_for_nothing() {
        let mut space = Space::default();
        space.add(500 << 20);
        space.remove(436 << 20);
        assert!(!space.is_worth_defragmenting(600 << 20), "in the middle of the writes");
        assert!(space.is_worth_defragmenting(600 << 20));
        space.defragmented(128 << 20);
        assert!(!space.is_worth_defragmenting(130 << 20));
        space.remove(56 << 20);
        assert!(space.is_worth_defragmenting(130 << 20));
    }
}

//! Finds where to start reading. The cost follows what is asked for, and not the size of the log.

use std::fs::File;
use std::io;
use std::ops::{ControlFlow, Range};

use drover_schemas::protocol::LogStream;
use jiff::{SignedDuration, Timestamp};

use super::files::{BLOCK, LogFiles, Position, first_line, read_lines};
use super::record::{Record, Tag, index_of};

/// How much of other output may lie between two parts of a line for the earlier part to be found.
const LOOK_BACK: u64 = 2 << 20;
/// Records can be a moment out of order.
const DISORDER: SignedDuration = SignedDuration::from_secs(2);

/// Just after the line that precedes the last `lines` of `range`, and which streams have records from there on.
pub(super) fn tail(
    files: &LogFiles,
    range: Range<Position>,
    lines: u64,
    only: Option<LogStream>,
) -> io::Result<(Position, [bool; 2])> {
    if lines == 0 {
        return Ok((range.end, [false; 2]));
    }
    let (mut start, mut left, mut seen) = (range.start, lines, [false; 2]);
    files.scan_back(range, |place, record| {
        if record.tag == Tag::Gap || only.is_some_and(|only| only != record.stream) {
            return ControlFlow::Continue(());
        }
        // A stream's newest line counts even if it has not ended yet.
        let seen = &mut seen[index_of(record.stream)];
        if record.tag == Tag::Full || !*seen {
            let Some(fewer) = left.checked_sub(1) else {
                start = place.end;
                return ControlFlow::Break(());
            };
            left = fewer;
        }
        *seen = true;
        ControlFlow::Continue(())
    })?;
    Ok((start, seen))
}

/// For each of the `wanted` streams, the start of the line that is unfinished at the end of `range`, if one is.
pub(super) fn unfinished_lines(
    files: &LogFiles,
    range: Range<Position>,
    wanted: [bool; 2],
) -> io::Result<[Option<Position>; 2]> {
    let (mut starts, mut patience) = ([None; 2], wanted.map(|is_wanted| if is_wanted { LOOK_BACK } else { 0 }));
    files.scan_back(range, |place, record| {
        let own = index_of(record.stream);
        match record.tag {
            Tag::Gap => return ControlFlow::Break(()),
            Tag::Partial if patience[own] > 0 => (starts[own], patience[own]) = (Some(place.start), LOOK_BACK),
            _ => patience[own] = 0,
        }
        patience[1 - own] = patience[1 - own].saturating_sub(place.end.offset - place.start.offset);
        if patience == [0; 2] { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    })?;
    Ok(starts)
}

/// A place shortly before the first record of that time, by bisection.
pub(super) fn before(files: &LogFiles, time: Timestamp) -> io::Result<Position> {
    let (time, numbers) = (time.checked_sub(DISORDER).unwrap_or(time), files.numbers()?);
    let earlier = |file: &File, offset| first_record(file, offset).filter(|(_, found)| *found < time);
    let open = |number: &u64| files.open(*number).ok().flatten();
    let begun = numbers.partition_point(|number| open(number).is_some_and(|file| earlier(&file, 0).is_some()));
    let Some((number, file)) = numbers[..begun].last().and_then(|number| Some((*number, open(number)?))) else {
        return Ok(Position::START);
    };
    let (mut low, mut high) = (0, file.metadata()?.len());
    while high.saturating_sub(low) > BLOCK as u64 {
        let middle = low.midpoint(high);
        match earlier(&file, middle) {
            Some((offset, _)) => low = offset,
            None => high = middle,
        }
    }
    Ok(Position { file: number, offset: low })
}

/// The offset and the time of the first record that is sure to begin at or after `offset`.
fn first_record(file: &File, offset: u64) -> Option<(u64, Timestamp)> {
    let block = read_lines(file, offset).ok()?;
    let start = if offset == 0 { 0 } else { first_line(&block)? };
    let line = &block[start..start + first_line(&block[start..])?];
    Some((offset + start as u64, Record::parse(line)?.timestamp()?))
}

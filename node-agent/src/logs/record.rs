//! One record of a log: `TIME stdout|stderr TAG TEXT` and a newline.

use drover_schemas::protocol::LogStream;
use jiff::Timestamp;

/// With its head, a record fits the smallest file that a task can ask for.
pub(super) const LONGEST_TEXT: usize = 60 << 10;

pub(crate) const STREAMS: [LogStream; 2] = [LogStream::Stdout, LogStream::Stderr];

/// A stream's place in [`STREAMS`].
pub(crate) fn index_of(stream: LogStream) -> usize {
    usize::from(stream == LogStream::Stderr)
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Tag {
    /// The text ends a line of output.
    Full,
    /// The line goes on in the next record of the same stream.
    Partial,
    /// Drover's own text, about output that is missing here. The format allows further tags after a colon.
    Gap,
}

#[derive(Clone, Copy)]
pub(crate) struct Record<'a> {
    pub time: &'a [u8],
    pub stream: LogStream,
    pub tag: Tag,
    pub text: &'a [u8],
}

impl<'a> Record<'a> {
    /// `None` if the line is torn or damaged.
    pub(super) fn parse(line: &'a [u8]) -> Option<Self> {
        let line = line.strip_suffix(b"\n")?;
        let (time, rest) = line.split_at(line.iter().position(|byte| *byte == b' ')?);
        let (stream, rest) = match rest.split_at_checked(8)? {
            (b" stdout ", rest) => (LogStream::Stdout, rest),
            (b" stderr ", rest) => (LogStream::Stderr, rest),
            _ => return None,
        };
        let (tag, text) = match rest {
            [b'F', b' ', text @ ..] => (Tag::Full, text),
            [b'P', b' ', text @ ..] => (Tag::Partial, text),
            _ => (Tag::Gap, rest.strip_prefix(b"F:gap ")?),
        };
        Some(Self { time, stream, tag, text })
    }

    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(self.time);
        out.extend_from_slice(if self.stream == LogStream::Stdout { b" stdout " } else { b" stderr " });
        out.extend_from_slice(match self.tag {
            Tag::Full => b"F ",
            Tag::Partial => b"P ",
            Tag::Gap => b"F:gap ",
        });
        out.extend_from_slice(self.text);
        out.push(b'\n');
    }

    pub fn timestamp(&self) -> Option<Timestamp> {
        parse_time(self.time)
    }
}

pub(super) fn parse_time(text: &[u8]) -> Option<Timestamp> {
    str::from_utf8(text).ok()?.parse().ok()
}

//! The two streams of an exec session. A frame is a length of four bytes, a channel's number, and the content.

use std::io;

use bytes::{BufMut, Bytes};
use futures::{Stream, StreamExt, TryStreamExt};
use http_body_util::BodyExt;
use tokio_util::codec::{FramedRead, LengthDelimitedCodec};
use tokio_util::io::StreamReader;

use crate::{Body, stream_body};

/// The channels have the numbers that Kubernetes gives them.
#[derive(Clone, Debug, PartialEq)]
pub enum Frame {
    Stdin(Bytes),
    Stdout(Bytes),
    Stderr(Bytes),
    /// The command's exit code, or why it could not be run.
    End(Result<i32, String>),
    /// Columns and rows.
    Resize(u16, u16),
    /// The end of the stream itself means that the client has left.
    StdinClosed,
}

impl Frame {
    pub fn body(frames: impl Stream<Item = Self> + Send + 'static) -> Body {
        stream_body(frames.map(|frame| Ok(frame.encode())))
    }

    /// Ends when the body ends or breaks. A frame that is not understood is skipped.
    pub fn read(body: Body) -> impl Stream<Item = Self> + Send + Unpin {
        let frames = FramedRead::new(
            StreamReader::new(body.into_data_stream().map_err(io::Error::other)),
            LengthDelimitedCodec::new(),
        );
        frames.filter_map(|frame| std::future::ready(frame.ok().and_then(|bytes| Self::decode(bytes.freeze()))))
    }

    fn encode(self) -> Bytes {
        let (channel, content) = match self {
            Self::Stdin(data) => (0, data),
            Self::Stdout(data) => (1, data),
            Self::Stderr(data) => (2, data),
            Self::End(outcome) => (3, serde_json::to_vec(&outcome).unwrap_or_default().into()),
            Self::Resize(columns, rows) => (4, serde_json::to_vec(&(columns, rows)).unwrap_or_default().into()),
            Self::StdinClosed => (255, Bytes::new()),
        };
        let mut frame = Vec::with_capacity(content.len() + 5);
        frame.put_u32(u32::try_from(content.len() + 1).unwrap_or(u32::MAX));
        frame.put_u8(channel);
        frame.put(content);
        frame.into()
    }

    fn decode(frame: Bytes) -> Option<Self> {
        let (channel, content) = (*frame.first()?, frame.slice(1..));
        match channel {
            0 => Some(Self::Stdin(content)),
            1 => Some(Self::Stdout(content)),
            2 => Some(Self::Stderr(content)),
            3 => serde_json::from_slice(&content).ok().map(Self::End),
            4 => serde_json::from_slice(&content).ok().map(|(columns, rows)| Self::Resize(columns, rows)),
            255 => Some(Self::StdinClosed),
            _ => None,
        }
    }
}

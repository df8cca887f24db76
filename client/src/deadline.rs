//! The deadlines of one request. Liveness is judged per stream, since a healthy connection can carry a dead one.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body::Frame;
use tokio::time::{Instant, Sleep, sleep};
use tokio_util::sync::WaitForCancellationFutureOwned;

use crate::connection::{Connection, PROBE_AFTER, silence};
use crate::{Body, Error};

/// Put one among a request's extensions to replace the default.
#[derive(Clone, Copy, Debug)]
pub struct Deadlines {
    /// For the answer's head.
    pub answer: Option<Duration>,
    /// For each further piece of the answer.
    pub progress: Option<Duration>,
}

impl Deadlines {
    /// Longer than the server waits for its store, so that its explanation arrives first.
    pub const REQUEST: Self = Self::of(Duration::from_secs(8));
    /// For what the server speaks on at a steady pace: a little over two bookmarks.
    pub const PACED: Self = Self::of(Duration::from_millis(3500));
    /// For a stream that may rightly be silent. The connection's pings still notice a dead server.
    pub const QUIET: Self = Self { progress: None, ..Self::REQUEST };
    /// For a plan, which may wait for others and then run the planners.
    pub const THOUGHT: Self = Self::of(Duration::from_secs(60));
    /// For a request whose own body streams, for as long as somebody else reads it.
    pub const UPLOAD: Self = Self { answer: None, progress: None };

    const fn of(limit: Duration) -> Self {
        Self { answer: Some(limit), progress: Some(limit) }
    }

    pub(crate) fn of_request<B>(request: &http::Request<B>) -> Self {
        let has = |parameter: &str| request.uri().query().unwrap_or_default().split('&').any(|pair| pair == parameter);
        let usual = match (has("watch=true"), has("allowWatchBookmarks=true")) {
            (true, true) => Self::PACED,
            (true, false) => Self::QUIET,
            (false, _) => Self::REQUEST,
        };
        request.extensions().get().copied().unwrap_or(usual)
    }
}

/// A body that fails when its reader has waited `limit` for the next piece, or when its connection is given up.
pub(crate) struct Watched {
    body: Option<Body>,
    limit: Duration,
    /// Rings first for a probe, and then for the limit.
    timer: Pin<Box<Sleep>>,
    waits_until: Option<Instant>,
    connection: Option<(Arc<Connection>, Pin<Box<WaitForCancellationFutureOwned>>)>,
}

impl Watched {
    pub fn new(body: Body, limit: Duration, connection: Option<Arc<Connection>>) -> Self {
        let connection = connection.map(|it| (it.clone(), Box::pin(it.given_up())));
        Self { body: Some(body), limit, timer: Box::pin(sleep(limit)), waits_until: None, connection }
    }

    fn poll_failure(&mut self, context: &mut Context<'_>) -> Poll<Error> {
        if self.connection.as_mut().is_some_and(|(_, given_up)| given_up.as_mut().poll(context).is_ready()) {
            return Poll::Ready(silence());
        }
        let end = *self.waits_until.get_or_insert_with(|| {
            let now = Instant::now();
            self.timer.as_mut().reset(now + self.limit.min(PROBE_AFTER));
            now + self.limit
        });
        loop {
            ready!(self.timer.as_mut().poll(context));
            self.connection.iter().for_each(|(connection, _)| connection.probe());
            if self.timer.deadline() >= end {
                self.connection.iter().for_each(|(connection, _)| connection.retire());
                return Poll::Ready(Error::Timeout(self.limit));
            }
            self.timer.as_mut().reset(end);
        }
    }
}

impl http_body::Body for Watched {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        let Some(body) = &mut self.body else { return Poll::Ready(None) };
        if let Poll::Ready(frame) = Pin::new(body).poll_frame(context) {
            self.waits_until = None;
            return Poll::Ready(frame);
        }
        let error = ready!(self.poll_failure(context));
        self.body = None;
        Poll::Ready(Some(Err(error)))
    }
}

//! One HTTP/2 connection, and the verdict on it when it may have gone half open.
//!
//! A stream that is silent proves nothing about its connection, so a probe decides. A connection that fails the probe is
//! given up, and every wait on it that has a deadline ends at once.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use http_body_util::BodyExt;
use hyper::client::conn::http2::SendRequest;
use tokio::time::{sleep, timeout};
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

use crate::client::boxed;
use crate::error::root_cause;
use crate::{Body, Error, Request, Response, ServerUrl};

/// Longer than a server holds a heartbeat or a bookmark, so that an idle fleet sends no probes.
pub(crate) const PROBE_AFTER: Duration = Duration::from_millis(2500);
const PROBE_WITHIN: Duration = Duration::from_secs(1);
/// For how long a connection is kept although its server says that it cannot serve.
const NEW_FOR: Duration = Duration::from_secs(3);

pub(crate) struct Connection {
    pub url: ServerUrl,
    sender: SendRequest<Body>,
    opened: Instant,
    retired: AtomicBool,
    is_probed: AtomicBool,
    /// How many answers have begun. The pieces of a stream do not count, since they show only one direction to work.
    answers: AtomicU64,
    given_up: CancellationToken,
}

impl Connection {
    pub fn new(url: ServerUrl, sender: SendRequest<Body>) -> Self {
        Self {
            url,
            sender,
            opened: Instant::now(),
            retired: false.into(),
            is_probed: false.into(),
            answers: 0.into(),
            given_up: CancellationToken::new(),
        }
    }

    pub async fn exchange(&self, mut request: Request) -> Result<Response, Error> {
        let target = format!("{}{}", self.url, request.uri());
        *request.uri_mut() = target.parse().map_err(|error| Error::Malformed(format!("{target:?}: {error}")))?;
        let response = self.sender.clone().send_request(request).await;
        let response = response.map_err(|error| Error::Broken(root_cause(&error)))?;
        self.answers.fetch_add(1, Ordering::Relaxed);
        Ok(response.map(boxed))
    }

    /// New requests take a new connection. Those under way stay on this one, unless it fails a probe.
    pub fn retire(&self) {
        self.retired.store(true, Ordering::Relaxed);
    }

    /// For a server that says that it cannot serve. If none can, a fleet must not shake hands at every retry.
    pub fn retire_unless_new(&self) {
        if self.opened.elapsed() >= NEW_FOR {
            self.retire();
        }
    }

    pub fn is_usable(&self) -> bool {
        !self.retired.load(Ordering::Relaxed) && !self.sender.is_closed()
    }

    /// Gives the connection up unless it answers. The probe goes on when whoever asked for it has left.
    pub fn probe(self: &Arc<Self>) {
        if self.given_up.is_cancelled() || self.is_probed.swap(true, Ordering::Relaxed) {
            return;
        }
        let (this, answers) = (self.clone(), self.answers.load(Ordering::Relaxed));
        tokio::spawn(async move {
            let mut request = Request::default();
            *request.uri_mut() = http::Uri::from_static("/livez");
            let _ = timeout(PROBE_WITHIN, async { this.exchange(request).await?.collect().await }).await;
            // A probe can queue behind a full connection's requests, whose answers then do as well as its own.
            if this.answers.load(Ordering::Relaxed) == answers {
                this.retire();
                this.given_up.cancel();
            }
            this.is_probed.store(false, Ordering::Relaxed);
        });
    }

    /// For as long as an answer is awaited.
    pub async fn keep_probing(self: &Arc<Self>) -> ! {
        loop {
            sleep(PROBE_AFTER).await;
            self.probe();
        }
    }

    pub fn given_up(&self) -> WaitForCancellationFutureOwned {
        self.given_up.clone().cancelled_owned()
    }

    pub fn is_given_up(&self) -> bool {
        self.given_up.is_cancelled()
    }
}

/// What ends the waits on a connection that has been given up.
pub(crate) fn silence() -> Error {
    Error::Timeout(PROBE_AFTER.saturating_add(PROBE_WITHIN))
}

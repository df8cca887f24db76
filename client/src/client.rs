//! Sends requests to a remote server, or to one in this process.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use drover_schemas::names::DEFAULT_NAMESPACE;
use drover_schemas::protocol::{LENIENTLY, TERM_HEADER, WRITES_PATH, Write, WriteResult};
use drover_telemetry::Wait;
use futures::future::OptionFuture;
use futures::{Stream, TryStreamExt};
use http::header::{AUTHORIZATION, CONTENT_TYPE, USER_AGENT};
use http::{HeaderValue, Method};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use kube::core::Status;
use parking_lot::RwLock;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;
use tower::ServiceExt;
use tower::util::BoxCloneSyncService;

use crate::connection::{Connection, silence};
use crate::deadline::Watched;
use crate::dial::Dialer;
use crate::error::root_cause;
use crate::{Access, Deadlines, Error, ServerUrl, Trust};

pub type Body = UnsyncBoxBody<Bytes, Error>;
pub type Request = http::Request<Body>;
pub type Response = http::Response<Body>;

#[derive(Clone)]
pub struct Client {
    route: Arc<Route>,
    kube: kube::Client,
}

enum Route {
    Remote(Remote),
    Local(BoxCloneSyncService<Request, Response, Infallible>),
}

struct Remote {
    dialer: Dialer,
    authorization: RwLock<HeaderValue>,
    retries_writes: AtomicBool,
}

impl Client {
    /// Connects at the first request, and again whenever it has to.
    pub fn new(access: Access) -> Result<Self, Error> {
        let authorization = bearer(&access.token)?.into();
        let dialer = Dialer::new(access.servers, access.trust)?;
        Ok(Self::over(Route::Remote(Remote { dialer, authorization, retries_writes: false.into() }), access.namespace))
    }

    /// A client of a server in this process. It needs no socket.
    pub fn local<S, B>(service: S) -> Self
    where
        S: tower::Service<Request, Response = http::Response<B>, Error = Infallible> + Clone + Send + Sync + 'static,
        S::Future: Send,
        B: http_body::Body<Data = Bytes, Error: std::error::Error + 'static> + Send + 'static,
    {
        let service = service.map_response(|response: http::Response<B>| response.map(boxed));
        Self::over(Route::Local(BoxCloneSyncService::new(service)), DEFAULT_NAMESPACE.into())
    }

    fn over(route: Route, namespace: String) -> Self {
        let route = Arc::new(route);
        Self { kube: for_kube(route.clone(), namespace, None), route }
    }

    /// For the requests that follow, also of its clones.
    pub fn set_token(&self, token: &str) -> Result<(), Error> {
        if let Route::Remote(Remote { authorization, .. }) = &*self.route {
            *authorization.write() = bearer(token)?;
        }
        Ok(())
    }

    /// For the connections that follow, also of its clones.
    pub fn set_trust(&self, trust: Trust) -> Result<(), Error> {
        if let Route::Remote(Remote { dialer, .. }) = &*self.route { dialer.set_trust(trust) } else { Ok(()) }
    }

    /// For a caller that repeats whatever has failed, also of its clones. Its writes then give a silent connection up as
    /// soon as reads do.
    pub fn expect_retries(&self) {
        if let Route::Remote(remote) = &*self.route {
            remote.retries_writes.store(true, Ordering::Relaxed);
        }
    }

    /// The server that it is connected to.
    pub async fn server(&self) -> Result<ServerUrl, Error> {
        match &*self.route {
            Route::Remote(Remote { dialer, .. }) => Ok(dialer.connection().await?.url.clone()),
            Route::Local(_) => Err(Error::Malformed("a server in this process has no URL".into())),
        }
    }

    /// For kube's typed `Api` and its watchers.
    pub fn kube(&self) -> kube::Client {
        self.kube.clone()
    }

    /// A clone whose requests through `kube` each hold one of `turns` until their answer begins. Their deadlines run
    /// from their turn.
    pub fn in_turns(&self, turns: Arc<Semaphore>) -> Self {
        Self { route: self.route.clone(), kube: for_kube(self.route.clone(), self.namespace().into(), Some(turns)) }
    }

    pub fn namespace(&self) -> &str {
        self.kube.default_namespace()
    }

    /// Builds a request with a JSON body. A PATCH is a merge patch.
    pub fn request(method: Method, path: &str, body: Option<&impl Serialize>) -> Result<Request, Error> {
        let content_type = if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
        let bytes = body.map(serde_json::to_vec).transpose()?.unwrap_or_default();
        let request = http::Request::builder().method(method).uri(path).header(CONTENT_TYPE, content_type);
        request.body(boxed(Full::from(bytes))).map_err(|error| Error::Malformed(format!("{path:?}: {error}")))
    }

    /// Sends a request. Any status but success is an error.
    pub async fn send(&self, request: Request) -> Result<Response, Error> {
        let response = self.route.send(request).await?;
        let code = response.status();
        if code.is_success() {
            return Ok(response);
        }
        let body = response.into_body().collect().await?.to_bytes();
        let status = serde_json::from_slice::<Status>(&body).ok().filter(|status| !status.message.is_empty());
        let status = status.unwrap_or_else(|| Status::failure(&format!("the server answered {code}"), ""));
        Err(Error::Refused(Box::new(status.with_code(code.as_u16()))))
    }

    /// Sends a request and reads its answer as JSON.
    pub async fn fetch<T: DeserializeOwned>(&self, request: Request) -> Result<T, Error> {
        let body = self.send(request).await?.into_body().collect().await?.to_bytes();
        Ok(serde_json::from_slice(&body)?)
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, Error> {
        self.fetch(Self::request(Method::GET, path, None::<&()>)?).await
    }

    pub async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: &impl Serialize,
    ) -> Result<T, Error> {
        self.fetch(Self::request(method, path, Some(body))?).await
    }

    /// Makes many writes in one request. With a `term`, none is made once another leader has taken over.
    pub async fn write_all(&self, writes: &[Write], term: Option<u64>) -> Result<Vec<WriteResult>, Error> {
        let mut request = Self::request(Method::POST, WRITES_PATH, Some(&writes))?;
        if let Some(term) = term {
            request.headers_mut().insert(TERM_HEADER, term.into());
        }
        self.results(request, writes.len()).await
    }

    /// As `write_all`, for reports of which a server of an earlier release keeps the fields that it knows.
    pub async fn report_all(&self, writes: &[Write]) -> Result<Vec<WriteResult>, Error> {
        self.results(Self::request(Method::POST, &format!("{WRITES_PATH}{LENIENTLY}"), Some(&writes))?, writes.len())
            .await
    }

    async fn results(&self, request: Request, writes: usize) -> Result<Vec<WriteResult>, Error> {
        let results: Vec<WriteResult> = self.fetch(request).await?;
        if results.len() != writes {
            return Err(Error::Malformed(format!("{} results came for {writes} writes", results.len())));
        }
        Ok(results)
    }
}

fn for_kube(route: Arc<Route>, namespace: String, turns: Option<Arc<Semaphore>>) -> kube::Client {
    let service = tower::service_fn(move |request: http::Request<kube::client::Body>| {
        let (route, turns) = (route.clone(), turns.clone());
        async move {
            let _turn = OptionFuture::from(turns.map(Semaphore::acquire_owned)).await;
            route.send(request.map(boxed)).await
        }
    });
    kube::Client::new(service, namespace)
}

fn bearer(token: &str) -> Result<HeaderValue, Error> {
    let mut header = HeaderValue::try_from(format!("Bearer {token}"))
        .map_err(|_| Error::Malformed("the token holds characters that no token has".into()))?;
    header.set_sensitive(true);
    Ok(header)
}

impl Route {
    async fn send(&self, request: Request) -> Result<Response, Error> {
        let deadlines = Deadlines::of_request(&request);
        let (response, connection) = match self {
            Self::Local(service) => {
                let Ok(response) = within(deadlines, service.clone().oneshot(request)).await?;
                (response, None)
            }
            Self::Remote(remote) => remote.send(request, deadlines).await.map(|(it, on)| (it, Some(on)))?,
        };
        Ok(match deadlines.progress {
            Some(limit) => response.map(|body| Watched::new(body, limit, connection).boxed_unsync()),
            None => response,
        })
    }
}

impl Remote {
    /// A read whose connection is given up is sent once more, on a new one.
    async fn send(&self, mut request: Request, deadlines: Deadlines) -> Result<(Response, Arc<Connection>), Error> {
        let _wait = Wait::begin("server", format!("{} {}", request.method(), request.uri().path()));
        request.headers_mut().insert(AUTHORIZATION, self.authorization.read().clone());
        // The server names the owner of a field after it.
        request.headers_mut().entry(USER_AGENT).or_insert(HeaderValue::from_static("drover"));
        let (head, body) = request.into_parts();
        let is_read = head.method == Method::GET && http_body::Body::size_hint(&body).exact() == Some(0);
        // Only whoever tries again gains by an early verdict. For a person's write, a server that has paused may return.
        let probes = is_read || self.retries_writes.load(Ordering::Relaxed);
        let (copy, mut connection) = (is_read.then(|| head.clone()), self.dialer.connection().await?);
        let mut answer = ask(&connection, Request::from_parts(head, body), deadlines, probes).await;
        if let Some(head) = copy.filter(|_| answer.is_err() && connection.is_given_up()) {
            connection = self.dialer.connection().await?;
            answer = ask(&connection, Request::from_parts(head, Body::default()), deadlines, probes).await;
        }
        Ok((answer?, connection))
    }
}

async fn ask(
    connection: &Arc<Connection>,
    request: Request,
    deadlines: Deadlines,
    probes: bool,
) -> Result<Response, Error> {
    // An upload that has no deadline cannot be moved, so it is left to the connection's pings, which are more patient.
    let can_move = deadlines.answer.is_some();
    let answer = tokio::select! {
        biased;
        answer = within(deadlines, connection.exchange(request)) => answer.flatten(),
        () = connection.given_up(), if can_move => Err(silence()),
        never = connection.keep_probing(), if can_move && probes => never,
    };
    match &answer {
        Ok(response) if response.status() == http::StatusCode::SERVICE_UNAVAILABLE => connection.retire_unless_new(),
        Ok(_) => {}
        Err(_) => {
            connection.retire();
            connection.probe();
        }
    }
    answer
}

async fn within<T>(deadlines: Deadlines, answer: impl Future<Output = T>) -> Result<T, Error> {
    match deadlines.answer {
        Some(limit) => tokio::time::timeout(limit, answer).await.map_err(|_| Error::Timeout(limit)),
        None => Ok(answer.await),
    }
}

pub(crate) fn boxed<B>(body: B) -> Body
where
    B: http_body::Body<Data = Bytes, Error: std::error::Error + 'static> + Send + 'static,
{
    body.map_err(|error| Error::Broken(root_cause(&error))).boxed_unsync()
}

/// A request body that is sent as it is produced.
pub fn stream_body(pieces: impl Stream<Item = std::io::Result<Bytes>> + Send + 'static) -> Body {
    boxed(StreamBody::new(pieces.map_ok(http_body::Frame::data)))
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;

    use super::*;

    #[tokio::test]
    async fn no_more_requests_wait_for_an_answer_than_there_are_turns() {
        static WAITING: AtomicUsize = AtomicUsize::new(0);
        static MOST: AtomicUsize = AtomicUsize::new(0);
        let server = tower::service_fn(|_: Request| async {
            MOST.fetch_max(WAITING.fetch_add(1, Ordering::SeqCst) + 1, Ordering::SeqCst);
            for _ in 0..10 {
                tokio::task::yield_now().await;
            }
            WAITING.fetch_sub(1, Ordering::SeqCst);
            Ok::<_, Infallible>(http::Response::new(Full::<Bytes>::default()))
        });
        let kube = Client::local(server).in_turns(Semaphore::new(3).into()).kube();
        let requests = (0..20).map(|_| kube.send(http::Request::new(kube::client::Body::empty())));
        // All answers are still open, as watches are.
        let answers = futures::future::try_join_all(requests).await.unwrap();
        assert_eq!((answers.len(), MOST.load(Ordering::SeqCst)), (20, 3));
    }
}

//! A proxy that speaks TLS and HTTP/2 to an agent, so that one stream can stall while the connection stays healthy.

use std::collections::HashMap;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use drover_client::{Access, Client, Deadlines, Error, JoinToken, Response, Trust, crypto_provider, stream_body};
use drover_schemas::protocol::SERVER_NAME;
use futures::{StreamExt, TryStreamExt, stream};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use rcgen::{BasicConstraints, CertificateParams, IsCa, Issuer, KeyPair};
use tokio::net::TcpListener;
use tokio::task::{AbortHandle, JoinSet};

use crate::api::RUNTIME;
use crate::{Cluster, HalfOpen, own_address};

pub struct Proxy {
    pub url: String,
    /// It counts the bytes of TLS, those of handshakes too.
    pub half_open: HalfOpen,
    upstream: Arc<Upstream>,
    task: AbortHandle,
}

struct Upstream {
    access: Access,
    /// By token.
    clients: Mutex<HashMap<String, Client>>,
    stalls: AtomicUsize,
}

impl Proxy {
    /// Writes a join token that trusts the proxy to the sandbox's file `proxy-token`.
    pub fn before(cluster: &Cluster) -> Self {
        let path = |name: &str| cluster.sandbox.path(name);
        Self::to(&cluster.api.access, &path("server-1/join-token"), &path("proxy-token"))
    }

    pub fn to(access: &Access, join_token: &Path, proxy_token: &Path) -> Self {
        let (tls, authority_hash) = certify().expect("certificates can be made");
        let real: JoinToken = std::fs::read_to_string(join_token).expect("a file").parse().expect("a token");
        std::fs::write(proxy_token, JoinToken { authority_hash, ..real }.to_string()).expect("the sandbox is writable");
        let listener = RUNTIME.block_on(TcpListener::bind((own_address(), 0))).expect("a free port");
        let url = format!("https://{}", listener.local_addr().expect("it is bound"));
        let upstream = Arc::new(Upstream { access: access.clone(), clients: Mutex::default(), stalls: 0.into() });
        let half_open = HalfOpen::default();
        let (shared, fault) = (upstream.clone(), half_open.clone());
        let task = RUNTIME.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                let (tls, upstream, stream) = (tls.clone(), shared.clone(), fault.wrap(stream));
                connections.spawn(async move {
                    let service = hyper::service::service_fn(move |request| upstream.clone().forward(request));
                    let stream = TokioIo::new(tls.accept(stream).await.ok()?);
                    hyper::server::conn::http2::Builder::new(TokioExecutor::new())
                        .serve_connection(stream, service)
                        .await
                        .ok()
                });
            }
        });
        Self { url, half_open, upstream, task: task.abort_handle() }
    }

    /// The next `count` watches that have an object to pass on stop for good in its middle.
    pub fn stall_watches(&self, count: usize) {
        self.upstream.stalls.store(count, Ordering::SeqCst);
    }

    pub fn stalls_left(&self) -> usize {
        self.upstream.stalls.load(Ordering::SeqCst)
    }
}

impl Upstream {
    async fn forward(self: Arc<Self>, request: http::Request<Incoming>) -> Result<Response, Error> {
        let (mut head, body) = request.into_parts();
        let token = head
            .headers
            .get("authorization")
            .and_then(|it| it.to_str().ok())
            .unwrap_or_default()
            .replace("Bearer ", "");
        let connect =
            |token: &String| Client::new(Access { token: token.clone(), ..self.access.clone() }).expect("a client");
        let client = self.clients.lock().expect("no panic").entry(token).or_insert_with_key(connect).clone();
        let is_watch = head.uri.query().is_some_and(|query| query.contains("watch=true"));
        head.uri = head.uri.path_and_query().expect("a path").clone().into();
        // Whatever notices a dead stream must be the agent.
        head.extensions.insert(Deadlines::UPLOAD);
        let body = stream_body(body.into_data_stream().map_err(std::io::Error::other));
        let response = match client.send(http::Request::from_parts(head, body)).await {
            Err(Error::Refused(status)) => {
                return Ok(http::Response::builder()
                    .status(status.code)
                    .body(stream_body(stream::empty()))
                    .expect("a response"));
            }
            other => other?,
        };
        Ok(response.map(|body| {
            stream_body(body.into_data_stream().map_err(std::io::Error::other).flat_map(move |piece| {
                let has_object = |piece: &[u8]| is_watch && String::from_utf8_lossy(piece).contains("\"spec\"");
                match piece {
                    Ok(piece)
                        if has_object(&piece)
                            && self
                                .stalls
                                .try_update(Ordering::SeqCst, Ordering::SeqCst, |left| left.checked_sub(1))
                                .is_ok() =>
                    {
                        stream::iter([Ok(piece.slice(..100))]).chain(stream::pending()).boxed()
                    }
                    other => stream::iter([other]).boxed(),
                }
            }))
        }))
    }
}

fn certify() -> Result<(tokio_rustls::TlsAcceptor, [u8; 32]), Box<dyn std::error::Error>> {
    let (mut authority, authority_key, key) =
        (CertificateParams::default(), KeyPair::generate()?, KeyPair::generate()?);
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(rcgen::DnType::CommonName, "proxy");
    let root = authority.self_signed(&authority_key)?.der().clone();
    let leaf = CertificateParams::new([SERVER_NAME.into()])?.signed_by(&key, &Issuer::new(authority, authority_key))?;
    let (hash, key) = (Trust::hash_of(&root), rustls::pki_types::PrivateKeyDer::Pkcs8(key.serialize_der().into()));
    let builder =
        rustls::ServerConfig::builder_with_provider(crypto_provider()).with_safe_default_protocol_versions()?;
    Ok((Arc::new(builder.with_no_client_auth().with_single_cert(vec![leaf.der().clone(), root], key)?).into(), hash))
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.task.abort();
    }
}

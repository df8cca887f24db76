//! The other servers of the cluster. A request for logs or exec is passed to the one that holds the node's heartbeat.
//!
//! Each server names its URLs on its Lease. One of them may be a load balancer's, so a request names the server that
//! it is for, and any other refuses it.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::OnceLock;
use std::time::Duration;

use axum::body::Body;
use drover_client::{Access, Client, Deadlines, Error, ServerUrl, Trust, stream_body};
use drover_schemas::names::{DEFAULT_NAMESPACE, SYSTEM_NAMESPACE};
use drover_schemas::protocol::PEER_URLS_ANNOTATION;
use drover_schemas::{Kind, Lease};
use futures::stream::FuturesUnordered;
use futures::{StreamExt, TryStreamExt};
use http::request::Parts;
use http::{HeaderValue, Method, StatusCode};
use parking_lot::Mutex;

use crate::cache::{Cache, Filter};
use crate::error::ApiError;

/// Names the Lease of the server that a request is for.
pub(crate) const ADDRESSEE_HEADER: &str = "drover-server";
const ASK_WITHIN: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Peers {
    /// The hash of the cluster's authority, and a token that its servers accept.
    credentials: OnceLock<([u8; 32], String)>,
    /// By the name of a Lease, and a URL.
    clients: Mutex<HashMap<(String, String), Client>>,
}

pub(crate) struct Peer {
    key: (String, String),
    name: HeaderValue,
    client: Client,
}

impl Peers {
    pub fn trust(&self, authority_hash: [u8; 32], token: String) {
        self.credentials.get_or_init(|| (authority_hash, token));
    }

    /// The first to say that it holds a heartbeat of the node.
    pub async fn holder_of(&self, node: &str, own_name: &str, cache: &Cache) -> Option<Peer> {
        let ask = async |peer: Peer| {
            let mut request =
                Client::request(Method::GET, &format!("/apis/drover.dev/v1/nodes/{node}/heartbeat"), None::<&()>)
                    .ok()?;
            request.headers_mut().insert(ADDRESSEE_HEADER, peer.name.clone());
            let answer = tokio::time::timeout(ASK_WITHIN, peer.client.send(request)).await.ok()?;
            // Through a load balancer, a new connection may lead to the right one.
            if answer.as_ref().is_err_and(|error| error.code() == Some(StatusCode::MISDIRECTED_REQUEST.as_u16())) {
                self.clients.lock().remove(&peer.key);
            }
            answer.ok().map(|_| peer)
        };
        let asked: FuturesUnordered<_> = self.others(own_name, cache).into_iter().map(ask).collect();
        asked.filter_map(std::future::ready).next().await
    }

    fn others(&self, own_name: &str, cache: &Cache) -> Vec<Peer> {
        let Some((hash, token)) = self.credentials.get() else { return Vec::new() };
        let leases =
            cache.list(&Filter { namespace: Some(SYSTEM_NAMESPACE.into()), ..Filter::of_kind(Kind::of::<Lease>()) }).0;
        let (mut clients, mut current) = (self.clients.lock(), HashMap::new());
        for lease in leases.iter().filter(|lease| lease.name() != own_name) {
            let annotations =
                lease.parse::<Lease>().ok().and_then(|lease| lease.metadata.annotations).unwrap_or_default();
            for url in annotations.get(PEER_URLS_ANNOTATION).into_iter().flat_map(|urls| urls.split(',')) {
                let key = (lease.name().to_owned(), url.to_owned());
                let connect = || {
                    let (servers, namespace) = (vec![url.parse().ok()?], DEFAULT_NAMESPACE.into());
                    Client::new(Access { servers, trust: Trust::Pinned(*hash), token: token.clone(), namespace }).ok()
                };
                current.extend(clients.remove(&key).or_else(connect).map(|client| (key, client)));
            }
        }
        *clients = current;
        clients
            .iter()
            .filter_map(|(key, client)| {
                Some(Peer { key: key.clone(), name: key.0.parse().ok()?, client: client.clone() })
            })
            .collect()
    }
}

impl Peer {
    /// The request has been authorized here. The answer's body streams, as the request's does.
    pub async fn pass_on(&self, head: &Parts, body: Body) -> Result<Body, ApiError> {
        let path = head.uri.path_and_query().map_or("", |path| path.as_str());
        let mut request = Client::request(head.method.clone(), path, None::<&()>).map_err(ApiError::internal)?;
        *request.body_mut() = stream_body(body.into_data_stream().map_err(std::io::Error::other));
        request.headers_mut().insert(ADDRESSEE_HEADER, self.name.clone());
        request.extensions_mut().insert(Deadlines::QUIET);
        match self.client.send(request).await {
            Ok(response) => Ok(Body::new(response.into_body())),
            Err(Error::Refused(status)) if status.code == 404 => Err(ApiError::missing(status.message)),
            Err(error) => Err(ApiError::unavailable(error)),
        }
    }
}

/// Where the other servers may find one that listens on `listen`. Nothing is sent to find that out.
pub(crate) fn own_urls(
    listen: SocketAddr,
    local: &ServerUrl,
    advertised: &[ServerUrl],
    etcd: &[String],
) -> Vec<String> {
    // The others reach etcd too, so the address that faces it is likely to be within their reach.
    let facing = |url: &String| {
        let host: IpAddr = url.split("://").last()?.parse::<ServerUrl>().ok()?.host.parse().ok()?;
        let socket = UdpSocket::bind((listen.ip(), 0)).ok()?;
        socket.connect((host, listen.port())).ok()?;
        Some(ServerUrl::from(SocketAddr::new(socket.local_addr().ok()?.ip().to_canonical(), listen.port())))
    };
    let found = etcd.iter().filter(|_| listen.ip().is_unspecified()).filter_map(facing);
    let mut urls: Vec<String> =
        found.chain(advertised.iter().chain([local]).cloned()).map(|url| url.to_string()).collect();
    urls.sort();
    urls.dedup();
    urls
}

//! The other servers of the cluster. A request for logs or exec is passed to the one that holds the node's heartbeat.
//!
//! Each server names its URLs on its Lease. One of them may be a load balancer's, so a request names the server that
//! it is for, and any other refuses it.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::time::Duration;

use axum::body::Body;
use drover_client::{Access, Client, Deadlines, Error, ServerUrl, Trust, stream_body};
use drover_schemas::names::{DEFAULT_NAMESPACE, SYSTEM_NAMESPACE};
use drover_schemas::protocol::{LOG_VERSION, LOG_VERSION_HEADER, PEER_URLS_ANNOTATION, SERVER_LEASE_PREFIX};
use drover_schemas::{Kind, Lease};
use futures::stream::FuturesUnordered;
use futures::{StreamExt, TryStreamExt};
use http::{HeaderValue, Method, Response, StatusCode, Uri};
use parking_lot::Mutex;

use crate::cache::{Cache, Filter};
use crate::cluster::Known;
use crate::error::ApiError;

/// Names the Lease of the server that a request is for.
pub(crate) const ADDRESSEE_HEADER: &str = "drover-server";
const ASK_WITHIN: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Peers {
    clients: Mutex<HashMap<Way, Client>>,
}

/// The name of a Lease, a URL, and the hash of the authority that is expected there.
type Way = (String, String, [u8; 32]);

/// What a server says of itself on its Lease.
pub(crate) struct Announcement(Lease);

impl Announcement {
    pub fn all(cache: &Cache) -> Vec<Self> {
        let filter = Filter { namespace: Some(SYSTEM_NAMESPACE.into()), ..Filter::of_kind(Kind::of::<Lease>()) };
        let of_servers = cache.list(&filter).0.into_iter().filter(|it| it.name().starts_with(SERVER_LEASE_PREFIX));
        of_servers.filter_map(|lease| lease.parse().ok()).map(Self).collect()
    }

    /// Those whose Lease has not run out.
    pub fn live(cache: &Cache) -> impl Iterator<Item = Self> {
        Self::all(cache).into_iter().filter(|Self(lease)| {
            let spec = lease.spec.as_ref();
            let end =
                spec.and_then(|it| Some(it.renew_time.as_ref()?.0.as_second() + i64::from(it.lease_duration_seconds?)));
            end >= Some(jiff::Timestamp::now().as_second())
        })
    }

    pub fn name(&self) -> &str {
        self.0.metadata.name.as_deref().unwrap_or_default()
    }

    pub fn says(&self, annotation: &str) -> &str {
        self.0.metadata.annotations.as_ref().and_then(|all| all.get(annotation)).map_or("", String::as_str)
    }
}

pub(crate) struct Peer {
    key: Way,
    name: HeaderValue,
    client: Client,
}

impl Peers {
    /// The first to say that it holds a heartbeat of the node.
    pub async fn holder_of(&self, node: &str, own_name: &str, cache: &Cache, cluster: &Known) -> Option<Peer> {
        let ask = async |peer: Peer| {
            let mut request =
                Client::request(Method::GET, &format!("/apis/drover.dev/v1/nodes/{node}/heartbeat"), None::<&()>)
                    .ok()?;
            request.headers_mut().insert(ADDRESSEE_HEADER, peer.name.clone());
            let answer = tokio::time::timeout(ASK_WITHIN, peer.client.send(request)).await;
            let answer = answer.unwrap_or(Err(Error::Timeout(ASK_WITHIN)));
            // Through a load balancer, a new connection may lead to the right one. A silent one may be half open.
            let is_misdirected = |error: &Error| error.code() == Some(StatusCode::MISDIRECTED_REQUEST.as_u16());
            if answer.as_ref().is_err_and(|error| is_misdirected(error) || matches!(error, Error::Timeout(_))) {
                self.clients.lock().remove(&peer.key);
            }
            answer.ok().map(|_| peer)
        };
        let asked: FuturesUnordered<_> = self.others(own_name, cache, cluster).into_iter().map(ask).collect();
        asked.filter_map(std::future::ready).next().await
    }

    /// Each other server that answers, by the first of its URLs that leads to it.
    pub async fn reachable(&self, own_name: &str, cache: &Cache, cluster: &Known) -> Vec<Peer> {
        let mut ways: HashMap<String, Vec<Peer>> = HashMap::new();
        for peer in self.others(own_name, cache, cluster) {
            ways.entry(peer.key.0.clone()).or_default().push(peer);
        }
        // No node has this name, and only the server that is addressed says so.
        let probe = async |peer: Peer| {
            let uri = Uri::from_static("/apis/drover.dev/v1/nodes/-/heartbeat");
            let answer = tokio::time::timeout(ASK_WITHIN, peer.pass_on(Method::GET, &uri, Body::empty())).await;
            answer.is_ok_and(|answer| answer.is_err_and(|error| error.code == StatusCode::NOT_FOUND)).then_some(peer)
        };
        let mut firsts = Vec::new();
        for ways in ways.into_values() {
            let probes: FuturesUnordered<_> = ways.into_iter().map(probe).collect();
            firsts.push(async move { probes.filter_map(std::future::ready).next().await });
        }
        futures::future::join_all(firsts).await.into_iter().flatten().collect()
    }

    fn others(&self, own_name: &str, cache: &Cache, cluster: &Known) -> Vec<Peer> {
        let (mut clients, mut current) = (self.clients.lock(), HashMap::new());
        for server in Announcement::all(cache).iter().filter(|server| server.name() != own_name) {
            for url in server.says(PEER_URLS_ANNOTATION).split(',') {
                let key = (server.name().to_owned(), url.to_owned(), cluster.authority_hash);
                let connect = || {
                    let (servers, namespace) = (vec![url.parse().ok()?], DEFAULT_NAMESPACE.into());
                    let (trust, token) = (Trust::Pinned(cluster.authority_hash), cluster.signer.peer_token());
                    Client::new(Access { servers, trust, token, namespace }).ok()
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
    pub async fn pass_on(&self, method: Method, uri: &Uri, body: Body) -> Result<Body, ApiError> {
        self.exchange(method, uri, body).await.map(Response::into_body)
    }

    /// The same, with the answer's head.
    pub async fn exchange(&self, method: Method, uri: &Uri, body: Body) -> Result<Response<Body>, ApiError> {
        let path = uri.path_and_query().map_or("", |path| path.as_str());
        let mut request = Client::request(method, path, None::<&()>).map_err(ApiError::internal)?;
        *request.body_mut() = stream_body(body.into_data_stream().map_err(std::io::Error::other));
        request.headers_mut().insert(ADDRESSEE_HEADER, self.name.clone());
        request.headers_mut().insert(LOG_VERSION_HEADER, LOG_VERSION.into());
        request.extensions_mut().insert(Deadlines::QUIET);
        match self.client.send(request).await {
            Ok(response) => Ok(response.map(Body::new)),
            Err(Error::Refused(status)) if status.code == 400 => Err(ApiError::bad_request(status.message)),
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

//! One attempt to download a URL into a file.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use drover_schemas::Text;
use http::header::{CONTENT_LENGTH, HOST, LOCATION, USER_AGENT};
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Empty};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, lookup_host};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;
use url::{Host, Position, Url};

use super::ArtifactLimits;
use crate::tls;

const CONNECT_WITHIN: Duration = Duration::from_secs(10);
/// For the answer, and then for each piece of it.
const PROGRESS_WITHIN: Duration = Duration::from_secs(30);
const MOST_REDIRECTS: usize = 10;

pub(super) enum Failure {
    Passing(String),
    Final(String),
}

fn passing(error: impl std::error::Error + 'static) -> Failure {
    Failure::Passing(drover_client::chain(&error))
}

fn lasting(error: impl std::error::Error + 'static) -> Failure {
    Failure::Final(drover_client::chain(&error))
}

async fn in_time<T>(work: impl Future<Output = T>) -> Result<T, Failure> {
    timeout(PROGRESS_WITHIN, work).await.map_err(|_| Failure::Passing(format!("nothing came for {PROGRESS_WITHIN:?}")))
}

/// Where clouds hand out a machine's credentials.
pub(crate) fn is_link_local(address: IpAddr) -> bool {
    const NAT64: [u16; 6] = [0x64, 0xff9b, 0, 0, 0, 0];
    // Amazon's is of the private range.
    const AMAZON: Ipv6Addr = Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254);
    match address {
        IpAddr::V4(v4) => v4.is_link_local(),
        IpAddr::V6(v6) => {
            let translated = v6.segments().starts_with(&NAT64).then(|| Ipv4Addr::from_bits(v6.to_bits() as u32));
            v6.is_unicast_link_local()
                || v6 == AMAZON
                || v6.to_ipv4().or(translated).is_some_and(|v4| v4.is_link_local())
        }
    }
}

/// It judges the very addresses that are dialled, so neither a redirect nor a name gets around it.
fn permitted(addresses: Vec<SocketAddr>, allows_link_local: bool) -> Result<Vec<SocketAddr>, String> {
    match addresses.iter().find(|address| is_link_local(address.ip()) && !allows_link_local) {
        Some(address) => Err(format!("{} is link-local, which needs an agent with --allow-link-local", address.ip())),
        None => Ok(addresses),
    }
}

pub(super) async fn download(
    mut url: Url,
    headers: &BTreeMap<String, Text>,
    into: &Path,
    limits: ArtifactLimits,
) -> Result<(), Failure> {
    let origin = url.origin();
    for _ in 0..=MOST_REDIRECTS {
        let mut request = Request::get(&url[Position::BeforePath..Position::AfterQuery]);
        request = request.header(HOST, &url[Position::BeforeHost..Position::AfterPort]).header(USER_AGENT, "drover");
        let mut request = request.body(Empty::new()).map_err(lasting)?;
        for (name, value) in headers.iter().filter(|_| url.origin() == origin) {
            let name: http::HeaderName = name.parse().map_err(lasting)?;
            request.headers_mut().insert(name, value.parse().map_err(lasting)?);
        }
        let (response, _connection) = in_time(ask(&url, request, limits)).await??;
        let (status, location) = (response.status(), response.headers().get(LOCATION).and_then(|it| it.to_str().ok()));
        if status == StatusCode::OK {
            return store(response, into, limits).await;
        }
        let Some(location) = location.filter(|_| status.is_redirection()) else {
            let may_pass = status.is_server_error() || [408, 429].contains(&status.as_u16());
            return Err(if may_pass { Failure::Passing } else { Failure::Final }(format!(
                "the server answers {status}"
            )));
        };
        let next = url.join(location).map_err(lasting)?;
        if next.scheme() != "https" && next.scheme() != url.scheme() {
            return Err(Failure::Final(format!("it is redirected from {} to {:.20}", url.scheme(), next.scheme())));
        }
        url = next;
    }
    Err(Failure::Final(format!("it is redirected over {MOST_REDIRECTS} times")))
}

type Answer = (Response<Incoming>, AbortOnDropHandle<hyper::Result<()>>);

async fn ask(url: &Url, request: Request<Empty<Bytes>>, limits: ArtifactLimits) -> Result<Answer, Failure> {
    let host = match url.host() {
        Some(Host::Ipv6(address)) => address.to_string(),
        other => other.map(|host| host.to_string()).unwrap_or_default(),
    };
    let found = lookup_host((&*host, url.port_or_known_default().unwrap_or(80))).await.map_err(passing)?;
    let mut stream = Err(Failure::Passing(format!("{host} has no address")));
    for address in permitted(found.collect(), limits.allows_link_local).map_err(Failure::Final)? {
        let connected = timeout(CONNECT_WITHIN, TcpStream::connect(address)).await.map_err(Into::into).flatten();
        stream = connected.map_err(|error| Failure::Passing(format!("cannot connect to {address}: {error}")));
        if stream.is_ok() {
            break;
        }
    }
    if url.scheme() != "https" {
        return exchange(stream?, request).await;
    }
    let secured = tls::secure(stream?, host, true, b"http/1.1").await;
    let is_refusal = |error: &std::io::Error| error.kind() == std::io::ErrorKind::InvalidData;
    exchange(secured.map_err(|error| if is_refusal(&error) { lasting(error) } else { passing(error) })?, request).await
}

async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    request: Request<Empty<Bytes>>,
) -> Result<Answer, Failure> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.map_err(passing)?;
    let connection = AbortOnDropHandle::new(tokio::spawn(connection));
    Ok((sender.send_request(request).await.map_err(passing)?, connection))
}

async fn store(response: Response<Incoming>, into: &Path, limits: ArtifactLimits) -> Result<(), Failure> {
    let check = |bytes: u64| match bytes > limits.size.0 {
        true => Err(Failure::Final(format!("it is larger than the agent's --artifact-max-size, {}", limits.size))),
        false => Ok(()),
    };
    check(response.headers().get(CONTENT_LENGTH).and_then(|it| it.to_str().ok()?.parse().ok()).unwrap_or(0))?;
    let (mut file, mut body, mut total) =
        (tokio::fs::File::create(into).await.map_err(lasting)?, response.into_body(), 0);
    while let Some(frame) = in_time(body.frame()).await? {
        let piece = frame.map_err(passing)?.into_data().unwrap_or_default();
        total += piece.len() as u64;
        check(total)?;
        file.write_all(&piece).await.map_err(lasting)?;
    }
    file.flush().await.map_err(lasting)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_local_address_is_refused_in_every_spelling_unless_it_is_allowed() {
        let judge = |url: &str, allowed| {
            let address = Url::parse(url).unwrap().host_str().unwrap().trim_matches(['[', ']']).parse().unwrap();
            permitted(vec![([192, 0, 2, 1], 80).into(), SocketAddr::new(address, 80)], allowed)
        };
        let hosts = ["169.254.169.254", "169.254.0.1", "2852039166", "0xa9fea9fe", "[fe80::1]", "[febf::1]"];
        for host in hosts.into_iter().chain(["[::ffff:169.254.169.254]", "[64:ff9b::a9fe:a9fe]", "[fd00:ec2::254]"]) {
            let url = format!("http://{host}/");
            assert!(
                judge(&url, false).unwrap_err().contains("--allow-link-local") && judge(&url, true).is_ok(),
                "{host}"
            );
        }
        for host in ["169.253.0.1", "10.0.0.1", "127.0.0.1", "[::1]", "[fec0::1]", "[2001:db8::a9fe:a9fe]"] {
            assert!(judge(&format!("http://{host}/"), false).is_ok(), "{host}");
        }
    }
}

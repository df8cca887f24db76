//! The request of an `http` check, with the redirects that it follows.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use bytes::Bytes;
use drover_schemas::CheckTls;
use futures::StreamExt;
use http::header::{AUTHORIZATION, CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, COOKIE, HOST, LOCATION, USER_AGENT};
use http::{HeaderValue, Method, Request, StatusCode};
use http_body_util::{BodyStream, Full};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpStream, lookup_host};
use tokio::time::timeout;
use url::{Host, Position, Url};

use super::probe::secured;
use crate::addresses;
use crate::artifacts::is_link_local;

/// As in Go's client, and so on Nomad.
const MOST_REQUESTS: usize = 10;
/// The body is read so that the task does not see each check as a client that broke off. It has no part in the verdict.
const BODY_WITHIN: Duration = Duration::from_millis(50);

/// One request, and where it is sent.
struct Hop {
    url: Url,
    request: Request<Bytes>,
}

/// `stream` leads to the task. `reserved` are the ports that its allocation has on the node.
pub(super) async fn check(
    stream: TcpStream,
    tls: Option<&CheckTls>,
    request: Request<Bytes>,
    reserved: &[u16],
) -> Result<(), String> {
    let mut title = format!("{} {}", request.method(), request.uri());
    follow(stream, tls, request, reserved, &mut title).await.map_err(|cause| format!("{title}: {cause}"))
}

async fn follow(
    mut stream: TcpStream,
    tls: Option<&CheckTls>,
    request: Request<Bytes>,
    reserved: &[u16],
    title: &mut String,
) -> Result<(), String> {
    let (address, scheme) = (stream.peer_addr().map_err(text)?, if tls.is_some() { "https" } else { "http" });
    let own = Url::parse(&format!("{scheme}://{address}{}", request.uri())).map_err(text)?;
    let (mut hop, first) = (Hop { url: own.clone(), request }, title.clone());
    for sent in 1.. {
        let settings = (hop.url.scheme() == "https").then(|| {
            let given = tls.and_then(|it| it.server_name.clone()).filter(|_| hop.url.host() == own.host());
            CheckTls {
                server_name: given.or(Some(host_of(&hop.url))),
                skip_verify: tls.is_some_and(|it| it.skip_verify),
            }
        });
        let (status, location) = hop.send(stream, settings.as_ref()).await?;
        match location.filter(|_| matches!(status.as_u16(), 301..=303 | 307 | 308)) {
            None if status.is_success() || status.is_redirection() => break,
            None => return Err(status.to_string()),
            Some(_) if sent == MOST_REQUESTS => return Err(format!("it is still redirected after {sent} requests")),
            Some(location) => hop = hop.redirected(status, &location, &own)?,
        }
        // A query or a user may hold a credential.
        *title = format!("{first}, redirected to {}{:.100}", hop.url.origin().ascii_serialization(), hop.url.path());
        stream = dial(&hop.url, address, reserved).await?;
    }
    Ok(())
}

impl Hop {
    /// Returns the answer's status and its `Location`.
    async fn send(&self, stream: TcpStream, tls: Option<&CheckTls>) -> Result<(StatusCode, Option<String>), String> {
        let mut request = self.request.clone().map(Full::new);
        let headers = request.headers_mut();
        headers.entry(HOST).or_insert(self.url[Position::BeforeHost..Position::AfterPort].parse().map_err(text)?);
        headers.entry(USER_AGENT).or_insert(HeaderValue::from_static("drover-check"));
        headers.insert(CONNECTION, HeaderValue::from_static("close"));
        let stream = TokioIo::new(secured(stream, tls, b"http/1.1").await?);
        let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await.map_err(text)?;
        let exchange = async move {
            let (head, body) = sender.send_request(request).await.map_err(text)?.into_parts();
            let _ = timeout(BODY_WITHIN, BodyStream::new(body).for_each(async |_| ())).await;
            let location = head.headers.get(LOCATION).filter(|it| !it.is_empty());
            Ok((head.status, location.map(|it| String::from_utf8_lossy(it.as_bytes()).into_owned())))
        };
        tokio::select! {
            outcome = exchange => outcome,
            never = async { let _ = connection.await; std::future::pending().await } => never,
        }
    }

    /// `own` is the URL of the check itself.
    fn redirected(self, status: StatusCode, location: &str, own: &Url) -> Result<Self, String> {
        let Self { url: from, mut request } = self;
        let mut url = from.join(location).map_err(|cause| format!("its Location is not valid: {cause}"))?;
        if !matches!(url.scheme(), "http" | "https") {
            return Err(format!("it is redirected to a URL of the scheme {:.20}", url.scheme()));
        }
        if !matches!(status.as_u16(), 307 | 308) {
            *request.body_mut() = Bytes::new();
            request.headers_mut().remove(CONTENT_TYPE);
            request.headers_mut().remove(CONTENT_LENGTH);
            if request.method() != Method::HEAD {
                *request.method_mut() = Method::GET;
            }
        }
        // A task that builds its redirects from the check's Host header means itself.
        let named = request.headers().get(HOST).and_then(|it| it.to_str().ok());
        if url.scheme() == from.scheme() && named == Some(&url[Position::BeforeHost..Position::AfterPort]) {
            url = Url::parse(&format!("{}{}", &from[..Position::BeforePath], &url[Position::BeforePath..]))
                .map_err(text)?;
        }
        if url.origin() != from.origin() {
            request.headers_mut().remove(HOST);
        }
        if url.host() != own.host() {
            // The agent is outside the task's network, so it does no more there than fetching an artifact would.
            if !request.method().is_safe() {
                return Err(format!("it is redirected to another host, where no {} is sent", request.method()));
            }
            request.headers_mut().remove(AUTHORIZATION);
            request.headers_mut().remove(COOKIE);
        }
        *request.uri_mut() = url[Position::BeforePath..Position::AfterQuery].parse().map_err(text)?;
        Ok(Self { url, request })
    }
}

fn host_of(url: &Url) -> String {
    match url.host() {
        Some(Host::Ipv6(address)) => address.to_string(),
        other => other.map(|host| host.to_string()).unwrap_or_default(),
    }
}

async fn dial(url: &Url, first: SocketAddr, reserved: &[u16]) -> Result<TcpStream, String> {
    let found = lookup_host((host_of(url), url.port_or_known_default().unwrap_or(80))).await.map_err(text)?;
    let (targets, machine) = (Vec::from_iter(found), addresses::of_machine().map_err(text)?);
    targets.iter().try_for_each(|target| permit(*target, first, reserved, &machine))?;
    TcpStream::connect(&targets[..]).await.map_err(text)
}

/// A task chooses its redirects, so on the node they lead only to ports that its check could have named. `first` is
/// where the check itself was sent, and `machine` has the node's addresses.
fn permit(target: SocketAddr, first: SocketAddr, reserved: &[u16], machine: &[IpAddr]) -> Result<(), String> {
    let is_node = |it: IpAddr| it.is_loopback() || it.is_unspecified() || machine.contains(&it);
    let (address, port, own) = (target.ip().to_canonical(), target.port(), first.ip().to_canonical());
    let is_named = reserved.contains(&port) || (is_node(own) && port == first.port());
    if is_link_local(address) && address != own {
        Err(format!("{address} is link-local"))
    } else if is_node(address) && !is_named {
        Err(format!("port {port} of the node is not one of its allocation's"))
    } else {
        Ok(())
    }
}

fn text(error: impl std::error::Error + 'static) -> String {
    drover_client::chain(&error)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn redirected(method: Method, status: u16, location: &str) -> Result<String, String> {
        let own = Url::parse("http://127.0.0.1:80/a/b").unwrap();
        let request = Request::builder().method(method).header(HOST, "shop.test").header(COOKIE, "c");
        let hop = Hop { url: own.clone(), request: request.body("body".into()).unwrap() };
        let Hop { url, request } = hop.redirected(StatusCode::from_u16(status).unwrap(), location, &own)?;
        let kept = Vec::from_iter([HOST, COOKIE].into_iter().filter(|name| request.headers().contains_key(name)));
        Ok(format!("{} {url} {kept:?} {}", request.method(), request.body().len()))
    }

    #[test]
    fn a_redirect_leads_to_no_port_of_the_node_but_the_allocations_own() {
        let (process, container) = ("127.0.0.1:80", "192.0.2.9:80");
        for (first, target, is_followed) in [
            (process, "127.0.0.2:80", true),
            (process, "192.0.2.1:20000", true),
            (process, "198.51.100.1:443", true),
            (container, "192.0.2.9:81", true),
            (container, "127.0.0.1:80", false),
            (process, "127.0.0.1:81", false),
            (process, "192.0.2.1:81", false),
            (process, "0.0.0.0:81", false),
            (process, "[::ffff:127.0.0.1]:81", false),
            (process, "[fe80::1]:80", false),
        ] {
            let verdict = permit(target.parse().unwrap(), first.parse().unwrap(), &[20000], &[[192, 0, 2, 1].into()]);
            assert_eq!(verdict.is_ok(), is_followed, "from {first} to {target}");
        }
    }

    #[test]
    fn a_redirect_takes_credentials_and_bodies_only_to_the_tasks_own_host() {
        for (status, location, expected) in [
            (307, "c", r#"POST http://127.0.0.1/a/c ["host", "cookie"] 4"#),
            (301, "http://shop.test/c?d", r#"GET http://127.0.0.1/c?d ["host", "cookie"] 0"#),
            (308, "https://127.0.0.1/", r#"POST https://127.0.0.1/ ["cookie"] 4"#),
            (302, "//other.test/", "GET http://other.test/ [] 0"),
        ] {
            assert_eq!(redirected(Method::POST, status, location).unwrap(), expected);
        }
        assert!(redirected(Method::POST, 307, "//other.test/").unwrap_err().contains("no POST is sent"));
    }
}

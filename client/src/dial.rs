//! Keeps one HTTP/2 connection to one of several servers, and replaces it when it closes or falls under suspicion.

use std::fmt;
use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use parking_lot::RwLock;
use rustls::CertificateError;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio::sync::{Mutex, Semaphore, oneshot};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use crate::connection::Connection;
use crate::{Body, Error, Trust};

const DEFAULT_PORT: u16 = 7646;
/// For the look-up, TCP, TLS and HTTP/2 together.
const CONNECT_WITHIN: Duration = Duration::from_secs(3);
const PING_AFTER: Duration = Duration::from_secs(5);
const STREAM_WINDOW: u32 = 1 << 20;
/// Far above the stream's, so that a stream that nobody reads cannot hold up the others.
const CONNECTION_WINDOW: u32 = 1 << 30;

/// `https://HOST:PORT`. The scheme and the port may be left out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServerUrl {
    /// A name or an address, without brackets.
    pub host: String,
    pub port: u16,
}

impl FromStr for ServerUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let malformed = || format!("{text:?} is not a server's URL, such as https://10.0.0.5:{DEFAULT_PORT}");
        if text.starts_with("http://") {
            return Err(format!("{text:?} starts with http://, and Drover speaks only https://"));
        }
        let rest = text.trim().strip_prefix("https://").unwrap_or(text.trim()).trim_end_matches('/');
        let authority: http::uri::Authority = rest.parse().map_err(|_| malformed())?;
        let port = match rest.strip_prefix(authority.host()).ok_or_else(malformed)? {
            "" => DEFAULT_PORT,
            _ => authority.port_u16().ok_or_else(malformed)?,
        };
        let host = authority.host().trim_matches(['[', ']']).to_owned();
        if host.is_empty() { Err(malformed()) } else { Ok(Self { host, port }) }
    }
}

impl From<SocketAddr> for ServerUrl {
    fn from(address: SocketAddr) -> Self {
        Self { host: address.ip().to_string(), port: address.port() }
    }
}

impl fmt::Display for ServerUrl {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(out, "https://[{host}]:{port}") } else { write!(out, "https://{host}:{port}") }
    }
}

pub(crate) struct Dialer {
    servers: Vec<ServerUrl>,
    tls: RwLock<(Trust, TlsConnector)>,
    state: Mutex<DialState>,
}

struct DialState {
    current: Option<Arc<Connection>>,
    next_server: usize,
}

impl Dialer {
    pub fn new(servers: Vec<ServerUrl>, trust: Trust) -> Result<Self, Error> {
        if servers.is_empty() {
            return Err(Error::Malformed("no server is given".into()));
        }
        // A fleet spreads over its servers.
        let state = Mutex::new(DialState { current: None, next_server: fastrand::usize(..servers.len()) });
        Ok(Self { servers, tls: connector(trust)?.into(), state })
    }

    pub fn set_trust(&self, trust: Trust) -> Result<(), Error> {
        *self.tls.write() = connector(trust)?;
        Ok(())
    }

    pub async fn connection(&self) -> Result<Arc<Connection>, Error> {
        let one_round = CONNECT_WITHIN.mul_f64(self.servers.len() as f64 + 0.5);
        let mut state = timeout(one_round, self.state.lock()).await.map_err(|_| Error::Timeout(one_round))?;
        if let Some(current) = state.current.as_ref().filter(|current| current.is_usable()) {
            return Ok(current.clone());
        }
        state.current = None;
        let mut failures = Vec::new();
        for _ in &self.servers {
            let url = &self.servers[state.next_server];
            state.next_server = (state.next_server + 1) % self.servers.len();
            match timeout(CONNECT_WITHIN, self.dial(url)).await {
                Ok(Ok(sender)) => {
                    let connection = Connection::new(url.clone(), sender);
                    return Ok(state.current.insert(Arc::new(connection)).clone());
                }
                Ok(Err(error)) => failures.push(format!("{url}: {}", explain(&error))),
                Err(_) => failures.push(format!("{url}: no answer within {CONNECT_WITHIN:?}")),
            }
        }
        Err(Error::Unreachable(failures.join("; ")))
    }

    async fn dial(&self, url: &ServerUrl) -> io::Result<SendRequest<Body>> {
        let stream = TcpStream::connect(&*resolve(url).await?).await?;
        stream.set_nodelay(true)?;
        let (trust, tls) = self.tls.read().clone();
        let name = ServerName::try_from(trust.name_for(&url.host).to_owned()).map_err(io::Error::other)?;
        let stream = tls.connect(name, stream).await?;
        let (sender, connection) = Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(PING_AFTER)
            .keep_alive_timeout(PING_AFTER)
            // Or else a connection whose requests are all abandoned early would never be found dead.
            .keep_alive_while_idle(true)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .handshake(TokioIo::new(stream))
            .await
            .map_err(io::Error::other)?;
        tokio::spawn(connection);
        Ok(sender)
    }
}

fn connector(trust: Trust) -> Result<(Trust, TlsConnector), Error> {
    let config = trust.config().map_err(|error| Error::Malformed(format!("cannot set up TLS: {error}")))?;
    Ok((trust, Arc::new(config).into()))
}

/// A look-up cannot be cancelled, so it runs on a thread that can be abandoned, and only a few may hang at once.
async fn resolve(url: &ServerUrl) -> io::Result<Vec<SocketAddr>> {
    static LOOKUPS: Semaphore = Semaphore::const_new(16);
    if let Ok(address) = url.host.parse::<IpAddr>() {
        return Ok(vec![(address, url.port).into()]);
    }
    let permit = LOOKUPS.acquire().await.map_err(io::Error::other)?;
    let (answer, answered) = oneshot::channel();
    let target = (url.host.clone(), url.port);
    std::thread::Builder::new().name("resolve".into()).spawn(move || {
        let _ = answer.send(target.to_socket_addrs().map(Iterator::collect));
        drop(permit);
    })?;
    answered.await.map_err(io::Error::other)?
}

fn explain(error: &io::Error) -> String {
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer | CertificateError::BadSignature)) => {
            "it belongs to another cluster than this credential does".into()
        }
        _ if error.kind() == io::ErrorKind::ConnectionRefused => "connection refused; is it running?".into(),
        _ => crate::chain(error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_may_omit_the_scheme_and_the_port() {
        let cases = [("a.example", "a.example:7646"), ("https://[::1]:80/", "[::1]:80"), ("10.0.0.1:9", "10.0.0.1:9")];
        for (typed, meant) in cases {
            assert_eq!(typed.parse::<ServerUrl>().unwrap().to_string(), format!("https://{meant}"));
        }
        for typed in ["http://a", "", "a:99999", "https://a/path", "user@a", "a:"] {
            assert!(typed.parse::<ServerUrl>().is_err(), "{typed}");
        }
    }
}

//! The connections to etcd: one for each member, of which one is in use until it fails.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use etcd_client::{Certificate, Client, ConnectOptions, Error, Identity, TlsOptions};
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

use super::StoreError;

pub(super) const CALL_WITHIN: Duration = Duration::from_secs(3);

/// How to reach etcd, and which of its keys are Drover's.
#[derive(Clone, Debug, Default)]
pub struct EtcdAccess {
    pub urls: Vec<String>,
    /// Default: `/drover`.
    pub prefix: Option<String>,
    pub ca_file: Option<PathBuf>,
    /// The files of a client certificate and of its key.
    pub identity: Option<(PathBuf, PathBuf)>,
    /// A name, and the file of its password.
    pub user: Option<(String, PathBuf)>,
    /// Compaction takes the history of every key, so a shared etcd may leave it to someone else.
    pub leaves_history: bool,
}

impl EtcdAccess {
    fn options(&self) -> Result<ConnectOptions, String> {
        let read = |flag: &str, path: &Path| {
            let text = std::fs::read(path).map_err(|error| error.to_string());
            let text = text.and_then(|bytes| drover_schemas::yaml::decode_text(&bytes));
            text.map_err(|cause| format!("cannot read {flag} {}: {cause}", path.display()))
        };
        let pem = |flag: &str, path: &Path, label: &str| match read(flag, path)? {
            text if text.contains(&format!("{label}-----")) => Ok(text),
            _ => Err(format!("{flag} {} holds no {} in PEM", path.display(), label.to_lowercase())),
        };
        let mut options = ConnectOptions::new()
            .with_connect_timeout(CALL_WITHIN)
            .with_keep_alive(Duration::from_secs(10), CALL_WITHIN)
            .with_keep_alive_while_idle(false)
            // A member that is cut off from the rest then refuses at once, and ends its watches.
            .with_require_leader(true);
        let secure = self.urls.iter().filter(|url| url.starts_with("https://")).count();
        match &self.ca_file {
            _ if self.urls.is_empty() => return Err("give URLs such as http://127.0.0.1:2379".into()),
            None if secure > 0 => return Err("https:// needs --etcd-ca-file".into()),
            None if self.identity.is_none() => {}
            Some(path) if secure == self.urls.len() => {
                let authority = Certificate::from_pem(pem("--etcd-ca-file", path, "CERTIFICATE")?);
                let mut tls = TlsOptions::new().ca_certificate(authority);
                if let Some((certificate, key)) = &self.identity {
                    let certificate = pem("--etcd-cert-file", certificate, "CERTIFICATE")?;
                    tls = tls.identity(Identity::from_pem(certificate, pem("--etcd-key-file", key, "PRIVATE KEY")?));
                }
                options = options.with_tls(tls);
            }
            _ => return Err("certificates are given, so every URL must start with https://".into()),
        }
        if let Some((name, path)) = &self.user {
            let password = read("--etcd-password-file", path)?;
            options = options.with_user(name, password.trim_end_matches(['\r', '\n'])).with_auto_token_refresh(true);
        }
        Ok(options)
    }
}

pub(super) struct Members {
    pub name: String,
    access: EtcdAccess,
    /// Each is made when it is needed, from the files as they are then. So a renewed certificate needs no restart.
    links: Vec<Mutex<Option<Arc<Link>>>>,
    current: AtomicUsize,
}

/// One connection to a member.
struct Link {
    client: Client,
    has_answered: AtomicBool,
    /// A call on it has failed, so further calls take a new one.
    is_retired: AtomicBool,
    /// A call on it has got no answer, so those under way end too.
    given_up: CancellationToken,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Repeat {
    /// The call has no effect, or the same one each time.
    Always,
    IfUnsent,
}

struct Failure {
    error: StoreError,
    is_unsent: bool,
}

impl Members {
    pub fn new(access: &EtcdAccess) -> Result<Self, StoreError> {
        let name = format!("etcd at {}", access.urls.join(","));
        access.options().map_err(|cause| StoreError::Refused { store: name.clone(), cause })?;
        let links = access.urls.iter().map(|_| Mutex::default()).collect();
        Ok(Self { name, access: access.clone(), links, current: 0.into() })
    }

    /// Runs a call on the member in use, within the deadline, and if it may be repeated on each of the others.
    pub async fn call<T, F>(&self, repeat: Repeat, call: impl Fn(Client) -> F) -> Result<T, StoreError>
    where
        F: Future<Output = Result<T, Error>>,
    {
        self.open(repeat, call).await.map(|(answer, _)| answer)
    }

    /// As [`Self::call`], for a stream. The token is cancelled when the stream's connection is given up.
    pub async fn open<T, F>(
        &self,
        repeat: Repeat,
        call: impl Fn(Client) -> F,
    ) -> Result<(T, CancellationToken), StoreError>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let (mut untried, mut may_redial) = (self.links.len(), true);
        loop {
            let (used, deadline) = (self.current.load(Ordering::Relaxed), Instant::now() + CALL_WITHIN);
            let late = || self.failure(format!("no answer within {CALL_WITHIN:?}"), false);
            let failure = match timeout_at(deadline, self.link(used)).await.unwrap_or_else(|_| Err(late())) {
                Ok(link) => {
                    let answer = timeout_at(deadline, link.given_up.run_until_cancelled(call(link.client.clone())));
                    let failure = match answer.await {
                        Ok(Some(Ok(answer))) => {
                            link.has_answered.store(true, Ordering::Relaxed);
                            return Ok((answer, link.given_up.clone()));
                        }
                        Ok(Some(Err(error))) => self.failure(describe(&error), is_unsent(&error)),
                        Ok(None) | Err(_) => {
                            // The connection may be half open, so all else that is on it moves too.
                            link.given_up.cancel();
                            // What has failed may be that one connection, and not the member.
                            let has_worked = link.has_answered.load(Ordering::Relaxed);
                            untried += usize::from(has_worked && std::mem::take(&mut may_redial));
                            late()
                        }
                    };
                    if matches!(failure.error, StoreError::Full { .. }) {
                        return Err(failure.error);
                    }
                    link.is_retired.store(true, Ordering::Relaxed);
                    failure
                }
                Err(failure) => failure,
            };
            let next = (used + 1) % self.links.len();
            let _ = self.current.compare_exchange(used, next, Ordering::Relaxed, Ordering::Relaxed);
            untried -= 1;
            if untried == 0 || !(failure.is_unsent || repeat == Repeat::Always) {
                return Err(failure.error);
            }
        }
    }

    async fn link(&self, member: usize) -> Result<Arc<Link>, Failure> {
        let mut slot = self.links[member].lock().await;
        if let Some(link) = slot.as_ref().filter(|link| !link.is_retired.load(Ordering::Relaxed)) {
            return Ok(link.clone());
        }
        *slot = None;
        let options = self.access.options().map_err(|cause| self.failure(cause, true))?;
        let client = Client::connect([&self.access.urls[member]], Some(options)).await;
        let client = client.map_err(|error| self.failure(describe(&error), true))?;
        let (has_answered, is_retired, given_up) = Default::default();
        Ok(slot.insert(Arc::new(Link { client, has_answered, is_retired, given_up })).clone())
    }

    fn failure(&self, cause: String, is_unsent: bool) -> Failure {
        let store = self.name.clone();
        let error = if cause.contains("database space exceeded") {
            StoreError::Full { store, cause }
        } else {
            StoreError::Unavailable { store, cause }
        };
        Failure { error, is_unsent }
    }
}

fn causes(error: &Error) -> impl Iterator<Item = &(dyn std::error::Error + 'static)> {
    let first = match error {
        Error::GRpcStatus(status) => std::error::Error::source(status),
        Error::TransportError(error) => std::error::Error::source(error),
        _ => None,
    };
    std::iter::successors(first, |cause| cause.source())
}

fn is_unsent(error: &Error) -> bool {
    let kind = causes(error).find_map(|cause| cause.downcast_ref::<std::io::Error>()).map(std::io::Error::kind);
    kind == Some(std::io::ErrorKind::ConnectionRefused)
}

fn describe(error: &Error) -> String {
    match (causes(error).last(), error) {
        (Some(cause), _) => cause.to_string(),
        (None, Error::GRpcStatus(status)) => status.message().to_owned(),
        (None, other) => other.to_string(),
    }
}

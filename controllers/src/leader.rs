//! Leadership: a Lease says who should lead, and a term makes sure that nobody else can.
//!
//! The term is the version of a second Lease, which only a takeover writes. Every write of the controllers names it,
//! and the store compares it in the same transaction. So the timing here decides only how soon a leader is replaced.
//! A lone server has no rival, so its lead does not run out while its store is only slow.

use std::pin::pin;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use drover_client::{Client, Error, retry_delay};
use drover_schemas::names::SYSTEM_NAMESPACE;
use drover_schemas::protocol::{LEADER_LEASE, SERVER_LEASE_PREFIX, TERM_LEASE, version_number};
use drover_schemas::{Lease, LeaseSpec, ObjectMeta};
use drover_telemetry::metrics::Counter;
use futures::StreamExt;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::Api;
use kube::api::{ListParams, PostParams};
use kube::runtime::watcher::{self, Event};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

const LEASE_SECONDS: u8 = 5;
const LEASE: Duration = Duration::from_secs(LEASE_SECONDS as u64);
const RENEW_EVERY: Duration = Duration::from_millis(1500);
/// A write that takes longer is slow.
const LOOK_FOR_RIVALS_AFTER: Duration = Duration::from_secs(1);

pub(crate) static TAKEOVERS: LazyLock<Counter> = LazyLock::new(Counter::default);

/// One of the two Leases, as this process writes it.
#[derive(Clone)]
struct Leases {
    api: Api<Lease>,
    /// `SERVER/PROCESS`.
    identity: String,
}

impl Leases {
    /// Writes a Lease in our name, if it is still at `version`. Returns its new version.
    async fn claim(&self, name: &str, version: Option<u64>) -> Result<u64, Error> {
        let resource_version = version.map(|version| version.to_string());
        let spec = LeaseSpec {
            holder_identity: Some(self.identity.clone()),
            lease_duration_seconds: Some(LEASE_SECONDS.into()),
            renew_time: Some(MicroTime(jiff::Timestamp::now())),
            ..LeaseSpec::default()
        };
        let lease = Lease {
            metadata: ObjectMeta { name: Some(name.into()), resource_version, ..ObjectMeta::default() },
            spec: Some(spec),
        };
        let written = match version {
            Some(_) => self.api.replace(name, &PostParams::default(), &lease).await?,
            None => self.api.create(&PostParams::default(), &lease).await?,
        };
        Ok(version_of(&written))
    }

    /// Whether no other server has a Lease that has not run out. It takes only a read, which waits for no disk.
    async fn is_alone(&self) -> bool {
        let (server, _) = self.identity.rsplit_once('/').unwrap_or_default();
        let is_rivals = |lease: &Lease| {
            let owner = lease.metadata.name.as_deref().and_then(|name| name.strip_prefix(SERVER_LEASE_PREFIX));
            let spec = lease.spec.as_ref();
            let end =
                spec.and_then(|it| Some(it.renew_time.as_ref()?.0.as_second() + i64::from(it.lease_duration_seconds?)));
            owner.is_some_and(|owner| owner != server) && end >= Some(jiff::Timestamp::now().as_second())
        };
        self.api.list(&ListParams::default()).await.is_ok_and(|leases| !leases.iter().any(is_rivals))
    }

    /// Writes again a Lease that we hold, whatever became of our last write. `None` if it is no longer ours.
    async fn reclaim(&self, name: &str, on_failure: impl Fn()) -> Option<u64> {
        for failures in 0.. {
            match self.api.get_opt(name).await {
                Ok(Some(lease)) if holder(&lease) == self.identity => {
                    if let Ok(version) = self.claim(name, Some(version_of(&lease))).await {
                        return Some(version);
                    }
                }
                Ok(_) => break,
                Err(_) => {}
            }
            on_failure();
            sleep(retry_delay(failures)).await;
        }
        None
    }
}

fn version_of(lease: &Lease) -> u64 {
    version_number(&lease.metadata.resource_version).unwrap_or(0)
}

fn holder(lease: &Lease) -> &str {
    lease.spec.as_ref().and_then(|spec| spec.holder_identity.as_deref()).unwrap_or_default()
}

pub(crate) struct Candidate {
    leases: Leases,
    /// Whose Lease need not be waited out: at first any earlier process of this server, which its folder's lock
    /// proves dead, and afterwards only this process.
    heir_of: String,
}

impl Candidate {
    pub fn new(client: &Client, server_id: &str) -> Self {
        let identity = format!("{server_id}/{}", jiff::Timestamp::now().as_microsecond());
        let leases = Leases { api: Api::namespaced(client.kube(), SYSTEM_NAMESPACE), identity };
        Self { leases, heir_of: format!("{server_id}/") }
    }

    pub async fn acquire(&mut self) -> Leadership {
        let mut failures = 0;
        loop {
            let vacant = self.vacancy().await;
            let started = Instant::now();
            match self.take_over(vacant).await {
                Ok(term) => {
                    self.heir_of.clone_from(&self.leases.identity);
                    TAKEOVERS.inc();
                    let is_slow_and_alone = started.elapsed() > LOOK_FOR_RIVALS_AFTER && self.leases.is_alone().await;
                    return self.leadership(term, if is_slow_and_alone { Instant::now() } else { started });
                }
                Err(error) => tracing::debug!("cannot take the lead: {error}"),
            }
            failures += 1;
            sleep(retry_delay(failures)).await;
        }
    }

    pub fn leadership(&self, term: u64, since: Instant) -> Leadership {
        Leadership { leases: self.leases.clone(), term: term.into(), expires: watch::Sender::new(since + LEASE) }
    }

    /// Frees the Lease if it is ours. If that fails, it runs out.
    pub async fn withdraw(self) {
        let free = async {
            // A renewal that was under way may land in between.
            while let Some(lease) =
                self.leases.api.get_opt(LEADER_LEASE).await?.filter(|it| holder(it) == self.leases.identity)
            {
                let nobody = Leases { identity: String::new(), ..self.leases.clone() };
                match nobody.claim(LEADER_LEASE, Some(version_of(&lease))).await {
                    Err(error) if error.code() == Some(409) => {}
                    other => return other.map(drop),
                }
            }
            Ok::<_, Error>(())
        };
        let _ = timeout_at(Instant::now() + RENEW_EVERY, free).await;
    }

    /// Waits until the Lease is free, or has stood still for its duration by our clock. Returns its version.
    async fn vacancy(&self) -> Option<u64> {
        let config = watcher::Config::default().fields(&format!("metadata.name={LEADER_LEASE}"));
        let mut events = pin!(drover_client::watch(self.leases.api.clone(), config));
        let (mut version, mut expires) = (None, None);
        loop {
            let event = match expires {
                Some(expires) => match timeout_at(expires, events.next()).await {
                    Ok(event) => event,
                    Err(_) => return version,
                },
                None => events.next().await,
            };
            match event {
                Some(Ok(Event::Apply(lease) | Event::InitApply(lease))) if version != Some(version_of(&lease)) => {
                    version = Some(version_of(&lease));
                    if holder(&lease).is_empty() || holder(&lease).starts_with(&self.heir_of) {
                        return version;
                    }
                    expires = Some(Instant::now() + LEASE);
                }
                Some(Ok(Event::InitDone)) if version.is_none() => return None,
                Some(Ok(Event::Delete(_))) | None => return None,
                Some(_) => {}
            }
        }
    }

    // The term is read first, so that a candidate that stalls in between cannot write over a later leader's.
    async fn take_over(&self, vacant: Option<u64>) -> Result<u64, Error> {
        let term = self.leases.api.get_opt(TERM_LEASE).await?.as_ref().map(version_of);
        self.leases.claim(LEADER_LEASE, vacant).await?;
        self.leases.claim(TERM_LEASE, term).await
    }
}

pub(crate) struct Leadership {
    leases: Leases,
    term: AtomicU64,
    expires: watch::Sender<Instant>,
}

impl Leadership {
    pub fn term(&self) -> u64 {
        self.term.load(Ordering::Relaxed)
    }

    /// False after a pause, when what the leader believes about who is silent is stale.
    pub fn is_fresh(&self) -> bool {
        Instant::now() < *self.expires.borrow()
    }

    /// Renews the Lease, and returns when it is lost.
    pub async fn keep(&self) {
        let renew = async {
            loop {
                let expires = *self.expires.borrow();
                sleep_until(expires - LEASE + RENEW_EVERY).await;
                let (started, has_failed) = (Instant::now(), AtomicBool::new(false));
                let renewed = tokio::select! {
                    version = self.leases.reclaim(LEADER_LEASE, || has_failed.store(true, Ordering::Relaxed)) => version,
                    never = self.last_while_alone(&has_failed) => never,
                };
                if renewed.is_none() {
                    return;
                }
                self.extend(started);
            }
        };
        let run_out = async {
            while self.is_fresh() {
                let expires = *self.expires.borrow();
                sleep_until(expires).await;
            }
        };
        tokio::select! {
            biased;
            () = run_out => {}
            () = renew => {}
        }
    }

    /// During a slow renewal. Once that has failed, agents cannot write either, and a new lead gives them time.
    async fn last_while_alone(&self, has_failed: &AtomicBool) -> ! {
        loop {
            sleep(LOOK_FOR_RIVALS_AFTER).await;
            let asked = Instant::now();
            if !has_failed.load(Ordering::Relaxed) && self.leases.is_alone().await {
                self.extend(asked);
            }
        }
    }

    /// A lead that has run out stays lost.
    fn extend(&self, from: Instant) {
        if self.is_fresh() {
            self.expires.send_modify(|expires| *expires = (from + LEASE).max(*expires));
        }
    }

    /// Begins a new term. A write of the old one has then either been made, or never will be. `None` if deposed.
    pub async fn settle(&self) -> Option<u64> {
        let term = self.leases.reclaim(TERM_LEASE, || ()).await?;
        self.term.store(term, Ordering::Relaxed);
        Some(term)
    }
}

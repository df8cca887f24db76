//! What can change about a node while its agent runs: its drivers and plugins, what it is running out of, and
//! damaged state.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use drover_schemas::{Driver, DriverStatus, Memory};
use futures::future::join_all;
use tokio::sync::{OnceCell, watch};
use tokio::time::timeout;

use crate::driver::layers;
use crate::fingerprint;
use crate::housekeeping::Retention;
use crate::runner::Host;
use crate::session::Profile;

const LOOK_EVERY: Duration = Duration::from_secs(2);
/// Drivers are probed at every so many looks.
const LOOKS_PER_PROBE: u32 = 5;
const PROBE_WITHIN: Duration = Duration::from_secs(3);
/// A file system is under pressure once less than a twentieth of its inodes is free, and fewer than these.
const MOST_INODES_KEPT_FREE: u64 = 50_000;

pub(crate) struct Health {
    host: Arc<Host>,
    retention: Retention,
    /// Those that last for as long as this process.
    complaints: Vec<String>,
    profile: watch::Sender<Profile>,
}

impl Health {
    pub async fn first_look(host: Arc<Host>, profile: Profile, retention: Retention) -> Self {
        let health =
            Self { host, retention, complaints: profile.complaints.clone(), profile: watch::Sender::new(profile) };
        health.look(true).await;
        health
    }

    pub fn profile(&self) -> watch::Receiver<Profile> {
        self.profile.subscribe()
    }

    pub async fn keep(self) {
        let mut shortages = self.host.pressure.subscribe();
        for look in (1..=LOOKS_PER_PROBE).cycle() {
            tokio::select! {
                _ = timeout(LOOK_EVERY, self.host.volumes.plugins.changed()) => {}
                Ok(()) = shortages.changed() => {}
            }
            self.look(look == LOOKS_PER_PROBE).await;
        }
    }

    async fn look(&self, with_drivers: bool) {
        let (mut profile, dir) = (self.profile.borrow().clone(), self.host.dir.clone());
        self.host.measure(false).await;
        profile.shortage = self.host.pressure.shortage();
        // A probe that the agent has no means to run says nothing about its driver.
        let can_probe = !profile.shortage.as_ref().is_some_and(|it| it.resource.fails_checks());
        if with_drivers && (can_probe || profile.status.drivers.is_empty()) {
            profile.status.drivers = self.probe_drivers().await;
            // A driver that fails for a moment keeps its label, or else what is constrained to it would be moved.
            profile.facts.extend(fingerprint::facts_of_drivers(&profile.status, self.host.drivers.docker.permissions));
            let settings = self.host.networks.settings.clone();
            if let Ok(modes) = fingerprint::probe(move || Ok(settings.modes())).await {
                profile.status.network_modes = modes;
            }
            let drivers = &profile.status.drivers;
            if drivers.values().all(|driver| !driver.healthy) && *drivers != self.profile.borrow().status.drivers {
                let causes: Vec<String> =
                    drivers.iter().map(|(name, driver)| format!("{name}: {}", driver.message)).collect();
                tracing::warn!("no driver works ({}); for plain processes, add --drivers raw_exec", causes.join("; "));
            }
        }
        let was_pressed = profile.disk_pressure.take().is_some();
        for path in self.host.drivers.docker.root.get().into_iter().chain([&dir.0]) {
            let Ok((size, free)) = fingerprint::disk(path.clone()).await else { continue };
            // It ends a little later than it begins, so that it does not flicker.
            let is_low = |free, least: u64| free < if was_pressed { least.saturating_add(least / 10) } else { least };
            let (inodes, free_inodes) = fingerprint::inodes(path.clone()).await.unwrap_or_default();
            let (least, fewest) = (self.retention.least_free(size), (inodes / 20).min(MOST_INODES_KEPT_FREE));
            if is_low(free, least) {
                profile.disk_pressure = Some(format!("less than {} is free in {}", Memory(least), path.display()));
            } else if is_low(free_inodes, fewest) {
                profile.disk_pressure = Some(format!("fewer than {fewest} inodes are free in {}", path.display()));
            }
        }
        let damage = fingerprint::probe(move || Ok(dir.damage()))
            .await
            .unwrap_or_else(|cause| Some(format!("its data folder: {cause}")));
        profile.complaints =
            self.complaints.iter().chain(self.host.complaints.lock().values()).cloned().chain(damage).collect();
        profile.status.csi_plugins = self.host.volumes.plugins.status();
        self.profile.send_if_modified(|shown| std::mem::replace(shown, profile) != *shown);
    }

    async fn probe_drivers(&self) -> BTreeMap<String, DriverStatus> {
        // It starts a process, and several drivers depend on it.
        let (exec, isolation) = (self.host.drivers.get(Driver::Exec), OnceCell::new());
        let ask = async |name: Driver| {
            if matches!(name, Driver::Java | Driver::Qemu) {
                layers::probe(name).await?;
            }
            match name.is_sandbox() {
                true => isolation.get_or_init(|| exec.probe()).await.clone(),
                false => self.host.drivers.get(name).probe().await,
            }
        };
        let probe = async |name: &Driver| {
            let outcome = timeout(PROBE_WITHIN, ask(*name)).await;
            let cause = outcome.unwrap_or_else(|_| Err(format!("no answer within {PROBE_WITHIN:?}"))).err();
            (name.name().to_owned(), DriverStatus { healthy: cause.is_none(), message: cause.unwrap_or_default() })
        };
        join_all(self.host.drivers.offered.iter().map(probe)).await.into_iter().collect()
    }
}

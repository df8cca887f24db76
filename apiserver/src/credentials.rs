//! Keeps what a server hands out in step with the cluster: its certificates, and the files in its data folder.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use drover_client::{Access, ServerUrl, chain, files};
use drover_schemas::protocol::HOST_KUBECONFIG;
use parking_lot::Mutex;

use crate::access::Gate;
use crate::certificates::Certificates;
use crate::cluster::Known;
use crate::store::Version;

pub(crate) const KUBECONFIG: &str = "kubeconfig";
const REFRESH_EVERY: Duration = Duration::from_secs(1);

pub(crate) struct Credentials {
    pub dir: PathBuf,
    pub advertised_url: ServerUrl,
    pub local_url: ServerUrl,
    pub certificates: Arc<Certificates>,
    /// The version of the cluster's record that the files show.
    pub written: Mutex<Option<Version>>,
}

impl Credentials {
    pub async fn keep_current(&self, gate: &Gate) -> ! {
        let mut last_fault = None;
        loop {
            tokio::time::sleep(REFRESH_EVERY).await;
            let fault = self.refresh(gate).and(self.certificates.reload_own()).err();
            if let Some(cause) = fault.as_ref().filter(|_| fault != last_fault) {
                tracing::warn!("{cause}");
            }
            last_fault = fault;
        }
    }

    pub fn refresh(&self, gate: &Gate) -> Result<(), String> {
        let mut written = self.written.lock();
        let cluster = gate.cluster().map_err(|error| error.message)?;
        self.certificates.renew(&cluster)?;
        if *written != Some(cluster.version) {
            // It is new at every start, and a full disk must not keep the server from serving reads.
            let for_host =
                self.write(HOST_KUBECONFIG, &self.kubeconfig(&self.local_url, &cluster, "host", &gate.host_token)?);
            self.write_lasting(&cluster)?;
            *written = for_host.inspect_err(|cause| tracing::debug!("{cause}")).ok().map(|()| cluster.version);
        }
        Ok(())
    }

    /// The kubeconfig is written last, so whoever waits for it finds the other files too.
    fn write_lasting(&self, cluster: &Known) -> Result<(), String> {
        let token = &cluster.record.administrator_token;
        self.write("ca.crt", &cluster.record.authority.certificate)?;
        self.write("admin-token", &format!("{token}\n"))?;
        self.write("join-token", &format!("{}\n", cluster.join_token()))?;
        self.write(KUBECONFIG, &self.kubeconfig(&self.advertised_url, cluster, "admin", token)?)
    }

    fn kubeconfig(&self, url: &ServerUrl, cluster: &Known, user: &str, token: &str) -> Result<String, String> {
        let make = if self.certificates.has_own() { Access::portable_kubeconfig } else { Access::kubeconfig };
        let config = make(url, &cluster.record.authority.certificate, user, token);
        drover_schemas::yaml::to_string(&config).map_err(|error| error.to_string())
    }

    fn write(&self, name: &str, content: &str) -> Result<(), String> {
        let path = self.dir.join(name);
        if std::fs::read(&path).ok().as_deref() == Some(content.as_bytes()) {
            return files::make_private(&path).map_err(|error| chain(&error));
        }
        files::write_atomically(&path, content.as_bytes()).map_err(|error| chain(&error))
    }
}

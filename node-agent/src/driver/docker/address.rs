//! Where Docker has put a container.

use std::net::IpAddr;

use super::{Docker, Failure, container};
use crate::driver::RunId;

impl Docker {
    /// `None` for a container that has no network of its own. Of several networks, the first by name counts.
    pub async fn address_of(&self, run: &RunId) -> Result<Option<IpAddr>, String> {
        let inspect = async { Ok::<_, Failure>(self.connect()?.inspect_container(&container::name(run), None).await?) };
        let found = inspect.await.map_err(|cause| format!("cannot find its container's address: {cause}"))?;
        if found.state.and_then(|state| state.running) != Some(true) {
            return Err("its container does not run".into());
        }
        let networks = found.network_settings.and_then(|it| it.networks).unwrap_or_default();
        let addresses = networks.into_iter().filter_map(|(name, it)| {
            Some((name, [it.ip_address, it.global_ipv6_address].iter().flatten().find_map(|it| it.parse().ok())?))
        });
        Ok(addresses.min().map(|(_, address)| address))
    }
}

//! Services: where the instances of something that groups offer are, and whether they are healthy.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::resource::{Rules, constructor, is_default, resource};

resource! {
    /// The instances of one service. The controllers keep it, for as long as an allocation of its namespace offers it.
    Service, "services", NamespaceResourceScope {
        /// Its instances.
        pub spec: ServiceSpec,
    }
}
constructor!(Service, ServiceSpec);

impl Rules for Service {}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ServiceSpec {
    /// The instances, in sets that have all but their place in common. That keeps a large service small.
    pub sets: Vec<InstanceSet>,
}

/// `ADDRESS:PORT` of each instance, by the name of its node.
pub type Endpoints = BTreeMap<String, Vec<String>>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct InstanceSet {
    /// The job that they belong to.
    pub job: String,
    /// Their group in it.
    pub group: String,
    /// They try a version that has not been promoted.
    #[serde(skip_serializing_if = "is_default")]
    pub canary: bool,
    /// The tags of each.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tags: Vec<String>,
    /// The meta of each.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub meta: BTreeMap<String, String>,
    /// `ADDRESS:PORT` of those whose checks pass, by node.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub healthy: Endpoints,
    /// The same of those that run with a failing check, or on a node that is not heard from.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub unhealthy: Endpoints,
    /// The same of those that were healthy, and that Drover is restarting in place. They get no traffic. Only the
    /// templates that restart their task still list them.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub restarting: Endpoints,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Instance<'a> {
    pub set: &'a InstanceSet,
    pub node: &'a str,
    pub endpoint: SocketAddr,
    pub is_healthy: bool,
}

impl InstanceSet {
    pub fn instances(&self) -> impl Iterator<Item = Instance<'_>> {
        let states = [(&self.healthy, true), (&self.unhealthy, false)].into_iter();
        states.flat_map(|(nodes, is_healthy)| nodes.iter().map(move |it| (it, is_healthy))).flat_map(
            move |((node, endpoints), is_healthy)| {
                let endpoints = endpoints.iter().filter_map(|endpoint| endpoint.parse().ok());
                endpoints.map(move |endpoint| Instance { set: self, node, endpoint, is_healthy })
            },
        )
    }
}

impl ServiceSpec {
    pub fn instances(&self) -> impl Iterator<Item = Instance<'_>> {
        self.sets.iter().flat_map(InstanceSet::instances)
    }

    /// The Service as a template sees it whose change restarts its task: the instances that are restarting are still
    /// healthy. Otherwise each restart of one reader would be the cause of the next.
    pub fn across_restarts(&self) -> Self {
        let mut steady = self.clone();
        for set in &mut steady.sets {
            for (node, endpoints) in std::mem::take(&mut set.restarting) {
                set.healthy.entry(node).or_default().extend(endpoints);
            }
        }
        steady
    }
}

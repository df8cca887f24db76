//! A group's ports, and the network that its tasks may share.

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::rules::check_names;
use crate::resource::is_default;
use crate::{FieldPath, Group, Problem, Text, names};

const CNI_PREFIX: &str = "cni/";

/// A port on the node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Port {
    /// Unique within the group.
    pub name: String,
    /// Pins the port's number. Omitted, Drover picks one from 20000 to 31999.
    #[serde(rename = "static", skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub fixed: Option<u16>,
    /// The port within a container, or the group's `network`, to which it leads. Omitted, it is the same number.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub to: Option<u16>,
    /// One of the agent's `--host-network`s, whose address it has. Default: the address that the node advertises.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host_network: Option<String>,
}

/// A network namespace that the tasks of one allocation share. They reach each other on localhost.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Network {
    /// `bridge` joins the node's bridge, `cni/NAME` one of the node's CNI networks, and `none` has only loopback.
    pub mode: String,
    /// The tasks' host name, with `${NAME}` replaced as in `config`. A `raw_exec` task keeps the node's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hostname: Option<Text>,
    /// The resolver of its tasks, but for `raw_exec`. Default: the node's.
    #[serde(default, skip_serializing_if = "is_default")]
    pub dns: Dns,
    /// What its plugins are given.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cni: Cni,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Dns {
    /// The addresses of name servers, with `${NAME}` replaced as in `config`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub servers: Vec<Text>,
    /// The domains in which short names are looked up.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub searches: Vec<Text>,
    /// Options of the resolver, such as `ndots:2`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub options: Vec<Text>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Cni {
    /// They go into `CNI_ARGS`, with `${NAME}` replaced as in `config`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub args: BTreeMap<String, Text>,
}

impl Network {
    /// The name of the CNI network that it joins.
    pub fn cni_name(&self) -> Option<&str> {
        self.mode.strip_prefix(CNI_PREFIX)
    }

    pub fn is_closed(&self) -> bool {
        self.mode == "none"
    }

    fn check(&self, path: &FieldPath, problems: &mut Vec<Problem>) {
        let mut refuse =
            |broken: bool, path: FieldPath, cause: &str| problems.extend(broken.then(|| path.problem(cause)));
        let is_known =
            self.mode == "bridge" || self.is_closed() || self.cni_name().is_some_and(|it| names::file_name(it).is_ok());
        refuse(!is_known, path.field("mode"), "expected bridge, none or cni/NAME; for the host's, leave network out");
        let is_word = |text: &Text| !text.is_empty() && !text.contains(|c: char| c.is_whitespace() || c.is_control());
        refuse(!self.hostname.iter().all(is_word), path.field("hostname"), "must be one word");
        let Dns { servers, searches, options } = &self.dns;
        refuse(
            ![servers, searches, options].into_iter().flatten().all(is_word),
            path.field("dns"),
            "give single words",
        );
        let is_address = |text: &Text| text.contains("${") || text.parse::<IpAddr>().is_ok();
        refuse(!servers.iter().all(is_address), path.field("dns").field("servers"), "give IP addresses");
        let args = path.field("cni").field("args");
        refuse(self.is_closed() && !self.cni.args.is_empty(), args.clone(), "the mode none calls no plugin");
        for (key, value) in &self.cni.args {
            let is_broken = key.is_empty() || [key, &value.0].iter().any(|it| it.contains([';', '=', '\0']));
            refuse(is_broken, args.field(key), "CNI has no way to pass \";\" or \"=\"");
        }
    }
}

impl Group {
    pub(super) fn check_network(&self, path: &FieldPath, problems: &mut Vec<Problem>) {
        self.network.iter().for_each(|network| network.check(&path.field("network"), problems));
        let ports = path.field("ports");
        check_names(self.ports.iter().map(|port| &*port.name), names::part_name, "port", &ports, problems);
        if !self.ports.is_empty() && self.network.as_ref().is_some_and(Network::is_closed) {
            problems.push(ports.problem("no port leads into a network of mode none"));
        }
        let mut numbers = HashSet::new();
        for (index, port) in self.ports.iter().enumerate() {
            let holders = self.tasks.iter().filter(|task| task.config.ports.contains(&port.name)).count();
            if self.network.is_none() && (holders > 1 || (holders == 0 && port.to.is_some())) {
                let cause = "a mapped port must be in the config.ports of exactly one docker task, \
                             unless the group has a network";
                problems.push(ports.item(index).problem(cause));
            }
            if let Some(Err(cause)) = port.host_network.as_deref().map(names::part_name) {
                problems.push(ports.item(index).field("hostNetwork").problem(cause));
            }
            if let Some(number) = port.fixed.filter(|number| !numbers.insert(*number)) {
                problems.push(ports.item(index).field("static").problem(format!("port {number} is listed twice")));
            }
        }
    }
}

//! The variables that Drover gives to a task, under its own names and under Nomad's.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use crate::names::{DATACENTER_LABEL, DEFAULT_POOL};
use crate::{AllocationSpec, EnvValue, Group, META_PREFIX, Task, attributes};

pub type Variables = BTreeMap<String, String>;

/// One task of one allocation.
pub struct Subject<'a, G> {
    pub namespace: &'a str,
    pub job: &'a str,
    /// The job that launched its job.
    pub parent: Option<&'a str>,
    pub allocation: &'a str,
    pub uid: &'a str,
    pub spec: &'a AllocationSpec<G>,
    pub group: &'a Group,
    pub task: &'a Task,
    /// Of a port, on the node.
    pub address_of: &'a dyn Fn(&str) -> IpAddr,
}

/// After `DROVER_` and after `NOMAD_`.
const RENAMED: [(&str, &str); 5] =
    [("JOB", "JOB_NAME"), ("JOB", "JOB_ID"), ("GROUP", "GROUP_NAME"), ("TASK", "TASK_NAME"), ("CORES", "CPU_CORES")];
const ALIKE: [&str; 5] = ["NAMESPACE", "ALLOC_INDEX", "ALLOC_DIR", "TASK_DIR", "SECRETS_DIR"];

impl<G> Subject<'_, G> {
    /// The number on which the task is to listen.
    pub fn port_inside(&self, name: &str) -> Option<u16> {
        let is_mapped = self.group.network.is_some() || self.task.config.ports.iter().any(|it| it == name);
        let mapped = self.group.ports.iter().find(|port| port.name == name && is_mapped);
        mapped.and_then(|port| port.to).or(self.spec.ports.get(name).copied())
    }

    /// All but its folders, which only its agent knows.
    pub fn drover(&self) -> Variables {
        let Self { spec, group, task, .. } = self;
        let fixed = [
            ("NAMESPACE", self.namespace.to_owned()),
            ("JOB", self.job.to_owned()),
            ("GROUP", group.name.clone()),
            ("TASK", task.name.clone()),
            ("NODE", spec.node_name.clone()),
            ("ALLOC", self.allocation.to_owned()),
            ("ALLOC_INDEX", spec.index.to_string()),
        ];
        let granted = spec.grants.get(&task.name).into_iter().flat_map(|grant| {
            let paths = grant.devices.iter().filter_map(|device| device.split('+').next());
            [("CORES", grant.cores.as_list()), ("DEVICES", Vec::from_iter(paths).join(","))]
        });
        let named = fixed.into_iter().chain(granted.filter(|(_, value)| !value.is_empty()));
        let ports = spec.ports.iter().flat_map(|(name, number)| {
            let endpoint = SocketAddr::new((self.address_of)(name), *number);
            [
                ("PORT", self.port_inside(name).unwrap_or(*number).to_string()),
                ("HOST_PORT", number.to_string()),
                ("IP", endpoint.ip().to_string()),
                ("ADDR", endpoint.to_string()),
            ]
            .map(|(what, value)| (format!("DROVER_{what}_{name}"), value))
        });
        let meta = group.meta.iter().chain(&task.meta).chain(group.dispatch.iter().flat_map(|it| &it.meta));
        let meta = meta.map(|(key, value)| (format!("{META_PREFIX}{key}"), value.0.clone()));
        named.map(|(name, value)| (format!("DROVER_{name}"), value)).chain(ports).chain(meta).collect()
    }

    /// Nomad's, given Drover's. `inner` is the allocation's address in its group's network.
    pub fn nomad(&self, own: &Variables, inner: Option<IpAddr>) -> Variables {
        let Self { spec, group, task, .. } = self;
        let mut all = Variables::new();
        let mut set = |name: &str, value: String| drop(all.insert(format!("NOMAD_{name}"), value));
        // Nomad's spelling of no cores.
        set("CPU_CORES", " ".into());
        for (ours, theirs) in RENAMED.into_iter().chain(ALIKE.map(|name| (name, name))) {
            own.get(&format!("DROVER_{ours}")).into_iter().for_each(|value| set(theirs, value.clone()));
        }
        set("ALLOC_ID", self.uid.into());
        set("SHORT_ALLOC_ID", self.uid.chars().take(8).collect());
        let kept = |name: &str| task.env.get(name).and_then(EnvValue::text).map(|text| &**text);
        let (job, of_group) =
            (kept("NOMAD_JOB_ID").unwrap_or(self.job), kept("NOMAD_GROUP_NAME").unwrap_or(&group.name));
        set("ALLOC_NAME", format!("{job}.{of_group}[{}]", spec.index));
        set("REGION", "global".into());
        set("CPU_LIMIT", task.reserved().cpu.0.to_string());
        set("MEMORY_LIMIT", (task.resources.memory.0 >> 20).to_string());
        task.resources.memory_max.into_iter().for_each(|most| set("MEMORY_MAX_LIMIT", (most.0 >> 20).to_string()));
        spec.node_labels.get(DATACENTER_LABEL).into_iter().for_each(|name| set("DC", name.clone()));
        self.parent.into_iter().for_each(|name| set("JOB_PARENT_ID", name.into()));
        own.get("DROVER_TOKEN").into_iter().for_each(|token| set("TOKEN", token.clone()));

        for (name, number) in &spec.ports {
            let (outer, inside) = (SocketAddr::new((self.address_of)(name), *number), self.port_inside(name));
            // A `to` that nothing maps is in the task's `env`.
            let inside =
                kept(&format!("NOMAD_PORT_{name}")).and_then(|it| it.parse().ok()).or(inside).unwrap_or(*number);
            let mut values = vec![("PORT", inside.to_string()), ("ALLOC_PORT", inside.to_string())];
            values.push(("HOST_PORT", number.to_string()));
            values.extend(["IP", "HOST_IP"].map(|what| (what, outer.ip().to_string())));
            values.extend(["ADDR", "HOST_ADDR"].map(|what| (what, outer.to_string())));
            values.extend(inner.map(|address| ("ALLOC_IP", address.to_string())));
            values.extend(inner.map(|address| ("ALLOC_ADDR", SocketAddr::new(address, inside).to_string())));
            values.into_iter().for_each(|(what, value)| set_both(&mut all, format!("{what}_{name}"), value));
        }
        let known: Variables = all.clone().into_iter().chain(self.attributes()).collect();
        let is_dispatched = |key: &str| group.dispatch.as_ref().is_some_and(|it| it.meta.contains_key(key));
        // A dispatch leaves the default of a key that it omits in `env`.
        let defaults = task.env.iter().filter_map(|(name, value)| Some((name, &value.text()?.0)));
        for (key, value) in defaults.chain(own).filter_map(|(name, it)| Some((name.strip_prefix(META_PREFIX)?, it))) {
            let value = replace(value, |name| {
                kept(name).map(String::from).or(known.get(name).cloned()).filter(|_| !is_dispatched(key))
            });
            set_both(&mut all, format!("META_{}", key.to_uppercase()), value.clone());
            set_both(&mut all, format!("META_{key}"), value);
        }
        all
    }

    /// Such as `attr.kernel.name`. They are replaced in text, and are not in a task's environment.
    pub fn attributes(&self) -> Variables {
        let usual = [("node.region", "global"), ("node.class", ""), ("node.pool", DEFAULT_POOL)];
        let usual = usual.into_iter().map(|(name, value)| (name.to_owned(), value.to_owned()));
        usual.chain(attributes::values(&self.spec.node_labels)).collect()
    }

    /// For a service's tags, in a job that is like Nomad's. A name that is not known stays as it is typed.
    pub fn replace_in_tag(&self, tag: &str) -> String {
        let own = self.drover();
        let known = [self.nomad(&own, None), self.attributes(), own];
        let built_in = |name: &str| known.iter().find_map(|variables| variables.get(name).cloned());
        let entry = |name: &str| self.task.env.get(name).and_then(EnvValue::text).map(|it| replace(it, built_in));
        replace(tag, |name| entry(name).or_else(|| built_in(name)))
    }
}

/// A shell cannot read a name with a dash, so Nomad has each with underscores too.
pub fn plain_name(name: &str) -> String {
    name.replace(|c: char| !c.is_ascii_alphanumeric(), "_")
}

fn set_both(all: &mut Variables, name: String, value: String) {
    let with_dots = Vec::from_iter(name.split('.').map(plain_name)).join(".");
    all.extend([plain_name(&name), with_dots, name].map(|name| (format!("NOMAD_{name}"), value.clone())));
}

/// Replaces each `${NAME}` that has a value, once.
pub fn replace(mut text: &str, value_of: impl Fn(&str) -> Option<String>) -> String {
    let mut result = String::new();
    while let Some((before, rest)) = text.split_once("${") {
        let named = rest.split_once('}').filter(|_| !before.ends_with('$'));
        let found = named.and_then(|(name, after)| Some((value_of(name)?, after)));
        result += before;
        result += found.as_ref().map_or("${", |(value, _)| value);
        text = found.map_or(rest, |(_, after)| after);
    }
    result + text
}

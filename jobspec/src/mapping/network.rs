//! A group's network and its ports, with those that the older spelling gives to single tasks.

use drover_schemas::variables::plain_name;

use super::fields::{Fields, Log};
use super::names;
use crate::Place;
use crate::draft::{At, Draft, Table, Unless};

pub struct Port {
    /// As the job file has it.
    label: String,
    /// The task in whose resources it is.
    owner: Option<String>,
    pub name: String,
    fixed: Option<At<i64>>,
    to: Option<At<i64>>,
    host_network: Option<At<String>>,
    place: Place,
    /// A container or a guest publishes it.
    is_mapped: bool,
}

#[derive(Default)]
pub struct Dns {
    pub servers: Option<At<Vec<String>>>,
    pub searches: Option<At<Vec<String>>>,
    pub options: Option<At<Vec<String>>>,
    pub place: Option<Place>,
}

#[derive(Default)]
pub struct Network {
    /// `None` for the host's.
    pub mode: Option<At<String>>,
    pub hostname: Option<At<String>>,
    pub dns: Dns,
    cni_args: Table,
    ports: Vec<Port>,
}

impl Network {
    pub fn read(&mut self, parent: &mut Fields, owner: Option<&str>) {
        for mut fields in parent.blocks("network") {
            fields.ignore(
                &["mbits", "device", "cidr", "ip"],
                "Drover does not reserve bandwidth, and a node knows its own address",
            );
            self.mode = fields.text("mode").unless("host").or(self.mode.take());
            self.hostname = fields.text("hostname").or(self.hostname.take());
            if let Some(mut dns) = fields.block("dns") {
                let place = Some(dns.place.clone());
                self.dns = Dns {
                    servers: dns.list("servers"),
                    searches: dns.list("searches"),
                    options: dns.list("options"),
                    place,
                };
            }
            self.cni_args.0.extend(fields.block_or_empty("cni").table("args").0);
            for port in fields.blocks("port") {
                self.add(port, owner);
            }
        }
    }

    fn add(&mut self, mut fields: Fields, owner: Option<&str>) {
        let label = fields.label();
        fields.ignore(&["ignore_collision"], "a static port is given to one allocation on a node");
        let is_taken = self.ports.iter().any(|port| port.label == label.value);
        let wanted = owner.filter(|_| is_taken).map_or(label.value.clone(), |task| format!("{task}_{}", label.value));
        self.ports.push(Port {
            name: names::announced("port", &label, names::part(&wanted), &fields.log).value,
            label: label.value,
            owner: owner.map(String::from),
            fixed: fields.number("static").unless(0),
            // -1 is the number that it has on the node.
            to: fields.number("to").unless(0).unless(-1),
            host_network: fields.text("host_network").unless("default"),
            place: label.place,
            is_mapped: false,
        });
    }

    fn position(&self, label: &str, task: Option<&str>) -> Option<usize> {
        let of =
            |owner: Option<&str>| self.ports.iter().position(|it| it.label == label && it.owner.as_deref() == owner);
        of(task).or_else(|| self.ports.iter().position(|it| it.label == label))
    }

    /// An unknown label stays, so that the manifest's rules name it.
    pub fn name_of(&self, label: &str, task: Option<&str>) -> String {
        self.position(label, task).map_or_else(|| label.into(), |at| self.ports[at].name.clone())
    }

    /// The name of the port that leads to this number.
    pub fn leading_to(&self, number: i64) -> Option<String> {
        let leads = |port: &&Port| port.to.as_ref().or(port.fixed.as_ref()).is_some_and(|it| it.value == number);
        self.ports.iter().find(leads).map(|port| port.name.clone())
    }

    pub fn labels_of(&self, task: &str) -> Vec<String> {
        self.ports.iter().filter(|port| port.owner.as_deref() == Some(task)).map(|port| port.label.clone()).collect()
    }

    /// Has a task's container or guest publish these, with the numbers of its `port_map`. Returns their names.
    pub fn map_into(&mut self, task: &str, mut labels: Vec<String>, port_map: Table, log: &Log) -> Vec<String> {
        labels.extend(port_map.0.keys().cloned());
        let mut names = Vec::new();
        for label in labels {
            if let Some(port) = self.position(&label, Some(task)).map(|at| &mut self.ports[at]) {
                port.is_mapped = true;
                match port_map.0.get(&label).map(|entry| (entry, entry.value.parse())) {
                    Some((entry, Ok(number))) => port.to = Some(entry.with(number)),
                    Some((entry, Err(_))) => log.refuse(&entry.place, format!("port_map: {label} needs a number")),
                    None => {}
                }
            }
            let name = self.name_of(&label, Some(task));
            names.extend((!names.contains(&name)).then_some(name));
        }
        names
    }

    /// What a task has to be told besides, to see the numbers that it sees on Nomad.
    pub fn variables(&self, task: &str) -> Vec<(String, At<String>)> {
        let mut variables = Vec::new();
        for port in self.ports.iter().filter(|port| port.owner.as_deref().is_none_or(|owner| owner == task)) {
            let mut set = |what: &str, value: String| {
                let entry = |label: String| {
                    (format!("NOMAD_{what}_{label}"), At { value: value.clone(), place: port.place.clone() })
                };
                variables.extend([plain_name(&port.label), port.label.clone()].map(entry));
            };
            for what in ["PORT", "HOST_PORT", "IP", "ADDR"].into_iter().filter(|_| port.name != port.label) {
                set(what, format!("${{NOMAD_{what}_{}}}", port.name));
            }
            self.idle_target(port).into_iter().for_each(|to| set("PORT", to.value.to_string()));
        }
        variables
    }

    /// A `to` that nothing maps to.
    fn idle_target<'a>(&self, port: &'a Port) -> Option<&'a At<i64>> {
        let is_idle = |to: &&At<i64>| port.fixed.as_ref().is_none_or(|fixed| fixed.value != to.value);
        port.to.as_ref().filter(|_| self.mode.is_none() && !port.is_mapped).filter(is_idle)
    }

    pub fn write(self, log: &Log, group: &mut Draft) {
        let port = |port: &Port| {
            if let Some(to) = self.idle_target(port) {
                log.warn(
                    &to.place,
                    format!("to only sets NOMAD_PORT_{}: no container or network maps this port", port.label),
                );
            }
            let to = port.to.clone().filter(|_| self.mode.is_some() || port.is_mapped);
            Draft::new(&port.place)
                .and("name", &*port.name)
                .and("static", port.fixed.clone())
                .and("to", to.unless(port.fixed.as_ref().map_or(0, |fixed| fixed.value)))
                .and("hostNetwork", port.host_network.clone())
        };
        let ports = Vec::from_iter(self.ports.iter().map(port));
        if let Some(mode) = self.mode {
            let Dns { servers, searches, options, .. } = self.dns;
            let dns = Draft::new(&mode.place).and("servers", servers).and("searches", searches).and("options", options);
            let cni = Draft::new(&mode.place).and("args", self.cni_args);
            let network = Draft::new(&mode.place).and("mode", mode).and("hostname", self.hostname);
            group.set("network", network.and("dns", dns).and("cni", cni));
        } else {
            for place in self.hostname.iter().map(|it| &it.place).chain(self.cni_args.0.values().map(|it| &it.place)) {
                log.warn(place, "this has no effect: the group has no network of its own");
            }
        }
        group.set("ports", ports);
    }
}

//! Services and their checks. Those of Consul and of Nomad both become Drover's.

use std::collections::HashSet;

use drover_schemas::{Duration, check_tag};

use super::fields::Fields;
use super::names::{self, Statics};
use super::network::Network;
use crate::draft::{Always, At, Draft, Unless};
use crate::language::quoted;

pub const NO_MESH: &str = "Drover has no service mesh such as Consul Connect; find services by DNS or in a template, and put a proxy in the group";

/// A service block, and whose it is.
pub struct Offer {
    pub fields: Fields,
    pub statics: Statics,
    pub task: Option<String>,
}

/// What the services of one group have in common.
pub struct Setting<'a> {
    pub network: &'a Network,
    /// As the job file names them, with the first main task first.
    pub lasting_tasks: Vec<String>,
    pub is_finite: bool,
    pub taken: HashSet<String>,
}

impl Setting<'_> {
    pub fn service(&mut self, Offer { mut fields, statics, task }: Offer) -> Option<Draft> {
        let (place, log) = (fields.place.clone(), fields.log.clone());
        if fields.refuse(&["connect"], NO_MESH) {
            fields.discard();
            return None;
        }
        let named_task = fields.text("task").map(|it| it.value).or(task.clone());
        if self.is_finite || task.as_ref().is_some_and(|task| !self.lasting_tasks.contains(task)) {
            log.warn(&place, "this service is not listed, nor checked: only work that keeps running has services");
            fields.discard();
            return None;
        }
        fields.choice("provider", &["consul", "nomad"]);
        fields.ignore(&["weights", "kind"], "an instance has only its address, its tags and its meta");
        fields.ignore(&["address", "tagged_addresses"], "an instance is listed by the address of its port");
        fields.ignore(&["enable_tag_override", "identity"], "the service is Drover's own, and not Consul's");
        only_usual(&mut fields, "cluster", "default", "the service is Drover's own, and not Consul's");
        only_usual(&mut fields, "on_update", "require_healthy", EVERY_CHECK_COUNTS);

        let given = fields.text("name").or_default_to("${BASE}".into(), &place).map(|name| statics.fill(&name));
        if given.value.contains("${") {
            let message = "a service has one name for all its instances; put what differs between them in a tag";
            log.refuse(&given.place, format!("name: {}: {message}", quoted(&given.value)));
        }
        let (port, mode) = self.address(&mut fields, task.as_deref(), None);
        let name = unique(&names::short(&given.value, 63), port.as_ref().map(|it| &*it.value), &mut self.taken, |it| {
            names::short(it, 63)
        });
        if name != names::short(&given.value, 63) {
            log.warn(
                &given.place,
                format!("the group has a service {} already, so this one is called {name:?}", quoted(&given.value)),
            );
        } else {
            names::announced("service", &given, name.clone(), &log);
        }
        let mut taken = HashSet::new();
        let checks = fields
            .blocks("check")
            .into_iter()
            .map(|it| self.check(it, &statics, task.as_deref(), (port.as_ref(), mode.as_ref()), &mut taken));
        let checks = Vec::from_iter(checks);
        let restart = check_restart(&mut fields).filter(|_| !checks.is_empty());
        let restarts = restart.is_some() || checks.iter().any(|check| check.get("checkRestart").is_some());
        if let [first, _, ..] = &self.lasting_tasks[..]
            && restarts
            && task.is_none()
        {
            let restarted = named_task.as_ref().unwrap_or(first);
            log.warn(
                &place,
                format!(
                    "check_restart restarts the check's task or else {}, and not the whole group",
                    quoted(restarted)
                ),
            );
        }
        let [tags, canary_tags] = ["tags", "canary_tags"].map(|name| tags(&mut fields, name));
        let draft = Draft::new(&place).and("name", given.with(name)).and("port", port).and("addressMode", mode);
        let draft = draft.and("task", named_task.and_then(|it| self.other_than_first(&it))).and("tags", tags);
        let draft = draft.and("canaryTags", canary_tags).and("meta", fields.table("meta"));
        Some(draft.and("canaryMeta", fields.table("canary_meta")).and("checks", checks).and("checkRestart", restart))
    }

    fn other_than_first(&self, task: &str) -> Option<String> {
        (self.lasting_tasks.first().is_none_or(|first| first != task)).then(|| names::part(task))
    }

    /// The name or the number of the port, and the mode unless it is the host's. A check has the port `of_service` if it
    /// names none.
    fn address(
        &self,
        fields: &mut Fields,
        task: Option<&str>,
        of_service: Option<&At<String>>,
    ) -> (Option<At<String>>, Option<At<&'static str>>) {
        let port = fields.text("port").map(|port| {
            port.map(|port| match port.parse() {
                Ok(number) => self.network.leading_to(number).unwrap_or(port),
                Err(_) => self.network.name_of(&port, task),
            })
        });
        let mode = fields
            .choice("address_mode", &["auto", "host", "alloc", "alloc_ipv6", "driver"])
            .unless("auto")
            .unless("host");
        let inner = mode.as_ref().and_then(|mode| match &*mode.value {
            _ if self.network.mode.is_some() => Some(mode.with("alloc")),
            // A port that the node publishes is reached there, also from other nodes.
            "driver" if port.as_ref().or(of_service).is_some_and(is_number) => Some(mode.with("driver")),
            _ => None,
        });
        if let Some(mode) = mode.filter(|it| inner.is_none() || it.value == "alloc_ipv6") {
            let address =
                if inner.is_some() { "the allocation's first address" } else { "the node's address and port" };
            fields
                .log
                .warn(&mode.place, format!("address_mode {} has no effect: it is reached by {address}", mode.value));
        }
        (port, inner)
    }

    fn check(
        &mut self,
        mut fields: Fields,
        statics: &Statics,
        task: Option<&str>,
        (of_service, mode_of_service): (Option<&At<String>>, Option<&At<&'static str>>),
        taken: &mut HashSet<String>,
    ) -> Draft {
        let kind = fields.text("type").map(|it| it.map(|it| it.to_lowercase()));
        let is = |name: &str| kind.as_ref().is_some_and(|it| it.value == name);
        let name = fields
            .text("name")
            .map(|it| it.map(|it| unique(&names::part(&statics.fill(&it)), None, taken, names::part)));
        fields.ignore(
            &["notes", "initial_status", "failures_before_warning"],
            "a check passes or fails, and fails until it has passed",
        );
        fields.ignore(&["expose", "advertise"], "the agent reaches the port itself");
        only_usual(&mut fields, "on_update", "require_healthy", EVERY_CHECK_COUNTS);
        let mut draft = Draft::new(&fields.place).and("name", name).and("type", kind.clone());
        if !is("script") {
            let (port, mode) = self.address(&mut fields, task, of_service);
            // The service's number means something only at the service's address.
            let shares_number =
                of_service.is_some_and(|it| is_number(it) && port.as_ref().is_none_or(|own| own.value == it.value));
            let mode = mode.or(mode_of_service.filter(|_| shares_number).cloned());
            draft.set("port", port.filter(|own| of_service.is_none_or(|it| it.value != own.value)));
            draft.set("addressMode", mode);
        }
        let mut is_secured = false;
        if is("http") {
            let path = fields
                .text("path")
                .map(|it| it.map(|it| format!("/{}", it.strip_prefix('/').unwrap_or(&it).replace(' ', "%20"))));
            draft.set("path", path.unless("/"));
            draft.set("method", fields.text("method").map(|it| it.map(|it| it.to_uppercase())).unless("GET"));
            draft.set("header", fields.table("header"));
            draft.set("body", fields.text("body"));
            is_secured = fields.choice("protocol", &["http", "https"]).unless("http").is_some();
        } else if is("grpc") {
            draft.set("grpcService", fields.text("grpc_service"));
            is_secured = fields.switch("grpc_use_tls").is_some();
        } else if is("script") {
            draft.set("command", fields.text("command"));
            draft.set("args", fields.list("args"));
        }
        if is_secured {
            let tls = Draft::new(&fields.place).and("serverName", fields.text("tls_server_name"));
            draft.set("tls", Always(tls.and("skipVerify", fields.switch("tls_skip_verify"))));
        }
        fields.ignore(&OF_SOME_TYPES, "a check of this type does not use it");
        draft.set(
            "task",
            fields.text("task").filter(|it| Some(&*it.value) != task).map(|it| it.map(|it| names::part(&it))),
        );
        draft.set("interval", fields.duration("interval").unless(Duration::seconds(10)));
        draft.set("timeout", fields.duration("timeout").unless(Duration::seconds(2)));
        draft.set("successBeforePassing", fields.amount("success_before_passing").filter(|it| it.value > 1));
        draft.set("failuresBeforeCritical", fields.amount("failures_before_critical").filter(|it| it.value > 1));
        draft.and("checkRestart", check_restart(&mut fields))
    }
}

const EVERY_CHECK_COUNTS: &str = "every check counts in a rollout";
const OF_SOME_TYPES: [&str; 13] = [
    "port",
    "address_mode",
    "path",
    "method",
    "header",
    "body",
    "protocol",
    "grpc_service",
    "grpc_use_tls",
    "tls_server_name",
    "tls_skip_verify",
    "command",
    "args",
];

fn is_number(port: &At<String>) -> bool {
    port.value.parse::<u16>().is_ok()
}

pub fn only_usual(fields: &mut Fields, name: &'static str, usual: &str, why: &str) {
    if let Some(other) = fields.text(name).unless(usual) {
        fields.log.warn(&other.place, format!("{name} has no effect: {why}"));
    }
}

/// One that is taken gets the hint after it, or else a number.
fn unique(name: &str, hint: Option<&str>, taken: &mut HashSet<String>, fit: impl Fn(&str) -> String) -> String {
    let suffixes = hint.map(String::from).into_iter().chain((taken.len() + 1..).map(|number| number.to_string()));
    let mut candidates = [name.to_owned()].into_iter().chain(suffixes.map(|suffix| fit(&format!("{name}-{suffix}"))));
    candidates.find(|candidate| taken.insert(candidate.clone())).unwrap_or_default()
}

fn tags(fields: &mut Fields, name: &'static str) -> Option<At<Vec<String>>> {
    let mut tags = fields.list(name)?;
    tags.value.retain(|tag| {
        let fault = check_tag(tag, true).err();
        fault
            .iter()
            .for_each(|cause| fields.log.warn(&tags.place, format!("the tag {} is left out: {cause}", quoted(tag))));
        fault.is_none()
    });
    Some(tags)
}

fn check_restart(parent: &mut Fields) -> Option<Draft> {
    let mut fields = parent.block("check_restart")?;
    fields.ignore(&["ignore_warnings"], "a check passes or fails");
    let (limit, grace) = (fields.amount("limit").unless(0), fields.duration("grace").unless(Duration::seconds(1)));
    Some(Draft::new(&fields.place).and("limit", limit?).and("grace", grace))
}

//! The checks by which the agent judges an allocation's health.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::rules::HAS_NUL;
use super::service::is_port_number;
use crate::resource::is_default;
use crate::{AddressMode, Duration, FieldPath, Group, GroupService, Problem, Task, Text};

const SHORTEST_INTERVAL: Duration = Duration::millis(100);

/// One test that the agent repeats.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Check {
    /// Names it in the allocation's status. Default: its type and position.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// `http` passes on a status from 200 to 399 after any redirects, `tcp` on a connection, `grpc` on SERVING, and
    /// `script` on exit code 0.
    #[serde(rename = "type")]
    pub kind: CheckKind,
    /// `http`, `tcp` and `grpc`: another of the group's ports than the service's, or a number in quotes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<String>,
    /// With `alloc` it dials the address and port within the group's `network`, and with `driver` those of its task's
    /// container. Default `host`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub address_mode: AddressMode,
    /// `http`: the path and query. Default `/`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// `http`: the request's method. Default `GET`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub method: Option<String>,
    /// `http`: the request's body.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub body: Option<Text>,
    /// `http` and `grpc`: connects with TLS.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tls: Option<CheckTls>,
    /// `http`: headers to send.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub header: BTreeMap<String, Text>,
    /// `grpc`: the service whose health is asked for. Default: the server as a whole.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grpc_service: Option<String>,
    /// `script`: the program. It runs beside the task as `drover exec` would, with `${NAME}` replaced as in `config`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<Text>,
    /// `script`: the program's arguments.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub args: Vec<Text>,
    /// Another task than the service's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub task: Option<String>,
    /// The pause between two tests. Default 10s.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub interval: Option<Duration>,
    /// How long one test may take. Default 2s.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Duration>,
    /// How many tests in a row must pass before a failing check does. Default 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub success_before_passing: Option<u32>,
    /// How many tests in a row must fail before a passing check does. Default 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub failures_before_critical: Option<u32>,
    /// Restarts the task when the check keeps failing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub check_restart: Option<CheckRestart>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum CheckKind {
    Http,
    Tcp,
    Grpc,
    Script,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CheckTls {
    /// The name that the certificate must have. Default: the address that is dialled.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub server_name: Option<String>,
    /// Takes any certificate. Otherwise one of the node's authorities must have signed it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub skip_verify: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CheckRestart {
    /// How many failures in a row restart the task. That counts against the group's `restart` policy.
    #[schemars(range(min = 1))]
    pub limit: u32,
    /// How long after a start failures are not counted. Default 1s.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grace: Option<Duration>,
}

impl CheckRestart {
    pub fn grace(&self) -> Duration {
        self.grace.unwrap_or(Duration::seconds(1))
    }
}

impl Check {
    pub fn path(&self) -> &str {
        self.path.as_deref().unwrap_or("/")
    }

    pub fn interval(&self) -> Duration {
        self.interval.unwrap_or(Duration::seconds(10))
    }

    pub fn timeout(&self) -> Duration {
        self.timeout.unwrap_or(Duration::seconds(2))
    }

    pub(super) fn check(&self, service: &GroupService, group: &Group, path: &FieldPath, problems: &mut Vec<Problem>) {
        // The service's own port is checked there, but a number within a network is not the node's.
        let is_outside = self.address_mode == AddressMode::Host && service.address_mode != AddressMode::Host;
        let inherited =
            service.port.as_deref().filter(|it| is_outside && self.kind != CheckKind::Script && is_port_number(it));
        let port = self.port.as_deref().map_or(inherited, |own| (!is_port_number(own)).then_some(own));
        check_references(port, self.task.as_deref(), group, path, problems);
        self.address_mode.check(group, path, problems);
        let mut refuse = |broken: bool, field: &str, cause: &str| {
            problems.extend(broken.then(|| path.field(field).problem(cause)));
        };
        let (is_http, is_script) = (self.kind == CheckKind::Http, self.kind == CheckKind::Script);
        refuse(!is_http && self.path.is_some(), "path", "only an http check has one");
        refuse(!is_http && self.method.is_some(), "method", "only an http check has one");
        refuse(!is_http && self.body.is_some(), "body", "only an http check has one");
        refuse(self.method.as_ref().is_some_and(|it| it.parse::<http::Method>().is_err()), "method", "is not valid");
        refuse(!is_http && self.kind != CheckKind::Grpc && self.tls.is_some(), "tls", "only http and grpc have it");
        refuse(!is_http && !self.header.is_empty(), "header", "only an http check has one");
        refuse(self.kind != CheckKind::Grpc && self.grpc_service.is_some(), "grpcService", "only a grpc check has one");
        refuse(!is_script && self.command.is_some(), "command", "only a script check has one");
        refuse(!is_script && !self.args.is_empty(), "args", "only a script check has them");
        refuse(is_script && self.address_mode != AddressMode::Host, "addressMode", "a script check has none");
        refuse(is_script && self.port.is_some(), "port", "a script check has none");
        refuse(is_script && self.command.as_deref().is_none_or(str::is_empty), "command", "required field is missing");
        refuse(!is_script && self.port.is_none() && service.port.is_none(), "port", "name one here or on the service");
        refuse(self.command.iter().chain(&self.args).any(|word| word.contains('\0')), "command", HAS_NUL);
        let is_path = self.path().starts_with('/') && self.path().parse::<http::uri::PathAndQuery>().is_ok();
        refuse(!is_path, "path", "must start with / and have spaces and the like percent-encoded");
        let is_header = |(name, value): (&String, &Text)| {
            name.parse::<http::HeaderName>().is_ok() && value.parse::<http::HeaderValue>().is_ok()
        };
        refuse(!self.header.iter().all(is_header), "header", "has a name or a value that HTTP does not allow");
        refuse(self.interval() < SHORTEST_INTERVAL, "interval", &format!("must be at least {SHORTEST_INTERVAL}"));
        refuse(self.timeout() == Duration::ZERO, "timeout", "must be longer than 0s");
    }
}

pub(super) fn check_references(
    port: Option<&str>,
    task: Option<&str>,
    group: &Group,
    path: &FieldPath,
    problems: &mut Vec<Problem>,
) {
    if let Some(name) = port.filter(|name| group.ports.iter().all(|port| port.name != *name)) {
        problems.push(path.field("port").problem(format!("the group has no port named {name:?}")));
    }
    let lasts = |task: &&Task| task.lifecycle.is_none() || task.is_sidecar();
    if let Some(name) = task.filter(|name| group.tasks.iter().filter(lasts).all(|task| task.name != *name)) {
        problems.push(path.field("task").problem(format!("the group has no main task or sidecar named {name:?}")));
    }
}

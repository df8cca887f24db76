//! Services, and the checks by which the agent judges an allocation's health.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::rules::HAS_NUL;
use crate::{Duration, FieldPath, Group, Problem, Task, Text, short_hash};

const SHORTEST_INTERVAL: Duration = Duration::millis(100);

/// Something that a group offers, and how to tell that it works.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Service {
    /// Unique within the group.
    pub name: String,
    /// The group's port that its checks use, by name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<String>,
    /// The task that offers it, which its checks run beside and restart. Default: the first main task.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub task: Option<String>,
    /// The allocation is healthy only while all of them pass.
    #[schemars(length(min = 1, max = 20))]
    pub checks: Vec<Check>,
    /// For each check that has none of its own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub check_restart: Option<CheckRestart>,
}

/// One test that the agent repeats.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Check {
    /// Names it in the allocation's status. Default: its type and position.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// `http` passes on a status from 200 to 299, `tcp` on a connection, and `script` on exit code 0.
    #[serde(rename = "type")]
    pub kind: CheckKind,
    /// `http` and `tcp`: another of the group's ports than the service's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<String>,
    /// `http`: the path and query. Default `/`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// `http`: headers to send.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub header: BTreeMap<String, Text>,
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
    /// Restarts the task when the check keeps failing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub check_restart: Option<CheckRestart>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum CheckKind {
    Http,
    Tcp,
    Script,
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

    fn check(&self, service: &Service, group: &Group, path: &FieldPath, problems: &mut Vec<Problem>) {
        check_references(self.port.as_deref(), self.task.as_deref(), group, path, problems);
        let mut refuse = |broken: bool, field: &str, cause: &str| {
            problems.extend(broken.then(|| path.field(field).problem(cause)));
        };
        let (is_http, is_script) = (self.kind == CheckKind::Http, self.kind == CheckKind::Script);
        refuse(!is_http && self.path.is_some(), "path", "only an http check has one");
        refuse(!is_http && !self.header.is_empty(), "header", "only an http check has one");
        refuse(!is_script && self.command.is_some(), "command", "only a script check has one");
        refuse(!is_script && !self.args.is_empty(), "args", "only a script check has them");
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

impl Service {
    /// Each check with its full name, and with what it takes from the service.
    fn resolved_checks<'a>(&'a self, group: &'a Group) -> impl Iterator<Item = Check> + 'a {
        let first_main = group.tasks.iter().find(|task| task.lifecycle.is_none()).map(|task| &task.name);
        self.checks.iter().zip(1..).map(move |(check, position): (&Check, u32)| {
            let own = check.name.clone().unwrap_or_else(|| format!("{:?}-{position}", check.kind).to_lowercase());
            Check {
                name: Some(format!("{}/{own}", self.name)),
                port: check.port.as_ref().or(self.port.as_ref()).cloned(),
                task: check.task.as_ref().or(self.task.as_ref()).or(first_main).cloned(),
                check_restart: check.check_restart.or(self.check_restart),
                ..check.clone()
            }
        })
    }

    pub(super) fn check(&self, group: &Group, path: &FieldPath, problems: &mut Vec<Problem>) {
        check_references(self.port.as_deref(), self.task.as_deref(), group, path, problems);
        let (checks, names) = (path.field("checks"), self.resolved_checks(group).flat_map(|check| check.name));
        let names: Vec<String> = names.map(|name| name[self.name.len() + 1..].to_owned()).collect();
        super::rules::check_names(
            names.iter().map(String::as_str),
            crate::names::part_name,
            "check",
            &checks,
            problems,
        );
        for (index, check) in self.checks.iter().enumerate() {
            check.check(self, group, &checks.item(index), problems);
        }
    }
}

impl Group {
    /// The checks of all its services. Each has its `name` and `task`, and its `port` if it needs one.
    pub fn checks(&self) -> impl Iterator<Item = Check> + '_ {
        self.services.iter().flat_map(|service| service.resolved_checks(self))
    }

    /// Tells whether an allocation's health was judged by these checks. It is empty if there are none.
    pub fn checks_hash(&self) -> String {
        if self.services.is_empty() { String::new() } else { short_hash(&self.checks().collect::<Vec<_>>()) }
    }
}

fn check_references(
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

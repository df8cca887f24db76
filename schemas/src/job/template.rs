//! A task's templates, and all that a task reads of ConfigMaps, Secrets and Services.

use std::collections::HashSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::rules::HAS_NUL;
use crate::resource::is_default;
use crate::template::{Program, Reads, SourceKind};
use crate::{Duration, EnvValue, FieldPath, Group, JobType, Problem, Signal, Task, Text, names};

/// Text in Go's template syntax, which is rendered before its task starts and again when what it reads changes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TaskTemplate {
    /// The template.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub data: Option<Text>,
    /// In place of `data`: a file in the task's folder or `../alloc` that an artifact has brought. What it reads cannot
    /// be known beforehand, so its job's author needs the right to read every Secret and ConfigMap of the namespace.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
    /// The file, within the task's folder or `../alloc`, such as `local/app.conf`. With `env` it can be omitted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub destination: Option<String>,
    /// Its lines of `NAME=VALUE` become the task's environment.
    #[serde(default, skip_serializing_if = "is_default")]
    pub env: bool,
    /// What happens to a running task when the result changes. Default `restart`, and `noop` for a task that ends.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub change_mode: Option<ChangeMode>,
    /// For `signal`: which.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub change_signal: Option<Signal>,
    /// For `script`: what runs beside the task.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub change_script: Option<ChangeScript>,
    /// The file's mode, in octal digits. Default "644".
    #[serde(skip_serializing_if = "Option::is_none")]
    pub perms: Option<Text>,
    /// The file's owner. Default: the agent's user.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uid: Option<u32>,
    /// The file's group. Default: the agent's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gid: Option<u32>,
    /// In place of `{{`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub left_delimiter: Option<String>,
    /// In place of `}}`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub right_delimiter: Option<String>,
    /// Whether a field that a map lacks is waited for. With false it is printed as `<no value>`. Default true.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error_on_missing_key: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ChangeMode {
    Noop,
    Signal,
    Script,
    Restart,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ChangeScript {
    /// The program. It runs as `drover exec` would, with `${NAME}` replaced as in `config`.
    pub command: Text,
    /// The program's arguments.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub args: Vec<Text>,
    /// How long it may take. Default 5s.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Duration>,
    /// If it fails, the task is stopped as failed, which counts against the group's `restart` policy.
    #[serde(default, skip_serializing_if = "is_default")]
    pub fail_on_error: bool,
}

impl ChangeScript {
    pub fn timeout(&self) -> Duration {
        self.timeout.unwrap_or(Duration::seconds(5))
    }
}

/// A path that a task's folder, or the one that its group shares, is known to contain.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Place<'a> {
    pub is_shared: bool,
    pub parts: Vec<&'a str>,
}

impl<'a> Place<'a> {
    pub fn of(path: &'a str) -> Result<Self, String> {
        if path.contains("${") {
            return Err("variables are not replaced here; write it as local/NAME, secrets/NAME or ../alloc/NAME".into());
        }
        let shared = path.strip_prefix("../alloc").filter(|rest| rest.is_empty() || rest.starts_with('/'));
        let parts = names::inner_path(shared.map_or(path, |rest| rest.trim_start_matches('/')))?;
        Ok(Self { is_shared: shared.is_some(), parts })
    }

    pub fn is_secret(&self) -> bool {
        !self.is_shared && self.parts.first() == Some(&"secrets")
    }

    pub(super) fn check_file(&self) -> Result<(), String> {
        let is_folder = self.parts.is_empty() || (!self.is_shared && matches!(self.parts[..], ["local" | "secrets"]));
        if is_folder { Err("name a file, such as local/app.conf".into()) } else { Ok(()) }
    }
}

impl TaskTemplate {
    pub fn change_mode(&self, is_finite: bool) -> ChangeMode {
        self.change_mode.unwrap_or(if is_finite { ChangeMode::Noop } else { ChangeMode::Restart })
    }

    /// `None` if it is not valid.
    pub fn mode(&self) -> Option<u32> {
        u32::from_str_radix(self.perms.as_deref().unwrap_or("644"), 8).ok().filter(|mode| *mode <= 0o777)
    }

    /// What messages call it.
    pub fn title(&self) -> &str {
        self.destination.as_deref().unwrap_or("env")
    }

    /// `text` is its `data`, or the content of its `source`.
    pub fn program(&self, text: &str) -> Result<Program, String> {
        let [left, right] = [(&self.left_delimiter, "{{"), (&self.right_delimiter, "}}")]
            .map(|(given, usual)| given.as_deref().filter(|given| !given.is_empty()).unwrap_or(usual));
        Program::parse(text, [left, right], self.error_on_missing_key.unwrap_or(true))
    }

    fn check(&self, is_finite: bool, path: &FieldPath, problems: &mut Vec<Problem>) {
        let mut refuse = |broken: bool, field: &str, cause: &str| {
            problems.extend(broken.then(|| path.field(field).problem(cause)));
        };
        let program = self.program(self.data.as_deref().unwrap_or_default());
        let program = program.inspect_err(|cause| refuse(true, "data", cause));
        refuse(self.data.is_none() && self.source.is_none(), "data", "required field is missing");
        refuse(self.data.is_some() && self.source.is_some(), "source", "give data or source, and not both");
        if let Some(Err(cause)) = self.source.as_deref().map(|path| Place::of(path).and_then(|it| it.check_file())) {
            refuse(true, "source", &cause);
        }
        match self.destination.as_deref().map(|path| Place::of(path).and_then(|it| it.check_file().map(|()| it))) {
            Some(Ok(place)) => refuse(
                place.is_shared && program.is_ok_and(|program| program.reads.has(SourceKind::Secret)),
                "destination",
                "a template that reads a Secret stays within the task's own folder",
            ),
            Some(Err(cause)) => refuse(true, "destination", &cause),
            None => {
                refuse(!self.env, "destination", "required field is missing");
                let has_owner = self.perms.is_some() || self.uid.is_some() || self.gid.is_some();
                refuse(self.env && has_owner, "destination", "perms, uid and gid are those of a file");
            }
        }
        refuse(self.mode().is_none(), "perms", "give three octal digits in quotes, such as \"640\"");
        let mode = self.change_mode(is_finite);
        refuse(is_finite && mode == ChangeMode::Restart, "changeMode", "a task that is meant to end is not restarted");
        let is_told = matches!(mode, ChangeMode::Signal | ChangeMode::Script);
        refuse(self.env && is_told, "changeMode", "only a restart gives a process a new environment");
        for (field, is_set, of) in [
            ("changeSignal", self.change_signal.is_some(), ChangeMode::Signal),
            ("changeScript", self.change_script.is_some(), ChangeMode::Script),
        ] {
            let unused = format!("it needs changeMode: {of:?}").replace(": S", ": s");
            refuse(is_set != (mode == of), field, if is_set { &unused } else { "required field is missing" });
        }
        if let Some(script) = &self.change_script {
            refuse(script.command.is_empty(), "changeScript", "its command is empty");
            refuse(script.args.iter().chain([&script.command]).any(|it| it.contains('\0')), "changeScript", HAS_NUL);
            refuse(script.timeout() == Duration::ZERO, "changeScript", "its timeout must be longer than 0s");
        }
    }
}

impl Task {
    /// Whether its agent keeps files or variables of it current.
    pub fn is_supplied(&self) -> bool {
        !self.templates.is_empty()
            || self.env.values().any(|value| value.text().is_none())
            || self.identity.as_ref().is_some_and(|identity| identity.env)
    }

    pub fn reads(&self) -> Reads {
        let mut reads = Reads::default();
        reads.named.extend(self.env.values().filter_map(EnvValue::source).map(|(source, _)| source));
        for template in &self.templates {
            match &template.data {
                Some(data) => template.program(data).into_iter().for_each(|program| reads.add(program.reads)),
                None => reads.any_of.extend([SourceKind::ConfigMap, SourceKind::Secret, SourceKind::Service]),
            }
        }
        reads
    }

    pub(super) fn check_supplies(&self, job_type: JobType, path: &FieldPath, problems: &mut Vec<Problem>) {
        let mut places = HashSet::new();
        for (index, template) in self.templates.iter().enumerate() {
            let path = path.field("templates").item(index);
            template.check(self.is_finite(job_type), &path, problems);
            if template.destination.as_deref().and_then(|it| Place::of(it).ok()).is_some_and(|it| !places.insert(it)) {
                problems.push(path.field("destination").problem("another template has this file"));
            }
        }
        for (index, artifact) in self.artifacts.iter().enumerate() {
            artifact.check(&path.field("artifacts").item(index), problems);
        }
    }
}

impl Group {
    pub fn reads(&self) -> Reads {
        let mut reads = Reads::default();
        self.tasks.iter().for_each(|task| reads.add(task.reads()));
        reads
    }
}

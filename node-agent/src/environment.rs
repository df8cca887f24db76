//! A task's environment, and the replacement of `${NAME}` in its `config` and `env`.

use std::collections::BTreeMap;
use std::path::Path;

use drover_schemas::{Allocation, Driver, META_PREFIX, Task, Text};

use crate::driver::RunSpec;
use crate::setup::{ISOLATED_WORK_DIR, LOCAL_DIR, SECRETS_DIR, SHARED_DIR};

/// All that a `raw_exec` task gets of the agent's own environment, which may hold secrets.
const INHERITED: [&str; 7] = ["PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_ALL", "TZ"];
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Linux takes no longer argument or variable.
const LONGEST_VALUE: usize = 128 << 10;
/// Bounds the work that variables which name each other can cause.
const MOST_REPLACEMENTS: usize = 10_000;
const DEEPEST: usize = 32;

type Variables = BTreeMap<String, String>;

pub(crate) fn inherited() -> Variables {
    let own = INHERITED.into_iter().filter_map(|name| Some((name.to_owned(), std::env::var(name).ok()?)));
    [("PATH".to_owned(), DEFAULT_PATH.to_owned())].into_iter().chain(own).collect()
}

pub(crate) fn run_spec(
    allocation: &Allocation,
    task: &Task,
    work: &Path,
    inherited: &Variables,
) -> Result<RunSpec, String> {
    let own = drover_variables(allocation, task, work);
    let isolated: Variables =
        [("PATH", DEFAULT_PATH), ("HOME", ISOLATED_WORK_DIR)].map(|(name, value)| (name.into(), value.into())).into();
    let inherited = match task.driver {
        Driver::RawExec => inherited,
        Driver::Exec => &isolated,
        Driver::Docker => &Variables::new(),
    };
    let mut replacer = Replacer { own: &own, inherited, env: &task.env, within: Vec::new(), budget: MOST_REPLACEMENTS };
    let mut env = inherited.clone();
    for name in task.env.keys() {
        env.extend(
            replacer.value_of(name).map_err(|cause| format!("env.{name} {cause}"))?.map(|value| (name.clone(), value)),
        );
    }
    let mut expanded = task.clone();
    for text in expanded.config.texts() {
        *text = Text(replacer.replace(text).map_err(|cause| format!("its config {cause}"))?);
    }
    env.extend(own.clone());
    let port_map = task
        .config
        .ports
        .iter()
        .filter_map(|name| Some((*allocation.spec.ports.get(name)?, port_inside(allocation, task, name)?)))
        .collect();
    Ok(RunSpec { task: expanded, env, work_dir: work.join(&task.name), port_map })
}

/// The number on which the task is to listen.
fn port_inside(allocation: &Allocation, task: &Task, name: &String) -> Option<u16> {
    let mapped = allocation.spec.group.ports.iter().find(|port| port.name == *name && task.config.ports.contains(name));
    mapped.and_then(|port| port.to).or(allocation.spec.ports.get(name).copied())
}

fn drover_variables(allocation: &Allocation, task: &Task, work: &Path) -> Variables {
    let Allocation { metadata, spec, .. } = allocation;
    let path = |parts: &[&str]| match (task.driver, parts) {
        (Driver::Exec | Driver::Docker, [.., last]) => format!("/{last}"),
        _ => parts.iter().fold(work.to_owned(), |path, part| path.join(part)).display().to_string(),
    };
    let fixed = [
        ("NAMESPACE", metadata.namespace.clone().unwrap_or_default()),
        ("JOB", allocation.job_name().to_owned()),
        ("GROUP", spec.group.name.clone()),
        ("TASK", task.name.clone()),
        ("NODE", spec.node_name.clone()),
        ("ALLOC", metadata.name.clone().unwrap_or_default()),
        ("ALLOC_INDEX", spec.index.to_string()),
        ("ALLOC_DIR", path(&[SHARED_DIR])),
        ("TASK_DIR", path(&[&task.name, LOCAL_DIR])),
        ("SECRETS_DIR", path(&[&task.name, SECRETS_DIR])),
    ];
    let ports = spec.ports.iter().flat_map(|(name, number)| {
        [("PORT", port_inside(allocation, task, name).unwrap_or(*number)), ("HOST_PORT", *number)]
            .map(|(what, number)| (format!("DROVER_{what}_{name}"), number.to_string()))
    });
    let meta = spec
        .group
        .dispatch
        .iter()
        .flat_map(|it| &it.meta)
        .map(|(key, value)| (format!("{META_PREFIX}{key}"), value.0.clone()));
    fixed.into_iter().map(|(name, value)| (format!("DROVER_{name}"), value)).chain(ports).chain(meta).collect()
}

struct Replacer<'a> {
    own: &'a Variables,
    inherited: &'a Variables,
    env: &'a BTreeMap<String, Text>,
    /// The entries of `env` that are being expanded. One that names itself means what it replaces, as `PATH` does.
    within: Vec<&'a str>,
    budget: usize,
}

impl Replacer<'_> {
    fn value_of(&mut self, name: &str) -> Result<Option<String>, &'static str> {
        if let Some(value) = self.own.get(name) {
            return Ok(Some(value.clone()));
        }
        if self.within.contains(&name) {
            return Ok(self.inherited.get(name).cloned());
        }
        let Some((name, text)) = self.env.get_key_value(name) else { return Ok(None) };
        self.within.push(name);
        let value = self.replace(text)?;
        self.within.pop();
        Ok(Some(value))
    }

    fn replace(&mut self, mut text: &str) -> Result<String, &'static str> {
        let mut result = String::new();
        while let Some((before, rest)) = text.split_once("${") {
            self.budget = self
                .budget
                .checked_sub(1)
                .filter(|_| self.within.len() <= DEEPEST)
                .ok_or("names too many variables")?;
            let escaped = before.strip_suffix('$');
            result.push_str(escaped.unwrap_or(before));
            let (name, after) = rest.split_once('}').filter(|_| escaped.is_none()).unwrap_or(("", rest));
            let value = self.value_of(name)?;
            result.push_str(value.as_deref().unwrap_or("${"));
            text = if value.is_some() { after } else { rest };
            if result.len() > LONGEST_VALUE {
                return Err("expands beyond the 128 KiB that Linux allows");
            }
        }
        Ok(result + text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn replace(text: &str, env: &[(&str, &str)]) -> Result<String, &'static str> {
        let own = [("DROVER_PORT_http".to_owned(), "8080".to_owned())].into();
        let env = env.iter().map(|(name, value)| ((*name).to_owned(), Text::from(*value))).collect();
        let inherited = [("PATH".to_owned(), "/bin".to_owned())].into();
        Replacer { own: &own, inherited: &inherited, env: &env, within: Vec::new(), budget: MOST_REPLACEMENTS }
            .replace(text)
    }

    #[test]
    fn known_names_are_replaced_and_shell_scripts_survive() {
        let env = [("URL", "http://${HOST}:${DROVER_PORT_http}"), ("HOST", "a"), ("PATH", "${PATH}:/opt")];
        for (typed, meant) in [
            ("${URL}/x", "http://a:8080/x"),
            ("$HOST ${HOME} ${1:-x} $$ ${", "$HOST ${HOME} ${1:-x} $$ ${"),
            ("${PORT:-${DROVER_PORT_http}}", "${PORT:-8080}"),
            ("$${HOST} ${HOST}", "${HOST} a"),
            ("${PATH}", "/bin:/opt"),
        ] {
            assert_eq!(replace(typed, &env).unwrap(), meant);
        }
    }

    #[test]
    fn variables_that_multiply_each_other_are_refused() {
        let entries: Vec<_> = (0..30).map(|n| (format!("V{n}"), format!("${{V{0}}}${{V{0}}}", n + 1))).collect();
        let env: Vec<_> = entries.iter().map(|(name, value)| (&**name, &**value)).collect();
        assert!(replace("${V0}", &env).is_err());
    }
}

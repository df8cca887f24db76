//! A task's environment, and the replacement of `${NAME}` in its `config` and `env`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use drover_schemas::variables::Subject;
pub(crate) use drover_schemas::variables::Variables;
use drover_schemas::{Allocation, Driver, EnvValue, Group, META_PREFIX, Task, Text, names};

use crate::driver::RunSpec;
use crate::driver::shell::{self, Expanded};
use crate::network;
use crate::runner::Host;
use crate::setup::{ISOLATED_WORK_DIR, LOCAL_DIR, SECRETS_DIR, SHARED_DIR};

/// All that a `raw_exec` task gets of the agent's own environment, which may hold secrets.
const INHERITED: [&str; 7] = ["PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_ALL", "TZ"];
pub(crate) const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Linux takes no longer argument or variable.
const LONGEST_VALUE: usize = 128 << 10;
/// Bounds the work that variables which name each other can cause.
const MOST_REPLACEMENTS: usize = 10_000;
const DEEPEST: usize = 32;

pub(crate) fn inherited() -> Variables {
    let own = INHERITED.into_iter().filter_map(|name| Some((name.to_owned(), std::env::var(name).ok()?)));
    [("PATH".to_owned(), DEFAULT_PATH.to_owned())].into_iter().chain(own).collect()
}

/// Where an isolated task would find it. It blocks.
pub(crate) fn find_program(name: &str) -> Option<PathBuf> {
    DEFAULT_PATH.split(':').map(|folder| Path::new(folder).join(name)).find(|path| path.is_file())
}

/// What `${NAME}` can stand for, besides the entries of `env`.
#[derive(Default)]
struct Known {
    /// These come before `env`.
    own: Variables,
    /// Nomad's variables come after it, so that a job can keep the names that it had there.
    nomad: Variables,
    /// With the inherited variables, which Nomad replaces too.
    attributes: Variables,
    /// The names of those whose values the job's author did not write. In a shell's script they stay text.
    foreign: BTreeSet<String>,
}

impl Known {
    fn of(host: &Host, allocation: &Allocation, task: &Task, supplied: &Variables) -> Self {
        let work = host.dir.work(allocation.metadata.uid.as_deref().unwrap_or_default());
        let path = |parts: &[&str]| match (task.driver, parts) {
            (Driver::RawExec, _) | (_, []) => {
                parts.iter().fold(work.clone(), |path, part| path.join(part)).display().to_string()
            }
            (_, [.., last]) => format!("/{last}"),
        };
        let inner = host.networks.address(allocation);
        let of_node = [
            ("DROVER_ALLOC_DIR", path(&[SHARED_DIR])),
            ("DROVER_TASK_DIR", path(&[&task.name, LOCAL_DIR])),
            ("DROVER_SECRETS_DIR", path(&[&task.name, SECRETS_DIR])),
        ];
        let of_node = of_node.into_iter().chain(inner.map(|address| ("DROVER_ALLOC_IP", address.to_string())));
        let mut own = supplied.clone();
        own.extend(of_node.map(|(name, value)| (name.to_owned(), value)));
        with_subject(host, allocation, task, |subject| {
            own.extend(subject.drover());
            let known = match subject.group.is_like_nomad() {
                true => {
                    Self { nomad: subject.nomad(&own, inner), attributes: subject.attributes(), own, ..Self::default() }
                }
                false => Self { own, ..Self::default() },
            };
            Self { foreign: known.foreign_names(subject.group, task, supplied), ..known }
        })
    }

    fn foreign_names(&self, group: &Group, task: &Task, supplied: &Variables) -> BTreeSet<String> {
        let dispatched = group.dispatch.iter().flat_map(|it| it.meta.keys()).map(|key| format!("{META_PREFIX}{key}"));
        // Nomad's names for an entry of `meta` have the node's labels put in already.
        let authored =
            group.meta.values().chain(task.meta.values()).chain(task.env.values().filter_map(EnvValue::text));
        let authored: BTreeSet<&str> = authored.map(|text| &**text).collect();
        let of_meta =
            self.nomad.iter().filter(|(name, it)| name.starts_with("NOMAD_META_") && !authored.contains(&***it));
        let named = supplied.keys().chain(self.attributes.keys()).chain(of_meta.map(|(name, _)| name));
        named.cloned().chain(dispatched).chain(["NOMAD_DC", "DROVER_DEVICES"].map(String::from)).collect()
    }

    fn expanded(&self, name: &str, value: &str) -> Expanded {
        if self.foreign.contains(name) { Expanded::value(name, value) } else { Expanded::authored(value) }
    }

    fn replacer<'a>(&'a self, task: &'a Task, inherited: &'a Variables) -> Replacer<'a> {
        Replacer { known: self, inherited, env: &task.env, within: Vec::new(), budget: MOST_REPLACEMENTS }
    }
}

fn with_subject<T>(host: &Host, allocation: &Allocation, task: &Task, work: impl FnOnce(Subject<'_, Group>) -> T) -> T {
    let Allocation { metadata, spec, .. } = allocation;
    let [namespace, name, uid] =
        [&metadata.namespace, &metadata.name, &metadata.uid].map(|it| it.as_deref().unwrap_or_default());
    let parent = names::parent(metadata);
    let (job, address_of) = (allocation.job_name(), &|port: &str| host.addresses.endpoint(spec, Some(port)).ip());
    work(Subject { namespace, job, parent, allocation: name, uid, spec, group: &spec.group, task, address_of })
}

/// Without its volumes. `supplied` are the variables of its templates, and those that name a key.
pub(crate) fn run_spec(
    host: &Host,
    allocation: &Allocation,
    task: &Task,
    supplied: &Variables,
) -> Result<RunSpec, String> {
    let (mut known, spec) = (Known::of(host, allocation, task, supplied), &allocation.spec);
    let isolated: Variables =
        [("PATH", DEFAULT_PATH), ("HOME", ISOLATED_WORK_DIR)].map(|(name, value)| (name.into(), value.into())).into();
    let inherited = match task.driver {
        Driver::RawExec => &host.inherited,
        Driver::Exec | Driver::Java | Driver::Qemu => &isolated,
        Driver::Docker => &Variables::new(),
    };
    if spec.group.is_like_nomad() {
        known.attributes.extend(inherited.clone());
    }
    let mut replacer = known.replacer(task, inherited);
    let mut env: Variables = inherited.clone().into_iter().chain(known.nomad.clone()).collect();
    for name in task.env.keys() {
        let value = replacer.value_of(name).map_err(|cause| format!("env.{name} {cause}"))?;
        env.extend(value.map(|value| (name.clone(), value.text())));
    }
    let mut expanded = spec.group.task_as_run(task);
    let words = expanded.config.command_line().map(|word| replacer.expand(&std::mem::take(word)));
    let command_line: Vec<Expanded> = words.collect::<Result<_, _>>().map_err(|cause| format!("its config {cause}"))?;
    for text in expanded.config.texts() {
        *text = Text(replacer.replace(text).map_err(|cause| format!("its config {cause}"))?);
    }
    let words = shell::command_line(&command_line).map_err(|cause| format!("its config {cause}"))?;
    expanded.config.command_line().zip(words).for_each(|(text, word)| *text = Text(word));
    env.extend(known.own);
    let port_map = with_subject(host, allocation, task, |subject| {
        let mapping = |name: &String| {
            Some((host.addresses.chosen(spec, name), *spec.ports.get(name)?, subject.port_inside(name)?))
        };
        task.config.ports.iter().filter_map(mapping).collect()
    });
    let granted = spec.grants.get(&task.name).into_iter().flat_map(|grant| &grant.devices);
    if let Some(device) = granted.clone().find(|device| !host.devices.contains(device)) {
        return Err(format!("this node no longer offers the device {device}"));
    }
    let mut devices: Vec<PathBuf> = granted.flat_map(|device| device.split('+')).map(PathBuf::from).collect();
    devices.sort();
    devices.dedup();
    Ok(RunSpec {
        task: expanded,
        command_line,
        env,
        work_dir: host.dir.work(allocation.metadata.uid.as_deref().unwrap_or_default()).join(&task.name),
        port_map,
        binds: Vec::new(),
        network: network::joined(host, allocation)?,
        cpus: host.cores.of(allocation, task),
        devices,
        is_like_nomad: spec.group.is_like_nomad(),
    })
}

/// What a template's `env` reads.
pub(crate) fn for_templates(host: &Host, allocation: &Allocation, task: &Task) -> Variables {
    let env = run_spec(host, allocation, task, &Variables::new()).map(|spec| spec.env).unwrap_or_default();
    if !allocation.spec.group.is_like_nomad() {
        return env;
    }
    with_subject(host, allocation, task, |subject| subject.attributes()).into_iter().chain(env).collect()
}

/// For text that is needed before the task is supplied.
pub(crate) fn expand(host: &Host, allocation: &Allocation, task: &Task, text: &str) -> Result<String, String> {
    let (known, inherited) = (Known::of(host, allocation, task, &Variables::new()), Variables::new());
    known.replacer(task, &inherited).replace(text).map_err(|cause| format!("it {cause}"))
}

/// For text in which only a job that is like Nomad's has its variables replaced.
pub(crate) fn expand_as_nomad(host: &Host, allocation: &Allocation, task: &Task, text: &str) -> Result<String, String> {
    if allocation.spec.group.is_like_nomad() { expand(host, allocation, task, text) } else { Ok(text.into()) }
}

struct Replacer<'a> {
    known: &'a Known,
    inherited: &'a Variables,
    env: &'a BTreeMap<String, EnvValue>,
    /// The entries of `env` that are being expanded. One that names itself means what it replaces, as `PATH` does.
    within: Vec<&'a str>,
    budget: usize,
}

impl Replacer<'_> {
    fn value_of(&mut self, name: &str) -> Result<Option<Expanded>, &'static str> {
        let known = self.known;
        let given = |value: &String| known.expanded(name, value);
        if let Some(value) = self.known.own.get(name) {
            return Ok(Some(given(value)));
        }
        let of_nomad = self.known.nomad.get(name).or(self.known.attributes.get(name));
        if self.within.contains(&name) {
            return Ok(of_nomad.or(self.inherited.get(name)).map(given));
        }
        let entry = self.env.get_key_value(name).and_then(|(name, value)| Some((name, value.text()?)));
        let Some((name, text)) = entry else { return Ok(of_nomad.map(given)) };
        self.within.push(name);
        let value = self.expand(text)?;
        self.within.pop();
        Ok(Some(value))
    }

    fn replace(&mut self, text: &str) -> Result<String, &'static str> {
        self.expand(text).map(|expanded| expanded.text())
    }

    fn expand(&mut self, mut text: &str) -> Result<Expanded, &'static str> {
        let (mut result, mut length) = (Expanded::default(), 0);
        while let Some((before, rest)) = text.split_once("${") {
            self.budget = self
                .budget
                .checked_sub(1)
                .filter(|_| self.within.len() <= DEEPEST)
                .ok_or("names too many variables")?;
            let escaped = before.strip_suffix('$');
            result.append(Expanded::authored(escaped.unwrap_or(before)));
            let (name, after) = rest.split_once('}').filter(|_| escaped.is_none()).unwrap_or(("", rest));
            let value = self.value_of(name)?;
            text = if value.is_some() { after } else { rest };
            let value = value.unwrap_or_else(|| Expanded::authored("${"));
            length += before.len() + value.length();
            result.append(value);
            if length > LONGEST_VALUE {
                return Err("expands beyond the 128 KiB that Linux allows");
            }
        }
        result.append(Expanded::authored(text));
        Ok(result)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn replace(text: &str, env: &[(&str, &str)]) -> Result<String, &'static str> {
        let own = [("DROVER_PORT_http".to_owned(), "8080".to_owned())].into();
        let env = env.iter().map(|(name, value)| ((*name).to_owned(), EnvValue::from(*value))).collect();
        let inherited = [("PATH".to_owned(), "/bin".to_owned())].into();
        let known = Known { own, ..Known::default() };
        Replacer { known: &known, inherited: &inherited, env: &env, within: Vec::new(), budget: MOST_REPLACEMENTS }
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

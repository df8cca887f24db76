//! The functions that read: the environment, ConfigMaps, Secrets and Services.

use std::collections::BTreeMap;

use gotmpl::Value;

use super::values::{empty_item, plain, record, table, texts};
use super::{Content, Dialect, Halt, Run, Source, SourceKind};
use crate::{Instance, names, short_hash};

pub(super) const NAMES: [&str; 17] = [
    "env",
    "mustEnv",
    "envOrDefault",
    "key",
    "keyExists",
    "keyOrDefault",
    "ls",
    "tree",
    "secret",
    "nomadVar",
    "nomadVarExists",
    "service",
    "nomadService",
    "services",
    "nomadServices",
    "safeLs",
    "safeTree",
];

/// Has the keys whose path names no ConfigMap.
const TOP_LEVEL: &str = "kv";
/// Each takes a watch, and a name may have been computed from what is still missing.
const MOST_FETCHED_AT_ONCE: usize = 64;

pub(super) fn kind_read_by(function: &str) -> Option<SourceKind> {
    match function {
        "key" | "keyExists" | "keyOrDefault" | "ls" | "tree" | "safeLs" | "safeTree" => Some(SourceKind::ConfigMap),
        "secret" | "nomadVar" | "nomadVarExists" => Some(SourceKind::Secret),
        "service" | "nomadService" => Some(SourceKind::Service),
        _ => None,
    }
}

/// The object that a function's first argument means. Its slashes become dots, so that paths of Consul and Vault fit.
pub fn source_of(function: &str, path: &str) -> Result<Source, String> {
    let kind = kind_read_by(function).ok_or("it reads no object")?;
    if path.contains('@') {
        return Err("a template reads only its own namespace".into());
    }
    let name = match function {
        "key" | "keyExists" | "keyOrDefault" => split_key(path).0.to_owned(),
        "secret" if is_versioned(path) => path.replacen("/data/", "/", 1),
        "service" | "nomadService" => split_service(path).1.to_owned(),
        _ => path.to_owned(),
    };
    let name = name.trim_matches('/').to_lowercase().replace('/', ".").replace('_', "-");
    names::long_name(&name).map_err(|_| format!("its argument cannot name a {kind:?}"))?;
    Ok(Source { kind, name })
}

fn split_key(path: &str) -> (&str, &str) {
    path.trim_start_matches('/').rsplit_once('/').unwrap_or((TOP_LEVEL, path.trim_start_matches('/')))
}

/// As in Vault's second engine, which has its items under `.Data.data`.
fn is_versioned(path: &str) -> bool {
    path.split('/').nth(1) == Some("data") && path.split('/').nth(2).is_some()
}

/// `TAG.NAME|FILTER`.
fn split_service(query: &str) -> (Option<&str>, &str, Option<&str>) {
    let (query, filter) = query.split_once('|').map_or((query, None), |(query, filter)| (query, Some(filter)));
    query.rsplit_once('.').map_or((None, query, filter), |(tag, name)| (Some(tag), name, filter))
}

impl Run {
    pub(super) fn look_up(&mut self, function: &str, args: &[Value]) -> Result<Value, Halt> {
        let wrong = || Halt::Failed(format!("{function}: it does not take these arguments"));
        if let ("nomadService", [count, Value::String(key), Value::String(query)]) = (function, args) {
            let count = count.as_int().and_then(|count| count.try_into().ok()).ok_or_else(wrong)?;
            return self.instances(function, query, None, Some((count, key)));
        }
        let args = Vec::from_iter(args.iter().map(plain));
        let words: Option<Vec<&str>> = args.iter().map(Value::as_str).collect();
        Ok(match (function, &words.ok_or_else(wrong)?[..]) {
            ("env", [name]) => self.env.get(*name).map_or("", String::as_str).into(),
            ("envOrDefault", [name, usual]) => self.env.get(*name).map_or(*usual, String::as_str).into(),
            ("mustEnv", [name]) => match self.env.get(*name).filter(|value| !value.is_empty()) {
                Some(value) => value.as_str().into(),
                None => return Err(Halt::Failed(format!("the variable {name:.100} is not set"))),
            },
            ("services" | "nomadServices", []) => self.directory(),
            ("key", [""]) => "".into(),
            ("nomadVar", [""]) => Value::Nil,
            ("service" | "ls" | "safeLs" | "tree" | "safeTree", [""]) => Vec::new().into(),
            ("service" | "nomadService", [query]) => self.instances(function, query, None, None)?,
            ("service", [query, filter]) => self.instances(function, query, Some(filter), None)?,
            ("keyExists" | "nomadVarExists", [path]) if names_nothing(function, path) => Value::Bool(false),
            ("keyOrDefault", [path, usual]) if names_nothing(function, path) => (*usual).into(),
            ("ls" | "tree", [path]) if names_nothing(function, path) => Vec::new().into(),
            ("keyOrDefault", [path, usual]) => {
                let Some((source, content)) = self.fetch(function, path)? else { return Ok(Value::Nil) };
                let found = content.item(&source, split_key(path).1).ok();
                found.filter(|it| !it.is_empty() || self.dialect == Dialect::Initial).unwrap_or(usual).into()
            }
            ("ls" | "safeLs" | "tree" | "safeTree", [path]) => self.pairs(function, path)?,
            ("key" | "keyExists" | "secret" | "nomadVar" | "nomadVarExists", [path]) => {
                let Some((source, content)) = self.fetch(function, path)? else { return Ok(Value::Nil) };
                self.items(function, path, &source, &content).unwrap_or_else(|cause| self.miss(cause))
            }
            _ => return Err(wrong()),
        })
    }

    fn fetch(&mut self, function: &str, path: &str) -> Result<Option<(Source, Content)>, Halt> {
        let source = source_of(function, path).map_err(|cause| Halt::Failed(format!("{function}: {cause}")))?;
        Ok(self.content_of(&source).map(|content| (source, content)))
    }

    /// `None` if it has yet to be fetched.
    fn content_of(&mut self, source: &Source) -> Option<Content> {
        let content = self.contents.get(source).cloned();
        if content.is_some() || self.unheard.len() < MOST_FETCHED_AT_ONCE {
            self.read.insert(source.clone());
            self.unheard.extend(content.is_none().then(|| source.clone()));
        }
        content
    }

    fn directory(&mut self) -> Value {
        let Some(Content::Directory(all)) = self.content_of(&Source::DIRECTORY) else { return Vec::new().into() };
        Vec::from_iter(all.iter().map(|(name, tags)| record([("Name", name.as_str().into()), ("Tags", texts(tags))])))
            .into()
    }

    /// Or else what is missing.
    fn items(&mut self, function: &str, path: &str, source: &Source, content: &Content) -> Result<Value, String> {
        let (items, item) = (content.items(source), || content.item(source, split_key(path).1));
        let all = |items| table(items, |text| text.into());
        Ok(match function {
            "key" => item()?.into(),
            "keyExists" => Value::Bool(item().is_ok()),
            "nomadVarExists" => Value::Bool(items.is_ok()),
            "nomadVar" if self.dialect == Dialect::Nomad => {
                let variable = table(items?, |text| if text.is_empty() { empty_item() } else { text.into() });
                self.with_zero(variable, empty_item())
            }
            "nomadVar" => all(items?),
            _ if is_versioned(path) => record([("Data", record([("data", all(items?))]))]),
            _ => {
                let mut data =
                    BTreeMap::from_iter(items.clone()?.iter().map(|(key, it)| (key.clone(), Value::from(&**it))));
                if self.nests_data {
                    data.entry("data".into()).or_insert(all(items?));
                }
                record([("Data", data.into())])
            }
        })
    }

    /// The keys of one ConfigMap, and for a tree those of each whose name continues its name.
    fn pairs(&mut self, function: &str, path: &str) -> Result<Value, Halt> {
        let Some((source, content)) = self.fetch(function, path)? else { return Ok(Value::Nil) };
        let mut found = content.items(&source).cloned().unwrap_or_default();
        if matches!(function, "tree" | "safeTree")
            && self.dialect != Dialect::Initial
            && let Some(Content::Directory(all)) = self.content_of(&Source::CONFIG_MAPS)
        {
            let prefix = format!("{}.", source.name);
            for (name, folder) in all.range(prefix.clone()..).map_while(|(it, _)| Some((it, it.strip_prefix(&prefix)?)))
            {
                let (below, folder) = (Source { kind: source.kind, name: name.clone() }, folder.replace('.', "/"));
                let Some(Content::Items(items)) = self.content_of(&below) else { continue };
                found.extend(items.iter().map(|(key, value)| (format!("{folder}/{key}"), value.clone())));
            }
        }
        if found.is_empty() && matches!(function, "safeLs" | "safeTree") && self.dialect != Dialect::Initial {
            return Ok(self.miss(format!("{function} waits for a key in {source}")));
        }
        let pair = |(key, value): (String, String)| {
            let (path, key, value) = (format!("{}/{key}", path.trim_matches('/')).into(), key.into(), value.into());
            match self.dialect {
                Dialect::Initial => record([("Key", key), ("Value", value)]),
                _ => record([("Path", path), ("Key", key), ("Value", value)]),
            }
        };
        Ok(Vec::from_iter(found.into_iter().map(pair)).into())
    }

    /// With `choice`, that many, of which the same key keeps as many as it can when instances come and go.
    fn instances(
        &mut self,
        function: &str,
        query: &str,
        filter: Option<&str>,
        choice: Option<(usize, &str)>,
    ) -> Result<Value, Halt> {
        let Some((source, Content::Service(service))) = self.fetch(function, query)? else {
            return Ok(Vec::new().into());
        };
        let ((tag, _, own_filter), is_nomads) = (split_service(query), self.dialect == Dialect::Nomad);
        let status = |instance: &Instance<'_>| if instance.is_healthy { "passing" } else { "critical" };
        // Nomad's own catalogue knows nothing of checks.
        let wanted =
            filter.or(own_filter).unwrap_or(if is_nomads && function == "nomadService" { "any" } else { "passing" });
        let is_wanted = |instance: &Instance<'_>| {
            wanted.split(',').any(|it| ["any", status(instance)].contains(&it.trim()))
                && tag.is_none_or(|tag| instance.set.tags.iter().any(|it| it == tag))
        };
        let mut found: Vec<Instance<'_>> = service.instances().filter(is_wanted).collect();
        if let Some((count, key)) = choice {
            found.sort_by_cached_key(|instance| short_hash(&(key, instance.endpoint)));
            found.truncate(count);
        }
        // So that a promotion, which moves an instance to another set, changes no file.
        found.sort_by_key(|instance| (instance.node, instance.endpoint));
        let namespace = self.env.get("DROVER_NAMESPACE").map_or(Value::Nil, |it| it.as_str().into());
        let describe = |it: &Instance<'_>| {
            let (name, address, port) = (&*source.name, Value::from(it.endpoint.ip().to_string()), it.endpoint.port());
            let mut tags = Vec::from_iter(&it.set.tags);
            if is_nomads {
                tags.sort();
            }
            let fields = [
                ("ID", format!("{name}-{}-{port}", it.node).into()),
                ("Name", name.into()),
                ("Node", it.node.into()),
                ("JobID", it.set.job.as_str().into()),
                ("Address", address.clone()),
                ("NodeAddress", address),
                ("Port", Value::Int(port.into())),
                ("Tags", texts(tags)),
                ("Status", status(it).into()),
                ("Namespace", namespace.clone()),
            ];
            let meta = (self.dialect != Dialect::Initial || !it.set.meta.is_empty())
                .then(|| ("ServiceMeta", self.with_zero(table(&it.set.meta, |text| text.into()), "".into())));
            Value::from(BTreeMap::from_iter(fields.into_iter().chain(meta).map(|(name, it)| (name.to_owned(), it))))
        };
        Ok(Vec::from_iter(found.iter().map(describe)).into())
    }
}

/// Whether no object can have the name that a path comes to. A path that asks for another datacenter is an error instead.
fn names_nothing(function: &str, path: &str) -> bool {
    !path.contains(['@', '?']) && source_of(function, path).is_err()
}

//! The functions that read: the environment, ConfigMaps, Secrets and Services.

use gotmpl::Value;
use serde_json::json;

use super::helpers::from_json;
use super::{Content, Halt, Run, Source, SourceKind};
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
            return self.instances(query, None, Some((count, key)));
        }
        let words: Option<Vec<&str>> = args.iter().map(Value::as_str).collect();
        Ok(match (function, &words.ok_or_else(wrong)?[..]) {
            ("env", [name]) => self.env.get(*name).map_or("", String::as_str).into(),
            ("envOrDefault", [name, usual]) => self.env.get(*name).map_or(*usual, String::as_str).into(),
            ("mustEnv", [name]) => match self.env.get(*name).filter(|value| !value.is_empty()) {
                Some(value) => value.as_str().into(),
                None => return Err(Halt::Failed(format!("the variable {name:.100} is not set"))),
            },
            ("services" | "nomadServices", []) => self.directory()?,
            ("service" | "nomadService", [query]) => self.instances(query, None, None)?,
            ("service", [query, filter]) => self.instances(query, Some(filter), None)?,
            ("keyOrDefault", [path, usual]) => {
                let (source, content) = self.fetch(function, path)?;
                content.item(&source, split_key(path).1).unwrap_or(usual).into()
            }
            (_, [path]) if function != "keyOrDefault" && kind_read_by(function).is_some() => {
                self.items(function, path)?
            }
            _ => return Err(wrong()),
        })
    }

    fn fetch(&mut self, function: &str, path: &str) -> Result<(Source, Content), Halt> {
        let source = source_of(function, path).map_err(|cause| Halt::Failed(format!("{function}: {cause}")))?;
        self.content_of(&source).map(|content| (source, content))
    }

    fn content_of(&mut self, source: &Source) -> Result<Content, Halt> {
        self.read.insert(source.clone());
        self.contents.get(source).cloned().ok_or_else(|| Halt::Unheard(source.clone()))
    }

    fn directory(&mut self) -> Result<Value, Halt> {
        let Content::Directory(all) = self.content_of(&Source::DIRECTORY)? else { return Ok(Vec::new().into()) };
        Ok(from_json(all.iter().map(|(name, tags)| json!({"Name": name, "Tags": tags})).collect()))
    }

    fn items(&mut self, function: &str, path: &str) -> Result<Value, Halt> {
        let (source, content) = self.fetch(function, path)?;
        let (items, item) = (content.items(&source), || content.item(&source, split_key(path).1));
        Ok(from_json(match function {
            "key" => json!(item().map_err(Halt::Missing)?),
            "keyExists" => json!(item().is_ok()),
            "nomadVarExists" => json!(items.is_ok()),
            "nomadVar" => json!(items.map_err(Halt::Missing)?),
            "secret" if is_versioned(path) => json!({"Data": {"data": items.map_err(Halt::Missing)?}}),
            "secret" if self.nests_data && items.as_ref().is_ok_and(|items| !items.contains_key("data")) => {
                let mut data = json!(items.as_ref().ok());
                data["data"] = data.clone();
                json!({"Data": data})
            }
            "secret" => json!({"Data": items.map_err(Halt::Missing)?}),
            _ => items.into_iter().flatten().map(|(key, value)| json!({"Key": key, "Value": value})).collect(),
        }))
    }

    /// With `choice`, that many, of which the same key keeps as many as it can when instances come and go.
    fn instances(&mut self, query: &str, filter: Option<&str>, choice: Option<(usize, &str)>) -> Result<Value, Halt> {
        let ((tag, _, own_filter), (source, content)) = (split_service(query), self.fetch("service", query)?);
        let status = |instance: &Instance<'_>| if instance.is_healthy { "passing" } else { "critical" };
        let wanted = filter.or(own_filter).unwrap_or("passing");
        let is_wanted = |instance: &Instance<'_>| {
            wanted.split(',').any(|it| ["any", status(instance)].contains(&it.trim()))
                && tag.is_none_or(|tag| instance.set.tags.iter().any(|it| it == tag))
        };
        let Content::Service(service) = &content else { return Ok(Vec::new().into()) };
        let mut found: Vec<Instance<'_>> = service.instances().filter(is_wanted).collect();
        if let Some((count, key)) = choice {
            found.sort_by_cached_key(|instance| short_hash(&(key, instance.endpoint)));
            found.truncate(count);
        }
        // So that a promotion, which moves an instance to another set, changes no file.
        found.sort_by_key(|instance| (instance.node, instance.endpoint));
        let describe = |it: &Instance<'_>| {
            let (name, address, port) = (&source.name, it.endpoint.ip(), it.endpoint.port());
            from_json(json!({
                "ID": format!("{name}-{}-{port}", it.node), "Name": name, "Node": it.node, "JobID": it.set.job,
                "Address": address, "NodeAddress": address, "Port": port, "Tags": it.set.tags, "Status": status(it),
                "Namespace": self.env.get("DROVER_NAMESPACE"),
            }))
        };
        Ok(found.iter().map(describe).collect::<Vec<_>>().into())
    }
}

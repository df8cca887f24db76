//! What a task is given: templates, artifacts, secrets and a token.

use base64::prelude::{BASE64_STANDARD, Engine};
use drover_schemas::template::SourceKind;
use drover_schemas::{ALGORITHMS, Duration, TaskIdentity, TaskTemplate, template};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use super::fields::Fields;
use super::names::Statics;
use crate::draft::{Always, At, Draft, Unless};
use crate::language::quoted;

/// The fields that Nomad's templates find and Drover's do not, by what is read.
const UNKNOWN_FIELDS: [(SourceKind, &str, &str); 3] = [
    (
        SourceKind::Service,
        "an instance of a service",
        "Datacenter AllocID NodeID NodeMeta NodeTaggedAddresses ServiceTaggedAddresses Checks Weights",
    ),
    (SourceKind::ConfigMap, "a key", "CreateIndex ModifyIndex LockIndex Flags Session"),
    (
        SourceKind::Secret,
        "a Secret",
        "Metadata Parent metadata RequestID LeaseID LeaseDuration Renewable Warnings Auth WrapInfo",
    ),
];

/// The task that is supplied.
pub struct Recipient<'a> {
    pub statics: &'a Statics,
    pub is_isolated: bool,
    pub is_finite: bool,
    /// As a path from its folder, if it is one.
    pub command: Option<String>,
}

impl Recipient<'_> {
    fn path(&self, fields: &mut Fields, name: &'static str) -> Option<At<String>> {
        fields.text(name).map(|path| path.map(|path| self.statics.path(&path, self.is_isolated)))
    }

    pub fn template(&self, mut fields: Fields) -> Draft {
        let (place, log) = (fields.place.clone(), fields.log.clone());
        fields.ignore(&["wait", "vault_grace"], "a template is rendered as soon as what it reads has changed");
        if let Some(splay) = fields.duration("splay").unless(Duration::seconds(5)).unless(Duration::ZERO) {
            log.warn(&splay.place, "splay has no effect: restarts take turns by the group's update block");
        }
        let destination = self.path(&mut fields, "destination");
        let mut data = fields.any_text_of("data");
        let source = fields.text("source").filter(|_| data.as_ref().is_none_or(|data| data.value.is_empty()));
        let is_hosts = |path: &&At<String>| {
            path.value.starts_with('/')
                && !["/local/", "/alloc/", "/secrets/"].iter().any(|it| path.value.starts_with(it))
        };
        if let Some(path) = source.as_ref().filter(is_hosts) {
            log.refuse(
                &path.place,
                "source: a template is not read from the node; write data = file(\"...\"), or fetch it as an artifact",
            );
        }
        data.take_if(|_| source.is_some());
        let (left, right) = (fields.text("left_delimiter").unless("{{"), fields.text("right_delimiter").unless("}}"));
        let [left_delimiter, right_delimiter] = [&left, &right].map(|it| it.clone().map(|it| it.value));
        let parsed = TaskTemplate { left_delimiter, right_delimiter, ..TaskTemplate::default() };
        let program = data.as_ref().and_then(|data| parsed.program(&data.value).ok());
        if let Some((data, program)) = data.as_ref().zip(program.as_ref()) {
            for (_, owner, unknown) in UNKNOWN_FIELDS.iter().filter(|(kind, ..)| program.reads.has(*kind)) {
                for field in unknown.split(' ').filter(|field| program.fields.contains(*field)) {
                    log.warn(&data.place, format!("{owner} has no .{field}, so that is printed as <no value>"));
                }
            }
        }
        let is_lenient =
            fields.switch("error_on_missing_key").is_none() && program.as_ref().is_none_or(|it| !it.fields.is_empty());
        let can_change = program.is_none_or(|it| it.reads != Default::default());

        let mut mode = fields
            .choice("change_mode", &["noop", "restart", "signal", "script"])
            .or_default_to("restart".into(), &place);
        if fields.switch("once").is_some() {
            mode.value = "noop".into();
        }
        if self.is_finite && mode.value == "restart" && can_change {
            log.warn(&mode.place, "a task that is meant to end is not restarted when its template changes");
        }
        let signal = if mode.value == "signal" {
            Some(fields.text("change_signal").or_default_to("SIGHUP".into(), &place).map(|it| it.to_uppercase()))
        } else {
            None
        };
        let script = if mode.value == "script" { fields.block("change_script").map(change_script) } else { None };
        fields.ignore(&["change_signal", "change_script"], &format!("change_mode is {}", mode.value));
        let mode = Some(mode).unless("restart").filter(|it| !(self.is_finite && it.value == "noop"));

        let perms = self.perms(fields.text("perms").or_default_to("644".into(), &place), destination.as_ref());
        Draft::new(&place)
            .and("destination", destination)
            .and("source", source.map(|path| path.map(|path| self.statics.path(&path, self.is_isolated))))
            .and("env", fields.switch("env"))
            .and("changeMode", mode)
            .and("changeSignal", signal)
            .and("changeScript", script)
            .and("perms", Some(perms).unless("644"))
            .and("uid", fields.number("uid").filter(|it| it.value >= 0))
            .and("gid", fields.number("gid").filter(|it| it.value >= 0))
            .and("leftDelimiter", left)
            .and("rightDelimiter", right)
            .and("errorOnMissingKey", is_lenient.then_some(false))
            .and("data", data)
    }

    /// Nomad makes a task's command executable.
    fn perms(&self, given: At<String>, destination: Option<&At<String>>) -> At<String> {
        let is_command = |path: &At<String>| {
            self.command.as_ref().is_some_and(|it| path.value == *it || path.value == format!("local/{it}"))
        };
        let extra = if destination.is_some_and(is_command) { 0o555 } else { 0 };
        given.map(|digits| u32::from_str_radix(&digits, 8).map_or(digits, |mode| format!("{:03o}", mode | extra)))
    }

    pub fn artifact(&self, mut fields: Fields) -> Draft {
        let (place, log) = (fields.place.clone(), fields.log.clone());
        fields.refuse(&["insecure"], "have the agent trust the server's authority, by SSL_CERT_FILE");
        let (mut options, mut headers) = (fields.table("options"), fields.table("headers"));
        let source = fields.text("source").or_default_to(String::new(), &place);
        let (address, query) = source.value.split_once('?').unwrap_or((&source.value, ""));
        let mut query = Vec::from_iter(query.split('&').filter(|pair| !pair.is_empty()).map(String::from));
        let [checksum, archive] = ["checksum", "archive"].map(|name| {
            let in_query = query.extract_if(.., |pair| pair.split('=').next() == Some(name)).last();
            let in_query = in_query
                .and_then(|pair| Some(percent_decode_str(pair.split_once('=')?.1).decode_utf8_lossy().into_owned()));
            options
                .0
                .shift_remove(name)
                .or(in_query.map(|value| source.with(value)))
                .map(|it| it.map(|it| self.statics.fill(&it)))
        });
        // Nomad sends every other option to the server.
        let encoded = |text: &str| utf8_percent_encode(text, NON_ALPHANUMERIC).to_string();
        query.extend(options.0.iter().map(|(name, it)| format!("{}={}", encoded(name), encoded(&it.value))));
        let mut address = match address {
            path if path.starts_with('/') => {
                log.warn(&source.place, "this is a file of the node, which needs an agent with --allow-host-paths");
                format!("file://{path}")
            }
            url if url.starts_with("${") => self.statics.fill(url),
            url => url.to_owned(),
        };
        match address.clone().split_once("://") {
            Some(("file", _)) => {}
            Some((scheme @ ("http" | "https"), rest)) if !rest.contains("//") && !rest.ends_with(".git") => {
                if let Some((account, rest)) = rest.split_once('@').filter(|(account, _)| !account.contains(['/', '$']))
                {
                    let secret = BASE64_STANDARD.encode(Vec::from_iter(percent_decode_str(account)));
                    headers.0.insert("Authorization".into(), source.with(format!("Basic {secret}")));
                    address = format!("{scheme}://{rest}");
                }
            }
            _ => {
                let alternative = "give the HTTPS address of a file or an archive, or fetch it in a prestart task";
                log.refuse(&source.place, format!("source: Drover does not fetch {}; {alternative}", quoted(&address)));
            }
        }
        let url = if query.is_empty() { address } else { format!("{address}?{}", query.join("&")) };
        let archive = archive.map(|it| it.map(|it| if it == "0" { "false".into() } else { it }));
        let options =
            Draft::new(&place).and("checksum", checksum.map(|it| it.map(typed_checksum))).and("archive", archive);
        Draft::new(&place)
            .and("source", source.with(url))
            .and("destination", self.path(&mut fields, "destination").unless("local"))
            .and("mode", fields.choice("mode", &["any", "file", "dir"]).filter(|it| it.value == "file"))
            .and("writable", fields.switch("chown"))
            .and("options", options)
            .and("headers", headers)
    }
}

/// Without its algorithm, a digest's length tells.
fn typed_checksum(text: String) -> String {
    let guess = ALGORITHMS.iter().find(|(.., length)| text.len() == 2 * length && !text.contains(':'));
    guess.map_or(text.clone(), |(name, ..)| format!("{name}:{text}"))
}

fn change_script(mut fields: Fields) -> Draft {
    Draft::new(&fields.place)
        .and("command", fields.text("command"))
        .and("args", fields.list("args"))
        .and("timeout", fields.duration("timeout").unless(Duration::seconds(5)))
        .and("failOnError", fields.switch("fail_on_error"))
}

/// The variables that `${secret.NAME.KEY}` stands for, wherever the task has one.
pub fn secrets(task: &mut Fields) -> Vec<(String, Draft)> {
    let mut variables = Vec::new();
    for mut fields in task.blocks("secret") {
        let (prefix, place) = (format!("${{secret.{}.", fields.label().value), fields.place.clone());
        fields.ignore(&["config", "env"], "the Secret is one of the job's namespace");
        let function = match fields.text("provider") {
            Some(provider) if !["nomad", "vault"].contains(&&*provider.value) => {
                fields.log.refuse(
                    &provider.place,
                    "Drover has no providers of secrets; copy it into a Secret, and write \"nomad\"",
                );
                "nomadVar"
            }
            Some(provider) if provider.value == "vault" => "secret",
            _ => "nomadVar",
        };
        let path = fields.text("path").or_default_to(String::new(), &place);
        let source = template::source_of(function, &path.value)
            .inspect_err(|cause| fields.log.refuse(&path.place, format!("path: {cause}")));
        let Ok(source) = source else { continue };
        task.each_text(&mut |text| {
            for key in text.split(&prefix).skip(1).filter_map(|rest| Some(rest.split_once('}')?.0)) {
                let reference = Draft::new(&place).and("name", &*source.name).and("key", key);
                variables.push((format!("{}{key}", &prefix[2..]), Draft::new(&place).and("secretKeyRef", reference)));
            }
        });
    }
    variables
}

pub fn vault(parent: &mut Fields) {
    for fields in parent.blocks("vault") {
        let instead = "templates read Drover's Secrets in its place, as in kv/data/db from the Secret kv.db";
        fields.log.warn(&fields.place, format!("no task gets a token of Vault; {instead}"));
        fields.discard();
    }
}

/// Only the identity that Nomad itself takes, and only if the task is to see it.
pub fn identity(task: &mut Fields, account: &str) -> Option<Always> {
    let mut found = None;
    for mut fields in task.blocks("identity") {
        let (in_env, in_file) = (fields.switch("env"), fields.switch("file"));
        if let Some(name) = fields.text("name").unless("default") {
            match in_env.or(in_file) {
                Some(shown) => fields.log.refuse(
                    &shown.place,
                    "Drover signs tokens only for its own API; put the other system's credential in a Secret",
                ),
                None => fields.log.warn(
                    &name.place,
                    "this identity has no effect: the task reads Drover's Secrets and Services without one",
                ),
            }
            fields.discard();
            continue;
        }
        if let Some(audience) = fields.list("aud").filter(|it| it.value.iter().any(|name| name != "nomadproject.io")) {
            fields.log.warn(&audience.place, "aud has no effect: the token is for Drover's API");
        }
        fields.ignore(
            &["change_mode", "change_signal", "service_name"],
            "the token is for Drover's API, and its file is replaced in time",
        );
        fields.refuse(&["filepath"], "the token is in secrets/nomad_token");
        let ttl = fields.duration("ttl").unless(Duration::ZERO);
        let ttl = ttl.map(|it| it.map(|it| it.clamp(*TaskIdentity::TTL_RANGE.start(), *TaskIdentity::TTL_RANGE.end())));
        if in_env.is_some() || in_file.is_some() {
            fields.log.warn(
                &fields.place,
                format!("the token is for Drover's API, with the rights that you give the ServiceAccount {account:?}"),
            );
            let draft =
                Draft::new(&fields.place).and("serviceAccount", account).and("ttl", ttl.unless(Duration::minutes(60)));
            found = Some(Always(draft.and("env", in_env)));
        }
    }
    found
}

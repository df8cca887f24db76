//! The job files of `e2e/jobs/compared`, run on a real Nomad and on Drover. Their tasks must see the same.

mod peer;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::path::PathBuf;

use drover_e2e::{Sandbox, eventually, has_root, until};
use serde_json::{Value, json};

use self::peer::{CONSUL, NOMAD, Peer};
use crate::manifests::{Edit, config_map};
use crate::networks::hosts::{Node, TestHost};

const PORT: u16 = 7810;
const CHECKS: usize = 28;
/// Of `services.nomad.hcl`. The others pass.
const FAILING: &str = "status-404 status-429 status-500 no-answer redirect-to-500 redirect-loop redirect-10-times \
    redirect-to-closed redirect-to-ftp token-not-passed-on tcp-closed";
/// Drover lacks it, and `validate` warns a job that names it.
const LACKED: &str = "NOMAD_PARENT_CGROUP";

fn folder() -> PathBuf {
    drover_e2e::repository().join("e2e/jobs/compared")
}

fn entries(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

/// Waits until `look` finds `expected`, and says what it finds on the way.
#[track_caller]
fn settles_on<T: PartialEq + Debug>(what: &str, expected: &T, mut look: impl FnMut() -> T) {
    let mut last = None;
    until(&format!("{what} are {expected:?}"), || {
        let found = Some(look());
        if found != last {
            eprintln!("{what}: {found:?}");
            last = found;
        }
        last.as_ref() == Some(expected)
    });
}

struct Both<'a> {
    nomad: Peer<'a>,
    drover: Node<'a>,
    sandbox: &'a Sandbox,
}

impl Both<'_> {
    /// Consul's keys and Nomad's variables are Drover's ConfigMaps and Secrets.
    fn store_data(&self) {
        let data: Value = serde_json::from_slice(&std::fs::read(folder().join("data.json")).unwrap()).unwrap();
        let mut objects = Vec::new();
        for (path, keys) in entries(&data["keys"]) {
            let prefix = if path == "kv" { String::new() } else { format!("{path}/") };
            entries(keys).for_each(|(key, value)| self.nomad.put(&format!("{CONSUL}/kv/{prefix}{key}"), &text(value)));
            objects.push(config_map(&path.replace('/', ".")).with(json!({"data": keys})));
        }
        for (path, keys) in entries(&data["variables"]) {
            self.nomad.put(&format!("{NOMAD}/var/{path}"), &json!({"Items": keys}).to_string());
            objects.push(config_map(&path.replace('/', ".")).with(json!({"kind": "Secret", "stringData": keys})));
        }
        self.drover.apply_and_wait(&objects.into());
    }

    /// With a variable for Nomad and one for Drover, if the file has one.
    fn run(&self, file: &str, variable: Option<[String; 2]>) {
        self.nomad.run(file, &Vec::from_iter(variable.iter().map(|[theirs, _]| &**theirs)));
        let (path, ours) = (folder().join(file), variable.iter().flat_map(|[_, ours]| ["--var", ours]));
        self.drover.run(&Vec::from_iter(["apply", "-f", path.to_str().unwrap()].into_iter().chain(ours))).succeeds();
    }

    fn ours(&self, job: &str) -> impl Iterator<Item = Value> {
        self.drover
            .list("allocations")
            .into_iter()
            .filter(move |it| it["metadata"]["labels"][drover_schemas::names::JOB_LABEL] == job)
    }

    fn compare_checks(&self) {
        let expected = (CHECKS, BTreeSet::from_iter(FAILING.split(' ').map(String::from)));
        let tally = |verdicts: Vec<(String, bool)>| {
            (verdicts.len(), BTreeSet::from_iter(verdicts.into_iter().filter(|(_, passes)| !passes).map(|it| it.0)))
        };
        settles_on("Nomad's checks", &expected, || {
            let url = |it: &Value| format!("{NOMAD}/client/allocation/{}/checks", text(&it["ID"]));
            let all = Vec::from_iter(self.nomad.allocations("services").iter().map(|it| self.nomad.get(&url(it))));
            let judged = all.iter().flat_map(entries).map(|(_, it)| it).filter(|it| it["Status"] != "pending");
            tally(judged.map(|it| (text(&it["Service"]), it["Status"] == "success")).collect())
        });
        settles_on("Drover's checks", &expected, || {
            let all = Vec::from_iter(self.ours("services").filter(|it| it["spec"]["group"]["name"] != "listed"));
            let checks = all.iter().flat_map(|it| items(&it["status"]["checks"]));
            let service = |it: &Value| text(&it["name"]).split('/').next().unwrap().to_owned();
            tally(checks.map(|it| (service(it), it["passing"] == true)).collect())
        });
    }

    fn await_services(&self) {
        for name in ["listed", "numbered", "sick"] {
            until("Consul lists it", || self.nomad.get(&format!("{CONSUL}/health/service/{name}"))[0].is_object());
        }
        until("Consul has its check", || self.nomad.get(&format!("{CONSUL}/health/checks/sick"))[0].is_object());
        until("Drover lists all", || {
            self.drover.list("services").iter().filter(|it| it["spec"]["sets"][0].is_object()).count() == CHECKS + 4
        });
    }

    /// What the task of that name has written, on Nomad and on Drover.
    fn seen(&self, task: &str) -> [Vec<u8>; 2] {
        ["theirs", "ours"].map(|side| {
            eventually(&format!("{side} has written its {task}"), || {
                std::fs::read(self.sandbox.path(side).join(task)).ok()
            })
        })
    }

    fn compare_environments(&self) {
        let [mut theirs, ours] = self.seen("environment").map(|seen| {
            let mut all: BTreeMap<String, String> = serde_json::from_slice(&seen).unwrap();
            let (id, shared) = (all["NOMAD_ALLOC_ID"].clone(), all["NOMAD_ALLOC_DIR"].clone());
            all.retain(|name, _| ["NOMAD_", "SEEN_", "ARGUMENTS"].iter().any(|start| name.starts_with(start)));
            let root = shared.strip_suffix("/alloc").unwrap();
            all.values_mut()
                .for_each(|it| *it = it.replace(root, "ROOT").replace(&id, "ID").replace(&id[..8], "SHORT"));
            all
        });
        theirs.remove(LACKED);
        assert!(theirs.len() > 40);
        let differing = theirs.iter().filter(|(name, value)| ours.get(*name) != Some(value));
        assert_eq!(Vec::from_iter(differing.map(|(name, value)| (name, value, ours.get(name)))), []);
    }

    fn compare_functions(&self) {
        let [theirs, ours] = self
            .seen("functions")
            .map(|seen| Vec::from_iter(seen.split(|byte| *byte == b'\n').map(|line| line.escape_ascii().to_string())));
        let differing = theirs.iter().zip(&ours).filter(|(theirs, ours)| theirs != ours);
        let differing = Vec::from_iter(differing.map(|(theirs, ours)| format!("Nomad:  {theirs}\nDrover: {ours}")));
        assert!(differing.is_empty() && theirs.len() == ours.len(), "{}", differing.join("\n"));
    }

    /// The name of each group says what becomes of its template.
    fn compare_halts(&self) {
        let halts_as_named = |group: &Value, state: &Value, [waits, fails]: [&str; 2]| {
            state.to_string().contains(if text(group).starts_with("waits") { waits } else { fails })
        };
        let groups = BTreeSet::from_iter(self.ours("halts").map(|it| text(&it["spec"]["group"]["name"])));
        assert!(groups.len() >= 10);
        settles_on("Nomad's halts", &groups, || {
            let all = self.nomad.allocations("halts").into_iter();
            let halted =
                all.filter(|it| halts_as_named(&it["TaskGroup"], &it["TaskStates"], ["Missing: ", "Template failed"]));
            halted.map(|it| text(&it["TaskGroup"])).collect()
        });
        settles_on("Drover's halts", &groups, || {
            let all = self.ours("halts");
            let halted = all.filter(|it| {
                halts_as_named(&it["spec"]["group"]["name"], &it["status"], ["MissingKey", "TemplateFailed"])
            });
            halted.map(|it| text(&it["spec"]["group"]["name"])).collect()
        });
    }
}

#[test]
fn tasks_see_the_environment_the_templates_and_the_verdicts_that_they_see_on_nomad() {
    if !(has_root() && Peer::is_installed()) {
        return;
    }
    let sandbox = Sandbox::create();
    let (nomad, host) = (Peer::start(&sandbox), TestHost::create(&sandbox, "drover"));
    let flags = "--drivers raw_exec --advertise 127.0.0.1 --node-class big --label rack=r7";
    let both = Both { nomad, drover: Node::start(&sandbox, &host, &[], flags), sandbox: &sandbox };
    both.store_data();
    both.run("services.nomad.hcl", Some([(); 2].map(|()| format!("port={PORT}"))));
    both.run("halts.nomad.hcl", None);
    both.compare_checks();
    both.await_services();
    let folders = ["theirs", "ours"].map(|side| sandbox.path(side));
    folders.iter().for_each(|folder| std::fs::create_dir(folder).unwrap());
    both.run("seen.nomad.hcl", Some(folders.map(|folder| format!("out={}", folder.display()))));
    both.compare_functions();
    both.compare_environments();
    both.compare_halts();
    // By now no check fails merely because the server was still starting.
    both.compare_checks();
}

#[test]
fn the_comparison_calls_every_function_that_nomad_has_too() {
    let compared = std::fs::read_to_string(folder().join("functions.tpl")).unwrap();
    let words = BTreeSet::from_iter(compared.split(|c: char| !c.is_alphanumeric() && c != '_'));
    // Nomad has no `default`, and its `secret` needs a Vault.
    assert_eq!(
        Vec::from_iter(drover_schemas::template::functions().filter(|it| !words.contains(it))),
        ["secret", "default"]
    );
}

//! The columns in which each kind is listed, between its name and its age.

use serde_json::Value;

use crate::Time;

pub struct Column {
    pub title: &'static str,
    /// Shown only by `-o wide`.
    pub wide: bool,
    pub cell: fn(&Value) -> String,
}

pub type Table = &'static [Column];

const fn column(title: &'static str, cell: fn(&Value) -> String) -> Column {
    Column { title, wide: false, cell }
}

const fn wide(title: &'static str, cell: fn(&Value) -> String) -> Column {
    Column { title, wide: true, cell }
}

pub(crate) const PLAIN: Table = &[];

pub(crate) const JOBS: Table = &[
    column("Type", |job| {
        let launches = ["periodic", "parameterized"].into_iter().find(|field| !job["spec"][field].is_null());
        text(&job["spec"]["type"]) + &launches.map(|how| format!("/{how}")).unwrap_or_default()
    }),
    column("Phase", |job| text(&job["status"]["phase"])),
    column("Ready", |job| {
        if job["status"]["groups"].is_null() {
            return String::new();
        }
        let done = if text(&job["spec"]["type"]).ends_with("batch") { "complete" } else { "healthy" };
        format!("{}/{}", sum(&job["status"]["groups"], done), sum(&job["status"]["groups"], "desired"))
    }),
    column("Running", |job| sum(&job["status"]["groups"], "running").to_string()),
    column("Version", |job| text(&job["status"]["version"])),
    column("Reason", |job| {
        let holding =
            |kind: &str| items(&job["status"]["conditions"]).find(|it| it["type"] == kind && it["status"] == "True");
        let cause = holding("Held").or_else(|| holding("Failed"));
        cause.map_or_else(|| first(&job["status"]["groups"], "reason"), |cause| text(&cause["reason"]))
    }),
    wide("Priority", |job| {
        job["spec"]["priority"].as_u64().unwrap_or(crate::JobSpec::USUAL_PRIORITY.into()).to_string()
    }),
    wide("Message", |job| first(&job["status"]["groups"], "message")),
];

pub(crate) const JOB_VERSIONS: Table = &[JOB, column("Version", |version| text(&version["spec"]["version"]))];

pub(crate) const ALLOCATIONS: Table = &[
    column("Node", |allocation| text(&allocation["spec"]["nodeName"])),
    column("Desired", |allocation| {
        let spec = &allocation["spec"];
        let role = ["canary", "surge"].into_iter().find(|role| spec[role] == true && spec["desired"] == "Run");
        text(&spec["desired"]) + &role.map(|role| format!("/{role}")).unwrap_or_default()
    }),
    column("Phase", |allocation| text(&allocation["status"]["phase"])),
    column("Reason", |allocation| text(&allocation["status"]["reason"])),
    column("Restarts", |allocation| sum(&allocation["status"]["tasks"], "restarts").to_string()),
    column("Ports", |allocation| pairs(&allocation["spec"]["ports"])),
    wide("Version", |allocation| text(&allocation["spec"]["jobVersion"])),
    wide("Message", |allocation| text(&allocation["status"]["message"])),
];

pub(crate) const DEPLOYMENTS: Table = &[
    JOB,
    column("Version", |deployment| text(&deployment["spec"]["version"])),
    column("Phase", |deployment| text(&deployment["status"]["phase"])),
    column("Healthy", |deployment| {
        let groups = &deployment["status"]["groups"];
        format!("{}/{}", sum(groups, "healthy"), sum(groups, "desired"))
    }),
    column("Reason", |deployment| text(&deployment["status"]["reason"])),
    wide("Message", |deployment| text(&deployment["status"]["message"])),
];

pub(crate) const SERVICES: Table = &[
    column("Healthy", |service| {
        let counts = ["healthy", "restarting", "unhealthy"].map(|state| endpoints(service, state).count());
        format!("{}/{}", counts[0], counts.iter().sum::<usize>())
    }),
    column("Endpoints", |service| {
        let (shown, more) = (endpoints(service, "healthy").take(3), endpoints(service, "healthy").skip(3).count());
        shown.chain((more > 0).then(|| format!("+{more}"))).collect::<Vec<_>>().join(",")
    }),
    wide("Tags", |service| {
        let tags = items(&service["spec"]["sets"]).flat_map(|set| items(&set["tags"])).map(text);
        Vec::from_iter(tags.collect::<std::collections::BTreeSet<_>>()).join(",")
    }),
];

pub(crate) const VOLUMES: Table = &[
    column("Type", |volume| text(&volume["spec"]["type"])),
    column("Source", |volume| {
        let places = [&volume["spec"]["pluginId"], &volume["status"]["nodeName"], &volume["spec"]["nodeName"]];
        places.into_iter().find(|place| !place.is_null()).map(text).unwrap_or_default()
    }),
    column("Access", |volume| text(&volume["spec"]["accessMode"])),
    column("Phase", |volume| text(&volume["status"]["phase"])),
    column("Claims", |volume| items(&volume["status"]["claims"]).count().to_string()),
    column("Message", |volume| text(volume["status"].get("failure").unwrap_or(&volume["status"]["message"]))),
];

pub(crate) const NODES: Table = &[
    column("Status", node_status),
    column("CPU", |node| text(&node["status"]["capacity"]["cpu"])),
    column("Memory", |node| text(&node["status"]["capacity"]["memory"])),
    column("Drivers", |node| {
        let healthy = entries(&node["status"]["drivers"]).filter(|(_, driver)| driver["healthy"] == true);
        healthy.map(|(name, _)| name.as_str()).collect::<Vec<_>>().join(",")
    }),
    column("Version", |node| text(&node["status"]["agentVersion"])),
    wide("Labels", |node| pairs(&node["metadata"]["labels"])),
];

pub(crate) const NAMESPACES: Table = &[column("Status", |namespace| text(&namespace["status"]["phase"]))];

pub(crate) const CONFIG_MAPS: Table = &[DATA];

pub(crate) const SECRETS: Table = &[column("Type", |secret| text(&secret["type"])), DATA];

pub(crate) const EVENTS: Table = &[
    column("Type", |event| text(&event["type"])),
    column("Reason", |event| text(&event["reason"])),
    column("Object", |event| {
        let object = &event["involvedObject"];
        format!("{}/{}", text(&object["kind"]).to_lowercase(), text(&object["name"]))
    }),
    column("Count", |event| text(&event["count"])),
    column("Message", |event| text(&event["message"])),
];

pub(crate) const LEASES: Table = &[column("Holder", |lease| text(&lease["spec"]["holderIdentity"]))];

pub(crate) const TOKENS: Table = &[
    column("Role", |token| if token["spec"]["join"] == true { "(join)".into() } else { text(&token["spec"]["role"]) }),
    column("Namespace", |token| text(&token["spec"]["namespace"])),
    column("Expires", |token| token["spec"].get("expiresAt").map_or_else(|| "never".into(), text)),
];

pub(crate) const QUOTAS: Table = &[column("Used", |quota| {
    let of =
        |(name, hard): (&String, &Value)| format!("{name}: {}/{}", text(&quota["status"]["used"][name]), text(hard));
    entries(&quota["status"]["hard"]).map(of).collect::<Vec<_>>().join(", ")
})];

pub(crate) const BINDINGS: Table = &[
    column("Role", |binding| format!("{}/{}", text(&binding["roleRef"]["kind"]), text(&binding["roleRef"]["name"]))),
    wide("Subjects", |binding| {
        let subjects = items(&binding["subjects"]).map(|it| format!("{}/{}", text(&it["kind"]), text(&it["name"])));
        subjects.collect::<Vec<_>>().join(",")
    }),
];

const JOB: Column = column("Job", |object| text(&object["metadata"]["labels"][crate::names::JOB_LABEL]));

const DATA: Column =
    column("Data", |object| entries(&object["data"]).chain(entries(&object["binaryData"])).count().to_string());

pub fn age(object: &Value, now: Time) -> String {
    let created: Result<Time, _> = text(&object["metadata"]["creationTimestamp"]).parse();
    created.map(|created| now.since(created).rounded()).unwrap_or_default()
}

/// A scalar as a cell shows it.
pub fn text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

/// A mapping as `a=b,c=d`.
pub fn pairs(map: &Value) -> String {
    entries(map).map(|(key, value)| format!("{key}={}", text(value))).collect::<Vec<_>>().join(",")
}

fn endpoints<'a>(service: &'a Value, state: &'a str) -> impl Iterator<Item = String> {
    items(&service["spec"]["sets"]).flat_map(move |set| entries(&set[state])).flat_map(|(_, all)| items(all)).map(text)
}

fn node_status(node: &Value) -> String {
    let holding = items(&node["status"]["conditions"]).filter(|condition| condition["status"] == "True");
    let mut words: Vec<String> = holding.map(|condition| text(&condition["type"])).collect();
    if !words.iter().any(|word| word == "Ready") {
        words.insert(0, "NotReady".into());
    }
    if node["spec"]["unschedulable"] == true {
        words.push("Cordoned".into());
    }
    if !node["spec"]["drain"].is_null() && !words.iter().any(|word| word == "Drained") {
        words.push("Draining".into());
    }
    words.join(",")
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn entries(map: &Value) -> impl Iterator<Item = (&String, &Value)> {
    map.as_object().into_iter().flatten()
}

fn sum(list: &Value, field: &str) -> u64 {
    items(list).filter_map(|item| item[field].as_u64()).fold(0, u64::saturating_add)
}

fn first(list: &Value, field: &str) -> String {
    items(list).find_map(|item| item.get(field)).map(text).unwrap_or_default()
}

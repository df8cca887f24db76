//! The specs of the load's jobs.

use serde_json::{Value, json};

use super::{FOR_EVER, JOURNAL_VOLUME, SECRET, Setting, VOLUME};

const SCRIPT: &str = include_str!("task.sh");

fn merged(mut value: Value, patch: &Value) -> Value {
    json_patch::merge(&mut value, patch);
    value
}

/// What makes a task read this template when it begins.
fn reading(template: &str) -> Value {
    json!({"env": {"READS": "yes"}, "templates": [{"destination": "secrets/read", "data": template}]})
}

fn secret_template() -> String {
    format!(r#"{{{{ with nomadVar "{SECRET}" }}}}{{{{ .value }}}}{{{{ end }}}}"#)
}

impl Setting {
    /// A task that takes next to no room, and lasts so many seconds.
    fn task(&self, name: &str, lasts: u32, own: &Value) -> Value {
        let task = json!({
            "name": name,
            "driver": "raw_exec",
            "config": {"command": "sh"},
            "env": {"LASTS": lasts.to_string(), "FAILS": "0"},
            "resources": {"cpu": "10m", "memory": "16Mi"},
        });
        let Self::Real { journal, .. } = self else { return merged(task, own) };
        let real = json!({"config": {"args": ["-c", SCRIPT]}, "env": {"JOURNAL": journal, "PRINTS": "3"}});
        merged(merged(task, &real), own)
    }

    /// Five of these fill a node.
    fn large_task(&self, lasts: u32) -> Value {
        self.task("main", lasts, &json!({"resources": {"cpu": "200m", "memory": "64Mi"}}))
    }

    fn hook(&self, name: &str, hook: &str) -> Value {
        self.task(name, 1, &json!({"lifecycle": {"hook": hook}}))
    }

    fn sidecar(&self) -> Value {
        self.task("sidecar", FOR_EVER, &json!({"lifecycle": {"hook": "prestart", "sidecar": true}}))
    }

    /// Gives a real task the driver `exec` or `docker`. Such a task reaches the journal through a volume.
    fn isolated(&self, driver: &str, task: Value) -> Value {
        let Self::Real { image, .. } = self else { return task };
        let own = json!({
            "driver": driver,
            "config": {"image": (driver == "docker").then_some(image), "cpuHardLimit": false},
            "env": {"JOURNAL": "/journal"},
            "resources": {"memory": "32Mi"},
        });
        let mut task = merged(task, &own);
        append(&mut task["volumeMounts"], json!({"volume": JOURNAL_VOLUME, "destination": "/journal"}));
        task
    }

    fn job(&self, job_type: &str, tasks: Vec<Value>, own: &Value) -> Value {
        let is_isolated = tasks.iter().any(|task| task["driver"] != "raw_exec");
        let usual = json!({
            "name": "g",
            "restart": {"attempts": 1, "delay": "500ms"},
            "reschedule": {"delay": "500ms", "maxDelay": "2s"},
            "tasks": tasks,
        });
        let particular = json!({
            "update": (job_type != "batch").then(|| json!({"minHealthyTime": "500ms"})),
            "startDeadline": matches!(self, Self::Simulated).then_some("20s"),
        });
        let mut group = merged(merged(usual, &particular), own);
        if is_isolated {
            append(&mut group["volumes"], json!({"name": JOURNAL_VOLUME, "source": JOURNAL_VOLUME}));
        }
        json!({"type": job_type, "groups": [group]})
    }

    /// A job of one large task. Each `version` makes it another task, here and below.
    pub(super) fn plain(&self, job_type: &str, version: u32, group: &Value) -> Value {
        self.job(job_type, vec![self.large_task(FOR_EVER + version)], group)
    }

    /// With `has_hooks` it also has a second main task, a sidecar, and a task for each hook.
    pub(super) fn batch(&self, count: u8, lasts: u32, may_repeat: bool, has_hooks: bool) -> Value {
        let fails = json!({"env": {"FAILS": if may_repeat { "30" } else { "0" }}});
        let mut tasks = vec![merged(self.large_task(lasts), &fails)];
        if has_hooks {
            tasks.extend([self.task("second", 1, &fails), self.sidecar()]);
            tasks.extend(self.hooks());
        }
        self.job("batch", tasks, &json!({"count": count, "disconnect": {"replace": may_repeat, "lostAfter": "2s"}}))
    }

    fn hooks(&self) -> [Value; 3] {
        [("init", "prestart"), ("announce", "poststart"), ("cleanup", "poststop")].map(|(name, it)| self.hook(name, it))
    }

    /// A service with a sidecar and every hook, whose main task reads the Secret.
    pub(super) fn app(&self, version: u32) -> Value {
        let main = self.task("main", FOR_EVER + version, &reading(&secret_template()));
        self.job("service", [main, self.sidecar()].into_iter().chain(self.hooks()).collect(), &json!({}))
    }

    /// A service whose tasks read the Secret, and the list of their own instances.
    pub(super) fn peers(&self, count: u8) -> Value {
        let template = secret_template() + r#"{{ range nomadService "peers" }},{{ .Port }}{{ end }}"#;
        let group =
            json!({"count": count, "ports": [{"name": "peer"}], "services": [{"name": "peers", "port": "peer"}]});
        self.job("service", vec![self.task("main", FOR_EVER, &reading(&template))], &group)
    }

    /// The one writer of the volume. Each of its runs counts the entries there, and adds one.
    pub(super) fn ledger(&self, version: u32) -> Value {
        let path = if matches!(self, Self::Simulated) { "data" } else { "/data" };
        let own = json!({"env": {"VOLUME": path}, "volumeMounts": [{"volume": "data", "destination": path}]});
        let task = self.isolated("exec", self.task("main", FOR_EVER + version, &own));
        self.job("service", vec![task], &json!({"volumes": [{"name": "data", "source": VOLUME}]}))
    }

    /// A batch job that needs so many of the two places which only the first node has.
    pub(super) fn queued(&self, places: u64, lasts: u32) -> Value {
        let task = self.task("main", lasts, &json!({"resources": {"memory": format!("{}Mi", 1200 * places)}}));
        self.job("batch", vec![task], &json!({"disconnect": {"lostAfter": "2s"}}))
    }

    /// A container and an isolated sidecar on a bridge. The check passes only while the node's port leads there.
    pub(super) fn bridged(&self, version: u32) -> Value {
        let own = merged(reading(&secret_template()), &json!({"env": {"SERVES": "yes"}}));
        let main = self.isolated("docker", self.task("main", FOR_EVER + version, &own));
        let check = json!({"type": "http", "path": "/name", "interval": "1s", "timeout": "10s"});
        let group = json!({
            "network": {"mode": "bridge"},
            "ports": [{"name": "http", "to": 8080}],
            "services": [{"name": "bridged", "port": "http", "checks": [check]}],
        });
        self.job("service", vec![main, self.isolated("exec", self.sidecar())], &group)
    }

    /// A container whose output fills many log files, all of which are kept.
    pub(super) fn chatty(&self) -> Value {
        let own = json!({
            "config": {"networkMode": "none"},
            "env": {"PRINTS": "10000"},
            "logs": {"maxFiles": 200, "maxFileSize": "64Ki"},
        });
        let task = self.isolated("docker", self.task("main", 0, &own));
        self.job("batch", vec![task], &json!({"disconnect": {"lostAfter": "2s"}}))
    }
}

fn append(list: &mut Value, item: Value) {
    *list = list.as_array().into_iter().flatten().cloned().chain([item]).collect();
}

//! An unmodified kubectl.

use std::path::PathBuf;
use std::process::Command;

use drover_e2e::{Cluster, Daemon, Ran, Store, has, until};
use http::Method;
use serde_json::{Value, json};

use crate::manifests::*;

on_both_stores!(
    it_discovers_explains_applies_and_compares,
    it_applies_on_the_server_with_field_ownership,
    it_creates_changes_and_deletes,
    it_lists_in_tables_and_pages_and_watches,
    it_reads_logs_and_runs_commands_through_pods,
    it_grants_rights_and_says_who_has_them,
);

struct Kubectl {
    cluster: Cluster,
    program: PathBuf,
}

impl Kubectl {
    fn start(store: Store, agents: usize) -> Option<Self> {
        let program = PathBuf::from(std::env::var_os("KUBECTL").unwrap_or_default());
        has("kubectl 1.34, named in KUBECTL", program.is_file())
            .then(|| Self { cluster: Cluster::start(store, agents), program })
    }

    /// The words are separated by spaces.
    fn command(&self, words: &str) -> Command {
        let mut command = self.cluster.sandbox.command_of(&self.program, &words.split(' ').collect::<Vec<_>>());
        command.env("KUBECONFIG", "server-1/kubeconfig").env("HOME", self.cluster.sandbox.root()).env("NO_PROXY", "*");
        command
    }

    fn run(&self, words: &str) -> Ran {
        Ran::of(&mut self.command(words), b"")
    }

    #[track_caller]
    fn ok(&self, words: &str) -> String {
        self.run(words).succeeds()
    }

    fn given(&self, words: &str, manifest: &Value) -> Ran {
        Ran::of(self.command(words).args(["-f", "-"]), manifest.to_string().replace("$SANDBOX", "/").as_bytes())
    }
}

fn it_discovers_explains_applies_and_compares(store: Store) {
    let Some(kubectl) = Kubectl::start(store, 1) else { return };
    assert!(kubectl.ok("version").contains("Server Version: v1.34.0+drover"));
    let resources = kubectl.ok("api-resources");
    assert!(["allocations", "configmaps", "leases", "pods"].iter().all(|name| resources.contains(name)), "{resources}");
    assert!(kubectl.ok("explain job.spec.groups.update").contains("maxSurge\t<integer>"));
    assert!(kubectl.ok("explain secret --recursive").contains("stringData\t<map[string]string>"));
    assert_eq!(kubectl.ok("get --raw /readyz"), "ok\n");

    let web = service("web", 1, STAY);
    kubectl.given("apply", &web.clone().with_group(json!({"cont": 2}))).fails_with("did you mean \"count\"?");
    kubectl.given("apply --dry-run=server", &web).succeeds();
    assert!(!kubectl.cluster.api.exists("jobs/web"));
    assert_eq!(kubectl.given("apply", &web).succeeds(), "job.drover.dev/web created\n");
    kubectl.ok("wait --for=condition=Ready job/web --timeout=90s");
    kubectl.given("apply", &web).succeeds();
    assert_eq!(
        (kubectl.cluster.api.job("web").metadata.generation, kubectl.given("diff", &web).succeeds()),
        (Some(1), String::new())
    );

    kubectl.ok("scale job/web --replicas=2");
    let changed = web.with(json!({"spec": {"priority": 70}})).with_group(json!({"count": null}));
    let difference = kubectl.given("diff", &changed);
    assert!(difference.code == Some(1) && difference.stdout.contains("+  priority: 70"), "{difference:?}");
    kubectl.given("apply", &changed).succeeds();
    let spec = kubectl.cluster.api.job("web").spec;
    assert_eq!((spec.priority, spec.groups[0].count), (Some(70), Some(2)), "a deploy does not undo an autoscaler");
    until("it shows the events", || kubectl.ok("events --for job/web").contains("from 1 to 2 slots"));
    assert!(kubectl.ok("describe job web").contains("Scaled"));
}

fn it_applies_on_the_server_with_field_ownership(store: Store) {
    let Some(kubectl) = Kubectl::start(store, 0) else { return };
    let (api, web) = (&kubectl.cluster.api, service("web", 1, STAY).with_task(json!({"resources": {"cpu": 0.5}})));
    kubectl.given("apply --server-side", &web.clone().with(json!({"metadata": {"labels": {"ours": "1"}}}))).succeeds();
    kubectl.ok("label job web theirs=1");
    kubectl.ok("scale job/web --replicas=3");
    kubectl
        .given("apply --server-side", &web)
        .fails_with("conflict with \"kubectl\": .spec.groups[name=\"main\"].count");
    kubectl.given("apply --server-side", &web.clone().with_group(json!({"count": null}))).succeeds();
    let job = api.job("web");
    assert_eq!((json!(job.metadata.labels), job.spec.groups[0].count), (json!({"theirs": "1"}), Some(3)));
    kubectl.given("apply --server-side --force-conflicts", &web).succeeds();
    assert_eq!(api.job("web").spec.groups[0].count, Some(1));
    kubectl.cluster.run(&["scale", "web", "2"]).succeeds();
    kubectl.given("apply --server-side", &web).fails_with("conflict with \"drover\"");

    let notes = |value: &str| config_map("notes").with(json!({"data": {"key": value}}));
    let version = || api.get("/api/v1/namespaces/default/configmaps/notes")["metadata"]["resourceVersion"].take();
    kubectl.given("apply", &notes("from the client").with(json!({"data": {"gone": "soon"}}))).succeeds();
    kubectl.given("apply --server-side", &notes("from the server")).succeeds();
    assert_eq!(api.get("/api/v1/namespaces/default/configmaps/notes")["data"], json!({"key": "from the server"}));
    kubectl
        .given("apply --server-side", &config_map("deleted").with(json!({"metadata": {"uid": "old"}})))
        .fails_with("has been deleted");
    let before = version();
    kubectl.given("apply --server-side", &notes("from the server")).succeeds();
    assert_eq!(version(), before);
    kubectl
        .given("apply --server-side --field-manager=other", &notes("mine"))
        .fails_with("conflict with \"kubectl\": .data.key");
}

fn it_creates_changes_and_deletes(store: Store) {
    let Some(kubectl) = Kubectl::start(store, 0) else { return };
    let api = &kubectl.cluster.api;
    std::fs::write(kubectl.cluster.sandbox.path("bytes"), [0xff, 0]).unwrap();
    kubectl.ok("create namespace team");
    kubectl.ok("-n team create secret generic s --from-literal=password=hunter2 --from-literal=empty=");
    kubectl.ok("-n team create configmap c --from-literal=a=1 --from-file=bytes");
    assert_eq!(api.get("/api/v1/namespaces/team/secrets/s")["data"], json!({"empty": "", "password": "aHVudGVyMg=="}));
    let stored = || api.get("/api/v1/namespaces/team/configmaps/c");
    assert_eq!((&stored()["data"], &stored()["binaryData"]), (&json!({"a": "1"}), &json!({"bytes": "/wA="})));
    assert!(
        kubectl.ok("-n team describe secret s").contains("7 bytes")
            && kubectl.ok("describe namespace team").contains("Active")
    );

    kubectl.ok(r#"-n team patch configmap c -p {"data":{"b":"2"},"metadata":{"finalizers":["example.com/hold"]}}"#);
    kubectl.ok(r#"-n team patch configmap c --type=merge -p {"data":{"c":"3"}}"#);
    kubectl.ok(r#"-n team patch configmap c --type=json -p [{"op":"remove","path":"/data/a"}]"#);
    kubectl
        .run(r#"-n team patch configmap c --type=json -p [{"op":"test","path":"/data/b","value":"x"}]"#)
        .fails_with("operation 0, at /data/b");
    kubectl.ok("-n team annotate configmap c note=yes");
    Ran::of(kubectl.command("-n team edit configmap c").env("KUBE_EDITOR", "sed -i s/note:/edited:/"), b"").succeeds();
    assert_eq!(
        (&stored()["data"], &stored()["metadata"]["annotations"]),
        (&json!({"b": "2", "c": "3"}), &json!({"edited": "yes"}))
    );

    kubectl.given("create", &service("web", 0, STAY)).succeeds();
    kubectl.ok(r#"patch job web -p {"spec":{"groups":[{"name":"main","tasks":[{"name":"main","env":{"NEW":"1"}}]}]}}"#);
    assert_eq!(api.job("web").spec.groups[0].tasks[0].env.len(), 2);
    kubectl.given("replace", &service("web", 0, "other")).succeeds();
    assert_eq!(api.job("web").spec.groups[0].tasks[0].env.len(), 1);
    kubectl.ok("delete job web --cascade=foreground");
    assert!(api.items("jobversions").is_empty());

    kubectl.ok("-n team create configmap d");
    kubectl.run("delete --raw /api/v1/namespaces/team/configmaps/").fails_with("without a closing slash");
    kubectl.ok("delete --raw /api/v1/namespaces/team/configmaps");
    assert_eq!(kubectl.ok("-n team get configmaps -o name"), "configmap/c\n", "its finalizer holds it");
    kubectl.ok(
        r#"-n team patch configmap c -p {"metadata":{"$deleteFromPrimitiveList/finalizers":["example.com/hold"]}}"#,
    );
    kubectl.ok("delete namespace team");
    assert!(!api.exists("/api/v1/namespaces/team"));
}

fn it_lists_in_tables_and_pages_and_watches(store: Store) {
    let Some(kubectl) = Kubectl::start(store, 1) else { return };
    let (cluster, words) =
        (&kubectl.cluster, |text: String| text.split_whitespace().map(String::from).collect::<Vec<_>>().join(" "));
    cluster.apply_and_wait(&service("web", 2, STAY));
    assert!(
        words(kubectl.ok("get jobs"))
            .starts_with("NAME TYPE PHASE READY RUNNING VERSION REASON AGE web service Running 2/2 2 1 <none>")
    );
    assert!(
        kubectl.ok("get node a -o wide").contains("drover.dev/name=a")
            && kubectl.ok("get all").contains("deployment.drover.dev/web-v1")
    );
    let listed = kubectl.ok("get allocs -A --show-labels --sort-by=.spec.index -l drover.dev/job=web --field-selector=spec.nodeName=a --chunk-size=1 --no-headers");
    assert!(
        listed.lines().count() == 2
            && listed.lines().all(|line| line.starts_with("default") && line.ends_with("job=web")),
        "{listed}"
    );
    let mut watch = Daemon::start(kubectl.command("get jobs -w"), cluster.sandbox.path("watch.log"));
    watch.await_output("2/2");
    cluster.run(&["scale", "web", "3"]).succeeds();
    watch.await_output("3/3");
    assert_eq!(watch.output().matches("NAME").count(), 1);

    // Every page shows the moment of the first.
    let maps = "/api/v1/namespaces/default/configmaps";
    cluster.apply(&json!(["a", "b", "c", "d"].map(config_map)));
    let (whole, first) = (cluster.api.get(maps), cluster.api.get(&format!("{maps}?limit=2")));
    cluster.api.call(Method::DELETE, &format!("{maps}/c"), &Value::Null);
    cluster.apply(&json!([config_map("bb"), config_map("d").with(json!({"data": {"new": "1"}}))]));
    let second =
        cluster.api.get(&format!("{maps}?limit=2&continue={}", first["metadata"]["continue"].as_str().unwrap()));
    assert_eq!(second["metadata"], json!({"resourceVersion": first["metadata"]["resourceVersion"]}));
    assert_eq!(json!([&first, &second].map(|page| page["items"].as_array().unwrap().clone()).concat()), whole["items"]);
    assert_eq!(cluster.api.refusal(Method::GET, &format!("{maps}?continue=zz"), &Value::Null).0, 400);
}

fn it_reads_logs_and_runs_commands_through_pods(store: Store) {
    let Some(kubectl) = Kubectl::start(store, 1) else { return };
    let tasks = [
        task("first", "echo prepared").with(json!({"lifecycle": {"hook": "prestart"}})),
        task("main", &format!("echo one; echo two; {STAY}")),
    ];
    kubectl.cluster.apply(&job("web", "service", 1, &tasks));
    let running = kubectl
        .cluster
        .api
        .await_allocation("web", "runs", |it| it.status.phase == drover_schemas::AllocationPhase::Running);
    let pod = running.metadata.name.unwrap();
    assert!(kubectl.ok("get pods").contains(&pod) && kubectl.ok(&format!("describe pod {pod}")).contains("Running"));
    until("it has written", || kubectl.ok(&format!("logs {pod} --tail=1")) == "two\n");
    assert_eq!(kubectl.ok(&format!("logs {pod} -c first -f")), "prepared\n");
    assert_eq!(kubectl.ok("logs -l drover.dev/job=web"), "one\ntwo\n");
    kubectl.run(&format!("logs {pod} --previous")).fails_with("no previous run");
    let stamped = kubectl.ok(&format!("logs {pod} --timestamps --since=1h --tail=1"));
    assert!(stamped.starts_with("20") && stamped.ends_with("Z two\n"), "{stamped}");
    assert_eq!(kubectl.ok(&format!("logs {pod} --since-time=2200-01-01T00:00:00Z")), "");
    assert_eq!(kubectl.ok(&format!("logs {pod} --limit-bytes=5")), "one\nt");

    assert_eq!(kubectl.ok(&format!("exec {pod} -- printenv DROVER_TASK")), "main\n");
    let ran =
        Ran::of(kubectl.command(&format!("exec -i {pod} -- sh -c")).arg("tr a-z A-Z; echo oops >&2; exit 7"), b"typed");
    assert!((ran.code, &*ran.stdout) == (Some(7), "TYPED") && ran.stderr.contains("oops"), "{ran:?}");
    kubectl.run(&format!("exec {pod} -c first -- true")).fails_with("the task is not running");
    kubectl.cluster.user("editor", &["--role", "editor"]);
    kubectl.run(&format!("--kubeconfig editor.yaml exec {pod} -- id")).fails_with("reaches the host");
    kubectl.run(&format!("delete pod {pod}")).fails_with("not supported");
}

fn it_grants_rights_and_says_who_has_them(store: Store) {
    let Some(kubectl) = Kubectl::start(store, 0) else { return };
    assert_eq!(
        (kubectl.ok("auth can-i * * -A"), kubectl.ok("auth whoami -o jsonpath={.status.userInfo.username}")),
        ("yes\n".into(), "admin".into())
    );
    kubectl.run("get jobs --as someone").fails_with("impersonation is not supported");
    kubectl.ok("create serviceaccount robot");
    kubectl.ok("create role team:scaler --verb=get,patch --resource=jobs,jobs/scale --resource-name=web");
    kubectl.ok("create rolebinding scaler --role=team:scaler --serviceaccount=default:robot");
    kubectl.ok("create clusterrole nodes --verb=list --resource=nodes");
    kubectl.ok("create clusterrolebinding nodes --clusterrole=nodes --group=system:serviceaccounts");
    kubectl.run("create clusterrole sum --aggregation-rule=a=b").fails_with("aggregationRule");
    assert!(
        kubectl.ok("describe role team:scaler").contains("jobs.drover.dev/scale")
            && kubectl.ok("describe sa robot").contains("robot")
    );

    // Made after a rotation, and used with the authority from before it.
    std::fs::copy(kubectl.cluster.sandbox.path("server-1/kubeconfig"), kubectl.cluster.sandbox.path("earlier"))
        .unwrap();
    kubectl.cluster.run(&["rotate", "authority", "--data-dir", "server-1"]).succeeds();
    let token = kubectl.ok("create token robot --duration=10m");
    let robot = |words: &str| kubectl.run(&format!("--kubeconfig earlier --token {} {words}", token.trim()));
    assert!(robot("auth whoami").succeeds().contains("system:serviceaccount:default:robot"));
    for (question, answer) in [
        ("patch jobs/web --subresource=scale", "yes"),
        ("patch jobs/other --subresource=scale", "no"),
        ("patch jobs/web -n drover-system", "no"),
        ("use jobs --subresource=host", "no"),
        ("list nodes", "yes"),
        ("get /version", "yes"),
    ] {
        assert_eq!(robot(&format!("auth can-i {question}")).stdout.trim(), answer, "{question}");
    }
    assert!(robot("auth can-i --list").succeeds().contains("jobs.drover.dev/scale"));
    kubectl.given("create", &service("web", 0, STAY)).succeeds();
    robot("scale job/web --replicas=1").succeeds();
    robot("get secrets").fails_with("cannot list secrets in namespace \"default\"");
    kubectl.ok("delete serviceaccount robot");
    robot("get job web").fails_with("service account has been deleted");

    kubectl.ok("create quota q --hard=cpu=2,memory=1Gi,pods=2000");
    kubectl.run("create quota scoped --hard=pods=1 --scopes=BestEffort").fails_with("scopes");
    until("its use is shown", || kubectl.ok("describe namespace default").contains("1Gi"));
    assert!(kubectl.ok("get quota").contains("pods: 0/2000"));
}

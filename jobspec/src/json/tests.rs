use serde_json::json;

use super::*;
use crate::language::tests::sketch;

fn sketch_of(job: Value) -> String {
    sketch(&read(&job.to_string()).unwrap())
}

fn errors_in(text: &str) -> Vec<String> {
    let line = |error: &Remark| format!("{}:{} {}", error.place.line, error.place.column, error.message);
    read(text).unwrap_err().iter().map(line).collect()
}

#[test]
fn each_kind_of_json_is_told_from_the_others() {
    let table = [
        (r#"{"Job": {"ID": "a"}}"#, (true, false)),
        (r#"{"job": {"meta": {}, "id": "a"}}"#, (true, false)),
        (r#" {"Region": null, "ID": "a", "Meta": {"kind": "b"}}"#, (true, false)),
        (r#"{"Job": {"ID": "a",, "TaskGr"#, (true, false)),
        (r#"{"job": {"a": {"type": "batch"}}}"#, (false, true)),
        (r#"{"variable": {"a": {}}, "job": [{"a": "#, (false, true)),
        (r#"{"id": 1, "apiVersion": "v1", "kind": "Job"}"#, (false, false)),
        (r#"{"metadata": {"ID": "a"}}"#, (false, false)),
        (r#"job "a" { meta = { "ID": 1 } }"#, (false, false)),
        ("", (false, false)),
    ];
    for (text, expected) in table {
        assert_eq!((is_job(text), is_json_syntax(text)), expected, "{text}");
    }
}

#[test]
fn fields_get_their_names_in_hcl() {
    let table = [
        (
            json!({"Constraints": [{"LTarget": "${a}", "RTarget": "", "Operand": "is_set"}]}),
            r#"constraint{attribute="${a}" operator="is_set"}"#,
        ),
        (
            json!({"Networks": [{
                "ReservedPorts": [{"Label": "a", "Value": 80}],
                "DynamicPorts": [{"Label": "b", "To": 1}],
            }]}),
            "network{port:a{static=80} port:b{to=1}}",
        ),
        (json!({"Volumes": {"data": {"Name": "", "Source": "s", "ReadOnly": false}}}), r#"volume:data{source="s"}"#),
        (
            json!({"Tasks": [{"Name": "t", "Config": {"Odd_Key": [0]}, "Resources": {"MemoryMB": 64, "Cores": 0}}]}),
            r#"task:t{config={"Odd_Key":[0]} resources{memory=64}}"#,
        ),
        (
            json!({"tasks": [{"name": "t", "killtimeout": 90_500_000_000_i64, "TEMPLATES": [{"embeddedTmpl": "x"}]}]}),
            r#"task:t{kill_timeout="1m30s500ms" template{data="x"}}"#,
        ),
        (json!({"Tasks": [{"Name": "t", "ScalingPolicies": [{"Type": "vertical_cpu"}]}]}), "task:t{scaling:cpu{}}"),
        (
            json!({"Count": 0, "Meta": {}, "ReschedulePolicy": {"Attempts": 0, "Unlimited": false, "Delay": 0}}),
            r#"count=0 reschedule{attempts=0 unlimited=false delay="0s"}"#,
        ),
        (json!({"Services": [{"PortLabel": "a", "Checks": [{"Interval": 0}]}]}), r#"service{port="a" check{}}"#),
        (json!({"NewTLSThing": 1, "NewButUnset": false, "Update": null}), "new_tls_thing=1"),
    ];
    for (mut group, expected) in table {
        group["Name"] = "g".into();
        assert_eq!(sketch_of(json!({"ID": "j", "TaskGroups": [group]})), format!("job:j{{group:g{{{expected}}}}}"));
    }
}

#[test]
fn what_a_server_adds_is_left_out() {
    let job = json!({"ID": "a", "Name": "b", "Status": "running", "Version": 3, "Stable": true, "VaultToken": ""});
    assert_eq!(sketch_of(job.clone()), r#"job:a{name="b"}"#);
    assert_eq!(sketch_of(json!({"Job": job, "EnforceIndex": true})), r#"job:a{name="b"}"#);
    assert_eq!(sketch_of(json!({"Name": "b"})), r#"job:b{name="b"}"#);
}

#[test]
fn everything_has_its_line() {
    let job =
        read("{\n\"Job\": {\n\"ID\": \"é\", \"Type\": \"batch\",\n\"TaskGroups\": [\n{\"Name\": \"g\"}]}}").unwrap();
    let places = [&job.place, &job.attributes[0].place, &job.blocks[0].place];
    assert_eq!(places.map(|place| (place.line, place.column)), [(2, 1), (3, 12), (5, 1)]);
}

#[test]
fn mistakes_are_reported_in_place() {
    assert_eq!(errors_in("{\n\"ID\": \"é\",}"), ["2:11 this is not valid JSON: trailing comma"]);
    assert_eq!(
        errors_in("{\"TaskGroups\": [\n1,\n{\"Name\": \"g\", \"ShutdownDelay\": 1.5}]}"),
        [
            r#"1:1 this job needs text in "ID""#,
            "2:1 expected an object for the group",
            r#"3:32 expected a whole number of nanoseconds for "ShutdownDelay""#,
        ]
    );
}

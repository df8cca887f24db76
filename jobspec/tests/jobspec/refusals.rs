//! Nothing is dropped in silence.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::{convert, file, folder, said};

#[track_caller]
fn assert_said(remarks: &[drover_jobspec::Remark], expected: &[&str]) {
    let said = said(remarks);
    assert!(
        said.len() == expected.len() && said.iter().zip(expected).all(|(it, start)| it.starts_with(start)),
        "{said:#?}"
    );
}

#[test]
fn all_that_cannot_be_honoured_is_listed_at_once_with_its_line() {
    let text = r#"job "j" {
  priority = 500
  group "g" {
    cuont = 2
    service {
      port = "9090"
      connect {
        sidecar_service {}
      }
    }
    task "a" {
      driver = "podman"
      config { anything = 1 }
    }
    task "b" {
      driver       = "exec"
      kill_timeout = 5.5
      config { image = "x" }
      artifact { source = "git::https://h.test/r" }
      template {
        destination = "local/f"
        data        = "{{ plugin \"x\" }}"
      }
    }
  }
}"#;
    let expected = [
        "2: spec.priority",
        "4: group has no setting \"cuont\"; did you mean \"count\"?",
        "7: connect is not supported: Drover has no service mesh",
        "12: Drover has no third-party drivers, such as \"podman\"; run the image with docker",
        "17: kill_timeout: expected a duration",
        "18: config has no setting \"image\"",
        "19: source: Drover does not fetch",
        "22: spec.groups[0].tasks[1].templates[0].data: line 1: there is no function \"plugin\"",
    ];
    assert_said(&convert(text).err().unwrap(), &expected);
}

#[test]
fn what_does_not_change_what_runs_is_warned_of() {
    let conversion = convert(&file(
        "all_at_once = true",
        "ephemeral_disk { size = 500 }",
        "vault {}\nservice { tags = [\"traefik.docker.network=x\"] }",
    ));
    let expected = [
        "2: all_at_once has no effect",
        "4: size has no effect",
        "8: no task gets a token of Vault",
        "9: the tag \"traefik.docker",
    ];
    assert_said(&conversion.unwrap().warnings, &expected);
}

#[test]
fn what_a_task_would_look_for_in_vain_is_warned_of() {
    let data = r#"{{ range service `db` }}{{ .Weights.Passing }}{{ .ServiceMeta.a }}{{ end }}"#;
    let task =
        format!("env {{ A = \"${{NOMAD_PARENT_CGROUP}}\" }}\ntemplate {{\ndestination = \"a\"\ndata = {data:?}\n}}");
    let expected = ["8: NOMAD_PARENT_CGROUP: a task does not get", "11: an instance of a service has no .Weights"];
    assert_said(&convert(&file("", "", &task)).unwrap().warnings, &expected);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 300, ..ProptestConfig::default() })]

    #[test]
    fn a_setting_with_any_value_is_mapped_or_refused_and_one_with_a_strange_name_is_refused(
        name in prop::sample::select(&["service.nomad.hcl", "containers.nomad.hcl", "periodic.nomad.hcl"][..]),
        line in any::<prop::sample::Index>(),
        value in prop::sample::select(&["-1", "99999999999999999999", "4294967295", "\"\"", "\"é/../${x}\"", "[]", "[[]]", "{}", "[{}]", "0.5", "true"][..]),
    ) {
        let text = std::fs::read_to_string(folder().join(name)).unwrap();
        let is_setting = |line: &&str| line.contains(" = ") && !line.contains(['{', '<']);
        let chosen = *line.get(&Vec::from_iter(text.lines().filter(is_setting)));
        let (key, _) = chosen.split_once('=').unwrap();
        let changed = convert(&text.replacen(chosen, &format!("{key} = {value}"), 1));
        prop_assert!(changed.map_or_else(|errors| errors.iter().all(|it| it.place.line > 0), |it| !it.documents.is_empty()));
        // A variable may have any name.
        let strange = text.replacen(chosen, &format!("{chosen}\nstrange = 1"), 1);
        prop_assert!(convert(&strange).map_or(true, |it| it.yaml.contains("strange")), "{}", chosen);
    }
}

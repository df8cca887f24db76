//! The variables that templates read in [`Dialect::Initial`](drover_schemas::template::Dialect::Initial). Some of
//! Nomad's have changed since, which would change a result and restart its task.

use drover_schemas::Task;
use drover_schemas::variables::plain_name;

use crate::environment::Variables;

/// `present` gives what a task's templates read in the other dialects.
pub(super) fn variables(task: &Task, present: impl Fn(&Task) -> Variables) -> Variables {
    let (mut all, mut bare) = (present(task), task.clone());
    // A port's number in `env` had no part in its other variables.
    bare.env.retain(|name, _| !name.starts_with("NOMAD_PORT_"));
    if bare.env.len() != task.env.len() {
        let is_inner = |name: &str| name.starts_with("NOMAD_ALLOC_PORT_") || name.starts_with("NOMAD_ALLOC_ADDR_");
        all.extend(present(&bare).into_iter().filter(|(name, _)| is_inner(name)));
    }
    let respelled =
        all.keys().filter(|name| name.starts_with("NOMAD_META_") && name.contains('.')).filter_map(|name| {
            Some(Vec::from_iter(name.split('.').map(plain_name)).join(".")).filter(|with_dots| with_dots != name)
        });
    let added = Vec::from_iter(respelled);
    all.retain(|name, value| {
        let is_added = added.contains(name) || (name == "NOMAD_CPU_CORES" && value.as_str() == " ");
        !is_added || task.env.contains_key(name)
    });
    all
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn what_has_been_added_or_changed_since_is_as_it_was() {
        let task = json!({"name": "t", "driver": "exec", "config": {}, "env": {"NOMAD_PORT_p": "80"}});
        let present = |task: &Task| -> Variables {
            let inside = if task.env.is_empty() { "20000" } else { "80" };
            let all = json!({
                "NOMAD_CPU_CORES": " ", "NOMAD_ALLOC_PORT_p": inside, "NOMAD_META_a.b-c": "x", "NOMAD_META_a.b_c": "x",
            });
            serde_json::from_value(all).unwrap()
        };
        assert_eq!(
            json!(variables(&serde_json::from_value(task).unwrap(), present)),
            json!({"NOMAD_ALLOC_PORT_p": "20000", "NOMAD_META_a.b-c": "x"})
        );
    }
}

//! Jobs that launch others: on a schedule, or on request.

use super::fields::Fields;
use crate::draft::{Always, At, Draft, Unless};
use crate::language::quoted;

pub fn write(job: &mut Fields, spec: &mut Draft) {
    if let Some(mut fields) = job.block("periodic") {
        spec.set("stop", fields.flag("enabled").unless(true).map(|it| it.with(true)));
        let several = fields
            .list("crons")
            .into_iter()
            .flat_map(|all| Vec::from_iter(all.value.iter().map(|it| all.with(it.clone()))));
        let lines = Vec::from_iter(fields.text("cron").into_iter().chain(several));
        let mut lines = Vec::from_iter(lines.into_iter().map(|line| cron(line, &fields)));
        let only = if lines.len() == 1 { lines.pop() } else { None };
        let periodic = Draft::new(&fields.place)
            .and("cron", only)
            .and("crons", lines)
            .and("timeZone", fields.text("time_zone").unless("UTC"))
            .and("prohibitOverlap", fields.switch("prohibit_overlap"));
        spec.set("periodic", Always(periodic));
    }
    if let Some(mut fields) = job.block("parameterized") {
        let parameterized = Draft::new(&fields.place)
            .and("payload", fields.choice("payload", &["optional", "required", "forbidden"]).unless("optional"))
            .and("metaRequired", fields.list("meta_required"))
            .and("metaOptional", fields.list("meta_optional"));
        spec.set("parameterized", Always(parameterized));
    }
}

/// To Nomad a sixth field is the year, and only a seventh brings the second. To Drover the sixth brings it.
fn cron(line: At<String>, fields: &Fields) -> At<String> {
    let mut parts = Vec::from_iter(line.value.split_whitespace());
    let year = if parts.len() > 5 { parts.pop() } else { None };
    if let Some(year) = year.filter(|year| !["*", "?"].contains(year)) {
        let message =
            format!("a schedule has no year, such as {}; write * and stop the job when it has served", quoted(year));
        fields.log.refuse(&line.place, message);
    }
    let start = usize::from(parts.len() == 6 && parts[0] == "0");
    line.with(with_short_names(&parts[start..].join(" ")))
}

/// Nomad also takes the full name of a day or a month.
fn with_short_names(line: &str) -> String {
    const NAMES: &str = "sunday monday tuesday wednesday thursday friday saturday january february march april june july \
        august september october november december";
    let shortened = |line: String, name: &str| match line.to_ascii_lowercase().find(name) {
        Some(_) => line.to_ascii_lowercase().replace(name, &name[..3]),
        None => line,
    };
    NAMES.split(' ').fold(line.into(), shortened)
}

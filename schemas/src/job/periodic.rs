//! Jobs that launch a copy of themselves on a schedule.

use std::sync::LazyLock;

use croner::Cron;
use croner::parser::{CronParser, Year};
use jiff::tz::{TimeZone, TimeZoneDatabase};
use jiff::{Timestamp, Zoned};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::resource::is_default;
use crate::{FieldPath, Problem, Time};

const LONGEST_CRON_LINE: usize = 500;
const LOCAL: &str = "Local";

/// As the C library finds it. This is all that the crate reads of its host.
static LOCAL_ZONE: LazyLock<TimeZone> = LazyLock::new(|| {
    let name = std::env::var("TZ").unwrap_or("/etc/localtime".into());
    let name = name.trim_start_matches(':');
    let zone = match name.starts_with('/') {
        true => std::fs::read(name).ok().and_then(|rules| TimeZone::tzif(LOCAL, &rules).ok()),
        false => TimeZoneDatabase::bundled().get(name).or_else(|_| TimeZone::posix(name)).ok(),
    };
    zone.unwrap_or(TimeZone::UTC)
});

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Periodic {
    /// Minute, hour, day, month and weekday, as in `30 2 * * MON-FRI`, or a name such as `@daily`. Of six fields the
    /// first is the second.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub cron: String,
    /// In place of `cron`: several such lines. An instant that more than one names has one run.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 50))]
    pub crons: Vec<String>,
    /// The zone of those times, such as `Europe/Berlin`, or `Local` for that of the leading server. Default UTC.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time_zone: Option<String>,
    /// Holds a run back while an earlier one goes on.
    #[serde(default, skip_serializing_if = "is_default")]
    pub prohibit_overlap: bool,
    /// How many runs that were missed or held back are made up for: the latest, in their order. Default 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = 100))]
    pub catch_up: Option<u32>,
    /// How many finished runs are kept, besides the latest that failed. Default 5.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = 1000))]
    pub history_limit: Option<u32>,
}

/// The instants that cron lines name in a zone.
#[derive(Debug)]
pub struct Schedule {
    crons: Vec<Cron>,
    zone: TimeZone,
}

impl Periodic {
    pub fn catch_up(&self) -> u32 {
        self.catch_up.unwrap_or(1)
    }

    pub fn history_limit(&self) -> u32 {
        self.history_limit.unwrap_or(5)
    }

    pub fn lines(&self) -> &[String] {
        if self.crons.is_empty() { std::slice::from_ref(&self.cron) } else { &self.crons }
    }

    pub(super) fn is_local(&self) -> bool {
        self.time_zone.as_deref() == Some(LOCAL)
    }

    fn field_of_lines(&self) -> &'static str {
        if self.crons.is_empty() { "cron" } else { "crons" }
    }

    pub fn schedule(&self) -> Result<Schedule, Problem> {
        let problem = |field: &str, cause: String| FieldPath::of("spec.periodic").field(field).problem(cause);
        let name = self.time_zone.as_deref().unwrap_or("UTC");
        let zone = TimeZoneDatabase::bundled().get(name).ok().filter(|zone| !zone.is_unknown());
        let zone = zone.or_else(|| self.is_local().then(|| LOCAL_ZONE.clone()));
        let zone =
            zone.ok_or_else(|| problem("timeZone", format!("{name:?} is not a time zone such as Europe/Berlin")))?;
        let parse = |line: &String| {
            let cron = match line.is_ascii() && line.len() <= LONGEST_CRON_LINE {
                true => CronParser::builder()
                    .sloppy_ranges(true)
                    .year(Year::Disallowed)
                    .build()
                    .parse(line)
                    .map_err(|it| it.to_string()),
                false => Err(format!("it can have up to {LONGEST_CRON_LINE} ASCII characters")),
            };
            cron.map_err(|cause| problem(self.field_of_lines(), format!("{line:?} is not a cron line: {cause}")))
        };
        Ok(Schedule { crons: self.lines().iter().map(parse).collect::<Result<_, _>>()?, zone })
    }

    pub(super) fn check(&self, problems: &mut Vec<Problem>) {
        let problem = |cause: String| FieldPath::of("spec.periodic").field(self.field_of_lines()).problem(cause);
        match (self.cron.is_empty(), self.crons.is_empty()) {
            (true, true) => return problems.push(problem("required field is missing".into())),
            (false, false) => return problems.push(problem("give cron or crons, and not both".into())),
            _ => {}
        }
        let Ok(Schedule { crons, zone }) = self.schedule().map_err(|problem| problems.push(problem)) else { return };
        for (cron, line) in crons.into_iter().zip(self.lines()) {
            let first = Schedule { crons: vec![cron], zone: zone.clone() }.after(Time::default());
            problems.extend(first.is_none().then(|| problem(format!("{line:?} names no day that exists"))));
        }
    }
}

impl Schedule {
    pub fn after(&self, time: Time) -> Option<Time> {
        let time = self.second_of(time)?;
        Some(self.crons.iter().flat_map(|cron| cron.find_next_occurrence(&time, false)).min()?.timestamp().into())
    }

    /// The instants up to and with `time`, latest first.
    pub fn back_from(&self, time: Time) -> impl Iterator<Item = Time> {
        let before = |time: &Zoned, is_included: bool| {
            self.crons.iter().flat_map(|cron| cron.find_previous_occurrence(time, is_included)).max()
        };
        let first = self.second_of(time).and_then(|time| before(&time, true));
        std::iter::successors(first, move |later| before(later, false)).map(|time| time.timestamp().into())
    }

    fn second_of(&self, time: Time) -> Option<Zoned> {
        Some(Timestamp::from_second(time.unix_seconds()).ok()?.to_zoned(self.zone.clone()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn several_lines_give_each_of_their_instants_once() {
        let periodic: Periodic = serde_json::from_str(r#"{"crons": ["*/20 * * * *", "*/30 * * * *"]}"#).unwrap();
        let (schedule, at) =
            (periodic.schedule().unwrap(), |minutes| Time::default() + crate::Duration::minutes(minutes));
        assert_eq!([0, 20, 30, 40].map(|minutes| schedule.after(at(minutes)).unwrap()), [20, 30, 40, 60].map(at));
        assert_eq!(schedule.back_from(at(80)).take(4).collect::<Vec<_>>(), [80, 60, 40, 30].map(at));
    }

    #[test]
    fn a_daily_time_comes_once_on_the_days_that_skip_it_or_have_it_twice() {
        let periodic: Periodic =
            serde_json::from_str(r#"{"cron": "30 2 * * *", "timeZone": "Europe/Berlin"}"#).unwrap();
        let schedule = periodic.schedule().unwrap();
        for days in [
            ["2030-03-30T01:30:00Z", "2030-03-31T01:00:00Z", "2030-04-01T00:30:00Z"],
            ["2030-10-26T00:30:00Z", "2030-10-27T00:30:00Z", "2030-10-28T01:30:00Z"],
        ] {
            let [first, second, third] = days.map(|text| text.parse::<Time>().unwrap());
            assert_eq!([first, second].map(|time| schedule.after(time).unwrap()), [second, third]);
            assert_eq!(schedule.back_from(third).take(3).collect::<Vec<_>>(), [third, second, first]);
        }
    }
}

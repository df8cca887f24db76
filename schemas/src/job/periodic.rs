//! Jobs that launch a copy of themselves on a schedule.

use croner::Cron;
use croner::parser::{CronParser, Year};
use jiff::tz::{TimeZone, TimeZoneDatabase};
use jiff::{Timestamp, Zoned};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::resource::is_default;
use crate::{FieldPath, Problem, Time};

const LONGEST_CRON_LINE: usize = 500;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Periodic {
    /// Minute, hour, day, month and weekday, as in `30 2 * * MON-FRI`, or a name such as `@daily`. Of six fields the
    /// first is the second.
    pub cron: String,
    /// The zone of those times, such as `Europe/Berlin`. Default UTC.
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

/// The instants that a cron line names in a zone.
#[derive(Debug)]
pub struct Schedule {
    cron: Cron,
    zone: TimeZone,
}

impl Periodic {
    pub fn catch_up(&self) -> u32 {
        self.catch_up.unwrap_or(1)
    }

    pub fn history_limit(&self) -> u32 {
        self.history_limit.unwrap_or(5)
    }

    pub fn schedule(&self) -> Result<Schedule, Problem> {
        let problem = |field: &str, cause: String| FieldPath::of("spec.periodic").field(field).problem(cause);
        let name = self.time_zone.as_deref().unwrap_or("UTC");
        let zone = TimeZoneDatabase::bundled().get(name).ok().filter(|zone| !zone.is_unknown());
        let zone =
            zone.ok_or_else(|| problem("timeZone", format!("{name:?} is not a time zone such as Europe/Berlin")))?;
        let cron = match self.cron.is_ascii() && self.cron.len() <= LONGEST_CRON_LINE {
            true => CronParser::builder()
                .sloppy_ranges(true)
                .year(Year::Disallowed)
                .build()
                .parse(&self.cron)
                .map_err(|it| it.to_string()),
            false => Err(format!("it can have up to {LONGEST_CRON_LINE} ASCII characters")),
        };
        let cron = cron.map_err(|cause| problem("cron", format!("{:?} is not a cron line: {cause}", self.cron)))?;
        Ok(Schedule { cron, zone })
    }

    pub(super) fn check(&self, problems: &mut Vec<Problem>) {
        let never = || FieldPath::of("spec.periodic.cron").problem(format!("{:?} names no day that exists", self.cron));
        problems.extend(self.schedule().and_then(|it| it.after(Time::default()).ok_or_else(never)).err());
    }
}

impl Schedule {
    pub fn after(&self, time: Time) -> Option<Time> {
        let next = self.cron.find_next_occurrence(&self.second_of(time)?, false).ok()?;
        Some(next.timestamp().into())
    }

    /// The instants up to and with `time`, latest first.
    pub fn back_from(&self, time: Time) -> impl Iterator<Item = Time> {
        let first = self.second_of(time).and_then(|time| self.cron.find_previous_occurrence(&time, true).ok());
        std::iter::successors(first, |later| self.cron.find_previous_occurrence(later, false).ok())
            .map(|time| time.timestamp().into())
    }

    fn second_of(&self, time: Time) -> Option<Zoned> {
        Some(Timestamp::from_second(time.unix_seconds()).ok()?.to_zoned(self.zone.clone()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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

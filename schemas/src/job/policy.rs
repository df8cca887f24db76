//! A group's policies. A field that a manifest omits stays omitted, and the method of its name has the default.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::resource::is_default;
use crate::{Duration, JobType};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RestartPolicy {
    /// Restarts allowed within `interval`. Default 2.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attempts: Option<u32>,
    /// How long after a first failure the count of attempts starts afresh. Default 30m.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub interval: Option<Duration>,
    /// The wait before the first restart. It doubles with each further one. Default 1s.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub delay: Option<Duration>,
    /// The longest wait before a restart. Default 1m, or `delay` if that is longer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_delay: Option<Duration>,
    /// Once the attempts are used up, `fail` fails the allocation, and `delay` waits for the next `interval`.
    /// Default `fail`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub mode: RestartMode,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum RestartMode {
    #[default]
    Fail,
    Delay,
}

impl RestartPolicy {
    pub fn attempts(&self) -> u32 {
        self.attempts.unwrap_or(2)
    }

    pub fn interval(&self) -> Duration {
        self.interval.unwrap_or(Duration::minutes(30))
    }

    pub fn delay(&self) -> Duration {
        self.delay.unwrap_or(Duration::seconds(1))
    }

    pub fn max_delay(&self) -> Duration {
        self.max_delay.unwrap_or(Duration::minutes(1).max(self.delay()))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ReschedulePolicy {
    /// Replacements allowed for one slot. Default 3 for a batch job, and unlimited for a service.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attempts: Option<u32>,
    /// The wait before the first replacement. It doubles with each further one. Default 5s.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub delay: Option<Duration>,
    /// The longest wait. A service that stays healthy this long has its attempts forgiven. Default 5m, or `delay`
    /// if that is longer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_delay: Option<Duration>,
}

impl ReschedulePolicy {
    /// `None` is unlimited.
    pub fn attempts(&self, job_type: JobType) -> Option<u32> {
        self.attempts.or(job_type.is_finite().then_some(3))
    }

    pub fn delay(&self) -> Duration {
        self.delay.unwrap_or(Duration::seconds(5))
    }

    pub fn max_delay(&self) -> Duration {
        self.max_delay.unwrap_or(Duration::minutes(5).max(self.delay()))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DisconnectPolicy {
    /// How long after its node stops being ready an allocation is lost. Default 0s, and 5m for a batch job.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lost_after: Option<Duration>,
    /// Whether work with an unknown outcome runs again. `false` never runs it twice, and fails the slot. Default true.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replace: Option<bool>,
    /// Makes an agent that has not reached a server for this long stop the allocation. Its replacement waits for that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stop_on_client_after: Option<Duration>,
}

impl DisconnectPolicy {
    pub fn lost_after(&self, job_type: JobType) -> Duration {
        self.lost_after.unwrap_or(if job_type.is_finite() { Duration::minutes(5) } else { Duration::ZERO })
    }

    pub fn replace(&self) -> bool {
        self.replace.unwrap_or(true)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct UpdatePolicy {
    /// The disruption budget: how many slots may be out of service at once, for all causes together. Default 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_parallel: Option<u32>,
    /// How many slots at once start their new allocation before the old one stops, where there is room. Default 0.
    #[serde(default, skip_serializing_if = "is_default")]
    pub max_surge: u32,
    /// How many allocations of a new version run beside the old ones until it is promoted. As many as `count`, or
    /// more, make a blue-green deployment. Default 0.
    #[serde(default, skip_serializing_if = "is_default")]
    pub canary: u32,
    /// Promotes a version once its canaries are healthy. Otherwise `drover rollout promote` does.
    #[serde(default, skip_serializing_if = "is_default")]
    pub auto_promote: bool,
    /// Takes the job back to its last good version when a rollout fails.
    #[serde(default, skip_serializing_if = "is_default")]
    pub auto_revert: bool,
    /// How long an allocation's tasks must all run, and its checks pass, before it is healthy. Default 5s.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_healthy_time: Option<Duration>,
    /// How long a new allocation has to become healthy. Default 5m.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub healthy_deadline: Option<Duration>,
    /// How long a rollout may go without one more healthy allocation before it fails. Default 10m.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub progress_deadline: Option<Duration>,
}

impl UpdatePolicy {
    pub fn max_parallel(&self) -> u32 {
        self.max_parallel.unwrap_or(1)
    }

    pub fn min_healthy_time(&self) -> Duration {
        self.min_healthy_time.unwrap_or(Duration::seconds(5))
    }

    pub fn healthy_deadline(&self) -> Duration {
        self.healthy_deadline.unwrap_or(Duration::minutes(5))
    }

    pub fn progress_deadline(&self) -> Duration {
        self.progress_deadline.unwrap_or(Duration::minutes(10))
    }
}

//! Deployments: the rollout of one version of a service or system job.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::resource::{Rules, constructor, is_default, resource};
use crate::{FieldPath, JobSpec, Problem, Time};

resource! {
    /// The rollout of one version of a service or system job. The controllers create it.
    Deployment, "deployments", NamespaceResourceScope {
        /// What is rolled out.
        pub spec: DeploymentSpec,
        /// How far it has got.
        #[serde(default)]
        pub status: DeploymentStatus,
    }
}
constructor!(Deployment, DeploymentSpec);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct DeploymentSpec {
    /// The version of the job.
    pub version: u32,
    /// Replaces no further allocation for now, and stops the progress deadline.
    #[serde(default, skip_serializing_if = "is_default")]
    pub paused: bool,
    /// Lets the version go on from its canaries, which must all be healthy. It is final.
    #[serde(default, skip_serializing_if = "is_default")]
    pub promoted: bool,
    /// Ends the rollout where it is, and stops its canaries. It is final.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cancelled: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct DeploymentStatus {
    /// All but `Running` and `Paused` are final.
    pub phase: DeploymentPhase,
    /// Whether the version has passed its canaries.
    #[serde(skip_serializing_if = "is_default")]
    pub promoted: bool,
    /// Whether every slot has been healthy at this version, in time or not. Such a version can be reverted to.
    #[serde(skip_serializing_if = "is_default")]
    pub stable: bool,
    /// Whether a failure is held against the version. One that was only late, as for want of nodes, goes on once it can.
    #[serde(skip_serializing_if = "is_default")]
    pub rejected: bool,
    /// What it waits for or why it ended, in one word.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub reason: String,
    /// What it waits for or why it ended, for people.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub message: String,
    /// The progress of each group.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub groups: Vec<GroupProgress>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum DeploymentPhase {
    #[default]
    Running,
    Paused,
    Successful,
    Failed,
    Cancelled,
}

impl DeploymentPhase {
    pub fn is_final(self) -> bool {
        !matches!(self, Self::Running | Self::Paused)
    }
}

impl DeploymentStatus {
    pub const AWAITING_PROMOTION: &str = "AwaitingPromotion";
    pub const PROGRESS_DEADLINE: &str = "ProgressDeadline";

    /// Whether it has failed, and is still on its way.
    pub fn is_only_late(&self) -> bool {
        self.reason == Self::PROGRESS_DEADLINE && !self.rejected && !self.stable
    }

    pub fn is_stable(&self) -> bool {
        self.stable || (self.phase == DeploymentPhase::Successful && self.groups.iter().any(|group| group.healthy > 0))
    }

    /// How many canaries are healthy, and how many there should be.
    pub fn canaries(&self) -> (u32, u32) {
        let total = |count: fn(&GroupProgress) -> u32| self.groups.iter().map(count).fold(0, u32::saturating_add);
        (total(|group| group.healthy_canaries), total(|group| group.desired_canaries))
    }
}

/// The progress of one group.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct GroupProgress {
    /// The group's name.
    pub name: String,
    /// The slots that the job asks for.
    pub desired: u32,
    /// Slots with an allocation of this version.
    pub placed: u32,
    /// Slots whose allocation of this version is healthy.
    pub healthy: u32,
    /// Slots where this version has failed or missed `healthyDeadline`.
    pub unhealthy: u32,
    /// The canaries that must be healthy for a promotion.
    #[serde(skip_serializing_if = "is_default")]
    pub desired_canaries: u32,
    /// Those that are.
    #[serde(skip_serializing_if = "is_default")]
    pub healthy_canaries: u32,
    /// The most slots that have been healthy at once. Only passing it counts as progress.
    pub peak_healthy: u32,
    /// When the rollout fails unless it makes progress.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub progress_deadline: Option<Time>,
}

/// A version that a job still keeps, with the verdict of its Deployment.
#[derive(Clone, Copy)]
pub struct KeptVersion<'a> {
    pub number: u32,
    pub spec: &'a JobSpec,
    /// Whether every slot has been healthy at it.
    pub is_stable: bool,
}

impl Deployment {
    /// Why it cannot be paused, resumed or cancelled, if it cannot.
    pub fn why_not_steerable(&self) -> Option<String> {
        let phase = self.status.phase;
        let ended = (phase.is_final() && !self.status.is_only_late()).then(|| format!("it has ended as {phase:?}"));
        ended.or_else(|| self.spec.cancelled.then(|| "it has been cancelled".into()))
    }

    pub fn why_not_promotable(&self) -> Option<String> {
        self.why_not_steerable().or_else(|| match self.status.canaries() {
            _ if self.spec.promoted || self.status.promoted => Some("it has been promoted already".into()),
            (_, 0) => Some("it has no canaries".into()),
            (healthy, all) => (healthy < all).then(|| format!("only {healthy} of its {all} canaries are healthy")),
        })
    }
}

impl Rules for Deployment {
    fn admit(&mut self, stored: Option<&Self>, _: Time, problems: &mut Vec<Problem>) {
        let Some(stored) = stored else { return };
        let (old, new) = (&stored.spec, &self.spec);
        let fixed = || Some("cannot be changed".to_owned());
        let causes = [
            ("version", old.version != new.version, fixed()),
            ("paused", old.paused != new.paused, stored.why_not_steerable()),
            (
                "promoted",
                old.promoted != new.promoted,
                if old.promoted { fixed() } else { stored.why_not_promotable() },
            ),
            ("cancelled", old.cancelled != new.cancelled, stored.why_not_steerable()),
        ];
        for (field, is_changed, cause) in causes {
            problems
                .extend(cause.filter(|_| is_changed).map(|cause| FieldPath::of("spec").field(field).problem(cause)));
        }
    }
}

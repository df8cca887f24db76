//! Deployments: the rollout of one version of a service.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::resource::{Rules, constructor, resource};
use crate::{FieldPath, Problem, Time};

resource! {
    /// The rollout of one version of a service. The controllers create it.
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
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct DeploymentStatus {
    /// All but `Running` are final.
    pub phase: DeploymentPhase,
    /// Why it ended, in one word.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub reason: String,
    /// Why it ended, for people.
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
    Successful,
    Failed,
    Cancelled,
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
    /// The most slots that have been healthy at once. Only passing it counts as progress.
    pub peak_healthy: u32,
    /// When the rollout fails unless it makes progress.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub progress_deadline: Option<Time>,
}

impl Rules for Deployment {
    fn admit(&mut self, stored: Option<&Self>, _: Time, problems: &mut Vec<Problem>) {
        if stored.is_some_and(|stored| stored.spec.version != self.spec.version) {
            problems.push(FieldPath::of("spec.version").problem("cannot be changed"));
        }
    }
}

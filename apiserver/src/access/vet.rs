//! What a user's write needs beyond its verb: nobody hands out, or runs a task with, more than they hold.

use drover_schemas::names::JOB_LABEL;
use drover_schemas::protocol::{SPEC_LEVEL_ANNOTATION, VERSION_ANNOTATION};
use drover_schemas::rbac::{self, HOST, USE};
use drover_schemas::template::SourceKind;
use drover_schemas::{Allocation, FieldPath, Group, Job, JobSpec, Kind, Token, Volume, VolumeType};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::policy::Part;
use super::{Ask, Policy, User};
use crate::cache::{Cache, Object};
use crate::error::ApiError;
use crate::peers::Announcement;

pub(crate) struct Vetting<'a> {
    pub policy: &'a Policy,
    pub user: &'a User,
    pub namespace: &'a str,
}

fn typed<T: DeserializeOwned>(object: &Value) -> Result<T, ApiError> {
    T::deserialize(object).map_err(ApiError::internal)
}

impl Vetting<'_> {
    /// `name` is the one that the request gave, which for a dispatch is the parameterized job's.
    pub fn write(&self, kind: &Kind, name: &str, before: Option<&Object>, after: &Value) -> Result<(), ApiError> {
        let rights = self.policy.rights(self.user);
        if rights.check(Ask::EVERYTHING).is_ok() && kind != Kind::of::<Token>() {
            return Ok(());
        }
        let before = || before.map_or(Ok(Value::Null), Object::parse).map_err(ApiError::internal);
        let differs = |fields: &[&str]| before().map(|before| fields.iter().any(|it| before[it] != after[it]));
        match kind.name {
            "Job" => {
                // Stopping, scaling and restarting run nothing that someone else has not allowed.
                let essence = |job: Job| JobSpec { restarted_at: None, ..job.spec.versioned() };
                let spec = essence(typed(after)?);
                self.groups(name, &spec.groups).or_else(|refusal| match typed(&before()?).map(essence) {
                    Ok(earlier) if earlier == spec => Ok(()),
                    _ => Err(refusal),
                })
            }
            "Allocation" if before()?["spec"]["group"] != after["spec"]["group"] => self.allocation(&typed(after)?),
            "Volume" if differs(&["spec"])? => self.volume(name, &typed(after)?),
            "Token" if differs(&["spec"])? => self.token(name, &typed(after)?),
            _ if Policy::KINDS.contains(&kind.name) && differs(&["rules", "subjects", "roleRef"])? => {
                let Part { rules, role_ref, .. } = typed(after)?;
                // A role that does not exist yet could come to hold anything.
                let anything = [rbac::rule("*", "*", "*")];
                let field = if role_ref.is_some() { "roleRef" } else { "rules" };
                let granted =
                    role_ref.map_or(&*rules, |role| self.policy.rules_of(&role, self.namespace).unwrap_or(&anything));
                rights
                    .cover(granted, self.namespace)
                    .map_err(|lacking| self.refusal("grant more than they hold", lacking).at(field))
            }
            _ => Ok(()),
        }
    }

    /// For whoever would run something within it.
    pub fn allocation(&self, allocation: &Allocation) -> Result<(), ApiError> {
        let job = drover_schemas::names::label(&allocation.metadata, JOB_LABEL);
        self.groups(job, std::slice::from_ref(&allocation.spec.group))
    }

    fn groups(&self, job: &str, groups: &[Group]) -> Result<(), ApiError> {
        if let Some(reach) = groups.iter().find_map(Group::host_reach) {
            self.reach_host(job, &format!("run what reaches the host ({reach})"))?;
        }
        for reads in groups.iter().map(Group::reads) {
            let named = reads.named.iter().map(|source| (source.kind, &*source.name));
            named
                .chain(reads.any_of.iter().map(|kind| (*kind, "")))
                .try_for_each(|(kind, name)| self.read(kind, name))?;
        }
        let identities = groups.iter().flat_map(|group| &group.tasks).filter_map(|task| task.identity.as_ref());
        let accounts: std::collections::BTreeSet<&str> = identities.map(|it| &*it.service_account).collect();
        accounts.into_iter().try_for_each(|account| self.account(account))
    }

    /// Its id and its parameters can name any data that the plugin reaches.
    fn volume(&self, name: &str, Volume { spec, .. }: &Volume) -> Result<(), ApiError> {
        if spec.kind == VolumeType::Csi {
            self.reach_host(name, "define a CSI volume")?;
        }
        spec.secret_name.iter().try_for_each(|secret| self.read(SourceKind::Secret, secret))
    }

    fn reach_host(&self, name: &str, deed: &str) -> Result<(), ApiError> {
        let ask = Ask { verb: USE, group: "drover.dev", resource: HOST, namespace: self.namespace, name };
        self.policy.rights(self.user).check(ask).map_err(|lacking| self.refusal(deed, lacking))
    }

    /// Without a name, any of that kind. Services are no secret, since DNS tells of them.
    fn read(&self, kind: SourceKind, name: &str) -> Result<(), ApiError> {
        let ask = Ask { verb: "get", group: "", resource: kind.kind().plural, namespace: self.namespace, name };
        let outcome = if kind == SourceKind::Service { Ok(()) } else { self.policy.rights(self.user).check(ask) };
        outcome.map_err(|lacking| self.refusal(&format!("give a task a {kind:?} that they cannot read"), lacking))
    }

    /// For whoever would get a token of it.
    pub fn account(&self, name: &str) -> Result<(), ApiError> {
        self.act_as(&User::of_account(self.namespace, name), &format!("act as the service account {name:?}"))
    }

    fn token(&self, name: &str, Token { spec, .. }: &Token) -> Result<(), ApiError> {
        if let Some(role) = spec.role.as_ref().filter(|role| !self.policy.has_cluster_role(role)) {
            let cause = format!("there is no ClusterRole {role:?}; built in are {}", rbac::BUILT_IN_ROLES.join(", "));
            return Err(ApiError::invalid(Kind::of::<Token>(), name, &[FieldPath::of("spec.role").problem(cause)]));
        }
        if spec.join {
            // A node is given the work of any namespace.
            let outcome = self.policy.rights(self.user).check(Ask::EVERYTHING);
            return outcome.map_err(|lacking| self.refusal("make a join token", lacking));
        }
        self.act_as(&User::of_token(name, spec), "grant more than they hold").map_err(|it| it.at("spec.role"))
    }

    fn act_as(&self, other: &User, deed: &str) -> Result<(), ApiError> {
        let others = self.policy.rights(other);
        self.policy.rights(self.user).cover_all(&others).map_err(|lacking| self.refusal(deed, lacking))
    }

    fn refusal(&self, deed: &str, lacking: Ask<'_>) -> ApiError {
        ApiError::forbidden(format!("user {:?} may not {deed}: they cannot {lacking}", self.user.name))
    }
}

/// Refuses a job that a running server would not understand, since that one may come to lead.
pub(crate) fn check_levels(name: &str, job: &Value, cache: &Cache) -> Result<(), ApiError> {
    let level_of = |server: &Announcement| server.says(SPEC_LEVEL_ANNOTATION).parse::<u32>().unwrap_or(0);
    let Some(oldest) = Announcement::live(cache).min_by_key(level_of) else { return Ok(()) };
    if level_of(&oldest) >= drover_schemas::SPEC_LEVEL {
        return Ok(());
    }
    let spec = typed::<Job>(job)?.spec;
    let Some(index) = spec.groups.iter().position(|group| spec.level_with(group) > level_of(&oldest)) else {
        return Ok(());
    };
    let (server, release) = (oldest.name(), oldest.says(VERSION_ANNOTATION));
    let cause = format!("it has fields that {server} (release {release:?}) does not know; upgrade every server first");
    Err(ApiError::invalid(Kind::of::<Job>(), name, &[FieldPath::of("spec.groups").item(index).problem(cause)]))
}

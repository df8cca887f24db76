//! Roles and bindings, compiled into who may do what. No I/O.

use std::collections::HashMap;
use std::fmt;

use drover_schemas::names::SYSTEM_NAMESPACE;
use drover_schemas::rbac::{PolicyRule, RoleRef, Subject, account_user};
use drover_schemas::{Kind, ObjectMeta};
use serde::Deserialize;

use super::User;

/// One permission.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Ask<'a> {
    pub verb: &'a str,
    pub group: &'a str,
    /// `jobs`, or `jobs/scale`.
    pub resource: &'a str,
    /// Empty for the whole cluster.
    pub namespace: &'a str,
    /// Empty for any.
    pub name: &'a str,
}

impl<'a> Ask<'a> {
    pub const EVERYTHING: Ask<'static> = Ask { verb: "*", group: "*", resource: "*", namespace: "", name: "" };

    fn only_reads(&self) -> bool {
        ["get", "list", "watch"].contains(&self.verb)
    }

    /// The namespace whose bindings can give it. A namespace's own administrators cannot change it or its quota.
    fn scope(&self) -> &'a str {
        let plural = self.resource.split('/').next().unwrap_or_default();
        match plural {
            "namespaces" if self.verb == "get" => self.name,
            "resourcequotas" if !self.only_reads() => "",
            _ if Kind::with_plural(plural).is_some_and(|kind| !kind.namespaced) => "",
            _ => self.namespace,
        }
    }

    /// Logs and exec are each one permission, by either of their names.
    fn alias(&self) -> Option<Self> {
        let (group, resource) = match (self.group, self.resource) {
            ("", "pods/log") => ("drover.dev", "allocations/log"),
            ("", "pods/exec") => ("drover.dev", "allocations/exec"),
            ("drover.dev", "allocations/log") => ("", "pods/log"),
            ("drover.dev", "allocations/exec") => ("", "pods/exec"),
            _ => return None,
        };
        Some(Self { group, resource, ..*self })
    }

    fn is_within(&self, rule: &PolicyRule) -> bool {
        let has = |list: &[String], wanted: &str| list.iter().any(|entry| entry == "*" || entry == wanted);
        let (resources, names) = (items(&rule.resources), items(&rule.resource_names));
        let has_part = |(_, part): (&str, &str)| resources.iter().any(|entry| entry.strip_prefix("*/") == Some(part));
        has(&rule.verbs, self.verb)
            && has(items(&rule.api_groups), self.group)
            && (has(resources, self.resource) || self.resource.split_once('/').is_some_and(has_part))
            && (names.is_empty() || (!self.name.is_empty() && names.iter().any(|name| name == self.name)))
    }
}

impl fmt::Display for Ask<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.verb, self.resource) {
            ("*", "*") => out.write_str("do everything")?,
            (verb, resource) => write!(out, "{verb} {resource}")?,
        }
        if !self.name.is_empty() {
            write!(out, " {:?}", self.name)?;
        }
        match self.scope() {
            "" => out.write_str(" in the whole cluster"),
            namespace => write!(out, " in namespace {namespace:?}"),
        }
    }
}

fn items(list: &Option<Vec<String>>) -> &[String] {
    list.as_deref().unwrap_or_default()
}

/// A role or a binding of either scope.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Part {
    metadata: ObjectMeta,
    #[serde(default)]
    pub rules: Vec<PolicyRule>,
    pub role_ref: Option<RoleRef>,
    #[serde(default)]
    subjects: Vec<Subject>,
}

/// A role's namespace, which is empty for a ClusterRole, and its name.
type RoleKey = (String, String);

#[derive(Default)]
pub(crate) struct Policy {
    roles: HashMap<RoleKey, Vec<PolicyRule>>,
    /// By whether the subject is a group, and its name: where it has which role.
    bindings: HashMap<(bool, String), Vec<(String, RoleKey)>>,
}

fn role_key(reference: &RoleRef, namespace: &str) -> RoleKey {
    (if reference.kind == "Role" { namespace.into() } else { String::new() }, reference.name.clone())
}

impl Policy {
    pub const KINDS: [&str; 4] = ["Role", "ClusterRole", "RoleBinding", "ClusterRoleBinding"];

    /// One that is being deleted gives nothing, so that a finalizer cannot prolong a right.
    pub fn of(parts: impl Iterator<Item = Part>) -> Self {
        let mut policy = Self::default();
        for Part { metadata, rules, role_ref, subjects } in parts.filter(|it| it.metadata.deletion_timestamp.is_none())
        {
            let namespace = metadata.namespace.unwrap_or_default();
            let Some(role) = role_ref else {
                policy.roles.insert((namespace, metadata.name.unwrap_or_default()), rules);
                continue;
            };
            for subject in subjects {
                let name = match &*subject.kind {
                    "ServiceAccount" => account_user(subject.namespace.as_ref().unwrap_or(&namespace), &subject.name),
                    _ => subject.name,
                };
                let held = policy.bindings.entry((subject.kind == "Group", name)).or_default();
                held.push((namespace.clone(), role_key(&role, &namespace)));
            }
        }
        policy
    }

    /// The rules of the role that a binding in `namespace` names.
    pub fn rules_of(&self, reference: &RoleRef, namespace: &str) -> Option<&[PolicyRule]> {
        self.roles.get(&role_key(reference, namespace)).map(Vec::as_slice)
    }

    pub fn has_cluster_role(&self, name: &str) -> bool {
        self.roles.contains_key(&(String::new(), name.into()))
    }

    pub fn rights(&self, user: &User) -> Rights<'_> {
        let subjects = user.groups.iter().map(|group| (true, group.clone())).chain([(false, user.name.clone())]);
        let bound = subjects.filter_map(|subject| self.bindings.get(&subject)).flatten().cloned();
        let own = user.own_role.clone().map(|(role, namespace)| (namespace, (String::new(), role)));
        let held = own.into_iter().chain(bound);
        Rights(held.filter_map(|(namespace, role)| Some((namespace, self.roles.get(&role)?.as_slice()))).collect())
    }
}

/// One user's rules, each with the namespace in which they hold, or an empty one for all.
pub(crate) struct Rights<'a>(Vec<(String, &'a [PolicyRule])>);

impl Rights<'_> {
    pub fn rules_in(&self, namespace: &str) -> impl Iterator<Item = &PolicyRule> {
        self.0.iter().filter(move |(scope, _)| scope.is_empty() || scope == namespace).flat_map(|(_, rules)| *rules)
    }

    fn holds(&self, ask: &Ask<'_>, namespace: &str) -> bool {
        let alias = ask.alias();
        self.rules_in(namespace).any(|rule| ask.is_within(rule) || alias.is_some_and(|alias| alias.is_within(rule)))
    }

    /// Fails with what is lacking.
    pub fn check<'a>(&self, ask: Ask<'a>) -> Result<(), Ask<'a>> {
        // The Leases there decide who leads and which nodes are down.
        let needed = if ask.scope() == SYSTEM_NAMESPACE && !ask.only_reads() { Ask::EVERYTHING } else { ask };
        [ask, needed].into_iter().find(|ask| !self.holds(ask, ask.scope())).map_or(Ok(()), Err)
    }

    /// Fails with something that the rules would give in `namespace`, and these rights lack there.
    pub fn cover<'a>(&self, rules: &'a [PolicyRule], namespace: &'a str) -> Result<(), Ask<'a>> {
        if self.holds(&Ask::EVERYTHING, namespace) {
            return Ok(());
        }
        for rule in rules {
            let names = items(&rule.resource_names);
            let names = || names.iter().map(String::as_str).chain(names.is_empty().then_some(""));
            for (verb, group) in
                rule.verbs.iter().flat_map(|verb| items(&rule.api_groups).iter().map(move |it| (verb, it)))
            {
                for resource in items(&rule.resources) {
                    let mut asks = names().map(|name| Ask { verb, group, resource, namespace, name });
                    asks.find(|ask| !self.holds(ask, namespace)).map_or(Ok(()), Err)?;
                }
            }
        }
        Ok(())
    }

    pub fn cover_all<'a>(&self, other: &'a Rights<'a>) -> Result<(), Ask<'a>> {
        other.0.iter().try_for_each(|(namespace, rules)| self.cover(rules, namespace))
    }
}

#[cfg(test)]
mod tests {
    use drover_schemas::rbac::{built_in_roles, rule};
    use proptest::prelude::*;
    use proptest::sample::{select, subsequence};

    use super::*;

    fn ask<'a>(verb: &'a str, group: &'a str, resource: &'a str, namespace: &'a str) -> Ask<'a> {
        Ask { verb, group, resource, namespace, name: "" }
    }

    #[test]
    fn a_namespaces_administrator_stays_within_it_and_under_its_quota() {
        let everything = [rule("*", "*", "*")];
        let rights = Rights(vec![("team".into(), &everything)]);
        assert!(rights.check(ask("create", "drover.dev", "jobs", "team")).is_ok());
        assert!(rights.check(ask("list", "", "resourcequotas", "team")).is_ok());
        assert!(rights.check(Ask { name: "team", ..ask("get", "", "namespaces", "") }).is_ok());
        for refused in [
            ask("list", "drover.dev", "jobs", ""),
            ask("list", "drover.dev", "jobs", "other"),
            ask("delete", "", "resourcequotas", "team"),
            ask("list", "drover.dev", "nodes", "team"),
            ask("create", "drover.dev", "tokens", "team"),
            Ask { name: "team", ..ask("delete", "", "namespaces", "team") },
        ] {
            assert_eq!(rights.check(refused), Err(refused));
        }
    }

    #[test]
    fn each_built_in_role_holds_the_one_before_and_only_the_last_reaches_the_host() {
        let roles = built_in_roles().map(|role| role.rules.unwrap());
        let [viewer, editor, administrator] = roles.each_ref().map(|rules| Rights(vec![(String::new(), rules)]));
        assert!(editor.cover_all(&viewer).is_ok() && administrator.cover_all(&editor).is_ok());
        assert!(viewer.cover_all(&editor).is_err() && editor.cover_all(&administrator).is_err());
        for ask in [
            ask("use", "drover.dev", "jobs/host", "a"),
            ask("update", "coordination.k8s.io", "leases", SYSTEM_NAMESPACE),
        ] {
            assert!(editor.check(ask).is_err() && administrator.check(ask).is_ok(), "{ask}");
        }
    }

    const VERBS: &[&str] = &["get", "create", "*"];
    const GROUPS: &[&str] = &["", "drover.dev", "*"];
    const RESOURCES: &[&str] = &["jobs", "jobs/scale", "pods/log", "allocations/log", "*/scale", "*"];
    const NAMES: &[&str] = &["", "a", "b", "*"];

    fn rules() -> impl Strategy<Value = Vec<PolicyRule>> {
        let some = |of: &'static [&str], least| {
            subsequence(of, least..=2).prop_map(|words| words.into_iter().map(String::from).collect::<Vec<_>>())
        };
        let rule =
            (some(VERBS, 1), some(GROUPS, 1), some(RESOURCES, 1), some(&NAMES[1..], 0)).prop_map(|it| PolicyRule {
                verbs: it.0,
                api_groups: Some(it.1),
                resources: Some(it.2),
                resource_names: Some(it.3),
                non_resource_urls: None,
            });
        proptest::collection::vec(rule, 1..3)
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, failure_persistence: None, rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]
        #[test]
        fn whoever_may_grant_rules_may_do_all_that_they_allow(
            held in rules(), granted in rules(), held_in in select(&["", "a"][..]), granted_in in select(&["", "a", "b"][..])
        ) {
            let (holder, grantee) = (Rights(vec![(held_in.into(), &held)]), Rights(vec![(granted_in.into(), &granted)]));
            prop_assert!(holder.cover_all(&holder).is_ok());
            if holder.cover_all(&grantee).is_ok() {
                for (verb, group) in VERBS.iter().flat_map(|verb| GROUPS.iter().map(move |group| (verb, group))) {
                    for (resource, name) in RESOURCES.iter().flat_map(|it| NAMES.iter().map(move |name| (it, name))) {
                        for namespace in ["", "a", "b"] {
                            let ask = Ask { verb, group, resource, namespace, name };
                            prop_assert!(grantee.check(ask).is_err() || holder.check(ask).is_ok(), "{ask}");
                        }
                    }
                }
            }
        }
    }
}

//! Drover's resource types, with their defaults, their rules and the JSON Schemas generated from them.
//!
//! This crate does no I/O. The CLI and the API server both validate through [`Kind::admit`], so they cannot disagree.

mod allocation;
pub mod apply;
pub mod attributes;
mod builtin;
mod condition;
mod deployment;
pub mod forecast;
mod index_set;
mod job;
mod kinds;
pub mod manifest;
pub mod names;
mod node;
mod problem;
pub mod protocol;
mod quota;
pub mod rbac;
mod resource;
mod schema;
mod scrub;
pub mod selector;
mod service;
pub mod shortcut;
pub mod table;
pub mod template;
mod text;
mod time;
mod token;
pub mod traefik;
mod units;
mod validate;
pub mod variables;
mod volume;
pub mod why;
pub mod yaml;

pub use allocation::*;
pub use condition::{Condition, ConditionStatus, Conditions};
pub use deployment::*;
pub use index_set::IndexSet;
pub use job::*;
pub use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
pub use k8s_openapi::api::core::v1::{ConfigMap, Event, Namespace, Secret};
pub use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
pub use kinds::{KINDS, Kind};
pub use node::*;
pub use problem::{FieldPath, Problem, Step, nearest};
pub use quota::*;
pub use scrub::scrub;
pub use service::*;
pub use text::{Text, printable};
pub use time::{Duration, Time};
pub use token::*;
pub use units::{Cpu, Memory};
pub use volume::*;

//! The node agent: it runs the allocations of one node, and only ever dials out.
//!
//! `sync` watches the node's allocations and gives each a `runner`: a thin loop around the pure `steward` and its
//! state machine in `lifecycle`. A runner records each launch in `state` before a `driver` makes it. The processes belong to a
//! `supervisor` each, which outlives the agent. A launch waits for what the task is given: `artifacts`, `volumes`, and
//! the templates and variables of `supply`.

mod addresses;
mod agent;
mod artifacts;
mod assigned;
mod calls;
mod cgroups;
mod checks;
mod cores;
mod credential;
mod dns;
mod driver;
mod environment;
mod fingerprint;
mod folder;
mod grpc;
mod health;
mod housekeeping;
mod identity;
mod insight;
mod inventory;
mod lifecycle;
mod logs;
mod mirror;
mod mounts;
mod network;
pub mod remains;
mod reporter;
mod runner;
mod session;
mod setup;
mod shutdown;
pub mod simulated;
mod sources;
mod state;
pub mod steward;
mod sticky;
pub mod supervisor;
mod supply;
mod sync;
mod tls;
mod tokens;
mod volumes;

pub use agent::{Agent, Config, StartError};
pub use artifacts::ArtifactLimits;
pub use driver::Permissions;
pub use fingerprint::{Network, Overrides};
pub use housekeeping::Retention;
pub use identity::node_access;
pub use mounts::unmount_below;
pub use network::NetworkSettings;
pub use state::dump as dump_state;

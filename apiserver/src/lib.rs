//! The API server: Kubernetes' REST and watch conventions over one of two stores.
//!
//! A request passes through `http` (what is asked), `access` (who may), `mutation` (what a write comes to) and `storage` (group commit
//! and the cache). Only this crate touches a store. It is generic over the registry in `drover_schemas::KINDS`.

mod access;
mod audit;
mod authority;
mod beat;
mod cache;
mod calls;
mod certificates;
mod cluster;
mod credentials;
mod data_dir;
mod earlier;
mod error;
mod heartbeats;
mod http;
mod limits;
mod listen;
mod metrics;
mod mutation;
mod offload;
mod patch;
mod peers;
pub mod rules;
mod scale;
mod seal;
mod server;
mod shortcut;
mod size;
pub mod snapshot;
mod storage;
pub mod store;
mod unambiguous;
mod why;
mod writer;

pub use http::routes;
pub use server::{Config, Server, StartError};

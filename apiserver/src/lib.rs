//! The API server: Kubernetes' REST and watch conventions over one of two stores.
//!
//! A request passes through `http` (who asks for what), `mutation` (what a write comes to) and `storage` (group commit
//! and the cache). Only this crate touches a store. It is generic over the registry in `drover_schemas::KINDS`.

mod auth;
mod cache;
mod calls;
mod cluster;
mod error;
mod heartbeats;
mod http;
mod listen;
mod mutation;
mod patch;
mod peers;
mod scale;
mod seal;
mod server;
mod storage;
pub mod store;
mod writer;

pub use server::{Config, Server, StartError};

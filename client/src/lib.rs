//! The API client that the CLI, the controllers and the agent share.
//!
//! It puts kube's typed API and watchers on one HTTP/2 connection, and gives every wait a deadline: connecting, the
//! answer's first byte, and each read of its body. When the connection goes half open, all that waits on it moves together.

mod access;
mod client;
mod connection;
mod deadline;
mod dial;
mod error;
pub mod files;
mod frames;
mod tls;
mod watch;
mod weak_map;

pub use access::{Access, JoinToken, random_secret};
pub use client::{Body, Client, Request, Response, stream_body};
pub use deadline::Deadlines;
pub use dial::ServerUrl;
pub use error::{Error, chain};
pub use frames::Frame;
pub use tls::{Trust, crypto_provider};
pub use watch::{retry_delay, watch};
pub use weak_map::WeakMap;

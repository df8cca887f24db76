//! The real planners on virtual time, with the real admission rules and no server.

mod churn;
mod stories;
mod world;

//! The real planners on virtual time, with the real admission rules and no server.

mod churn;
mod collection;
mod drain;
mod forecast;
mod guarantees;
mod launches;
mod nodes;
mod pace;
mod placement;
mod queue;
mod releases;
mod rollouts;
mod scaling;
mod size;
mod storage;
mod stories;
mod system;
mod world;

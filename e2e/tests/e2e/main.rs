//! End-to-end tests: the real binary, real etcd, real processes.

/// Runs each named `fn(Store)` as two tests.
macro_rules! on_both_stores {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            fn embedded() {
                super::$test(drover_e2e::Store::Embedded);
            }

            #[test]
            fn etcd() {
                super::$test(drover_e2e::Store::Etcd);
            }
        }
    )*};
}

mod access;
mod api;
mod artifacts;
mod backup;
mod batch;
mod campaigns;
mod checks;
mod choices;
mod churn;
mod cli;
mod connections;
mod costs;
mod crashes;
mod csi;
mod defaults;
mod delivery;
mod dev;
mod discovery;
mod docker;
mod drivers;
mod etcd;
mod examples;
mod fleet;
mod habits;
mod histories;
mod housekeeping;
mod incidents;
mod isolation;
mod kubectl;
mod launches;
mod lifecycle;
mod limits;
mod local;
mod logs;
mod manifests;
mod networks;
mod nodes;
mod nomad;
mod nomad_runtime;
mod operation;
mod packages;
mod plan;
mod quotas;
mod releases;
mod reservations;
mod roles;
mod rollouts;
mod rotation;
mod routes;
mod servers;
mod services;
mod stack;
mod tasks;
mod telemetry;
mod templates;
mod tokens;
mod tutorial;
mod ui;
mod volumes;
mod watches;
mod why;

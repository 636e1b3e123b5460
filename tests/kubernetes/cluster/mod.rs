//! The chart, installed in a whole cluster with real pods.
//!
//! A test whose comment quotes a name covers that behaviour of Kubernetes' own LoadBalancer suite,
//! `test/e2e/network/loadbalancer.go`.

/// Runs each of these functions as two tests, one for each `externalTrafficPolicy`.
macro_rules! under_both_policies {
    ($($(#[$attribute:meta])* $test:ident),+ $(,)?) => {$(
        mod $test {
            #[test]
            $(#[$attribute])*
            fn cluster() {
                super::$test("Cluster");
            }

            #[test]
            $(#[$attribute])*
            fn local() {
                super::$test("Local");
            }
        }
    )+};
}

mod affinity;
mod chart;
mod clients;
mod clouds;
mod commands;
mod demo;
mod editing;
mod gates;
mod installing;
mod kube_proxy;
mod local;
mod node_addresses;
mod ports;
mod rolling;
mod sidecar;
mod source_ranges;
mod udp;

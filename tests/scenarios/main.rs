//! The promises and features, each shown with real agents and real traffic. These need root.

/// Runs each of these functions as two tests: with native XDP, and with tc.
macro_rules! in_both_modes {
    ($($scenario:ident),+ $(,)?) => {$(
        mod $scenario {
            #[test]
            fn native() {
                super::$scenario(lab::Attach::Native);
            }

            #[test]
            fn tc() {
                super::$scenario(lab::Attach::Tc);
            }
        }
    )+};
}

mod announcing;
mod attaching;
mod bgp;
mod capturing;
mod choosing;
mod cni;
mod crowding;
mod demo;
mod diagnosing;
mod draining;
mod explaining;
mod failing_over;
mod files;
mod filtering;
mod flooding;
mod forwarding;
mod fragments;
mod hairpin;
mod health;
mod http;
mod installing;
mod jumbo;
mod keys;
mod limits;
mod members;
mod moving;
mod multipath;
mod networks;
mod node_addresses;
mod observing;
mod packets;
mod path_mtu;
mod port_security;
mod proxy;
mod restarting;
mod scaling;
mod searching;
mod selecting;
mod sharing;
mod splitting;
mod standing;
mod starting;
mod sweeping;
mod translating;
mod udp;
mod upgrading;

//! The agent's decisions, without root: manifests and events go in, and the desired state comes out.
//! After every step, the [`lab`] checks that working everything out again would change nothing.

mod addresses;
mod backends;
mod dataplane;
mod edits;
mod lab;
mod log;
mod objects;
mod refusals;
mod render;

const VIP: &str = "192.0.2.200";
const ROUTED: &str = "203.0.113.1";
/// One on each of the first three nodes.
const PODS: [&str; 3] = ["10.244.1.2", "10.244.2.2", "10.244.3.2"];

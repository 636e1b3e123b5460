//! The agent's flags.

use std::{collections::BTreeSet, net::SocketAddr, path::PathBuf, time::Duration};

use clap::{Args, value_parser};

use crate::{
    cluster::{MEMBERSHIP_PORT, Timing},
    dataplane::bpf::{Attach, Limits, Timers},
    flags::duration,
    logging::Log,
};

#[derive(Clone, Debug, Args)]
pub struct StateDir {
    /// Directory for the agent's socket and its saved state
    #[arg(long, env = "PENSTOCK_STATE_DIR", value_name = "DIR")]
    #[arg(default_value = "/var/lib/penstock")]
    pub state_dir: PathBuf,
}

#[derive(Clone, Debug, Args)]
pub struct PinDir {
    /// Directory for the pinned programs and maps; a bpffs is mounted if it is not on one
    #[arg(long, env = "PENSTOCK_PIN_DIR", value_name = "DIR")]
    #[arg(default_value = "/sys/fs/bpf/penstock")]
    pub pin_dir: PathBuf,
}

#[derive(Clone, Debug, Args)]
pub struct Options {
    /// A file or directory of manifests; may be repeated [default: /etc/penstock/manifests]
    #[arg(long, env = "PENSTOCK_MANIFESTS", value_name = "PATH", value_delimiter = ',')]
    pub manifests: Vec<PathBuf>,
    /// Read the objects from this cluster instead
    #[arg(long, env = "PENSTOCK_KUBECONFIG", value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// Or from the cluster that this is a pod of
    #[arg(long, env = "PENSTOCK_IN_CLUSTER")]
    #[arg(value_parser = clap::builder::BoolishValueParser::new())]
    pub in_cluster: bool,
    /// This node's name among the Node objects [default: the host's name]
    #[arg(long, env = "PENSTOCK_NODE_NAME", value_name = "NAME")]
    pub node_name: Option<String>,
    /// A device by which clients and other nodes reach this one; may be repeated [default: found
    /// from the addresses and routes]
    #[arg(long = "interface", env = "PENSTOCK_INTERFACE", value_name = "NAME")]
    #[arg(value_delimiter = ',')]
    pub interfaces: Vec<String>,
    /// How to attach to those devices
    #[arg(long, env = "PENSTOCK_ATTACH", value_name = "MODE", default_value = "auto")]
    pub attach: Attach,
    #[command(flatten)]
    pub state: StateDir,
    #[command(flatten)]
    pub pins: PinDir,
    /// The cluster key: 32 bytes or more, the same on every node; needed only with several nodes
    #[arg(long, env = "PENSTOCK_KEY_FILE", value_name = "FILE")]
    #[arg(default_value = "/etc/penstock/key")]
    pub key_file: PathBuf,
    /// Where to serve /metrics, /healthz and /readyz
    #[arg(long, env = "PENSTOCK_METRICS_ADDR", value_name = "IP:PORT")]
    #[arg(default_value = "127.0.0.1:7682")]
    pub metrics_addr: SocketAddr,
    /// How many frontends, and how many backends, have metrics of their own
    #[arg(long, env = "PENSTOCK_METRICS_LIMIT", value_name = "COUNT", default_value_t = 4096)]
    pub metrics_limit: usize,
    /// The tunnel's UDP port, the same on every node
    #[arg(long, env = "PENSTOCK_TUNNEL_PORT", value_name = "PORT", default_value_t = 7680)]
    #[arg(value_parser = value_parser!(u16).range(1..))]
    pub tunnel_port: u16,
    /// The port on which agents talk (UDP) and serve requests (TCP), the same on every node
    #[arg(long, env = "PENSTOCK_MEMBERSHIP_PORT", value_name = "PORT", default_value_t = MEMBERSHIP_PORT)]
    #[arg(value_parser = value_parser!(u16).range(1..))]
    pub membership_port: u16,
    /// The kernel's table that gets a route to each VIP which this node advertises, for BIRD or FRR to
    /// export; 254 is the main table
    #[arg(long, env = "PENSTOCK_ROUTE_TABLE", value_name = "NUMBER", default_value_t = 7680)]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    pub route_table: u32,
    #[command(flatten)]
    pub log: Log,
    /// Log a line for every packet that is Penstock's
    #[arg(long, env = "PENSTOCK_TRACE_PACKETS")]
    #[arg(value_parser = clap::builder::BoolishValueParser::new())]
    pub trace_packets: bool,
    #[command(flatten)]
    pub limits: Limits,
    #[command(flatten)]
    pub timers: Timers,
    #[command(flatten)]
    pub timing: Timing,
    /// How often an owner announces its addresses again; less than a switch takes to forget them
    #[arg(long, env = "PENSTOCK_ANNOUNCE_INTERVAL", value_name = "TIME", default_value = "60s")]
    #[arg(value_parser = duration, help_heading = "Timers")]
    pub announce_interval: Duration,
    #[command(flatten)]
    pub http: crate::proxy::Options,
}

impl Options {
    /// The ports at which the agent or its programs may listen on this node's addresses.
    pub fn own_ports(&self) -> BTreeSet<u16> {
        let metrics = Some(self.metrics_addr).filter(|address| !address.ip().is_loopback());
        let ports = [self.tunnel_port, self.membership_port, self.http.http_port];
        ports.into_iter().chain(metrics.map(|address| address.port())).collect()
    }

    pub fn reads_a_cluster(&self) -> bool {
        self.in_cluster || self.kubeconfig.is_some()
    }
}

#[cfg(test)]
mod tests {
    use clap::{Command, FromArgMatches};

    use super::*;

    #[test]
    fn tcp_may_idle_for_a_day_and_udp_for_two_minutes() {
        let flags = Timers::augment_args(Command::new("agent")).get_matches_from(["agent"]);
        let Timers { tcp_idle, udp_idle, .. } = Timers::from_arg_matches(&flags).unwrap();
        assert_eq!([tcp_idle.as_secs(), udp_idle.as_secs()], [86_400, 120]);
    }
}

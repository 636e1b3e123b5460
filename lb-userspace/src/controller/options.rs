//! The controller's flags.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use clap::{ArgAction, Args, builder::BoolishValueParser, value_parser};
use kube::Client;

use crate::{cluster::MEMBERSHIP_PORT, logging::Log, model::CLASS};

#[derive(Clone, Debug, Args)]
pub struct Access {
    /// The cluster to work on [default: kubectl's, or else the one that this is a pod of]
    #[arg(long, env = "PENSTOCK_KUBECONFIG", value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// Where Penstock's Lease and Secrets are [default: the context's namespace, or the pod's]
    #[arg(long, short, env = "PENSTOCK_NAMESPACE", value_name = "NAME")]
    namespace: Option<String>,
}

impl Access {
    pub fn namespace<'a>(&'a self, client: &'a Client) -> &'a str {
        self.namespace.as_deref().unwrap_or(client.default_namespace())
    }
}

#[derive(Clone, Copy, Debug, Args)]
pub struct Classes {
    /// Serve Services with no loadBalancerClass, besides those of penstock.dev/lb
    #[arg(long, env = "PENSTOCK_DEFAULT_CLASS", value_name = "BOOL", default_value_t = true)]
    #[arg(action = ArgAction::Set, value_parser = BoolishValueParser::new())]
    default_class: bool,
}

impl Classes {
    pub fn include(self, class: Option<&str>) -> bool {
        class.map_or(self.default_class, |class| class == CLASS)
    }
}

#[derive(Clone, Debug, Args)]
pub struct Options {
    #[command(flatten)]
    pub access: Access,
    #[command(flatten)]
    pub classes: Classes,
    /// The agents' key, if they do not take it from the Secret penstock-key
    #[arg(long, env = "PENSTOCK_KEY_FILE", value_name = "FILE")]
    pub key_file: Option<PathBuf>,
    /// The TCP port at which agents are asked about Services and readiness gates
    #[arg(long, env = "PENSTOCK_MEMBERSHIP_PORT", value_name = "PORT", default_value_t = MEMBERSHIP_PORT)]
    #[arg(value_parser = value_parser!(u16).range(1..))]
    pub membership_port: u16,
    /// Where to serve /metrics, /healthz and /readyz [default: nowhere]
    #[arg(long, env = "PENSTOCK_METRICS_ADDR", value_name = "IP:PORT")]
    pub metrics_addr: Option<SocketAddr>,
    /// Where to serve the webhook that adds readiness gates [default: nowhere]
    #[arg(long, env = "PENSTOCK_WEBHOOK_ADDR", value_name = "IP:PORT")]
    pub webhook_addr: Option<SocketAddr>,
    /// How long the webhook's certificate is valid; it is renewed after half of that
    #[arg(long, env = "PENSTOCK_CERTIFICATE_LIFETIME", value_name = "TIME")]
    #[arg(default_value = "90days", value_parser = lifetime)]
    pub certificate_lifetime: Duration,
    #[command(flatten)]
    pub log: Log,
}

fn lifetime(text: &str) -> Result<Duration, &'static str> {
    let allowed = Duration::from_secs(4)..=Duration::from_hours(10 * 366 * 24);
    let time = humantime::parse_duration(text).ok().filter(|time| allowed.contains(time));
    time.ok_or("write a time from 4s to 10years, such as 90days")
}

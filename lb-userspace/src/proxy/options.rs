//! The listener's flags.

use std::{num::NonZeroUsize, thread::available_parallelism, time::Duration};

use anyhow::Result;
use clap::{Args, value_parser};
use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit};
use tracing::info;

use crate::flags::duration;

const MAX_THREADS: usize = 8;

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "HTTP pools")]
#[group(skip)]
pub struct Options {
    /// The port at which the datapath hands over their connections (TCP), and agents share their
    /// sessions (UDP)
    #[arg(long, env = "PENSTOCK_HTTP_PORT", value_name = "PORT", default_value_t = 7684)]
    #[arg(value_parser = value_parser!(u16).range(1..))]
    pub http_port: u16,
    /// How many threads serve them [default: one for each CPU, up to 8]
    #[arg(long, env = "PENSTOCK_HTTP_THREADS", value_name = "COUNT")]
    http_threads: Option<NonZeroUsize>,
    /// How many of their connections this node holds
    #[arg(long, env = "PENSTOCK_MAX_HTTP_CONNECTIONS", value_name = "COUNT")]
    #[arg(default_value = "16384")]
    max_http_connections: NonZeroUsize,
    /// How many of the applications' cookies it remembers, and how many clients under affinity
    #[arg(long, env = "PENSTOCK_MAX_SESSIONS", value_name = "COUNT", default_value = "100000")]
    pub max_sessions: NonZeroUsize,
    /// How long requests in flight may take to finish, once the agent is told to stop
    #[arg(long, env = "PENSTOCK_HTTP_GRACE", value_name = "TIME", default_value = "25s")]
    #[arg(value_parser = duration)]
    pub http_grace: Duration,
}

impl Options {
    pub(super) fn threads(&self) -> usize {
        let usual = || available_parallelism().map_or(1, |count| count.get().min(MAX_THREADS));
        self.http_threads.map_or_else(usual, NonZeroUsize::get)
    }

    /// How many connections to take. Each may need a descriptor for its client, one for its backend
    /// and one for an idle backend, and a quarter of all stays with the rest of the agent.
    pub(super) fn connection_limit(&self) -> Result<usize> {
        let (_, descriptors) = getrlimit(RLIMIT_NOFILE)?;
        setrlimit(RLIMIT_NOFILE, descriptors, descriptors)?;
        let (wanted, room) = (self.max_http_connections.get(), (descriptors / 4) as usize);
        if room < wanted {
            info!("the limit of {descriptors} open files leaves room for {room} HTTP connections");
        }
        Ok(wanted.min(room))
    }
}

//! The flags that pick out packets or flows.

use std::net::IpAddr;

use anyhow::{Result, ensure};
use lb_common::{maps::capture::Filter, net::Port};

use crate::model::Protocol;

#[derive(clap::Args)]
pub struct Selection {
    /// Only with this address as client, VIP or backend; given twice, with both
    #[arg(long, value_name = "IP")]
    host: Vec<IpAddr>,
    /// Only with this port at one of those
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    port: Option<u16>,
    /// Only of this protocol: TCP, UDP or SCTP
    #[arg(long, value_parser = protocol)]
    protocol: Option<Protocol>,
}

impl Selection {
    pub fn filter(&self) -> Result<Filter> {
        ensure!(self.host.len() <= 2, "give --host at most twice");
        Ok(Filter {
            hosts: [0, 1]
                .map(|index| self.host.get(index).map(|&it| it.into()).unwrap_or_default()),
            port: Port::new(self.port.unwrap_or(0)),
            protocol: self.protocol.map(Into::into).unwrap_or_default(),
            ..Filter::default()
        })
    }
}

pub fn protocol(text: &str) -> Result<Protocol, &'static str> {
    let is_named = |protocol: &Protocol| protocol.to_string().eq_ignore_ascii_case(text);
    Protocol::ALL.into_iter().find(is_named).ok_or("write TCP, UDP or SCTP")
}

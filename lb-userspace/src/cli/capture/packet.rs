//! Describes one captured packet, as it was before and after one program, in text and in JSON.

use std::{
    fmt::{self, Display, Formatter},
    net::SocketAddr,
    time::{Duration, SystemTime},
};

use lb_common::{
    maps::capture::{CaptureHeader, Disposition, Hook},
    net::{self, Port},
    pinned::{counters::Reason, flow::Tuple},
};
use nix::{net::if_::if_indextoname, time::ClockId};
use serde::{Serialize, Serializer};

use crate::{
    api::status::Status,
    cli::output::{BAD, GOOD, paint},
    model::Protocol,
};

#[derive(Serialize)]
pub struct Packet {
    #[serde(serialize_with = "rfc3339")]
    pub time: SystemTime,
    pub device: String,
    pub hook: &'static str,
    pub verdict: &'static str,
    pub reason: Option<&'static str>,
    pub before: Snapshot,
    /// None if the packet went no further.
    pub after: Option<Snapshot>,
}

#[derive(Serialize)]
pub struct Snapshot {
    protocol: String,
    source: SocketAddr,
    destination: SocketAddr,
    /// The packet is encapsulated, and the fields above describe the inner one.
    #[serde(rename = "wrapped")]
    is_encapsulated: bool,
    pub length: u32,
    #[serde(skip)]
    pub frame: Vec<u8>,
}

fn rfc3339<S: Serializer>(time: &SystemTime, out: S) -> Result<S::Ok, S::Error> {
    out.collect_str(&humantime::format_rfc3339_micros(*time))
}

impl Packet {
    pub fn new(header: &CaptureHeader, [before, after]: [Vec<u8>; 2], status: &Status) -> Self {
        let reason = header.reason.checked_sub(1).and_then(Reason::numbered);
        let is_tunnelled = header.after.protocol == net::Protocol::UDP
            && header.after.dst_port == Port::new(status.tunnel_port);
        let goes_back = header.after.dst == header.before.src
            && header.after.dst_port == header.before.src_port;
        let verdict = match header.disposition {
            Disposition::DROPPED => "dropped",
            Disposition::PUNTED => "parked",
            _ if reason.is_some() => "refused",
            _ if is_tunnelled => "tunnelled",
            Disposition::SENT if goes_back => "answered",
            _ => "translated",
        };
        let now = ClockId::CLOCK_MONOTONIC.now().map(Duration::from).unwrap_or_default();
        let name = if_indextoname(header.device.0).ok().and_then(|name| name.into_string().ok());
        let was_encapsulated = header.was_encapsulated.is_set();
        let went_on = !matches!(header.disposition, Disposition::DROPPED | Disposition::PUNTED);
        Self {
            time: SystemTime::now() - now.saturating_sub(Duration::from_nanos(header.time)),
            device: name.unwrap_or_else(|| header.device.0.to_string()),
            hook: match header.hook {
                Hook::XDP => "xdp",
                Hook::UPLINK_IN | Hook::POD_IN => "ingress",
                _ => "egress",
            },
            verdict,
            reason: reason.map(Reason::label),
            before: Snapshot::new(&header.before, was_encapsulated, header.lengths[0], before),
            after: went_on.then(|| Snapshot::new(&header.after, false, header.lengths[1], after)),
        }
    }

    /// The verdict, and the reason if there is one.
    pub fn fate(&self) -> String {
        self.reason.map_or(self.verdict.into(), |reason| format!("{}: {reason}", self.verdict))
    }
}

impl Snapshot {
    fn new(tuple: &Tuple, is_encapsulated: bool, length: u32, frame: Vec<u8>) -> Self {
        let protocol = match (Protocol::numbered(tuple.protocol), tuple.protocol) {
            _ if *tuple == Tuple::default() => "ARP".into(),
            (Some(protocol), _) => protocol.to_string(),
            (None, net::Protocol::ICMP | net::Protocol::ICMPV6) => "ICMP".into(),
            (None, other) => other.0.to_string(),
        };
        let (source, destination) = (tuple.source().into(), tuple.destination().into());
        Self { protocol, source, destination, is_encapsulated, length, frame }
    }
}

impl Display for Snapshot {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let Self { protocol, source, destination, .. } = self;
        write!(out, "{}{protocol}", if self.is_encapsulated { "wrapped " } else { "" })?;
        match (source.port(), destination.port()) {
            _ if destination.ip().is_unspecified() => Ok(()),
            (0, 0) => write!(out, " {} > {}", source.ip(), destination.ip()),
            _ => write!(out, " {source} > {destination}"),
        }
    }
}

impl Display for Packet {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let Self { time, device, hook, before, .. } = self;
        let fate = paint(if self.reason.is_some() { BAD } else { GOOD }, self.fate());
        let time = humantime::format_rfc3339_micros(*time);
        write!(out, "{time}  {device} {hook}  {before}  {fate}")?;
        self.after.iter().try_for_each(|after| write!(out, "  {after}"))
    }
}

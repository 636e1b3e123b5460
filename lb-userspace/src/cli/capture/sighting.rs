//! One packet at one hook, in words.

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
pub struct Sighting {
    #[serde(serialize_with = "rfc3339")]
    pub time: SystemTime,
    pub device: String,
    pub hook: &'static str,
    pub verdict: &'static str,
    pub reason: Option<&'static str>,
    pub before: Form,
    /// None if it went no further.
    pub after: Option<Form>,
}

#[derive(Serialize)]
pub struct Form {
    protocol: String,
    source: SocketAddr,
    destination: SocketAddr,
    /// It came in the tunnel, and these are of the packet inside.
    wrapped: bool,
    pub length: u32,
    #[serde(skip)]
    pub frame: Vec<u8>,
}

fn rfc3339<S: Serializer>(time: &SystemTime, out: S) -> Result<S::Ok, S::Error> {
    out.collect_str(&humantime::format_rfc3339_micros(*time))
}

impl Sighting {
    pub fn new(shot: &CaptureHeader, [came, left]: [Vec<u8>; 2], status: &Status) -> Self {
        let reason = shot.reason.checked_sub(1).and_then(Reason::numbered);
        let is_tunnelled = shot.left.protocol == net::Protocol::UDP
            && shot.left.dst_port == Port::new(status.tunnel_port);
        let verdict = match shot.fate {
            Disposition::DROPPED => "dropped",
            Disposition::PUNTED => "parked",
            _ if reason.is_some() => "refused",
            _ if is_tunnelled => "tunnelled",
            Disposition::SENT
                if shot.left.dst == shot.came.src && shot.left.dst_port == shot.came.src_port =>
            {
                "answered"
            }
            _ => "translated",
        };
        let now = ClockId::CLOCK_MONOTONIC.now().map(Duration::from).unwrap_or_default();
        let name = if_indextoname(shot.device.0).ok().and_then(|name| name.into_string().ok());
        Self {
            time: SystemTime::now() - now.saturating_sub(Duration::from_nanos(shot.time)),
            device: name.unwrap_or_else(|| shot.device.0.to_string()),
            hook: match shot.hook {
                Hook::XDP => "xdp",
                Hook::UPLINK_IN | Hook::POD_IN => "ingress",
                _ => "egress",
            },
            verdict,
            reason: reason.map(Reason::label),
            before: Form::new(&shot.came, shot.was_encapsulated.is_set(), shot.lengths[0], came),
            after: (!matches!(shot.fate, Disposition::DROPPED | Disposition::PUNTED))
                .then(|| Form::new(&shot.left, false, shot.lengths[1], left)),
        }
    }

    /// The verdict, and the reason if there is one.
    pub fn outcome(&self) -> String {
        self.reason.map_or(self.verdict.into(), |reason| format!("{}: {reason}", self.verdict))
    }
}

impl Form {
    fn new(tuple: &Tuple, wrapped: bool, length: u32, frame: Vec<u8>) -> Self {
        let protocol = match (Protocol::numbered(tuple.protocol), tuple.protocol) {
            _ if *tuple == Tuple::default() => "ARP".into(),
            (Some(protocol), _) => protocol.to_string(),
            (None, net::Protocol::ICMP | net::Protocol::ICMPV6) => "ICMP".into(),
            (None, other) => other.0.to_string(),
        };
        let (source, destination) = (tuple.source().into(), tuple.destination().into());
        Self { protocol, source, destination, wrapped, length, frame }
    }
}

impl Display for Form {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let Self { protocol, source, destination, .. } = self;
        write!(out, "{}{protocol}", if self.wrapped { "wrapped " } else { "" })?;
        match (source.port(), destination.port()) {
            _ if destination.ip().is_unspecified() => Ok(()),
            (0, 0) => write!(out, " {} > {}", source.ip(), destination.ip()),
            _ => write!(out, " {source} > {destination}"),
        }
    }
}

impl Display for Sighting {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let Self { time, device, hook, before, .. } = self;
        let outcome = paint(if self.reason.is_some() { BAD } else { GOOD }, self.outcome());
        let time = humantime::format_rfc3339_micros(*time);
        write!(out, "{time}  {device} {hook}  {before}  {outcome}")?;
        self.after.iter().try_for_each(|after| write!(out, "  {after}"))
    }
}

//! Sends frontends a first packet over the wire, as a client would, and sees what comes back.
//!
//! That is a SYN, whose answer this node's kernel resets, or an empty datagram.

use std::{
    collections::BTreeSet,
    io::{ErrorKind, Read},
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use etherparse::{EtherType, LaxNetSlice, LaxSlicedPacket, PacketBuilder, TransportSlice};
use lb_common::{
    net::{Family, IfIndex},
    pinned::counters::Reason,
};
use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, Type};

use super::{
    arping::answerers,
    packet_socket::{Interest, PacketSocket, Value},
};
use crate::api::{Kit, MAX_HOMES, address_like};
use crate::{
    dataplane::bpf::Explainer,
    model::{Device, Frontend, Protocol},
};

const WAIT: Duration = Duration::from_millis(400);
const ATTEMPTS: usize = 2;
/// How many source ports are tried, to find one that is steered to each home.
const PORTS: usize = 256;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ConnectivityProbe {
    pub frontend: Frontend,
    pub via: Via,
    /// The nodes to reach, with a packet each.
    pub homes: BTreeSet<String>,
}

/// Where the frames go first.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Via {
    /// To the host with this MAC address, on the VIP's network.
    Neighbour(String),
    Node(String),
    /// By the default route.
    Router,
}

/// A reply to each packet, or why none could be sent.
pub type Response = Result<Vec<(SocketAddr, Reply)>, String>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Accepted,
    Refused,
    /// It was answered from another address.
    Untranslated,
    Silence,
}

struct Caller {
    /// It keeps the port ours, and gets the answer to a datagram.
    socket: Socket,
    client: SocketAddr,
    frontend: Frontend,
    frame: Vec<u8>,
    device: IfIndex,
    reply: Reply,
}

impl Kit {
    pub fn knock(&self, knocks: &[ConnectivityProbe]) -> Result<Vec<Response>> {
        let (explainer, seq) = (Explainer::open(&self.pins)?, getrandom::u32()?);
        let answers = |ether_type: EtherType, family: Family| Interest {
            ether_type: ether_type.0,
            at: 14 + family.header_len() + 8,
            value: Value::Long(seq.wrapping_add(1)),
        };
        let wire = PacketSocket::open(&[
            answers(EtherType::IPV4, Family::V4),
            answers(EtherType::IPV6, Family::V6),
        ])?;
        let routers = self.routers(knocks.iter().any(|knock| knock.via == Via::Router))?;
        let prepare = |knock: &ConnectivityProbe| {
            let (device, mac) = self.first_hop(knock, &routers)?;
            self.callers(knock, &explainer, device, mac, seq)
        };
        let mut calls = Vec::from_iter(knocks.iter().map(prepare));

        let mut waiting = Vec::from_iter(calls.iter_mut().flatten().flatten());
        for _ in 0..ATTEMPTS {
            waiting.retain(|caller| caller.reply == Reply::Silence);
            if waiting.is_empty() {
                break;
            }
            waiting.iter().for_each(|caller| wire.send(&caller.frame, caller.device));
            wire.listen(WAIT, |frame| {
                waiting.iter_mut().for_each(|caller| caller.hear(frame));
                waiting.iter().all(|caller| caller.reply != Reply::Silence)
            });
            waiting.iter_mut().for_each(|caller| caller.read());
        }
        let replies =
            |callers: Vec<Caller>| callers.iter().map(|it| (it.client, it.reply)).collect();
        Ok(calls
            .into_iter()
            .map(|it| it.map(replies).map_err(|error| format!("{error:#}")))
            .collect())
    }

    /// Those of the default routes that answer.
    fn routers(&self, are_needed: bool) -> Result<Vec<(IpAddr, &Device, [u8; 6])>> {
        let way = |&router: &IpAddr| {
            let mut uplinks = self.links.uplinks(&self.host);
            Some((router, uplinks.find(|it| it.default_routes.contains_key(&Family::of(router)))?))
        };
        let asked =
            Vec::from_iter(self.host.gateways.iter().filter(|_| are_needed).filter_map(way));
        let found = answerers(&asked)?;
        let resolved = |(router, device)| Some((router, device, *found.get(&router)?.first()?));
        Ok(asked.into_iter().filter_map(resolved).collect())
    }

    fn first_hop<'a>(
        &'a self,
        ConnectivityProbe { frontend, via, .. }: &ConnectivityProbe,
        routers: &[(IpAddr, &'a Device, [u8; 6])],
    ) -> Result<(&'a Device, [u8; 6])> {
        match via {
            Via::Neighbour(mac) => {
                let octets = mac.split(':').filter_map(|it| u8::from_str_radix(it, 16).ok());
                let device = self.links.facing(&self.host, frontend.address);
                device
                    .zip(Vec::from_iter(octets).try_into().ok())
                    .context("it is not on that network")
            }
            Via::Node(name) => {
                let addresses = self.nodes.get(name).into_iter().flat_map(|node| &node.internal);
                let mut hops = addresses.filter_map(|address| self.host.next_hops.get(address));
                let hop = hops.find_map(|hop| Some((hop.device, hop.mac?.octets())));
                let (device, mac) = hop.with_context(|| format!("it has no next hop to {name}"))?;
                Ok((self.device(device)?, mac))
            }
            Via::Router => {
                let router = routers.iter().find(|it| it.0.is_ipv4() == frontend.address.is_ipv4());
                router
                    .map(|&(_, device, mac)| (device, mac))
                    .context("it has no router that answers")
            }
        }
    }

    fn callers(
        &self,
        ConnectivityProbe { frontend, homes, .. }: &ConnectivityProbe,
        explainer: &Explainer,
        device: &Device,
        mac: [u8; 6],
        seq: u32,
    ) -> Result<Vec<Caller>> {
        let own = address_like(device, frontend.address).context("it has no address there")?;
        // As a home node would, since this one may take nothing from outside.
        let hop = self.explain(explainer, (own, 0).into(), *frontend, Some(frontend.socket()))?;
        ensure!(!hop.drops_for(Reason::SourceRange), "the Service does not admit {own}");
        ensure!(!hop.drops_for(Reason::ClosedPort), "it does not serve that frontend");
        let macs = [device.mac.unwrap_or_default().octets(), mac];
        let (mut wanted, mut callers) =
            (BTreeSet::from_iter(homes.iter().take(MAX_HOMES)), Vec::new());
        for attempt in 1..=PORTS {
            let kind = if frontend.protocol == Protocol::Tcp { Type::STREAM } else { Type::DGRAM };
            let socket =
                Socket::new(Domain::for_address(frontend.socket()), kind.nonblocking(), None)?;
            socket.bind(&SocketAddr::new(own, 0).into())?;
            let client = socket.local_addr()?.as_socket().context("the socket has no address")?;
            let hop = self.explain(explainer, client, *frontend, None)?;
            let is_wanted = match &hop.next {
                Some(next) if hop.choice.is_none() => wanted.remove(&next.node),
                // This node cannot tell where it will go.
                _ if hop.choice.is_some() || hop.reason.is_some() => wanted.pop_first().is_some(),
                _ => false,
            };
            // If the port has no say in where it goes, any will do.
            if is_wanted || (attempt == PORTS && callers.is_empty()) {
                callers.push(Caller::new(socket, client, *frontend, macs, device.index, seq)?);
            }
            if wanted.is_empty() {
                break;
            }
        }
        Ok(callers)
    }
}

impl Caller {
    fn new(
        socket: Socket,
        client: SocketAddr,
        frontend: Frontend,
        [from, to]: [[u8; 6]; 2],
        device: IfIndex,
        seq: u32,
    ) -> Result<Self> {
        const HOPS: u8 = 64;

        let (builder, mut frame) = (PacketBuilder::ethernet2(from, to), Vec::new());
        let builder = match (client.ip(), frontend.address) {
            (IpAddr::V4(from), IpAddr::V4(to)) => builder.ipv4(from.octets(), to.octets(), HOPS),
            (IpAddr::V6(from), IpAddr::V6(to)) => builder.ipv6(from.octets(), to.octets(), HOPS),
            _ => bail!("{client} is of another family"),
        };
        match frontend.protocol {
            Protocol::Tcp => builder
                .tcp(client.port(), frontend.port, seq, u16::MAX)
                .syn()
                .write(&mut frame, &[])?,
            Protocol::Udp => {
                socket.connect(&frontend.socket().into())?;
                builder.udp(client.port(), frontend.port).write(&mut frame, &[])?
            }
            Protocol::Sctp => bail!("SCTP is not probed"),
        }
        Ok(Self { socket, client, frontend, frame, device, reply: Reply::Silence })
    }

    fn hear(&mut self, frame: &[u8]) {
        if let Ok(packet) = LaxSlicedPacket::from_ethernet(frame)
            && let Some(TransportSlice::Tcp(segment)) = packet.transport
            && segment.destination_port() == self.client.port()
            && self.frontend.protocol == Protocol::Tcp
            && self.reply == Reply::Silence
        {
            let source = match packet.net {
                Some(LaxNetSlice::Ipv4(ip)) => ip.header().source_addr().into(),
                Some(LaxNetSlice::Ipv6(ip)) => ip.header().source_addr().into(),
                _ => return,
            };
            self.reply = match SocketAddr::new(source, segment.source_port()) {
                _ if segment.rst() => Reply::Refused,
                source if source == self.frontend.socket() => Reply::Accepted,
                _ => Reply::Untranslated,
            };
        }
    }

    fn read(&mut self) {
        if self.frontend.protocol == Protocol::Udp {
            self.reply = match (&self.socket).read(&mut [0]) {
                Ok(_) => Reply::Accepted,
                Err(error) if error.kind() == ErrorKind::ConnectionRefused => Reply::Refused,
                Err(_) => Reply::Silence,
            };
        }
    }
}

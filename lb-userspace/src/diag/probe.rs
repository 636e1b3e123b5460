//! Connectivity probes: sends frontends a first packet over the network, as a client would.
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
use itertools::Itertools;
use lb_common::{
    net::{Family, IfIndex},
    pinned::counters::Reason,
};
use nix::libc::BPF_W;
use socket2::{Domain, Socket, Type};

use super::{
    Diagnostics,
    arping::responders,
    packet_socket::{FrameFilter, PacketSocket},
    source_address,
};
use crate::{
    api::{ConnectivityProbe, MAX_BACKEND_NODES, MAX_PROBES, ProbeResult, Reply, Via},
    dataplane::bpf::Explainer,
    model::{Device, Frontend, Protocol},
};

const WAIT: Duration = Duration::from_millis(400);
const ATTEMPTS: usize = 2;
/// How many source ports are tried, to find one that is steered to each backend node.
const PORTS: usize = 256;

/// The device by which frames leave, and the MAC address that they go to.
type FirstHop<'a> = (&'a Device, [u8; 6]);

/// One packet of a probe, and its reply.
struct ProbeFlow {
    /// It keeps the port ours, and gets the answer to a datagram.
    socket: Socket,
    client: SocketAddr,
    frontend: Frontend,
    frame: Vec<u8>,
    device: IfIndex,
    reply: Reply,
}

impl Diagnostics {
    pub fn probe(&self, probes: &[ConnectivityProbe]) -> Result<Vec<ProbeResult>> {
        ensure!(probes.len() <= MAX_PROBES, "that is more than {MAX_PROBES} frontends");
        let (explainer, seq) = (Explainer::open(&self.pins)?, getrandom::u32()?);
        let acks = |ether_type: EtherType, family: Family| FrameFilter {
            ether_type: ether_type.0,
            offset: 14 + family.header_len() + 8,
            width: BPF_W,
            value: seq.wrapping_add(1),
        };
        let filters = [acks(EtherType::IPV4, Family::V4), acks(EtherType::IPV6, Family::V6)];
        let packets = PacketSocket::open(&filters)?;
        let routers = self.routers(probes.iter().any(|probe| probe.via == Via::Router))?;
        let prepare = |probe| self.flows(probe, &explainer, self.first_hop(probe, &routers)?, seq);
        let mut prepared = Vec::from_iter(probes.iter().map(prepare));

        let mut waiting = Vec::from_iter(prepared.iter_mut().flatten().flatten());
        for _ in 0..ATTEMPTS {
            waiting.retain(|flow| flow.reply == Reply::Unanswered);
            if waiting.is_empty() {
                break;
            }
            waiting.iter().for_each(|flow| packets.send(&flow.frame, flow.device));
            packets.receive(WAIT, |frame| {
                waiting.iter_mut().for_each(|flow| flow.on_tcp_frame(frame));
                waiting.iter().all(|flow| flow.reply != Reply::Unanswered)
            });
            waiting.iter_mut().for_each(|flow| flow.read_udp());
        }
        let replies =
            |flows: Vec<ProbeFlow>| flows.iter().map(|it| (it.client, it.reply)).collect();
        Ok(prepared.into_iter().map(|it| it.map(replies).map_err(|it| format!("{it:#}"))).collect())
    }

    /// Those of the default routes that answer.
    fn routers(&self, are_needed: bool) -> Result<Vec<(IpAddr, FirstHop<'_>)>> {
        let with_uplink = |&router: &IpAddr| {
            let mut uplinks = self.links.uplinks(&self.host);
            Some((router, uplinks.find(|it| it.default_routes.contains_key(&Family::of(router)))?))
        };
        let gateways = self.host.gateways.iter().filter(|_| are_needed);
        let targets = Vec::from_iter(gateways.filter_map(with_uplink));
        let found = responders(&targets)?;
        let resolved = |(router, device)| Some((router, (device, *found.get(&router)?.first()?)));
        Ok(targets.into_iter().filter_map(resolved).collect())
    }

    fn first_hop<'a>(
        &'a self,
        ConnectivityProbe { frontend, via, .. }: &ConnectivityProbe,
        routers: &[(IpAddr, FirstHop<'a>)],
    ) -> Result<FirstHop<'a>> {
        match via {
            Via::Neighbour(mac) => {
                let octets = mac.split(':').filter_map(|it| u8::from_str_radix(it, 16).ok());
                let device = self.links.facing(&self.host, frontend.address);
                device.zip(octets.collect_array()).context("it is not on that network")
            }
            Via::Node(name) => {
                let addresses =
                    self.nodes.get(name.as_str()).into_iter().flat_map(|node| &node.internal);
                let mut hops = addresses.filter_map(|address| self.host.next_hops.get(address));
                let hop = hops.find_map(|hop| Some((hop.device, hop.mac?.octets())));
                let (device, mac) = hop.with_context(|| format!("it has no next hop to {name}"))?;
                Ok((self.device(device)?, mac))
            }
            Via::Router => {
                let router = routers.iter().find(|it| it.0.is_ipv4() == frontend.address.is_ipv4());
                router.map(|&(_, hop)| hop).context("it has no router that answers")
            }
        }
    }

    fn flows(
        &self,
        ConnectivityProbe { frontend, backend_nodes, .. }: &ConnectivityProbe,
        explainer: &Explainer,
        first_hop @ (device, _): FirstHop,
        seq: u32,
    ) -> Result<Vec<ProbeFlow>> {
        let own = source_address(device, frontend.address).context("it has no address there")?;
        // As a backend node would, since this one may take nothing from outside.
        let hop = self.explain(explainer, (own, 0).into(), *frontend, Some(frontend.socket()))?;
        ensure!(!hop.drops_for(Reason::SourceRange), "the Service does not admit {own}");
        ensure!(!hop.drops_for(Reason::ClosedPort), "it does not serve that frontend");
        let (mut wanted, mut flows) =
            (BTreeSet::from_iter(backend_nodes.iter().take(MAX_BACKEND_NODES)), Vec::new());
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
            if is_wanted || (attempt == PORTS && flows.is_empty()) {
                flows.push(ProbeFlow::new(socket, client, *frontend, first_hop, seq)?);
            }
            if wanted.is_empty() {
                break;
            }
        }
        Ok(flows)
    }
}

impl ProbeFlow {
    fn new(
        socket: Socket,
        client: SocketAddr,
        frontend: Frontend,
        (device, to): FirstHop,
        seq: u32,
    ) -> Result<Self> {
        const TTL: u8 = 64;

        let (from, device) = (device.mac.unwrap_or_default().octets(), device.index);
        let (builder, mut frame) = (PacketBuilder::ethernet2(from, to), Vec::new());
        let builder = match (client.ip(), frontend.address) {
            (IpAddr::V4(from), IpAddr::V4(to)) => builder.ipv4(from.octets(), to.octets(), TTL),
            (IpAddr::V6(from), IpAddr::V6(to)) => builder.ipv6(from.octets(), to.octets(), TTL),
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
        Ok(Self { socket, client, frontend, frame, device, reply: Reply::Unanswered })
    }

    fn on_tcp_frame(&mut self, frame: &[u8]) {
        if let Ok(packet) = LaxSlicedPacket::from_ethernet(frame)
            && let Some(TransportSlice::Tcp(segment)) = packet.transport
            && segment.destination_port() == self.client.port()
            && self.frontend.protocol == Protocol::Tcp
            && self.reply == Reply::Unanswered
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

    fn read_udp(&mut self) {
        if self.frontend.protocol == Protocol::Udp {
            self.reply = match (&self.socket).read(&mut [0]) {
                Ok(_) => Reply::Accepted,
                Err(error) if error.kind() == ErrorKind::ConnectionRefused => Reply::Refused,
                Err(_) => Reply::Unanswered,
            };
        }
    }
}

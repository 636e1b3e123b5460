//! Has netfilter hold a Service's filters at the host's own sockets. In each family that amounts to:
//!
//! ```text
//! table ip penstock {
//!     map guard_in {
//!         type ipv4_addr . inet_proto . inet_service : verdict
//!         elements = { 192.0.2.200 . tcp . 80 : goto guard_in_0 }
//!     }
//!     set clients_0 { type ipv4_addr; flags interval; elements = { 198.51.100.0/24 } }
//!     chain guard_in {
//!         type filter hook input priority filter - 10
//!         ip daddr . meta l4proto . th dport vmap @guard_in
//!     }
//!     chain guard_in_0 { ip saddr != @clients_0 counter drop }
//! }
//! ```
//!
//! `guard_out` does the same for what those sockets send. Other traffic costs one look-up each way,
//! however many Services there are.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;
use lb_common::net::{Addr, Protocol};
use netlink_packet_netfilter::{
    NetfilterProtoFamily::{self as Family, IPv4},
    nftables::{
        DataAttribute, InetHookNumber, ListAttribute, MetaKey, NfTablesMessage, SetAttribute,
        SetElementAttribute, SetElementFlags, SetElementList, SetElementMessage, SetFlags,
        SetMessage, Verdict, VerdictAttribute,
    },
};
use nix::libc::{NF_ACCEPT, NF_DROP, NFT_DATA_VERDICT};

use super::{
    entry::LOOPBACK,
    nftables::{self as nft, Chain, TABLE, octets},
};
use crate::{
    model::Frontend,
    plan::{HostFilter, HostFilters},
};

/// `IPS_DST_NAT`.
const DESTINATION_TRANSLATED: u32 = 1 << 5;
/// So many elements fit in a netlink attribute, whose length has 16 bits.
const ELEMENTS: usize = 512;

type Element = Vec<SetElementAttribute>;

/// What adds them to a new table.
pub(super) fn changes(family: Family, host_filters: &HostFilters) -> Vec<NfTablesMessage> {
    let mut sockets: BTreeMap<&HostFilter, Vec<Frontend>> = BTreeMap::new();
    let in_family = host_filters.iter().filter(|(it, _)| it.address.is_ipv4() == (family == IPv4));
    for (&socket, host_filter) in in_family {
        sockets.entry(host_filter).or_default().push(socket);
    }
    if sockets.is_empty() {
        return Vec::new();
    }
    // The types are only for `nft list`, which numbers them and shifts each by six bits to join them.
    let (address_type, address_len) = if family == IPv4 { (7, 4) } else { (8, 16) };
    let socket_type = (address_type << 6 | 12) << 6 | 13;

    let mut changes = Vec::new();
    for (number, host_filter) in sockets.keys().enumerate() {
        let kind = [SetAttribute::Flags(SetFlags::Interval)];
        let (name, elements) = (format!("clients_{number}"), intervals(family, host_filter));
        changes.extend(set(&name, (address_type, address_len), kind, elements));
    }
    for (name, is_out) in [("guard_in", false), ("guard_out", true)] {
        let (hook, device, client) = match is_out {
            false => (InetHookNumber::LocalIn, MetaKey::Iif, nft::source(family)),
            true => (InetHookNumber::LocalOut, MetaKey::Oif, nft::destination(family)),
        };
        let mut elements = Vec::new();
        for (number, (host_filter, sockets)) in sockets.iter().enumerate() {
            let chain = format!("{name}_{number}");
            changes.push(nft::chain(&chain, []));
            let mut add_rule = |steps: &[_]| changes.push(nft::rule(&chain, steps.to_vec()));
            if host_filter.is_node_address {
                let accept = || nft::verdict(NF_ACCEPT);
                let [bit, loopback] = [DESTINATION_TRANSLATED, LOOPBACK].map(u32::to_ne_bytes);
                add_rule(&[nft::meta(device), nft::equals(loopback), accept()]);
                let mask = nft::mask(DESTINATION_TRANSLATED);
                add_rule(&[nft::flow_status(), mask, nft::equals(bit), accept()]);
            }
            let barred = nft::is_not_in(&format!("clients_{number}"));
            add_rule(&[client.clone(), barred, nft::count(), nft::verdict(NF_DROP)]);
            elements.extend(sockets.iter().map(|&socket| leading_to(&chain, socket)));
        }
        let kind = [SetAttribute::Flags(SetFlags::Map), SetAttribute::DataType(NFT_DATA_VERDICT)];
        changes.extend(set(name, (socket_type, address_len + 8), kind, elements));
        changes.push(Chain { name, kind: "filter", hook, priority: -10 }.create());
        let look_up = nft::socket(family, is_out).into_iter().chain([nft::follow(name)]);
        changes.push(nft::rule(name, look_up));
    }
    changes
}

fn set(
    name: &str,
    (key_type, key_len): (u32, u32),
    kind: impl IntoIterator<Item = SetAttribute>,
    elements: Vec<Element>,
) -> Vec<NfTablesMessage> {
    let mut attributes = vec![
        SetAttribute::Table(TABLE.into()),
        SetAttribute::Name(name.into()),
        SetAttribute::KeyType(key_type),
        SetAttribute::KeyLen(key_len),
        // The kernel wants one, though all that refers to the set does so by name.
        SetAttribute::Id(0),
    ];
    attributes.extend(kind);
    let add = |elements: &[Element]| {
        let elements = elements.iter().cloned().map(ListAttribute::Element).collect();
        let attributes = vec![
            SetElementList::Table(TABLE.into()),
            SetElementList::Set(name.into()),
            SetElementList::Elements(elements),
        ];
        NfTablesMessage::NewSetElement(SetElementMessage { attributes })
    };
    let create = NfTablesMessage::NewSet(SetMessage { attributes });
    [create].into_iter().chain(elements.chunks(ELEMENTS).map(add)).collect()
}

fn leading_to(chain: &str, Frontend { address, port, protocol }: Frontend) -> Element {
    let ([high, low], protocol) = (port.to_be_bytes(), Protocol::from(protocol).0);
    let key = [octets(address), vec![protocol, 0, 0, 0, high, low, 0, 0]].concat();
    let goto = vec![VerdictAttribute::Code(Verdict::Goto), VerdictAttribute::Chain(chain.into())];
    vec![
        SetElementAttribute::Key(DataAttribute::Value(key)),
        SetElementAttribute::Data(DataAttribute::Verdict(goto)),
    ]
}

/// The kernel takes an interval as its first address and the one after its last. No two may touch.
fn intervals(family: Family, host_filter: &HostFilter) -> Vec<Element> {
    let ranges = host_filter.filters.iter().flat_map(|filter| filter.ranges()).copied();
    let ranges = ranges.chain(host_filter.hosts.iter().map(|&host| IpNet::from(host)));
    let number = |address: IpAddr| u128::from_be_bytes(Addr::from(address).v6());
    let mut spans = Vec::from_iter(ranges.map(|it| (number(it.network()), number(it.broadcast()))));
    spans.sort_unstable();
    spans.dedup_by(|next, last| {
        let touches = next.0 <= last.1.saturating_add(1);
        if touches {
            last.1 = last.1.max(next.1);
        }
        touches
    });

    let len = if family == IPv4 { 4 } else { 16 };
    let key = |number: u128| {
        SetElementAttribute::Key(DataAttribute::Value(number.to_be_bytes()[16 - len..].into()))
    };
    let ends = |(first, last): (u128, u128)| {
        let is_open_ended = last.trailing_ones() as usize >= 8 * len;
        let end = || vec![key(last + 1), SetElementAttribute::Flags(SetElementFlags::IntervalEnd)];
        [vec![key(first)]].into_iter().chain((!is_open_ended).then(end))
    };
    spans.into_iter().flat_map(ends).collect()
}

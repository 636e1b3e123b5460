//! Speaks nftables' netlink: the steps that rules are made of, and transactions.

use std::{io, net::IpAddr};

use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily as Family,
    nftables::{
        Bitwise, ChainAttribute, ChainMessage, Cmp, DataAttribute, ExpressionAttribute,
        Expressions, Hook, Immediate, InetHookNumber, ListAttribute, Lookup, Meta, MetaKey,
        NfTablesMessage, Operator, Payload,
        Register::{self, Reg1},
        RuleAttribute, RuleMessage, Verdict, VerdictAttribute,
    },
    none::ControlMessage,
};
use nix::{
    libc,
    sys::socket::{setsockopt, sockopt::SndBufForce},
};
use rtnetlink::{
    packet_core::{DefaultNla, NLM_F_ACK, NLM_F_APPEND, NLM_F_CREATE},
    sys::{Socket, protocols::NETLINK_NETFILTER},
};

use super::batch;

pub const TABLE: &str = "penstock";

/// One that is on a hook.
pub struct Chain {
    pub name: &'static str,
    pub kind: &'static str,
    pub hook: InetHookNumber,
    pub priority: i32,
}

impl Chain {
    pub fn create(self) -> NfTablesMessage {
        let hook =
            vec![Hook::Number(self.hook.into()), Hook::Priority(self.priority.cast_unsigned())];
        chain(self.name, [ChainAttribute::Type(self.kind.into()), ChainAttribute::Hook(hook)])
    }
}

pub fn chain(name: &str, more: impl IntoIterator<Item = ChainAttribute>) -> NfTablesMessage {
    let mut attributes =
        vec![ChainAttribute::Table(TABLE.into()), ChainAttribute::Name(name.into())];
    attributes.extend(more);
    NfTablesMessage::NewChain(ChainMessage { attributes })
}

pub fn rule_location(chain: &str) -> Vec<RuleAttribute> {
    vec![RuleAttribute::Table(TABLE.into()), RuleAttribute::Chain(chain.into())]
}

pub fn rule(chain: &str, steps: impl IntoIterator<Item = Expressions>) -> NfTablesMessage {
    let steps = steps.into_iter().map(ListAttribute::<ExpressionAttribute>::from).collect();
    let mut attributes = rule_location(chain);
    attributes.push(RuleAttribute::Expressions(steps));
    NfTablesMessage::NewRule(RuleMessage { attributes })
}

// Every step loads one and the same register, or uses it. Only `socket` goes on into the next.

pub fn meta(key: MetaKey) -> Expressions {
    Expressions::Meta(vec![Meta::Key(key), Meta::DestinationRegister(Reg1)])
}

pub fn source(family: Family) -> Expressions {
    let (offset, len) = if family == Family::IPv4 { (12, 4) } else { (8, 16) };
    payload(Reg1, libc::NFT_PAYLOAD_NETWORK_HEADER, offset, len)
}

pub fn destination(family: Family) -> Expressions {
    let (offset, len) = if family == Family::IPv4 { (16, 4) } else { (24, 16) };
    payload(Reg1, libc::NFT_PAYLOAD_NETWORK_HEADER, offset, len)
}

pub fn destination_port() -> Expressions {
    payload(Reg1, libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2)
}

/// An address, the protocol and a port, each padded to four bytes: those of the source, or else of
/// the destination.
pub fn socket(family: Family, of_source: bool) -> [Expressions; 3] {
    let [protocol, port] = match family {
        Family::IPv4 => [Register::Reg32_01, Register::Reg32_02],
        _ => [Register::Reg32_04, Register::Reg32_05],
    };
    [
        if of_source { source(family) } else { destination(family) },
        Expressions::Meta(vec![Meta::Key(MetaKey::L4Proto), Meta::DestinationRegister(protocol)]),
        payload(port, libc::NFT_PAYLOAD_TRANSPORT_HEADER, if of_source { 0 } else { 2 }, 2),
    ]
}

fn payload(register: Register, header: i32, offset: u32, len: u32) -> Expressions {
    Expressions::Payload(vec![
        Payload::DestinationRegister(register),
        Payload::Base(header as u32),
        Payload::Offset(offset),
        Payload::Len(len),
    ])
}

/// The bits that conntrack keeps of a flow.
pub fn flow_status() -> Expressions {
    const REGISTER: u16 = 1;
    const KEY: u16 = 2;

    other("ct", &[(REGISTER, libc::NFT_REG_1), (KEY, libc::NFT_CT_STATUS)])
}

pub fn is_not_in(set: &str) -> Expressions {
    let inverted = Lookup::Flags(libc::NFT_LOOKUP_F_INV as u32);
    Expressions::Lookup(vec![Lookup::Set(set.into()), Lookup::SourceRegister(Reg1), inverted])
}

/// Does what a map of verdicts says.
pub fn follow(map: &str) -> Expressions {
    let verdict = Lookup::DestinationRegister(Register::Verdict);
    Expressions::Lookup(vec![Lookup::Set(map.into()), Lookup::SourceRegister(Reg1), verdict])
}

pub fn count() -> Expressions {
    other("counter", &[])
}

/// `code` is one of netfilter's own, such as `NF_DROP`.
pub fn verdict(code: i32) -> Expressions {
    let code = VerdictAttribute::Code(Verdict::Other(code.cast_unsigned()));
    immediate(Register::Verdict, DataAttribute::Verdict(vec![code]))
}

pub fn constant(value: Vec<u8>) -> Expressions {
    immediate(Reg1, DataAttribute::Value(value))
}

fn immediate(register: Register, data: DataAttribute) -> Expressions {
    Expressions::Immediate(vec![Immediate::DestinationRegister(register), Immediate::Data(data)])
}

pub fn mask(bits: u32) -> Expressions {
    Expressions::Bitwise(vec![
        Bitwise::SourceRegister(Reg1),
        Bitwise::DestinationRegister(Reg1),
        Bitwise::Length(4),
        Bitwise::Mask(DataAttribute::Value(bits.to_ne_bytes().into())),
        Bitwise::Xor(DataAttribute::Value(vec![0; 4])),
    ])
}

pub fn equals(value: impl Into<Vec<u8>>) -> Expressions {
    Expressions::Cmp(vec![
        Cmp::SourceRegister(Reg1),
        Cmp::Op(Operator::Equal),
        Cmp::Data(DataAttribute::Value(value.into())),
    ])
}

pub fn masquerade() -> Expressions {
    other("masq", &[])
}

/// Makes the loaded address the source or the destination, as `kind` says.
pub fn translate(kind: i32, family: Family) -> Expressions {
    const TYPE: u16 = 1;
    const FAMILY: u16 = 2;
    const ADDRESS: u16 = 3;

    other("nat", &[(TYPE, kind), (FAMILY, u8::from(family).into()), (ADDRESS, libc::NFT_REG_1)])
}

fn other(name: &str, attributes: &[(u16, i32)]) -> Expressions {
    let attribute = |&(kind, value): &(u16, i32)| DefaultNla::new(kind, value.to_be_bytes().into());
    Expressions::Other {
        expression_type: name.into(),
        attributes: attributes.iter().map(attribute).collect(),
    }
}

pub fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(v4) => v4.octets().into(),
        IpAddr::V6(v6) => v6.octets().into(),
    }
}

/// Whether the kernel has what `request` asks for. Where it has no nftables, it has not.
pub fn has(family: Family, request: NfTablesMessage) -> bool {
    exchange([(message(family, request), NLM_F_ACK)]).is_ok()
}

fn message(family: Family, body: impl Into<NetfilterMessageInner>) -> NetfilterMessage {
    NetfilterMessage::new(NetfilterHeader::new(family, 0, libc::NFNL_SUBSYS_NFTABLES as u16), body)
}

/// Makes all of the changes, or none.
pub fn commit(family: Family, changes: Vec<NfTablesMessage>) -> io::Result<()> {
    let changes = changes.into_iter().map(|change| {
        let creates = !matches!(change, NfTablesMessage::DeleteTable(_));
        (message(family, change), if creates { NLM_F_CREATE | NLM_F_APPEND } else { 0 })
    });
    let [begin, end] = [ControlMessage::BatchBegin, ControlMessage::BatchEnd]
        .map(|mark| (message(Family::Unspec, mark), 0));
    exchange([begin].into_iter().chain(changes).chain([end]))
}

/// Each request comes with its flags.
fn exchange(requests: impl IntoIterator<Item = (NetfilterMessage, u16)>) -> io::Result<()> {
    let (socket, mut bytes) = (Socket::new(NETLINK_NETFILTER)?, Vec::new());
    requests.into_iter().for_each(|(it, flags)| batch::append(&mut bytes, it.into(), flags, 0));
    // A transaction must fit in the buffer. If it may not grow, sending tells whether it had to.
    let _ = setsockopt(&socket, SndBufForce, &bytes.len());
    let refusals = batch::exchange(&socket, &bytes)?;
    refusals.first().map_or(Ok(()), |&(_, code)| Err(io::Error::from_raw_os_error(code)))
}

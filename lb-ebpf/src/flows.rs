//! The life of a flow's two records: opened, answered, promoted, ended.
//!
//! Look-ups try the half-open table first. Promotion fills the established table before it empties
//! the other, so a packet on another processor cannot miss the flow in both.

use lb_common::{
    Flag,
    maps::{Backend, BackendId, BackendKey, BackendState, Frontend, FrontendKey},
    net::{Addr, Endpoint, Port, mark::Nat, proxy::Version, time::Timestamp},
    pinned::{
        counters::{Event, Reason},
        flow::{Detour, FlowEntry, Origin, Phase, Tuple},
    },
};

use crate::{
    kernel::{
        self,
        maps::{
            self, Memo,
            Records::{self, Established, HalfOpen},
        },
        subprogram::subprogram,
    },
    packet::{Form, Packet, TcpHeader},
};

subprogram!(find_port(request: &Tuple, frontend: &Frontend, backend: &Backend, origin: Origin, port: &mut Port));
subprogram!(record(packet: &Packet, frontend: &Frontend, backend: &Backend, origin: Origin, port: Port));
subprogram!(stays(request: &Tuple, record: &FlowEntry));
subprogram!(pub stays_away(request: &Tuple, detour: &Detour));
subprogram!(pub own_backend(request: &Tuple, backend: &Endpoint, must_serve: bool) -> Result<BackendId, Reason>);
subprogram!(pub is_carried(request: &Tuple));
subprogram!(establish_reply(key: &Tuple, request: &FlowEntry));
subprogram!(settle_half_open(request: &FlowEntry));
subprogram!(answers_handshake(reply: &mut FlowEntry, packet: &Packet));
subprogram!(is_straggler(record: &FlowEntry, packet: &Packet));
subprogram!(track_ending(record: &mut FlowEntry, packet: &Packet));
subprogram!(remember(packet: &Packet, home: &Addr, backend: &Endpoint));
subprogram!(end(table: Records, key: &Tuple, record: &FlowEntry));

type Held = &'static mut FlowEntry;

/// How many client ports a flow tries before it gives up.
const PORT_ATTEMPTS: u32 = 4;
/// How far beyond the backend's last acknowledgement a client's reset is believed.
const RESET_WINDOW: u32 = 1 << 20;
/// How far from it a segment still counts as one of a connection that has ended.
const STRAGGLER_WINDOW: u32 = 1 << 24;

/// The backend `backend` of the frontend that `request` is addressed to.
#[inline(always)]
pub fn member(request: &Tuple, backend: &Endpoint) -> Option<&'static BackendState> {
    let frontend = FrontendKey::new(request.protocol, &request.destination());
    maps::member(&BackendKey { frontend, backend: *backend })
}

/// Whether `backend` has served without a break since a UDP flow was last `seen`.
#[inline(always)]
pub fn has_served_since(request: &Tuple, backend: &Endpoint, seen: Timestamp) -> bool {
    member(request, backend).is_some_and(|member| member.serving.is_set() && member.since <= seen)
}

/// Whether a UDP flow stays with the backend that it has.
#[inline(always)]
fn stays(request: &Tuple, record: &FlowEntry) -> bool {
    has_served_since(request, &record.to.destination(), record.seen)
}

/// The same, for one that this node tunnels.
#[inline(always)]
fn stays_away(request: &Tuple, detour: &Detour) -> bool {
    has_served_since(request, &detour.backend, detour.seen)
}

#[inline(always)]
fn own_backend(request: &Tuple, backend: &Endpoint, must_serve: bool) -> Result<BackendId, Reason> {
    let fits = |member: &&BackendState| {
        !member.place.is_on_a_peer() && (member.serving.is_set() || !must_serve)
    };
    member(request, backend).filter(fits).map(|member| member.id).ok_or(Reason::NoBackend)
}

/// Records a new flow as half-open.
#[inline(always)]
pub fn open(
    packet: &Packet,
    frontend: &Frontend,
    backend: &Backend,
    origin: Origin,
) -> Option<Held> {
    let key = &packet.tuple;
    let mut port = key.src_port;
    if let Some(earlier) = HalfOpen.get(key) {
        let repeated = earlier.syn == packet.seq
            && (frontend.keeps_destination.is_set()
                || earlier.to.destination() == backend.endpoint);
        // An established flow is here while the other table is full. A stray SYN must not end it.
        let live = earlier.phase == Phase::ESTABLISHED && !earlier.has_ended();
        if earlier.phase == Phase::CLASHED {
            port = other_port();
        } else if repeated || live {
            return Some(earlier);
        }
        end::call(HalfOpen, key, earlier);
    }
    // Delivered to a VIP, a packet could be caught and delivered again without end.
    if maps::is_wholly_ours(&backend.endpoint.addr)
        || !find_port::call(key, frontend, backend, origin, &mut port)
    {
        return None;
    }
    let record =
        record::call(packet, frontend, backend, origin, port).then(|| HalfOpen.get(key))??;
    // Its requests name a VIP after translation too, and need the same care.
    if is_at_a_vip(backend) {
        record.keeps_destination = Flag::YES;
    }
    Some(record)
}

/// As a backend on the host's network is, once its node's address is one.
#[inline(always)]
pub fn is_at_a_vip(backend: &Backend) -> bool {
    maps::vip(&backend.endpoint.addr).is_some()
}

/// Whether a request is one of a pod's that this node has translated already.
#[inline(always)]
fn is_carried(request: &Tuple) -> bool {
    find(&request.reversed()).is_some_and(|reply| reply.origin == Origin::POD)
}

#[inline(always)]
fn other_port() -> Port {
    maps::count_event(Event::PortChanged);
    Port::new(0x8000 | kernel::random() as u16)
}

#[inline(always)]
fn record(
    packet: &Packet,
    frontend: &Frontend,
    backend: &Backend,
    origin: Origin,
    port: Port,
) -> bool {
    let (key, Frontend { keeps_destination, proxy: header, .. }) = (&packet.tuple, *frontend);
    let (seen, nat) = (kernel::now(), backend.nat);
    let mut record =
        FlowEntry { seen, origin, header, nat, keeps_destination, ..FlowEntry::default() };
    (record.syn, record.ack) = (packet.seq, packet.seq.wrapping_add(1));
    record.to = key.reversed();
    let mut slot = reply_key(key, frontend, backend, origin, port);
    if !HalfOpen.put_new(&slot, &record) {
        return false;
    }
    (record.to, slot) = (slot.reversed(), *key);
    maps::count_event(Event::Opened);
    HalfOpen.put(&slot, &record)
}

#[inline(always)]
fn reply_key(
    request: &Tuple,
    frontend: &Frontend,
    backend: &Backend,
    origin: Origin,
    port: Port,
) -> Tuple {
    let keeps_source = origin.keeps_source() && backend.nat != Nat::VIP;
    let source = if keeps_source { &request.src } else { &request.dst };
    let (target, target_port) = if frontend.keeps_destination.is_set() {
        (&request.dst, request.dst_port)
    } else {
        (&backend.endpoint.addr, backend.endpoint.port)
    };
    let (from, to) = (Endpoint::new(*source, port), Endpoint::new(*target, target_port));
    Tuple::request(request.protocol, from, to).reversed()
}

/// Changes the client's `port` if it would make two flows look alike after translation.
#[inline(always)]
fn find_port(
    request: &Tuple,
    frontend: &Frontend,
    backend: &Backend,
    origin: Origin,
    port: &mut Port,
) -> bool {
    let mut key = reply_key(request, frontend, backend, origin, *port);
    for _ in 0..PORT_ATTEMPTS {
        let is_free = |table: Records| table.get(&key).is_none_or(|reply| reply.answers(request));
        if is_free(Established) && is_free(HalfOpen) {
            // This same flow's, if its request record was evicted.
            if HalfOpen.get(&key).is_some() {
                HalfOpen.remove(&key);
            }
            *port = key.dst_port;
            return true;
        }
        key.dst_port = other_port();
    }
    false
}

/// The record of the flow that a client's packet belongs to. Not for a SYN, which opens a flow.
#[inline(always)]
pub fn claim_request(packet: &Packet) -> Option<Held> {
    let key = &packet.tuple;
    if packet.form == Form::Error {
        return find(key);
    }
    let half_open = HalfOpen.get(key).filter(|record| continues_handshake(record, packet));
    let pending = half_open.is_some();
    let record = half_open.or_else(|| Established.get(key))?;
    if packet.is_udp() && !stays::call(key, record) {
        forget(key);
        return None;
    }
    if record.has_ended() && !is_straggler::call(record, packet) {
        return None;
    }
    if pending && !packet.has(TcpHeader::RST) && packet.form != Form::LaterFragment {
        return promote(key, record).or(Some(record));
    }
    Some(record)
}

/// Whether a segment belongs to the connection that ended, and not to a later one from the same
/// port, which another node holds.
#[inline(always)]
fn is_straggler(record: &FlowEntry, packet: &Packet) -> bool {
    if packet.is_sctp() {
        return packet.ack == record.ack;
    }
    let distance = |reply: Held| (packet.seq.wrapping_sub(reply.ack) as i32).unsigned_abs();
    twin(record).is_some_and(|reply| distance(reply) < STRAGGLER_WINDOW)
}

/// Only a client that has seen the SYN-ACK can go on, so a forged source never fills the
/// established table.
#[inline(always)]
fn continues_handshake(record: &FlowEntry, packet: &Packet) -> bool {
    if packet.is_udp() || record.phase == Phase::ESTABLISHED {
        true
    } else if packet.has(TcpHeader::RST) {
        packet.seq == record.syn.wrapping_add(1)
    } else {
        record.phase == Phase::ANSWERED && packet.has(TcpHeader::ACK) && packet.ack == record.ack
    }
}

/// Moves a flow to the established table. While that is full, the flow lives on where it is.
#[inline(always)]
fn promote(key: &Tuple, request: &mut FlowEntry) -> Option<Held> {
    request.phase = Phase::ESTABLISHED;
    if let Some(old) = Established.get(key)
        && (old.syn != request.syn || old.to != request.to)
    {
        end::call(Established, key, old);
    }
    if establish_reply::call(key, request) && Established.put(key, request) {
        end::call(HalfOpen, key, request);
        maps::count_event(Event::Established);
        return Established.get(key);
    }
    end::call(Established, key, request);
    settle_half_open::call(request);
    maps::count_event(Event::TableFull);
    None
}

#[inline(always)]
fn settle_half_open(request: &FlowEntry) {
    if let Some(reply) = HalfOpen.get(&request.to.reversed()) {
        reply.phase = Phase::ESTABLISHED;
    }
}

#[inline(always)]
fn establish_reply(key: &Tuple, request: &FlowEntry) -> bool {
    let reply = FlowEntry { to: key.reversed(), ack: request.syn.wrapping_add(1), ..*request };
    Established.put(&request.to.reversed(), &reply)
}

/// The record of the flow that a backend's packet belongs to.
#[inline(always)]
pub fn claim_reply(packet: &Packet) -> Option<Held> {
    let key = &packet.tuple;
    if let Some(record) = HalfOpen.get(key)
        && (packet.is_udp()
            || packet.form == Form::Error
            || answers_handshake::call(record, packet))
    {
        // An earlier connection's record would pass the client's segments with no header before them.
        if record.header != Version::NONE
            && packet.is_syn_ack()
            && let Some(old) = Established.get(key)
        {
            end::call(Established, key, old);
        }
        return Some(record);
    }
    let record = Established.get(key)?;
    if packet.is_syn_ack() && !record.syn_is_acknowledged_by(packet.ack) {
        end::call(Established, key, record);
        return None;
    }
    Some(record)
}

#[inline(always)]
fn answers_handshake(reply: &mut FlowEntry, packet: &Packet) -> bool {
    let answers = packet.has(TcpHeader::ACK) && reply.syn_is_acknowledged_by(packet.ack);
    if packet.is_syn_ack() && !answers {
        // The client has connected to the backend directly, from the same port.
        end::call(HalfOpen, &packet.tuple, reply);
        return false;
    }
    let Some(request) = HalfOpen.get(&reply.to.reversed()) else {
        return reply.phase != Phase::OPENING || answers;
    };
    if reply.phase != Phase::OPENING {
        if packet.is_tcp() && packet.payload_len() > 0 {
            // With Fast Open, the client's first acknowledgement may already cover this.
            request.phase = Phase::ESTABLISHED;
        }
    } else if packet.is_syn_ack() {
        (reply.phase, request.phase) = (Phase::ANSWERED, Phase::ANSWERED);
    } else if !(answers && packet.has(TcpHeader::RST)) {
        request.phase = Phase::CLASHED;
        return false;
    }
    if packet.is_syn_ack() {
        // A backend that uses SYN cookies may answer a repeated SYN with another number.
        request.ack = packet.seq.wrapping_add(1);
    }
    true
}

/// A record with this key, whether or not it would claim the packet.
#[inline(always)]
pub fn find(key: &Tuple) -> Option<Held> {
    HalfOpen.get(key).or_else(|| Established.get(key))
}

/// Notes a packet that is about to be translated, for the agent's sweep.
#[inline(always)]
pub fn track(record: &mut FlowEntry, packet: &Packet) {
    // A repeated SYN gives the backend no more time.
    if record.phase != Phase::OPENING || packet.is_udp() {
        record.seen = kernel::now();
    }
    let is_expected = !packet.is_reply() && record.phase != Phase::ESTABLISHED;
    if packet.is_tcp() && packet.has(TcpHeader::ACK) && !is_expected {
        record.ack = packet.ack;
    }
    if packet.has(TcpHeader::FIN | TcpHeader::RST) {
        track_ending::call(record, packet);
    } else {
        // The other end did not accept the reset, if there was one.
        record.reset = Flag::NO;
    }
}

#[inline(always)]
pub fn twin(record: &FlowEntry) -> Option<Held> {
    let key = record.to.reversed();
    let established = if record.phase == Phase::ESTABLISHED { Established.get(&key) } else { None };
    established.or_else(|| HalfOpen.get(&key))
}

#[inline(always)]
fn track_ending(record: &mut FlowEntry, packet: &Packet) {
    let Some(twin) = twin(record) else { return };
    if packet.has(TcpHeader::RST) {
        // The backend ignores a reset far off its window, and so the connection must outlive one.
        let is_believed = if packet.is_sctp() {
            packet.ack == record.ack || packet.ack == twin.ack
        } else {
            packet.seq.wrapping_sub(twin.ack) < RESET_WINDOW
        };
        if packet.is_reply() || is_believed {
            (record.reset, twin.reset) = (Flag::YES, Flag::YES);
        }
    } else if packet.is_reply() {
        (record.backend_fin, twin.backend_fin) = (Flag::YES, Flag::YES);
    } else {
        (record.client_fin, twin.client_fin) = (Flag::YES, Flag::YES);
    }
}

/// Remembers that the node at `home` holds a packet's flow, and that this one does not.
#[inline(always)]
pub fn detour(packet: &Packet, home: &Addr, backend: &Endpoint) {
    forget(&packet.tuple);
    remember::call(packet, home, backend);
}

#[inline(always)]
fn remember(packet: &Packet, home: &Addr, backend: &Endpoint) {
    let detour = Detour { home: *home, backend: *backend, unused: 0, seen: kernel::now() };
    let key = packet.tuple;
    detour.remember(&key);
}

/// Removes whatever this node holds of a flow.
#[inline(always)]
pub fn forget(key: &Tuple) {
    if let Some(record) = HalfOpen.get(key) {
        end::call(HalfOpen, key, record);
    }
    if let Some(record) = Established.get(key) {
        end::call(Established, key, record);
    }
}

#[inline(always)]
fn end(table: Records, key: &Tuple, record: &FlowEntry) {
    let twin = record.to.reversed();
    if table.get(&twin).is_some_and(|other| other.answers(key)) {
        table.remove(&twin);
    }
    let key = *key;
    table.remove(&key);
}

//! Tracks the flows that this node translates: created, answered, established, ended.
//!
//! A flow has two entries, one for each direction, and each holds the tuple that its packets are
//! rewritten to. They start in the half-open table, and move to the established one when the
//! handshake completes. Look-ups try the half-open table first. A move fills the established table
//! before it empties the other, so a packet on another CPU cannot miss the flow in both.

pub mod backends;
pub mod scheduler;

use lb_common::pinned::flow::Phase;

use crate::{
    packet::{Form, Packet},
    sys::{
        FlowTable::{self, Established, HalfOpen},
        prelude::*,
    },
};

subprogram!(find_port(request: &Tuple, frontend: &Frontend, backend: &Backend, origin: Origin, port: &mut Port) -> bool);
subprogram!(insert_entries(packet: &Packet, frontend: &Frontend, backend: &Backend, origin: Origin, port: Port) -> bool);
subprogram!(keeps_backend(request: &Tuple, entry: &FlowEntry) -> bool);
subprogram!(pub detour_keeps_backend(request: &Tuple, detour: &Detour) -> bool);
subprogram!(establish_reply(key: &Tuple, request: &FlowEntry) -> bool);
subprogram!(establish_in_place(request: &FlowEntry));
subprogram!(answers_handshake(reply: &mut FlowEntry, packet: &Packet) -> bool);
subprogram!(is_straggler(entry: &FlowEntry, packet: &Packet) -> bool);
subprogram!(track_close(entry: &mut FlowEntry, packet: &Packet));
subprogram!(insert_detour(packet: &Packet, node: &Addr, backend: &Endpoint));
subprogram!(remove_entries(table: FlowTable, key: &Tuple, entry: &FlowEntry));

type EntryRef = &'static mut FlowEntry;

/// How many client ports a flow tries before it gives up.
const PORT_ATTEMPTS: u32 = 4;
/// How far beyond the backend's last acknowledgement a client's reset is believed.
const RESET_WINDOW: u32 = 1 << 20;
/// How far from that acknowledgement a segment still counts as one of a connection that has ended.
const STRAGGLER_WINDOW: u32 = 1 << 24;

/// What the forwarding decision runs for: a real [`Frame`], or the dry run of `penstock explain`.
pub trait RunMode: Copy {
    /// A dry run reads the same maps, but changes none.
    const IS_DRY: bool = false;

    /// Tells a dry run what the decision goes by, if that is not a table.
    #[inline(always)]
    fn note(self, _: Basis) {}
}

impl<F: Frame> RunMode for F {}

/// Whether a UDP flow stays with the backend that it has.
#[inline(always)]
fn keeps_backend(request: &Tuple, entry: &FlowEntry) -> bool {
    backends::has_served_since(request, &entry.to.destination(), entry.seen)
}

/// The same, for a flow that this node encapsulates.
#[inline(always)]
fn detour_keeps_backend(request: &Tuple, detour: &Detour) -> bool {
    backends::has_served_since(request, &detour.backend, detour.seen)
}

/// Creates a new flow's entries in the half-open table, and returns the request's.
#[inline(always)]
pub fn create(
    packet: &Packet,
    frontend: &Frontend,
    backend: &Backend,
    origin: Origin,
) -> Option<EntryRef> {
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
        remove_entries::call(HalfOpen, key, earlier);
    }
    // Delivered to a VIP, a packet could be caught and delivered again without end.
    if maps::is_dedicated_vip(&backend.endpoint.addr)
        || !find_port::call(key, frontend, backend, origin, &mut port)
        || !insert_entries::call(packet, frontend, backend, origin, port)
    {
        return None;
    }
    let entry = HalfOpen.get(key)?;
    // The flow's requests name a VIP after DNAT too, and need the same care as a kept destination.
    if backends::is_at_a_vip(backend) {
        entry.keeps_destination = Flag::YES;
    }
    Some(entry)
}

#[inline(always)]
fn other_port() -> Port {
    maps::count_event(Event::PortChanged);
    Port::new(0x8000 | sys::random() as u16)
}

#[inline(always)]
fn insert_entries(
    packet: &Packet,
    frontend: &Frontend,
    backend: &Backend,
    origin: Origin,
    port: Port,
) -> bool {
    let (key, Frontend { keeps_destination, proxy: header, .. }) = (&packet.tuple, *frontend);
    let (seen, nat) = (sys::now(), backend.nat);
    let mut entry =
        FlowEntry { seen, origin, header, nat, keeps_destination, ..FlowEntry::default() };
    (entry.syn, entry.ack) = (packet.seq, packet.seq.wrapping_add(1));
    entry.to = key.reversed();
    let mut slot = reply_key(key, frontend, backend, origin, port);
    if !HalfOpen.put_new(&slot, &entry) {
        return false;
    }
    (entry.to, slot) = (slot.reversed(), *key);
    maps::count_event(Event::Opened);
    HalfOpen.put(&slot, &entry)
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
        let is_free =
            |table: FlowTable| table.get(&key).is_none_or(|reply| reply.is_reverse_of(request));
        if is_free(Established) && is_free(HalfOpen) {
            // This very flow has left its reverse entry behind, if the other one was evicted.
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

/// The entry of the flow that a client's packet belongs to. Not for a SYN, which opens a flow.
#[inline(always)]
pub fn match_request<R: RunMode>(_: R, packet: &Packet) -> Option<EntryRef> {
    let key = &packet.tuple;
    if packet.form == Form::IcmpError {
        return find(key);
    }
    // A dry run's packet has no sequence numbers, and stands for one that has the right ones.
    let half_open = HalfOpen.get(key).filter(|it| R::IS_DRY || continues_handshake(it, packet));
    let is_half_open = half_open.is_some();
    let entry = half_open.or_else(|| Established.get(key))?;
    if packet.is_udp() && !keeps_backend::call(key, entry) {
        if !R::IS_DRY {
            delete(key);
        }
        return None;
    }
    if R::IS_DRY {
        return Some(entry);
    }
    if entry.has_ended() && !is_straggler::call(entry, packet) {
        return None;
    }
    if is_half_open && !packet.has(TcpHeader::RST) && packet.form != Form::LaterFragment {
        return establish(key, entry).or(Some(entry));
    }
    Some(entry)
}

/// Whether a segment belongs to the connection that ended, and not to a later one from the same
/// port, which another node holds.
#[inline(always)]
fn is_straggler(entry: &FlowEntry, packet: &Packet) -> bool {
    if packet.is_sctp() {
        return packet.ack == entry.ack;
    }
    let distance = |reply: EntryRef| (packet.seq.wrapping_sub(reply.ack) as i32).unsigned_abs();
    reverse_entry(entry).is_some_and(|reply| distance(reply) < STRAGGLER_WINDOW)
}

/// Only a client that has seen the SYN-ACK can go on, so a forged source never fills the
/// established table.
#[inline(always)]
fn continues_handshake(entry: &FlowEntry, packet: &Packet) -> bool {
    if packet.is_udp() || entry.phase == Phase::ESTABLISHED {
        true
    } else if packet.has(TcpHeader::RST) {
        packet.seq == entry.syn.wrapping_add(1)
    } else {
        entry.phase == Phase::ANSWERED && packet.has(TcpHeader::ACK) && packet.ack == entry.ack
    }
}

/// Moves a flow to the established table. While that is full, the flow lives on where it is.
#[inline(always)]
fn establish(key: &Tuple, request: &mut FlowEntry) -> Option<EntryRef> {
    request.phase = Phase::ESTABLISHED;
    if let Some(old) = Established.get(key)
        && (old.syn != request.syn || old.to != request.to)
    {
        remove_entries::call(Established, key, old);
    }
    if establish_reply::call(key, request) && Established.put(key, request) {
        remove_entries::call(HalfOpen, key, request);
        maps::count_event(Event::Established);
        return Established.get(key);
    }
    remove_entries::call(Established, key, request);
    establish_in_place::call(request);
    maps::count_event(Event::TableFull);
    None
}

#[inline(always)]
fn establish_in_place(request: &FlowEntry) {
    if let Some(reply) = HalfOpen.get(&request.to.reversed()) {
        reply.phase = Phase::ESTABLISHED;
    }
}

#[inline(always)]
fn establish_reply(key: &Tuple, request: &FlowEntry) -> bool {
    let reply = FlowEntry { to: key.reversed(), ack: request.syn.wrapping_add(1), ..*request };
    Established.put(&request.to.reversed(), &reply)
}

/// The entry of the flow that a backend's packet belongs to.
#[inline(always)]
pub fn match_reply(packet: &Packet) -> Option<EntryRef> {
    if !packet.has_ports() || packet.defect.is_some() {
        return None;
    }
    let key = &packet.tuple;
    if let Some(entry) = HalfOpen.get(key)
        && (packet.is_udp()
            || packet.form == Form::IcmpError
            || answers_handshake::call(entry, packet))
    {
        // An earlier connection's entry would pass the client's data with no PROXY header first.
        if entry.header != Version::NONE
            && packet.is_syn_ack()
            && let Some(old) = Established.get(key)
        {
            remove_entries::call(Established, key, old);
        }
        return Some(entry);
    }
    let entry = Established.get(key)?;
    if packet.is_syn_ack() && !entry.syn_is_acknowledged_by(packet.ack) {
        remove_entries::call(Established, key, entry);
        return None;
    }
    Some(entry)
}

#[inline(always)]
fn answers_handshake(reply: &mut FlowEntry, packet: &Packet) -> bool {
    let answers = packet.has(TcpHeader::ACK) && reply.syn_is_acknowledged_by(packet.ack);
    if packet.is_syn_ack() && !answers {
        // The client has connected to the backend directly, from the same port.
        remove_entries::call(HalfOpen, &packet.tuple, reply);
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

/// The entry with this key, whatever state its flow is in.
#[inline(always)]
pub fn find(key: &Tuple) -> Option<EntryRef> {
    HalfOpen.get(key).or_else(|| Established.get(key))
}

/// Whether this node has a flow entry or a detour for a request.
#[inline(always)]
pub fn is_tracked(request: &Tuple) -> bool {
    find(request).is_some() || Detour::lookup(request).is_some()
}

/// Where the client is, if `request` is the tuple that this node has rewritten its requests to.
#[inline(always)]
pub fn translated_for(request: &Tuple) -> Option<Origin> {
    find(&request.reversed()).map(|reply| reply.origin)
}

/// Updates an entry by a packet that is about to be translated. The agent's flow GC reads that.
#[inline(always)]
pub fn update(entry: &mut FlowEntry, packet: &Packet) {
    // A repeated SYN gives the backend no more time.
    if entry.phase != Phase::OPENING || packet.is_udp() {
        entry.seen = sys::now();
    }
    let is_expected = !packet.is_reply() && entry.phase != Phase::ESTABLISHED;
    if packet.is_tcp() && packet.has(TcpHeader::ACK) && !is_expected {
        entry.ack = packet.ack;
    }
    if packet.has(TcpHeader::FIN | TcpHeader::RST) {
        track_close::call(entry, packet);
    } else {
        // The other end did not accept the reset, if there was one.
        entry.reset = Flag::NO;
    }
}

#[inline(always)]
fn track_close(entry: &mut FlowEntry, packet: &Packet) {
    let Some(reverse) = reverse_entry(entry) else { return };
    if packet.has(TcpHeader::RST) {
        // The backend ignores a reset far off its window, and so the connection must outlive one.
        let is_believed = if packet.is_sctp() {
            packet.ack == entry.ack || packet.ack == reverse.ack
        } else {
            packet.seq.wrapping_sub(reverse.ack) < RESET_WINDOW
        };
        if packet.is_reply() || is_believed {
            (entry.reset, reverse.reset) = (Flag::YES, Flag::YES);
        }
    } else if packet.is_reply() {
        (entry.backend_fin, reverse.backend_fin) = (Flag::YES, Flag::YES);
    } else {
        (entry.client_fin, reverse.client_fin) = (Flag::YES, Flag::YES);
    }
}

/// Stores that another `node` holds a packet's flow, and that this one does not.
#[inline(always)]
pub fn create_detour(packet: &Packet, node: &Addr, backend: &Endpoint) {
    delete(&packet.tuple);
    insert_detour::call(packet, node, backend);
}

#[inline(always)]
fn insert_detour(packet: &Packet, node: &Addr, backend: &Endpoint) {
    Detour { node: *node, backend: *backend, unused: 0, seen: sys::now() }
        .insert(&{ packet.tuple });
}

/// Removes a flow's entries from both tables.
#[inline(always)]
pub fn delete(key: &Tuple) {
    if let Some(entry) = HalfOpen.get(key) {
        remove_entries::call(HalfOpen, key, entry);
    }
    if let Some(entry) = Established.get(key) {
        remove_entries::call(Established, key, entry);
    }
}

/// Removes an entry, and its reverse entry unless that has become another flow's.
#[inline(always)]
fn remove_entries(table: FlowTable, key: &Tuple, entry: &FlowEntry) {
    let reverse = entry.to.reversed();
    if table.get(&reverse).is_some_and(|other| other.is_reverse_of(key)) {
        table.remove(&reverse);
    }
    table.remove(&{ *key });
}

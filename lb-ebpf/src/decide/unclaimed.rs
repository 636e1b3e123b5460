//! Packets that leave from a frontend's address and port, though no flow's record claims them.
//!
//! At this node's own address, the kernel may have masqueraded a pod's flow to that very port. Such
//! a flow is remembered, so that its answers reach the kernel rather than the Service. Any other
//! packet speaks for the Service, and only to the clients that it admits.

use lb_common::{
    config::Frontend,
    counters::Reason,
    flow::{Detour, Side, Tuple},
};

use crate::{
    act::{Outcome, Verdict},
    flows,
    kernel::{
        self, Tc,
        maps::{self, Memo},
        subprogram::subprogram,
    },
    packet::{Form, Packet, TcpHeader},
};

subprogram!(judge(tc, packet: &Packet) -> Outcome);
subprogram!(answers_the_host(packet: &Packet));
subprogram!(note(outgoing: &Tuple, is_the_kernels: bool));

/// For a packet that is on its way out of a device.
#[inline(always)]
pub fn admit(frame: Tc, packet: &Packet) -> Result<(), Reason> {
    if maps::may_be_a_vip(&packet.tuple.src) {
        judge::call(frame, packet)?;
    }
    Ok(())
}

/// Whether what looks like a request is the answer to a flow of this host's kernel.
#[inline(always)]
pub fn is_for_the_host(packet: &Packet, frontend: &Frontend) -> bool {
    frontend.is_at_this_node.is_set() && answers_the_host::call(packet)
}

#[inline(always)]
fn judge(frame: Tc, packet: &Packet) -> Outcome {
    const PASS: Outcome = Ok(Verdict::Pass);

    let request = packet.tuple.reversed();
    let Some(frontend) = maps::frontend(&request) else { return PASS };
    if frontend.is_at_this_node.is_set() {
        // A backend on the host sends from that socket too, but neither forwards nor connects. Our
        // own refusals count as forwarded.
        let is_a_refusal = packet.form == Form::Error || packet.has(TcpHeader::RST);
        let is_the_kernels = (frame.is_forwarded() || packet.is_syn())
            && !is_a_refusal
            && flows::find(&request).is_none_or(|record| record.has_ended());
        if note::call(&packet.tuple, is_the_kernels) {
            return PASS;
        }
    }
    if maps::admits(frontend.filter, &request.src) { PASS } else { Err(Reason::SourceRange) }
}

#[inline(always)]
fn answers_the_host(packet: &Packet) -> bool {
    let outgoing = Tuple { side: Side::REPLY, ..packet.tuple.reversed() };
    if packet.is_syn() {
        Detour::forget(&outgoing);
    }
    note::call(&outgoing, false)
}

/// Returns whether it is a flow of the kernel's, and keeps that in mind.
#[inline(always)]
fn note(outgoing: &Tuple, is_the_kernels: bool) -> bool {
    let (key, seen) = (*outgoing, kernel::now());
    if let Some(known) = Detour::recall(&key) {
        known.seen = seen;
        return true;
    }
    if is_the_kernels {
        Detour { seen, ..Detour::default() }.remember(&key);
    }
    is_the_kernels
}

//! The entry points, under the names that the agent loads them by.

use aya_ebpf::{
    macros::{classifier, xdp},
    programs::{TcContext, XdpContext},
};

use super::{
    tc::{Direction, Tc},
    xdp::Xdp,
};
use crate::{act::Verdict, hooks};

#[xdp]
#[inline(always)]
fn penstock_xdp(context: XdpContext) -> u32 {
    Xdp::finish(hooks::uplink_ingress(Xdp::new(&context)))
}

#[classifier]
#[inline(always)]
fn penstock_in(context: TcContext) -> i32 {
    let frame = Tc::new(&context);
    let passes = frame.is_tagged() || hooks::is_settled_by_xdp(frame, frame.ether_type());
    let verdict = if passes { Verdict::Pass } else { hooks::uplink_ingress(frame) };
    frame.finish(Direction::Ingress, hooks::reenter_on_a_bridge(frame, verdict))
}

#[classifier]
#[inline(always)]
fn penstock_out(context: TcContext) -> i32 {
    let frame = Tc::new(&context);
    let verdict = if frame.is_tagged() { Verdict::Pass } else { hooks::uplink_egress(frame) };
    frame.finish(Direction::Egress, verdict)
}

#[classifier]
#[inline(always)]
fn penstock_pod_in(context: TcContext) -> i32 {
    let frame = Tc::new(&context);
    let verdict = if frame.is_tagged() { Verdict::Pass } else { hooks::pod_ingress(frame) };
    frame.finish(Direction::Ingress, verdict)
}

#[classifier]
#[inline(always)]
fn penstock_pod_out(context: TcContext) -> i32 {
    let frame = Tc::new(&context);
    let verdict = if frame.is_tagged() { Verdict::Pass } else { hooks::pod_egress(frame) };
    frame.finish(Direction::Egress, verdict)
}

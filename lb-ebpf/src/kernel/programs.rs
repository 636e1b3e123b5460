//! The entry points, under the names that the agent loads them by.

use aya_ebpf::{
    macros::{classifier, xdp},
    programs::{TcContext, XdpContext},
};

use lb_common::maps::capture::Hook;

use super::{
    tap,
    tc::{Direction, Tc},
    xdp::Xdp,
};
use crate::{act::Verdict, explain, express, hooks, packet::Packet};

/// Runs a hook, with the tap on either side of it.
macro_rules! tapped {
    ($hook:ident, $run:ident($frame:ident, $packet:ident)) => {{
        tap::before($frame, Hook::$hook);
        let verdict = hooks::$run($frame, &mut $packet);
        tap::after($frame, Hook::$hook, verdict);
        verdict
    }};
}

#[xdp(frags)]
#[inline(always)]
fn penstock_xdp(context: XdpContext) -> u32 {
    let frame = Xdp::new(context.ctx);
    Xdp::finish(match express::settle(frame) {
        Some(verdict) => verdict,
        None => {
            let mut packet = Packet::default();
            tapped!(XDP, uplink_ingress(frame, packet))
        }
    })
}

#[classifier]
#[inline(always)]
fn penstock_in(context: TcContext) -> i32 {
    let (frame, mut packet) = (Tc::new(&context), Packet::default());
    let verdict = match hooks::at_tc(frame, &mut packet, Direction::Ingress) {
        Some(verdict) => verdict,
        None if !packet.replayed && hooks::is_settled_by_xdp(frame) => Verdict::Pass,
        None => {
            let verdict = tapped!(UPLINK_IN, uplink_ingress_at_tc(frame, packet));
            hooks::reenter_on_a_bridge(frame, verdict)
        }
    };
    frame.finish(Direction::Ingress, verdict)
}

macro_rules! classifiers {
    ($($name:ident: $direction:ident, $hook:ident, $run:ident;)+) => {$(
        #[classifier]
        #[inline(always)]
        fn $name(context: TcContext) -> i32 {
            let (frame, mut packet) = (Tc::new(&context), Packet::default());
            let verdict = match hooks::at_tc(frame, &mut packet, Direction::$direction) {
                Some(verdict) => verdict,
                None => tapped!($hook, $run(frame, packet)),
            };
            frame.finish(Direction::$direction, verdict)
        }
    )+};
}

classifiers! {
    penstock_out: Egress, UPLINK_OUT, uplink_egress;
    penstock_pod_in: Ingress, POD_IN, pod_ingress;
    penstock_pod_out: Egress, POD_OUT, pod_egress;
}

/// It is on no hook: the agent runs it on a frame of its own making.
#[classifier]
#[inline(always)]
fn penstock_why(context: TcContext) -> i32 {
    explain::answer(Tc::new(&context)).is_err().into()
}

//! Keeps a VIP from having two owners while the nodes' cluster keys differ.
//!
//! Neither side can read the other's gossip or claims, so each goes by plain ARP and NDP.

use std::net::IpAddr;

use super::Core;
use crate::{
    election::Actions,
    plan::{Acceptance, DesiredVip, Reach},
};

/// How many VIPs get an ARP probe in each tick while one of those is answered for, and after how
/// many ticks without an answer the other side is gone.
const PROBED_VIPS: usize = 64;
pub const PROBE_TICKS: u32 = 4;

impl Core {
    /// A datapath answers for its VIPs while its agent is away. So once the other side's agents are
    /// silent, it is gone only if these probes go unanswered too.
    pub(super) fn send_arp_probes_to_the_other_side(&mut self) {
        let is_heard = self.inputs.peers.nodes.values().any(|peer| peer.has_another_key);
        if is_heard || self.membership.key_quorum.is_empty() {
            self.unanswered_arp_probes = 0;
            return;
        }
        self.unanswered_arp_probes += 1;
        self.pending.review_node |= self.unanswered_arp_probes > PROBE_TICKS;
        // The first few may have no owner on either side.
        let count = if self.unanswered_arp_probes == 1 { PROBED_VIPS } else { usize::MAX };
        let unowned = self.desired.vips.iter().filter(|(_, it)| has_no_known_owner(it));
        let arp_probes = unowned.map(|(&vip, _)| vip).take(count).collect();
        self.act(Actions { arp_probes, ..Actions::default() });
    }

    /// Takes a frame that answers for a VIP without a claim that this node can read.
    pub(super) fn hear_the_other_side(&mut self, vip: IpAddr, actions: &mut Actions) {
        let (quorum, election) = (&self.membership.key_quorum, &mut self.vips.election);
        if self.desired.vips.get(&vip).is_some_and(has_no_known_owner) {
            self.unanswered_arp_probes = 0;
        }
        if quorum.acceptance() == Acceptance::Tied && !(election.owns(vip) && quorum.prevails()) {
            election.give_way(vip, actions);
        }
    }
}

fn has_no_known_owner(vip: &DesiredVip) -> bool {
    vip.reach == Reach::Layer2 && vip.owner.is_none()
}

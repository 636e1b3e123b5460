//! Adapts the plan of a Service whose VIPs are the nodes' own addresses.

use std::{borrow::Cow, collections::BTreeMap};

use lb_common::net::{Family, mark::Nat};

use super::{FrontendPlan, Reach, ServicePlan, reach};
use crate::{
    model::{Frontend, Name},
    policy::{Policy, Rules},
};

impl ServicePlan {
    /// Every node has them, since any may be the backend node of another's flows.
    pub(super) fn add_stand_ins(&mut self, name: &Name) {
        let mut stand_ins = BTreeMap::new();
        for plan in self.frontends.iter().filter(|plan| plan.reach == Reach::Node) {
            let address = reach::stand_in(name, Family::of(plan.frontend.address));
            let frontend = Frontend { address, ..plan.frontend };
            stand_ins.entry(frontend).or_insert_with(|| FrontendPlan {
                frontend,
                reach: Reach::StandIn,
                is_at_this_node: false,
                excluded: true,
                ..plan.clone()
            });
        }
        self.frontends.extend(stand_ins.into_values());
    }

    /// To hand a backend a node's address as destination, its host would have to take that over.
    pub(super) fn spare_the_nodes<'a>(
        &mut self,
        policy: &'a Policy,
        rules: &Rules,
    ) -> Cow<'a, Policy> {
        let mut policy = Cow::Borrowed(policy);
        if policy.preserve_destination
            && policy.addresses.iter().any(|&vip| rules.is_node_address(vip))
        {
            self.warnings.insert("a node's address cannot be kept as destination, so it is translated; give the Service an address of its own".into());
            policy.to_mut().preserve_destination = false;
        }
        policy
    }

    /// A host drops what arrives from its own address, so that cannot hide a client's.
    pub(super) fn keep_sources_at_own_addresses(&mut self) {
        let own = self.frontends.iter_mut().filter(|plan| plan.is_at_this_node);
        let backends = own.flat_map(|plan| &mut plan.backends);
        for backend in backends.filter(|backend| backend.nat == Nat::VIP) {
            backend.nat = Nat::NONE;
            self.warnings.insert(format!("endpoint {} is on the host's network, and sees the addresses of clients that come by its own node's", backend.address.ip()));
        }
    }
}

//! Fills in what the status says of the kernel: the hooks, the maps and the counters.

use std::{collections::BTreeSet, net::IpAddr};

use super::{Dataplane, netlink::NetlinkEntry};
use crate::{
    api::status::{Interface, Maps, Status},
    plan::NodeConfig,
};

impl Dataplane {
    pub fn report(&self, node: &NodeConfig, status: &mut Status) {
        let (bpf, frontends) = (&self.bpf, &self.bpf.frontends);
        status.interfaces.extend(node.links.uplinks(&node.host).filter_map(|device| {
            let mode = bpf.hooks.mode(device.index)?.clone();
            Some(Interface { name: device.name.clone(), mode })
        }));
        status.pod_devices = bpf.hooks.pods();
        status.flow_limits = bpf.flow_limits;
        status.maps = Maps { taken: frontends.taken(), size: frontends.sizes() };
        status.moving_flows = bpf.is_moving_flows();
        (status.flow_events, status.drops) = (bpf.counters.events(), bpf.counters.drops());
        status.attracts = self.exported();
        status.pin_dir = bpf.pins.dir().into();
        for it in status.services.iter_mut().flat_map(|service| &mut service.frontends) {
            it.requests = frontends.traffic(it.frontend).into();
            let listeners = it.http.iter_mut().flat_map(|http| &mut http.listeners);
            for backend in it.backends.iter_mut().chain(listeners) {
                let traffic = frontends.backend_traffic(it.frontend, backend.socket());
                (backend.requests, backend.replies) =
                    (traffic.requests.into(), traffic.replies.into());
            }
        }
    }

    /// The VIPs that have a route in the table for BGP.
    pub fn exported(&self) -> BTreeSet<IpAddr> {
        self.installed
            .borrow()
            .iter()
            .filter_map(NetlinkEntry::as_export)
            .map(|(vip, _)| vip)
            .collect()
    }
}

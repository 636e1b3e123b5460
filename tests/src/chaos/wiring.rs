//! The switch and the router, on which several faults may act at once.

use std::{net::IpAddr, sync::Mutex, thread, time::Duration};

use super::{
    NODES,
    fault::{Direction, Traffic},
};
use crate::Lab;

/// Three of BFD's packets, 100 ms apart.
const DETECTION: Duration = Duration::from_millis(300);

pub struct Wiring {
    routed: Vec<IpAddr>,
    /// For each node, how many faults keep its link down.
    unplugged: Mutex<[u8; NODES]>,
    /// And how many keep it out of the route.
    withdrawn: Mutex<[u8; NODES]>,
}

impl Wiring {
    pub fn new(lab: &Lab, routed: Vec<IpAddr>) -> Self {
        lab.spread_over(&routed, 0..NODES);
        Self { routed, unplugged: Mutex::default(), withdrawn: Mutex::default() }
    }

    pub fn unplug(&self, lab: &Lab, node: usize) {
        let mut unplugged = self.unplugged.lock().unwrap();
        unplugged[node] += 1;
        lab.set_link(&lab.nodes[node], false);
    }

    pub fn plug_in(&self, lab: &Lab, node: usize) {
        let mut unplugged = self.unplugged.lock().unwrap();
        unplugged[node] -= 1;
        lab.set_link(&lab.nodes[node], unplugged[node] == 0);
    }

    /// Withdraws a node that has just fallen silent, as late as a router would.
    pub fn detect(&self, lab: &Lab, node: usize) {
        thread::sleep(DETECTION);
        self.withdraw(lab, node);
    }

    pub fn withdraw(&self, lab: &Lab, node: usize) {
        self.reroute(lab, |withdrawn| withdrawn[node] += 1);
    }

    pub fn restore(&self, lab: &Lab, node: usize) {
        self.reroute(lab, |withdrawn| withdrawn[node] -= 1);
    }

    fn reroute(&self, lab: &Lab, change: impl FnOnce(&mut [u8; NODES])) {
        let mut withdrawn = self.withdrawn.lock().unwrap();
        change(&mut withdrawn);
        // The last hop stays: a route cannot do without.
        if withdrawn.contains(&0) {
            lab.spread_over(&self.routed, (0..NODES).filter(|&node| withdrawn[node] == 0));
        }
    }
}

/// At the switch, since XDP runs before a node's own firewall.
pub fn cut(lab: &Lab, node: usize, others: &[usize], traffic: Traffic, direction: Direction) {
    let port = |&node: &usize| format!("{}-port", lab.nodes[node].name());
    let (near, far) = (port(&node), Vec::from_iter(others.iter().map(port)).join(", "));
    let ports = match traffic {
        Traffic::Tunnel => "7680",
        Traffic::Gossip => "7681",
        Traffic::Both => "7680, 7681",
    };
    let rule =
        |from, to| format!("iifname {{ {from} }} oifname {{ {to} }} udp dport {{ {ports} }} drop;");
    let rules = match direction {
        Direction::To => rule(&near, &far),
        Direction::From => rule(&far, &near),
        Direction::Both => rule(&near, &far) + &rule(&far, &near),
    };
    lab.switch.nft(&format!(
        "table bridge cut{node} {{ chain crossing {{ type filter hook forward priority 0; {rules} }}; }}\n"
    ));
}

pub fn heal(lab: &Lab, node: usize) {
    lab.switch.nft(&format!("delete table bridge cut{node}\n"));
}

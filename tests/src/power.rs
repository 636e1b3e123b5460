//! A node's cable and its power.

use crate::{Lab, Node};

impl Lab {
    /// Pulls a node's cable at the switch, or puts it back.
    pub fn set_link(&self, node: &Node, up: bool) {
        self.switch.ip(&format!(
            "link set {}-port {}",
            node.name(),
            if up { "up" } else { "down" }
        ));
    }

    /// Cuts a node's link and stops its agent, so that it says no goodbye.
    pub fn power_off(&self, node: &Node) {
        self.set_link(node, false);
        node.agent.kill();
    }

    /// Boots a node: its kernel has forgotten all, and its disk nothing. Its agent is not ready yet.
    pub fn power_on(&self, node: &Node) {
        node.forget_all();
        self.set_link(node, true);
        node.agent.spawn();
    }
}

impl Node {
    /// Takes all that is Penstock's out of its kernel.
    pub(crate) fn forget_all(&self) {
        let no_state = self.agent.path("no-state");
        let wiped = self.agent.penstock(&["cleanup", "--state-dir", no_state.to_str().unwrap()]);
        assert!(wiped.status.success(), "{wiped:?}");
    }
}

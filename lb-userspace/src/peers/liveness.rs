//! Tells a dead node from a dead agent, as a state machine that is handed its ticks.
//!
//! It counts unanswered echoes rather than time, so a stall of our own condemns nobody.

/// Two seconds' worth.
const MAX_MISSED: u32 = 10;

#[derive(Clone, Copy, Debug)]
pub struct Liveness {
    missed: u32,
}

impl Liveness {
    /// For the nodes that an agent finds as it starts: they are most likely forwarding already.
    pub const PRESUMED: Self = Self { missed: 0 };
    /// For a node that is added later.
    pub const UNPROVEN: Self = Self { missed: MAX_MISSED + 1 };
    /// After this many ticks, a presumption has been borne out or dropped.
    pub const TICKS_TO_KNOW: u32 = MAX_MISSED + 1;

    pub fn is_alive(self) -> bool {
        self.missed <= MAX_MISSED
    }

    /// Returns whether to send an echo. An agent that says it is forwarding needs none.
    pub fn tick(&mut self, agent_is_forwarding: bool) -> bool {
        self.missed = if agent_is_forwarding { 0 } else { self.missed.saturating_add(1) };
        !agent_is_forwarding
    }

    pub fn answered(&mut self) {
        self.missed = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_lives_while_its_agent_or_its_datapath_answers() {
        let mut node = Liveness::UNPROVEN;
        assert!(!node.is_alive());
        assert!(!node.tick(true) && node.is_alive());
        for _ in 0..100 {
            assert!(node.tick(false) && node.is_alive());
            node.answered();
        }
        let lives = (0..).take_while(|_| node.tick(false) && node.is_alive()).count();
        assert_eq!(lives as u32 + 1, Liveness::TICKS_TO_KNOW);
    }
}

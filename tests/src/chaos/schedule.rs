//! Draws faults and their times from a seed.

use std::{collections::BTreeMap, iter, ops::Range, time::Duration};

use fastrand::Rng;

use super::{
    NODES,
    fault::{Direction, Fault, Traffic},
};

/// In milliseconds. Even several in a row are shorter than the agents' `--node-grace`.
const LENGTHS: Range<u64> = 300..6_000;
/// Between two faults of a target.
const REST: Duration = Duration::from_secs(1);

/// Shuffled and dealt again and again, so that a short run has every kind too.
const DECK: [fn(&mut Rng, usize) -> Fault; 14] = [
    |rng, _| Fault::Scale(rng.usize(4..=9)),
    |rng, _| Fault::Roll(rng.usize(1..=3)),
    |rng, _| Fault::Visitor(rng.choice(["five-tuple", "two-tuple", "round-robin"]).unwrap()),
    |_, node| Fault::Kill(node),
    |_, node| Fault::Freeze(node),
    |_, node| Fault::Stop(node),
    |rng, node| Fault::Upgrade { node, max_flows: 1 << rng.u32(15..=20) },
    |_, node| Fault::Drain(node),
    |_, node| Fault::PowerLoss(node),
    |_, node| Fault::PowerLoss(node),
    |_, node| Fault::Flap(node),
    partition,
    |_, node| Fault::Hop(node),
    |_, _| Fault::ApiOutage,
];

pub struct Schedule {
    pub(super) entries: Vec<Entry>,
}

#[derive(Clone)]
pub(super) struct Entry {
    pub fault: Fault,
    /// Later, if the last of its target is not over.
    pub begins: Duration,
    pub lasts: Duration,
}

impl Schedule {
    /// So many faults hold every kind.
    pub const ROUND: usize = DECK.len();

    /// `gap` is the mean time from the beginning of one fault to that of the next.
    pub fn of(count: usize, seed: u64, gap: Duration) -> Self {
        Self { entries: draw(seed, gap, 0..NODES).take(count).collect() }
    }

    /// With no fault on the first `spared` nodes.
    pub(super) fn filling(span: Duration, seed: u64, gap: Duration, spared: usize) -> Self {
        let entries = draw(seed, gap, spared..NODES).take_while(|entry| entry.begins < span);
        Self { entries: entries.collect() }
    }
}

fn draw(seed: u64, gap: Duration, nodes: Range<usize>) -> impl Iterator<Item = Entry> {
    let mut rng = Rng::with_seed(seed);
    let (mut hand, mut now, mut free_at) = (Vec::new(), Duration::ZERO, BTreeMap::new());
    iter::repeat_with(move || {
        if hand.is_empty() {
            hand = DECK.into();
            rng.shuffle(&mut hand);
        }
        let node = rng.usize(nodes.clone());
        let fault = hand.pop().unwrap()(&mut rng, node);
        let lasts = Duration::from_millis(rng.u64(LENGTHS));
        now += gap.mul_f64(2.0 * rng.f64());
        let free_at = free_at.entry(fault.target()).or_default();
        let begins = now.max(*free_at);
        *free_at = begins + lasts + REST;
        Entry { fault, begins, lasts }
    })
}

fn partition(rng: &mut Rng, node: usize) -> Fault {
    let mut others: Vec<_> = (0..NODES).filter(|&other| other != node).collect();
    if rng.bool() {
        rng.shuffle(&mut others);
        others.truncate(rng.usize(1..others.len()));
        others.sort();
    }
    let traffic = rng.choice([Traffic::Tunnel, Traffic::Gossip, Traffic::Both]).unwrap();
    let direction =
        rng.choice([Direction::To, Direction::From, Direction::Both, Direction::Both]).unwrap();
    Fault::Partition { node, others, traffic, direction }
}

//! Membership and election together, under a fake clock. A failure names its seed.

mod world;

use std::collections::BTreeSet;

use lb_common::wire::claim::{SigningKey, Term};

use self::world::{Event, Plane, SECOND, World};
use crate::cluster::Presence;

/// The one node that answers for each VIP.
#[track_caller]
fn owners(world: &World) -> Vec<usize> {
    let owner = |&vip| match world.responders(vip)[..] {
        [owner] => owner,
        ref others => panic!("at tick {}, {others:?} answer for {vip}", world.now),
    };
    world.vips.iter().map(owner).collect()
}

fn for_seeds(seeds: u64, scenario: impl Fn(u64) + std::panic::RefUnwindSafe) {
    for seed in 0..seeds {
        assert!(std::panic::catch_unwind(|| scenario(seed)).is_ok(), "seed {seed}");
    }
}

#[test]
fn at_any_size_a_dead_owner_is_replaced_within_a_second_and_for_good() {
    for (size, seeds) in [(2, 20), (3, 20), (50, 3), (500, 1)] {
        for_seeds(seeds, |seed| {
            let mut world = World::new(seed, size, 3);
            let before = owners(&world);
            world.loss = 0.02;
            world.power_off(before[0]);
            world.run(SECOND * 8 / 10);
            assert!(world.presences(before[0]).all(|presence| presence == Presence::Missing));
            let after = owners(&world);
            assert!(
                before.iter().zip(&after).all(|(old, new)| (old == new) != (*old == before[0]))
            );

            world.start_agent(before[0]);
            world.run(3 * SECOND);
            assert!(world.presences(before[0]).all(|presence| presence == Presence::Alive));
            assert_eq!(owners(&world), after);
        });
    }
}

#[test]
fn echoes_do_not_grow_with_the_cluster_and_a_death_costs_each_node_a_few() {
    for size in [5, 50, 500] {
        let mut world = World::new(0, size, 0);
        let mut sent = |fault: &dyn Fn(&mut World)| {
            world.nodes.iter_mut().for_each(|node| node.sent = 0);
            fault(&mut world);
            world.run(SECOND);
            world.nodes.iter().map(|node| node.sent).sum::<u64>() / size as u64
        };
        assert!((3 * SECOND..=4 * SECOND).contains(&sent(&|_| {})), "{size}");
        assert!(sent(&|world| world.power_off(0)) <= 6 * SECOND, "{size}");
    }
}

#[test]
fn loss_and_stalls_move_nothing() {
    for_seeds(10, |seed| {
        let mut world = World::new(seed, 8, 8);
        let before = owners(&world);
        world.loss = 0.05;
        for _ in 0..30 {
            let node = world.random.usize(..8);
            world.nodes[node].stalled_until = world.now + world.random.u64(..SECOND * 3 / 2);
            for _ in 0..2 * SECOND {
                world.run(1);
                assert!(world.presences(node).all(|presence| presence == Presence::Alive));
                assert_eq!(owners(&world), before);
            }
        }
    });
}

#[test]
fn a_minority_that_was_cut_off_ends_up_with_nothing_new() {
    for (size, seeds) in [(3, 10), (9, 10), (500, 1)] {
        for plane in [Plane::Gossip, Plane::Tunnel, Plane::Wire].into_iter().skip(size / 250) {
            for_seeds(seeds, |seed| {
                let mut world = World::new(seed, size, 2);
                let before = owners(&world);
                let side: BTreeSet<_> =
                    (0..size.div_ceil(3).min(4)).map(|n| (before[0] + n) % size).collect();
                world.cut(Some((side.clone(), plane)));
                world.run(3 * SECOND);
                match plane {
                    Plane::Gossip => assert_eq!(owners(&world), before),
                    Plane::Tunnel => assert!(owners(&world).iter().all(|it| !side.contains(it))),
                    Plane::Wire => {
                        assert!(world.vips.iter().all(|&it| world.responders(it).len() == 2))
                    }
                }
                // Nobody would have reset the flows of the other side.
                assert!(side.iter().all(|&it| world.presences(it).all(|it| it != Presence::Gone)));

                world.cut(None);
                world.run(2 * SECOND);
                let mut moves = before.iter().zip(owners(&world));
                assert!(
                    moves
                        .all(|(&old, new)| old == new
                            || (side.contains(&old) && !side.contains(&new)))
                );
            });
        }
    }
}

#[test]
fn a_node_that_is_cut_off_for_a_moment_or_restarts_meanwhile_takes_nothing() {
    for_seeds(30, |seed| {
        let mut world = World::new(seed, 20, 20);
        let before = owners(&world);
        world.cut(Some(([0].into(), Plane::Wire)));
        world.run(10 + seed * 3);
        if seed % 2 == 1 {
            world.kill_agent(0);
            world.start_agent(0);
        }
        world.cut(None);
        world.run(4 * SECOND);
        assert!(before.iter().zip(owners(&world)).all(|(&old, new)| old == new || old == 0));
    });
}

#[test]
fn a_dead_owner_is_replaced_within_a_second_though_the_next_agent_has_just_died() {
    for_seeds(6, |seed| {
        let mut world = World::new(seed, 4, 1);
        let owner = owners(&world)[0];
        world.kill_agent((owner + 1 + seed as usize % 3) % 4);
        world.power_off(owner);
        world.run(SECOND);
        owners(&world);
    });
}

#[test]
fn a_replayed_claim_does_not_keep_a_dead_owner_in_place() {
    let mut world = World::new(0, 2, 1);
    let (vip, owner) = (world.vips[0], owners(&world)[0]);
    let recorded =
        world.nodes[owner].answers[&vip].signed(&vip.into(), Term(1), &SigningKey::default());
    world.power_off(owner);
    for tick in 0..5 * SECOND {
        world.post(1 - owner, 1, Event::Claim(vip, recorded));
        world.run(1);
        assert!(tick < 3 * SECOND || owners(&world) == [1 - owner]);
    }
}

#[test]
fn a_drained_owner_answers_until_its_successor_does() {
    for_seeds(20, |seed| {
        let mut world = World::new(seed, 4, 8);
        let drained = owners(&world)[0];
        world.set_draining(drained, true);
        for _ in 0..SECOND {
            world.run(1);
            assert!(world.vips.iter().all(|&vip| !world.responders(vip).is_empty()));
        }
        let after = owners(&world);
        assert!(!after.contains(&drained));
        world.set_draining(drained, false);
        world.run(5 * SECOND);
        assert_eq!(owners(&world), after);
    });
}

#[test]
fn after_any_faults_each_address_has_one_owner_and_keeps_it() {
    for_seeds(150, |seed| {
        let size = if seed == 0 { 40 } else { 2 + seed as usize % 7 };
        let mut world = World::new(seed, size, 4);
        world.loss = 0.03;
        for _ in 0..12 {
            strike(&mut world, size);
            let pause = world.random.u64(..3 * SECOND);
            world.run(pause);
        }
        if !(0..size).any(|node| world.has_agent(node)) {
            world.start_agent(0);
        }
        // With the wire intact, a partition need not even heal.
        let side = (0..size).filter(|_| world.random.bool()).collect();
        world.cut([None, Some((side, Plane::Tunnel))][seed as usize / 7 % 2].clone());
        world.run(12 * SECOND);
        let settled = owners(&world);
        assert!(settled.iter().all(|&owner| world.has_agent(owner)));
        for _ in 0..5 * SECOND {
            world.run(1);
            assert_eq!(owners(&world), settled);
        }
    });
}

fn strike(world: &mut World, size: usize) {
    let node = world.random.usize(..size);
    match world.random.u8(..7) {
        0..4 if !world.has_agent(node) => world.start_agent(node),
        0 => world.power_off(node),
        1 => world.kill_agent(node),
        2 => world.nodes[node].stalled_until = world.now + world.random.u64(..SECOND),
        3 => world.set_draining(node, !world.nodes[node].is_draining),
        4 => world.cut(None),
        _ => {
            let side = (0..size).filter(|_| world.random.bool()).collect();
            let plane = world.random.choice([Plane::Gossip, Plane::Tunnel, Plane::Wire]).unwrap();
            world.cut(Some((side, plane)));
        }
    }
}

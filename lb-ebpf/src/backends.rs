//! Reads a frontend's tables, and passes over the backends on dead nodes.
//!
//! The agent tells of a node's death with one write, but takes time and room to rebuild every table
//! that names the node. Until it has, such a bucket stands for the next one whose backend lives. So
//! failing over is as fast with any number of Services, and however full the maps are.

use lb_common::{
    maps::{Backend, FAILOVER_REACH, table::Table},
    wire::hash::FlowHash,
};

use crate::kernel::{maps, subprogram::subprogram};

subprogram!(next_live(table: &Table, bucket: u32) -> u32);
subprogram!(is_lost_at(table: &Table, bucket: u32));

#[inline(always)]
pub fn by_hash(table: &Table, hash: FlowHash) -> Option<&'static Backend> {
    live(table, hash.bucket(table.buckets))
}

/// The backend whose `turn` it is, going round and round.
#[inline(always)]
pub fn by_turn(table: &Table, turn: u32) -> Option<&'static Backend> {
    live(table, turn.checked_rem(table.buckets)?)
}

#[inline(always)]
pub fn is_lost(backend: &Backend) -> bool {
    maps::path(backend.path).is_some_and(|path| !path.alive.is_set())
}

#[inline(always)]
fn live(table: &Table, bucket: u32) -> Option<&'static Backend> {
    let may_be_lost = maps::settings()?.has_dead_peer.is_set();
    maps::backend(*table, if may_be_lost { next_live::call(table, bucket) } else { bucket })
}

/// With no live backend in reach, the bucket stays.
#[inline(always)]
fn next_live(table: &Table, bucket: u32) -> u32 {
    for step in 0..FAILOVER_REACH + 1 {
        let next = bucket.wrapping_add(step).checked_rem(table.buckets).unwrap_or(bucket);
        if !is_lost_at::call(table, next) {
            return next;
        }
    }
    bucket
}

/// Inlined, it would push the loop's counter to the stack, and Linux 6.1 would take the loop for an
/// endless one.
#[inline(always)]
fn is_lost_at(table: &Table, bucket: u32) -> bool {
    maps::backend(*table, bucket).is_some_and(is_lost)
}

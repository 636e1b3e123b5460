//! One walk through a table of flow records.

use std::{io, time::Duration};

use lb_common::{
    net::{Protocol, time::Timestamp},
    pinned::flow::{FlowEntry, Origin, Phase, Side, Tuple},
};

use super::{Timers, resets::Resets};
use crate::{
    dataplane::bpf::migrate,
    plan::{FrontendGc, GcSettings, Loads},
};

/// Longer than the longest pause between two of a client's SYNs.
const HANDSHAKE: Duration = Duration::from_secs(65);
/// How many unanswered SYNs one pass resets. Their sources may be forged.
const MAX_REFUSALS: u32 = 1024;

type Table<'a> = migrate::Table<'a, FlowEntry>;

pub struct Pass<'a> {
    pub now: Timestamp,
    pub timers: Timers,
    pub orders: &'a GcSettings,
    pub resets: &'a Resets,
    pub loads: Loads,
}

/// In flows, each of which has two records.
#[derive(Default)]
pub struct Outcome {
    pub left: u64,
    pub removed: u64,
    pub expired: u64,
    pub served: u64,
    /// There was no record at all, not even half a flow's.
    pub was_empty: bool,
    refusals: u32,
}

impl Outcome {
    pub fn of_nothing() -> Self {
        Self { was_empty: true, ..Self::default() }
    }
}

impl Pass<'_> {
    /// A flow is over when both its directions are. One that is established moves to `refuge`, if
    /// there is room.
    pub fn sweep(&mut self, table: &Table, mut refuge: Option<&Table>) -> io::Result<Outcome> {
        let mut outcome = Outcome::of_nothing();
        table.for_each(|key, record| {
            outcome.was_empty = false;
            let is_request = key.side == Side::REQUEST;
            let order = self.orders.get(&if is_request { *key } else { record.to.reversed() });
            if let Some(taken) = self.take_if_over(table, key, record, order) {
                outcome.removed += u64::from(is_request);
                return self.expire(key, &taken, order, &mut outcome);
            }
            if !is_request {
                return;
            }
            let is_open = is_live(record) && !record.has_ended();
            outcome.served += u64::from(is_open && record.origin == Origin::OUTSIDE);
            if let Some(order) = order.filter(|order| order.counts && is_open) {
                let load = self.loads.entry(order.frontend).or_default();
                *load.entry(record.to.destination().into()).or_default() += 1;
            }
            if let Some(to) = refuge.filter(|_| is_open && record.phase == Phase::ESTABLISHED) {
                match rescue(table, to, key) {
                    Ok(()) => return outcome.removed += 1,
                    Err(error) if error.kind() == io::ErrorKind::ArgumentListTooLong => {
                        refuge = None
                    }
                    Err(_) => {}
                }
            }
            outcome.left += 1;
        })?;
        Ok(outcome)
    }

    /// How long a flow may be silent.
    pub fn idle(&self, protocol: Protocol, order: Option<&FrontendGc>) -> Duration {
        let usual =
            if protocol == Protocol::UDP { self.timers.udp_idle } else { self.timers.tcp_idle };
        order.and_then(|order| order.idle).unwrap_or(usual)
    }

    fn deadline(&self, record: &FlowEntry, order: Option<&FrontendGc>) -> Timestamp {
        if record.has_ended() {
            record.seen + self.timers.linger
        } else if is_live(record) {
            record.seen + self.idle(record.to.protocol, order)
        } else {
            let connect = order.and_then(|order| order.connect);
            record.seen + connect.filter(|_| record.phase == Phase::OPENING).unwrap_or(HANDSHAKE)
        }
    }

    fn take_if_over(
        &self,
        table: &Table,
        key: &Tuple,
        record: &FlowEntry,
        order: Option<&FrontendGc>,
    ) -> Option<FlowEntry> {
        let is_over = |record: &FlowEntry| self.deadline(record, order) < self.now;
        let twin_lives = || {
            table
                .get(&record.to.reversed())
                .is_some_and(|twin| twin.answers(key) && !is_over(&twin))
        };
        // The batch is some milliseconds old: a new connection may have come from the same port.
        if !is_over(record) || twin_lives() || table.get(key).is_some_and(|fresh| !is_over(&fresh))
        {
            return None;
        }
        let taken = table.take(key)?;
        if !is_over(&taken) {
            let _ = table.put_new(key, &taken);
        }
        Some(taken).filter(is_over)
    }

    /// Resets the end that a record's packets came from, at the number that it last asked for.
    fn expire(
        &self,
        key: &Tuple,
        record: &FlowEntry,
        order: Option<&FrontendGc>,
        outcome: &mut Outcome,
    ) {
        if key.protocol != Protocol::TCP || record.has_ended() {
            return;
        }
        let is_request = key.side == Side::REQUEST;
        let is_unanswered = is_request
            && record.phase == Phase::OPENING
            && order.is_some_and(|order| order.connect.is_some());
        if record.phase == Phase::ESTABLISHED {
            self.resets.send(key, record.ack, None);
        } else if is_unanswered && outcome.refusals < MAX_REFUSALS {
            self.resets.send(key, 0, Some(record.syn.wrapping_add(1)));
            outcome.refusals += 1;
        } else {
            return;
        }
        outcome.expired += u64::from(is_request);
    }
}

/// Whether it is past its handshake, if it has one.
fn is_live(record: &FlowEntry) -> bool {
    record.phase == Phase::ESTABLISHED || record.to.protocol == Protocol::UDP
}

/// Promotes a flow that found the established table full, and has been silent since. As in the
/// programs, one table is filled before the other is emptied.
fn rescue(from: &Table, to: &Table, key: &Tuple) -> io::Result<()> {
    let request = from
        .get(key)
        .filter(|fresh| fresh.phase == Phase::ESTABLISHED)
        .ok_or(io::ErrorKind::NotFound)?;
    let reply_key = request.to.reversed();
    let reply = from.get(&reply_key).filter(|reply| reply.answers(key));
    to.put_new(&reply_key, &reply.unwrap_or(FlowEntry { to: key.reversed(), ..request }))?;
    // If the key is taken, the programs have promoted it meanwhile.
    if let Err(error) = to.put_new(key, &request) {
        if error.kind() != io::ErrorKind::AlreadyExists {
            to.take(&reply_key);
        }
        return Err(error);
    }
    from.take(&reply_key);
    from.take(key).map(drop).ok_or(io::ErrorKind::NotFound.into())
}

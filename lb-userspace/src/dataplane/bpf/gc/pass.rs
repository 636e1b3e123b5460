//! One pass of the flow GC through a table of flow entries.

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
const MAX_SYN_RESETS: u32 = 1024;

type FlowTable<'a> = migrate::TablePair<'a, FlowEntry>;

pub struct Pass<'a> {
    pub now: Timestamp,
    pub timers: Timers,
    pub settings: &'a GcSettings,
    pub resets: &'a Resets,
    pub loads: Loads,
}

/// These count flows, each of which has two entries.
#[derive(Default)]
pub struct PassCounts {
    pub left: u64,
    pub removed: u64,
    pub expired: u64,
    pub served: u64,
    /// There was some entry, if only half a flow's.
    pub found_any: bool,
    syn_resets: u32,
}

impl Pass<'_> {
    /// A flow is over when both its directions are. One that has completed its handshake moves to
    /// the `established` table, if there is room.
    pub fn collect_from(
        &mut self,
        table: &FlowTable,
        mut established: Option<&FlowTable>,
    ) -> io::Result<PassCounts> {
        let mut counts = PassCounts::default();
        table.for_each(|key, entry| {
            counts.found_any = true;
            let is_request = key.side == Side::REQUEST;
            let frontend = self.settings.get(&if is_request { *key } else { entry.to.reversed() });
            if let Some(taken) = self.take_if_over(table, key, entry, frontend) {
                counts.removed += u64::from(is_request);
                return self.expire(key, &taken, frontend, &mut counts);
            }
            if !is_request {
                return;
            }
            let is_open = is_live(entry) && !entry.has_ended();
            counts.served += u64::from(is_open && entry.origin == Origin::OUTSIDE);
            if let Some(it) = frontend.filter(|it| it.counts && is_open) {
                let load = self.loads.entry(it.frontend).or_default();
                *load.entry(entry.to.destination().into()).or_default() += 1;
            }
            if let Some(to) = established.filter(|_| is_open && entry.phase == Phase::ESTABLISHED) {
                match establish(table, to, key) {
                    Ok(()) => return counts.removed += 1,
                    Err(error) if error.kind() == io::ErrorKind::ArgumentListTooLong => {
                        established = None
                    }
                    Err(_) => {}
                }
            }
            counts.left += 1;
        })?;
        Ok(counts)
    }

    /// How long a flow may be silent.
    pub fn idle(&self, protocol: Protocol, frontend: Option<&FrontendGc>) -> Duration {
        let usual =
            if protocol == Protocol::UDP { self.timers.udp_idle } else { self.timers.tcp_idle };
        frontend.and_then(|it| it.idle).unwrap_or(usual)
    }

    fn deadline(&self, entry: &FlowEntry, frontend: Option<&FrontendGc>) -> Timestamp {
        if entry.has_ended() {
            entry.seen + self.timers.linger
        } else if is_live(entry) {
            entry.seen + self.idle(entry.to.protocol, frontend)
        } else {
            let connect = frontend.and_then(|it| it.connect);
            entry.seen + connect.filter(|_| entry.phase == Phase::OPENING).unwrap_or(HANDSHAKE)
        }
    }

    fn take_if_over(
        &self,
        table: &FlowTable,
        key: &Tuple,
        entry: &FlowEntry,
        frontend: Option<&FrontendGc>,
    ) -> Option<FlowEntry> {
        let is_over = |entry: &FlowEntry| self.deadline(entry, frontend) < self.now;
        let reverse_lives = || {
            let reverse = table.get(&entry.to.reversed());
            reverse.is_some_and(|reverse| reverse.is_reverse_of(key) && !is_over(&reverse))
        };
        // The batch is some milliseconds old: a new connection may have come from the same port.
        if !is_over(entry)
            || reverse_lives()
            || table.get(key).is_some_and(|fresh| !is_over(&fresh))
        {
            return None;
        }
        let taken = table.take(key)?;
        if !is_over(&taken) {
            let _ = table.put_new(key, &taken);
        }
        Some(taken).filter(is_over)
    }

    /// Resets the end that an entry's packets came from, at the number that it last acknowledged.
    fn expire(
        &self,
        key: &Tuple,
        entry: &FlowEntry,
        frontend: Option<&FrontendGc>,
        counts: &mut PassCounts,
    ) {
        if key.protocol != Protocol::TCP || entry.has_ended() {
            return;
        }
        let is_request = key.side == Side::REQUEST;
        let is_unanswered = is_request
            && entry.phase == Phase::OPENING
            && frontend.is_some_and(|it| it.connect.is_some());
        if entry.phase == Phase::ESTABLISHED {
            self.resets.send(key, entry.ack, None);
        } else if is_unanswered && counts.syn_resets < MAX_SYN_RESETS {
            self.resets.send(key, 0, Some(entry.syn.wrapping_add(1)));
            counts.syn_resets += 1;
        } else {
            return;
        }
        counts.expired += u64::from(is_request);
    }
}

/// Whether a flow is past its handshake, if it has one.
fn is_live(entry: &FlowEntry) -> bool {
    entry.phase == Phase::ESTABLISHED || entry.to.protocol == Protocol::UDP
}

/// Moves a flow that found the established table full, and has been silent since. As in the
/// programs, one table is filled before the other is emptied.
fn establish(from: &FlowTable, to: &FlowTable, key: &Tuple) -> io::Result<()> {
    let request = from.get(key).filter(|fresh| fresh.phase == Phase::ESTABLISHED);
    let request = request.ok_or(io::ErrorKind::NotFound)?;
    let reply_key = request.to.reversed();
    let reply = from.get(&reply_key).filter(|reply| reply.is_reverse_of(key));
    to.put_new(&reply_key, &reply.unwrap_or(FlowEntry { to: key.reversed(), ..request }))?;
    // If the key is taken, the programs have moved the flow meanwhile.
    if let Err(error) = to.put_new(key, &request) {
        if error.kind() != io::ErrorKind::AlreadyExists {
            to.take(&reply_key);
        }
        return Err(error);
    }
    from.take(&reply_key);
    from.take(key).map(drop).ok_or(io::ErrorKind::NotFound.into())
}

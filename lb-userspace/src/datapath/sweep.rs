//! Removes the records of flows that have ended or fallen silent.

use std::{io, thread, time::Duration};

use anyhow::Result;
use aya::Ebpf;
use lb_common::{
    flow::{Detour, Phase, Record, Side, Tuple},
    net::Protocol,
    time::Moment,
};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tracing::warn;

use super::{
    Timers, load,
    sys::{self, Hash, Raw},
};

/// Longer than the longest pause between two of a client's SYNs.
const HANDSHAKE: Duration = Duration::from_secs(65);

/// How many flows the last sweep left.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Census {
    pub established: u64,
    pub half_open: u64,
    pub detours: u64,
}

pub struct Tables {
    established: Hash<Tuple, Record>,
    half_open: Hash<Tuple, Record>,
    detours: Hash<Tuple, Detour>,
}

impl Tables {
    pub(super) fn open(ebpf: &Ebpf) -> Result<Self> {
        Ok(Self {
            established: load::map(ebpf, "FLOWS")?,
            half_open: load::map(ebpf, "HALF_OPEN")?,
            detours: load::map(ebpf, "DETOURS")?,
        })
    }

    /// Sweeps on a thread of its own, since a full table takes a while.
    pub fn keep_swept(self, timers: Timers) -> watch::Receiver<Census> {
        let (publisher, census) = watch::channel(Census::default());
        thread::spawn(move || {
            while !publisher.is_closed() {
                match self.sweep(super::now(), timers.linger) {
                    Ok(census) => drop(publisher.send(census)),
                    Err(error) => warn!("cannot sweep the flow tables: {error}"),
                }
                thread::sleep(timers.sweep_interval);
            }
        });
        census
    }

    fn sweep(&self, now: Moment, linger: Duration) -> io::Result<Census> {
        let is_over = |record: &Record| deadline(record, linger) < now;
        let mut census = Census {
            established: sweep_records(&self.established, is_over)?,
            half_open: sweep_records(&self.half_open, is_over)?,
            detours: 0,
        };
        sys::for_each(&self.detours, |key, detour| {
            if detour.seen + detour.idle < now {
                sys::take(&self.detours, *key);
            } else {
                census.detours += 1;
            }
        })?;
        Ok(census)
    }
}

fn deadline(record: &Record, linger: Duration) -> Moment {
    if record.has_ended() {
        record.seen + linger
    } else if record.to.protocol == Protocol::TCP && record.phase != Phase::ESTABLISHED {
        record.seen + HANDSHAKE
    } else {
        record.seen + record.idle
    }
}

/// A flow is over when both its directions are. Returns how many are left.
fn sweep_records(
    table: &Hash<Tuple, Record>,
    is_over: impl Fn(&Record) -> bool,
) -> io::Result<u64> {
    let current = |key: &Tuple| table.get(&Raw(*key), 0).ok().map(|Raw(record)| record);
    let mut left = 0;
    sys::for_each(table, |key, record| {
        let twin_lives = || {
            current(&record.to.reversed()).is_some_and(|twin| twin.answers(key) && !is_over(&twin))
        };
        // The batch is some milliseconds old: a new connection may have come from the same port.
        let lives =
            !is_over(record) || twin_lives() || current(key).is_some_and(|fresh| !is_over(&fresh));
        if lives {
            left += u64::from(key.side == Side::REQUEST);
        } else if let Some(revived) = sys::take(table, *key).filter(|taken| !is_over(taken)) {
            sys::put_back(table, *key, revived);
        }
    })?;
    Ok(left)
}

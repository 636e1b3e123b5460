//! Writes frontends, with their backends, tables and source ranges.
//!
//! Whatever a frontend's new entry points to is written first, to space of its own. Then one write
//! switches to it, and only then does the old go.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    rc::Rc,
    time::Instant,
};

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    maps::{Array, LpmTrie, MapData, PerCpuArray, PerCpuValues, lpm_trie},
};
use bytemuck::Pod;
use ipnet::IpNet;
use lb_common::{
    config::{
        self, BackendId, FrontendId, FrontendKey, Member, MemberKey, PAGE_BUCKETS, Page, PathId,
        Place, Source, Table,
    },
    counters::{BackendTraffic, Traffic},
    hash::Method,
    net::Family,
    time::Moment,
};

use super::{
    Limits, Timers, load,
    nodes::Nodes,
    slots::{Lease, Slots},
    sys::{Hash, Raw},
};
use crate::{
    objects::Protocol,
    plan::{Backend, FrontendPlan, History, table},
    resolve::Frontend,
};

pub struct Frontends {
    maps: Maps,
    timers: Timers,
    frontend_ids: Slots,
    backend_ids: Slots,
    pages: Slots,
    installed: BTreeMap<Frontend, Installed>,
}

struct Maps {
    frontends: Hash<FrontendKey, config::Frontend>,
    members: Hash<MemberKey, Member>,
    backends: Array<MapData, Raw<config::Backend>>,
    buckets: Array<MapData, Page>,
    sources: LpmTrie<MapData, Raw<Source>, u8>,
    frontend_stats: PerCpuArray<MapData, Raw<Traffic>>,
    backend_stats: PerCpuArray<MapData, Raw<BackendTraffic>>,
}

struct Installed {
    id: Rc<Lease>,
    entry: config::Frontend,
    backends: BTreeMap<SocketAddr, InstalledBackend>,
    sources: BTreeSet<IpNet>,
    tables: Rc<Tables>,
}

#[derive(Clone)]
struct InstalledBackend {
    id: Rc<Lease>,
    entry: config::Backend,
    member: Member,
}

struct Tables {
    /// What they were built from.
    inputs: (History, Vec<PathId>, bool),
    all: Table,
    local: Table,
    previous: Table,
    former: (Method, Table),
    built: Moment,
    _pages: Vec<Lease>,
}

impl Frontends {
    pub fn new(ebpf: &Ebpf, limits: &Limits, timers: Timers) -> Result<Self> {
        let Limits { max_frontends, max_backends, table_memory, .. } = *limits;
        Ok(Self {
            maps: Maps {
                frontends: load::map(ebpf, "FRONTENDS")?,
                members: load::map(ebpf, "MEMBERS")?,
                backends: load::map(ebpf, "BACKENDS")?,
                buckets: load::map(ebpf, "BUCKETS")?,
                sources: load::map(ebpf, "SOURCES")?,
                frontend_stats: load::map(ebpf, "FRONTEND_STATS")?,
                backend_stats: load::map(ebpf, "BACKEND_STATS")?,
            },
            timers,
            frontend_ids: Slots::new(
                0..max_frontends,
                format!("than {max_frontends} frontends"),
                "raise --max-frontends",
            ),
            backend_ids: Slots::new(
                0..max_backends,
                format!("than {max_backends} backends"),
                "raise --max-backends",
            ),
            pages: Slots::new(
                0..limits.pages(),
                format!("than {table_memory} MiB of tables"),
                "raise --table-memory",
            ),
            installed: BTreeMap::new(),
        })
    }

    /// On failure, the frontend goes on as it was.
    pub fn set(&mut self, plan: &FrontendPlan, history: &History, nodes: &Nodes) -> Result<()> {
        let old = self.installed.remove(&plan.frontend);
        let (kept, result) = match self.prepare(plan, history, nodes, old.as_ref()) {
            Ok(new) => match self.maps.switch(plan.frontend, old.as_ref(), &new) {
                Ok(()) => (Some(new), Ok(())),
                Err(error) => {
                    self.maps.withdraw(plan.frontend, &new, old.as_ref());
                    (old, Err(error))
                }
            },
            Err(error) => (old, Err(error)),
        };
        self.installed.extend(kept.map(|kept| (plan.frontend, kept)));
        result
    }

    pub fn has(&self, frontend: Frontend) -> bool {
        self.installed.contains_key(&frontend)
    }

    pub fn remove(&mut self, frontend: Frontend) {
        if let Some(old) = self.installed.remove(&frontend) {
            let _ = self.maps.frontends.remove(&Raw(key(frontend)));
            self.maps.withdraw(frontend, &old, None);
        }
    }

    /// Takes all the space that a frontend needs, and fills its tables. No packet sees any of it.
    fn prepare(
        &mut self,
        plan: &FrontendPlan,
        history: &History,
        nodes: &Nodes,
        old: Option<&Installed>,
    ) -> Result<Installed> {
        let (family, now) = (Family::of(plan.frontend.address), super::now());
        let id = match old {
            Some(old) => old.id.clone(),
            None => fresh(&mut self.frontend_ids, &mut self.maps.frontend_stats)?,
        };

        let mut backends = BTreeMap::new();
        for backend in &plan.backends {
            let before = old.and_then(|old| old.backends.get(&backend.address));
            let id = match before {
                Some(before) => before.id.clone(),
                None => fresh(&mut self.backend_ids, &mut self.maps.backend_stats)?,
            };
            let since = match before {
                Some(before) if before.member.serving.is_set() => before.member.since,
                // Under an earlier agent, it may have been serving all along.
                _ if old.is_none() => Moment::default(),
                _ => now,
            };
            let (endpoint, place, path) =
                (backend.address.into(), backend.place, nodes.path_to(&backend.node, family));
            let entry = config::Backend { endpoint, path, place, ..Default::default() };
            let member = Member {
                id: BackendId(id.start()),
                place,
                serving: backend.is_serving().into(),
                since,
                ..Default::default()
            };
            backends.insert(backend.address, InstalledBackend { id, entry, member });
        }

        let paths = history.nodes().map(|node| nodes.live_path_to(node, family)).collect();
        let inputs = (history.clone(), paths, plan.prefers_local);
        let tables = match old.filter(|old| old.tables.inputs == inputs) {
            Some(old) => old.tables.clone(),
            None => {
                let mut pages = Vec::new();
                let mut write = |buckets: Vec<u32>| self.write_table(&buckets, &mut pages);
                let is_local =
                    |backend: &&Backend| plan.prefers_local && backend.place == Place::HERE;
                let path = |node: &str| nodes.live_path_to(node, family);
                let paths = |homes: Vec<Option<&str>>| {
                    homes.into_iter().map(|node| node.map_or(PathId::NONE, path).0).collect()
                };
                let (former_method, former) = history.former_homes();
                Rc::new(Tables {
                    all: write(buckets(plan.rotation(), &backends))?,
                    local: write(buckets(plan.rotation().filter(is_local), &backends))?,
                    previous: write(paths(
                        history.previous_homes(|node| path(node) != PathId::NONE),
                    ))?,
                    former: (former_method, write(paths(former))?),
                    inputs,
                    built: now,
                    _pages: pages,
                })
            }
        };

        let idle = if plan.frontend.protocol == Protocol::Udp {
            self.timers.udp_idle
        } else {
            self.timers.tcp_idle
        };
        let own = plan.rotation().find(|backend| backend.place == Place::HERE);
        let entry = config::Frontend {
            id: FrontendId(id.start()),
            method: plan.method,
            filtered: plan.sources.is_some().into(),
            // The flows that it kept under `Local` are still here after a change to `Cluster`.
            prefers_local: (plan.prefers_local
                || old.is_some_and(|old| old.entry.prefers_local.is_set()))
            .into(),
            idle: idle.into(),
            last_resort: own.map_or(BackendId::NONE, |own| backends[&own.address].member.id),
            table: tables.all,
            local: tables.local,
            previous: tables.previous,
            former_method: tables.former.0,
            former: tables.former.1,
            unsettled_until: tables.built + idle,
        };
        Ok(Installed {
            id,
            entry,
            backends,
            sources: plan.sources.clone().unwrap_or_default(),
            tables,
        })
    }

    fn write_table(&mut self, buckets: &[u32], leases: &mut Vec<Lease>) -> Result<Table> {
        let (pages, _) = buckets.as_chunks::<{ PAGE_BUCKETS as usize }>();
        if pages.is_empty() {
            return Ok(Table::default());
        }
        let lease = self.pages.take(pages.len() as u32)?;
        let first_page = lease.start();
        leases.push(lease);
        (first_page..)
            .zip(pages)
            .try_for_each(|(index, page)| self.maps.buckets.set(index, page, 0))?;
        Ok(Table { first_page, buckets: buckets.len() as u32 })
    }

    pub fn reclaim(&mut self, now: Instant) {
        for slots in [&mut self.frontend_ids, &mut self.backend_ids, &mut self.pages] {
            slots.reclaim(now);
        }
    }

    /// The requests that entered the balancer at this node.
    pub fn traffic(&self, frontend: Frontend) -> Traffic {
        let mut total = Traffic::default();
        let per_cpu = self
            .installed
            .get(&frontend)
            .and_then(|installed| self.maps.frontend_stats.get(&installed.id.start(), 0).ok());
        per_cpu
            .iter()
            .flat_map(|values| values.iter())
            .for_each(|Raw(part)| total.add(part.packets, part.bytes));
        total
    }

    /// What this node has translated for a backend.
    pub fn backend_traffic(&self, frontend: Frontend, backend: SocketAddr) -> BackendTraffic {
        let mut total = BackendTraffic::default();
        let backend =
            self.installed.get(&frontend).and_then(|installed| installed.backends.get(&backend));
        let per_cpu =
            backend.and_then(|backend| self.maps.backend_stats.get(&backend.id.start(), 0).ok());
        for Raw(BackendTraffic { requests, replies }) in
            per_cpu.iter().flat_map(|values| values.iter())
        {
            total.requests.add(requests.packets, requests.bytes);
            total.replies.add(replies.packets, replies.bytes);
        }
        total
    }
}

impl Maps {
    fn switch(
        &mut self,
        frontend: Frontend,
        old: Option<&Installed>,
        new: &Installed,
    ) -> Result<()> {
        for (address, backend) in &new.backends {
            let before = old.and_then(|old| old.backends.get(address));
            if before.map(|before| (before.entry, before.member))
                != Some((backend.entry, backend.member))
            {
                self.backends.set(backend.id.start(), Raw(backend.entry), 0)?;
                self.members.insert(member_key(frontend, *address), Raw(backend.member), 0)?;
            }
        }
        for range in
            new.sources.iter().filter(|range| old.is_none_or(|old| !old.sources.contains(range)))
        {
            self.sources
                .insert(&source_key(new, range), 1, 0)
                .context("there is no room for more source ranges")?;
        }
        if old.map(|old| old.entry) != Some(new.entry) {
            self.frontends.insert(Raw(key(frontend)), Raw(new.entry), 0)?;
        }
        if let Some(old) = old {
            self.withdraw(frontend, old, Some(new));
        }
        Ok(())
    }

    /// Removes the members and source ranges that `gone` has and `kept` does not. Removal fails
    /// only for what is not there.
    fn withdraw(&mut self, frontend: Frontend, gone: &Installed, kept: Option<&Installed>) {
        for &address in gone
            .backends
            .keys()
            .filter(|address| kept.is_none_or(|kept| !kept.backends.contains_key(address)))
        {
            let _ = self.members.remove(&member_key(frontend, address));
        }
        for range in gone
            .sources
            .iter()
            .filter(|range| kept.is_none_or(|kept| !kept.sources.contains(range)))
        {
            let _ = self.sources.remove(&source_key(gone, range));
        }
    }
}

/// An id whose counters start at zero.
fn fresh<T: Pod>(
    ids: &mut Slots,
    counters: &mut PerCpuArray<MapData, Raw<T>>,
) -> Result<Rc<Lease>> {
    let id = ids.take(1)?;
    if id.used_before {
        let processors = counters.get(&id.start(), 0)?.len();
        counters.set(id.start(), PerCpuValues::try_from(vec![Raw(T::zeroed()); processors])?, 0)?;
    }
    Ok(Rc::new(id))
}

/// The table over `chosen`, as backend ids.
fn buckets<'a>(
    chosen: impl Iterator<Item = &'a Backend>,
    backends: &BTreeMap<SocketAddr, InstalledBackend>,
) -> Vec<u32> {
    let (addresses, ids): (Vec<_>, Vec<_>) =
        chosen.map(|backend| (backend.address, backends[&backend.address].id.start())).unzip();
    table::build(&addresses).into_iter().map(|index| ids[usize::from(index)]).collect()
}

fn key(frontend: Frontend) -> FrontendKey {
    FrontendKey::new(frontend.protocol.into(), &frontend.socket().into())
}

fn member_key(frontend: Frontend, backend: SocketAddr) -> Raw<MemberKey> {
    Raw(MemberKey { frontend: key(frontend), backend: backend.into() })
}

fn source_key(installed: &Installed, range: &IpNet) -> lpm_trie::Key<Raw<Source>> {
    let host_bits = u32::from(range.max_prefix_len() - range.prefix_len());
    lpm_trie::Key::new(
        Source::BITS - host_bits,
        Raw(Source { frontend: installed.entry.id, addr: range.addr().into() }),
    )
}

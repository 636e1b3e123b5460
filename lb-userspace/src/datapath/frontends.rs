//! Writes frontends, with their backends, tables and source ranges.
//!
//! Whatever a frontend's new entry points to is written first, to space of its own. Then one write
//! switches to it, and only then does the old go.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    rc::Rc,
    time::Instant,
};

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    maps::{LpmTrie, MapData, PerCpuArray, PerCpuValues, lpm_trie},
};
use bytemuck::Pod;
use ipnet::IpNet;
use lb_common::{
    config::{self, BackendId, FrontendId, FrontendKey, Member, MemberKey, PathId, Place, Source},
    counters::{BackendTraffic, Traffic},
    net::Family,
    time::Moment,
};

use super::{
    Limits, Timers,
    fragments::BackendHosts,
    lanes::Lanes,
    load,
    nodes::Nodes,
    slots::{Allotment, Occupancy, Slots},
    sys::{Bulk, Hash, Raw},
    tables::{Entries, Pages, Tables},
    tallies::Tallies,
};
use crate::{
    objects::Protocol,
    plan::{Backend, FrontendPlan, Outline, Reach},
    resolve::Frontend,
};

pub struct Frontends {
    maps: Maps,
    timers: Timers,
    frontend_ids: Slots,
    backend_ids: Slots,
    pages: Pages,
    lanes: Lanes,
    hosts: BackendHosts,
    pub tallies: Tallies,
    installed: BTreeMap<Frontend, Installed>,
}

struct Maps {
    frontends: Hash<FrontendKey, config::Frontend>,
    members: Hash<MemberKey, Member>,
    new_members: Bulk<MemberKey, Member>,
    backends: Bulk<u32, config::Backend>,
    sources: LpmTrie<MapData, Raw<Source>, u8>,
    frontend_stats: PerCpuArray<MapData, Raw<Traffic>>,
    backend_stats: PerCpuArray<MapData, Raw<BackendTraffic>>,
}

struct Installed {
    id: Rc<Allotment>,
    entry: config::Frontend,
    /// Under a policy with memory, the choosers too.
    backends: BTreeMap<SocketAddr, InstalledBackend>,
    /// Indexes the tally of all backends together.
    total: Option<Rc<Allotment>>,
    sources: BTreeSet<IpNet>,
    tables: Rc<Tables>,
}

impl Installed {
    fn hosts(&self) -> impl Iterator<Item = IpAddr> {
        self.backends.keys().filter(|backend| backend.port() != 0).map(SocketAddr::ip)
    }
}

#[derive(Clone)]
struct InstalledBackend {
    id: Rc<Allotment>,
    entry: config::Backend,
    member: Member,
}

impl Frontends {
    pub fn new(ebpf: &Ebpf, limits: &Limits, timers: Timers) -> Result<Self> {
        let (max_frontends, max_backends) = (limits.frontends(), limits.backends());
        Ok(Self {
            maps: Maps {
                frontends: load::map(ebpf, "FRONTENDS")?,
                members: load::map(ebpf, "MEMBERS")?,
                new_members: load::bulk(ebpf, "MEMBERS")?,
                backends: load::bulk(ebpf, "BACKENDS")?,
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
            pages: Pages::new(ebpf, limits)?,
            lanes: Lanes::new(ebpf)?,
            hosts: BackendHosts::new(ebpf)?,
            tallies: Tallies::new(ebpf)?,
            installed: BTreeMap::new(),
        })
    }

    pub fn occupancy(&self) -> BTreeMap<String, Occupancy> {
        let arrays = [
            ("frontends", self.frontend_ids.occupancy()),
            ("backends", self.backend_ids.occupancy()),
            ("pages", self.pages.occupancy()),
        ];
        arrays.map(|(name, occupancy)| (name.into(), occupancy)).into()
    }

    /// On failure, the frontend goes on as it was.
    pub fn set(&mut self, plan: &FrontendPlan, outline: Outline, nodes: &Nodes) -> Result<()> {
        let old = self.installed.remove(&plan.frontend);
        let (kept, result) = match self.prepare(plan, outline, nodes, old.as_ref()) {
            Ok(new) => match self.maps.switch(plan.frontend, old.as_ref(), &new) {
                Ok(()) => {
                    self.hosts.replace(old.iter().flat_map(Installed::hosts), new.hosts());
                    let copied = self.lanes.set(plan.frontend, Some(&new.entry));
                    (Some(new), copied)
                }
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
            let _ = self.lanes.set(frontend, None);
            let _ = self.maps.frontends.remove(&Raw(key(frontend)));
            self.maps.withdraw(frontend, &old, None);
            self.hosts.replace(old.hosts(), std::iter::empty());
        }
    }

    /// Takes all the space that a frontend needs, and fills its tables. No packet sees any of it.
    fn prepare(
        &mut self,
        plan: &FrontendPlan,
        outline: Outline,
        nodes: &Nodes,
        old: Option<&Installed>,
    ) -> Result<Installed> {
        let id = match old {
            Some(old) => old.id.clone(),
            None => fresh(&mut self.frontend_ids, &mut self.maps.frontend_stats)?,
        };
        let backends = self.backends(plan, nodes, old)?;
        let total = match old.and_then(|old| old.total.clone()) {
            None if plan.memory.is_some() => Some(self.backend_id(None)?),
            kept => kept,
        };
        let differs = |(address, was): (_, &InstalledBackend)| {
            backends.get(address).is_some_and(|backend| backend.entry != was.entry)
        };
        let entries = Entries {
            of: |address| backends[&address].entry,
            have_changed: old.is_some_and(|old| old.backends.iter().any(differs)),
        };
        let tables =
            self.pages.tables(plan, outline, nodes, entries, old.map(|old| &old.tables))?;

        let Timers { udp_idle, tcp_idle, .. } = self.timers;
        let idle = plan.idle.unwrap_or(if plan.frontend.protocol == Protocol::Udp {
            udp_idle
        } else {
            tcp_idle
        });
        let is_able = |backend: &&Backend| {
            backend.is_in_rotation() || (plan.keeps_destination && backend.serving)
        };
        let own =
            plan.targets().iter().filter(is_able).find(|backend| !backend.place.is_on_a_peer());
        let memory =
            plan.memory.as_ref().zip(total.as_ref()).map(|(memory, total)| config::Memory {
                pick: memory.pick,
                method: memory.method,
                zero: [0; 2],
                affinity: memory.affinity.unwrap_or_default().into(),
                limit: memory.limit.unwrap_or(u32::MAX),
                total: BackendId(total.start()),
            });
        let entry = config::Frontend {
            id: FrontendId(id.start()),
            method: plan.method,
            filtered: plan.sources.is_some().into(),
            // The flows that it kept under `Local` are still here after a change to `Cluster`.
            prefers_local: (plan.prefers_local
                || old.is_some_and(|old| old.entry.prefers_local.is_set()))
            .into(),
            idle: idle.into(),
            last_resort: own.map_or(BackendId::NONE, |own| backends[&own.address].entry.id),
            table: tables.entry,
            local: tables.local,
            previous: tables.previous,
            former_method: tables.former.0,
            former: tables.former.1,
            unsettled_until: tables.moved + idle,
            excluded: plan.excluded.into(),
            keeps_destination: plan.keeps_destination.into(),
            proxy: plan.proxy,
            trusts_inside: (tables.inside.hashed != tables.entry || plan.keeps_destination).into(),
            memory: memory.unwrap_or_default(),
            outside: tables.outside,
            inside: tables.inside,
            is_a_nodes: (plan.reach == Reach::Node).into(),
            zero: [0; 3],
        };
        Ok(Installed {
            id,
            entry,
            backends,
            total,
            sources: plan.sources.clone().unwrap_or_default(),
            tables,
        })
    }

    fn backends(
        &mut self,
        plan: &FrontendPlan,
        nodes: &Nodes,
        old: Option<&Installed>,
    ) -> Result<BTreeMap<SocketAddr, InstalledBackend>> {
        let (family, mut backends) = (Family::of(plan.frontend.address), BTreeMap::new());
        let before = |address| old.and_then(|old| old.backends.get(&address));
        for backend in plan.targets() {
            let (address, place) = (backend.address, backend.place);
            let id = self.backend_id(before(address))?;
            let since = match before(address) {
                Some(before) if before.member.serving.is_set() => before.member.since,
                // Under an earlier agent, it may have been serving all along.
                _ if old.is_none() => Moment::default(),
                _ => super::now(),
            };
            let entry = config::Backend {
                endpoint: address.into(),
                path: nodes.path_to(&backend.node, family),
                place,
                nat: backend.nat,
                weight: backend.weight,
                id: BackendId(id.start()),
            };
            let member = Member {
                id: entry.id,
                place,
                serving: backend.serving.into(),
                open_outside: backend.open_outside.into(),
                open_inside: backend.open_inside.into(),
                since,
            };
            let installed = InstalledBackend { id, entry, member };
            if plan.keeps_destination && place == Place::HERE {
                // Its flows' records name the VIP in its place.
                backends.insert(plan.frontend.socket(), installed.clone());
            }
            backends.insert(address, installed);
        }
        for chooser in plan.memory.iter().flat_map(|memory| &memory.choosers) {
            let (id, path) =
                (self.backend_id(before(chooser.backend))?, nodes.path_to(&chooser.node, family));
            let place = if path == PathId::NONE { Place::HERE } else { Place::PEER_HOST };
            let endpoint = chooser.backend.into();
            let entry = config::Backend {
                endpoint,
                path,
                place,
                id: BackendId(id.start()),
                ..Default::default()
            };
            let member = Member { id: entry.id, place: Place::PEER_HOST, ..Member::default() };
            backends.insert(chooser.backend, InstalledBackend { id, entry, member });
        }
        Ok(backends)
    }

    fn backend_id(&mut self, before: Option<&InstalledBackend>) -> Result<Rc<Allotment>> {
        if let Some(before) = before {
            return Ok(before.id.clone());
        }
        let id = fresh(&mut self.backend_ids, &mut self.maps.backend_stats)?;
        if id.used_before {
            self.tallies.clear(BackendId(id.start()))?;
        }
        Ok(id)
    }

    /// What indexes the tally of a backend or, with none, that of them all.
    pub fn tally_of(&self, frontend: Frontend, backend: Option<SocketAddr>) -> Option<BackendId> {
        let installed = self.installed.get(&frontend)?;
        match backend {
            Some(backend) => Some(installed.backends.get(&backend)?.entry.id),
            None => Some(BackendId(installed.total.as_ref()?.start())),
        }
    }

    pub fn reclaim(&mut self, now: Instant) {
        for slots in [&mut self.frontend_ids, &mut self.backend_ids, &mut self.pages.slots] {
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
        let changed = new.backends.iter().filter(|(address, backend)| {
            let before = old.and_then(|old| old.backends.get(address));
            before.map(|before| (before.entry, before.member))
                != Some((backend.entry, backend.member))
        });
        self.backends.write(changed.clone().map(|(_, it)| (it.id.start(), it.entry)))?;
        self.new_members.write(changed.map(|(&at, it)| (member_key(frontend, at), it.member)))?;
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
            let _ = self.members.remove(&Raw(member_key(frontend, address)));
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
) -> Result<Rc<Allotment>> {
    let id = ids.take(1)?;
    if id.used_before {
        let processors = counters.get(&id.start(), 0)?.len();
        counters.set(id.start(), PerCpuValues::try_from(vec![Raw(T::zeroed()); processors])?, 0)?;
    }
    Ok(Rc::new(id))
}

fn key(frontend: Frontend) -> FrontendKey {
    FrontendKey::new(frontend.protocol.into(), &frontend.socket().into())
}

fn member_key(frontend: Frontend, backend: SocketAddr) -> MemberKey {
    MemberKey { frontend: key(frontend), backend: backend.into() }
}

fn source_key(installed: &Installed, range: &IpNet) -> lpm_trie::Key<Raw<Source>> {
    let host_bits = u32::from(range.max_prefix_len() - range.prefix_len());
    lpm_trie::Key::new(
        Source::BITS - host_bits,
        Raw(Source { frontend: installed.entry.id, addr: range.addr().into() }),
    )
}

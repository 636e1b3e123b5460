//! An agent with thousands of Services, at default settings. A second node has their backends, and a
//! third serves only the first of them.

mod api;
mod objects;

use std::{
    collections::BTreeSet,
    net::IpAddr,
    thread,
    time::{Duration, Instant},
};

use aya::{
    Pod,
    maps::{HashMap, Map, MapData},
};
use lab::{Attach, Lab, Node, PATIENCE, PORT, items, wait_until};
use lb_common::{
    maps::{BackendKey, BackendState, Frontend, FrontendKey},
    net::Protocol,
};

use self::{
    api::Api,
    objects::{ENDPOINTS, vip},
};
use crate::{
    feeder::{Expected, Feeder, Load},
    idle::{cpu_share, mebibytes},
    report::{Figure, Rounds, Table},
};

const STARTS: usize = 5;
const CHANGES: u32 = 200;
const ADDITIONS: u32 = 20;
const ROUNDS: usize = 45;
/// One Service in so many has a backend on the node: 250 pods at the full size.
const OWN_SHARE: u32 = 40;

const ROWS: [&str; 13] = [
    "cold start, from the last list, s",
    "cold start, with reading the lists, s",
    "agent, MiB",
    "agent's peak, MiB",
    "kernel maps, MiB",
    "% of a CPU when idle",
    "an endpoint's change, event to kernel, ms",
    "the slowest, ms",
    "a new Service, event to kernel, ms",
    "a packet with 1 Service, ns",
    "times that, with traffic over 100",
    "times that, with traffic over all",
    "series of metrics",
];

type Key = [u8; size_of::<FrontendKey>()];
type Entry = [u8; size_of::<Frontend>()];

fn pinned<K: Pod, V: Pod>(node: &Node, name: &str) -> HashMap<MapData, K, V> {
    Map::from_map_data(MapData::from_pin(node.pin(name)).unwrap()).unwrap().try_into().unwrap()
}

/// Every frontend and every backend in the kernel, each with its frontend's key.
fn entries(node: &Node) -> BTreeSet<(Key, Vec<u8>)> {
    let frontends = pinned::<Key, Entry>(node, "frontends");
    let members =
        pinned::<[u8; size_of::<BackendKey>()], [u8; size_of::<BackendState>()]>(node, "members");
    let members = members.iter().map(Result::unwrap).map(|(key, member)| {
        let frontend = bytemuck::pod_read_unaligned::<BackendKey>(&key).frontend;
        (bytemuck::cast(frontend), [&key[..], &member].concat())
    });
    frontends.iter().map(Result::unwrap).map(|(key, it)| (key, it.into())).chain(members).collect()
}

struct Frontends(HashMap<MapData, Key, Entry>);

impl Frontends {
    /// Milliseconds from when `send` says that it did, until a Service's entry has changed.
    fn time_change(&self, service: u32, send: impl FnOnce() -> Instant) -> f64 {
        let socket = std::net::SocketAddr::from((vip(service), PORT));
        let key = bytemuck::cast(FrontendKey::new(Protocol::TCP, &socket.into()));
        let (before, sent) = (self.0.get(&key, 0).ok(), send());
        while self.0.get(&key, 0).ok() == before {
            assert!(sent.elapsed() < PATIENCE, "the change did not arrive");
            thread::sleep(Duration::from_micros(20));
        }
        sent.elapsed().as_secs_f64() * 1e3
    }
}

/// With nothing in the kernel and no saved state. Returns the seconds from the last list, and in all.
fn cold_start(node: &Node, api: &Api) -> [f64; 2] {
    if node.agent.is_running() {
        node.agent.stop();
        assert!(node.agent.penstock(&["cleanup"]).status.success());
    }
    let began = Instant::now();
    node.agent.spawn();
    wait_until("it to be ready", || {
        node.http("GET", "/readyz").is_some_and(|(code, _)| code == 200)
    });
    [api.last_list(), began].map(|since| since.elapsed().as_secs_f64())
}

fn measure(services: u32) -> [Figure; 13] {
    let lab = Lab::wire(Attach::Native);
    let [node, backend_node, small] = &lab.nodes[..] else { unreachable!() };
    let IpAddr::V4(pod) = lab.pod(0).addresses[0] else { unreachable!() };
    let far = services - services / OWN_SHARE;
    let own = |number| (number >= far).then_some(pod);
    let [api, ..] = [(node, services), (backend_node, 0), (small, 1)].map(|(node, count)| {
        let all = (0..count).flat_map(|number| objects::service(number, own(number)));
        Api::start(node, objects::surroundings(&lab, services).into_iter().chain(all))
    });
    [backend_node, small].iter().for_each(|node| node.agent.start());

    let starts = Vec::from_iter((0..STARTS).map(|_| cold_start(node, &api)));
    let [from_list, whole] = [0, 1].map(|index| starts.iter().map(|it| it[index]).collect());
    // Until it has taken its addresses, and announced them.
    thread::sleep(Duration::from_secs(15));
    let (agent, frontends) = (&node.agent, Frontends(pinned(node, "frontends")));
    let share = cpu_share([agent]);

    let mut feeders = [Feeder::of(small), Feeder::of(node)];
    // A prime number of clients, so that each meets every Service.
    let loads = [(small, 1), (node, 100), (node, far)].map(|(node, spread)| {
        Load::segments(node, vip(0).into(), Expected::Encapsulated)
            .clients(0, 10_007)
            .spread(spread)
    });
    let rounds = crate::apart(|| {
        crate::pin();
        Rounds::of(ROUNDS, 3, |index| feeders[index.min(1)].time(&loads[index]))
    });

    let (before, changed) = (entries(node), (0..CHANGES).map(|index| index * (services / CHANGES)));
    let change = |number| {
        thread::sleep(Duration::from_millis(37));
        frontends.time_change(number, || api.send(objects::slice(number, 1, own(number))))
    };
    let changes: Figure = changed.map(change).collect();
    let after = entries(node);
    let touched = BTreeSet::from_iter(after.symmetric_difference(&before).map(|(key, _)| key));
    assert_eq!(touched.len(), CHANGES as usize, "other Services were touched");
    let add = |number| {
        let [service, slice, reservation] = objects::service(number, None);
        api.send(service);
        api.send(slice);
        thread::sleep(Duration::from_millis(500));
        frontends.time_change(number, || api.send(reservation))
    };
    let additions = (services..services + ADDITIONS).map(add).collect();

    let [resident, peak] = ["VmRSS", "VmHWM"].map(|name| mebibytes(agent.process(name)).into());
    let (maps, status) = (mebibytes(agent.map_memory()).into(), agent.status());
    let backends = items(&status["services"]).flat_map(|it| items(&it["frontends"][0]["backends"]));
    let in_rotation = backends.filter(|backend| backend["in_rotation"] == true).count();
    assert_eq!(
        (in_rotation as u32, items(&status["problems"]).next()),
        ((services + ADDITIONS) * ENDPOINTS, None)
    );
    lab.assert_no_drops_but(&[]);
    let [some, all] = [1, 2].map(|index| rounds.figure(|round| round[index] / round[0]));
    let (slowest, one) = (changes.highest.into(), rounds.figure(|round| round[0]));
    let (_, metrics) = node.http("GET", "/metrics").unwrap();
    let series = (metrics.lines().filter(|line| !line.starts_with('#')).count() as f64).into();
    [
        from_list, whole, resident, peak, maps, share, changes, slowest, additions, one, some, all,
        series,
    ]
}

pub fn run(sizes: &[u32]) -> Table {
    let columns = Vec::from_iter(sizes.iter().map(|&services| crate::apart(|| measure(services))));
    Table::new(format!("Services with {ENDPOINTS} endpoints each"), sizes).with_rows(ROWS, &columns)
}

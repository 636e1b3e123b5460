//! Two reconcilers that both lead, under a fake clock, each with a bad link to the API server,
//! while Services come and go.
//!
//! The seed decides the edits and the faults. The order of tasks that wake together, and the pauses
//! before a new list, are not its to decide. `SIMULATION_SEEDS` sets how many are tried.

mod link;
mod store;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
    time::Duration,
};

use clap::Parser;
use fastrand::Rng;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};

use self::{
    link::Link,
    store::{Change, Store},
};
use super::{Metrics, Reconciler, View, options::Classes};
use crate::source::kubernetes::MANAGER;

const SERVICES: &str = "services";
const RESERVATIONS: &str = "addressreservations";
/// A Service that was deleted then no longer waits for its reservations.
const LONG_AGO: &str = "2020-01-01T00:00:00Z";
/// Longer than any delay, partition and pause together.
const SETTLING: Duration = Duration::from_secs(120);
/// One leader with a sound link takes up to four. The worst of 250 seeds took eleven.
const WRITES_PER_EDIT: usize = 20;

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    classes: Classes,
}

#[derive(Clone, Copy)]
struct Size {
    nodes: u32,
    services: u32,
    /// Each is a burst of edits, and perhaps a partition.
    rounds: u32,
    /// The share of the Services that each later burst makes or deletes.
    churn: f64,
}

fn address(number: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(Ipv4Addr::new(10, 0, 0, 1).to_bits() + number)
}

/// The pool includes the nodes' addresses, and has few to spare, so that a released one is soon
/// given again.
fn initial_store(size: Size) -> Store {
    let mut store = Store::default();
    for number in 0..size.nodes {
        let addresses = [json!({"type": "InternalIP", "address": address(number)})];
        let node =
            json!({"metadata": {"name": format!("n{number}")}, "status": {"addresses": addresses}});
        store.create("nodes", node).unwrap();
    }
    let range = format!("{}-{}", address(0), address(size.nodes + size.services * 21 / 20 + 2));
    let pool = json!({"metadata": {"name": "pool"}, "spec": {"addresses": [range]}});
    store.create("addresspools", pool).unwrap();
    store
}

/// Makes a Service of this name, or deletes the one that there is.
fn edit(store: &mut Store, name: String, rng: &mut Rng) {
    let ours = json!({"manager": MANAGER, "fieldsV1": {"f:status": {"f:loadBalancer": {"f:ingress": {}}}}});
    let service = json!({
        "metadata": {"name": name, "namespace": "default", "managedFields": [ours]},
        "spec": {"type": "LoadBalancer", "ports": [{"port": 80}], "ipFamilies": ["IPv4"]},
    });
    if store.create(SERVICES, service).is_err() {
        let time = if rng.bool() { LONG_AGO.into() } else { Timestamp::now().to_string() };
        store.delete((SERVICES.into(), name), &Value::Null, &time).unwrap();
    }
}

/// Runs a reconciler. Now and then it is killed, and starts again knowing nothing.
async fn lead(link: &Link, mut rng: Rng) {
    let (client, metrics) = (link.client(), Metrics::default());
    loop {
        let Flags { classes } = Flags::parse_from(["controller"]);
        let no_agent = watch::channel(None).1;
        let reconciler =
            Reconciler::new(&client, View::start(&client), no_agent, classes, &metrics).run();
        let is_faulty = link.conditions().is_faulty;
        let life = if is_faulty { Duration::from_secs(rng.u64(5..90)) } else { Duration::MAX };
        let _ = timeout(life, reconciler).await;
    }
}

fn ingress_ip(service: &Value) -> Option<&str> {
    service["status"]["loadBalancer"]["ingress"][0]["ip"].as_str()
}

fn holders(reservation: &Value) -> Vec<&str> {
    let holders = reservation["spec"]["services"].as_array().into_iter().flatten();
    holders.map(|holder| holder["name"].as_str().unwrap()).collect()
}

/// Goes through all that ever was stored. A Service counts until its deletion is asked for.
fn check_history(changes: &[Change], size: Size) -> Result<(), String> {
    let mut addresses = BTreeMap::<&str, &str>::new();
    for Change { key: (plural, name), verb, object } in changes {
        let is_gone = !object["metadata"]["deletionTimestamp"].is_null();
        let user_of =
            |address: &str| addresses.iter().find(|(_, it)| **it == address).map(|it| *it.0);
        if plural == RESERVATIONS {
            if name.parse::<Ipv4Addr>().unwrap() < address(size.nodes) || holders(object).len() > 1
            {
                return Err(format!("{name} is a node's, or has two Services"));
            }
            if let Some(user) = user_of(name).filter(|&user| is_gone || holders(object) != [user]) {
                return Err(format!("{user} shows {name}, whose reservation is {verb}"));
            }
        } else if plural == SERVICES && is_gone {
            addresses.remove(&**name);
        } else if plural == SERVICES {
            match (addresses.get(&**name).copied(), ingress_ip(object)) {
                (None, Some(new)) => match user_of(new) {
                    Some(user) => return Err(format!("{new} is given to {user} and to {name}")),
                    None => drop(addresses.insert(name, new)),
                },
                (old, new) if old != new => return Err(format!("{name}: {old:?}, then {new:?}")),
                _ => {}
            }
        }
    }
    Ok(())
}

fn describe(changes: &[Change]) -> String {
    let line = |Change { key: (_, name), verb, object }: &Change| {
        let is_going = object["metadata"]["deletionTimestamp"].is_string();
        let (ip, holders) = (ingress_ip(object), holders(object));
        format!("{verb} {name}: shows {ip:?}, held by {holders:?}, deleted: {is_going}\n")
    };
    changes.iter().filter(|it| [SERVICES, RESERVATIONS].contains(&&*it.key.0)).map(line).collect()
}

async fn simulate(seed: u64, size: Size) {
    let (mut rng, store) = (Rng::with_seed(seed), watch::Sender::new(initial_store(size)));
    let links = [(); 2].map(|()| Link::new(&store, rng.fork()));
    let writes = || links.iter().map(|link| link.conditions().writes).sum::<usize>();
    let leaders = async {
        let [first, second] =
            [0, 1].map(|index| lead(&links[index], Rng::with_seed(seed ^ index as u64)));
        tokio::join!(first, second)
    };
    let edit_services = async {
        let mut edits = 0;
        for round in 0..size.rounds {
            let share = if round == 0 { 0.9 } else { size.churn };
            for number in 0..size.services {
                if rng.f64() < share {
                    store.send_modify(|store| edit(store, format!("s{number}"), &mut rng));
                    edits += 1;
                }
            }
            if rng.u32(..8) == 0 {
                let until = Instant::now() + Duration::from_secs(rng.u64(1..40));
                rng.choice(&links).unwrap().conditions().cut_until = until;
            }
            sleep(Duration::from_secs(20).mul_f64(rng.f64().powi(2))).await;
        }
        links.iter().for_each(|link| link.conditions().is_faulty = false);
        sleep(SETTLING).await;
        // Every name is taken in the end, so the pool cannot afford a leak.
        for name in (0..size.services).map(|number| format!("s{number}")) {
            if store.borrow().get(&(SERVICES.into(), name.clone())).is_err() {
                store.send_modify(|store| edit(store, name, &mut rng));
                edits += 1;
            }
        }
        sleep(SETTLING).await;
        let settled = writes();
        sleep(SETTLING).await;
        assert_eq!(writes(), settled, "seed {seed}: it goes on writing");
        assert!(settled <= WRITES_PER_EDIT * edits, "seed {seed}: {settled} for {edits} edits");
    };
    tokio::select! {
        _ = leaders => {}
        () = edit_services => {}
    }

    let store = store.borrow();
    if let Err(fault) = check_history(&store.changes, size) {
        panic!("seed {seed}: {fault}\n{}", describe(&store.changes));
    }
    let name = |object: &Value| object["metadata"]["name"].as_str().unwrap().to_owned();
    let served: BTreeSet<_> = store
        .list(SERVICES)
        .map(|it| (name(it), ingress_ip(it).unwrap_or("none").to_owned()))
        .collect();
    let reserved = store.list(RESERVATIONS).map(|it| (holders(it).concat(), name(it))).collect();
    assert_eq!(served, reserved, "seed {seed}");
    assert_eq!(served.len(), size.services as usize, "seed {seed}");
}

#[tokio::test(start_paused = true)]
async fn two_leaders_give_no_address_twice_and_change_none() {
    for seed in 0..std::env::var("SIMULATION_SEEDS").map_or(10, |count| count.parse().unwrap()) {
        simulate(seed, Size { nodes: 3, services: 6, rounds: 30, churn: 0.3 }).await;
    }
}

#[tokio::test(start_paused = true)]
async fn two_leaders_agree_with_500_nodes_and_300_services() {
    simulate(1, Size { nodes: 500, services: 300, rounds: 6, churn: 0.15 }).await;
}

/// Chance seldom brings a late deletion and another leader's status close enough together.
#[tokio::test(start_paused = true)]
async fn of_two_reservations_one_is_renewed_and_shown_before_the_other_goes() {
    let mut store = initial_store(Size { nodes: 0, services: 2, rounds: 0, churn: 0.0 });
    let mut rng = Rng::with_seed(0);
    edit(&mut store, "web".into(), &mut rng);
    for number in 0..2 {
        let services = [json!({"name": "web", "ports": ["80/TCP"]})];
        let spec = json!({"namespace": "default", "pool": "pool", "services": services});
        let reservation = json!({"metadata": {"name": address(number)}, "spec": spec});
        store.create(RESERVATIONS, reservation).unwrap();
    }
    let (before, store) = (store.changes.len(), watch::Sender::new(store));
    let link = Link::new(&store, rng.fork());
    link.conditions().is_faulty = false;
    let _ = timeout(SETTLING, lead(&link, rng)).await;

    let changes = &store.borrow().changes[before..];
    let steps =
        changes.iter().filter(|it| it.key.0 == RESERVATIONS || ingress_ip(&it.object).is_some());
    assert_eq!(
        Vec::from_iter(steps.map(|it| (it.verb, &*it.key.1))),
        [("MODIFIED", "10.0.0.1"), ("MODIFIED", "web"), ("DELETED", "10.0.0.2")]
    );
}

//! Every method of both clouds, and affinity.

use std::{collections::BTreeSet, net::IpAddr, ops::RangeInclusive, time::Instant};

use lab::{
    Attach, Config, Lab, Netns, Pod, ROUTED_VIPS, Service, VIPS, items, scenario, traffic::Stream,
    wait_until,
};
use serde_json::json;

use crate::backend_changes::Flows;

const OCI_POLICY: &str = "oci.oraclecloud.com/loadbalancer-policy";
const OS_METHOD: &str = "loadbalancer.openstack.org/lb-method";

/// Who answers `count` connections, one after the other.
pub fn pods_met(client: &Netns, vip: IpAddr, count: usize) -> Vec<String> {
    client.connect_many(vip, count, |stream| stream.greeting.pod)
}

#[track_caller]
fn assert_rotates(met: &[String], pods: usize) {
    assert_eq!(BTreeSet::from_iter(&met[..pods]).len(), pods, "{met:?}");
    assert_eq!(met[pods..], met[..met.len() - pods]);
}

#[scenario(native)]
fn the_client_address_and_an_even_spread_come_together(attach: Attach) {
    // Five standard deviations.
    spread_evenly(attach, 2_000, 400..=600);
}

#[scenario(full)]
fn ten_thousand_connections_spread_more_evenly_still(attach: Attach) {
    spread_evenly(attach, 10_000, 2_200..=2_800);
}

/// The pods see the client's address, and each of four gets its `share` of the connections.
fn spread_evenly(attach: Attach, connections: usize, share: RangeInclusive<usize>) {
    let lab = Lab::start(attach);
    let pods = lab.pods([1, 2, 2, 2]);
    for policy in ["Cluster", "Local"] {
        lab.apply(&Service::web(&pods).set("externalTrafficPolicy", policy));
        for vip in VIPS {
            assert!(
                policy == "Cluster" || lab.owner(vip).name() != "n1",
                "the node without pods owns {vip}"
            );
            let spread = lab.client.spread(vip, connections);
            assert_eq!(spread.len(), 4);
            assert!(spread.values().all(|count| share.contains(count)), "{policy}: {spread:?}");
        }
    }
}

#[scenario(tc)]
fn round_robin_is_a_true_rotation(attach: Attach) {
    let lab = Lab::start(attach);
    let [pods @ .., other] = lab.pods([0, 1, 2, 2, 1]);
    for (key, value) in [
        (OCI_POLICY, "ROUND_ROBIN"),
        (OS_METHOD, "ROUND_ROBIN"),
        ("oci.oraclecloud.com/load-balancer-type", "lb"),
    ] {
        lab.apply(&Service::web(&pods).annotate(key, value));
        for vip in VIPS {
            for client in [&lab.client, &lab.neighbour, &other, &lab.nodes[0]] {
                assert_rotates(&pods_met(client, vip, 12), 4);
                let flows = [(); 12].map(|()| client.udp(vip));
                let greet = || flows.each_ref().map(|flow| flow.greet().unwrap().pod);
                let first = greet();
                assert_rotates(&first, 4);
                assert_eq!(greet(), first, "a flow keeps its turn");
            }
            assert_eq!(lab.client.spread(vip, 4).len(), 4);
        }
    }

    // Whichever node a connection enters by.
    lab.apply(&Service::web(&pods).at("web", ROUTED_VIPS).ask("method", "round-robin"));
    for vip in ROUTED_VIPS {
        let by_way_of = |turn: usize| {
            lab.route_vips_to(turn % 3);
            lab.client.connect(vip).unwrap().greeting.pod
        };
        assert_rotates(&Vec::from_iter((0..12).map(by_way_of)), 4);
    }
}

/// Waits until every node knows of so many live connections on each pod.
pub fn wait_for_counts<const N: usize>(lab: &Lab, vip: IpAddr, pods: [&Pod; N], counts: [u32; N]) {
    for agent in lab.agents() {
        wait_until(&format!("{} to count {counts:?}", agent.node()), || {
            pods.map(|pod| agent.backend(vip, pod)["connections"].clone())
                == counts.map(serde_json::Value::from)
        });
    }
}

#[scenario(native)]
fn least_connections_counts_across_nodes(attach: Attach) {
    let lab = Lab::start(attach);
    let [a, b, c] = lab.pods([0, 1, 2]);
    for key in [OCI_POLICY, OS_METHOD] {
        for vip in VIPS {
            // No node has chosen these, so only the backend nodes know of them.
            let hold = |pod, client: &Netns, count| {
                lab.apply(&Service::web([pod]));
                client.connect_many(vip, count, |stream| stream)
            };
            let (on_a, on_b) = (hold(&a, &lab.neighbour, 12), hold(&b, &lab.nodes[2], 6));
            lab.apply(&Service::web([&a, &b, &c]).annotate(key, "LEAST_CONNECTIONS"));
            wait_for_counts(&lab, vip, [&a, &b, &c], [12, 6, 0]);
            wait_until("short connections to go to the idle pod", || {
                pods_met(&lab.client, vip, 3).iter().all(|pod| *pod == c.name)
            });

            let held = lab.client.connect_many(vip, 16, |stream| stream);
            let on =
                |pod: &Pod| held.iter().filter(|stream| stream.greeting.pod == pod.name).count();
            assert!(on(&a) == 0 && (4..=6).contains(&on(&b)), "{:?}", [&a, &b, &c].map(on));

            on_a.iter().chain(&on_b).chain(&held).for_each(|stream| stream.echo(100).unwrap());
            drop(on_a);
            wait_until("the emptied pod to get the next ones", || {
                let next: Vec<Stream> = lab.client.connect_many(vip, 6, |stream| stream);
                next.iter().all(|stream| stream.greeting.pod == a.name)
            });
        }
    }
}

pub fn pod_of_each(lab: &Lab, clients: &[IpAddr], vip: IpAddr) -> Vec<String> {
    clients.iter().map(|&client| lab.client.connect_as(client, vip).unwrap().greeting.pod).collect()
}

#[scenario(tc)]
fn each_hash_reads_its_own_fields(attach: Attach) {
    let lab = Lab::start(attach);
    let pods = lab.pods([0, 1, 2]);
    for (key, value, reads_ports) in [
        (OCI_POLICY, "IP_HASH", false),
        (OS_METHOD, "SOURCE_IP", false),
        (OS_METHOD, "SOURCE_IP_PORT", true),
    ] {
        // Its type alone would ask for round robin.
        lab.apply(
            &Service::web(&pods)
                .annotate("oci.oraclecloud.com/load-balancer-type", "lb")
                .annotate(key, value),
        );
        for vip in VIPS {
            assert_eq!(
                lab.client.spread(vip, 60).len(),
                if reads_ports { 3 } else { 1 },
                "{value}"
            );
            assert_eq!(BTreeSet::from_iter(pod_of_each(&lab, &lab.aliases(vip), vip)).len(), 3);
            let from_one_port = [(); 3].map(|()| {
                // A process that another test is starting holds our closed sockets until its exec.
                wait_until("the port to be free", || {
                    lab.client.run("ss --no-header --tcp --all sport = :20000").is_empty()
                });
                let stream = lab.client.connect_from(20_000, (vip, lab::PORT).into()).unwrap();
                socket2::SockRef::from(&stream.socket)
                    .set_linger(Some(Default::default()))
                    .unwrap();
                stream.greeting.pod
            });
            assert_eq!(BTreeSet::from(from_one_port).len(), 1, "{value}");
        }
    }
}

#[scenario(native)]
fn a_client_stays_put_while_backends_are_added(attach: Attach) {
    let lab = Lab::start(attach);
    let [pods @ .., other] = lab.pods([0, 0, 1, 2, 1, 2, 1]);
    let by_field = Service::web([]).at("field", VIPS).set("sessionAffinity", "ClientIP");
    let as_octavia = Service::web([])
        .at("octavia", ROUTED_VIPS)
        .annotate(OS_METHOD, "ROUND_ROBIN")
        .ask("affinity", "SOURCE_IP");
    lab.route_vips_to(0);
    for service in [by_field, as_octavia] {
        lab.apply(&service.clone().with(&pods[..2]));
        let meet = || {
            service.vips.map(|vip| {
                let inside = [&other.netns, &lab.nodes[2]]
                    .map(|client| client.connect(vip).unwrap().greeting.pod);
                let by_udp = lab.client.udp(vip).greet().unwrap().pod;
                [pod_of_each(&lab, &lab.aliases(vip), vip), inside.into(), vec![by_udp]].concat()
            })
        };
        let first = meet();
        assert_eq!(BTreeSet::from_iter(first.concat()).len(), 2);

        lab.apply(&service.clone().with(&pods));
        lab.route_vips_to(1);
        assert_eq!(meet(), first);
        lab.nodes[1].agent.stop();
        lab.nodes[1].agent.start();
        lab.settle();
        assert_eq!(meet(), first, "a restart forgets nobody");

        // Only the clients of a backend that leaves go elsewhere.
        lab.apply(&service.clone().with(&pods[1..]));
        for (before, after) in first.concat().into_iter().zip(meet().concat()) {
            assert_eq!(before == after, before != pods[0].name);
        }
    }
}

#[scenario(tc)]
fn affinity_ends_with_its_timeout(attach: Attach) {
    let lab = Lab::start(attach);
    let service = Service::web(&lab.pods([0, 1, 2]))
        .ask("method", "round-robin")
        .set("sessionAffinity", "ClientIP");
    lab.apply(&service.set("sessionAffinityConfig", json!({"clientIP": {"timeoutSeconds": 3}})));
    let meet = || VIPS.map(|vip| BTreeSet::from_iter(pods_met(&lab.client, vip, 5)));
    let (first, began) = (meet(), Instant::now());
    // Each connection renews it.
    for pause in [1_100, 2_200, 3_300] {
        wait_until("most of the timeout to pass", || began.elapsed().as_millis() > pause);
        assert_eq!(meet(), first);
    }
    let since = Instant::now();
    // Asking would renew it, so nothing but the clock can be waited for.
    wait_until("the timeout to pass", || since.elapsed().as_millis() > 3_100);
    for (first, later) in first.iter().zip(meet()) {
        assert!(
            first.len() == 1 && later.len() == 1 && *first != later,
            "{first:?}, then {later:?}"
        );
    }
}

#[scenario(native)]
fn chosen_flows_outlive_changes_and_their_scheduler_node(attach: Attach) {
    let lab = Lab::start(Config { nodes: 4, ..attach.into() });
    let pods = lab.pods([0, 1, 2, 2]);
    let service = |pods| Service::web(pods).at("web", ROUTED_VIPS);
    lab.route_vips_to(0);
    lab.apply(&service(&pods[..2]));
    let hashed = Flows::open(&lab.client, ROUTED_VIPS, 10);
    lab.apply(&service(&pods[..2]).ask("method", "round-robin"));
    let chosen = Flows::open(&lab.client, ROUTED_VIPS, 10);
    lab.apply(&service(&pods).ask("method", "round-robin"));
    hashed.check();
    chosen.check();

    // The fourth node has no backend, but chooses for a quarter of these clients.
    let from_each = |vip| lab.aliases(vip).into_iter().map(move |client| (client, vip));
    let streams: Vec<_> = ROUTED_VIPS
        .into_iter()
        .flat_map(from_each)
        .map(|(client, vip)| lab.client.connect_as(client, vip).unwrap())
        .collect();
    let found = lab.count(["flow_events", "detoured"])
        - lab.nodes[3].agent.status()["flow_events"]["detoured"].as_u64().unwrap();
    lab.power_off(&lab.nodes[3]);
    for agent in lab.agents() {
        agent.wait_for("n4 to be dead", |status| {
            items(&status["peers"]).any(|peer| peer["alive"] == false)
        });
    }
    streams.iter().for_each(|stream| stream.echo(5_000).unwrap());
    assert!(lab.count(["flow_events", "detoured"]) > found, "the lost node had chosen nothing");
    chosen.check();

    lab.apply(&service(&pods));
    streams.iter().for_each(|stream| stream.echo(5_000).unwrap());
}

//! Established flows stay with their backends when the table changes, across nodes too.

use std::{io::ErrorKind, net::IpAddr};

use lab::{
    Attach, Config, Lab, Netns, ROUTED_VIPS, Service, VIPS, scenario,
    traffic::{Datagrams, Stream},
};

/// Some TCP connections and UDP flows, each with the pod that it began on.
pub struct Flows {
    streams: Vec<Stream>,
    datagrams: Vec<(Datagrams, String)>,
}

impl Flows {
    pub fn open(client: &Netns, vips: [IpAddr; 2], each: usize) -> Self {
        let udp = |vip| {
            let flow = client.udp(vip).connected();
            let pod = flow.greet().unwrap().pod;
            (flow, pod)
        };
        Self {
            streams: vips
                .into_iter()
                .flat_map(|vip| client.connect_many(vip, each, |stream| stream))
                .collect(),
            datagrams: vips
                .into_iter()
                .flat_map(|vip| std::iter::repeat_n(vip, each))
                .map(udp)
                .collect(),
        }
    }

    /// Full-size segments, since a detour must carry those too.
    #[track_caller]
    pub fn check(&self) {
        for stream in &self.streams {
            stream.echo(5_000).unwrap_or_else(|error| {
                panic!("a connection to {} broke: {error}", stream.greeting.pod)
            });
        }
        for (flow, pod) in &self.datagrams {
            assert_eq!(&flow.greet().unwrap().pod, pod, "a UDP flow moved");
        }
    }
}

#[scenario(tc)]
fn flows_outlive_scaling_up_and_down(attach: Attach) {
    let lab = Lab::start(attach);
    let pods = lab.pods([0, 1, 2, 0, 1, 2]);
    lab.apply(&Service::web(&pods[..3]));
    let first = Flows::open(&lab.client, VIPS, 60);
    assert_eq!(lab.count(["flow_events", "detoured"]), 0);

    lab.apply(&Service::web(&pods));
    first.check();
    assert!(
        lab.count(["flow_events", "detoured"]) > 20,
        "too few flows moved for this to show anything"
    );
    let asked = lab.count(["flow_events", "asked"]);
    first.check();
    assert_eq!(lab.count(["flow_events", "asked"]), asked, "an answer is remembered");

    // A rollout: the old pods drain, one by one, until no ready one is left.
    let second = Flows::open(&lab.client, VIPS, 60);
    for ready in (0..6).rev() {
        lab.apply(&pods[ready..].iter().fold(Service::web(&pods[..ready]), Service::terminating));
        first.check();
        second.check();
    }
    // A connection outlives even its endpoint, for as long as the pod does.
    lab.apply(&Service::web([]));
    first.streams.iter().for_each(|stream| stream.echo(5_000).unwrap());
    lab.assert_no_drops_but(&[]);
}

#[scenario(tc)]
fn flows_outlive_a_step_in_the_tables_size(attach: Attach) {
    let lab = Lab::start(attach);
    let pods: Vec<_> = (0..17).map(|index| lab.pod(index % 3)).collect();
    lab.apply(&Service::web(&pods[..16]));
    let below = Flows::open(&lab.client, VIPS, 50);
    lab.apply(&Service::web(&pods));
    let above = Flows::open(&lab.client, VIPS, 50);
    below.check();
    assert!(lab.count(["flow_events", "detoured"]) > 80, "the step moves most buckets");

    lab.apply(&Service::web(&pods[..16]).terminating(&pods[16]));
    above.check();
    below.check();

    // The second step, with backends that exist only on paper: no new flow is opened.
    let mut large =
        Service::web(&pods).annotate("loadbalancer.openstack.org/enable-health-monitor", "false");
    large.endpoints.extend((100..212).map(|n| {
        let mut endpoint = Service::web([&pods[n % 3]]).endpoints.remove(0);
        endpoint.addresses = [format!("10.244.9.{n}"), format!("fd00:9::{n}")]
            .map(|address| address.parse().unwrap());
        endpoint
    }));
    lab.apply(&large);
    above.check();
    below.check();
    lab.assert_no_drops_but(&[]);
}

#[scenario(native)]
fn flows_outlive_nodes_that_disagree_and_a_new_entry_node(attach: Attach) {
    let lab = Lab::start(attach);
    let pods = lab.pods([0, 1, 2, 1, 2, 2]);
    let service = Service::web(&pods[..3]).at("web", ROUTED_VIPS);
    lab.apply(&service);
    lab.route_vips_to(0);
    let flows = Flows::open(&lab.client, ROUTED_VIPS, 40);
    for ahead in &lab.nodes {
        ahead.agent.apply(&service.clone().with(&pods));
        for entry in 0..3 {
            lab.route_vips_to(entry);
            flows.check();
            Flows::open(&lab.client, ROUTED_VIPS, 10).check();
        }
    }
    lab.assert_no_drops_but(&[]);
}

#[scenario(native)]
fn flows_outlive_a_node_that_joins_with_its_backends(attach: Attach) {
    let lab = Lab::wire(attach);
    let pods = lab.pods([0, 1, 2]);
    lab.declare_nodes(&lab.nodes[..2]);
    lab.nodes[..2].iter().for_each(|node| node.agent.spawn());
    lab.settle();
    lab.apply(&Service::web(&pods[..2]));
    let flows = Flows::open(&lab.client, VIPS, 40);

    lab.declare_nodes(&lab.nodes);
    lab.apply(&Service::web(&pods));
    lab.nodes[2].agent.start();
    lab.settle();
    flows.check();
    assert!(lab.nodes[2].agent.status()["flow_events"]["detoured"].as_u64() > Some(20));
    assert_eq!(lab.client.spread(VIPS[0], 100).len(), 3);
}

#[scenario(tc)]
fn flows_outlive_a_change_of_policy(attach: Attach) {
    let lab = Lab::start(attach);
    let service = Service::web(&lab.pods([0, 1, 2])).at("web", ROUTED_VIPS);
    lab.route_vips_to(0);
    let mut flows = Vec::new();
    for policy in [
        service.clone().set("externalTrafficPolicy", "Local"),
        service.clone(),
        service.clone().hashing("TWO_TUPLE"),
    ] {
        lab.apply(&policy);
        flows.push(Flows::open(&lab.client, ROUTED_VIPS, 20));
        flows.iter().for_each(Flows::check);
    }
    lab.assert_no_drops_but(&[]);
}

#[scenario(native)]
fn flows_outlive_the_node_that_knew_where_they_were(attach: Attach) {
    let lab = Lab::start(attach);
    let [holder, between, last] = &lab.pods([0, 1, 2]);
    let service = Service::web([holder]).at("web", ROUTED_VIPS);
    lab.route_vips_to(0);
    lab.apply(&service);
    let flows = Flows::open(&lab.client, ROUTED_VIPS, 5);
    lab.apply(&service.clone().with([between]).terminating(holder));
    flows.check();

    lab.power_off(&lab.nodes[1]);
    lab.agents().for_each(|agent| {
        agent.wait_for("n2 dead", |status| {
            lab::items(&status["peers"]).any(|peer| peer["alive"] == false)
        })
    });
    lab.apply(&service.with([last]).terminating(holder));
    flows.check();
}

#[scenario(native)]
fn flows_from_inside_outlive_scaling(attach: Attach) {
    let lab = Lab::start(attach);
    let pods = [
        lab.pod(0),
        lab.pod(1),
        lab.host_network_pod(1),
        lab.pod(2),
        lab.host_network_pod(0),
        lab.host_network_pod(2),
    ];
    lab.apply(&Service::web(&pods[..3]));
    let flows = [&pods[0].netns, &pods[3], &lab.nodes[0], &lab.nodes[2]]
        .map(|client| Flows::open(client, VIPS, 15));
    lab.apply(&pods[..3].iter().fold(Service::web(&pods[3..]), Service::terminating));
    flows.iter().for_each(Flows::check);
    lab.assert_no_drops_but(&[]);
}

#[scenario(tc)]
fn a_local_services_flows_outlive_their_nodes_last_backend(attach: Attach) {
    let lab = Lab::start(Config { nodes: 2, ..attach.into() });
    let [here, there] = &lab.pods([0, 1]);
    let service =
        Service::web([there]).at("web", ROUTED_VIPS).set("externalTrafficPolicy", "Local");
    lab.route_vips_to(0);
    lab.apply(&service);
    let steered = Flows::open(&lab.client, ROUTED_VIPS, 20);
    lab.apply(&service.clone().with([here, there]));
    let kept = Flows::open(&lab.client, ROUTED_VIPS, 20);
    assert!(kept.streams.iter().all(|stream| stream.greeting.pod == here.name));
    steered.check();
    lab.apply(&service.terminating(here));
    kept.check();
    steered.check();
    lab.assert_no_drops_but(&[]);
}

/// Also from plain hosts, which do not forward.
#[scenario(native)]
fn a_flow_that_nobody_holds_gets_a_reset(attach: Attach) {
    let lab = Lab::start(Config { node_families: [true, false], ..attach.into() });
    let pods = [0, 1, 2].map(|node| lab.host_network_pod(node));
    for node in &lab.nodes {
        node.sysctl("ipv4/ip_forward", "0");
        node.sysctl("ipv6/conf/all/forwarding", "0");
    }
    lab.apply(&Service::web(&pods));
    let clients = [&lab.client, &lab.neighbour, &lab.nodes[0]];
    let streams: Vec<_> = clients
        .iter()
        .flat_map(|client| VIPS.map(|vip| client.connect_many(vip, 20, |stream| stream)))
        .flatten()
        .collect();
    lab.nodes.iter().for_each(|node| node.lose_flows());
    for stream in streams {
        let error = stream.echo(100).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConnectionReset, "{:?}", stream.socket);
    }
    lab.assert_no_drops_but(&["unknown_flow"]);
}

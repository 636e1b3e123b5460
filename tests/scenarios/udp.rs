//! "UDP flows stick to dead pods" (kubernetes/kubernetes#139628).

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use lab::{
    Attach, Lab, PORT, Pod, Service, VIPS, scenario, traffic::Datagrams, wait_for, wait_until,
};

/// One-way flows from fixed ports.
struct Senders<'a> {
    flows: Vec<Datagrams>,
    pods: &'a [Pod],
    serial: Cell<usize>,
}

impl Senders<'_> {
    /// Sends a datagram on each flow, and returns a way to tell who has heard each.
    fn send(&self) -> impl Fn() -> Option<Vec<usize>> {
        let serial = self.serial.replace(self.serial.get() + 1);
        let notes: Vec<_> =
            (0..self.flows.len()).map(|flow| format!("{serial} on {flow}")).collect();
        for (flow, note) in self.flows.iter().zip(&notes) {
            flow.send(format!("!{note}").as_bytes());
        }
        move || {
            let heard: Vec<_> = self.pods.iter().map(Pod::heard).collect();
            notes.iter().map(|note| heard.iter().position(|heard| heard.contains(note))).collect()
        }
    }

    /// The index of each flow's pod.
    fn locate(&self) -> Vec<usize> {
        wait_for("every datagram to arrive", self.send())
    }
}

#[scenario(native)]
fn a_one_way_flow_moves_when_its_pod_leaves_and_at_no_other_time(attach: Attach) {
    let lab = Lab::start(attach);
    let pods = lab.pods([0, 1, 2, 1]);
    let inside = lab.pod(0);
    let from = |client: &lab::Netns| {
        (5000..5008)
            .flat_map(|port| VIPS.map(|vip| client.udp_from(port, (vip, PORT).into())))
            .collect::<Vec<_>>()
    };
    let flows =
        [&lab.client, &inside, &lab.nodes[0], &lab.nodes[2]].into_iter().flat_map(from).collect();
    let senders = Senders { flows, pods: &pods, serial: Cell::new(0) };
    let all_at = |pod: usize| vec![pod; senders.flows.len()];

    // Before the Service exists, so that conntrack has entries for them.
    let _ = senders.send();
    lab.apply(&Service::web([&pods[0]]));
    wait_until("the VIPs to answer", || VIPS.iter().all(|&vip| lab.client.can_ping(vip)));
    assert_eq!(senders.locate(), all_at(0));

    // The pod is replaced by one on another node.
    let edited = Instant::now();
    lab.write("web.yaml", &Service::web([&pods[1]]).manifest());
    let mut rounds = Vec::new();
    wait_until("the flows to move", || {
        rounds.push(senders.send());
        rounds.iter().any(|heard_by| heard_by() == Some(all_at(1)))
    });
    assert!(
        edited.elapsed() < lab::scaled(Duration::from_secs(1)),
        "it took {:?}",
        edited.elapsed()
    );

    // To zero and back, with another pod.
    lab.apply(&Service::web([]));
    let lost = senders.send();
    lab.apply(&Service::web([&pods[2]]));
    assert_eq!((senders.locate(), lost()), (all_at(2), None));

    // Pods are added, among them the flows' first. That moves nothing, and nor does a restart.
    lab.apply(&Service::web(&pods));
    assert_eq!(senders.locate(), all_at(2));
    for node in &lab.nodes {
        node.agent.stop();
        assert_eq!(senders.locate(), all_at(2));
        node.agent.start();
        lab.settle();
        assert_eq!(senders.locate(), all_at(2));
    }

    // Their pod leaves, and they spread. It returns, and they stay.
    lab.apply(&Service::web([&pods[0], &pods[1], &pods[3]]));
    let spread = senders.locate();
    assert!(!spread.contains(&2) && [0, 1, 3].iter().all(|pod| spread.contains(pod)));
    lab.apply(&Service::web(&pods));
    assert_eq!(senders.locate(), spread);
}

/// Meanwhile the flow may have gone elsewhere, and the address may now be another pod's.
#[scenario(tc)]
fn a_pod_that_left_and_returned_has_no_claim_on_its_old_flows(attach: Attach) {
    let lab = Lab::start(lab::Config { nodes: 1, ..attach.into() });
    let pods = lab.pods([0, 0]);
    lab.apply(&Service::web(&pods[..1]));
    let flows = (5000..5030).map(|port| lab.client.udp_from(port, (VIPS[0], PORT).into()));
    let senders = Senders { flows: flows.collect(), pods: &pods, serial: Cell::new(0) };
    assert_eq!(senders.locate(), [0; 30]);
    lab.apply(&Service::web(&pods[1..]));
    lab.apply(&Service::web(&pods));
    assert!(senders.locate().contains(&1));
}

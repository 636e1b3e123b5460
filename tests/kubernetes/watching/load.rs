//! "Leases overload the API client and VIPs go dark" (cilium/cilium#26586).

use std::{collections::BTreeSet, time::Duration};

use lab::{Agent, items, kubernetes::Plain, wait_until};
use serde_json::{Value, json};

use super::{
    api_proxy::{ApiProxy, Behaviour},
    check, complains, is, requests, serve, wire,
};

const LEASE: &str = "/apis/coordination.k8s.io/v1/namespaces/default/leases/penstock";

#[test]
#[ignore = "--full"]
fn idle_requests_do_not_grow_with_services() {
    let cluster = wire(1);
    let (lab, _controller) = (&cluster.lab, cluster.controller(&[]));
    let (agent, pods) = (&lab.nodes[0].agent, lab.pods([0]));
    cluster.start_agents(&cluster.kubeconfig_for("agent"));
    let vip = serve(&cluster, &pods);
    let with_one = idle_load(&cluster);

    cluster.pool("far", &["198.18.0.0/22"]);
    for count in 2..=500 {
        cluster.add_service(&format!("web-{count}"), json!({}));
        if count % 100 == 0 {
            agent.wait_for("the Services", |status| items(&status["services"]).count() == count);
        }
    }
    let with_many = idle_load(&cluster);
    println!("with 1 Service {with_one:?}, with 500 {with_many:?}");
    assert_eq!(with_many, with_one);
    lab.client.connect(vip).unwrap();
}

#[derive(Debug, PartialEq)]
struct Load {
    watches: usize,
    /// All but watches, the agent's API health check, and the renewals of the Lease that measure the time.
    requests: usize,
}

/// That of the agents and the controller together, once they have finished their work.
fn idle_load(cluster: &Plain) -> Load {
    let all = || ["agent", "controller"].into_iter().flat_map(|user| requests(cluster, user));
    let is_timed = |it: &Value| it["requestURI"] == "/livez" || is(it, "patch", "leases");
    let work = || all().filter(|it| it["verb"] != "watch" && !is_timed(it)).count();
    let work_during = |renewals| {
        let before = work();
        for _ in 0..renewals {
            let last = cluster.get(LEASE).unwrap();
            wait_until("the Lease to be renewed", || cluster.get(LEASE).unwrap() != last);
        }
        work() - before
    };
    wait_until("the work to end", || work_during(1) == 0);
    let watches = || all().filter(|it| it["verb"] == "watch");
    let (earlier, requests) = (watches().count(), work_during(3));
    let begun = watches().count() - earlier;
    // Each watch is renewed once a minute, so it is their number that must not grow.
    let subject = |watch: Value| format!("{} {}", watch["user"]["username"], watch["objectRef"]);
    let watches = BTreeSet::from_iter(watches().map(subject)).len();
    // The controller has two of the pools.
    assert!(begun <= watches + 1, "{begun} watches were begun");
    Load { requests, watches }
}

#[test]
fn an_overloaded_or_slow_api_server_moves_no_address() {
    let cluster = wire(2);
    let (lab, proxy) = (&cluster.lab, ApiProxy::start(&cluster));
    let (pods, _controller) = (lab.pods([0, 1]), cluster.controller_by(&proxy.kubeconfig, &[]));
    cluster.start_agents(&proxy.kubeconfig);
    let vip = serve(&cluster, &pods);
    let streams = lab.client.connect_many(vip, 10, |stream| stream);
    let moves = |agent: &Agent| agent.log().matches(&format!("answering for {vip}")).count();
    let state = || (lab.owner(vip).name(), Vec::from_iter(lab.agents().map(moves)));
    let before = state();

    proxy.set(Behaviour::Overloaded);
    cluster.set_backends("web", &pods[..1]);
    cluster.add_service("late", json!({}));
    cluster.set_backends("late", &pods[1..]);
    for agent in lab.agents() {
        agent.wait_for("the refusals", |status| complains(status, "Too many requests"));
    }
    wait_until("everyone to have tried a few times", || proxy.turned_away() > 100);
    check(&streams);
    assert_eq!(lab.client.spread(vip, 40).len(), 2);

    proxy.set(Behaviour::Slow(Duration::from_secs(5)));
    cluster.wait_for_rotation(vip, &pods[..1]);
    let late = cluster.address("late");
    cluster.wait_for_rotation(late, &pods[1..]);
    lab.client.connect(late).unwrap();
    check(&streams);
    assert_eq!(state(), before);
}

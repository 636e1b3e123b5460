//! "Traffic keeps going to pods on a dead node" (metallb/metallb#2796).

mod dialects;
mod protocols;
mod responder;

use lab::{Attach, Lab, Pod, Service, VIPS, items, scenario, wait_for, wait_until};

fn wait_for_state(lab: &Lab, pod: &Pod, state: &str) {
    let all_agree = || {
        VIPS.iter().all(|&vip| lab.agents().all(|agent| agent.backend(vip, pod)["state"] == state))
    };
    wait_until(&format!("every node to find {} {state}", pod.name), all_agree);
}

fn assert_served_by(lab: &Lab, pods: &[&Pod]) {
    for vip in VIPS {
        let spread = lab.client.spread(vip, 100);
        assert!(spread.keys().eq(pods.iter().map(|pod| &pod.name)), "{spread:?}");
    }
}

#[scenario(tc)]
fn a_silent_pod_leaves_after_its_retries_and_returns_with_hysteresis(attach: Attach) {
    let lab = Lab::start(attach);
    let [a, silent, c] = &lab.pods([0, 1, 2]);
    lab.apply(&Service::web([a, silent, c]).checked_often(3));
    assert_served_by(&lab, &[a, silent, c]);

    // One status holds both a backend's state and its health checks, so the counts are exact.
    let backend_node = &lab.nodes[1].agent;
    let checks_when = |count: &str, what: &str, condition: &dyn Fn(&serde_json::Value) -> bool| {
        let backend =
            wait_for(what, || Some(backend_node.backend(VIPS[0], silent)).filter(condition));
        (backend["probes"][count].as_u64().unwrap(), backend["in_rotation"] == true)
    };
    silent.block("meta l4proto { tcp, udp }");
    assert_eq!(
        checks_when("failed", "the first failure", &|backend| backend["error"].is_string()),
        (1, true)
    );
    assert_eq!(
        checks_when("failed", "its removal", &|backend| backend["state"] == "unhealthy"),
        (3, false)
    );
    wait_for_state(&lab, silent, "unhealthy");
    assert_served_by(&lab, &[a, c]);

    let (passed, _) = checks_when("passed", "its probes", &|_| true);
    silent.unblock();
    assert_eq!(
        checks_when("passed", "its return", &|backend| backend["state"] == "healthy"),
        (passed + 3, true)
    );
    wait_for_state(&lab, silent, "healthy");
    assert_served_by(&lab, &[a, silent, c]);

    // If every health check fails, the Ready pods stay in use. These rules bar the nodes alone.
    for pod in [a, silent, c] {
        pod.block("ip saddr 10.244.0.0/16 tcp dport 8080 drop; ip6 saddr fd00::/16 tcp dport 8080");
    }
    [a, silent, c].into_iter().for_each(|pod| wait_for_state(&lab, pod, "unhealthy"));
    assert_served_by(&lab, &[a, silent, c]);
    for agent in lab.agents() {
        let warning = "all its backends failing";
        assert!(agent.describe().contains(warning) && agent.log().contains(warning));
    }
}

#[scenario(native)]
fn a_dead_node_loses_its_backends_but_a_dead_agent_does_not(attach: Attach) {
    let lab = Lab::start(attach);
    let [a, b, c] = &lab.pods([0, 1, 2]);
    lab.apply(&Service::web([a, b, c]));

    lab.nodes[0].agent.kill();
    lab.power_off(&lab.nodes[1]);
    wait_for_state(&lab, b, "node-down");
    lab.nodes[2].agent.wait_for("both agents silent", |status| {
        items(&status["peers"]).all(|peer| peer["agent_alive"] == false)
    });
    let peers = lab.nodes[2].agent.status()["peers"].clone();
    let seen: Vec<_> =
        items(&peers).map(|peer| (peer["alive"] == true, peer["agent_alive"] == true)).collect();
    assert_eq!(seen, [(true, false), (false, false)]);
    wait_until("the survivor to take the addresses", || {
        VIPS.iter().all(|&vip| lab.client.can_ping(vip))
    });
    assert_served_by(&lab, &[a, c]);
}

#[scenario(tc)]
fn a_ready_endpoint_is_checked_at_once_and_udp_only_on_request(attach: Attach) {
    let lab = Lab::start(lab::Config { nodes: 1, ..attach.into() });
    let ([pod], agent) = (lab.pods([0]), &lab.nodes[0].agent);
    pod.nft("table inet closed { chain in { type filter hook input priority 0; th dport 8080 reject; }; }\n");
    let backend = |status: &serde_json::Value, frontend: usize| {
        status["services"][0]["frontends"][frontend]["backends"][0].clone()
    };

    // At the default interval, the second health check is ten seconds away.
    lab.apply(&Service::web([&pod]));
    agent.wait_for("a failed probe", |status| backend(status, 0)["probes"]["failed"] == 1);
    let status = agent.status();
    assert_eq!(
        (&backend(&status, 0)["state"], &backend(&status, 0)["error"]),
        (&"healthy".into(), &"connection refused".into())
    );
    assert!(backend(&status, 1)["probes"].is_null());

    // UDP follows the health check of the same port, and with none to follow it is not called healthy.
    lab.apply(&Service::web([&pod]).ask("health-interval", "100ms"));
    agent.wait_for("UDP to follow TCP", |status| backend(status, 1)["state"] == "unhealthy");
    lab.apply(&Service::web([&pod]).over("UDP"));
    let alone = backend(&agent.status(), 0);
    assert_eq!((&alone["state"], &alone["in_rotation"]), (&"unprobed".into(), &true.into()));

    let monitored =
        Service::web([&pod]).annotate("loadbalancer.openstack.org/enable-health-monitor", "true");
    lab.apply(&monitored.checked_often(1));
    agent.wait_for("the UDP backend failing", |status| backend(status, 1)["state"] == "unhealthy");
    pod.nft("delete table inet closed\n");
    agent.wait_for("the UDP backend passing", |status| backend(status, 1)["state"] == "healthy");
}

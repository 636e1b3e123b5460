//! "The API server goes down and takes the VIPs with it" (cilium/cilium#40735).

use std::{
    fs, thread,
    time::{Duration, Instant},
};

use lab::{Agent, Attach, Config, kubernetes::Plain, load::Load, scaled, wait_until};

use super::{complains, serve, wire};

/// The time that the manual gives, and some to ask in.
const NOTICED_WITHIN: Duration = Duration::from_secs(17);

fn staleness(agent: &Agent) -> u64 {
    let (_, metrics) = agent.http("GET", "/metrics").unwrap();
    let value = metrics.lines().find_map(|it| it.strip_prefix("penstock_objects_stale_seconds "));
    value.unwrap().parse().unwrap()
}

#[test]
fn without_an_api_server_new_connections_work_within_a_second_of_a_power_loss() {
    let cluster = Plain::wire(Config { alone: true, ..Attach::Native.into() });
    let (lab, _controller) = (&cluster.lab, cluster.controller(&[]));
    let pods = lab.pods([0, 1, 2]);
    cluster.start_agents(&cluster.kubeconfig_for("agent"));
    let vip = serve(&cluster, &pods);
    let (owner, load) = (lab.owner(vip), Load::start(&lab.client, &[vip]));

    cluster.stop_api();
    load.excuse(&pods.iter().find(|pod| pod.node == owner.name()).unwrap().name);
    lab.power_off(owner);
    let outage = load.outage(Instant::now(), scaled(Duration::from_millis(1500)));
    assert!(outage > Duration::ZERO && outage < scaled(Duration::from_secs(1)), "{outage:?}");
    load.check();
}

#[test]
#[ignore = "--full"]
fn failover_needs_no_api_server() {
    let cluster = wire(3);
    let (lab, _controller) = (&cluster.lab, cluster.controller(&[]));
    let pods = lab.pods([0, 1, 2]);
    cluster.start_agents(&cluster.kubeconfig_for("agent"));
    let vip = serve(&cluster, &pods);
    let owner = lab.owner(vip);
    let (lost, left): (Vec<_>, Vec<_>) = pods.iter().partition(|pod| pod.node == owner.name());
    let others: Vec<_> = lab.agents().filter(|agent| agent.node() != owner.name()).collect();
    let (restarted, steady) = (others[0], others[1]);
    let load = Load::start(&lab.client, &[vip]);
    assert!(lab.agents().all(|agent| staleness(agent) == 0));

    // As in a loss of power, no watch is told: not now, and not when the cable is back.
    cluster.netns.sysctl("ipv4/tcp_orphan_retries", "1");
    lab.switch.ip("link set control-port down");
    let cut = Instant::now();
    cluster.stop_api();
    thread::scope(|scope| {
        scope.spawn(|| {
            wait_until("the silence to be noticed", || staleness(steady) > 0);
            assert!(cut.elapsed() < scaled(NOTICED_WITHIN), "{:?}", cut.elapsed());
        });
        restarted.stop();
        restarted.start();
        lab.settle();
        cluster.wait_for_rotation(vip, &pods);
        load.assert_undisturbed(cut);
        assert!(staleness(restarted) >= 3, "its objects are older than it is");

        load.excuse(&lost[0].name);
        lab.power_off(owner);
        cluster.wait_for_rotation(vip, left.iter().copied());
        assert_ne!(lab.owner(vip).name(), owner.name());
        assert_eq!(lab.client.spread(vip, 40).len(), 2);
    });

    assert!(complains(&steady.status(), "cannot watch"));
    let (absent, first) = (cut.elapsed().as_secs(), staleness(steady));
    assert!(first >= absent, "it counts from the last answer, and {first} is less than {absent}");
    assert!(steady.describe().contains("last known to be current"));
    cluster.start_api();
    cluster.set_backends("web", [left[0]]);
    wait_until("the staleness to rise", || staleness(steady) > first);

    lab.switch.ip("link set control-port up");
    cluster.wait_for_rotation(vip, [left[0]]);
    for agent in lab.agents() {
        wait_until("the objects to be current", || staleness(agent) == 0);
        assert!(!complains(&agent.status(), "cannot watch"));
    }
    load.check();

    // A server that closes its connections is missed at once.
    cluster.stop_api();
    let stopped = Instant::now();
    wait_until("the objects to be stale", || lab.agents().all(|agent| staleness(agent) > 0));
    assert!(stopped.elapsed() < scaled(Duration::from_secs(5)));

    // The control: an agent without its saved state cannot take over.
    let owner = lab.owner(vip);
    let heir = lab.agents().find(|agent| agent.node() != owner.name()).unwrap();
    heir.stop();
    fs::remove_file(heir.path("state").join("state.json")).unwrap();
    heir.spawn();
    lab.power_off(owner);
    // Longer than an agent waits for its peers.
    thread::sleep(scaled(Duration::from_secs(3)));
    assert_eq!(heir.status()["ready"], false);
    assert!(lab.client.is_ignored_by(vip));
}

//! An agent that is in trouble says so for as long as that lasts, and one that is not does no work.

use std::{
    fs::{self, File},
    io::Write,
    thread,
    time::Duration,
};

use aya::maps::{HashMap, Map, MapData};
use lab::{Agent, Attach, Config, Lab, ROUTED_VIPS, Service, scaled, scenario, wait_until};
use lb_common::maps::Frontend;
use nix::{
    mount::{MsFlags, mount},
    sys::stat::Mode,
    unistd::mkfifo,
};
use serde_json::json;

fn lone_node() -> Lab {
    Lab::wire(Config { nodes: 1, ..Attach::Tc.into() })
}

#[test]
fn a_save_that_fails_is_a_problem_until_it_is_mended() {
    let lab = lone_node();
    let agent = &lab.nodes[0].agent;
    let state = agent.path("state");
    fs::create_dir(&state).unwrap();
    mount(Some("state"), &state, Some("tmpfs"), MsFlags::empty(), Some("size=64k")).unwrap();
    lab.start_agents();
    lab.apply(&Service::web(&lab.pods([0])));

    fs::write(state.join("junk"), [0; 1 << 16]).unwrap_err();
    let drain = agent.penstock(&["drain", "--timeout=1s"]);
    let complaint = String::from_utf8_lossy(&drain.stderr);
    assert!(!drain.status.success() && complaint.contains("cannot save"), "{complaint}");
    // By then, no change is left that would start a save of its own.
    thread::sleep(scaled(Duration::from_secs(2)));
    assert!(agent.status()["problems"][0].as_str().unwrap().contains("state.json: No space left"));

    fs::remove_file(state.join("junk")).unwrap();
    agent.wait_for("no problem", |status| status["problems"] == json!([]));
    agent.kill();
    agent.start();
    assert_eq!(agent.status()["draining"], true);
}

/// The loop reads the key file, and so waits for as long as that is a pipe that nobody opens.
#[test]
fn healthz_fails_while_the_main_loop_is_stuck() {
    let lab = lone_node();
    let agent = &lab.nodes[0].agent;
    let key = agent.path("key");
    agent.set_flags(&["--attach=tc", &format!("--key-file={}", key.display())]);
    lab.start_agents();
    let health = || agent.http("GET", "/healthz").unwrap();
    assert_eq!(health(), (200, "ok\n".into()));

    mkfifo(&key, Mode::S_IRWXU).unwrap();
    wait_until("/healthz to fail", || health().0 == 503);
    assert!(health().1.contains("stuck"));
    let mut pipe = File::options().write(true).open(&key).unwrap();
    fs::remove_file(&key).and_then(|()| pipe.write_all(b"short")).unwrap();
    drop(pipe);
    wait_until("/healthz to pass", || health().0 == 200);
}

fn reconciles(agent: &Agent) -> String {
    let (_, metrics) = agent.http("GET", "/metrics").unwrap();
    let mut lines = metrics.lines();
    lines.find(|it| it.starts_with("penstock_reconcile_duration_seconds_count")).unwrap().into()
}

#[test]
fn a_lasting_warning_causes_no_reconcile() {
    let lab = lone_node();
    let agent = &lab.nodes[0].agent;
    lab.start_agents();
    // The host's network takes a moment to come to rest.
    wait_until("2.5 s without a reconcile after a new problem", || {
        let _ = fs::remove_file(agent.path("manifests").join("broken.yaml"));
        agent.wait_for("no problem", |status| status["problems"] == json!([]));
        thread::sleep(scaled(Duration::from_millis(300)));
        lab.write("broken.yaml", "kind: [");
        agent.wait_for("the problem", |it| it["problems"].to_string().contains("broken.yaml"));
        let before = reconciles(agent);
        thread::sleep(scaled(Duration::from_millis(2500)));
        reconciles(agent) == before
    });
}

#[scenario(native)]
fn after_a_change_from_local_to_cluster_flows_stay_and_steering_is_plain_again(attach: Attach) {
    let lab = Lab::start(attach);
    let (pods, entry) = (lab.pods([0, 1, 2]), &lab.nodes[0]);
    let service = Service::web(&pods).at("web", ROUTED_VIPS);
    lab.route_vips_to(0);
    lab.apply(&service.clone().set("externalTrafficPolicy", "Local"));
    let streams = lab.client.connect_many(ROUTED_VIPS[0], 30, |stream| stream);
    let flows = Vec::from_iter((0..30).map(|_| lab.client.udp(ROUTED_VIPS[0])));
    let all_stay = || {
        assert!(flows.iter().all(|flow| flow.greet().unwrap().pod == pods[0].name));
        assert!(streams.iter().all(|stream| stream.echo(1).is_ok()));
    };
    let preferring = || {
        let map = MapData::from_pin(entry.pin("frontends")).unwrap();
        let map = Map::from_map_data(map).unwrap();
        let map = HashMap::<_, [u8; 20], [u8; size_of::<Frontend>()]>::try_from(map).unwrap();
        let frontends =
            map.iter().flatten().map(|(_, it)| bytemuck::pod_read_unaligned::<Frontend>(&it));
        frontends.filter(|frontend| frontend.prefers_local.is_set()).count()
    };
    all_stay();
    assert_eq!(preferring(), 4);

    lab.apply(&service.set("externalTrafficPolicy", "Cluster"));
    wait_until("the entry node to steer by its table alone", || {
        all_stay();
        preferring() == 0
    });
    all_stay();
    assert_eq!(lab.client.spread(ROUTED_VIPS[0], 60).len(), 3);
}

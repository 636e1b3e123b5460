//! Ended and idle flows are garbage-collected, and only those.

use lab::{Attach, Config, Lab, Service, VIPS, scenario, wait_until};
use socket2::SockRef;

#[scenario(tc)]
fn ended_and_idle_flows_are_collected(attach: Attach) {
    let flags = vec!["--linger=200ms", "--udp-idle=2s", "--sweep-interval=100ms"];
    let lab = Lab::start(Config { nodes: 1, flags, ..attach.into() });
    let (pods, agent) = (lab.pods([0]), &lab.nodes[0].agent);
    lab.apply(&Service::web(&pods));
    let wait_for_flows = |established: u64, half_open: u64| {
        agent.wait_for(&format!("{established} and {half_open} flows"), |status| {
            status["flows"]["established"] == established
                && status["flows"]["half_open"] == half_open
        });
    };

    let open = |count| {
        VIPS.into_iter()
            .flat_map(|vip| lab.client.connect_many(vip, count, |stream| stream))
            .collect::<Vec<_>>()
    };
    let (kept, closed, reset) = (open(5), open(10), open(10));
    wait_for_flows(50, 0);
    drop(closed);
    wait_for_flows(30, 0);
    reset.into_iter().for_each(|stream| {
        SockRef::from(&stream.socket).set_linger(Some(Default::default())).unwrap()
    });
    wait_for_flows(10, 0);

    // A flow's second datagram establishes it.
    let [once, twice, busy] = [(); 3].map(|()| lab.client.udp(VIPS[0]));
    [&once, &twice, &twice, &busy, &busy].iter().for_each(|flow| drop(flow.greet().unwrap()));
    wait_for_flows(12, 1);
    wait_until("the idle UDP flows to go", || {
        busy.greet().unwrap();
        agent.status()["flows"]
            == serde_json::json!({"established": 11, "half_open": 0, "detours": 0})
    });
    assert_eq!(lab.count(["flow_events", "opened"]), 53, "the busy flow was never forgotten");
    kept.iter().for_each(|stream| stream.echo(100).unwrap());
}

#[scenario(native)]
fn a_full_table_costs_no_connection(attach: Attach) {
    let lab = Lab::start(Config {
        nodes: 1,
        flags: vec!["--max-flows=16", "--linger=1h", "--sweep-interval=1s"],
        ..attach.into()
    });
    lab.apply(&Service::web(&lab.pods([0])));
    let streams = lab.client.connect_many(VIPS[0], 100, |stream| stream);
    streams.iter().for_each(|stream| stream.echo(10_000).unwrap());
    assert_eq!(lab.count(["flow_events", "established"]), 16);
    assert!(lab.count(["flow_events", "table_full"]) >= 84);

    // Closed flows make room at once, and the silent ones that found none move in.
    let silent: Vec<_> = streams.into_iter().skip(88).collect();
    lab.nodes[0].agent.wait_for("only the open flows, all of them safe", |status| {
        status["flows"]["established"] == 12 && status["flows"]["half_open"] == 0
    });
    silent.iter().for_each(|stream| stream.echo(10_000).unwrap());
    lab.assert_no_drops_but(&["unknown_flow"]);
}

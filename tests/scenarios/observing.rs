//! Metrics, and the trace of single packets.

use std::os::unix::fs::PermissionsExt;

use lab::{Agent, Attach, Config, Lab, Service, VIPS, wait_until};

in_both_modes!(metrics_count_what_was_sent, packets_are_traced_only_when_asked);

/// The sum of the samples whose lines contain all these parts.
fn sum(agent: &Agent, parts: &[&str]) -> f64 {
    let (status, text) = agent.http("GET", "/metrics").unwrap();
    assert_eq!(status, 200);
    let samples: Vec<f64> = (text
        .lines()
        .filter(|line| line.starts_with(parts[0]) && parts.iter().all(|part| line.contains(part))))
    .map(|line| line.rsplit(' ').next().unwrap().parse().unwrap())
    .collect();
    assert!(!samples.is_empty(), "no sample has {parts:?} in\n{text}");
    samples.iter().sum()
}

fn metrics_count_what_was_sent(attach: Attach) {
    let lab =
        Lab::start(Config { nodes: 2, flags: vec!["--sweep-interval=100ms"], ..attach.into() });
    let pods = lab.pods([1]);
    lab.apply(&Service::web(&pods).at("web", lab::ROUTED_VIPS));
    lab.route_vips_to(0);
    let (entry, home, vip) = (&lab.nodes[0].agent, &lab.nodes[1].agent, lab::ROUTED_VIPS[0]);

    let flow = lab.client.udp(vip);
    (0..10).for_each(|_| drop(flow.exchange(&[b'='; 72]).unwrap()));
    lab.client.connect_from(0, (vip, 81).into()).unwrap_err();

    let frontend = r#"namespace="default",service="web",frontend="203.0.113.1:80/UDP""#;
    assert_eq!(sum(entry, &["penstock_frontend_packets_total", frontend]), 10.0);
    assert_eq!(sum(entry, &["penstock_frontend_bytes_total", frontend]), 1000.0);
    assert_eq!(sum(home, &["penstock_frontend_packets_total"]), 0.0);
    for direction in [r#"direction="request""#, r#"direction="reply""#] {
        let backend = r#"backend="10.244.2.11:8080""#;
        assert_eq!(
            sum(home, &["penstock_backend_packets_total", frontend, backend, direction]),
            10.0
        );
        assert_eq!(
            sum(home, &["penstock_backend_bytes_total", frontend, backend, direction]),
            1000.0
        );
    }
    assert_eq!(
        [
            sum(entry, &["penstock_drops_total", "closed_port"]),
            sum(entry, &["penstock_drops_total"])
        ],
        [1.0; 2]
    );
    wait_until("the flow to be counted", || sum(home, &["penstock_flows", "established"]) == 1.0);
    assert_eq!(sum(entry, &["penstock_flows"]), 0.0, "an entry node holds no state");
    wait_until("the probes to be counted", || {
        sum(home, &["penstock_probes_total", "passed"]) >= 2.0
    });
    let mode = if attach == Attach::Native { r#"mode="native""# } else { r#"mode="tc""# };
    assert_eq!(sum(entry, &["penstock_attach_mode", r#"interface="eth0""#, mode]), 1.0);
    assert!(sum(entry, &["penstock_reconcile_duration_seconds_count"]) > 0.0);

    assert_eq!(
        [entry.http("POST", "/metrics"), entry.http("GET", "/status")]
            .map(|answer| answer.unwrap().0),
        [405, 404]
    );
    let socket = entry.folder("state").join("agent.sock").metadata().unwrap();
    assert_eq!(socket.permissions().mode() & 0o777, 0o600);
}

fn packets_are_traced_only_when_asked(attach: Attach) {
    let lab = Lab::start(Config { nodes: 1, ..attach.into() });
    let node = &lab.nodes[0];
    lab.apply(&Service::web(&lab.pods([0])));
    let send =
        || [80, 81].map(|port| lab.client.udp_from(4000 + port, (VIPS[0], port).into()).send(b"!"));
    let size = || node.xdp_program().info().unwrap().size_translated().unwrap();
    let quiet = size();
    send();

    node.agent.stop();
    node.agent.set_flags(&[
        "--trace-packets",
        if attach == Attach::Native { "--attach=native" } else { "--attach=tc" },
    ]);
    assert!(!node.agent.log().contains("198.51.100.10"));
    node.agent.start();
    send();
    for line in ["198.51.100.10]:4080 > [::ffff:192.0.2.200]:80 translated", "]:81 closed_port"] {
        wait_until(line, || node.agent.log().contains(line));
    }
    assert!(size() > quiet + 1000, "without the flag, the kernel drops the tracing code");
}

#[test]
fn every_drop_and_event_is_documented() {
    use lb_common::counters::{Event, Reason};

    let page = include_str!("../../docs/metrics.md");
    for label in Reason::ALL
        .iter()
        .map(|reason| reason.label())
        .chain(Event::ALL.iter().map(|event| event.label()))
    {
        assert!(page.contains(&format!("| `{label}` |")), "docs/metrics.md lacks {label}");
    }
}

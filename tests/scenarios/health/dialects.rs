//! Each cloud's health keys set the health checks' pace, deadline and counts, in that cloud's units.

use std::net::IpAddr;

use lab::{Attach, Config, Lab, Pod, Service, scenario, wait_until};
use serde_json::{Value, json};

use super::responder::{PORT, Responder};

const OS: &str = "loadbalancer.openstack.org/health-monitor-";
const LB: &str = "service.beta.kubernetes.io/oci-load-balancer-health-check-";
const NLB: &str = "oci-network-load-balancer.oraclecloud.com/health-check-";
const OKE: &str = "oci-network-load-balancer.oraclecloud.com/health-check";
const OK: &str = "HTTP/1.1 204 None\r\n\r\n";

/// A Service, and what its keys mean. No number is a default.
struct Row {
    service: Service,
    seconds: u64,
    fall: u64,
    rise: u64,
    error: &'static str,
}

fn service(number: u8, pods: &[Pod], prefix: &str, keys: &[(&str, &str)]) -> Service {
    let vips = [format!("192.0.2.20{number}"), format!("2001:db8::20{number}")];
    let service = Service::web(pods).over("TCP");
    let service = service.at(&format!("web{number}"), vips.map(|vip| vip.parse().unwrap()));
    keys.iter()
        .fold(service, |service, (name, value)| service.annotate(&format!("{prefix}{name}"), value))
}

fn rows(pods: &[Pod]) -> [Row; 5] {
    let os = [("delay", "2"), ("timeout", "1"), ("max-retries-down", "2"), ("max-retries", "4")];
    let lb = [("interval", "1000"), ("timeout", "700"), ("retries", "4")];
    let nlb = [("interval", "2000"), ("timeout", "800"), ("retries", "2")];
    let tcp =
        json!({"protocol": "TCP", "intervalInMillis": 1000, "timeoutInMillis": 900, "retries": 5});
    let http = json!({"protocol": "HTTP", "port": PORT, "urlPath": "/up", "returnCode": 204, "intervalInMillis": 1000, "retries": 2});
    [
        (service(1, pods, OS, &os), 2, 2, 4, "within 1s"),
        (service(2, pods, LB, &lb), 1, 4, 4, "within 700ms"),
        (service(3, pods, NLB, &nlb), 2, 2, 2, "within 800ms"),
        (service(4, pods, OKE, &[("", &tcp.to_string())]), 1, 5, 5, "within 900ms"),
        (service(5, pods, OKE, &[("", &http.to_string())]), 1, 2, 2, "HTTP status 200"),
    ]
    .map(|(service, seconds, fall, rise, error)| Row { service, seconds, fall, rise, error })
}

fn count(backend: &Value, result: &str) -> u64 {
    backend["probes"][result].as_u64().unwrap()
}

#[scenario(tc)]
fn every_dialect_takes_a_pod_out_and_back_after_its_own_counts(attach: Attach) {
    let lab = Lab::start(Config { nodes: 1, ..attach.into() });
    let (pods, agent) = (lab.pods([0, 0]), &lab.nodes[0].agent);
    let [well, sick] = &pods;
    let [_well_responder, responder] = pods.each_ref().map(|pod| Responder::start(pod, OK));
    let rows = rows(&pods);
    // Its health checks are what the others' pace is counted against.
    let clock = service(6, &pods[..1], "penstock.dev/health-", &[("interval", "1s")]);
    rows.iter().map(|row| &row.service).chain([&clock]).for_each(|service| lab.apply(service));

    let cells: Vec<(&Row, IpAddr)> =
        rows.iter().flat_map(|row| row.service.vips.map(|vip| (row, vip))).collect();
    let passed = |vip, pod: &Pod| count(&agent.backend(vip, pod), "passed");
    let assert_served_by = |pods: &[Pod]| {
        for &(_, vip) in &cells {
            let spread = lab.client.spread(vip, 40);
            assert!(spread.keys().eq(pods.iter().map(|pod| &pod.name)), "{vip}: {spread:?}");
        }
    };
    // One status holds both a backend's state and its health checks, so every look must fit the counts.
    let follow = |result: &str, needed: fn(&Row) -> u64, before: &[u64], in_rotation: bool| {
        wait_until(&format!("enough probes to have {result}"), || {
            let done = cells.iter().zip(before).filter(|&(&(row, vip), before)| {
                let backend = agent.backend(vip, sick);
                let is_due = count(&backend, result) - before >= needed(row);
                assert_eq!(backend["in_rotation"] == in_rotation, is_due, "{vip}: {backend}");
                is_due
            });
            done.count() == cells.len()
        });
    };
    let pace = || -> Vec<_> {
        cells.iter().map(|&(_, vip)| (passed(vip, well), passed(clock.vips[0], well))).collect()
    };
    assert_served_by(&pods);
    let start = pace();

    // Only health checks are dropped, so the pod would answer any client that was sent to it.
    sick.block("ip saddr 10.244.0.0/16 tcp dport 8080 drop; ip6 saddr fd00::/16 tcp dport 8080");
    responder.answer("HTTP/1.1 200 OK\r\n\r\n");
    follow("failed", |row| row.fall, &vec![0; cells.len()], false);
    for &(row, vip) in &cells {
        let error = agent.backend(vip, sick)["error"].to_string();
        assert!(error.contains(row.error), "{vip}: {error}");
    }
    assert_served_by(&pods[..1]);

    let before: Vec<_> = cells.iter().map(|&(_, vip)| passed(vip, sick)).collect();
    sick.unblock();
    responder.answer(OK);
    follow("passed", |row| row.rise, &before, true);
    assert_served_by(&pods);
    assert!(responder.take_requests().pop().unwrap().starts_with(b"GET /up "));

    for ((&(row, vip), start), end) in cells.iter().zip(start).zip(pace()) {
        let (probes, ticks) = (end.0 - start.0, end.1 - start.1);
        let is_on_pace = (probes * row.seconds).abs_diff(ticks) <= row.seconds + 1;
        assert!(is_on_pace, "{vip}: {probes} probes in {ticks} ticks");
    }
}

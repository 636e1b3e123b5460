//! Health checks that ask more than whether a port is open. Each sick pod here still takes connections.

use std::collections::BTreeSet;

use lab::{Attach, Config, Lab, Pod, Service, TARGET_PORT, VIPS, items, scenario, wait_until};
use serde_json::{Value, json};

use super::{
    assert_served_by,
    responder::{PORT, Responder, TLS_PORT},
};

const OK: &str = "HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nready";

fn one_node(attach: Attach) -> Lab {
    Lab::start(Config { nodes: 1, ..attach.into() })
}

/// With these `penstock.dev/health-` keys, and so that one result decides.
fn checked<'a>(pods: impl IntoIterator<Item = &'a Pod>, settings: &[(&str, &str)]) -> Service {
    let fast = [("interval", "100ms"), ("rise", "1"), ("fall", "1")];
    fast.iter().chain(settings).fold(Service::web(pods), |service, (name, value)| {
        service.annotate(&format!("penstock.dev/health-{name}"), value)
    })
}

fn checked_as_in_oke(pods: [&Pod; 2], check: &Value) -> Service {
    checked(pods, &[])
        .annotate("oci-network-load-balancer.oraclecloud.com/health-check", &check.to_string())
}

/// Waits until the pod is out of every frontend for this reason or, with none, in all of them.
fn wait_for_verdict(lab: &Lab, pod: &Pod, error: Option<&str>) {
    lab.nodes[0].agent.wait_for(&format!("{} with the error {error:?}", pod.name), |status| {
        let backends = items(&status["services"][0]["frontends"])
            .flat_map(|frontend| items(&frontend["backends"]));
        let agreeing = backends.filter(|backend| {
            pod.addresses.iter().any(|address| backend["address"] == address.to_string())
                && backend["error"].as_str() == error
                && backend["in_rotation"] == error.is_none()
        });
        agreeing.count() == 4
    });
}

/// Over TCP and UDP, once the `sick` pod's health checks have come to this verdict.
fn assert_traffic_follows(lab: &Lab, [well, sick]: [&Pod; 2], error: Option<&str>) {
    wait_for_verdict(lab, well, None);
    wait_for_verdict(lab, sick, error);
    let serving = if error.is_some() { &[well][..] } else { &[well, sick] };
    assert_served_by(lab, serving);
    for vip in VIPS {
        let answered: BTreeSet<_> =
            (0..40).map(|_| lab.client.udp(vip).greet().unwrap().pod).collect();
        assert!(answered.iter().eq(serving.iter().map(|pod| &pod.name)), "{answered:?}");
    }
}

#[scenario(tc)]
fn http_and_https_checks_judge_the_status_and_the_body(attach: Attach) {
    let lab = one_node(attach);
    let pods = lab.pods([0, 0]);
    let pods = pods.each_ref();
    let [well, sick] = pods.map(|pod| Responder::start(pod, OK));

    for (protocol, port) in [("http", PORT), ("https", TLS_PORT)] {
        let port = port.to_string();
        let host = format!("{protocol}.example");
        let settings = [
            ("protocol", protocol),
            ("port", &port),
            ("host", &host),
            ("path", "/healthz?deep=1"),
            ("codes", "200-204,302"),
            ("body", "^ready"),
        ];
        lab.apply(&checked(pods, &settings));
        for (answer, error) in [
            ("HTTP/1.1 503 Busy\r\n\r\nready", Some("HTTP status 503")),
            (
                "HTTP/1.1 302 Found\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nre\r\n3\r\nady\r\n0\r\n\r\n",
                None,
            ),
            ("HTTP/1.0 200 OK\r\n\r\nnot ready", Some("the body does not match")),
            // These three never end, so only a limit on reading settles them before the deadline.
            ("HTTP/1.1 200 OK\r\nX-Long: ...", Some("no HTTP response")),
            ("HTTP/1.1 200 OK\r\n\r\n...", Some("the body does not match")),
            ("HTTP/1.1 203 OK\r\n\r\nready...", None),
        ] {
            sick.answer(answer);
            assert_traffic_follows(&lab, pods, error);
        }
        let request = String::from_utf8(well.take_requests().pop().unwrap()).unwrap();
        assert!(
            request.starts_with(&format!("GET /healthz?deep=1 HTTP/1.1\r\nhost: {host}\r\n")),
            "{request}"
        );
    }

    lab.apply(&checked(pods, &[("protocol", "https")]));
    wait_until("a port without TLS to fail", || {
        lab.nodes[0].agent.backend(VIPS[1], pods[0])["error"] == "the TLS handshake failed"
    });
}

#[scenario(tc)]
fn okes_json_is_followed_in_every_protocol(attach: Attach) {
    let lab = one_node(attach);
    let pods = lab.pods([0, 0]);
    let pods = pods.each_ref();
    let [well, sick] = pods.map(|pod| Responder::start(pod, OK));

    // "ping" and an empty line; "ready".
    let exchange = |protocol| json!({"protocol": protocol, "port": PORT, "timeoutInMillis": 1000, "requestData": "cGluZw0KDQo=", "responseData": "cmVhZHk="});
    let https = json!({"protocol": "HTTPS", "port": TLS_PORT, "urlPath": "/up", "returnCode": 200, "responseBodyRegex": "r.ady$"});
    let wrong = "the answer lacks the expected data";
    let cases: [(_, _, &[_]); 3] = [
        (exchange("TCP"), "ping", &[("...", wrong), ("busy", wrong)]),
        (exchange("UDP"), "ping", &[("", "no answer within 1s"), ("busy", wrong)]),
        (https, "GET /up ", &[("HTTP/1.1 204 None\r\n\r\n", "HTTP status 204")]),
    ];
    for (check, request, faults) in cases {
        lab.apply(&checked_as_in_oke(pods, &check));
        for &(answer, error) in faults {
            sick.answer(answer);
            assert_traffic_follows(&lab, pods, Some(error));
            sick.answer(OK);
            assert_traffic_follows(&lab, pods, None);
        }
        assert!(well.take_requests().pop().unwrap().starts_with(request.as_bytes()));
    }
}

#[scenario(tc)]
fn a_health_check_sends_the_proxy_header_to_the_traffic_port_only(attach: Attach) {
    let lab = one_node(attach);
    let [pod] = lab.pods([0]);
    let responder = Responder::start(&pod, OK);
    let [v4, v6] = pod.addresses;
    let first_line =
        |request: &Vec<u8>| String::from_utf8_lossy(request).lines().next().map(str::to_owned);
    let wait_for_checks = |version, path, target: u16, condition: &dyn Fn(&Vec<u8>) -> bool| {
        let service = checked([&pod], &[("path", path), ("port", &PORT.to_string())])
            .annotate("penstock.dev/proxy-protocol", version);
        let manifest = service.manifest().replace(&TARGET_PORT.to_string(), &target.to_string());
        lab.write(&service.file(), &manifest);
        // Each frontend has a health check of its own.
        let mut seen = Vec::new();
        wait_until("a few rounds of probes", || {
            let is_new = |request: &Vec<u8>| String::from_utf8_lossy(request).contains(path);
            seen.extend(responder.take_requests().into_iter().filter(is_new));
            seen.len() >= 12
        });
        assert!(
            seen.iter().all(condition),
            "{:?}",
            seen.iter().map(first_line).collect::<Vec<_>>()
        );
    };

    wait_for_checks("v1", "/first", PORT, &|request| {
        let line = first_line(request).unwrap();
        let ["PROXY", family, from, to, _, "9000"] = line.split(' ').collect::<Vec<_>>()[..] else {
            return false;
        };
        [("TCP4", "10.244.1.1", &*v4.to_string()), ("TCP6", "fd00:1::1", &v6.to_string())]
            .contains(&(family, from, to))
    });
    wait_for_checks("v2", "/second", PORT, &|request| {
        request.starts_with(b"\r\n\r\n\0\r\nQUIT\n\x20\0\0\0GET /second ")
    });
    wait_for_checks("v2", "/aside", TARGET_PORT, &|request| request.starts_with(b"GET /aside "));
}

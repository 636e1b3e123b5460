//! HTTP pools, with curl and nginx.

mod cookies;
mod methods;
mod wire;

use std::{
    io::Read,
    net::{IpAddr, SocketAddr, TcpStream},
};

use lab::{
    Attach, Lab, Netns, Pod, Service, VIPS, daemons::Server, items, scenario, uninterrupted,
};
use serde_json::Value;

const SERVER_PORT: u16 = 9000;
const LISTENER_PORT: u16 = 7684;

/// It says what it saw. `/login` starts a session.
fn nginx(pod: &Pod) -> Server {
    let answer = format!(
        r#"return 200 '{{"pod": "{}", "peer": "$remote_addr", "connection": $connection, "for": "$http_x_forwarded_for",
                         "proto": "$http_x_forwarded_proto", "port": "$http_x_forwarded_port",
                         "ip": "$http_x_real_ip", "host": "$http_x_forwarded_host", "forwarded": "$http_forwarded"}}';"#,
        pod.name
    );
    let http = format!(
        "access_log off; server {{ listen [::]:{SERVER_PORT} ipv6only=off; location / {{ {answer} }}
           location /login {{ add_header Set-Cookie 'SID=$request_id; Path=/'; {answer} }} }}"
    );
    Server::nginx(pod, SERVER_PORT, &http)
}

fn pool<'a>(pods: impl IntoIterator<Item = &'a Pod>) -> Service {
    Service::web(pods).over("TCP").to_port(SERVER_PORT).ask("protocol", "HTTP")
}

/// Waits until every running agent steers to the listeners of all.
fn gather(lab: &Lab) {
    for agent in lab.agents() {
        agent.wait_for("all listeners", |status| {
            let listeners = items(&status["services"][0]["frontends"][0]["http"]["listeners"]);
            listeners.filter(|it| it["in_rotation"] == true).count() == lab.agents().count()
        });
    }
}

fn serve(lab: &Lab, service: &Service) {
    lab.apply(service);
    gather(lab);
}

fn url(vip: IpAddr, path: &str) -> String {
    format!("http://{}{path}", SocketAddr::new(vip, lab::PORT))
}

/// What nginx says of each request. Any other answer fails the test.
#[track_caller]
fn curl(client: &Netns, arguments: &[&str]) -> Vec<Value> {
    let mut curl = client.command("curl");
    curl.args([
        "--silent",
        "--show-error",
        "--fail",
        "--fail-early",
        "--noproxy",
        "*",
        "--max-time",
        "20",
    ]);
    let output = curl.args(arguments).output().unwrap();
    assert!(output.status.success(), "{} {arguments:?}: {output:?}", client.name);
    serde_json::Deserializer::from_slice(&output.stdout).into_iter().map(Result::unwrap).collect()
}

fn events(lab: &Lab, name: &str) -> u64 {
    lab.agents().map(|agent| agent.status()["http"]["events"][name].as_u64().unwrap()).sum()
}

#[scenario(tc)]
fn every_client_is_served_and_named(attach: Attach) {
    let lab = Lab::start(attach);
    let [pod, mate, remote] = lab.pods([1, 1, 2]);
    let (_server, first) = (nginx(&pod), &lab.nodes[0]);
    lab.apply(&Service::web([&pod]));
    assert_eq!(first.agent.status()["http"], Value::Null);
    assert_eq!(
        first.run(&format!("ss -Hltun sport {LISTENER_PORT}")),
        "",
        "nobody has asked for it"
    );

    let service = Service::web([&pod]).to_port(SERVER_PORT);
    serve(&lab, &service.annotate("loadbalancer.openstack.org/x-forwarded-for", "true"));
    for vip in VIPS {
        for client in [&lab.client, &pod, &mate, &remote, first, &lab.nodes[1]] {
            let [one, two] = &curl(client, &[&url(vip, "/[1-2]")])[..] else { panic!() };
            assert_eq!(one["for"], client.address_like(vip).to_string(), "from {}", client.name);
            assert_eq!([&one["proto"], &one["port"]], ["http", "80"]);
            assert_eq!(one, two, "both went by one connection to the backend");
        }
        let lies = [
            "X-Forwarded-For: 10.0.0.1",
            "X-Forwarded-Proto: https",
            "X-Forwarded-Port: 1",
            "X-Real-IP: 10.0.0.1",
            "X-Forwarded-Host: b",
            "Forwarded: for=10.0.0.1",
            "Host: a",
        ];
        let lies = lies.map(|line| ["--header", line]).concat();
        let seen = &curl(&lab.client, &[&lies[..], &[&url(vip, "/")]].concat())[0];
        assert_eq!(seen["for"], format!("10.0.0.1, {}", lab.client.address_like(vip)));
        assert_eq!(seen["ip"], lab.client.address_like(vip).to_string());
        assert_eq!(
            ["proto", "port", "host", "forwarded"].map(|it| &seen[it]),
            ["http", "80", "a", ""]
        );
    }
    serve(&lab, &pool([&pod]));
    assert!(first.agent.describe().contains("HTTP pool with no persistence, read by n1, n2, n3"));
    assert!(first.agent.doctor("ok").last().unwrap().contains("2 of 2 frontends"));
    let (_, metrics) = first.agent.http("GET", "/metrics").unwrap();
    for name in metrics.lines().filter_map(|line| line.strip_prefix("# HELP penstock_http")) {
        let name = format!("penstock_http{}", name.split(' ').next().unwrap());
        assert!(
            include_str!("../../../docs/metrics.md").contains(&name),
            "{name} is not described"
        );
    }
    assert!(
        metrics
            .lines()
            .any(|it| it.starts_with("penstock_http_requests_total") && !it.ends_with(" 0"))
    );
    lab.assert_no_drops_but(&[]);
}

#[scenario(native)]
fn the_listener_cannot_be_reached_round_the_filters(attach: Attach) {
    let lab = Lab::start(lab::Config { nodes: 1, ..attach.into() });
    let (node, [pod]) = (&lab.nodes[0], lab.pods([0]));
    let _server = nginx(&pod);
    let ranges = ["198.51.100.0/24", "2001:db8:1::/64"];
    serve(&lab, &pool([&pod]).set("loadBalancerSourceRanges", &ranges[..]));
    for vip in VIPS {
        assert_eq!(curl(&lab.client, &[&url(vip, "/")])[0]["pod"], pod.name);
        assert!(lab.neighbour.is_ignored_by(vip));
        for client in [&lab.client, &lab.neighbour, &pod, node] {
            let mut direct = client
                .enter(|| TcpStream::connect((node.address_like(vip), LISTENER_PORT)))
                .unwrap();
            assert_eq!(uninterrupted(|| direct.read(&mut [0])).unwrap(), 0, "from {}", client.name);
        }
    }
    lab::wait_until("each to be counted", || events(&lab, "direct") == 8);
}

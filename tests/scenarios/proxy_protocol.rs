//! The PROXY protocol: "PROXY protocol breaks in-cluster clients" (kubernetes/kubernetes#66607).

mod handshakes;

use std::{
    io::{Read, Write},
    net::IpAddr,
};

use lab::{Attach, Lab, Netns, PORT, Pod, Service, VIPS, daemons::Server, scenario, wait_until};

const SERVER_PORT: u16 = 9000;

/// Each cloud's key, with each version that it has.
const KEYS: [(&str, &str); 5] = [
    ("loadbalancer.openstack.org/proxy-protocol", "true"),
    ("loadbalancer.openstack.org/proxy-protocol", "v2"),
    ("oci-network-load-balancer.oraclecloud.com/is-ppv2-enabled", "true"),
    ("service.beta.kubernetes.io/oci-load-balancer-connection-proxy-protocol-version", "1"),
    ("service.beta.kubernetes.io/oci-load-balancer-connection-proxy-protocol-version", "2"),
];

/// It demands the header, and logs what that says for each request.
fn nginx(pod: &Pod) -> Server {
    let http = format!(
        "log_format who '$proxy_protocol_addr $proxy_protocol_port $proxy_protocol_server_addr $proxy_protocol_server_port';
         access_log /dev/stdout who;
         server {{ listen [::]:{SERVER_PORT} ipv6only=off proxy_protocol; return 200; }}"
    );
    Server::nginx(pod, SERVER_PORT, &http)
}

/// So does this.
fn haproxy(pod: &Pod) -> Server {
    let configuration = format!(
        "global\n maxconn 100\n log stdout format raw local0\nfrontend web\n mode http\n timeout client 10s\n log global
         log-format '%ci %cp %fi %fp'\n bind :::{SERVER_PORT} v4v6 accept-proxy\n http-request return status 200\n"
    );
    Server::haproxy(pod, SERVER_PORT, &configuration)
}

/// The line that a server should log for the request, if it was served.
fn get(client: &Netns, vip: IpAddr) -> Option<String> {
    let (mut stream, mut response) = (client.dial(vip).unwrap(), String::new());
    let own = stream.local_addr().unwrap();
    let _ = stream
        .write_all(b"GET / HTTP/1.0\r\n\r\n")
        .and_then(|()| stream.read_to_string(&mut response));
    response.contains(" 200 ").then(|| format!("{} {} {vip} {PORT}\n", own.ip(), own.port()))
}

fn logs_every_client(attach: Attach, start: fn(&Pod) -> Server) {
    let lab = Lab::start(attach);
    let [pod, mate, remote] = lab.pods([1, 1, 2]);
    for backend in [&pod, &lab.host_network_pod(0)] {
        let server = start(backend);
        let service = Service::web([backend])
            .to_port(SERVER_PORT)
            .over("TCP")
            .ask("health-protocol", "http")
            .ask("health-interval", "100ms");
        for (key, value) in KEYS {
            lab.apply(&service.clone().annotate(key, value));
            for vip in VIPS {
                for client in [&lab.client, &pod, &mate, &remote, &lab.nodes[0], &lab.nodes[1]] {
                    let cell =
                        format!("{} to {} by {vip}, {key}: {value}", client.name, backend.name);
                    let line = get(client, vip).unwrap_or_else(|| panic!("{cell}"));
                    wait_until(&cell, || server.log().contains(&line));
                }
            }
            // An HTTP health check passes only if it has the header too.
            let agent = lab.agents().find(|agent| agent.node() == backend.node).unwrap();
            let tally =
                |result: &str| agent.backend(VIPS[0], backend)["probes"][result].as_u64().unwrap();
            let (passed, failed) = (tally("passed"), tally("failed"));
            wait_until("probes to pass", || tally("passed") > passed + 1);
            assert_eq!(tally("failed"), failed);
        }

        lab.apply(&service);
        assert_eq!(
            VIPS.map(|vip| get(&lab.client, vip)),
            [None, None],
            "the server demands the header"
        );
    }
    assert_eq!(lab.count(["drops", "rewrite"]), 0);
}

#[scenario(native)]
fn nginx_logs_every_client(attach: Attach) {
    logs_every_client(attach, nginx);
}

/// A second reader of the same headers.
#[scenario(full)]
fn haproxy_logs_every_client(attach: Attach) {
    logs_every_client(attach, haproxy);
}

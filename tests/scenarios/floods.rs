//! "A full flow table kills live connections" (cilium/cilium#34833), and SYN floods.

use std::{
    io::{Read, Write},
    net::{IpAddr, SocketAddr, TcpStream},
};

use lab::{Attach, Config, Lab, PORT, ROUTED_VIPS, Service, VIPS, frames::Wire, scenario};
use socket2::SockRef;

const SMALL: [&str; 3] = ["--max-flows=1024", "--max-half-open=1024", "--max-clients=1024"];

#[scenario(tc)]
fn idle_streams_outlive_a_full_table(attach: Attach) {
    let lab = Lab::start(Config { nodes: 1, flags: SMALL.into(), ..attach.into() });
    let (agent, [backend]) = (&lab.nodes[0].agent, lab.pods([0]));
    let listener = backend.listen(9000);
    lab.apply(&Service::web([&backend]).to_port(9000).ask("health-protocol", "none"));
    let pair = |index: usize| {
        let near =
            TcpStream::connect_timeout(&(VIPS[index % 2], PORT).into(), lab::PATIENCE).unwrap();
        (near, listener.accept().unwrap().0)
    };
    let idle: Vec<_> = lab.client.enter(|| (0..200).map(pair).collect());
    lab.client.enter(|| {
        for (near, _far) in (0..50_000).map(pair) {
            // A reset leaves no port waiting.
            SockRef::from(&near).set_linger(Some(Default::default())).unwrap();
            drop(near);
        }
    });
    for (near, far) in &idle {
        let (mut near, mut far) = (near, far);
        near.set_read_timeout(Some(lab::PATIENCE)).unwrap();
        far.write_all(b"!").and_then(|()| near.read_exact(&mut [0])).unwrap();
    }

    let [established, full] =
        ["established", "table_full"].map(|event| lab.count(["flow_events", event]));
    assert!(established + full >= 50_200 && established > 2 * 1024, "{established} and {full}");
    lab::wait_until("occupancy and evictions to show", || {
        let (_, metrics) = agent.http("GET", "/metrics").unwrap();
        let value = |name: &str| {
            metrics.lines().find_map(|line| line.strip_prefix(name)?.trim().parse::<u64>().ok())
        };
        value("penstock_flows{table=\"established\"}") >= Some(200)
            && value("penstock_flow_limit{table=\"established\"}") == Some(1024)
            && value("penstock_flow_events_total{event=\"evicted\"}").is_some()
    });
}

#[scenario(native)]
fn a_syn_flood_costs_no_connection(attach: Attach) {
    let flags = [&SMALL[..], &["--sweep-interval=200ms"]].concat();
    let lab = Lab::start(Config { flags, ..attach.into() });
    let pods = lab.pods([0, 1, 2]);
    lab.route_vips_to(0);
    // Nobody has the forged addresses, and nobody says so.
    lab.router.ip("route add blackhole 198.51.100.128/25\nroute add blackhole 2001:db8:1::1:0/112");
    lab.router.sysctl("ipv4/conf/all/rp_filter", "0");
    lab.router.sysctl("ipv4/conf/outside/rp_filter", "0");
    for (round, method) in (0..).zip(["five-tuple", "round-robin"]) {
        lab.apply(&Service::web(&pods).at("web", ROUTED_VIPS).ask("method", method));
        let clients = [&lab.client, &lab.nodes[1], &pods[0]];
        let streams = clients
            .map(|client| ROUTED_VIPS.map(|vip| client.connect_many(vip, 20, |stream| stream)));
        let (established, evicted) =
            (lab.count(["flow_events", "established"]), lab.count(["flow_events", "evicted"]));
        assert!(round > 0 || evicted == 0);

        for vip in ROUTED_VIPS {
            let forged = |n: u16| -> IpAddr {
                if vip.is_ipv4() {
                    [198, 51, 100, 128 + (n % 100) as u8].into()
                } else {
                    [0x2001, 0xdb8, 1, 0, 0, 0, 1, n].into()
                }
            };
            let syn = |n: u16| {
                Wire::between(SocketAddr::new(forged(n), 10_000 + n), (vip, PORT)).tcp(
                    "S",
                    round,
                    0,
                    &[],
                    b"",
                )
            };
            lab.client.send_raw(vip, (0..10_000).map(syn));
        }
        lab::wait_until("the flood to overflow the tables", || {
            lab.count(["flow_events", "evicted"]) > evicted + 5_000
        });
        assert_eq!(lab.count(["flow_events", "established"]), established);
        streams.iter().flatten().flatten().for_each(|stream| stream.echo(3_000).unwrap());
        ROUTED_VIPS.iter().for_each(|&vip| drop(lab.client.spread(vip, 10)));
    }
}

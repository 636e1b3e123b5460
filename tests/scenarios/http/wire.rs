//! Streams, upgrades, bad clients, bad backends and the agent's end, byte by byte.

use std::{
    io::{Read, Write},
    net::{IpAddr, Shutdown, TcpListener, TcpStream},
    thread,
    time::Duration,
};

use lab::{Attach, Config, Lab, Netns, Pod, Service, VIPS, scenario, wait_until};
use nix::sys::signal::Signal;
use socket2::SockRef;

use super::{SERVER_PORT, curl, events, nginx, pool, serve, url};

const VIP: IpAddr = VIPS[0];
pub const GET: &[u8] = b"GET / HTTP/1.1\r\nHost: a\r\n\r\n";
const CHUNKED: &[u8] = b"POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n";
const EMPTY: &[u8] = b"HTTP/1.1 204 No Content\r\n\r\n";

pub fn ask(lab: &Lab, request: &[u8]) -> TcpStream {
    let mut client = lab.client.dial(VIP).unwrap();
    client.write_all(request).unwrap();
    client
}

/// Reads up to the end of `text`.
#[track_caller]
fn expect(stream: &mut TcpStream, text: &str) -> String {
    let (mut all, mut byte) = (String::new(), [0]);
    while !all.ends_with(text) {
        stream.read_exact(&mut byte).unwrap_or_else(|error| panic!("{error} after {all:?}"));
        all.push(byte[0].into());
    }
    all
}

#[track_caller]
fn head(stream: &mut TcpStream) -> String {
    expect(stream, "\r\n\r\n").to_lowercase()
}

#[track_caller]
pub fn status(client: &mut TcpStream) -> u16 {
    head(client)["HTTP/1.1 ".len()..][..3].parse().unwrap()
}

/// Takes a connection, and gives this to the head of its first request.
#[track_caller]
pub fn answer(backend: &TcpListener, response: &[u8]) -> TcpStream {
    let (mut stream, _) = backend.accept().unwrap();
    head(&mut stream);
    stream.write_all(response).unwrap();
    stream
}

fn is_closed(stream: &mut TcpStream) -> bool {
    let error = stream.read_to_end(&mut Vec::new()).err();
    error.is_none_or(|error| error.kind() == std::io::ErrorKind::ConnectionReset)
}

/// One node, and a backend that the test speaks for.
fn stage(attach: Attach, flags: Vec<&'static str>) -> (Lab, Pod, TcpListener, Service) {
    let lab = Lab::start(Config { nodes: 1, flags, ..attach.into() });
    let pod = lab.pod(0);
    let (backend, service) = (pod.listen(SERVER_PORT), pool([&pod]).ask("health-protocol", "none"));
    serve(&lab, &service);
    (lab, pod, backend, service)
}

#[scenario(native)]
fn bodies_stream_connections_are_kept_and_upgrades_pass(attach: Attach) {
    let (lab, _pod, backend, _) = stage(attach, Vec::new());
    let mut client = ask(&lab, CHUNKED);
    let mut server = answer(&backend, b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n");
    assert_eq!(status(&mut client), 200);
    for chunk in ["4\r\nping\r\n", "4\r\npong\r\n", "0\r\n\r\n"] {
        client.write_all(chunk.as_bytes()).unwrap();
        assert_eq!(expect(&mut server, chunk), chunk);
        server.write_all(chunk.as_bytes()).unwrap();
        assert_eq!(expect(&mut client, chunk), chunk);
    }

    // A trailer is not passed on, announced or not.
    client.write_all(b"POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\nTrailer: X-Real-IP\r\n\r\n").unwrap();
    head(&mut server);
    client.write_all(b"0\r\nX-Real-IP: 10.0.0.1\r\nForwarded: for=a\r\n\r\n").unwrap();
    assert_eq!(head(&mut server), "0\r\n\r\n");
    server.write_all(EMPTY).unwrap();
    assert_eq!(status(&mut client), 204);

    // Another client's requests, two at once, come by the same connection.
    let mut other = ask(&lab, &[GET, GET].concat());
    for _ in 0..2 {
        head(&mut server);
        server.write_all(EMPTY).unwrap();
        assert_eq!(status(&mut other), 204);
    }
    // One that the backend closes as it is used costs no request.
    other.write_all(GET).unwrap();
    head(&mut server);
    drop(server);
    let mut server = answer(&backend, EMPTY);
    assert_eq!(status(&mut other), 204);

    client
        .write_all(
            b"GET / HTTP/1.1\r\nHost: a\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n",
        )
        .unwrap();
    assert!(head(&mut server).contains("upgrade: websocket"));
    server
        .write_all(b"HTTP/1.1 101 Go\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\nearly")
        .unwrap();
    assert!(head(&mut client).contains("upgrade: websocket"));
    assert_eq!(expect(&mut client, "early"), "early");
    client.write_all(b"no HTTP\r\n\r\n").and_then(|()| client.shutdown(Shutdown::Write)).unwrap();
    assert_eq!(head(&mut server), "no http\r\n\r\n");
    assert!(is_closed(&mut server));

    // A client that reads nothing holds the backend up, rather than filling the agent.
    let mut client = ask(&lab, GET);
    let mut server = answer(&backend, b"HTTP/1.1 200 OK\r\nContent-Length: 200000000\r\n\r\n");
    server.set_write_timeout(Some(Duration::from_millis(500))).unwrap();
    let block = vec![7; 1 << 20];
    assert!((0..100).any(|_| server.write_all(&block).is_err()));
    assert_eq!(status(&mut client), 200);
}

#[scenario(native)]
fn no_connection_to_a_backend_outlives_its_use(attach: Attach) {
    let (lab, _pod, backend, service) = stage(attach, Vec::new());
    let sockets = || lab.nodes[0].run(&format!("ss -Htan dport {SERVER_PORT}"));

    // A backend may leave this body unread, so no other request follows it.
    let mut client = ask(&lab, b"GET / HTTP/1.1\r\nHost: a\r\nContent-Length: 1\r\n\r\na");
    let _first = answer(&backend, EMPTY);
    assert_eq!(status(&mut client), 204);
    client.write_all(GET).unwrap();
    let _second = answer(&backend, b"");
    // The client gives up, long before the idle timeout.
    SockRef::from(&client).set_linger(Some(Duration::ZERO)).unwrap();
    drop(client);
    wait_until("both to be gone, with no TIME_WAIT", || sockets().is_empty());

    serve(&lab, &service.ask("idle-timeout", "1s"));
    let mut client = ask(&lab, b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 200000000\r\n\r\n");
    let _deaf = answer(&backend, b"");
    client.set_write_timeout(Some(Duration::from_millis(300))).unwrap();
    let block = vec![7; 1 << 20];
    assert!((0..100).any(|_| client.write_all(&block).is_err()));
    assert_eq!(status(&mut client), 504);
    wait_until("the unsent body to be given up", || sockets().is_empty());
}

#[scenario(native)]
fn bad_requests_are_refused_and_bad_backends_are_named(attach: Attach) {
    let (lab, _pod, backend, service) = stage(attach, Vec::new());
    let post = |lines: &str| format!("POST / HTTP/1.1\r\nHost: a\r\n{lines}\r\n\r\n0\r\n\r\n");
    let refused = [
        (post("Content-Length: 5\r\nTransfer-Encoding: chunked"), 400),
        (post("Transfer-Encoding: chunked\r\nContent-Length: 5"), 400),
        (post("Content-Length: 5\r\nContent-Length: 6"), 400),
        (post("Content-Length: +5"), 400),
        (post("Transfer-Encoding : chunked"), 400),
        (post("Transfer-Encoding: chunked, identity"), 400),
        (post("Transfer-Encoding: gzip, chunked"), 501),
        (post("A: b\r\n folded"), 400),
        (post("Host: b"), 400),
        (post(&format!("A: {}", "b".repeat(200_000))), 431),
        (post(&["A: b"; 101].join("\r\n")), 431),
        (post(&format!("X-Forwarded-For: {}", ["10.0.0.1"; 32].join(","))), 508),
        ("GET / HTTP/1.1\r\n\r\n".into(), 400),
        ("CONNECT a:22 HTTP/1.1\r\nHost: a\r\n\r\n".into(), 501),
        ("\x16\x03\x01\x02\0\x01".into(), 400),
    ];
    for (request, code) in &refused {
        let mut client = ask(&lab, request.as_bytes());
        assert_eq!(status(&mut client), *code, "{request:.99}");
        assert!(is_closed(&mut client));
    }
    let counted = || ["bad_request", "unsupported", "loop"].map(|name| events(&lab, name));
    wait_until("each to be counted", || counted() == [12, 2, 1]);
    assert_eq!(
        lab.nodes[0].agent.status()["services"][0]["frontends"][0]["backends"][0]["http_requests"],
        0
    );

    for broken in [
        &b""[..],
        b"SSH-2.0\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Length: x\r\n\r\n",
        b"HTTP/1.1 101 Go\r\n\r\n",
    ] {
        let mut client = ask(&lab, GET);
        drop(answer(&backend, broken));
        assert_eq!(status(&mut client), 502, "{}", broken.escape_ascii());
    }
    let mut client = ask(&lab, CHUNKED);
    let _server = answer(&backend, b"");
    client.write_all(b"zz\r\n").unwrap();
    assert_eq!(status(&mut client), 400);

    serve(&lab, &service.clone().ask("idle-timeout", "1s"));
    let (mut patient, _server) = (ask(&lab, GET), answer(&backend, b""));
    let (mut stalled, _server) = (ask(&lab, CHUNKED), answer(&backend, b""));
    let (mut silent, mut dripping) = (ask(&lab, b""), ask(&lab, b"GET / HTTP/1.1\r\nA: "));
    wait_until("a head to run out of time", || dripping.write_all(b"b").is_err());
    assert_eq!([status(&mut patient), status(&mut stalled)], [504, 408]);
    assert!(is_closed(&mut silent));
    assert_eq!(["slow_backend", "slow_client"].map(|name| events(&lab, name)), [1, 2]);

    drop(backend);
    assert_eq!(status(&mut ask(&lab, GET)), 502);
    serve(&lab, &service.with([]));
    assert_eq!(status(&mut ask(&lab, GET)), 503);
}

#[scenario(native)]
fn on_sigterm_requests_in_flight_finish_and_the_others_go_elsewhere(attach: Attach) {
    let lab = Lab::start(Config { nodes: 2, ..attach.into() });
    let ([leaving, staying], pod) = ([0, 1].map(|node| &lab.nodes[node]), lab.pod(1));
    let backend = pod.listen(SERVER_PORT);
    serve(&lab, &pool([&pod]).ask("health-protocol", "none"));
    let call = |request: &[u8]| {
        let mut client = leaving.dial(VIP).unwrap();
        client.write_all(request).map(|()| client).unwrap()
    };
    let (mut busy, mut server) = (call(GET), answer(&backend, b""));
    let mut idle = call(b"");

    leaving.agent.signal(Signal::SIGTERM);
    assert!(is_closed(&mut idle));
    for node in [leaving, staying] {
        node.agent.wait_for("one listener", |status| {
            let listeners = &status["services"][0]["frontends"][0]["http"]["listeners"];
            listeners[0]["state"] == "draining"
                && listeners[0]["inside_only"] == (node.name() == "n1")
        });
    }
    for _ in 0..8 {
        let mut client = ask(&lab, GET);
        answer(&backend, b"HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n");
        assert!(!head(&mut client).contains("close"), "the one that stays has answered");
    }
    server.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\nlast").unwrap();
    assert!(head(&mut busy).contains("connection: close"));
    assert_eq!(expect(&mut busy, "last"), "last");
    drop(busy);
    leaving.agent.stop();
}

#[scenario(native)]
fn a_pool_that_has_every_connection_gives_way_to_another(attach: Attach) {
    let (lab, pod, backend, service) = stage(attach, vec!["--max-http-connections=2"]);
    let vips = ["192.0.2.201", "2001:db8::201"].map(|it| it.parse().unwrap());
    lab.apply(&service.at("other", vips));
    lab.owner(vips[0]);
    let call = |client: &Netns, vip, request: &[u8], response: &[u8]| {
        let mut stream = client.dial(vip).unwrap();
        stream.write_all(request).unwrap();
        let server = answer(&backend, response);
        head(&mut stream);
        (stream, server)
    };
    let upgrade = |client| {
        let lines = "Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n";
        let [request, response] =
            ["GET / HTTP/1.1\r\nHost: a", "HTTP/1.1 101 Go"].map(|it| format!("{it}\r\n{lines}"));
        call(client, VIP, request.as_bytes(), response.as_bytes())
    };
    let (mut older, mut newer) = (upgrade(&lab.client), upgrade(&lab.neighbour));
    assert!(is_closed(&mut pod.dial(VIP).unwrap()));

    let _served = call(&pod, vips[0], GET, EMPTY);
    assert!(is_closed(&mut newer.0) && is_closed(&mut newer.1));
    older.0.write_all(b"on").unwrap();
    expect(&mut older.1, "on");
    assert_eq!(["full", "displaced"].map(|name| events(&lab, name)), [1, 1]);
}

#[scenario(tc)]
fn a_flood_takes_only_its_quota_and_holds_up_no_health_check_or_heartbeat(attach: Attach) {
    let flags = vec!["--max-http-connections=64"];
    let lab = Lab::start(Config { nodes: 2, flags, alone: true, ..attach.into() });
    let (node, pod) = (&lab.nodes[0], lab.pod(0));
    let _server = nginx(&pod);
    serve(&lab, &pool([&pod]).ask("health-interval", "100ms"));
    let probes = |result| node.agent.backend(VIP, &pod)["probes"][result].as_u64().unwrap();

    let mut flood = Vec::from_iter((0..100).map(|_| node.dial(VIP).unwrap()));
    wait_until("half the places to be refused it", || events(&lab, "full") == 68);
    assert_eq!(curl(&pod, &[&url(VIP, "/")])[0]["pod"], pod.name);
    flood.retain(|stream| {
        stream.set_nonblocking(true).unwrap();
        let is_open = stream.peek(&mut [0]).is_err();
        stream.set_nonblocking(false).is_ok() && is_open
    });

    let (passed, requests) = (probes("passed"), GET.repeat(100));
    thread::scope(|scope| {
        for stream in &flood {
            scope.spawn(|| while (&*stream).write_all(&requests).is_ok() {});
            scope.spawn(|| std::io::copy(&mut &*stream, &mut std::io::sink()));
        }
        let waited = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            wait_until("30 probes", || probes("passed") >= passed + 30)
        }));
        flood.iter().for_each(|stream| drop(stream.shutdown(Shutdown::Both)));
        waited.unwrap();
    });
    assert!(node.agent.backend(VIP, &pod)["http_requests"].as_u64() > Some(100));
    assert_eq!(probes("failed"), 0);
    for agent in lab.agents() {
        assert!(!["is down", "is silent"].iter().any(|it| agent.log().contains(it)));
    }
}

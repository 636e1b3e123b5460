//! An HTTP pool beside HAProxy, each with a cookie of its own, in front of the same kind of nginx.
//!
//! Each proxy has one thread and one CPU. wrk and nginx share the other.

use std::{fs, net::IpAddr, process::Command};

use lab::{Attach, Config, Lab, Netns, PORT, ROUTED_VIPS, Service, daemons::Server};

use crate::report::{Rounds, Table};

const ROUNDS: usize = 9;
const SERVER_PORT: u16 = 9000;
const HAPROXY: &str = "203.0.113.4";

/// The time that a process has run for.
fn seconds(process: u32) -> f64 {
    let ran = |task: std::io::Result<fs::DirEntry>| {
        let times = fs::read_to_string(task.ok()?.path().join("schedstat")).ok()?;
        times.split(' ').next()?.parse::<f64>().ok()
    };
    fs::read_dir(format!("/proc/{process}/task")).unwrap().filter_map(ran).sum::<f64>() / 1e9
}

fn printed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// As a client would send it back.
fn cookie(client: &Netns, url: &str, path: &str) -> String {
    let mut curl = client.command("curl");
    let head =
        printed(curl.args(["--silent", "--noproxy", "*", "--include", &format!("{url}{path}")]));
    let line = head.lines().find_map(|line| line.strip_prefix("set-cookie: ")).expect(&head);
    format!("Cookie: {}", line.split(';').next().unwrap())
}

/// Requests a second, their 99th percentile in milliseconds, and the proxy's microseconds for each.
fn load(client: &Netns, url: &str, cookie: &str, proxy: u32) -> [f64; 3] {
    let before = seconds(proxy);
    let report = printed(client.command("wrk").args([
        "-t1",
        "-c32",
        "-d2s",
        "--latency",
        "-H",
        cookie,
        url,
    ]));
    let spent = seconds(proxy) - before;
    assert!(!report.contains("Non-2xx") && !report.contains("errors"), "{report}");
    let words = Vec::from_iter(report.split_whitespace());
    let beside = |word, step| {
        words[words.iter().position(|it| *it == word).unwrap().strict_add_signed(step)]
    };
    let p99 = match beside("99%", 1).split_at(beside("99%", 1).len() - 2) {
        (time, "us") => time.parse::<f64>().unwrap() / 1e3,
        (time, _) => time.parse().unwrap(),
    };
    let requests: f64 = beside("requests", -1).parse().unwrap();
    [beside("Requests/sec:", 1).parse().unwrap(), p99, spent * 1e6 / requests]
}

pub fn run() -> Table {
    let lab = Lab::wire(Config { nodes: 2, flags: vec!["--http-threads=1"], ..Attach::Tc.into() });
    let ([ours, theirs], pods) = ([0, 1].map(|node| &lab.nodes[node]), lab.pods([0, 0, 1, 1]));
    let [own_cpu, others] = crate::cpus();
    crate::pin_on(own_cpu);
    ours.agent.start();
    theirs.ip(&format!("addr add {HAPROXY}/32 dev lo"));
    let vips: [IpAddr; 2] = [ROUTED_VIPS[0], HAPROXY.parse().unwrap()];
    for (vip, node) in vips.iter().zip([ours, theirs]) {
        lab.neighbour.ip(&format!("route add {vip} via {}", node.addresses[0]));
    }

    crate::pin_on(others);
    let http = format!(
        "access_log off; keepalive_requests 10000000; server {{ listen {SERVER_PORT};
           location / {{ return 200 'hello'; }} location /login {{ add_header Set-Cookie SID=$request_id; return 200; }} }}"
    );
    let _servers = pods.each_ref().map(|pod| Server::nginx(pod, SERVER_PORT, &http));
    let service = Service::web(&pods[..2]).at("web", ROUTED_VIPS).over("TCP").to_port(SERVER_PORT);
    let service = service.ask("method", "ROUND_ROBIN").ask("health-protocol", "none");
    let settings = [
        ("HTTP_COOKIE", service.clone(), "cookie SRV insert indirect nocache", "/"),
        (
            "APP_COOKIE",
            service.ask("cookie-name", "SID"),
            "stick-table type string len 64 size 100k\n stick store-response res.cook(SID)\n stick match req.cook(SID)",
            "/login",
        ),
    ];

    let mut table = Table::new("An HTTP pool on one CPU", ["Penstock", "HAProxy", "ratio"]);
    for (name, service, persistence, path) in settings {
        ours.agent.apply(&service.ask("persistence", name));
        let server = |pod: &lab::Pod| {
            format!(" server {0} {1}:{SERVER_PORT} cookie {0}\n", pod.name, pod.addresses[0])
        };
        let configuration = format!(
            "global\n maxconn 1000\n nbthread 1\nlisten web\n mode http\n timeout client 60s\n timeout server 60s
             timeout connect 5s\n bind {HAPROXY}:{PORT}\n balance roundrobin\n http-reuse always\n option forwardfor
             http-request set-header X-Forwarded-Proto http\n http-request set-header X-Forwarded-Port {PORT}
             {persistence}\n{}",
            pods[2..].iter().map(server).collect::<String>()
        );
        crate::pin_on(own_cpu);
        let haproxy = Server::haproxy(theirs, PORT, &configuration);
        crate::pin_on(others);

        let urls = vips.map(|vip| format!("http://{vip}"));
        let cookies = urls.each_ref().map(|url| cookie(&lab.neighbour, url, path));
        let (proxies, mut all) = ([ours.agent.id(), haproxy.id()], [Vec::new(), Vec::new()]);
        Rounds::of(ROUNDS, 2, |it| {
            all[it].push_mut(load(&lab.neighbour, &urls[it], &cookies[it], proxies[it]))[0]
        });
        for (index, measure) in
            ["requests a second", "p99, ms", "µs of the proxy's for each"].iter().enumerate()
        {
            let rounds = || all[0].iter().zip(&all[1]).map(|(a, b)| (a[index], b[index]));
            let columns: [fn((f64, f64)) -> f64; 3] = [|it| it.0, |it| it.1, |it| it.0 / it.1];
            table.push(&format!("{name}: {measure}"), columns.map(|of| rounds().map(of).collect()));
        }
    }
    lab.assert_no_drops_but(&[]);
    table
}

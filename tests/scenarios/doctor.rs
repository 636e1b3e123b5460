//! `penstock doctor` passes a healthy cluster, and names the hop that fails in a broken one.

use std::{
    fs,
    io::{self, BufRead, BufReader, Write},
    os::unix::net::{UnixListener, UnixStream},
    thread,
};

use lab::{
    Agent, Attach, Config, Lab, Node, ROUTED_VIPS, Service, VIPS, doctor::assert_all_say,
    foreign::Foreign, items, programs::attached_to, scenario, wait_until,
};
use serde_json::{Value, json};

const NONE: [&str; 0] = [];

/// All but the last, which must say that only so many frontends were reached.
#[track_caller]
fn warnings_beside(agent: &Agent, reached: &str) -> Vec<String> {
    let mut warnings = agent.doctor("warning");
    assert!(warnings.pop().is_some_and(|it| it.contains(reached)), "{reached}: {warnings:#?}");
    warnings
}

#[test]
fn before_an_install_it_only_reads() {
    let lab = Lab::wire(Config { nodes: 1, ..Attach::Native.into() });
    let (node, agent) = (&lab.nodes[0], &lab.nodes[0].agent);
    let traces = || node.run("ip link") + &node.run("ip route") + &node.run("nft list ruleset");
    let before = traces();
    let passed = agent.doctor("ok");
    for check in ["kernel", "driver", "mtu", "rp_filter", "conntrack", "programs", "kube-proxy"] {
        assert!(passed.iter().any(|it| it.starts_with(check)), "{check}: {passed:#?}");
    }
    assert_eq!((traces(), attached_to(node, "eth0")), (before, 0));
    assert!(!agent.path("state").exists() && !agent.path("pins").exists());

    let _other = Foreign::xdp(node, "eth0").unwrap();
    node.ip("link set eth0 mtu 1300\nroute del default via 192.0.2.1");
    let warnings = agent.doctor("warning");
    for part in ["foreign_xdp", "raise it to 1360", "add a default route"] {
        assert!(warnings.iter().any(|it| it.contains(part)), "{part}: {warnings:#?}");
    }
}

#[scenario(native)]
fn it_names_the_hop_that_fails(attach: Attach) {
    let lab = Lab::start(attach);
    let (pods, agent) = (lab.pods([0, 1, 2]), &lab.nodes[0].agent);
    // With no health checks of the agents' own, only the wire can tell.
    let web =
        Service::web(&pods).annotate("loadbalancer.openstack.org/enable-health-monitor", "false");
    lab.apply(&web);
    lab.apply(&web.clone().at("routed", ROUTED_VIPS).ask("method", "round-robin"));
    VIPS.iter().for_each(|&vip| _ = lab.owner(vip));
    assert_all_say(&warnings_beside(agent, "4 of 8"), &["route: ", "statically or by BGP"]);
    // With such a pool the Service has a symptom, which stands unless a probe comes back.
    lab.declare_pool("vips", json!({"addresses": ["192.0.2.200/32", "2001:db8::200/128", "203.0.113.1/32", "2001:db8:2::1/128"]}));
    agent.wait_for("the symptom", |status| status["services"].to_string().contains("NotOnSubnet"));
    assert_all_say(&agent.doctor("failure"), &["service: ", "none announces it"]);
    lab.route_vips_to(1);
    assert_eq!(agent.doctor("failure"), NONE);
    lab.agents()
        .for_each(|it| fs::remove_file(it.path("manifests").join("pool-vips.json")).unwrap());
    agent.wait_for("no symptom", |status| !status["services"].to_string().contains("NotOnSubnet"));
    assert_eq!(agent.doctor("warning"), NONE);
    let passed = agent.doctor("ok");
    assert!(passed.last().unwrap().contains("8 of 8 frontends"), "{passed:#?}");

    lab.apply(&web.clone().to_port(9999));
    let failures = agent.doctor("failure");
    assert_all_say(&failures, &["backend: ", ":9999", "nothing listens", "targetPort"]);
    assert_eq!(failures.len(), 2 * 2 * pods.len(), "each family, protocol and node: {failures:#?}");
    lab.apply(&web);

    pods[2].block("tcp dport 8080");
    assert_all_say(&agent.doctor("failure"), &["backend: ", "on n3, which does not answer"]);
    pods[2].unblock();

    VIPS.iter().for_each(|vip| lab.neighbour.ip(&format!("addr add {vip} dev eth0")));
    let mac = lab.neighbour.device("eth0").1.map(|octet| format!("{octet:02x}")).join(":");
    let failures = agent.doctor("failure");
    assert_all_say(&failures, &[&mac]);
    assert_eq!(failures.iter().filter(|it| it.contains("is already in use")).count(), 2);
}

#[scenario(tc)]
fn it_fails_on_every_node_if_one_does_not_forward_to_plain_servers(attach: Attach) {
    let lab = Lab::start(Config { nodes: 2, ..attach.into() });
    lab.apply(&Service::web([&lab.plain_server()]));
    let [owner, _] = VIPS.map(|vip| lab.owner(vip));
    owner.enter(|| fs::write("/proc/sys/net/ipv4/ip_forward", "0")).unwrap();
    owner.agent.wait_for("the setting", |status| status.to_string().contains("ip_forward"));
    for agent in lab.agents() {
        let (forwarding, others): (Vec<_>, Vec<_>) =
            agent.doctor("failure").into_iter().partition(|it| it.contains("net.ipv4.ip_forward"));
        assert_all_say(&forwarding, &[owner.name()]);
        assert!(forwarding.iter().any(|it| it.starts_with("forwarding: it is off on")));
        assert_all_say(&others, &["backend: 192.0.2.200:80/TCP", "does not answer"]);
    }
    warnings_beside(&owner.agent, "2 of 4");
}

#[scenario(tc)]
fn a_lone_node_knows_what_keeps_it_from_serving(attach: Attach) {
    let lab = Lab::start(Config { nodes: 1, ..attach.into() });
    let (pods, node) = (lab.pods([0]), &lab.nodes[0]);
    let (agent, web) = (&node.agent, Service::web(&pods).over("TCP"));
    let shows = |reason: Value| {
        agent.wait_for("a symptom, or none", |it| it["services"][0]["symptom"]["reason"] == reason)
    };
    lab.apply(&web);

    // IPv4 is forwarded by the setting of the device that it comes in by.
    node.sysctl("ipv4/conf/eth0/forwarding", "0");
    shows(json!("NotForwarding"));
    assert_all_say(&agent.doctor("failure"), &["net.ipv4.conf.*.forwarding"]);
    node.sysctl("ipv4/conf/eth0/forwarding", "1");

    lab.set_link(node, false);
    shows(json!("NoEligibleNode"));
    assert!(agent.status()["problems"].to_string().contains("bring up eth0"));
    lab.set_link(node, true);
    shows(Value::Null);

    let invalid =
        web.clone().at("xyz", ROUTED_VIPS).set("loadBalancerSourceRanges", ["10.0.0.0/33"]);
    lab.write(&invalid.file(), &invalid.manifest());
    agent.wait_for("a refusal", |it| it["services"][1]["verdict"] == "refused");
    assert_all_say(&agent.doctor("failure"), &["service: default/xyz", "is not a CIDR"]);
    fs::remove_file(agent.path("manifests").join(invalid.file())).unwrap();

    // A listener accepts a probe's connection, whatever its backends would do.
    lab.apply(&web.to_port(9999).ask("protocol", "HTTP").ask("health-protocol", "none"));
    assert_all_say(&agent.doctor("failure"), &["backend: nothing listens", ":9999"]);
}

#[scenario(tc)]
fn no_kind_of_healthy_service_fails_it(attach: Attach) {
    const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

    let lab = Lab::start(attach);
    let (pods, agent) = (lab.pods([0, 1, 2]), &lab.nodes[0].agent);
    *lab.nodes[0].labels.lock().unwrap() = json!({EXCLUDED: ""});
    lab.declare_nodes(&lab.nodes);
    lab.declare_pool("vips", json!({"addresses": ["192.0.2.192/27", "2001:db8::200/120"]}));
    lab.declare_pool("nodes", json!({"nodeAddresses": "InternalIP"}));
    let web = Service::web(&pods).over("TCP");
    let kinds = [
        web.clone(),
        web.clone().set("externalTrafficPolicy", "Local"),
        web.clone().ask("method", "least-connections").ask("affinity", "1h"),
        web.clone().ask("method", "two-tuple").ask("proxy-protocol", "v2"),
        web.clone().with([&lab.plain_server()]),
        web.clone().ask("connection-limit", "1"),
        web.clone().ask("source-ranges", "198.51.100.0/24"),
    ];
    for (n, service) in (1..).zip(kinds) {
        let vips =
            [format!("192.0.2.20{n}"), format!("2001:db8::20{n}")].map(|it| it.parse().unwrap());
        lab.apply(&service.at(&format!("kind{n}"), vips));
        vips.iter().for_each(|&vip| _ = lab.owner(vip));
    }
    lab.apply(&web.at("lent", lab.nodes[1].addresses).ask("pool", "nodes"));

    let mut warnings = agent.doctor("warning");
    let summary = warnings.pop().unwrap();
    assert_all_say(&warnings, &["207", "was not probed", "does not admit"]);
    // All but those with a limit or source ranges. A scheduler node may send a probe back to its own node.
    let says = |count| summary.contains(&format!("{count} of 18 frontends"));
    assert!((12..=14).any(says), "{summary}");
    assert_eq!(agent.doctor("failure"), [""; 0]);
    lab.nodes[2].ip("link set eth0 mtu 1400");
    wait_until("it to compare the nodes", || {
        agent.doctor("warning").iter().any(|it| it.contains("but n3 only 1400"))
    });
}

#[scenario(tc)]
fn it_blames_no_hop_for_a_service_that_goes_while_it_probes(attach: Attach) {
    let lab = Lab::start(Config { nodes: 2, ..attach.into() });
    let (web, agent) = (Service::web(&lab.pods([0, 1])), &lab.nodes[0].agent);
    lab.apply(&web);
    VIPS.iter().for_each(|&vip| _ = lab.owner(vip));
    agent.wait_for("the owners", |_| VIPS.iter().all(|&vip| agent.owner(vip).is_some()));
    let mut stale = Some(agent.status());
    lab.agents().for_each(|it| fs::remove_file(it.path("manifests").join(web.file())).unwrap());
    lab.agents().for_each(|it| it.wait_for("no Service", |status| status["services"] == json!([])));

    // Between the command and the agent, this answers the first request as it was before.
    let [socket, moved] = ["agent.sock", "moved.sock"].map(|it| agent.path("state").join(it));
    fs::rename(&socket, &moved).unwrap();
    let relay = UnixListener::bind(socket).unwrap();
    thread::spawn(move || {
        for mut command in relay.incoming().map(Result::unwrap) {
            let mut request = String::new();
            BufReader::new(&command).read_line(&mut request).unwrap();
            if let Some(stale) = stale.take() {
                write!(command, "{stale}").unwrap();
            } else {
                let mut agent = UnixStream::connect(&moved).unwrap();
                agent.write_all(request.as_bytes()).unwrap();
                io::copy(&mut agent, &mut command).unwrap();
            }
        }
    });
    assert_all_say(&warnings_beside(agent, "0 of 4"), &["probe: ", "while it was probed"]);
}

#[scenario(tc)]
fn it_tells_a_blocked_tunnel_from_blocked_gossip(attach: Attach) {
    let lab = Lab::start(Config { nodes: 2, ..attach.into() });
    let agent = &lab.nodes[0].agent;
    for (port, check, lost) in [(7680, "tunnel: ", "alive"), (7681, "membership: ", "agent_alive")]
    {
        lab.drop_at_the_switch(&[format!("udp dport {port}")]);
        agent.wait_for("the loss", |status| items(&status["peers"]).all(|it| it[lost] == false));
        assert_all_say(&agent.doctor("failure"), &[check, &format!("let UDP port {port} pass")]);
        lab.drop_at_the_switch(&[]);
        lab.settle();
    }
    assert_eq!(agent.doctor("failure"), NONE);
    agent.stop();
    assert_all_say(&agent.doctor("failure"), &["agent: no agent answers"]);
}

/// "OpenStack port security drops the traffic silently" (metallb/metallb#536).
#[scenario(tc)]
fn it_names_anti_spoofing(attach: Attach) {
    let lab = Lab::start(attach);
    let (web, agent) = (Service::web(&lab.pods([0, 1, 2])).over("TCP"), &lab.nodes[0].agent);
    lab.apply(&web);
    let owners = VIPS.map(|vip| lab.owner(vip).name());
    let allow = |is_allowed: &dyn Fn(&Node, &str) -> bool| {
        lab.secure_ports(|node| {
            let allowed = VIPS.iter().zip(owners).filter(|(_, owner)| is_allowed(node, owner));
            allowed.map(|(vip, _)| vip.to_string()).collect()
        });
    };
    allow(&|_, _| false);
    let failures = agent.doctor("failure");
    assert_all_say(&failures, &["port-security: ", "anti-spoofing", "allowed address pair"]);
    assert_eq!(failures.len(), VIPS.len());

    allow(&|node, owner| node.name() == owner);
    let failures = agent.doctor("failure");
    assert_all_say(&failures, &["port-security: ", "anti-spoofing", "replies: EntryNode"]);
    assert_eq!(failures.len(), VIPS.len() * 2, "each node but the owner: {failures:#?}");
    let addresses = ["192.0.2.200/32", "2001:db8::200/128"];
    lab.declare_pool("vips", json!({"addresses": addresses, "replies": "EntryNode"}));
    // An agent that has this edit has the one before it.
    lab.apply(&web.ask("description", "relayed"));
    assert_eq!(agent.doctor("failure"), NONE);
}

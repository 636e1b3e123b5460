//! The cluster under load, and how each fault is done to it and undone.

use std::{
    net::IpAddr,
    path::PathBuf,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering},
    thread,
    time::{Duration, Instant},
};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{
    NODES, Setup,
    deployment::Deployment,
    fault::{Episode, Fault},
    journal::Journal,
    sleep_until,
    wiring::{self, Wiring},
};
use crate::{
    Agent, Config, PORT, Pod, ROUTED_VIPS, Service, VIPS, binary, insist, items,
    kubernetes::{Controller, Plain, SERVICES, SLICES},
    load::Load,
    traffic::Stream,
};

const FIRST_PODS: usize = 6;

/// The fields are dropped in this order.
pub struct Stage {
    pub load: Load,
    _controller: Controller,
    pub cluster: Plain,
    pub journal: Journal,
    setup: Setup,
    services: [Service; 4],
    deployment: Deployment,
    wiring: Wiring,
    other_release: PathBuf,
    runs_the_other_release: [AtomicBool; NODES],
    visitors: AtomicUsize,
}

fn vips(v4: &str, v6: &str) -> [IpAddr; 2] {
    [v4, v6].map(|address| address.parse().unwrap())
}

fn service(name: &str, vips: [IpAddr; 2]) -> Service {
    let service = Service::web([]).at(name, vips).set("ipFamilyPolicy", "RequireDualStack");
    service.set("allocateLoadBalancerNodePorts", false)
}

impl Stage {
    pub fn set(setup: Setup) -> Self {
        let flags = setup.flags.clone();
        let config = Config { nodes: NODES as u8, flags, alone: true, ..setup.attach.into() };
        let cluster = Plain::wire(config);
        let lab = &cluster.lab;
        cluster.pool("more", &["192.0.2.128/26", "2001:db8::200/120"]);
        cluster.pool("routed", &["203.0.113.0/24", "2001:db8:2::/120"]);
        let _controller = cluster.controller(&[]);

        let services = [
            service("near", VIPS),
            service("turns", vips("192.0.2.201", "2001:db8::201")).ask("method", "round-robin"),
            service("far", ROUTED_VIPS),
            service("least", vips("203.0.113.2", "2001:db8:2::2"))
                .ask("method", "least-connections"),
        ];
        let deployment = Deployment::default();
        deployment.add(lab, FIRST_PODS);
        services.iter().for_each(|service| create(&cluster, &deployment.behind(service)));
        cluster.start_agents(&cluster.kubeconfig_for("agent"));
        let all: Vec<_> = services.iter().flat_map(|service| service.vips).collect();
        for agent in lab.agents() {
            agent.wait_for("every Service", |status| {
                let frontends = items(&status["services"]).flat_map(|it| items(&it["frontends"]));
                let backends = frontends.flat_map(|frontend| items(&frontend["backends"]));
                // For TCP and for UDP.
                backends.filter(|it| it["in_rotation"] == true).count()
                    == 2 * all.len() * FIRST_PODS
            });
        }

        let other_release = setup.against.clone().unwrap_or_else(|| lab.later_release());
        let wiring = Wiring::new(lab, [services[2].vips, services[3].vips].concat());
        let clients = VIPS.map(|vip| lab.aliases(vip)).concat();
        Self {
            load: Load::among(&lab.client, &clients, &all, setup.load),
            _controller,
            cluster,
            journal: Journal::default(),
            setup,
            services,
            deployment,
            wiring,
            other_release,
            runs_the_other_release: Default::default(),
            visitors: AtomicUsize::new(0),
        }
    }

    pub fn inflict(&self, fault: Fault, lasts: Duration) -> Episode {
        let Self { cluster, wiring, journal, .. } = self;
        let lab = &cluster.lab;
        journal.note(&format!("begins: {fault}, for {lasts:.1?}"));
        let began = Instant::now();
        let hold = || sleep_until(began + lasts);
        let agent = |node: usize| &lab.nodes[node].agent;
        match fault {
            Fault::Scale(size) => {
                self.roll(size.saturating_sub(self.deployment.size()), size, lasts);
            }
            Fault::Roll(count) => self.roll(count, self.deployment.size(), lasts),
            Fault::Visitor(method) => self.host_a_visitor(method, lasts),
            Fault::Kill(node) => {
                agent(node).kill();
                hold();
                start(agent(node));
            }
            Fault::Freeze(node) => {
                agent(node).signal(Signal::SIGSTOP);
                hold();
                agent(node).signal(Signal::SIGCONT);
            }
            Fault::Stop(node) => {
                agent(node).stop();
                hold();
                start(agent(node));
            }
            Fault::Upgrade { node, max_flows } => self.upgrade(node, max_flows),
            Fault::Drain(node) => self.drain(agent(node), lasts),
            Fault::PowerLoss(node) => self.lose_power(node, hold),
            Fault::Flap(node) => {
                wiring.unplug(lab, node);
                wiring.detect(lab, node);
                hold();
                wiring.plug_in(lab, node);
                wiring.restore(lab, node);
            }
            Fault::Partition { node, ref others, traffic, direction } => {
                wiring::cut(lab, node, others, traffic, direction);
                hold();
                wiring::heal(lab, node);
            }
            Fault::Hop(node) => {
                wiring.withdraw(lab, node);
                hold();
                wiring.restore(lab, node);
            }
            Fault::ApiOutage => {
                cluster.stop_api();
                hold();
                cluster.start_api();
            }
        }
        journal.note(&format!("ends:   {fault}"));
        Episode { fault, began, ended: Instant::now() }
    }

    /// Adds some pods, and then lets the oldest go until `size` are left.
    fn roll(&self, more: usize, size: usize, grace: Duration) {
        self.deployment.add(&self.cluster.lab, more);
        self.publish();
        self.deployment.shrink_to(size);
        self.publish();
        thread::sleep(grace);
        self.deployment.dismiss();
        self.publish();
        self.deployment.reap(&self.cluster.lab, |pod| self.excuse(pod));
    }

    fn excuse(&self, pod: &Pod) {
        self.journal.note(&format!("{} of {} dies", pod.name, pod.node));
        self.load.excuse(&pod.name);
    }

    fn publish(&self) {
        for service in &self.services {
            for slice in &documents(&self.deployment.behind(service))[1..] {
                request(&self.cluster, "PATCH", &path(SLICES, slice), slice);
            }
        }
    }

    /// Its connections are there to leave records behind, and are not judged.
    fn host_a_visitor(&self, method: &str, stays: Duration) {
        let number = self.visitors.fetch_add(1, Ordering::Relaxed);
        let host = 130 + number % 60;
        let at = vips(&format!("192.0.2.{host}"), &format!("2001:db8::{:x}", 0x200 + host));
        let visitor = service(&format!("visitor{number}"), at).ask("method", method);
        let visitor = self.deployment.behind(&visitor);
        create(&self.cluster, &visitor);
        thread::sleep(stays);
        let open = |&vip: &IpAddr| Stream::open((vip, PORT).into(), 0, Duration::from_millis(100));
        let _streams: Vec<_> = self
            .cluster
            .lab
            .client
            .enter(|| at.iter().cycle().take(10).map_while(|vip| open(vip).ok()).collect());
        for (document, list) in documents(&visitor).iter().zip([SERVICES, SLICES, SLICES]) {
            request(&self.cluster, "DELETE", &path(list, document), &Value::Null);
        }
    }

    fn upgrade(&self, node: usize, max_flows: u32) {
        let agent = &self.cluster.lab.nodes[node].agent;
        let size = format!("--max-flows={max_flows}");
        agent.set_flags(&[&self.setup.flags[..], &[self.setup.attach.flag(), &size]].concat());
        let ran_it = self.runs_the_other_release[node].fetch_not(Ordering::Relaxed);
        let next = if ran_it { binary() } else { self.other_release.clone() };
        self.journal.note(&format!("{} changes to {}", agent.node(), next.display()));
        agent.set_binary(next);
        agent.stop();
        start(agent);
    }

    /// The streams never end, so it mostly runs into its deadline.
    fn drain(&self, agent: &Agent, deadline: Duration) {
        let began = Instant::now();
        agent.penstock(&["drain", &format!("--timeout={}ms", deadline.as_millis())]);
        let is_draining = agent.status()["draining"] == true;
        // Another release may not know how.
        assert!(is_draining || self.setup.against.is_some(), "{} does not drain", agent.node());
        sleep_until(began + deadline);
        let undone = agent.penstock(&["drain", "--undo"]);
        assert!(undone.status.success() || !is_draining, "{undone:?}");
    }

    fn lose_power(&self, index: usize, hold: impl FnOnce()) {
        let (lab, wiring) = (&self.cluster.lab, &self.wiring);
        let node = &lab.nodes[index];
        wiring.unplug(lab, index);
        node.agent.kill();
        thread::scope(|scope| {
            scope.spawn(|| wiring.detect(lab, index));
            self.deployment.lose(lab, index, |pod| self.excuse(pod));
        });
        hold();

        self.journal.note(&format!("{} boots", node.name()));
        node.forget_all();
        self.deployment.boot(lab, index);
        wiring.plug_in(lab, index);
        start(&node.agent);
        wiring.restore(lab, index);
    }
}

fn start(agent: &Agent) {
    agent.spawn();
    insist(&format!("the agent of {} to be ready", agent.node()), || {
        agent.http("GET", "/readyz").is_some_and(|(code, _)| code == 200)
    });
}

/// The Service, and then its slices.
fn documents(service: &Service) -> Vec<Value> {
    service.manifest().split("---").skip(1).map(|it| serde_json::from_str(it).unwrap()).collect()
}

fn path(list: &str, document: &Value) -> String {
    format!("{list}/{}", document["metadata"]["name"].as_str().unwrap())
}

fn create(cluster: &Plain, service: &Service) {
    for (document, list) in documents(service).iter().zip([SERVICES, SLICES, SLICES]) {
        request(cluster, "POST", list, document);
    }
}

/// Waits for the API server, which may have died between doing it and saying so.
fn request(cluster: &Plain, method: &str, path: &str, body: &Value) {
    insist(&format!("{method} {path} to succeed"), || {
        let (code, answer) = cluster.request(method, path, body).unwrap_or((503, json!({})));
        assert!(code != 400 && code != 422, "{method} {path}: {answer}");
        matches!((method, code), (_, 200..300) | ("POST", 409) | ("DELETE", 404))
    });
}

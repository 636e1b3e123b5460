//! A client keeps its backend by a cookie, through any node and through their failures.

use std::{collections::BTreeSet, fs, net::IpAddr};

use lab::{Attach, Config, Lab, Node, Pod, VIPS, scenario, wait_until};

use super::{curl, gather, nginx, pool, serve, url};

const VIP: IpAddr = VIPS[0];

/// A cookie jar.
struct Browser<'a>(&'a Lab, String);

impl<'a> Browser<'a> {
    /// With the pod that it has met there.
    fn visiting(lab: &'a Lab, name: usize, path: &str) -> (Self, String) {
        let browser = Self(lab, format!("/run/lab/jar{name}"));
        let pod = browser.get(lab.client.address_like(VIP), path).0;
        (browser, pod)
    }

    /// The pod, and the node that asked it.
    fn get(&self, from: IpAddr, path: &str) -> (String, String) {
        let (Self(lab, jar), from) = (self, from.to_string());
        let seen =
            &curl(&lab.client, &["-b", jar, "-c", jar, "--interface", &from, &url(VIP, path)])[0];
        (seen["pod"].as_str().unwrap().into(), seen["peer"].to_string())
    }

    /// Visits by way of every node that has an agent, and checks that it meets only this pod.
    #[track_caller]
    fn stays_with(&self, pod: &str) {
        let mut nodes = BTreeSet::new();
        for alias in self.0.aliases(VIP) {
            let (met, node) = self.get(alias, "/");
            assert_eq!(met, pod, "by {node}");
            nodes.insert(node);
            if nodes.len() == self.0.agents().count() {
                return;
            }
        }
        panic!("only {nodes:?} took its requests");
    }

    fn cookie(&self) -> String {
        let jar = fs::read_to_string(&self.1).unwrap();
        jar.lines().last().unwrap().rsplit('\t').next().unwrap().into()
    }

    fn forge(&self, value: &str) {
        fs::write(&self.1, fs::read_to_string(&self.1).unwrap().replace(&self.cookie(), value))
            .unwrap();
    }
}

fn restart(lab: &Lab, node: &Node) {
    node.agent.stop();
    node.agent.start();
    gather(lab);
}

/// The VIP's owner loses its power. Returns the pods that live.
fn fail_over<'a>(lab: &Lab, pods: &'a [Pod]) -> Vec<&'a String> {
    let owner = lab.owner(VIP);
    lab.power_off(owner);
    gather(lab);
    wait_until("another owner", || lab.owner(VIP).name() != owner.name());
    pods.iter().filter(|pod| pod.node != owner.name()).map(|pod| &pod.name).collect()
}

#[scenario(native)]
fn penstocks_cookie_works_through_every_node_a_restart_and_a_failover(attach: Attach) {
    let lab = Lab::start(attach);
    let pods = lab.pods([0, 1, 2]);
    let mut servers = Vec::from(pods.each_ref().map(nginx));
    let service = pool(&pods).ask("method", "ROUND_ROBIN").ask("health-protocol", "none");
    serve(&lab, &service.ask("persistence", "HTTP_COOKIE"));

    let browsers = [0, 1, 2].map(|name| Browser::visiting(&lab, name, "/"));
    assert_eq!(BTreeSet::from_iter(browsers.iter().map(|(_, pod)| pod)).len(), 3);
    browsers.iter().for_each(|(browser, pod)| browser.stays_with(pod));
    restart(&lab, &lab.nodes[0]);
    browsers.iter().for_each(|(browser, pod)| browser.stays_with(pod));

    let (forger, _) = Browser::visiting(&lab, 3, "/");
    for forged in ["10.244.1.11:9000", &forger.cookie()[1..]] {
        forger.forge(forged);
        let (pod, _) = forger.get(lab.client.address_like(VIP), "/");
        assert_ne!(forger.cookie(), forged);
        forger.stays_with(&pod);
    }

    let living = fail_over(&lab, &pods);
    for (browser, pod) in &browsers {
        let (now, _) = browser.get(lab.client.address_like(VIP), "/");
        assert_eq!((now == *pod, living.contains(&&now)), (living.contains(&pod), true));
        browser.stays_with(&now);
    }

    // No health check tells of this one.
    let (browser, pod) = Browser::visiting(&lab, 4, "/");
    servers.remove(pods.iter().position(|it| it.name == pod).unwrap());
    browser.stays_with(living.iter().find(|other| ***other != pod).unwrap());
}

#[scenario(tc)]
fn a_node_with_no_cluster_key_keeps_its_cookies_and_bounds_its_sessions(attach: Attach) {
    let flags = vec!["--key-file=/run/lab/none", "--max-sessions=8"];
    let lab = Lab::start(Config { nodes: 1, flags, ..attach.into() });
    let (node, pods) = (&lab.nodes[0], lab.pods([0, 0]));
    let _servers = pods.each_ref().map(nginx);
    let service = pool(&pods).ask("method", "ROUND_ROBIN");
    serve(&lab, &service.clone().ask("persistence", "HTTP_COOKIE"));
    let (browser, pod) = Browser::visiting(&lab, 0, "/");
    let cookie = browser.cookie();
    restart(&lab, node);
    (0..2).for_each(|_| browser.stays_with(&pod));
    assert_eq!(browser.cookie(), cookie);

    serve(&lab, &service.ask("persistence", "APP_COOKIE").ask("cookie-name", "SID"));
    curl(&lab.client, &[&url(VIP, "/login?[1-20]")]);
    assert_eq!(node.agent.status()["http"]["sessions"], 8);
    let strangers = curl(&lab.client, &["-b", "SID=forged", &url(VIP, "/[1-2]")]);
    assert_ne!(strangers[0]["pod"], strangers[1]["pod"], "a client cannot make a session");
}

/// With four nodes, one lacks each session and has to ask.
#[scenario(full)]
fn the_applications_cookie_works_through_every_node_their_restarts_and_a_failover(attach: Attach) {
    let lab = Lab::start(Config { nodes: 4, ..attach.into() });
    let pods = lab.pods([0, 1, 2, 3]);
    let _servers = pods.each_ref().map(nginx);
    let service = pool(&pods).ask("method", "ROUND_ROBIN");
    serve(&lab, &service.ask("persistence", "APP_COOKIE").ask("cookie-name", "SID"));
    let log_in = |names: std::ops::Range<usize>| {
        Vec::from_iter(names.map(|name| Browser::visiting(&lab, name, "/login")))
    };
    log_in(0..8).iter().for_each(|(browser, pod)| browser.stays_with(pod));

    // These say nothing until every agent has forgotten all once.
    let silent = log_in(8..12);
    lab.nodes.iter().for_each(|node| restart(&lab, node));
    silent.iter().for_each(|(browser, pod)| browser.stays_with(pod));

    let aliases = lab.aliases(VIP);
    let fresh = Vec::from_iter(aliases.iter().take(12).enumerate().map(|(name, &alias)| {
        let browser = Browser(&lab, format!("/run/lab/fresh{name}"));
        let (pod, _) = browser.get(alias, "/login");
        (browser, pod)
    }));
    let living = fail_over(&lab, &pods);
    for (browser, pod) in &fresh {
        if living.contains(&pod) {
            browser.stays_with(pod);
        } else {
            let (heir, _) = browser.get(aliases[0], "/");
            assert!(living.contains(&&heir));
            browser.stays_with(&heir);
        }
    }
}

//! The agent as a reader of a real API server, which is not always there for it.

mod api_proxy;
mod load;
mod outages;
mod sharing;

use std::{fs, net::IpAddr, path::PathBuf};

use lab::{
    Attach, Config, PORT, Pod, TARGET_PORT, items,
    kubernetes::{Plain, SERVICES, SLICES, endpoint},
    programs::attached_to,
    traffic::Stream,
    wait_until,
};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1";
/// A user with no rights but those of [`allow`].
const READER: &str = "system:serviceaccount:default:reader";

fn wire(nodes: u8) -> Plain {
    Plain::wire(Config { nodes, ..Attach::Native.into() })
}

/// Makes the Service `web`, and waits until the running agents serve it.
fn serve(cluster: &Plain, pods: &[Pod]) -> IpAddr {
    cluster.add_service("web", json!({}));
    cluster.set_backends("web", pods);
    let vip = cluster.address("web");
    cluster.wait_for_rotation(vip, pods);
    vip
}

fn complains(status: &Value, of: &str) -> bool {
    items(&status["problems"]).any(|problem| problem.as_str().unwrap().contains(of))
}

#[track_caller]
fn check(streams: &[Stream]) {
    assert!(!streams.is_empty());
    streams.iter().for_each(|stream| stream.echo(5_000).unwrap());
}

/// The audit log's record of each request that a user has made.
fn requests(cluster: &Plain, user: &str) -> Vec<Value> {
    let mut events = cluster.audit(user);
    events.retain(|event| event["stage"] == "RequestReceived");
    events
}

fn is(request: &Value, verb: &str, resource: &str) -> bool {
    request["verb"] == verb && request["objectRef"]["resource"] == resource
}

/// Makes [`READER`], and returns its kubeconfig.
fn add_reader(cluster: &Plain) -> PathBuf {
    let (accounts, named) =
        ("/api/v1/namespaces/default/serviceaccounts", json!({"name": "reader"}));
    cluster.create(accounts, json!({"metadata": named}));
    cluster.create(&format!("{RBAC}/clusterroles"), json!({"metadata": named}));
    let binding = json!({
        "metadata": named, "subjects": [{"kind": "User", "name": READER}],
        "roleRef": {"kind": "ClusterRole", "name": "reader"},
    });
    cluster.create(&format!("{RBAC}/clusterrolebindings"), binding);
    let token = cluster.create(&format!("{accounts}/reader/token"), json!({"spec": {}}));
    let mut config: Value =
        serde_json::from_slice(&fs::read(cluster.kubeconfig()).unwrap()).unwrap();
    config["users"][0]["user"]["token"] = token["status"]["token"].clone();
    let path = cluster.kubeconfig().with_file_name("reader.kubeconfig");
    fs::write(&path, config.to_string()).unwrap();
    path
}

fn allow(cluster: &Plain, groups: &[&str]) {
    let rule = json!({"apiGroups": groups, "resources": ["*"], "verbs": ["list", "watch"]});
    cluster.patch(&format!("{RBAC}/clusterroles/reader"), json!({"rules": [rule]}));
}

#[test]
fn nothing_changes_while_a_first_list_is_withheld() {
    let cluster = wire(1);
    let (lab, _controller) = (&cluster.lab, cluster.controller(&[]));
    let (node, pods) = (&lab.nodes[0], lab.pods([0, 0]));
    let vip = serve(&cluster, &pods);
    node.agent.set_kubeconfig(&add_reader(&cluster));

    // With the program's id.
    let traces = || node.run("ip link show eth0") + &node.run("ip route");
    let start_without_slices = || {
        allow(&cluster, &["", "penstock.dev"]);
        let lists = || {
            requests(&cluster, READER).iter().filter(|it| is(it, "list", "endpointslices")).count()
        };
        let (before, earlier_lists) = (traces(), lists());
        node.agent.spawn();
        // That takes longer than an agent waits for an API server that says nothing at all.
        wait_until("the agent to ask again and again", || lists() >= earlier_lists + 6);
        let status = node.agent.status();
        assert!(status["ready"] == false && complains(&status, "endpointslices"), "{status}");
        assert_eq!(node.agent.http("GET", "/readyz").unwrap().0, 503);
        assert_eq!(traces(), before);
    };
    let allow_slices = || {
        allow(&cluster, &["", "penstock.dev", "discovery.k8s.io"]);
        node.agent
            .wait_for("it to be ready", |it| it["ready"] == true && it["problems"] == json!([]));
    };

    start_without_slices();
    assert_eq!(attached_to(node, "eth0") + attached_to(node, &pods[0].name), 0);
    allow_slices();
    let streams = lab.client.connect_many(vip, 10, |stream| stream);

    node.agent.stop();
    cluster.set_backends("web", &pods[..1]);
    start_without_slices();
    check(&streams);
    assert_eq!(lab.client.spread(vip, 40).len(), 2, "the old programs go on");
    allow_slices();
    assert_eq!(lab.client.spread(vip, 40).len(), 1);
    check(&streams);
}

#[test]
fn a_watch_that_is_out_of_date_gives_way_to_a_new_list() {
    let cluster = wire(1);
    let (lab, _controller) = (&cluster.lab, cluster.controller(&[]));
    let (agent, [kept, deleted]) = (&lab.nodes[0].agent, lab.pods([0, 0]));
    cluster.start_agents(&cluster.kubeconfig_for("agent"));
    let vip = serve(&cluster, std::slice::from_ref(&kept));
    cluster.set_slice("web", "more", TARGET_PORT, vec![endpoint(&deleted, json!({}))]);
    cluster.wait_for_rotation(vip, [&kept, &deleted]);

    // A new API server knows no change from before its start. The agent must not see the gap, or
    // it would list again for that reason.
    agent.signal(Signal::SIGSTOP);
    cluster.add_service("newer", json!({}));
    cluster.stop_api();
    cluster.start_api();
    cluster.delete(&format!("{SLICES}/web-more"));
    let earlier = requests(&cluster, "agent").len();
    agent.signal(Signal::SIGCONT);
    cluster.wait_for_rotation(vip, [&kept]);
    assert_eq!(lab.client.spread(vip, 20), [(kept.name.clone(), 20)].into());

    let mut asked = requests(&cluster, "agent").split_off(earlier);
    asked.retain(|request| request["objectRef"]["resource"] == "endpointslices");
    assert_eq!([&asked[0]["verb"], &asked[1]["verb"]], ["watch", "list"]);
    // The audit log does not tell how a watch ended.
    let again = cluster.request("GET", asked[0]["requestURI"].as_str().unwrap(), &Value::Null);
    assert_eq!(again.unwrap().1["object"]["code"], 410);
}

#[test]
fn slices_are_read_as_kube_proxy_reads_them() {
    let cluster = wire(1);
    let (lab, _controller) = (&cluster.lab, cluster.controller(&[]));
    let [a, b, c] = lab.pods([0, 0, 0]);
    cluster.start_agents(&cluster.kubeconfig_for("agent"));
    let vip = serve(&cluster, std::slice::from_ref(&a));
    let stream = [lab.client.connect(vip).unwrap()];
    let expect = |pods: &[&Pod]| {
        cluster.wait_for_rotation(vip, pods.iter().copied());
        let answered = lab.client.spread(vip, 60).into_keys();
        assert!(answered.eq(pods.iter().map(|pod| pod.name.clone())));
        check(&stream);
    };
    let ready = |pod| endpoint(pod, json!({"ready": true}));
    let starting = |pod| endpoint(pod, json!({"ready": false, "serving": false}));
    let leaving = |pod, serving| {
        endpoint(pod, json!({"ready": false, "serving": serving, "terminating": true}))
    };
    let set = |slice, endpoints| cluster.set_slice("web", slice, TARGET_PORT, endpoints);

    // With no conditions, it is ready.
    set("pods", vec![leaving(&a, true), endpoint(&b, json!({})), starting(&c)]);
    expect(&[&b]);
    set("pods", vec![leaving(&a, true), leaving(&b, false), starting(&c)]);
    expect(&[&a]);
    // An endpoint that passes from one slice to another is in both for a while.
    set("more", vec![ready(&a), ready(&b)]);
    set("pods", vec![leaving(&a, true), ready(&b), ready(&c)]);
    expect(&[&a, &b, &c]);
    cluster.delete(&format!("{SLICES}/web-more"));
    expect(&[&b, &c]);

    // A rollout has changed the number behind the ports' names.
    let renumbered = lab.host_network_pod_at(0, 9090);
    cluster.set_slice("web", "renumbered", 9090, vec![ready(&renumbered)]);
    cluster.wait_for_rotation(vip, [&b, &c, &renumbered]);
    assert!(
        lab.client
            .spread(vip, 60)
            .into_keys()
            .eq([&renumbered, &b, &c].map(|pod| pod.name.clone()))
    );
}

#[test]
fn an_address_that_the_controller_did_not_give_is_not_served() {
    let cluster = wire(1);
    let (lab, controller) = (&cluster.lab, cluster.controller(&[]));
    let pods = lab.pods([0, 0]);
    cluster.start_agents(&cluster.kubeconfig_for("agent"));
    let vip = serve(&cluster, &pods[..1]);
    // It would put the status right.
    controller.stop();

    cluster.add_service("stranger", json!({}));
    cluster.set_backends("stranger", &pods);
    let forged = [("web", "192.0.2.208"), ("stranger", "192.0.2.209")];
    for (service, address) in forged {
        let annotations = json!({"penstock.dev/addresses": address, "loadbalancer.openstack.org/load-balancer-address": address});
        let path = format!("{SERVICES}/{service}");
        cluster.patch(&path, json!({"metadata": {"annotations": annotations}}));
        let status = json!({"status": {"loadBalancer": {"ingress": [{"ip": address}]}}});
        cluster.patch(&format!("{path}/status"), status);
    }
    // One watch brings all Services in order, so whoever has seen this has seen the rest.
    let mark = json!({"metadata": {"annotations": {"penstock.dev/ip-mode": "Proxy"}}});
    cluster.patch(&format!("{SERVICES}/web"), mark);
    let agent = &lab.nodes[0].agent;
    agent.wait_for("the last change", |status| {
        items(&status["services"]).any(|it| it["ip_mode"] == "Proxy")
    });

    let status = agent.status();
    let served = items(&status["services"]).flat_map(|service| items(&service["frontends"]));
    assert_eq!(
        Vec::from_iter(served.map(|it| (it["address"].clone(), it["port"].clone()))),
        vec![(json!(vip), json!(PORT)); 2]
    );
    for (_, address) in forged {
        assert!(lab.neighbour.is_ignored_by(address.parse().unwrap()));
    }
    lab.client.connect(vip).unwrap();
}

#[test]
fn a_node_that_comes_too_late_for_the_last_good_version_takes_no_part() {
    let cluster = wire(2);
    let (lab, _controller) = (&cluster.lab, cluster.controller(&[]));
    let pods = lab.pods([0, 1]);
    cluster.start_agents(&cluster.kubeconfig_for("agent"));
    let vip = serve(&cluster, &pods);
    let annotate = |method: &str| {
        let annotations = json!({"metadata": {"annotations": {"penstock.dev/method": method}}});
        cluster.patch(&format!("{SERVICES}/web"), annotations);
    };
    annotate("no such method");
    let is_refused = |status: &Value| status["services"][0]["verdict"] == "refused";
    lab.agents().for_each(|agent| agent.wait_for("the refusal", is_refused));
    assert_eq!(lab.client.spread(vip, 40).len(), 2);

    // The owner is replaced by a new machine of the same name, which would own the address again.
    let late = lab.owner(vip);
    let other = lab.nodes.iter().find(|node| node.name() != late.name()).unwrap();
    late.agent.stop();
    assert!(late.agent.penstock(&["cleanup"]).status.success());
    late.agent.start();
    lab.settle();
    other.agent.wait_for("that it serves alone", |status| {
        let frontend = &status["services"][0]["frontends"][0];
        let mut used =
            items(&frontend["backends"]).filter(|backend| backend["in_rotation"] == true);
        frontend["owner"] == other.name() && used.all(|backend| backend["node"] == other.name())
    });
    assert_eq!(lab.responders(vip), [other.name().into()].into());
    assert_eq!(lab.neighbour.spread(vip, 40).len(), 1);

    annotate("five-tuple");
    cluster.wait_for_rotation(vip, &pods);
    assert_eq!(lab.neighbour.spread(vip, 40).len(), 2);
}

//! What is refused or closed, and what the status and the log say of it.

use serde_json::json;

use super::{
    PODS, VIP,
    lab::Lab,
    log,
    objects::{Service, custom, pool},
};

fn assert_is_refused(lab: &mut Lab, why: &str) {
    let service = lab.node(1).status().services.remove(0);
    assert!(service.findings.iter().any(|it| it.to_string().contains(why)), "{service:?}");
    assert!(service.frontends.is_empty() && lab.node(1).kernel.frontends.is_empty());
}

#[test]
fn a_service_cannot_take_the_nodes_own_address_or_its_routers() {
    let mut lab = Lab::new(1);
    lab.node(1).host.devices.values_mut().for_each(|it| it.addresses.push([192, 0, 2, 99].into()));
    lab.settle();
    for (vip, why) in
        [("192.0.2.99", "this node's address on eth0"), ("192.0.2.1", "this node's router")]
    {
        lab.apply(Service::new("web", vip, &PODS[..1]));
        assert_is_refused(&mut lab, why);
    }
}

#[test]
fn no_service_gets_a_port_of_penstocks_own() {
    let mut lab = Lab::new(1);
    lab.apply(pool("nodes", json!({"nodeAddresses": "InternalIP", "reservedPorts": [22]})));
    for port in [7681, 7684] {
        lab.apply(Service::in_pool("web", "nodes", &PODS[..1]).at_port(port));
        assert_is_refused(&mut lab, &format!("{port}/TCP is Penstock's own"));
    }
}

#[test]
fn what_would_change_the_bytes_or_the_exposure_is_never_ignored() {
    let mut lab = Lab::new(1);
    for (key, value, effect) in [
        ("service.beta.kubernetes.io/oci-load-balancer-ssl-ports", "80", "refused"),
        ("service.beta.kubernetes.io/openstack-internal-load-balancer", "True", "refused"),
        ("loadbalancer.openstack.org/colour", "blue", "ignored"),
    ] {
        lab.apply(Service::new("web", VIP, &PODS[..1]).annotate(key, value));
        let finding = format!("{effect} {key}");
        assert!(lab.node(1).describe().contains(&finding) && log::count(&finding) == 1);
        assert_eq!(lab.node(1).kernel.frontends.is_empty(), effect == "refused");
    }
}

#[test]
fn a_service_is_closed_while_its_group_is_missing() {
    const OCID: &str = "ocid1.networksecuritygroup.oc1..office";

    let mut lab = Lab::new(1);
    let is_open = |lab: &mut Lab| lab.node(1).admits("198.51.100.1");
    let symptom = |lab: &mut Lab| lab.node(1).status().services.remove(0).symptom;
    let office = custom(
        "SecurityGroup",
        "office",
        json!({"aliases": [OCID], "rules": [{"cidrs": ["0.0.0.0/0"]}]}),
    );
    let open = Service::new("web", VIP, &PODS[..1]);
    let guarded = open.clone().annotate("oci.oraclecloud.com/oci-network-security-groups", OCID);
    lab.apply(open);
    assert!(is_open(&mut lab));

    lab.apply(guarded.clone());
    let why = format!("closed to everyone: there is no SecurityGroup {OCID}");
    assert!(!is_open(&mut lab) && lab.node(1).describe().contains(&why) && log::count(&why) > 0);
    assert!(
        symptom(&mut lab).is_some_and(|it| it.reason == "ClosedToAll" && it.message.contains(OCID))
    );
    lab.apply(office.clone());
    assert_eq!(
        (is_open(&mut lab), symptom(&mut lab), log::count("widens who may connect")),
        (true, None, 1)
    );
    lab.delete("office");
    assert!(!is_open(&mut lab));

    // A last good version follows the group too.
    lab.apply(guarded.annotate("method", "random").into_iter().chain(office));
    assert!(is_open(&mut lab) && log::count("its last good version") > 0);
    lab.delete("office");
    assert!(!is_open(&mut lab));
}

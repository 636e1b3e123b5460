//! What an edit of the manifests comes to, and how little else it touches.

use insta::assert_snapshot;
use serde_json::json;

use super::{
    PODS, ROUTED, VIP,
    lab::Lab,
    objects::{Service, pool},
};
use crate::agent::core::Event;

/// The Services, the frontends and the VIPs that the dataplane has been told of since the last call.
fn written(lab: &mut Lab) -> String {
    let each = std::mem::take(&mut lab.node(1).changes).into_iter().flat_map(|it| {
        let services = it.services.into_iter().map(|it| it.name.name.to_string());
        let removed = it.removed_frontends.into_iter().map(|it| format!("-{it}"));
        services.chain(removed).chain(it.vips.into_iter().map(|vip| vip.to_string()))
    });
    Vec::from_iter(each).join(" ")
}

#[test]
fn a_service_comes_to_a_frontend_its_backends_and_a_vip() {
    let mut lab = Lab::new(3);
    lab.apply(Service::new("web", VIP, &PODS));
    assert_snapshot!(lab.node(1).describe(), @r"
    Service default/web: Served
      192.0.2.200:80/TCP
        10.244.1.2:8080 on n1: Healthy
        10.244.2.2:8080 on n2: Healthy
        10.244.3.2:8080 on n3: Healthy
    VIP 192.0.2.200: Layer2, owned by n3, host route
    ");
}

#[test]
fn a_change_touches_no_other_service_or_vip() {
    let mut lab = Lab::new(1);
    let other =
        |number| Service::new(&format!("s{number}"), &format!("192.0.2.{number}"), &PODS[..1]);
    lab.apply((100..150).flat_map(other));
    written(&mut lab);

    lab.apply(Service::new("web", VIP, &PODS[..1]));
    assert_eq!(written(&mut lab), "web 192.0.2.200");
    lab.apply(Service::new("web", VIP, &["10.244.1.3"]));
    assert_eq!(written(&mut lab), "web");
    lab.delete("web");
    assert_eq!(written(&mut lab), "-192.0.2.200:80/TCP 192.0.2.200");
}

#[test]
fn a_refused_edit_leaves_the_last_good_version_also_after_a_restart() {
    let mut lab = Lab::new(1);
    lab.apply(Service::new("web", VIP, &PODS[..1]));
    lab.apply(Service::new("web", "192.0.2.1", &PODS[..1]));
    let before = lab.node(1).describe();
    assert_snapshot!(before, @r"
    Service default/web: Refused, serving its last good version
      finding: refused penstock.dev/addresses: 192.0.2.1 is this node's router; choose a free address
      192.0.2.200:80/TCP
        10.244.1.2:8080 on n1: Healthy
    VIP 192.0.2.200: Layer2, owned by n1, announced, host route
    ");
    lab.restart(1);
    assert_eq!(lab.node(1).describe(), before);
}

#[test]
fn a_frontend_passes_to_the_service_that_waited_for_it_without_a_gap() {
    let mut lab = Lab::new(1);
    lab.apply(Service::new("old", VIP, &PODS[..1]));
    lab.apply(Service::new("new", VIP, &["10.244.1.3"]));
    assert_snapshot!(lab.node(1).describe(), @r"
    Service default/new: Refused
      finding: refused spec.ports: 192.0.2.200:80/TCP belongs to Service default/old; choose another port or address
    Service default/old: Served
      192.0.2.200:80/TCP
        10.244.1.2:8080 on n1: Healthy
    VIP 192.0.2.200: Layer2, owned by n1, announced, host route
    ");
    written(&mut lab);
    lab.delete("old");
    assert_eq!(written(&mut lab), "new");
    assert_snapshot!(lab.node(1).describe(), @r"
    Service default/new: Served
      192.0.2.200:80/TCP
        10.244.1.3:8080 on n1: Healthy
    VIP 192.0.2.200: Layer2, owned by n1, announced, host route
    ");
}

#[test]
fn the_hosts_rules_come_and_go_with_the_services_that_need_them() {
    let mut lab = Lab::new(2);
    let ranges = json!(["198.51.100.0/24"]);
    let kept = Service::new("kept", VIP, &["192.0.2.11"])
        .with_target_port(80)
        .annotate("preserve-destination", "true");
    lab.apply(kept.set("loadBalancerSourceRanges", ranges));
    lab.apply(Service::new("plain", ROUTED, &["198.51.100.7"]));
    assert_snapshot!(lab.node(1).describe(), @r"
    Service default/kept: Served
      192.0.2.200:80/TCP, filtered, no DNAT
        192.0.2.11:80 on n1: Healthy
    Service default/plain: Served
      203.0.113.1:80/TCP
        198.51.100.7:8080 on no node: Healthy
    VIP 192.0.2.200: Layer2, owned by n2, host route, local address, filtered
    VIP 203.0.113.1: Routed, host route, exported at metric 100
    nftables: SNAT
    nftables: filter 192.0.2.200:80/TCP
    ");
    lab.delete("kept");
    lab.delete("plain");
    assert_eq!(lab.node(1).describe(), "");
}

/// The lab's own checks are the assertions.
#[test]
fn random_edits_end_where_working_everything_out_again_does() {
    for seed in 0..3 {
        let (mut lab, mut random) = (Lab::new(3), fastrand::Rng::with_seed(seed));
        for _ in 0..60 {
            let name = format!("s{}", random.u8(..5));
            let vip = random.choice([VIP, "192.0.2.201", ROUTED, "192.0.2.1"]).unwrap();
            let mut endpoints =
                Vec::from_iter(PODS.into_iter().chain(["192.0.2.12", "198.51.100.7"]));
            endpoints.retain(|_| random.bool());
            let service = Service::new(&name, vip, &endpoints).at_port(80 + random.u16(..2));
            let replies = random.choice(["Direct", "EntryNode"]);
            match random.u8(..10) {
                0 => lab.delete(&name),
                1 => lab.apply(service.set("externalTrafficPolicy", json!("Local"))),
                2 => {
                    lab.apply(service.with_target_port(80).annotate("preserve-destination", "true"))
                }
                3 => lab.apply(service.set("loadBalancerSourceRanges", json!(["10.0.0.0/8"]))),
                4 => lab.apply(service.annotate("node-selector", "name=n2")),
                5 => lab.apply(pool(
                    "all",
                    json!({"addresses": ["192.0.2.0/24", "203.0.113.0/24"], "replies": replies}),
                )),
                6 => lab.send(random.usize(1..=3), Event::Drain(random.bool())),
                7 => lab.restart(random.usize(1..=3)),
                _ => lab.apply(service),
            }
        }
    }
}

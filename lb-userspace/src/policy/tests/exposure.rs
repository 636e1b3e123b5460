//! Who may reach a Service.

use serde_json::{Value, json};

use super::*;
use crate::model::{Manifest, Store};

fn rules(groups: &[(&str, Value)]) -> Rules {
    let read = |(name, spec): &(&str, Value)| {
        let document = json!({"apiVersion": "penstock.dev/v1alpha1", "kind": "SecurityGroup", "metadata": {"name": name}, "spec": spec});
        Manifest::read(document).unwrap().unwrap()
    };
    let store: Store = groups.iter().map(read).collect::<Vec<_>>().iter().collect();
    Rules::new(&store, true)
}

/// The CIDRs, with blanks between.
fn admitted(policy: &Policy, address: &str, protocol: Protocol, port: u16) -> String {
    let frontend = Frontend { address: address.parse().unwrap(), port, protocol };
    policy.admitted(frontend).unwrap().iter().map(ToString::to_string).collect::<Vec<_>>().join(" ")
}

#[test]
fn the_field_of_source_ranges_wins_over_a_clouds_annotation() {
    let mut service = service(&[(BETA, "load-balancer-source-ranges", " 10.1.2.3/8 , fd00::/8")]);
    let ranges = |service: &Service| {
        format!(
            "{:?}",
            evaluate(service, None, &Rules::default()).policy.unwrap().source_ranges.unwrap()
        )
    };
    assert_eq!(ranges(&service), "{10.0.0.0/8, fd00::/8}");
    service.source_ranges = vec!["192.0.2.0/24".parse().unwrap()];
    assert_eq!(ranges(&service), "{192.0.2.0/24}");
}

#[test]
fn penstocks_source_ranges_narrow_the_field_even_to_nothing() {
    for (ranges, v4, v6) in [
        ("10.1.0.0/16, 172.16.0.0/12, ::/0", "10.1.0.0/16", "fd00::/8"),
        ("0.0.0.0/0", "10.0.0.0/8", ""),
        ("172.16.0.0/12", "", ""),
    ] {
        let mut service = service(&[(OWN, "source-ranges", ranges)]);
        service.source_ranges = ["10.0.0.0/8", "fd00::/8"].map(|cidr| cidr.parse().unwrap()).into();
        let evaluation = evaluate(&service, None, &Rules::default());
        assert_eq!(said(&evaluation).contains("closed to everyone"), v4.is_empty());
        let policy = evaluation.policy.unwrap();
        assert_eq!(admitted(&policy, "192.0.2.1", Protocol::Tcp, 80), v4);
        assert_eq!(admitted(&policy, "2001:db8::1", Protocol::Tcp, 80), v6);
    }
}

#[test]
fn blank_security_groups_are_refused_under_penstocks_key_only() {
    for blank in ["", " "] {
        assert_eq!(effects(&[(OWN, "security-groups", blank)]), [Effect::Refused]);
        for prefix in [NLB, OCI] {
            assert_eq!(policy(&[(prefix, "oci-network-security-groups", blank)]).groups, None);
        }
    }
}

#[test]
fn groups_are_a_union_that_source_ranges_narrow() {
    let rules = rules(&[
        (
            "office",
            json!({"aliases": ["ocid1.x"], "rules": [{"cidrs": ["10.0.0.0/8", "fd00::/8"], "protocols": ["tcp"], "ports": [22, "80-89"]}]}),
        ),
        ("monitors", json!({"rules": [{"cidrs": ["172.16.1.0/24"]}]})),
        ("unnamed", json!({"rules": [{"cidrs": ["0.0.0.0/0"]}]})),
    ]);
    let mut service = service(&[(NLB, "oci-network-security-groups", "ocid1.x, monitors")]);
    let policy = evaluate(&service, None, &rules).policy.unwrap();
    assert_eq!(admitted(&policy, "192.0.2.1", Protocol::Tcp, 89), "10.0.0.0/8 172.16.1.0/24");
    assert_eq!(admitted(&policy, "192.0.2.1", Protocol::Tcp, 90), "172.16.1.0/24");
    assert_eq!(admitted(&policy, "2001:db8::1", Protocol::Tcp, 22), "fd00::/8");
    assert_eq!(admitted(&policy, "2001:db8::1", Protocol::Udp, 22), "");

    service.source_ranges = ["10.1.0.0/16", "172.16.0.0/12", "192.168.0.0/16"]
        .map(|range| range.parse().unwrap())
        .into();
    let policy = evaluate(&service, None, &rules).policy.unwrap();
    assert_eq!(admitted(&policy, "192.0.2.1", Protocol::Tcp, 80), "10.1.0.0/16 172.16.1.0/24");
    assert_eq!(admitted(&policy, "2001:db8::1", Protocol::Tcp, 80), "");
}

#[test]
fn a_problem_with_a_group_closes_the_service_and_says_why() {
    let open = json!({"aliases": ["twin"], "rules": [{"cidrs": ["0.0.0.0/0"]}]});
    let many: Vec<_> =
        (0..=limits::SOURCE_RANGES).map(|n| format!("10.{}.{}.0/24", n / 256, n % 256)).collect();
    let rules = rules(&[
        ("a", open.clone()),
        ("b", open),
        ("huge", json!({"rules": [{"cidrs": many}]})),
        ("ssh", json!({"rules": [{"cidrs": ["0.0.0.0/0"], "ports": [22]}]})),
    ]);
    for (names, why) in [
        ("a, gone", "there is no SecurityGroup gone"),
        ("twin", "both SecurityGroup a and b"),
        ("huge", "over the limit"),
        ("ssh", "no client for 192.0.2.200:80/TCP"),
    ] {
        for rules in [&rules, &rules.lenient()] {
            let evaluation = evaluate(&service(&[(OWN, "security-groups", names)]), None, rules);
            assert!(said(&evaluation).contains(why), "{}", said(&evaluation));
            // One past a limit is refused too, which a version that is serving never is.
            assert_eq!(evaluation.refused.is_some(), names == "huge" && !rules.is_lenient);
            let policy = evaluation.policy.or(evaluation.refused.map(|it| *it)).unwrap();
            assert_eq!(admitted(&policy, "192.0.2.200", Protocol::Tcp, 80), "");
        }
    }
}

#[test]
fn a_version_that_is_serving_is_not_stopped_by_keys_that_it_was_served_with() {
    let (strict, lenient) = (Rules::default(), Rules::default().lenient());
    for key in [(OWN, "source-ranges", ""), ("service.cilium.io/", "type", "ClusterIP")] {
        let is_served = |rules| evaluate(&service(&[key]), None, rules).policy.is_some();
        assert_eq!([&strict, &lenient].map(is_served), [false, true], "{key:?}");
    }
}

#[test]
fn an_internal_service_has_private_addresses_or_none() {
    let cases: &[Annotations] = &[
        &[(OWN, "internal", "true")],
        &[(NLB, "internal", "1"), (LB, "internal", "false")],
        &[(BETA, "openstack-internal-load-balancer", "True")],
        &[(BETA, "aws-load-balancer-internal", "0.0.0.0/0")],
        &[(BETA, "aws-load-balancer-scheme", "internal")],
        &[(BETA, "azure-load-balancer-internal", "true")],
        &[("networking.gke.io/", "load-balancer-type", "Internal")],
        &[("load-balancer.hetzner.cloud/", "disable-public-network", "true")],
    ];
    for annotations in cases {
        let is_served_at = |address: &str| {
            let service =
                Service { load_balancer_ip: address.parse().ok(), ..service(annotations) };
            evaluate(&service, None, &Rules::default()).policy.is_some()
        };
        let private = ["", "10.0.0.1", "172.31.0.1", "100.127.0.1", "fd00::1"];
        assert_eq!(private.map(is_served_at), [true; 5], "{annotations:?}");
        let public = ["192.0.2.1", "100.128.0.1", "2001:db8::1"];
        assert_eq!(public.map(is_served_at), [false; 3], "{annotations:?}");
        assert!(said(&evaluated(annotations)).contains("192.0.2.200 is not a private address"));
    }
}

#[test]
fn a_serving_version_keeps_an_address_outside_the_pools_unless_it_may_be_a_lost_nodes() {
    for (spec, is_kept) in [
        (json!({"addresses": ["10.0.0.0/24"]}), true),
        (json!({"nodeAddresses": "InternalIP"}), false),
    ] {
        let pool = json!({"apiVersion": "penstock.dev/v1alpha1", "kind": "AddressPool", "metadata": {"name": "a"}, "spec": spec});
        let rules = Rules::new(&[Manifest::read(pool).unwrap().unwrap()].iter().collect(), true);
        assert_eq!(evaluate(&service(&[]), None, &rules).policy, None);
        assert_eq!(evaluate(&service(&[]), None, &rules.lenient()).policy.is_some(), is_kept);
    }
}

#[test]
fn only_a_public_version_exposes_an_internal_service() {
    let public = policy(&[]);
    let private = Policy { addresses: vec!["10.0.0.1".parse().unwrap()], ..policy(&[]) };
    let rules = Rules::default();
    let is_exposed_by = |service: &Service, earlier: &Policy| {
        evaluate(service, None, &rules).is_exposed_by(earlier, None, &rules)
    };
    let invalid = (OWN, "method", "random");
    let internal = service(&[(NLB, "internal", "true"), invalid]);
    assert!(is_exposed_by(&internal, &public) && !is_exposed_by(&internal, &private));
    let moved = Service { load_balancer_ip: "10.0.0.1".parse().ok(), ..internal };
    assert!(is_exposed_by(&moved, &public));
    assert!(!is_exposed_by(&service(&[(OWN, "internal", "false"), invalid]), &public));
}

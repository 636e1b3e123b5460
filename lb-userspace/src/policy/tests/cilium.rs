//! Cilium's keys for who may connect.

use std::net::IpAddr;

use super::*;

const CILIUM: &str = "service.cilium.io/";
const DENY: (&str, &str, &str) = (CILIUM, "src-ranges-policy", "Deny");
const CLIENTS: [&str; 4] = ["10.1.0.1", "10.2.0.1", "192.0.2.9", "fd00::1"];

fn with_field(ranges: &[&str], annotations: Annotations) -> Evaluation {
    let source_ranges = ranges.iter().map(|range| range.parse().unwrap()).collect();
    evaluate(&Service { source_ranges, ..service(annotations) }, None, &Rules::default())
}

/// Which of the `CLIENTS` may connect.
fn admitted(ranges: &[&str], annotations: Annotations) -> [bool; 4] {
    let policy = with_field(ranges, annotations).policy.unwrap();
    CLIENTS.map(|client| {
        let address: IpAddr = client.parse().unwrap();
        let ranges = policy.admitted(Frontend { address, port: 80, protocol: Protocol::Tcp });
        ranges.is_none_or(|ranges| ranges.iter().any(|range| range.contains(&address)))
    })
}

#[test]
fn a_deny_list_admits_everyone_else_in_both_families() {
    assert_eq!(admitted(&["10.1.0.0/16"], &[DENY]), [false, true, true, true]);
    assert_eq!(
        admitted(&["10.0.0.0/8", "10.1.0.0/16", "fd00::1/128"], &[DENY]),
        [false, false, true, false]
    );
    assert_eq!(admitted(&["0.0.0.0/0"], &[DENY]), [false, false, false, true]);
    assert_eq!(admitted(&["0.0.0.0/0", "::/0"], &[DENY]), [false; 4]);
    assert_eq!(admitted(&[], &[DENY]), [true; 4]);
    let allow = (CILIUM, DENY.1, "allow");
    assert_eq!(admitted(&["10.1.0.0/16"], &[allow]), [true, false, false, false]);
}

#[test]
fn ranges_in_an_annotation_stay_an_allow_list() {
    for (prefix, name) in [(OWN, "source-ranges"), (BETA, "load-balancer-source-ranges")] {
        let keys = [DENY, (prefix, name, "10.0.0.0/8")];
        assert_eq!(admitted(&["10.1.0.0/16"], &keys), [false, true, false, false], "{name}");
        assert!(said(&with_field(&["10.1.0.0/16"], &keys)).contains("in these and not in"));
        assert_eq!(admitted(&[], &keys), [true, true, false, false], "{name}");
        assert!(said(&with_field(&[], &keys)).contains("denies nobody"));
    }
}

#[test]
fn a_deny_list_is_kept_from_kube_proxy() {
    let mode = |keys| with_field(&["10.0.0.0/8"], keys).policy.unwrap().ip_mode;
    assert_eq!(mode(&[DENY, (OWN, "ip-mode", "VIP")]), IpMode::Proxy);
    assert_eq!(mode(&[(CILIUM, DENY.1, "allow")]), IpMode::Vip);
}

#[test]
fn a_policy_that_cannot_be_kept_is_refused() {
    for value in ["", "block", "true"] {
        assert_eq!(with_field(&["10.0.0.0/8"], &[(CILIUM, DENY.1, value)]).policy, None);
    }
    let hosts = Vec::from_iter((0..200).map(|n| format!("2001:{n:x}::1/128")));
    let source_ranges = hosts.iter().map(|host| host.parse().unwrap()).collect();
    let service = Service { source_ranges, ..service(&[DENY]) };
    let (draft, mut findings) = annotations::read(&service);
    assert!(findings[0].effect == Effect::Refused && findings[0].detail.contains("deny fewer"));
    let admitted = draft.policy(&service, &mut findings).source_ranges.unwrap();
    assert!(!admitted.iter().any(|range| range.contains(&service.source_ranges[0])));
}

#[test]
fn nodes_are_picked_by_the_selector_or_else_by_the_label() {
    let selected = |keys| {
        let nodes = policy(keys).nodes;
        [("service.cilium.io/node", "edge"), ("service.cilium.io/node", "core"), ("rack", "a")]
            .map(|(label, value)| nodes.matches(&[(label.into(), value.into())].into()))
    };
    assert_eq!(selected(&[(CILIUM, "node", "edge")]), [true, false, false]);
    let both = &[(CILIUM, "node", "edge"), (CILIUM, "node-selector", "rack in (a,b)")];
    assert_eq!(selected(both), [false, false, true]);
    assert_eq!(effects(&[(CILIUM, "node", "edge,rack")]), [Effect::Refused]);
}

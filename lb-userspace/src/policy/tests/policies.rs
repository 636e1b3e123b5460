//! What each key makes of the policy.

use std::time::Duration;

use lb_common::{net::proxy::Version, wire::hash::Method};

use super::*;
use crate::model::Endpoint;

const FORTY_DAYS: Duration = Duration::from_hours(40 * 24);

#[test]
fn every_clouds_name_for_a_method_is_understood() {
    use Balancing::{Hash, LeastConnections, RoundRobin};
    let (lb, nlb) = ((OCI, "load-balancer-type", "LB"), (OCI, "load-balancer-type", "nlb"));
    let both = [(NLB, "backend-policy", "THREE_TUPLE"), (OCI, "loadbalancer-policy", "IP_HASH")];
    let cases: &[(Annotations, _)] = &[
        (&[], Hash(Method::FIVE_TUPLE)),
        (&[nlb], Hash(Method::FIVE_TUPLE)),
        (&[lb], RoundRobin),
        (&[lb, both[0], both[1]], Hash(Method::TWO_TUPLE)),
        (&[nlb, both[0], both[1]], Hash(Method::THREE_TUPLE)),
        (&[both[0]], Hash(Method::THREE_TUPLE)),
        (&[(OCI, "loadbalancer-policy", "LEAST_CONNECTIONS")], LeastConnections),
        (&[(OS, "lb-method", "ROUND_ROBIN")], RoundRobin),
        (&[(OS, "lb-method", "SOURCE_IP")], Hash(Method::TWO_TUPLE)),
        (&[lb, (OS, "lb-method", "SOURCE_IP_PORT")], Hash(Method::FIVE_TUPLE)),
        (&[(OS, "lb-method", "")], Hash(Method::FIVE_TUPLE)),
        (&[(OWN, "method", "least-connections")], LeastConnections),
        (&[(OWN, "method", "THREE_TUPLE")], Hash(Method::THREE_TUPLE)),
        (&[(OWN, "method", "IP_HASH")], Hash(Method::TWO_TUPLE)),
    ];
    for &(annotations, balancing) in cases {
        assert_eq!(policy(annotations).balancing, balancing, "{annotations:?}");
    }
}

#[test]
fn penstocks_own_key_wins_with_a_finding() {
    for (own, clouds) in [
        ((OWN, "method", "two-tuple"), (OS, "lb-method", "ROUND_ROBIN")),
        ((OWN, "proxy-protocol", "none"), (NLB, "is-ppv2-enabled", "true")),
        ((OWN, "idle-timeout", "1h"), (OS, "timeout-client-data", "5000")),
        ((OWN, "connect-timeout", "1s"), (OS, "timeout-member-connect", "5000")),
        ((OWN, "connection-limit", "-1"), (OS, "connection-limit", "5")),
        ((OWN, "node-selector", ""), (OCI, "node-label-selector", "a")),
        ((OWN, "preserve-source", "true"), (NLB, "is-preserve-source", "false")),
        ((OWN, "ip-mode", "VIP"), (OCI, "ingress-ip-mode", "proxy")),
        ((OWN, "internal", "false"), (LB, "internal", "true")),
        ((OWN, "source-ranges", "10.0.0.0/8"), (BETA, "load-balancer-source-ranges", "::/0")),
        ((OWN, "security-groups", "a"), (OCI, "oci-network-security-groups", "b")),
        ((OWN, "health-interval", "2s"), (OS, "enable-health-monitor", "false")),
        ((OWN, "health-protocol", "none"), (LB, "health-check-retries", "1")),
    ] {
        assert_eq!(policy(&[own, clouds]), policy(&[own]));
        let lost = format!("ignored {}{}: {OWN}{}", clouds.0, clouds.1, own.1);
        assert!(said(&evaluated(&[own, clouds])).contains(&lost), "{lost}");
    }
}

#[test]
fn affinity_has_a_time_and_leaves_the_method_alone() {
    let sticky = |affinity_seconds, annotations| {
        let service = Service { affinity: true, affinity_seconds, ..service(annotations) };
        let policy = evaluate(&service, None, &Rules::default()).policy?;
        assert_eq!(policy.balancing, Balancing::default());
        Some(policy.affinity.map(|time| time.as_secs()))
    };
    assert_eq!(sticky(None, &[]), Some(Some(10_800)));
    assert_eq!(sticky(Some(7), &[]), Some(Some(7)));
    assert_eq!(sticky(Some(7), &[(OWN, "affinity", "90s")]), Some(Some(90)));
    assert_eq!(sticky(Some(7), &[(OWN, "affinity", "none")]), Some(None));
    assert_eq!(sticky(Some(0), &[]), None);
    assert_eq!(policy(&[(OWN, "affinity", "SOURCE_IP")]).affinity, Some(Duration::from_hours(3)));
    assert_eq!(policy(&[]).affinity, None);
}

#[test]
fn the_first_pattern_gives_a_backend_its_weight() {
    let pool = policy(&[
        (OWN, "weights", "web-0=0, 10.0.0.0/31 = 256, web-*=3"),
        (OWN, "backups", "n3"),
        (OWN, "admin-state", "down"),
        (OWN, "description", "the shop,\n\x1bin front"),
        (OWN, "tags", "b, a, b"),
    ])
    .backend_pool;
    let endpoints = [0, 1, 2, 3].map(|n| Endpoint {
        address: [10, 0, 0, n].into(),
        node: Some(format!("n{n}").into()),
        name: (n < 3).then(|| format!("web-{n}")),
        ready: true,
        serving: true,
        terminating: false,
    });
    assert_eq!(
        endpoints.map(|endpoint| (pool.weight(&endpoint), pool.is_backup(&endpoint))),
        [(0, false), (256, false), (3, false), (1, true)]
    );
    assert!(pool.disabled && pool.tags.iter().eq(["a", "b"]));
    assert_eq!(pool.description.unwrap(), "the shop, in front");
}

#[test]
fn timeouts_come_in_each_clouds_unit() {
    let (client, member) = ("timeout-client-data", "timeout-member-data");
    let cases: &[(Annotations, _)] = &[
        (&[(LB, "connection-idle-timeout", "70")], Duration::from_secs(70)),
        (&[(OS, client, "70000")], Duration::from_secs(70)),
        (&[(OS, client, "70000"), (OS, member, "2000")], Duration::from_secs(2)),
        (&[(OS, client, "2000"), (OS, member, "0")], Duration::from_secs(2)),
        (&[(OS, member, "0")], FORTY_DAYS),
        (&[(OS, member, "31536000000")], FORTY_DAYS),
        (&[(OS, member, "1")], Duration::from_millis(100)),
        (&[(OWN, "idle-timeout", "1h 30m")], Duration::from_mins(90)),
        (&[(OWN, "idle-timeout", "1y")], FORTY_DAYS),
    ];
    for &(annotations, idle) in cases {
        let expected = Timeouts { idle: Some(idle), ..Timeouts::default() };
        assert_eq!(policy(annotations).timeouts, expected, "{annotations:?}");
        assert!(effects(annotations).iter().all(|&effect| effect == Effect::Honoured));
    }
    let keys = [(OWN, "udp-idle-timeout", "100ms"), (OS, "timeout-member-connect", "900")];
    let over = |protocol| evaluated_over(protocol, &keys).policy.unwrap().timeouts;
    assert_eq!(over(Protocol::Udp).udp_idle, Some(Duration::from_millis(100)));
    assert_eq!(over(Protocol::Tcp).connect, Some(Duration::from_millis(900)));
}

#[test]
fn minus_one_is_no_connection_limit() {
    let limit = |value| policy(&[(OS, "connection-limit", value)]).connection_limit;
    assert_eq!(["-1", "0", "+05"].map(limit), [None, None, Some(5)]);
}

#[test]
fn each_proxy_key_means_its_own_version() {
    let aws = (BETA, "aws-load-balancer-proxy-protocol", "*");
    let scaleway = ("scw-loadbalancer-proxy-protocol-v1", "scw-loadbalancer-proxy-protocol-v2");
    let cases: &[(Annotations, _)] = &[
        (&[(OWN, "proxy-protocol", "v1")], Version::V1),
        (&[(OS, "proxy-protocol", "True")], Version::V1),
        (&[(OS, "proxy-protocol", "v2")], Version::V2),
        (&[(OS, "proxy-protocol", "false")], Version::NONE),
        (&[(NLB, "is-ppv2-enabled", "true")], Version::V2),
        (&[(LB, "connection-proxy-protocol-version", "1")], Version::V1),
        (&[(LB, "connection-proxy-protocol-version", "2")], Version::V2),
        (&[(LB, "connection-proxy-protocol-version", "")], Version::NONE),
        (&[aws], Version::V1),
        (&[aws, (BETA, "aws-load-balancer-type", "classic")], Version::V1),
        (&[aws, (BETA, "aws-load-balancer-type", "NLB")], Version::V2),
        (&[aws, (BETA, "aws-load-balancer-type", "external")], Version::V2),
        (
            &[(
                BETA,
                "aws-load-balancer-target-group-attributes",
                "a=b,proxy_protocol_v2.enabled=true",
            )],
            Version::V2,
        ),
        (&[(BETA, "do-loadbalancer-enable-proxy-protocol", "true")], Version::V1),
        (&[(BETA, scaleway.0, "80,443"), (BETA, scaleway.1, "false")], Version::V1),
        (&[(BETA, "linode-loadbalancer-default-proxy-protocol", "v2")], Version::V2),
    ];
    for &(annotations, version) in cases {
        let mode = if version == Version::NONE { IpMode::Vip } else { IpMode::Proxy };
        let Policy { proxy, ip_mode, .. } = policy(annotations);
        assert_eq!((proxy, ip_mode), (version, mode), "{annotations:?}");
    }
    assert_eq!(effects(&[(BETA, scaleway.1, "443")]), [Effect::Refused]);
}

#[test]
fn awss_type_counts_only_for_its_proxy_key() {
    let kind = (BETA, "aws-load-balancer-type", "nlb");
    let both = [(BETA, "aws-load-balancer-proxy-protocol", "*"), kind];
    assert_eq!(effects(&both), [Effect::Honoured; 2]);
    assert_eq!(effects(&[kind]), [Effect::Ignored]);
    assert!(said(&evaluated(&[kind])).contains("only picks the version"));
}

#[test]
fn the_finding_names_the_ports_that_get_no_proxy_header() {
    let mut service = service(&[(OWN, "proxy-protocol", "v2")]);
    service.ports.push(ServicePort { name: "s".into(), protocol: Protocol::Sctp, port: 9 });
    let evaluation = evaluate(&service, None, &Rules::default());
    assert!(evaluation.policy.is_some() && said(&evaluation).contains("none is sent on 9/SCTP"));
}

#[test]
fn what_kube_proxy_would_skip_makes_the_mode_proxy() {
    for needs_it in [(OWN, "preserve-destination", "true"), (OWN, "security-groups", "a")] {
        let evaluation = evaluated(&[needs_it, (OCI, "ingress-ip-mode", "vip")]);
        assert!(said(&evaluation).starts_with("ignored oci.oraclecloud.com/ingress-ip-mode"));
        assert_eq!(evaluation.policy.unwrap().ip_mode, IpMode::Proxy);
    }
    assert_eq!(policy(&[(OCI, "ingress-ip-mode", "proxy")]).ip_mode, IpMode::Proxy);
}

#[test]
fn an_untouched_packet_cannot_have_its_source_hidden() {
    let (hide, keep) =
        ((NLB, "is-preserve-source", "false"), (OWN, "preserve-destination", "true"));
    assert_eq!(policy(&[hide]).preserve_source, Some(false));
    assert!(policy(&[keep]).preserve_destination);
    assert_eq!(effects(&[hide, keep]), [Effect::Honoured, Effect::Refused]);
}

#[test]
fn each_selector_key_has_its_clouds_grammar() {
    let labels = [("edge".into(), "yes".into())].into();
    let keys = [(OWN, "node-selector"), (NLB, "node-label-selector"), (OS, "node-selector")];
    let selects = |(prefix, name)| policy(&[(prefix, name, "edge=")]).nodes.matches(&labels);
    assert_eq!(keys.map(selects), [false, false, true]);
}

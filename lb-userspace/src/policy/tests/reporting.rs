//! Nothing is silent.

use Effect::{Honoured, Ignored, Refused};
use proptest::prelude::*;

use super::*;

#[test]
fn what_would_change_exposure_or_bytes_is_refused_and_the_rest_is_reported() {
    const HETZNER: &str = "load-balancer.hetzner.cloud/";
    for (annotation, effect) in [
        ((NLB, "internal", "false"), Honoured),
        ((LB, "ssl-ports", "443"), Refused),
        ((LB, "backend-protocol", "tcp"), Honoured),
        ((LB, "backend-protocol", "GRPC"), Refused),
        ((OS, "x-forwarded-for", "True"), Honoured),
        ((LB, "shape", "flexible"), Ignored),
        ((OCI, "security-rule-management-mode", "NSG"), Ignored),
        ((NLB, "security-list-management-mode", "All"), Ignored),
        ((OCI, "initial-freeform-tags-override", r#"{"a": "b"}"#), Ignored),
        ((OS, "hostname", "192.0.2.1"), Ignored),
        ((OWN, "colour", "blue"), Ignored),
        ((BETA, "aws-load-balancer-ssl-cert", "arn:x"), Refused),
        ((BETA, "aws-load-balancer-backend-protocol", "ssl"), Honoured),
        ((BETA, "aws-load-balancer-healthcheck-protocol", "https"), Ignored),
        ((BETA, "azure-pls-proxy-protocol", "false"), Honoured),
        ((BETA, "vultr-loadbalancer-proxy-protocol", "true"), Refused),
        ((BETA, "do-loadbalancer-protocol", "https"), Refused),
        ((BETA, "do-loadbalancer-protocol", "tcp"), Ignored),
        ((BETA, "do-loadbalancer-allow-rules", "ip:192.0.2.1"), Refused),
        ((BETA, "linode-loadbalancer-port-443", r#"{"tls-secret-name": "a"}"#), Refused),
        ((BETA, "linode-loadbalancer-port-25", r#"{"proxy-protocol": "v1"}"#), Refused),
        ((BETA, "linode-loadbalancer-port-25", r#"{"proxy-protocol": "none"}"#), Ignored),
        ((BETA, "exoscale-loadbalancer-name", "a"), Ignored),
        ((HETZNER, "use-private-ip", "true"), Ignored),
        (("cloud.google.com/", "l4-rbs", "enabled"), Ignored),
        (("yandex.cloud/", "load-balancer-type", "internal"), Refused),
    ] {
        assert_eq!(effects(&[annotation]), [effect], "{annotation:?}");
        assert_eq!(evaluated(&[annotation]).policy.is_none(), effect == Refused, "{annotation:?}");
    }
    assert_eq!(effects(&[("example.com/", "internal", "true"), ("example.com/", "tags", "a")]), []);
}

#[test]
fn another_clouds_key_is_judged_by_its_name_and_its_value() {
    const ELB: &str = "kubernetes.io/elb.";
    const POOL: (&str, &str) = ("k8s.cloudscale.ch/", "loadbalancer-pool-protocol");
    const FEATURES: (&str, &str) =
        ("service.kubernetes.io/", "ibm-load-balancer-cloud-provider-enable-features");
    let attributes = (BETA, "aws-load-balancer-target-group-attributes.80");
    for ((prefix, name), refused, harmless) in [
        (("lb.stackit.cloud/", "internal-lb"), "true", "false"),
        (("lb.stackit.cloud/", "tcp-proxy-protocol"), "true", "off"),
        (("yawol.stackit.cloud/", "internalLB"), "true", "false"),
        (("loxilb.io/", "useproxyprotov2"), "yes", "None"),
        (("example.cloud/", "proxy_protocol"), "v2", "none"),
        (POOL, "proxy", "tcp"),
        (POOL, "proxyv2", "tcp"),
        (FEATURES, "nlb,proxy-protocol", "nlb"),
        (attributes, "a=b,proxy_protocol_v2.enabled=true", "proxy_protocol_v2.enabled=false,a=b"),
        ((BETA, "do-loadbalancer-protocol"), "http2", "tcp"),
        ((BETA, "do-loadbalancer-http2-ports"), "443", ""),
        ((BETA, "do-loadbalancer-http3-port"), "443", ""),
        ((BETA, "ovh-loadbalancer-allowed-sources"), "192.0.2.0/24", ""),
        (("k8s.cloudscale.ch/", "loadbalancer-listener-allowed-cidrs"), r#"["::/64"]"#, ""),
        ((BETA, "alibaba-cloud-loadbalancer-acl-status"), "on", "off"),
        ((ELB, "acl-status"), "on", "off"),
        ((ELB, "autocreate"), r#"{"type":"inner"}"#, r#"{"type":"public","name":"internal"}"#),
    ] {
        assert_eq!(effects(&[(prefix, name, refused)]), [Refused], "{name}: {refused}");
        let found = effects(&[(prefix, name, harmless)]);
        assert!(matches!(found[..], [Honoured | Ignored]), "{name}: {harmless}");
    }
    for harmless in [
        ("lb.stackit.cloud/", "service-plan-id", "p10"),
        ("yawol.stackit.cloud/", "replicas", "2"),
        (BETA, "aws-load-balancer-access-log-enabled", "true"),
        (BETA, "aws-load-balancer-additional-resource-tags", "type=internal"),
        (BETA, "do-loadbalancer-name", "proxy-protocol-demo"),
    ] {
        assert_eq!(effects(&[harmless]), [Ignored], "{harmless:?}");
    }
    assert_eq!(effects(&[(ELB, "acl-id", "a"), (ELB, "acl-status", "off")]), [Ignored; 2]);
    let for_ingress = [
        ("alb.ingress.kubernetes.io/", "backend-protocol", "HTTPS"),
        ("haproxy.org/", "send-proxy-protocol", "proxy"),
    ];
    assert_eq!(effects(&for_ingress), []);
}

#[test]
fn no_key_of_another_balancer_for_bare_metal_is_silent() {
    for (key, value, effect) in [
        ("service.cilium.io/type", "LoadBalancer", Ignored),
        ("service.cilium.io/type", "ClusterIP", Refused),
        ("service.cilium.io/type", "NodePort", Refused),
        ("service.cilium.io/proxy-delegation", "none", Honoured),
        ("service.cilium.io/proxy-delegation", "delegate-if-local", Refused),
        ("service.cilium.io/src-range-policy", "deny", Refused),
        ("cilium.io/src-ranges-policy", "deny", Refused),
        ("service.cilium.io/forwarding-mode", "dsr", Ignored),
        ("service.cilium.io/global", "true", Ignored),
        ("io.cilium/shared-service", "false", Ignored),
        ("kube-vip.io/serviceInterface", "eth1", Refused),
        ("kube-vip.io/serviceInterface", "auto", Honoured),
        ("kube-vip.io/serviceVLAN", "eth0.200", Refused),
        ("kube-vip.io/ignore", "true", Ignored),
        ("kube-vip.io/egress-internal", "true", Ignored),
        ("kube-vip.io/forwardUPNP", "true", Ignored),
        ("projectcalico.org/natExcludeService", "true", Ignored),
        ("lb.projectcalico.org/external-traffic-strategy", "maglev", Ignored),
    ] {
        assert_eq!(effects(&[("", key, value)]), [effect], "{key}: {value}");
    }
}

#[test]
fn a_key_that_no_port_has_a_use_for_is_ignored() {
    use Protocol::{Sctp, Tcp, Udp};
    let cases: &[(Annotations, &[_], _)] = &[
        (
            &[(OWN, "idle-timeout", "1s"), (OS, "timeout-client-data", "1000")],
            &[Tcp, Sctp],
            "no TCP or SCTP port",
        ),
        (
            &[(OWN, "connect-timeout", "1s"), (OS, "timeout-member-connect", "1000")],
            &[Tcp],
            "no TCP port",
        ),
        (&[(OWN, "udp-idle-timeout", "1s")], &[Udp], "no UDP port"),
        (&[(OWN, "proxy-protocol", "v2"), (NLB, "is-ppv2-enabled", "true")], &[Tcp], "no TCP port"),
        (
            &[(OWN, "health-rise", "2"), (LB, "health-check-retries", "2")],
            &[Tcp],
            "no port is probed",
        ),
        (
            &[(OS, "health-monitor-delay", "2"), (OWN, "health-port", "9")],
            &[Tcp],
            "no port is probed",
        ),
        (
            &[(OWN, "health-interval", "2s"), (OWN, "health-protocol", "connect")],
            &[Tcp, Udp, Sctp],
            "",
        ),
    ];
    for &(keys, used_by, why) in cases {
        for protocol in [Tcp, Udp, Sctp] {
            let findings = evaluated_over(protocol, keys).findings;
            let (effect, why) =
                if used_by.contains(&protocol) { (Honoured, "") } else { (Ignored, why) };
            let fits =
                |finding: &&Finding| finding.effect == effect && finding.detail.contains(why);
            assert_eq!(
                findings.iter().filter(fits).count(),
                keys.len(),
                "{protocol}: {findings:?}"
            );
        }
    }
}

#[test]
fn an_invalid_value_is_refused_with_the_valid_ones() {
    for (annotation, valid) in [
        ((OWN, "method", "random"), "round-robin, least-connections, five-tuple"),
        ((NLB, "backend-policy", "ROUND_ROBIN"), "TWO_TUPLE, THREE_TUPLE, FIVE_TUPLE"),
        ((OS, "lb-method", "IP_HASH"), "SOURCE_IP, SOURCE_IP_PORT"),
        ((OWN, "affinity", "90"), "or source-ip, or none"),
        ((OWN, "weights", "a=257"), "from 0 to 256"),
        ((OWN, "backups", "10.0.0"), "an address, a CIDR"),
        ((OWN, "admin-state", "off"), "up, down"),
        ((OWN, "proxy-protocol", "true"), "none, v1, v2"),
        ((OS, "proxy-protocol", "v3"), "v1, v2, true, false"),
        ((LB, "connection-proxy-protocol-version", "3"), "1, 2"),
        ((OWN, "idle-timeout", "99ms"), "from 100ms to 40d"),
        ((OS, "timeout-client-data", "50s"), "milliseconds"),
        ((OWN, "connection-limit", "0"), "-1 for no limit"),
        ((OWN, "node-selector", "a in b"), "a in (b,c)"),
        ((OWN, "security-groups", ","), "list some"),
        ((BETA, "aws-load-balancer-backend-protocol", "banana"), "tcp, ssl, https, http"),
        ((LB, "backend-protocol", "bogus"), "write TCP"),
        ((NLB, "internal", "yes"), "\"true\" or \"false\""),
        ((OCI, "ingress-ip-mode", ""), "VIP, proxy"),
        ((NLB, "health-check-interval", "10"), "from 1000 to 1800000"),
        ((NLB, "health-check", "{}"), "TCP, UDP, HTTP, HTTPS"),
        ((OWN, "health-codes", "204-200"), "200-204"),
        ((OWN, "health-path", "/a b"), "%20"),
        ((OWN, "health-body", "("), "unclosed group"),
        ((OWN, "health-request", "ping!"), "base64"),
    ] {
        let said = said(&evaluated(&[annotation]));
        assert!(said.starts_with("refused") && said.contains(valid), "{said}");
    }
}

#[test]
fn a_near_miss_names_the_key_that_was_meant() {
    for (annotation, meant, effect) in [
        ((OWN, "metohd", "two-tuple"), (OWN, "method"), Ignored),
        (("penstock.io/", "weights", "a=1"), (OWN, "weights"), Ignored),
        ((OS, "LB_method", "SOURCE_IP"), (OS, "lb-method"), Ignored),
        ((OCI, "backend-policy", "TWO_TUPLE"), (NLB, "backend-policy"), Ignored),
        ((OS, "proxy-protocl", "true"), (OS, "proxy-protocol"), Refused),
        ((OWN, "lb-method", "two-tuple"), (OWN, "method"), Ignored),
        ((NLB, "internl", "true"), (NLB, "internal"), Refused),
        ((NLB, "internl", "false"), (NLB, "internal"), Ignored),
        ((LB, "interal", "true"), (LB, "internal"), Refused),
        ((NLB, "oci-network-securitygroups", "a"), (NLB, "oci-network-security-groups"), Refused),
        (
            (BETA, "load-balancer-sourceranges", "::/0"),
            (BETA, "load-balancer-source-ranges"),
            Refused,
        ),
        ((BETA, "azure-alowed-ip-ranges", "::/0"), (BETA, "azure-allowed-ip-ranges"), Refused),
        (
            (BETA, "aws-load-balancer-shceme", "private"),
            (BETA, "aws-load-balancer-scheme"),
            Refused,
        ),
        ((OS, "prxy-protocol", "true"), (OS, "proxy-protocol"), Refused),
        ((OWN, "securty-groups", "a"), (OWN, "security-groups"), Refused),
    ] {
        let hint = format!("did you mean {}{}?", meant.0, meant.1);
        assert!(said(&evaluated(&[annotation])).contains(&hint), "{hint}");
        assert_eq!(effects(&[annotation]), [effect], "{hint}");
    }
}

proptest! {
    #[test]
    fn any_value_of_any_key_gets_a_finding(
        value in r#".*|[-0-9a-z.,=*!()/ ]{0,12}|[0-9]{1,21}(\.[0-9]{1,9})?(ns|s|y)?|\{"protocol":"HTTP","(port|urlPath|returnCode)":[0-9]{1,6}\}"#,
    ) {
        let service = Service {
            annotations: annotations::known_keys().map(|key| (key, value.clone())).collect(),
            ..service(&[])
        };
        let findings = evaluate(&service, None, &Rules::default()).findings;
        for key in service.annotations.keys() {
            prop_assert!(findings.iter().any(|finding| finding.key == *key), "{key}");
        }
    }
}

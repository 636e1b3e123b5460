//! What the health keys add up to.

use super::*;

/// Interval and timeout in milliseconds, rise and fall.
fn timing(annotations: Annotations, protocol: Protocol) -> Option<(u128, u128, u32, u32)> {
    let probe = policy(annotations).health_checks.of(protocol)?;
    Some((probe.interval.as_millis(), probe.timeout.as_millis(), probe.rise, probe.fall))
}

fn kinds(annotations: Annotations) -> [Option<HealthCheckKind>; 3] {
    let health_checks = policy(annotations).health_checks;
    [Protocol::Tcp, Protocol::Udp, Protocol::Sctp]
        .map(|protocol| Some(health_checks.of(protocol)?.kind))
}

#[test]
fn only_tcp_is_checked_unless_a_health_check_is_asked_for() {
    let (tcp, udp) =
        (HealthCheckKind::Tcp(Exchange::default()), HealthCheckKind::Udp(Exchange::default()));
    assert_eq!(timing(&[], Protocol::Tcp), Some((10_000, 3_000, 3, 3)));
    assert_eq!(kinds(&[]), [Some(tcp.clone()), None, None]);
    let each = [tcp, udp, HealthCheckKind::Sctp].map(Some);
    assert_eq!(kinds(&[(OS, "enable-health-monitor", "true")]), each);
    assert_eq!(kinds(&[(OWN, "health-protocol", "connect")]), each);
    assert_eq!(kinds(&[(OWN, "health-protocol", "none")]), [None, None, None]);
}

#[test]
fn each_cloud_counts_in_its_own_unit() {
    let oci = [
        (LB, "health-check-interval", "2000"),
        (LB, "health-check-timeout", "500"),
        (LB, "health-check-retries", "5"),
    ];
    assert_eq!(timing(&oci, Protocol::Tcp), Some((2_000, 500, 5, 5)));
    assert_eq!(timing(&oci, Protocol::Udp), None);

    let on = (OS, "enable-health-monitor", "true");
    assert_eq!(timing(&[on], Protocol::Udp), Some((5_000, 3_000, 1, 3)));
    let openstack = [
        on,
        (OS, "health-monitor-delay", "2"),
        (OS, "health-monitor-timeout", "1"),
        (OS, "health-monitor-max-retries", "4"),
        (OS, "health-monitor-max-retries-down", "2"),
    ];
    assert_eq!(timing(&openstack, Protocol::Tcp), Some((2_000, 1_000, 4, 2)));

    let own = [(OWN, "health-interval", "250ms"), (OWN, "health-rise", "7"), oci[2]];
    assert_eq!(timing(&own, Protocol::Tcp), Some((250, 3_000, 7, 5)));

    let off = [(OS, "enable-health-monitor", "false"), (OS, "health-monitor-delay", "2")];
    assert_eq!(timing(&off, Protocol::Tcp), None);
    assert_eq!(effects(&off), [Effect::Honoured, Effect::Ignored]);
}

#[test]
fn the_type_says_whose_keys_win() {
    for (kind, interval) in [("NLB", 1_000), ("lb", 2_000)] {
        let keys = [
            (OCI, "load-balancer-type", kind),
            (NLB, "health-check-interval", "1000"),
            (LB, "health-check-interval", "2000"),
        ];
        assert_eq!(timing(&keys, Protocol::Tcp).unwrap().0, interval);
    }
}

#[test]
fn okes_json_says_what_the_single_keys_do_and_replaces_them() {
    let json = r#"{"protocol": "HTTPS", "port": 9000, "urlPath": "/up", "returnCode": 204, "retries": 2,
                   "responseBodyRegex": "^ok", "timeoutInMillis": 700, "requestData": null}"#;
    let packed = [(NLB, "health-check", json), (NLB, "health-check-timeout", "100")];
    let single = [
        (OWN, "health-protocol", "https"),
        (OWN, "health-port", "9000"),
        (OWN, "health-path", "/up"),
        (OWN, "health-codes", "204"),
        (OWN, "health-body", "^ok"),
        (OWN, "health-timeout", "700ms"),
        (OWN, "health-rise", "2"),
        (OWN, "health-fall", "2"),
    ];
    assert_eq!(policy(&packed), policy(&single));
    assert_eq!(effects(&packed), [Effect::Honoured, Effect::Ignored]);

    let json = r#"{"protocol": "UDP", "requestData": "cGluZw==", "responseData": "cG9uZw=="}"#;
    let exchange = Exchange { request: (*b"ping").into(), response: (*b"pong").into() };
    assert_eq!(kinds(&[(NLB, "health-check", json)])[0], Some(HealthCheckKind::Udp(exchange)));
}

#[test]
fn a_field_of_the_json_that_cannot_be_used_is_named() {
    for (field, value) in [("responseBodyRegex", "^(?!bad)"), ("requestData", "AA=="), ("dns", "x")]
    {
        let json = format!(r#"{{"protocol": "HTTP", "{field}": "{value}"}}"#);
        let keys = [(NLB, "health-check", json.as_str())];
        assert_eq!(policy(&keys), policy(&[(OWN, "health-protocol", "http")]));
        assert_eq!(effects(&keys), [Effect::Ignored]);
        assert!(said(&evaluated(&keys)).contains(&format!("{field} is not used")));
    }
}

#[test]
fn an_http_setting_implies_http_and_is_reported_under_another_protocol() {
    let codes = (OWN, "health-codes", "200-204, 302");
    let [Some(HealthCheckKind::Http(check)), ..] = kinds(&[codes]) else {
        panic!("it is not HTTP")
    };
    assert_eq!((check.path.as_str(), &check.codes[..]), ("/", &[200..=204, 302..=302][..]));
    assert_eq!(
        effects(&[codes, (OWN, "health-protocol", "tcp")]),
        [Effect::Ignored, Effect::Honoured]
    );
}

//! Pool protocols and cookies.

use Effect::{Honoured, Ignored, Refused};
use lb_common::net::proxy::Version;

use super::*;

const OLB: &str = "oci-load-balancer.oraclecloud.com/";
const HTTP: (&str, &str, &str) = (OWN, "protocol", "HTTP");
const APP: (&str, &str, &str) = (OWN, "persistence", "APP_COOKIE");
const OURS: (&str, &str, &str) = (OWN, "persistence", "HTTP_COOKIE");
const NAME: (&str, &str, &str) = (OWN, "cookie-name", "SID");
const OCI_APP: (&str, &str, &str) = (OLB, "session-persistence-config", r#"{"cookieName": "SID"}"#);

fn oci_inserted(settings: &str) -> (&str, &str, &str) {
    (OLB, "lb-cookie-session-persistence-config", settings)
}

#[test]
fn every_dialect_comes_to_the_same_policy() {
    let plain = policy(&[HTTP]);
    assert_eq!((plain.http.as_deref(), plain.ip_mode), (Some(&Http::default()), IpMode::Proxy));
    assert_eq!(policy(&[(OS, "x-forwarded-for", "true")]), plain);
    assert_eq!(policy(&[(LB, "backend-protocol", "http")]), plain);

    let learnt = policy(&[HTTP, APP, NAME]);
    assert_eq!(learnt.http.as_ref().unwrap().cookie, Some(Cookie::Learnt { name: "SID".into() }));
    assert_eq!(policy(&[APP, NAME]), learnt);
    assert_eq!(policy(&[OCI_APP]), learnt);
}

#[test]
fn the_other_protocols_stay_in_the_kernel() {
    for protocol in ["TCP", "HTTPS"] {
        assert_eq!(policy(&[(OWN, "protocol", protocol)]), policy(&[]));
    }
    assert_eq!(
        evaluated_over(Protocol::Udp, &[(OWN, "protocol", "UDP")]).findings[0].effect,
        Honoured
    );
    assert_eq!(evaluated_over(Protocol::Udp, &[HTTP]).policy.unwrap().http, None);
    let proxy = (OWN, "protocol", "PROXY");
    assert_eq!(policy(&[proxy]), policy(&[(OWN, "proxy-protocol", "v1")]));
    assert_eq!(policy(&[proxy, (OWN, "proxy-protocol", "v2")]).proxy, Version::V2);
    let source = (OWN, "persistence", "SOURCE_IP");
    assert_eq!(policy(&[source]), policy(&[(OWN, "affinity", "source-ip")]));
    assert_eq!(effects(&[source, (OWN, "affinity", "5m")]), [Honoured, Honoured]);
    let nlb = (OCI, "load-balancer-type", "nlb");
    assert_eq!(policy(&[nlb, OCI_APP, (LB, "backend-protocol", "HTTP")]).http, None);
}

#[test]
fn ocis_own_cookie_keeps_its_name_and_attributes() {
    let cookie = |settings| policy(&[oci_inserted(settings)]).http.unwrap().cookie.clone().unwrap();
    let inserted = |name: &str, attributes: &str| Cookie::Inserted {
        name: Some(name.into()),
        attributes: attributes.into(),
    };
    assert_eq!(cookie("{}"), inserted("X-Oracle-BMC-LBS-Route", "; Path=/; HttpOnly"));
    let all = r#"{"cookieName": "r", "domain": "example.com", "path": "/a", "maxAgeInSeconds": 9,
                  "isSecure": true, "isHttpOnly": false, "disableFallback": true}"#;
    assert_eq!(cookie(all), inserted("r", "; Path=/a; Domain=example.com; Max-Age=9; Secure"));
    assert_eq!(effects(&[oci_inserted(all)]), [Ignored]);
}

#[test]
fn what_does_not_go_together_is_refused_with_the_fix() {
    let cases: [(Annotations, &str); 12] = [
        (&[APP], "add penstock.dev/cookie-name"),
        (&[NAME], "goes only with"),
        (&[OURS, NAME], "goes only with"),
        (&[(OWN, "persistence", "SOURCE_IP"), NAME], "goes only with"),
        (&[APP, (OWN, "cookie-name", "a=b")], "cannot be a cookie's name"),
        (&[OURS, (OWN, "protocol", "HTTPS")], "a cookie needs HTTP"),
        (&[OCI_APP, oci_inserted("{}")], "the other kind of cookie"),
        (&[oci_inserted(r#"{"path": "/\r\nX: y"}"#)], "cannot be a cookie's Path"),
        (&[HTTP, (OS, "proxy-protocol", "true")], "remove one of the two"),
        (&[HTTP, (OWN, "preserve-destination", "true")], "remove one of the two"),
        (&[(OWN, "protocol", "TERMINATED_HTTPS")], "ingress controller"),
        (&[HTTP, (LB, "ssl-ports", "443")], "ingress controller"),
    ];
    for (annotations, fix) in cases {
        let evaluation = evaluated(annotations);
        let gives_it = |it: &Finding| it.effect == Refused && it.detail.contains(fix);
        assert!(evaluation.findings.iter().any(gives_it), "{}", said(&evaluation));
    }
    assert_eq!(effects(&[HTTP, (OWN, "preserve-source", "true")]), [Ignored, Honoured]);
}

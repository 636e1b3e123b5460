use std::collections::BTreeMap;

use proptest::{
    collection::vec,
    prelude::*,
    sample::{select, subsequence},
};

use super::table::{PENSTOCK, Row, TABLE, find};
use crate::{
    fuzz::{damaged_text, quick},
    model::{Protocol, Service, ServicePort},
    policy::{Effect, Evaluation, Rules, evaluate},
};

/// Of the kinds that the reference describes in words, and at their edges.
#[rustfmt::skip]
const VALUES: &[&str] = &[
    "", " ", "0", "1", "2", "3", "-1", "80", "256", "1000", "65535", "65536", "4294967295", "4294967296",
    "18446744073709551615", "100ms", "5s", "1h 30m", "1.5s", "584942417355y", "18446744073709551615s 1s",
    "192.0.2.200", "2001:db8::1", "::ffff:1.2.3.4", "10.0.0.0/8", "::/0", "web-*=3", "n1", "a=b", "/",
    "/healthz?a=b", "200-299", "200,204", "é", "\0", "(", "^(a+)+$", "a{999999}", "ocid1.subnet.oc1.x",
    "proxy_protocol_v2.enabled=true", r#"{"protocol":"HTTP","port":80,"urlPath":"/","returnCode":200}"#,
    r#"{"protocol":"UDP","requestData":"AA==","responseData":"AA==","retries":1}"#, "[]", "null",
];

fn annotation(row: &'static Row) -> impl Strategy<Value = (String, String)> + use<> {
    let key = select(row.keys).prop_map(|(prefix, name)| format!("{prefix}{name}"));
    let documented: Vec<_> = row.values.split('`').skip(1).step_by(2).chain(["true"]).collect();
    let word = prop_oneof![select(documented), select(VALUES)];
    let list = vec(word.clone(), 1..4).prop_map(|words| words.join(","));
    let value = prop_oneof![4 => word.prop_map(String::from), 1 => damaged_text(list)];
    (prop_oneof![9 => key.clone(), 1 => damaged_text(key)], value)
}

/// Keys of one topic are the likeliest to meddle with each other.
fn annotations() -> impl Strategy<Value = BTreeMap<String, String>> {
    let topic = (0..TABLE.len()).prop_flat_map(|topic| {
        let (_, rows) = TABLE[topic];
        vec((0..rows.len()).prop_flat_map(|row| annotation(&rows[row])), 1..4)
    });
    vec(topic, 1..3).prop_map(|topics| topics.into_iter().flatten().collect())
}

fn services(fewest_ports: usize) -> impl Strategy<Value = Service> {
    let protocols = subsequence(&[Protocol::Tcp, Protocol::Udp, Protocol::Sctp], fewest_ports..=3);
    (annotations(), protocols).prop_map(|(annotations, protocols)| Service {
        annotations,
        ports: (protocols.into_iter())
            .map(|protocol| ServicePort { name: format!("{protocol:?}"), protocol, port: 80 })
            .collect(),
        ..Service::default()
    })
}

fn evaluated(service: &Service) -> Evaluation {
    evaluate(service, None, &Rules::default())
}

proptest! {
    #![proptest_config(quick(1_000))]

    #[test]
    fn every_key_is_honoured_ignored_or_refused(service in services(1)) {
        let Evaluation { policy, findings, .. } = evaluated(&service);
        let is_ours = |key: &&String| find(key).is_some() || key.starts_with(PENSTOCK);
        for key in service.annotations.keys().filter(is_ours) {
            prop_assert!(findings.iter().any(|finding| finding.key == *key), "{key}");
        }
        prop_assert!(findings.iter().all(|finding| !finding.detail.is_empty()));
        let is_refused = findings.iter().any(|finding| finding.effect == Effect::Refused);
        prop_assert_eq!(policy.is_none(), is_refused);
    }

    /// With every protocol, since a policy keeps settings for those that it has no port of.
    #[test]
    fn a_key_that_is_ignored_changes_nothing(service in services(3)) {
        let Evaluation { policy, findings, .. } = evaluated(&service);
        // A value of several parts is reported as ignored if any one is.
        let simple = service.annotations.iter().filter(|(_, value)| !value.contains(','));
        for (key, _) in simple.filter(|_| policy.is_some()) {
            let mut said = findings.iter().filter(|finding| finding.key == *key);
            if said.all(|finding| finding.effect == Effect::Ignored) {
                let mut without = service.clone();
                without.annotations.remove(key);
                prop_assert_eq!(&evaluated(&without).policy, &policy, "{}: {:?}", key, findings);
            }
        }
    }
}

#[test]
fn beside_an_http_pool_the_other_ports_keep_the_source() {
    let annotations = [("preserve-source", "true"), ("protocol", "HTTP")]
        .map(|(name, value)| (format!("{PENSTOCK}{name}"), value.into()));
    let ports = [Protocol::Tcp, Protocol::Udp].map(|protocol| ServicePort {
        name: format!("{protocol:?}"),
        protocol,
        port: 80,
    });
    let service =
        Service { annotations: annotations.into(), ports: ports.into(), ..Service::default() };
    let Evaluation { policy, findings, .. } = evaluated(&service);
    assert_eq!(
        (findings[0].effect, policy.unwrap().preserve_source),
        (Effect::Honoured, Some(true))
    );
}

mod cilium;
mod exposure;
mod health;
mod http;
mod policies;
mod reporting;

use super::*;
use crate::model::{Frontend, Name, Protocol, ServicePort};

const OWN: &str = "penstock.dev/";
const NLB: &str = "oci-network-load-balancer.oraclecloud.com/";
const LB: &str = "service.beta.kubernetes.io/oci-load-balancer-";
const OCI: &str = "oci.oraclecloud.com/";
const OS: &str = "loadbalancer.openstack.org/";
const BETA: &str = "service.beta.kubernetes.io/";

/// Prefix, name and value.
type Annotations<'a> = &'a [(&'a str, &'a str, &'a str)];

fn service(annotations: Annotations) -> Service {
    Service {
        annotations: annotations
            .iter()
            .map(|(prefix, name, value)| (format!("{prefix}{name}"), value.to_string()))
            .collect(),
        ports: vec![ServicePort { name: String::new(), protocol: Protocol::Tcp, port: 80 }],
        load_balancer_ip: "192.0.2.200".parse().ok(),
        ..Service::default()
    }
}

fn evaluated(annotations: Annotations) -> Evaluation {
    evaluate(&service(annotations), None, &Rules::default())
}

fn evaluated_over(protocol: Protocol, annotations: Annotations) -> Evaluation {
    let mut service = service(annotations);
    service.ports[0].protocol = protocol;
    evaluate(&service, None, &Rules::default())
}

fn effects(annotations: Annotations) -> Vec<Effect> {
    evaluated(annotations).findings.iter().map(|finding| finding.effect).collect()
}

#[track_caller]
fn policy(annotations: Annotations) -> Policy {
    let Evaluation { policy, findings, .. } = evaluated(annotations);
    policy.unwrap_or_else(|| panic!("{findings:?}"))
}

/// All the findings, as `check` prints them.
fn said(evaluation: &Evaluation) -> String {
    evaluation.findings.iter().map(|finding| format!("{finding}\n")).collect()
}

#[test]
fn a_service_has_one_address_of_each_family_and_never_a_nodes() {
    assert_eq!(
        evaluated(&[("penstock.dev/", "addresses", "2001:db8::200")])
            .policy
            .unwrap()
            .addresses
            .len(),
        2
    );
    assert_eq!(evaluated(&[("metallb.io/", "loadBalancerIPs", "192.0.2.201")]).policy, None);
    let reserved = [("192.0.2.200".parse().unwrap(), "n1's".into())].into();
    assert_eq!(evaluate(&service(&[]), None, &Rules { reserved, ..Rules::default() }).policy, None);
}

#[test]
fn an_ocid_costs_no_address_that_is_listed_with_it() {
    for list in ["ocid1.x,2001:db8::9", "2001:db8::9, ocid1.x"] {
        let keys = [(OCI, "reserved-ips", list)];
        assert_eq!(policy(&keys).addresses[1].to_string(), "2001:db8::9");
        assert!(said(&evaluated(&keys)).contains("passed over: ocid1.x"));
    }
    assert_eq!(effects(&[(OCI, "reserved-ips", "ocid1.x")]), [Effect::Ignored]);
}

#[test]
fn a_frontend_stays_with_its_holder_and_two_services_can_swap() {
    let on = |port| {
        let mut policy = evaluated(&[]).policy.unwrap();
        policy.ports[0].port = port;
        policy
    };
    let [a, b] = ["a", "b"].map(|name| Name { namespace: "default".into(), name: name.into() });
    let versions = |ports: [(u16, u16); 2]| {
        let policies = ports.map(|(current, wanted)| (on(current), on(wanted)));
        let candidate = |name, index: usize| Candidate {
            name,
            current: Some(&policies[index].0),
            wanted: Some(&policies[index].1),
        };
        settle_clashes(&[candidate(&a, 0), candidate(&b, 1)])
            .iter()
            .map(|settlement| settlement.version)
            .collect::<Vec<_>>()
    };
    assert_eq!(versions([(80, 81), (81, 81)]), [Version::Current, Version::Wanted]);
    assert_eq!(versions([(80, 81), (81, 80)]), [Version::Wanted, Version::Wanted]);
}

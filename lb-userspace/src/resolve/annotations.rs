//! The one table of annotations, and what each does.

use std::net::IpAddr;

use ipnet::IpNet;
use lb_common::hash::Method;

use self::Handling::{CloudOnly, Guarded, Pending, Read};
use super::{Effect, Finding, IpMode, health, values};
use crate::objects::{Service, parse_address, parse_range};

const OCI: &str = "oci.oraclecloud.com/";
const NLB: &str = "oci-network-load-balancer.oraclecloud.com/";
const LB: &str = "service.beta.kubernetes.io/oci-load-balancer-";
const OLB: &str = "oci-load-balancer.oraclecloud.com/";
const OS: &str = "loadbalancer.openstack.org/";
const BETA: &str = "service.beta.kubernetes.io/";
const METALLB: &str = "metallb.io/";
const OLD_METALLB: &str = "metallb.universe.tf/";
const PENSTOCK: &str = "penstock.dev/";

/// What is known of a Service while its annotations are read.
#[derive(Default)]
pub struct Draft {
    pub method: Option<Method>,
    pub ip_mode: Option<IpMode>,
    pub source_ranges: Option<Vec<IpNet>>,
    /// Addresses asked for, and by which key.
    pub requests: Vec<(String, IpAddr)>,
    pub health: health::Settings,
    has_source_range_field: bool,
    /// The key that is being read.
    key: String,
}

/// An error refuses the Service.
pub type Reading = Result<(Effect, String), String>;

pub type Reader = fn(&mut Draft, &str) -> Reading;

enum Handling {
    Read(Reader),
    /// Names or sizes a cloud resource.
    CloudOnly,
    /// Not implemented, and safe to go without.
    Pending(&'static str),
    /// Not implemented, and going without would change who can connect or what the backend
    /// receives. Refused, unless the value asks for what happens anyway.
    Guarded(&'static str, fn(&str) -> bool),
}

/// In order of precedence, but that the keys of a Service's own OCI type come before the other's.
#[rustfmt::skip]
const TABLE: &[(&str, &[&str], Handling)] = &[
    (PENSTOCK, &["addresses"], Read(addresses)),
    (OCI, &["load-balancer-type"], Read(oci_type)),
    (OCI, &["ingress-ip-mode"], Read(ip_mode)),
    (OCI, &["reserved-ips"], Read(addresses)),
    (NLB, &["assigned-private-ipv4", "assigned-ipv6"], Read(addresses)),
    (METALLB, &["loadBalancerIPs"], Read(addresses)),
    (OLD_METALLB, &["loadBalancerIPs"], Read(addresses)),
    (BETA, &["load-balancer-source-ranges"], Read(source_ranges)),
    (NLB, &["backend-policy"], Read(backend_policy)),

    (OS, &["enable-health-monitor"], Read(health::monitor)),
    (NLB, &["health-check"], Read(health::oke_check)),
    (OLB, &["health-check"], Read(health::oke_check)),
    (NLB, &["health-check-retries"], Read(health::oci_retries)),
    (NLB, &["health-check-interval"], Read(health::oci_interval)),
    (NLB, &["health-check-timeout"], Read(health::oci_timeout)),
    (LB, &["health-check-retries"], Read(health::oci_retries)),
    (LB, &["health-check-interval"], Read(health::oci_interval)),
    (LB, &["health-check-timeout"], Read(health::oci_timeout)),
    (OS, &["health-monitor-delay"], Read(health::monitor_delay)),
    (OS, &["health-monitor-timeout"], Read(health::monitor_timeout)),
    (OS, &["health-monitor-max-retries"], Read(health::monitor_rise)),
    (OS, &["health-monitor-max-retries-down"], Read(health::monitor_fall)),

    (NLB, &["internal"], Guarded("taking an internal address", is_off)),
    (LB, &["internal"], Guarded("taking an internal address", is_off)),
    (BETA, &["openstack-internal-load-balancer"], Guarded("taking an internal address", is_off)),
    (NLB, &["oci-network-security-groups"], Guarded("filtering by security group", is_blank)),
    (OCI, &["oci-network-security-groups"], Guarded("filtering by security group", is_blank)),
    (OCI, &["oci-load-balancer-rule-sets"], Guarded("filtering by rule set", |v| is_blank(v) || v.trim() == "{}")),
    (NLB, &["is-preserve-source"], Guarded("hiding the client's address", |v| values::boolean(v) == Ok(true))),
    (NLB, &["is-ppv2-enabled"], Guarded("the PROXY protocol", is_off)),
    (LB, &["connection-proxy-protocol-version"], Guarded("the PROXY protocol", is_blank)),
    (OS, &["proxy-protocol"], Guarded("the PROXY protocol", is_off)),
    (LB, &["backend-protocol"], Guarded("reading HTTP", |v| is_blank(v) || v.trim().eq_ignore_ascii_case("tcp"))),
    (OS, &["x-forwarded-for"], Guarded("reading HTTP", is_off)),
    (OLB, &["session-persistence-config", "lb-cookie-session-persistence-config"], Guarded("persistence by cookie", is_blank)),
    (LB, &["ssl-ports", "tls-secret", "tls-backendset-secret"], Guarded("terminating TLS", is_blank)),
    (OCI, &["oci-load-balancer-listener-ssl-config", "oci-load-balancer-backendset-ssl-config"], Guarded("terminating TLS", is_blank)),
    (OS, &["default-tls-container-ref"], Guarded("terminating TLS", is_blank)),

    (OCI, &["loadbalancer-policy"], Pending("this choice of method")),
    (OS, &["lb-method"], Pending("this choice of method")),
    (OCI, &["node-label-selector"], Pending("choosing nodes")),
    (NLB, &["node-label-selector"], Pending("choosing nodes")),
    (OS, &["node-selector"], Pending("choosing nodes")),
    (LB, &["connection-idle-timeout"], Pending("a timeout of the Service's own")),
    (OS, &["timeout-client-data", "timeout-member-data", "timeout-member-connect", "timeout-tcp-inspect"], Pending("a timeout of the Service's own")),
    (OS, &["connection-limit"], Pending("limiting connections")),
    (NLB, &["external-ip-only"], Pending("writing the Service's status")),
    (OS, &["hostname", "load-balancer-address"], Pending("writing the Service's status")),
    (OS, &["keep-floatingip", "load-balancer-id", "class"], Pending("allocating addresses")),
    (METALLB, &["address-pool", "allow-shared-ip", "ip-allocated-from-pool"], Pending("allocating addresses")),
    (OLD_METALLB, &["address-pool", "allow-shared-ip", "ip-allocated-from-pool"], Pending("allocating addresses")),

    (OCI, &["security-rule-management-mode", "oci-backend-network-security-group", "compartment-id",
            "workload-service-account", "initial-freeform-tags-override", "initial-defined-tags-override"], CloudOnly),
    (NLB, &["subnet", "security-list-management-mode", "initial-freeform-tags-override",
            "initial-defined-tags-override", "freeform-tags", "defined-tags"], CloudOnly),
    (LB, &["shape", "shape-flex-min", "shape-flex-max", "subnet1", "subnet2", "security-list-management-mode"], CloudOnly),
    (OS, &["floating-network-id", "floating-subnet-id", "floating-subnet", "floating-subnet-tags", "subnet-id",
           "network-id", "member-subnet-id", "port-id", "flavor-id", "availability-zone"], CloudOnly),
];

pub fn read(service: &Service) -> (Draft, Vec<Finding>) {
    let mut draft =
        Draft { has_source_range_field: !service.source_ranges.is_empty(), ..Draft::default() };
    let is_nlb = service
        .annotations
        .get(&format!("{OCI}load-balancer-type"))
        .is_some_and(|kind| kind.trim().eq_ignore_ascii_case("nlb"));
    let row_of = |key: &str| {
        TABLE.iter().position(|(prefix, names, _)| {
            key.strip_prefix(prefix).is_some_and(|name| names.contains(&name))
        })
    };
    let mut annotations: Vec<_> =
        service.annotations.iter().map(|(key, value)| (row_of(key), key, value)).collect();
    annotations.sort_by_key(|&(row, key, _)| (key.starts_with(NLB) && !is_nlb, row));

    let mut findings = Vec::new();
    for (row, key, value) in annotations {
        draft.key.clone_from(key);
        let reading = match row.map(|row| &TABLE[row].2) {
            Some(Read(read)) => read(&mut draft, value),
            Some(CloudOnly) => ignored("it concerns a cloud resource, and there is none here"),
            Some(Pending(what)) => ignored(format!("{what} is not implemented")),
            Some(Guarded(_, is_harmless)) if is_harmless(value) => {
                honoured("it asks for what Penstock does anyway")
            }
            Some(Guarded(what, _)) => Err(refusal(&format!("{what} is not implemented"))),
            None if is_for_a_balancer(key) => unknown(key, value),
            None => continue,
        };
        let (effect, detail) = reading.unwrap_or_else(|problem| (Effect::Refused, problem));
        findings.push(Finding::new(key, effect, detail));
    }
    findings.sort_by(|a, b| a.key.cmp(&b.key));
    (draft, findings)
}

pub fn honoured(detail: impl Into<String>) -> Reading {
    Ok((Effect::Honoured, detail.into()))
}

pub fn ignored(detail: impl Into<String>) -> Reading {
    Ok((Effect::Ignored, detail.into()))
}

/// Fills a setting, unless a key that takes precedence has given it another value.
pub fn set<T: PartialEq + Copy>(
    setting: &mut Option<T>,
    value: T,
    detail: impl Into<String>,
) -> Reading {
    if *setting.get_or_insert(value) == value {
        honoured(detail)
    } else {
        ignored("another annotation sets this, and takes precedence")
    }
}

fn refusal(cause: &str) -> String {
    format!(
        "{cause}, and going without could change who can connect or what the backend receives; remove the annotation to accept that"
    )
}

fn is_blank(value: &str) -> bool {
    value.trim().is_empty()
}

fn is_off(value: &str) -> bool {
    is_blank(value) || values::boolean(value) == Ok(false)
}

fn is_for_a_balancer(key: &str) -> bool {
    let key = key.to_ascii_lowercase();
    [OCI, BETA, METALLB, OLD_METALLB, PENSTOCK].iter().any(|prefix| key.starts_with(prefix))
        || key.contains("load-balancer")
        || key.contains("loadbalancer")
}

/// A misspelt key, a later release's or another cloud's: all that can be judged is its name.
fn unknown(key: &str, value: &str) -> Reading {
    const DELICATE: [&str; 10] = [
        "internal",
        "private",
        "proxy",
        "ppv2",
        "ssl",
        "tls",
        "cert",
        "security-group",
        "source-range",
        "preserve-dest",
    ];
    let name = key.rsplit('/').next().unwrap_or(key).to_ascii_lowercase();
    let delicate =
        DELICATE.iter().any(|word| name.contains(word)) || value.eq_ignore_ascii_case("internal");
    if delicate && !is_off(value) {
        Err(refusal("Penstock does not know this key"))
    } else {
        ignored("Penstock does not know this key")
    }
}

fn oci_type(_: &mut Draft, value: &str) -> Reading {
    if values::one_of(value, &[("lb", false), ("nlb", true)])? {
        honoured("the keys of a network load balancer take precedence")
    } else {
        honoured(
            "the keys of a load balancer take precedence; its round robin is not implemented, so flows are hashed",
        )
    }
}

fn ip_mode(draft: &mut Draft, value: &str) -> Reading {
    let mode = values::one_of(value, &[("VIP", IpMode::Vip), ("proxy", IpMode::Proxy)])?;
    set(&mut draft.ip_mode, mode, "pods and nodes reach the address in either mode")
}

fn backend_policy(draft: &mut Draft, value: &str) -> Reading {
    let methods = [
        ("TWO_TUPLE", (Method::TWO_TUPLE, "both addresses")),
        ("THREE_TUPLE", (Method::THREE_TUPLE, "both addresses and the protocol")),
        ("FIVE_TUPLE", (Method::FIVE_TUPLE, "both addresses, the protocol and both ports")),
    ];
    let (method, parts) = values::one_of(value, &methods)?;
    set(&mut draft.method, method, format!("flows are hashed by {parts}"))
}

fn source_ranges(draft: &mut Draft, value: &str) -> Reading {
    if draft.has_source_range_field {
        return ignored("spec.loadBalancerSourceRanges is set, and takes precedence");
    }
    let ranges = values::list(value).map(parse_range).collect::<Result<Vec<_>, _>>()?;
    let detail = if ranges.is_empty() {
        "it is blank, so anyone may connect"
    } else {
        "only these clients may connect"
    };
    draft.source_ranges = Some(ranges);
    honoured(detail)
}

fn addresses(draft: &mut Draft, value: &str) -> Reading {
    if value.trim().starts_with("ocid1.") {
        return ignored("it names a cloud resource; write the address itself");
    }
    for address in values::list(value) {
        draft.requests.push((draft.key.clone(), parse_address(address)?));
    }
    honoured(format!("the Service asks for {value}"))
}

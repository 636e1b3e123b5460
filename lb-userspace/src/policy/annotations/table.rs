//! The one table of annotations. Reading, `penstock check` and the reference page all come from it.

use lb_common::net::proxy::Version;

use self::Handling::{Ignored, Optional, Read, Unsupported};
use super::{
    Handler, allocation, backends,
    balancing::{self, LB_METHODS, NLB_METHODS, OCTAVIA_METHODS},
    cilium,
    connections::{self, octavia_timeout},
    exposure,
    health::{self, OCTAVIA_RETRIES, OCTAVIA_SECONDS, RETRIES, TIMES},
    http::{self, OciCookie},
    oke, proxy,
    values::{self, is_blank, lifetime, seconds, time},
};
use crate::policy::NodeSelector;

pub const PENSTOCK: &str = "penstock.dev/";
pub const OCI: &str = "oci.oraclecloud.com/";
pub const NLB: &str = "oci-network-load-balancer.oraclecloud.com/";
pub const LB: &str = "service.beta.kubernetes.io/oci-load-balancer-";
pub const OLB: &str = "oci-load-balancer.oraclecloud.com/";
pub const OS: &str = "loadbalancer.openstack.org/";
pub const BETA: &str = "service.beta.kubernetes.io/";
pub const METALLB: &str = "metallb.io/";
pub const OLD_METALLB: &str = "metallb.universe.tf/";
pub const CILIUM: &str = "service.cilium.io/";
pub const KUBE_VIP: &str = "kube-vip.io/";
const GKE: &str = "networking.gke.io/";
const HETZNER: &str = "load-balancer.hetzner.cloud/";

pub const RANGES_POLICY: &str = "src-ranges-policy";
pub const TLS: &str = "terminating TLS";

/// A prefix and a name.
pub type Key = (&'static str, &'static str);

#[derive(Clone, Copy)]
pub enum Handling {
    Read(Handler),
    /// The same, but a blank value counts as no annotation.
    Optional(Handler),
    /// Safe to go without, for this reason.
    Ignored(&'static str),
    /// Not implemented, and going without would change who can connect or what the backend
    /// receives. Refused, unless the value asks for what happens anyway.
    Unsupported(&'static str, fn(&str) -> bool),
}

#[cfg_attr(not(test), expect(dead_code, reason = "the reference page is written by a test"))]
pub struct Row {
    pub keys: &'static [Key],
    pub handling: Handling,
    /// It limits who can connect, so a key with no value is a mistake, not a wish to be open.
    pub is_filter: bool,
    pub values: &'static str,
    pub effect: &'static str,
    /// How Penstock differs from the key's own cloud, on purpose.
    pub difference: &'static str,
}

const fn row(keys: &'static [Key], handling: Handling) -> Row {
    Row { keys, handling, is_filter: false, values: "", effect: "", difference: "" }
}

const fn filter(keys: &'static [Key], handling: Handling) -> Row {
    Row { is_filter: true, ..row(keys, handling) }
}

impl Row {
    const fn takes(self, values: &'static str) -> Self {
        Self { values, ..self }
    }

    const fn does(self, effect: &'static str) -> Self {
        Self { effect, ..self }
    }

    const fn differs(self, difference: &'static str) -> Self {
        Self { difference, ..self }
    }
}

fn keyed_rows() -> impl Iterator<Item = (Key, &'static Row)> {
    let rows = TABLE.iter().flat_map(|(_, rows)| *rows);
    rows.flat_map(|row| row.keys.iter().map(move |&key| (key, row)))
}

pub fn keys() -> impl Iterator<Item = String> {
    keyed_rows().map(|((prefix, name), _)| format!("{prefix}{name}"))
}

/// A key's index in the table, and its row.
pub fn find(key: &str) -> Option<(usize, &'static Row)> {
    keyed_rows().enumerate().find_map(|(index, ((prefix, name), row))| {
        (key.strip_prefix(prefix) == Some(name)).then_some((index, row))
    })
}

const BOOLEAN: &str = "`true`, `false`";
const LIFETIME: &str = "a time, from `100ms`";

/// Rows by topic, in order of precedence. But `penstock.dev/` keys always come first, and `NLB`
/// keys last unless the Service is of that type.
#[rustfmt::skip]
pub const TABLE: &[(&str, &[Row])] = &[
    ("Methods and affinity", &[
        row(&[(PENSTOCK, "method")], Read(balancing::method))
            .takes("`five-tuple` (default), `three-tuple`, `two-tuple`, `round-robin`, `least-connections`, or a cloud's name for one")
            .does("How a new flow finds its backend"),
        row(&[(OCI, "load-balancer-type")], Read(balancing::oci_type))
            .takes("`lb`, `nlb`")
            .does("Whose keys win where both types' are set. `lb` makes round robin the default")
            .differs("The other type's keys still count. With no type, flows are hashed; OCI assumes `lb`. Any other value is refused, not taken for `lb`"),
        row(&[(NLB, "backend-policy")], Read(|draft, given| balancing::choose(draft, given, NLB_METHODS)))
            .takes("`TWO_TUPLE`, `THREE_TUPLE`, `FIVE_TUPLE`")
            .does("Hashes both addresses; those and the protocol; those and both ports"),
        row(&[(OCI, "loadbalancer-policy")], Optional(|draft, given| balancing::choose(draft, given, LB_METHODS)))
            .takes("`ROUND_ROBIN`, `LEAST_CONNECTIONS`, `IP_HASH`")
            .does("`IP_HASH` is the two-tuple"),
        row(&[(OS, "lb-method")], Optional(|draft, given| balancing::choose(draft, given, OCTAVIA_METHODS)))
            .takes("`ROUND_ROBIN`, `LEAST_CONNECTIONS`, `SOURCE_IP`, `SOURCE_IP_PORT`")
            .does("`SOURCE_IP` is the two-tuple, and `SOURCE_IP_PORT` the five-tuple")
            .differs("Without it, flows are hashed; Octavia's default is round robin. No Octavia provider has all four methods"),
        row(&[(PENSTOCK, "affinity")], Read(balancing::affinity))
            .takes("a time, from `100ms`; `source-ip` for 3 hours; `none`")
            .does("A client keeps its backend for this long after its last new flow, under any method. It is Octavia's `SOURCE_IP` persistence, and wins over `sessionAffinity`")
            .differs("OCI refuses `sessionAffinity: ClientIP`, and OpenStack passes over its timeout. Here both count"),
    ]),
    ("Backends and nodes", &[
        row(&[(PENSTOCK, "weights")], Optional(backends::weights))
            .takes("`PATTERN=WEIGHT`, with commas between; 0 to 256")
            .does("A backend's share of new flows. The first pattern that matches counts, and with none it is 1. 0 drains"),
        row(&[(PENSTOCK, "backups")], Optional(backends::backups))
            .takes("patterns, with commas between")
            .does("These get new flows only while no other backend can"),
        row(&[(PENSTOCK, "admin-state")], Read(backends::admin_state))
            .takes("`up` (default), `down`")
            .does("While it is down, no backend gets a new flow"),
        row(&[(PENSTOCK, "description")], Optional(backends::description))
            .takes("up to 255 characters")
            .does("Shown in the status"),
        row(&[(PENSTOCK, "tags")], Optional(backends::tags))
            .takes("tags, with commas between")
            .does("Shown in the status"),
        filter(&[(PENSTOCK, "node-selector"), (NLB, "node-label-selector"), (OCI, "node-label-selector")], Read(backends::node_selector))
            .takes("`a`, `!a`, `a=b`, `a!=b`, `a in (b,c)`, `a notin (b,c)`, `a>1`, `a<9`, with commas between")
            .does("Which nodes take traffic from outside. `!=` and `notin` also select a node without the label. Blank selects all"),
        filter(&[(OS, "node-selector")], Read(|draft, given| backends::select(draft, given, NodeSelector::openstack(given.value)?)))
            .takes("`a`, `a=b`, with commas between")
            .does("The same, but `a=` asks only that the label exist, and of two values for a label the last counts")
            .differs("Kubernetes' other operators work too; in OpenStack they select no node"),
        filter(&[(CILIUM, "node-selector")], Read(backends::node_selector))
            .takes("as for `penstock.dev/node-selector`")
            .does("Which nodes take traffic from outside")
            .differs("Pods and processes on the other nodes still reach the Service. Cilium leaves those nodes without it"),
        filter(&[(CILIUM, "node")], Read(cilium::node))
            .takes("a label's value")
            .does("Only nodes whose label `service.cilium.io/node` has this value take traffic from outside")
            .differs("The same"),
    ]),
    ("Source and destination", &[
        row(&[(PENSTOCK, "preserve-source"), (NLB, "is-preserve-source")], Read(connections::preserve_source))
            .takes(BOOLEAN)
            .does("Whether the backend sees the client's address, or a node's")
            .differs("Accepted under either traffic policy, and the source is kept under both. OCI allows that only under `Local`"),
        row(&[(PENSTOCK, "preserve-destination")], Read(connections::preserve_destination))
            .takes(BOOLEAN)
            .does("A backend on its node's network gets packets with the VIP and port untouched. Refused if the source is not preserved"),
        row(&[(BETA, "aws-load-balancer-backend-protocol")], Optional(connections::aws_backend_protocol))
            .takes("`tcp`, `ssl`, `https`, `http`")
            .does("Bytes pass through untouched. `http` is reported as ignored"),
    ]),
    ("PROXY protocol", &[
        row(&[(PENSTOCK, "proxy-protocol")], Read(proxy::version))
            .takes("`none` (default), `v1`, `v2`")
            .does("Each TCP connection starts with the header, as do probes of its port. UDP and SCTP get none"),
        row(&[(NLB, "is-ppv2-enabled")], Optional(proxy::nlb_switch))
            .takes(BOOLEAN)
            .does("Version 2")
            .differs("Removing it turns the header off; OCI keeps the last state. `1` and `t` count as true"),
        row(&[(LB, "connection-proxy-protocol-version")], Optional(proxy::lb_version))
            .takes("`1`, `2`")
            .does("That version")
            .differs("Removing it turns the header off; OCI keeps the last version"),
        row(&[(OS, "proxy-protocol")], Optional(proxy::octavia_version))
            .takes("`true`, `v1`, `v2`, `false`")
            .does("`true` is version 1")
            .differs("`True` and `V2` turn it on; OpenStack takes them for off. The Service may have UDP ports too"),
        row(&[(BETA, "aws-load-balancer-proxy-protocol")], Optional(proxy::aws_switch))
            .takes("`*`")
            .does("Version 1, unless the next key says otherwise"),
        row(&[(BETA, "aws-load-balancer-type")], Optional(proxy::aws_type))
            .takes("`nlb`, `nlb-ip`, `external`; any other stands for the classic balancer")
            .does("These three make the key above mean version 2. It has no other effect"),
        row(&[(BETA, "aws-load-balancer-target-group-attributes")], Optional(proxy::aws_attributes))
            .takes("`proxy_protocol_v2.enabled=true`")
            .does("Version 2. No other attribute is read"),
        row(&[(BETA, "scw-loadbalancer-proxy-protocol-v2")], Optional(|draft, given| proxy::switch(draft, given, Version::V2)))
            .takes("`true`, `*`, a list of all TCP ports, `false`")
            .does("Version 2"),
        row(&[(BETA, "scw-loadbalancer-proxy-protocol-v1"), (BETA, "do-loadbalancer-enable-proxy-protocol"), (HETZNER, "uses-proxyprotocol")], Optional(|draft, given| proxy::switch(draft, given, Version::V1)))
            .takes("the same")
            .does("Version 1"),
        row(&[(BETA, "linode-loadbalancer-default-proxy-protocol"), (BETA, "linode-loadbalancer-proxy-protocol")], Optional(proxy::version))
            .takes("`none`, `v1`, `v2`")
            .does("That version"),
    ]),
    ("HTTP pools", &[
        row(&[(PENSTOCK, "protocol")], Optional(http::protocol))
            .takes("`TCP`, `UDP`, `SCTP`, `HTTPS`, `PROXY`, `PROXYV2`, `HTTP`")
            .does("`HTTP` makes every TCP port an [HTTP pool](http.md). `PROXY` sends that header, of version 1 unless `proxy-protocol` names one. The others pass through untouched"),
        row(&[(OS, "x-forwarded-for")], Optional(http::forwarded_for))
            .takes(BOOLEAN)
            .does("The same as `HTTP`")
            .differs("`X-Real-IP`, `X-Forwarded-Host`, `-Proto` and `-Port` are set too"),
        row(&[(LB, "backend-protocol")], Optional(http::oci_protocol))
            .takes("`TCP`, `HTTP`")
            .does("As above. `HTTP` is ignored for an `nlb`, and `GRPC` is refused"),
        row(&[(PENSTOCK, "persistence")], Optional(http::persistence))
            .takes("`SOURCE_IP`, `HTTP_COOKIE`, `APP_COOKIE`")
            .does("A client keeps its backend by its address, by a cookie of Penstock's, or by the application's. A cookie implies `HTTP`, and is refused with another protocol"),
        row(&[(PENSTOCK, "cookie-name")], Optional(http::cookie_name))
            .takes("a cookie's name")
            .does("Required with `APP_COOKIE`, and refused without"),
        row(&[(OLB, "lb-cookie-session-persistence-config")], Optional(|draft, given| http::oci_cookie(draft, given, OciCookie::inserted)))
            .takes("JSON with any of `cookieName`, `domain`, `path`, `maxAgeInSeconds`, `isSecure`, `isHttpOnly`, `disableFallback`")
            .does("`HTTP_COOKIE`, with that name and those attributes. Ignored for an `nlb`")
            .differs("The cookie is `Secure` only on request. `disableFallback` is reported as ignored: a client whose backend is gone always gets another"),
        row(&[(OLB, "session-persistence-config")], Optional(|draft, given| http::oci_cookie(draft, given, OciCookie::learnt)))
            .takes("JSON with `cookieName`, and perhaps `disableFallback`")
            .does("`APP_COOKIE`. Ignored for an `nlb`, and refused beside the key above")
            .differs("No second cookie is set. For the name `*`, every client gets Penstock's cookie"),
    ]),
    ("Timeouts and limits", &[
        row(&[(PENSTOCK, "idle-timeout")], Read(|draft, given| connections::idle(draft, given, lifetime(given.value)?)))
            .takes(LIFETIME)
            .does("How long a TCP or SCTP connection may be idle"),
        row(&[(LB, "connection-idle-timeout")], Optional(connections::oci_idle_timeout))
            .takes("seconds; 0 for the longest")
            .does("The same")
            .differs("Without it the agent's default holds, not OCI's 5 or 6 minutes"),
        row(&[(OS, "timeout-client-data"), (OS, "timeout-member-data")], Optional(connections::octavia_idle_timeout))
            .takes("milliseconds; 0 for the longest")
            .does("The same. Of those that are set, the shorter counts")
            .differs("Traffic in either direction keeps a connection alive. One that is not set does not count as 50 s"),
        row(&[(PENSTOCK, "udp-idle-timeout")], Read(connections::udp_idle_timeout))
            .takes(LIFETIME)
            .does("How long a UDP flow may be idle"),
        row(&[(PENSTOCK, "connect-timeout")], Read(|draft, given| connections::connect(draft, given, lifetime(given.value)?)))
            .takes(LIFETIME)
            .does("How long a backend may leave a handshake unanswered"),
        row(&[(OS, "timeout-member-connect")], Optional(|draft, given| connections::connect(draft, given, octavia_timeout(given.value)?)))
            .takes("milliseconds; 0 for the longest")
            .does("The same"),
        row(&[(PENSTOCK, "connection-limit")], Read(connections::connection_limit))
            .takes("1 or more; `-1` or `none` (default)")
            .does("How many connections each frontend may have at once, in the whole cluster"),
        row(&[(OS, "connection-limit")], Optional(connections::octavia_connection_limit))
            .takes("1 or more; `-1` or `0` for none")
            .does("The same")
            .differs("It caps concurrent connections, as in Octavia itself; some guides call it a rate"),
    ]),
    ("Health checks", &[
        row(&[(PENSTOCK, "health-protocol")], Read(health::protocol))
            .takes("`tcp`, `udp`, `http`, `https`, `connect`, `none`")
            .does("How every port is probed. `connect` uses each port's own protocol, SCTP too. Unset, an HTTP setting implies `http`, and data to send or expect implies `connect`"),
        row(&[(PENSTOCK, "health-port")], Read(health::port))
            .takes("a port")
            .does("Probed instead of the backend's own"),
        row(&[(PENSTOCK, "health-interval")], Read(|draft, given| health::interval(draft, given, time(given.value, TIMES)?)))
            .takes("`100ms` to `24h`; default `10s`")
            .does("Time between probes"),
        row(&[(PENSTOCK, "health-timeout")], Read(|draft, given| health::timeout(draft, given, time(given.value, TIMES)?)))
            .takes("`100ms` to `24h`; default `3s`")
            .does("A probe's deadline"),
        row(&[(PENSTOCK, "health-rise")], Read(|draft, given| health::rise(draft, given, RETRIES)))
            .takes("1 to 100; default 3")
            .does("Passes in a row to return"),
        row(&[(PENSTOCK, "health-fall")], Read(|draft, given| health::fall(draft, given, RETRIES)))
            .takes("1 to 100; default 3")
            .does("Failures in a row to leave"),
        row(&[(PENSTOCK, "health-path")], Read(health::path))
            .takes("a path; default `/`")
            .does("What an HTTP probe gets"),
        row(&[(PENSTOCK, "health-host")], Read(health::host))
            .takes("a host name")
            .does("Sent in the `Host` header and in TLS"),
        row(&[(PENSTOCK, "health-codes")], Read(health::codes))
            .takes("such as `200` (default), `200,302`, `200-204`")
            .does("The status codes that pass"),
        row(&[(PENSTOCK, "health-body")], Read(health::body))
            .takes("a regular expression, without look-around or back-references")
            .does("Must be found in the body"),
        row(&[(PENSTOCK, "health-request")], Optional(health::request))
            .takes("up to 1,200 bytes, in base64")
            .does("What a TCP or UDP probe sends"),
        row(&[(PENSTOCK, "health-response")], Optional(health::response))
            .takes("the same")
            .does("What its answer must contain"),
        row(&[(OS, "enable-health-monitor")], Read(health::monitor))
            .takes(BOOLEAN)
            .does("`true` probes UDP and SCTP ports too, by default every 5 s and with one pass to return. `false` turns probes off")
            .differs("Without it, TCP ports are still probed and the other monitor keys still count"),
        row(&[(NLB, "health-check"), (OLB, "health-check")], Read(oke::health_check))
            .takes("JSON with `protocol` (`TCP`, `UDP`, `HTTP`, `HTTPS`), and any of `port`, `retries`, `intervalInMillis`, `timeoutInMillis`, `urlPath`, `returnCode`, `responseBodyRegex`, `requestData`, `responseData`")
            .does("As the keys above. If a field cannot be used, the others still are, and the key is reported as ignored")
            .differs("It counts whether or not the Service has node ports"),
        row(&[(NLB, "health-check-retries"), (LB, "health-check-retries")], Read(health::oci_retries))
            .takes("1 to 100")
            .does("Failures to leave, and passes to return"),
        row(&[(NLB, "health-check-interval"), (LB, "health-check-interval")], Read(health::oci_interval))
            .takes("1,000 to 1,800,000 ms")
            .does("Time between probes")
            .differs("An `nlb` may go down to 1,000 ms, as Oracle's guide says; its controller stops at 10,000"),
        row(&[(NLB, "health-check-timeout"), (LB, "health-check-timeout")], Read(health::oci_timeout))
            .takes("1 to 600,000 ms")
            .does("A probe's deadline"),
        row(&[(OS, "health-monitor-delay")], Read(|draft, given| health::interval(draft, given, seconds(given.value, OCTAVIA_SECONDS)?)))
            .takes("1 to 86,400 s")
            .does("Time between probes"),
        row(&[(OS, "health-monitor-timeout")], Read(|draft, given| health::timeout(draft, given, seconds(given.value, OCTAVIA_SECONDS)?)))
            .takes("1 to 86,400 s")
            .does("A probe's deadline"),
        row(&[(OS, "health-monitor-max-retries")], Read(|draft, given| health::rise(draft, given, OCTAVIA_RETRIES)))
            .takes("1 to 10")
            .does("Passes to return"),
        row(&[(OS, "health-monitor-max-retries-down")], Read(|draft, given| health::fall(draft, given, OCTAVIA_RETRIES)))
            .takes("1 to 10")
            .does("Failures to leave"),
    ]),
    ("Addresses", &[
        row(&[(PENSTOCK, "addresses"), (OCI, "reserved-ips"), (NLB, "assigned-private-ipv4"), (NLB, "assigned-ipv6"),
              (METALLB, "loadBalancerIPs"), (OLD_METALLB, "loadBalancerIPs")], Read(exposure::addresses))
            .takes("addresses, with commas between")
            .does("Asks for them. Two different ones of a family are refused, whichever keys ask. An OCID is ignored"),
        row(&[(PENSTOCK, "ip-mode"), (OCI, "ingress-ip-mode")], Read(exposure::ip_mode))
            .takes("`VIP` (default), `Proxy`")
            .does("Shown in the status; pods and nodes reach the address under both")
            .differs("The PROXY protocol, HTTP, security groups, source ranges in an annotation, a deny list, a preserved destination and a node's address make it `Proxy`, since kube-proxy would skip them"),
        filter(&[(PENSTOCK, "internal"), (NLB, "internal"), (LB, "internal"), (BETA, "openstack-internal-load-balancer")], Optional(exposure::internal))
            .takes(BOOLEAN)
            .does("Takes an address from an internal pool, and gives up a public one. From files, a private address will do too: RFC 1918, 100.64.0.0/10 or fc00::/7")
            .differs("One that is true counts whatever the type and the other clouds' keys say, and so does `True`. The clouds give a public address then"),
        filter(&[(BETA, "aws-load-balancer-internal"), (BETA, "azure-load-balancer-internal"), (BETA, "scw-loadbalancer-private"),
                 (HETZNER, "disable-public-network")], Optional(exposure::internal))
            .takes(BOOLEAN)
            .does("The same"),
        filter(&[(BETA, "aws-load-balancer-scheme"), (GKE, "load-balancer-type"), ("cloud.google.com/", "load-balancer-type"),
                 (BETA, "do-loadbalancer-network"), (BETA, "alibaba-cloud-loadbalancer-address-type"),
                 ("service.kubernetes.io/", "ibm-load-balancer-cloud-provider-ip-type")], Optional(exposure::scheme))
            .takes("`internal`, `private`, `intranet`; `external`, `public`, `internet`, `internet-facing`")
            .does("The same, for the first three"),
    ]),
    ("Pools, sharing and status", &[
        row(&[(PENSTOCK, "pool"), (METALLB, "address-pool"), (OLD_METALLB, "address-pool"), (OS, "class")], Optional(allocation::pool))
            .takes("names or aliases, with commas between")
            .does("Picks these [AddressPools](pools.md). If there is none, the Service waits for it"),
        row(&[(NLB, "subnet"), (LB, "subnet1"), (LB, "subnet2"), (OS, "floating-subnet-id"), (OS, "floating-subnet"), (OS, "floating-subnet-tags"),
              (OS, "floating-network-id"), (OS, "subnet-id"), (OS, "network-id")], Optional(allocation::network))
            .takes("the same")
            .does("Picks the pools that have it as an alias, among the internal ones for an internal Service and the public ones for any other. If there is none, it is ignored")
            .differs("A subnet's name or tags are compared as they are, not as patterns"),
        row(&[(PENSTOCK, "sharing-key"), (METALLB, "allow-shared-ip"), (OLD_METALLB, "allow-shared-ip"), (OS, "load-balancer-id")], Optional(allocation::sharing))
            .takes("any text")
            .does("Services of one namespace with the same value share an address, if they have no port in common")
            .differs("Any number may share, internal ones too and under either traffic policy, but only within a namespace. No `load-balancer-id` is written: give every sharer the same one"),
        row(&[(PENSTOCK, "keep-address"), (OS, "keep-floatingip")], Optional(allocation::keep))
            .takes(BOOLEAN)
            .does("`true`: the address outlives the Service, as a [reservation](pools.md#reservations). `false`: it is released with the Service, even if it was reserved beforehand. Any other value is ignored"),
        row(&[(PENSTOCK, "hostname"), (OS, "hostname")], Optional(allocation::hostname))
            .takes("a DNS name")
            .does("The status shows this and no address. Any other value is ignored"),
        row(&[(OS, "load-balancer-address")], Optional(allocation::previous_address))
            .takes("written by the controller")
            .does("The Service's first address")
            .differs("A Service that comes with it gets that address, if it could have asked for it"),
        row(&[(NLB, "external-ip-only")], Optional(allocation::external_only))
            .takes("any")
            .does("Nothing: the status never lists a private address beside a public one"),
    ]),
    ("Who may connect", &[
        filter(&[(PENSTOCK, "source-ranges")], Read(exposure::own_source_ranges))
            .takes("CIDRs, with commas between")
            .does("A client must be in one of these, and in `spec.loadBalancerSourceRanges` too if that is set. Blank is refused"),
        filter(&[(BETA, "load-balancer-source-ranges"), (BETA, "azure-allowed-ip-ranges")], Read(exposure::source_ranges))
            .takes("the same")
            .does("A client must be in one of these, unless `spec.loadBalancerSourceRanges` is set and is an allow list")
            .differs("Always enforced; OCI does so only where it manages security rules"),
        filter(&[(CILIUM, RANGES_POLICY)], Read(cilium::source_ranges_policy))
            .takes("`allow` (default), `deny`")
            .does("`deny` makes `spec.loadBalancerSourceRanges` a [deny list](manifests.md#deny-lists). Ranges in an annotation stay allow lists")
            .differs("Any other value is refused; Cilium takes it for `allow`. Clients inside the cluster are denied too"),
        filter(&[(CILIUM, "type")], Read(cilium::service_type))
            .takes("`LoadBalancer`")
            .does("It is reported as ignored, because node ports and the cluster IP are not Penstock's. `NodePort` and `ClusterIP` are refused, because they ask that the address not be served"),
        filter(&[(PENSTOCK, "security-groups")], Read(exposure::security_groups))
            .takes("names or aliases, with commas between")
            .does("A client must be admitted by one of these [SecurityGroups](manifests.md#security-groups), and by the source ranges. An unknown group closes the Service. Blank is refused"),
        filter(&[(NLB, "oci-network-security-groups"), (OCI, "oci-network-security-groups")], Optional(exposure::security_groups))
            .takes("the same")
            .does("The same, but `\"\"` asks for nothing")
            .differs("An OCID stands for the SecurityGroup that has it as an alias. There may be more than five"),
    ]),
    ("Refused", &[
        row(&[(LB, "ssl-ports"), (LB, "tls-secret"), (LB, "tls-backendset-secret"), (OCI, "oci-load-balancer-listener-ssl-config"),
              (OCI, "oci-load-balancer-backendset-ssl-config"), (OS, "default-tls-container-ref")], Unsupported(TLS, is_blank))
            .takes("blank"),
        row(&[(BETA, "do-loadbalancer-tls-passthrough")], Unsupported(TLS, |value| values::boolean(value).is_ok() || is_blank(value)))
            .takes("a boolean, which alone terminates nothing"),
        filter(&[(OCI, "oci-load-balancer-rule-sets")], Unsupported("filtering by rule set", |value| is_blank(value) || value.trim() == "{}"))
            .takes("`{}`"),
        filter(&[(KUBE_VIP, "serviceInterface")], Unsupported("confining an address to one interface", |value| is_blank(value) || value.trim() == "auto"))
            .takes("`auto`"),
        filter(&[(KUBE_VIP, "serviceVLAN")], Unsupported("confining an address to one VLAN", is_blank))
            .takes("blank"),
        row(&[(CILIUM, "proxy-delegation")], Unsupported("handing packets to a proxy on the node", |value| is_blank(value) || value.trim().eq_ignore_ascii_case("none")))
            .takes("`none`"),
    ]),
    ("Ignored", &[
        row(&[(METALLB, "ip-allocated-from-pool"), (OLD_METALLB, "ip-allocated-from-pool")],
            Ignored("it is MetalLB's note to itself")),
        row(&[(KUBE_VIP, "ignore")],
            Ignored("it tells kube-vip to leave the Service to another balancer; spec.loadBalancerClass tells Penstock to")),
        row(&[(KUBE_VIP, "ignore-service-security")],
            Ignored("only the Service's ports are ever open at its address")),
        row(&[(KUBE_VIP, "egress-internal"), (KUBE_VIP, "egress-no-internal-traffic")],
            Ignored("it concerns the connections that pods make, which Penstock leaves alone")),
        row(&[(OS, "timeout-tcp-inspect")],
            Ignored("Penstock never waits for a connection's first bytes")),
        row(&[(OCI, "security-rule-management-mode"), (OCI, "oci-backend-network-security-group"),
              (NLB, "security-list-management-mode"), (LB, "security-list-management-mode")],
            Ignored("it opens a cloud's firewall for the balancer, and there is none here")),
        row(&[(OCI, "compartment-id"), (OCI, "workload-service-account"),
              (OCI, "initial-freeform-tags-override"), (OCI, "initial-defined-tags-override"),
              (NLB, "initial-freeform-tags-override"), (NLB, "initial-defined-tags-override"),
              (NLB, "freeform-tags"), (NLB, "defined-tags"),
              (LB, "shape"), (LB, "shape-flex-min"), (LB, "shape-flex-max"),
              (OS, "member-subnet-id"), (OS, "port-id"), (OS, "flavor-id"),
              (OS, "availability-zone"), (HETZNER, "use-private-ip")],
            Ignored("it concerns a cloud resource, and there is none here")),
    ]),
];

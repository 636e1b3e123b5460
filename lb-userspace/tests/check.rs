//! The commands that need no root. This file has `penstock check`, and with it the reading of files
//! as people keep them.

mod crds;

use std::{
    fs,
    io::Write,
    os::unix::fs::symlink,
    path::Path,
    process::{Command, Stdio},
};

use serde_json::{Value, json};

const WEB: &str = "\
apiVersion: v1
kind: Service
metadata:
  name: web
  annotations:
    loadbalancer.openstack.org/enable-health-monitor: \"true\"
    loadbalancer.openstack.org/health-monitor-delay: \"7\"
spec:
  type: LoadBalancer
  loadBalancerIP: 192.0.2.200
  ports:
    - port: 80
";

const POOL: &str = "{apiVersion: penstock.dev/v1alpha1, kind: AddressPool, metadata: {name: lan}, spec: {addresses: [192.0.2.200-192.0.2.210]}}";

const GROUP: &str = "{apiVersion: penstock.dev/v1alpha1, kind: SecurityGroup, metadata: {name: office}, spec: {rules: [{cidrs: [10.0.0.0/8], ports: [80]}]}}";

#[derive(Debug, PartialEq)]
struct Checked {
    code: i32,
    services: Value,
    complaints: String,
}

fn check_path(path: &Path) -> Checked {
    let output = Command::new(env!("CARGO_BIN_EXE_penstock"))
        .args(["check", "--output", "json"])
        .arg(path)
        .output()
        .unwrap();
    Checked {
        code: output.status.code().expect("it was not killed"),
        services: serde_json::from_slice(&output.stdout).unwrap(),
        complaints: String::from_utf8(output.stderr).unwrap(),
    }
}

fn check(contents: impl AsRef<[u8]>) -> Checked {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("web.yaml"), contents).unwrap();
    check_path(directory.path())
}

#[test]
fn the_json_has_the_promised_shape() {
    let finding = |key: &str, detail: &str| json!({"key": format!("loadbalancer.openstack.org/{key}"), "effect": "honoured", "detail": detail});
    let findings = [
        finding("enable-health-monitor", "every port is probed, UDP too"),
        finding("health-monitor-delay", "a probe every 7s"),
    ];
    let services =
        json!([{"namespace": "default", "name": "web", "verdict": "served", "findings": findings}]);
    assert_eq!(check(WEB), Checked { code: 0, services, complaints: String::new() });
}

#[test]
fn the_text_names_every_finding() {
    let refused = WEB
        .replace("web", "tls")
        .replace("health-monitor-delay", "x-forwarded-for")
        .replace("  loadBalancerIP: 192.0.2.200\n", "");
    let mut child = Command::new(env!("CARGO_BIN_EXE_penstock"))
        .args(["check", "-"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    write!(child.stdin.take().unwrap(), "{WEB}---\n{refused}").unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    insta::assert_snapshot!(String::from_utf8(output.stdout).unwrap());
}

#[test]
fn the_examples_are_served() {
    let checked = check_path(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples"));
    assert_eq!((checked.code, checked.complaints.as_str()), (0, ""));
    let all = checked.services.to_string();
    assert_eq!(
        (all.matches(r#""served""#).count(), all.matches(r#""ignored""#).count()),
        (5, 0),
        "{all}"
    );
}

#[test]
fn every_way_of_keeping_a_file_reads_alike() {
    let utf16 = |text: &str, to_bytes: fn(u16) -> [u8; 2]| {
        text.encode_utf16().flat_map(to_bytes).collect::<Vec<_>>()
    };
    let indented = |text: &str| text.trim_end().replace('\n', "\n  ");
    let crlf = WEB.replace('\n', "\r\n");
    let as_json = json!({
        "apiVersion": "v1", "kind": "Service",
        "metadata": {"name": "web", "annotations": {
            "loadbalancer.openstack.org/enable-health-monitor": true, "loadbalancer.openstack.org/health-monitor-delay": 7,
        }},
        "spec": {"type": "LoadBalancer", "loadBalancerIP": "192.0.2.200", "ports": [{"port": 80}]},
    });
    let mut bare_item = as_json.clone();
    bare_item.as_object_mut().unwrap().retain(|field, _| field == "metadata" || field == "spec");
    let others = "\
        {apiVersion: v1, kind: ConfigMap, metadata: {name: tcp}, data: {8080: x, big: .inf}}\n---\n\
        {apiVersion: v1, kind: Service, metadata: {name: inner}, spec: {ports: [{port: eighty}]}}\n---\n\
        {apiVersion: v1, kind: Service, metadata: {name: np}, spec: {type: NodePort}}\n---\n\
        {apiVersion: v1, kind: Service, metadata: {name: theirs}, spec: {type: LoadBalancer, loadBalancerClass: a.io/b}}\n---\n\
        {apiVersion: serving.knative.dev/v1, kind: Service, metadata: {name: fn}}\n---\n\
        {apiVersion: metallb.io/v1beta1, kind: AddressPool, metadata: {name: old}}\n---\nreplicas: 3\n";

    let forms: Vec<(&str, Vec<u8>)> = vec![
        ("a BOM", format!("\u{feff}{WEB}").into()),
        ("CRLF", crlf.clone().into()),
        ("PowerShell's UTF-16", utf16(&format!("\u{feff}{crlf}"), u16::to_le_bytes)),
        ("big-endian UTF-16", utf16(&format!("\u{feff}{WEB}"), u16::to_be_bytes)),
        ("no last newline", WEB.trim_end().into()),
        ("unquoted values", WEB.replace('"', "").into()),
        ("empty documents", format!("---\n---\n# nothing\n---\n{WEB}---\nnull\n...\n---\n").into()),
        ("helm template", format!("---\n# Source: chart/templates/other.yaml\n{others}---\n# Source: chart/templates/web.yaml\n{WEB}").into()),
        ("a List", format!("apiVersion: v1\nitems:\n- {}\nkind: List\nmetadata:\n  resourceVersion: \"\"\n", indented(WEB)).into()),
        ("anchors", format!("apiVersion: v1\nkind: List\nx: &http {{port: 80}}\nitems:\n- {}\n", indented(&WEB.replace("port: 80", "<<: *http"))).into()),
        ("kubectl get -o yaml", include_bytes!("fixtures/kubectl-get.yaml").into()),
        ("JSON", format!("{as_json:#}").replace("  ", "\t").into()),
        ("JSON values in a row", format!("{}\n{as_json}", json!({"kind": "Secret"})).into()),
        ("the API's ServiceList", json!({"apiVersion": "v1", "kind": "ServiceList", "items": [bare_item]}).to_string().into()),
    ];
    let plain = check(WEB);
    for (form, bytes) in forms {
        assert_eq!(check(bytes), plain, "{form}");
    }
}

#[test]
fn a_config_maps_directory_is_read_once() {
    let directory = tempfile::tempdir().unwrap();
    let at = |name: &str| directory.path().join(name);
    fs::create_dir(at("..2026_01_01")).unwrap();
    for (name, text) in [
        ("..2026_01_01/web.yaml", WEB),
        ("README.md", "# ["),
        ("web.yaml~", "["),
        (".web.yaml.swp", "["),
    ] {
        fs::write(at(name), text).unwrap();
    }
    for (target, link) in
        [("..2026_01_01", "..data"), ("..data/web.yaml", "web.yaml"), (".", "loop")]
    {
        symlink(target, at(link)).unwrap();
    }
    assert_eq!(check_path(directory.path()), check(WEB));
}

#[test]
fn an_error_names_the_file_the_object_the_field_and_the_fix() {
    let slice = "{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, addressType: IPv4, endpoints: [{addresses: [10.0.0.1]}],
                  metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}}";
    let node = "{apiVersion: v1, kind: Node, metadata: {name: n1}}";
    for (text, said) in [
        (
            WEB.replace("port: 80", "port: http"),
            "Service default/web: spec.ports[0].port: invalid type: string \"http\", expected i32; write a whole number",
        ),
        (
            WEB.replace("port: 80", "port: 65536"),
            "spec.ports[0].port: 65536 is missing or not a port; write a number from 1 to 65535",
        ),
        (
            WEB.replace(".200", ".256"),
            "spec.loadBalancerIP: \"192.0.2.256\" is not an IP address; write one such as",
        ),
        (WEB.replace("192.0.2.200", "127.0.0.1"), "spec.loadBalancerIP: 127.0.0.1 is a loopback"),
        (
            WEB.replace("type: LoadBalancer", "type: Loadbalancer"),
            "spec.type: is \"Loadbalancer\"; write LoadBalancer",
        ),
        (format!("{WEB}    - port: 80\n"), "spec.ports[1]: 80/TCP is also ports[0]; remove one"),
        (
            format!("{WEB}  loadBalancerSourceRanges: [10.0.0.1]\n"),
            "spec.loadBalancerSourceRanges[0]: \"10.0.0.1\" is not a CIDR",
        ),
        (
            WEB.replace("\nspec:", "\n  spec:")
                .replace("\n  type", "\n    type")
                .replace("\n  ports", "\n    ports")
                .replace("\n  loadB", "\n    loadB"),
            "spec: is missing; it belongs beside `metadata`",
        ),
        (
            slice.replace("10.0.0.1", "'fd00::1'"),
            "EndpointSlice default/web-1: endpoints[0].addresses[0]: fd00::1 is not of the slice's addressType",
        ),
        (
            slice.replace("kubernetes.io/service-name", "app"),
            "metadata.labels: lacks kubernetes.io/service-name; add it",
        ),
        (
            WEB.replace("spec:", "  penstock.dev/source-ranges: 10.0.0.0/8\nspec:"),
            "metadata.penstock.dev/source-ranges: is misplaced; indent it under `annotations`",
        ),
        (node.into(), "Node n1: status.addresses: has no InternalIP; add"),
        (
            POOL.replace("210", "100"),
            "AddressPool lan: spec.addresses[0]: \"192.0.2.200-192.0.2.100\" is not a range",
        ),
        (GROUP.replace("ports", "port"), "SecurityGroup office: spec.rules[0].port: unknown field"),
        (GROUP.replace("[80]", "null"), "spec.rules[0].ports: is empty; list some"),
        (GROUP.replace("80", "90-80"), "spec.rules[0].ports[0]: \"90-80\" is not a port"),
        (GROUP.replace("/8", ""), "spec.rules[0].cidrs[0]: \"10.0.0.0\" is not a CIDR"),
        (
            GROUP.replace("ports: [80]", "protocols: [ICMP]"),
            "protocols[0]: is \"ICMP\"; write TCP, UDP or SCTP",
        ),
        (GROUP.replace("spec:", "ports: [1], spec:"), "ports: is no field of a SecurityGroup"),
    ] {
        let checked = check(&text);
        assert!(
            checked.code == 1
                && checked.complaints.contains("web.yaml: ")
                && checked.complaints.contains(said),
            "{said}\n{checked:?}"
        );
    }
}

#[test]
fn one_bad_service_does_not_hide_the_others() {
    let checked = check(format!("{}---\n{WEB}", WEB.replace("web", "bad").replace("80", "0")));
    let verdicts = [0, 1].map(|index| checked.services[index]["verdict"].as_str().unwrap());
    assert_eq!((checked.code, verdicts), (1, ["refused", "served"]));
}

#[test]
fn unreadable_input_exits_with_2() {
    let laughs: String = (1..12)
        .map(|level| {
            format!("a{level}: &a{level} [{}]\n", vec![format!("*a{}", level - 1); 9].join(","))
        })
        .collect();
    let cases: [(Vec<u8>, &str); 13] = [
        ("{apiVersion: v1, kind: list, items: []}".into(), "has a `kind` that is misspelt"),
        (WEB.replace("kind: Service", "kind: Service.").into(), "has a `kind` that is misspelt"),
        (WEB.replace("kind: Service", "kind: Services").into(), "has a `kind` that is misspelt"),
        (WEB.encode_utf16().flat_map(u16::to_be_bytes).collect(), "save it as UTF-8"),
        (WEB.replace("port: 80", "port: 80: 81").into(), "line 12"),
        (format!("{WEB}{WEB}").into(), "put a line with `---` between two objects"),
        (WEB.replace("kind: Service\n", "").into(), "document 1 has no `kind`"),
        ("Dear reader".into(), "is not a Kubernetes object"),
        (vec![0x1f, 0x8b, 8, 0xff, 0], "is not UTF-8 text"),
        (format!("a0: &a0 x\n{laughs}").into(), "is over a limit"),
        ("[".repeat(100_000).into(), "is over a limit"),
        ("- ".repeat(100_000).into(), "is over a limit"),
        (vec![b'#'; (64 << 20) + 1], "is larger than the limit of 64 MiB"),
    ];
    for (bytes, said) in cases {
        let checked = check(bytes);
        let complaint = &checked.complaints;
        assert!(
            checked.code == 2 && complaint.contains("web.yaml") && complaint.contains(said),
            "{said}\n{checked:?}"
        );
        assert_eq!(complaint.lines().count(), 1);
    }
    assert_eq!(check_path(Path::new("/nowhere")).code, 2);
    let deep = tempfile::tempdir().unwrap();
    fs::create_dir_all(deep.path().join("a/".repeat(16))).unwrap();
    assert!(check_path(deep.path()).complaints.contains("deeper than the limit of 16"));
}

#[test]
fn a_repeated_key_is_a_warning() {
    let checked = check(WEB.replace("  name: web\n", "  name: web\n  labels: {a: b, a: c}\n"));
    assert!(checked.code == 0 && checked.complaints.contains("the last one counts"), "{checked:?}");
}

#[test]
fn an_empty_file_is_a_warning() {
    let checked = check("\n");
    assert!(checked.code == 0 && checked.complaints.contains("web.yaml is empty"), "{checked:?}");
}

#[test]
fn a_misspelt_source_range_field_refuses_the_service() {
    assert_eq!(check(format!("{WEB}  loadBalancerSourceRange: [10.0.0.0/8]\n")).code, 1);
}

#[test]
fn a_filter_with_no_value_refuses_the_service() {
    let annotated = |line: &str| WEB.replace("spec:", &format!("    {line}\nspec:"));
    let groups = "oci.oraclecloud.com/oci-network-security-groups";
    for (text, said) in [
        (format!("{WEB}  loadBalancerSourceRanges:\n"), "has no value"),
        (format!("{WEB}  loadBalancerSourceRanges: null\n"), "has no value"),
        (annotated("penstock.dev/source-ranges:"), "has no value"),
        (annotated("penstock.dev/source-ranges: ''"), "names no range"),
        (
            annotated("service.beta.kubernetes.io/load-balancer-source-ranges: ' , '"),
            "names no range",
        ),
        (annotated(&format!("{groups}: ~")), "has no value"),
        (annotated("penstock.dev/internal:"), "has no value"),
        (annotated("penstock.dev/internal: ''"), "is not a boolean"),
        (annotated("networking.gke.io/load-balancer-type:"), "has no value"),
        (annotated("penstock.dev/node-selector:"), "has no value"),
    ] {
        let checked = check(&text);
        assert!(
            checked.code == 1 && checked.services.to_string().contains(said),
            "{text}{checked:?}"
        );
    }
    for text in [
        format!("{WEB}  loadBalancerSourceRanges: []\n"),
        annotated(&format!("{groups}: ''")),
        annotated("penstock.dev/node-selector: ''"),
        annotated("penstock.dev/description:"),
    ] {
        assert_eq!(check(&text).code, 0, "{text}");
    }
}

#[test]
fn typos_in_a_hand_written_service_are_reported() {
    let slice = "{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, addressType: IPv4, ports: [{name: http, port: 8080}],
                  endpoints: [{addresses: [10.0.0.1]}], metadata: {name: a, labels: {kubernetes.io/service-name: web}}}";
    for (more, key) in [
        ("      protocl: UDP\n".into(), "spec.ports[0].protocl"),
        (format!("---\n{slice}"), "spec.ports[0]"),
    ] {
        assert_eq!(check(format!("{WEB}{more}")).services[0]["findings"][2]["key"], key);
    }
}

#[test]
fn a_target_port_that_differs_from_the_slices_is_a_finding() {
    let slice = "{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, addressType: IPv4, ports: [{port: 8080}],
                  endpoints: [{addresses: [10.0.0.1]}], metadata: {name: a, labels: {kubernetes.io/service-name: web}}}";
    let written = |target: &str| format!("{WEB}      targetPort: {target}\n");
    let exported = |target: &str| {
        include_str!("fixtures/kubectl-get.yaml").replace("Port: http", &format!("Port: {target}"))
    };
    let finding = |service: &str| {
        let checked = check(format!("{service}---\n{slice}"));
        assert_eq!(checked.code, 0);
        checked.services[0]["findings"][2].clone()
    };
    for service in [written("9090"), written("'9090'"), written("80"), exported("9090")] {
        let finding = finding(&service);
        assert_eq!(finding["key"], "spec.ports[0].targetPort", "{service}");
        assert!(finding.to_string().contains("EndpointSlice's ports[].port, which is 8080"));
    }
    for service in [WEB.into(), written("8080"), written("http"), written("0"), exported("80")] {
        assert_eq!(finding(&service), Value::Null, "{service}");
    }
}

#[test]
fn addresses_are_judged_only_against_pools_that_are_given() {
    let no_address = WEB.replace("  loadBalancerIP: 192.0.2.200\n", "");
    let alone = check(&no_address);
    assert_eq!(
        (alone.code, &alone.services[0]["findings"][2]["key"]),
        (0, &json!("spec.loadBalancerIP"))
    );

    let with_pool = |service: &str| check(format!("{service}---\n{POOL}")).code;
    assert_eq!([WEB, &no_address, &WEB.replace(".200", ".99")].map(with_pool), [0, 1, 1]);

    let clash = check(format!("{WEB}---\n{}", WEB.replace("web", "zeb")));
    assert!(
        clash.code == 1 && clash.services[1].to_string().contains("belongs to Service default/web")
    );
}

#[test]
fn a_missing_group_is_a_finding_and_the_service_is_served() {
    let guarded = WEB.replace("spec:", "    penstock.dev/security-groups: office\nspec:");
    let is_closed = |text: &str| {
        let checked = check(text);
        assert_eq!((checked.code, &checked.services[0]["verdict"]), (0, &json!("served")));
        checked.services.to_string().contains("closed to everyone")
    };
    assert!(is_closed(&guarded));
    assert!(is_closed(&format!("{guarded}---\n{}", GROUP.replace("office", "home"))));
    assert!(!is_closed(&format!("{guarded}---\n{GROUP}")));
}

#[test]
fn text_from_a_manifest_stays_text() {
    let hostile = "x\x1b[2J\nFORGED\t\u{9b}\u{202e}";
    let service = |port| json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": hostile, "annotations": {format!("penstock.dev/{hostile}"): "1"}}, "spec": {"type": "LoadBalancer", "ports": [{"port": port}]}});
    let directory = tempfile::tempdir().unwrap();
    fs::write(
        directory.path().join(format!("{hostile}.json")),
        format!("{}{}", service(80), service(0)),
    )
    .unwrap();
    for format in ["text", "json"] {
        let output = Command::new(env!("CARGO_BIN_EXE_penstock"))
            .args(["check", "--output", format])
            .arg(directory.path())
            .env("CLICOLOR_FORCE", "1")
            .output()
            .unwrap();
        for text in [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap()) {
            assert!(text.chars().all(|c| matches!(c, '\n' | ' '..='~')), "{text:?}");
            assert!(text.contains(r"[2J\nFORGED\t") && !text.contains("\nFORGED"), "{text}");
        }
    }
    assert_eq!(check_path(directory.path()).services[0]["name"], hostile);
}

#[test]
fn a_service_past_a_limit_is_refused_and_no_other() {
    let large = |ports: u16, endpoints: u16| {
        let port = |port| json!({"name": format!("p{port}"), "port": port});
        let endpoint = |n: u16| json!({"addresses": [format!("10.1.{}.{}", n >> 8, n & 255)]});
        let ports = Value::from_iter((1..=ports).map(port));
        let service = json!({
            "apiVersion": "v1", "kind": "Service",
            "metadata": {"name": "large", "annotations": {"penstock.dev/addresses": "192.0.2.201,2001:db8::201"}},
            "spec": {"type": "LoadBalancer", "ports": ports},
        });
        let slice = json!({
            "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4",
            "metadata": {"name": "large", "labels": {"kubernetes.io/service-name": "large"}},
            "ports": ports, "endpoints": Value::from_iter((1..=endpoints).map(endpoint)),
        });
        let Checked { code, services, .. } = check(format!("{WEB}---\n{service}\n---\n{slice}\n"));
        assert_eq!(services[1]["verdict"], "served");
        (code, services[0]["findings"].to_string())
    };
    assert_eq!(large(128, 1023).0, 0);
    for (checked, why) in [
        (large(128, 1024), "131200 backends together, over the limit of 131072"),
        (large(16_385, 1), "16385 ports at 2 addresses are over the limit of 32768 frontends"),
    ] {
        assert!(checked.0 == 1 && checked.1.contains(why), "{checked:?}");
    }
}

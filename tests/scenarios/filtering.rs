//! Source ranges, security groups and `internal` hold for every client.

mod paths;

use std::{net::IpAddr, time::Duration};

use lab::{Attach, Lab, Netns, PORT, Service, VIPS, scaled, scenario, traffic::Stream, wait_until};
use serde_json::{Value, json};

const OCI_GROUPS: &str = "oci-network-load-balancer.oraclecloud.com/oci-network-security-groups";
const OCID: &str = "ocid1.networksecuritygroup.oc1.lab.office";

#[scenario(tc)]
fn source_ranges_hold_outside_and_inside(attach: Attach) {
    let lab = Lab::start(attach);
    let [backend, other] = lab.pods([0, 1]);
    let clients = [&lab.client, &lab.neighbour, &backend, &other, &lab.nodes[0], &lab.nodes[1]];
    let cases: [(&[&str], [&[&str]; 2]); 4] = [
        // A list of one family closes the other. Blanks and host bits are allowed.
        (&[" 198.51.100.77/24", "10.244.2.0/24"], [&["client", "pod2"], &[]]),
        (&["2001:db8::10/124", "fd00:1::/64"], [&[], &["pod1", "n1", "n2"]]),
        (
            &["192.0.2.12/32", "::/0"],
            [&["n2"], &["client", "neighbour", "pod1", "pod2", "n1", "n2"]],
        ),
        (&[], [&["client", "neighbour", "pod1", "pod2", "n1", "n2"]; 2]),
    ];
    for (ranges, admitted) in cases {
        lab.apply(&Service::web([&backend]).set("loadBalancerSourceRanges", ranges));
        for (vip, admitted) in VIPS.into_iter().zip(admitted) {
            for client in clients {
                let cell = format!("{} to {vip} under {ranges:?}", client.name);
                let drops = lab.count(["drops", "source_range"]);
                if admitted.contains(&client.name.as_str()) {
                    assert!(
                        client.connect(vip).is_ok() && client.udp(vip).greet().is_ok(),
                        "{cell}"
                    );
                } else {
                    // A host process may be told that its own node dropped the datagram.
                    let _ = client.udp(vip).socket.send_to(b"!intruder", (vip, PORT));
                    assert!(client.is_ignored_by(vip), "{cell}");
                    assert!(lab.count(["drops", "source_range"]) >= drops + 2, "{cell}");
                }
            }
        }
    }
    assert_eq!(backend.heard(), [""; 0]);
    lab.assert_no_drops_but(&["source_range"]);
}

fn group(name: &str, spec: Value) -> String {
    let group = json!({"apiVersion": "penstock.dev/v1alpha1", "kind": "SecurityGroup", "metadata": {"name": name}, "spec": spec});
    format!("---\n{group}\n")
}

/// Checks whether a client gets through by TCP, and by UDP. What does not must be counted.
fn assert_admitted(lab: &Lab, client: &Netns, vip: IpAddr, [tcp, udp]: [bool; 2]) {
    let cell = format!("{} to {vip}", client.name);
    let drops = || lab.count(["drops", "source_range"]);
    assert!(
        if tcp { client.connect(vip).is_ok() } else { client.is_ignored_by(vip) },
        "TCP, {cell}"
    );
    if udp {
        assert!(client.udp(vip).greet().is_ok(), "UDP, {cell}");
    } else {
        let before = drops();
        client.udp(vip).send(b"!intruder");
        wait_until(&format!("the drop of UDP, {cell}"), || drops() > before);
    }
}

#[scenario(native)]
fn security_groups_admit_by_client_protocol_and_port(attach: Attach) {
    let lab = Lab::start(lab::Config { nodes: 2, ..attach.into() });
    let [backend, other] = lab.pods([0, 1]);
    let (outside, beside) =
        (["198.51.100.0/24", "2001:db8:1::/64"], ["192.0.2.50/32", "2001:db8::50/128"]);
    let office = json!({"aliases": [OCID], "rules": [
        {"cidrs": outside, "protocols": ["TCP"], "ports": [PORT]},
        {"cidrs": ["0.0.0.0/0", "::/0"], "ports": ["1-79", 81, lab::TARGET_PORT]},
    ]});
    let sensors = json!({"rules": [{"cidrs": beside, "protocols": ["UDP"], "ports": ["70-90"]}]});
    lab.write("groups.yaml", &(group("office", office) + &group("sensors", sensors)));

    let guarded = Service::web([&backend]).annotate(OCI_GROUPS, &format!("{OCID}, sensors"));
    let narrowed = guarded.clone().set(
        "loadBalancerSourceRanges",
        ["192.0.2.0/24", "2001:db8::/64", "10.0.0.0/8", "fd00::/8"],
    );
    for (service, admitted) in [
        (Service::web([&backend]), [[true; 2]; 3]),
        (guarded, [[true, false], [false, true], [false; 2]]),
        (narrowed, [[false; 2], [false, true], [false; 2]]),
    ] {
        lab.apply(&service);
        for (client, admitted) in [&lab.client, &lab.neighbour, &other].into_iter().zip(admitted) {
            VIPS.into_iter().for_each(|vip| assert_admitted(&lab, client, vip, admitted));
        }
    }
    assert_eq!(backend.heard(), [""; 0]);
    lab.assert_no_drops_but(&["source_range"]);
}

#[scenario(tc)]
fn an_edit_that_is_refused_still_narrows_and_one_past_the_limit_closes(attach: Attach) {
    let lab = Lab::start(lab::Config { nodes: 1, ..attach.into() });
    let (open, agent) = (Service::web(&lab.pods([0])), &lab.nodes[0].agent);
    let refuse = |service: Service, why: &str| {
        lab.write(&service.file(), &service.manifest());
        agent.wait_for("the refusal", |it| it["services"][0]["findings"].to_string().contains(why));
        assert_eq!(agent.status()["services"][0]["serving_last_good"], true);
    };
    lab.apply(&open);
    let narrow = open.clone().set("loadBalancerSourceRanges", ["198.51.100.0/24"]);
    refuse(narrow.ask("method", "random"), "random");
    assert!(lab.client.connect(VIPS[0]).is_ok() && lab.neighbour.is_ignored_by(VIPS[0]));

    let ranges = (0..=16_384).map(|n| format!("11.{}.{}.0/25", n >> 8, n & 255));
    refuse(open.set("loadBalancerSourceRanges", Vec::from_iter(ranges)), "over the limit of 16384");
    assert!(lab.client.is_ignored_by(VIPS[0]));
    assert_eq!(agent.status()["services"][0]["symptom"]["reason"], "ClosedToAll");
    assert!(!agent.log().contains("widens"));
}

#[scenario(tc)]
fn a_public_service_that_is_made_internal_stops_serving(attach: Attach) {
    const SILENCE: Duration = Duration::from_millis(300);
    let lab = Lab::start(lab::Config { nodes: 1, ..attach.into() });
    let ([backend], agent) = (lab.pods([0]), &lab.nodes[0].agent);
    let public = Service::web([&backend]);
    let internal =
        public.clone().annotate("oci-network-load-balancer.oraclecloud.com/internal", "true");
    let connect = |vip| lab.client.enter(|| Stream::open((vip, PORT).into(), 0, SILENCE));
    let open = || {
        lab.apply(&public);
        VIPS.map(|vip| lab::wait_for("the Service to be reachable", || connect(vip).ok()))
    };
    let assert_closed = |when: &str| {
        agent.wait_for("the refusal", |status| status["services"][0]["verdict"] == "refused");
        assert_eq!(agent.status()["services"][0]["serving_last_good"], false);
        assert!(agent.describe().contains("no version of it is served there"));
        // A datagram may wait for its next hop until the Service is open again, so each has a name.
        for vip in VIPS {
            lab.client.udp(vip).send(format!("!{when}").as_bytes());
            assert!(connect(vip).is_err(), "{vip} {when}");
        }
        assert!(!backend.heard().contains(&when.into()), "{when}");
    };

    let established = open();
    lab.write(&internal.file(), &internal.manifest());
    assert_closed("after the edit");
    assert!(agent.log().contains("its public version is withdrawn"));
    for stream in established {
        stream.socket.set_read_timeout(Some(scaled(SILENCE))).unwrap();
        assert!(stream.echo(1).is_err());
    }
    agent.stop();
    agent.start();
    assert_closed("after a restart");

    // The next agent inherits the public version, in its state and in the kernel.
    open();
    agent.stop();
    lab.write(&internal.file(), &internal.manifest());
    assert!(VIPS.into_iter().all(|vip| connect(vip).is_ok()));
    agent.start();
    assert_closed("after an edit while away");
}

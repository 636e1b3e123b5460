//! `loadBalancerSourceRanges` holds for every client.

use lab::{Attach, Lab, Service, VIPS};

in_both_modes!(source_ranges_hold_outside_and_inside);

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
                    let _ = client.udp(vip).socket.send_to(b"!intruder", (vip, lab::PORT));
                    assert!(client.is_ignored_by(vip), "{cell}");
                    assert!(lab.count(["drops", "source_range"]) >= drops + 2, "{cell}");
                }
            }
        }
    }
    assert_eq!(backend.heard(), [""; 0]);
    lab.assert_no_drops_but(&["source_range"]);
}

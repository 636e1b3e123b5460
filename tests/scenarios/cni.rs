//! "It fights the CNI" (loxilb-io/kube-loxilb#158): overlays, firewalls and network policies.

use lab::{Attach, Cni, Config, Lab, Service, VIPS, scenario};

use crate::hairpin::{check, check_source};

/// As kube-proxy has it in iptables mode, and for the host too.
fn drop_invalid(lab: &Lab) {
    let chain = |hook| {
        format!(
            "chain {hook} {{ type filter hook {hook} priority 0; meta l4proto {{ tcp, udp }} ct state invalid drop; }};"
        )
    };
    lab.nodes.iter().for_each(|node| {
        node.nft(&format!("table inet strict {{ {} {} }}\n", chain("forward"), chain("input")))
    });
}

#[scenario(native)]
fn strict_rules_let_the_vip_through_and_not_the_denied_client(attach: Attach) {
    let lab = Lab::start(Config { cni: Cni::Routed, ..attach.into() });
    drop_invalid(&lab);
    let [backend, mate, remote] = lab.pods([1, 1, 2]);
    let clients = [&lab.client, &lab.neighbour, &mate, &remote, &lab.nodes[0]];
    for backend in [&lab.host_network_pod(1), &backend] {
        lab.apply(&Service::web([backend]));
        for vip in VIPS {
            clients
                .iter()
                .chain([&&lab.nodes[1].netns])
                .for_each(|client| check(client, vip, backend));
        }
    }

    for denied in clients {
        let [v4, v6] = denied.addresses;
        lab.nodes[1].nft(&format!(
            "table inet denial {{ chain forward {{ type filter hook forward priority 0; oifname {0} ip saddr {v4} drop; oifname {0} ip6 saddr {v6} drop; }}; }}\n",
            backend.name
        ));
        for service in [
            Service::web([&backend]),
            Service::web([&backend]).ask("preserve-source", "true").ask("method", "round-robin"),
        ] {
            lab.apply(&service);
            for vip in VIPS {
                denied.udp(vip).send(b"!denied");
                denied.udp(vip).send(&[b'!'; 3_000]);
                for client in clients {
                    assert!(
                        if client.name == denied.name {
                            client.is_ignored_by(vip)
                        } else {
                            client.connect(vip).is_ok()
                        },
                        "{} with {} denied",
                        client.name,
                        denied.name
                    );
                }
            }
        }
        lab.nodes[1].nft("delete table inet denial\n");
    }
    assert_eq!(backend.heard(), [""; 0]);
}

#[scenario(tc)]
fn every_cell_works_over_vxlan(attach: Attach) {
    let lab = Lab::wire(attach);
    for (node, n) in lab.nodes.iter().zip(1..) {
        node.ip(&format!(
            "link add overlay type vxlan id 1 dstport 4789 local 192.0.2.1{n} dev eth0\nlink set overlay up
             addr add 10.244.0.{n}/24 dev overlay\naddr add fd00::{n}/64 dev overlay"
        ));
        for other in (1..=3).filter(|&other| other != n) {
            node.run(&format!(
                "bridge fdb append 00:00:00:00:00:00 dev overlay dst 192.0.2.1{other}"
            ));
            node.ip(&format!("route replace 10.244.{other}.0/24 via 10.244.0.{other}\nroute replace fd00:{other}::/64 via fd00::{other}"));
        }
    }
    drop_invalid(&lab);
    lab.declare_nodes(&lab.nodes);
    lab.start_agents();
    let ([backend, mate, remote], on_host) = (lab.pods([1, 1, 2]), lab.host_network_pod(1));
    for pod in [&backend, &mate, &remote] {
        pod.ip("link set eth0 mtu 1450");
    }
    for backend in [&backend, &on_host] {
        lab.apply(&Service::web([backend]));
        for vip in VIPS {
            for client in [&lab.client, &mate, &lab.nodes[0], &lab.nodes[1]] {
                check(client, vip, backend);
            }
            // Beyond the overlay, the CNI masquerades a pod.
            let source = if backend.name == on_host.name { &lab.nodes[2] } else { &remote.netns };
            check_source(&remote, vip, backend, source.address_like(vip));
        }
    }
    lab.assert_no_drops_but(&[]);
}

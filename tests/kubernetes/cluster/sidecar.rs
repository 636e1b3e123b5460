//! The chart's BIRD, in the agent's pod.

use lab::{
    ROUTED_VIPS,
    bgp::Router,
    kubernetes::{BIRD_IMAGE, Cluster, Server, Shape},
};
use serde_json::json;

use super::chart::LAB_ROUTERS;

#[test]
#[ignore = "--full"]
fn it_exports_routed_vips_with_bfd() {
    let cluster =
        Cluster::start(Shape { nodes: 1, kube_proxy: None, has_bird: true, ..Shape::default() });
    let router = Router::start(&cluster.lab, |_| true);
    let image = format!("bgp.sidecar.image={BIRD_IMAGE}");
    cluster.install(&["bgp.sidecar.enabled=true,bgp.sidecar.program=/bird", &image, LAB_ROUTERS]);

    let namespace = cluster.namespace();
    namespace.pool("far", json!({"addresses": ROUTED_VIPS.map(|vip| format!("{vip}-{vip}"))}));
    let pods = namespace.run([Server::on(0).unprobed()]);
    let vips = namespace.expose(&pods, json!({"penstock.dev/pool": "far"}), json!({}));
    assert_eq!(vips, ROUTED_VIPS);
    router.wait_for_next_hops(&["n1"]);
    router.wait_for_bfd(&cluster.lab.nodes[0]);
    for vip in vips {
        cluster.lab.client.connect(vip).unwrap();
    }
}

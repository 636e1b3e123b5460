//! How long it takes from `kubectl apply` of a Service to its first working connection.

use std::{
    thread,
    time::{Duration, Instant},
};

use lab::{
    PATIENCE, PORT, TARGET_PORT, items,
    kubernetes::{Cluster, Server, Shape},
    traffic::Stream,
};
use serde_json::json;

const SERVICES: usize = 50;
/// A lost SYN is sent again only after a second, so the client gives up early and starts anew.
const ATTEMPT: Duration = Duration::from_millis(10);
const POLL: Duration = Duration::from_millis(5);

pub fn run() {
    let cluster = Cluster::with_penstock(Shape::default());
    let namespace = cluster.namespace();
    namespace.pool("wide", json!({"addresses": ["192.0.2.128/26"]}));
    namespace.run([0, 1, 2].map(Server::on));

    let measure = |number: usize| {
        let name = format!("web-{number}");
        let start = Instant::now();
        let until = |happened: &mut dyn FnMut() -> bool| {
            while !happened() {
                assert!(start.elapsed() < PATIENCE, "{name} does not work");
                thread::sleep(POLL);
            }
            start.elapsed()
        };
        cluster.apply(json!({
            "apiVersion": "v1", "kind": "Service",
            "metadata": {"name": name, "namespace": namespace.name},
            "spec": {"type": "LoadBalancer", "selector": {"app": "web"}, "ports": [{"port": PORT, "targetPort": TARGET_PORT}]},
        }));
        let applied = start.elapsed();
        let addressed = until(&mut || {
            let service = namespace.get(&format!("services/{name}"));
            items(&service["status"]["loadBalancer"]["ingress"]).next().is_some()
        });
        let to = (namespace.addresses(&name)[0], PORT).into();
        let connected =
            until(&mut || cluster.lab.client.enter(|| Stream::open(to, 0, ATTEMPT)).is_ok());
        [applied, addressed, connected]
    };
    let rounds: Vec<_> = (0..SERVICES).map(measure).collect();

    println!("\nMilliseconds from the start of `kubectl apply`, over {SERVICES} Services\n");
    println!("{:32} {:>8} {:>8}", "Until", "Median", "Worst");
    let steps = ["kubectl returns", "the status has an address", "a pod has answered the client"];
    for (index, step) in steps.into_iter().enumerate() {
        let mut times: Vec<_> = rounds.iter().map(|round| round[index].as_millis()).collect();
        times.sort_unstable();
        println!("{step:32} {:8} {:8}", times[SERVICES / 2], times[SERVICES - 1]);
    }
}

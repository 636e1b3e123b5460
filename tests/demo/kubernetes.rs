//! `cargo xtask demo --kubernetes`: from a bare cluster to a cloud's manifest at work.

use std::net::IpAddr;

use lab::{
    VIPS,
    kubernetes::{Cluster, DEPLOY, Server, Shape, program},
    wait_until,
};

use serde_json::json;

use crate::{CONNECTIONS, bar, tally};

const POOL: &str = "\
apiVersion: penstock.dev/v1alpha1
kind: AddressPool
metadata:
  name: public
spec:
  addresses: [192.0.2.200-192.0.2.220]";

const SERVICE: &str = "\
apiVersion: v1
kind: Service
metadata:
  name: web
  annotations:
    oci.oraclecloud.com/load-balancer-type: nlb
    oci-network-load-balancer.oraclecloud.com/backend-policy: FIVE_TUPLE
spec:
  type: LoadBalancer
  selector: {app: web}
  ports:
    - {port: 80, targetPort: 8080}";

const DEPLOYMENTS: &str = "/apis/apps/v1/namespaces/default/deployments";
const PODS: usize = 3;
const VIP: IpAddr = VIPS[0];

pub fn show() -> Cluster {
    println!("Starting Kubernetes on three nodes, in network namespaces...");
    let cluster = Cluster::start(Shape::default());
    let kubectl = |line: &str| {
        println!("   $ kubectl {line}");
        print_indented(&cluster.kubectl(&line.split(' ').collect::<Vec<_>>()));
    };
    let apply = |manifest: &str| {
        print_indented(&format!("$ kubectl apply -f - <<EOF\n{manifest}\nEOF"));
        print_indented(&cluster.try_apply(manifest).unwrap());
    };
    kubectl("get nodes");

    let system = cluster.shape.system;
    println!("\n1. Install Penstock");
    println!("   $ helm install penstock deploy/chart --namespace {system} --create-namespace");
    let chart = format!("{DEPLOY}/chart");
    print_indented(&cluster.helm(&[
        "install",
        "penstock",
        &chart,
        "--create-namespace",
        "--hide-notes",
    ]));
    cluster.wait_for_penstock();
    kubectl(&format!("get pods --namespace {system}"));

    println!("\n2. Give it addresses");
    apply(POOL);

    println!("\n3. Start {PODS} pods, and apply a Service that was written for Oracle's cloud");
    cluster.create(DEPLOYMENTS, Server::anywhere().workload(json!({"replicas": PODS})));
    cluster.wait_for_rollout(&format!("{DEPLOYMENTS}/web"));
    apply(SERVICE);
    wait_until("every node to serve it", || {
        cluster.agents().all(|agent| agent.in_rotation(VIP) == PODS)
    });
    kubectl("get services web");
    kubectl("get addresspools");

    println!(
        "\n4. {CONNECTIONS} connections from the client, {}, to {VIP}:80",
        cluster.lab.client.address_like(VIP)
    );
    let answers = cluster
        .lab
        .client
        .connect_many(VIP, CONNECTIONS, |stream| (stream.greeting.pod, stream.greeting.saw.ip()));
    for ((pod, saw), count) in tally(answers.into_iter()) {
        println!("   {pod} saw {saw}  {}", bar(count));
    }

    println!("\n5. Ask an agent what it does");
    kubectl(&format!("exec --namespace {system} daemonset/penstock-agent -- /penstock status"));
    cluster
}

/// What to try in a cluster that is kept.
pub fn hints(cluster: &Cluster) -> String {
    format!(
        "    export PATH={}:$PATH KUBECONFIG={}
    ip netns exec client curl -s {VIP}
    ip netns exec client kubectl describe service web
    ip netns exec client kubectl scale deployment web --replicas=5",
        program("kubectl").parent().unwrap().display(),
        cluster.kubeconfig().display(),
    )
}

fn print_indented(text: &str) {
    text.lines().for_each(|line| println!("   {line}"));
}

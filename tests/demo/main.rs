//! `cargo xtask demo`: three nodes at work on the manifests in `examples/`.

mod keep;
mod kubernetes;

use std::{collections::BTreeMap, fs, net::IpAddr};

use clap::Parser;
use lab::{Attach, Lab, Pod, VIPS, wait_until};

const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples");
const VIP: IpAddr = VIPS[0];
const CONNECTIONS: usize = 1000;

#[derive(Parser)]
struct Flags {
    /// In a real Kubernetes cluster, with Helm
    #[arg(long)]
    kubernetes: bool,
    /// Leave the lab up to play with
    #[arg(long)]
    keep: bool,
    /// Take down a lab that was left up
    #[arg(long)]
    down: bool,
    /// Tells a lab that is kept from others, so that the tests do not take down a user's
    #[arg(long, hide = true, default_value = "demo")]
    name: String,
    /// Be the process that keeps the lab of this name up
    #[arg(long, hide = true)]
    hold: Option<String>,
}

fn main() {
    lab::use_default_tables();
    match Flags::parse() {
        Flags { down: true, name, .. } => keep::take_down(&name),
        Flags { keep: true, kubernetes, name, .. } => keep::start_holder(&name, kubernetes),
        Flags { hold: Some(_), kubernetes: true, .. } => {
            keep::hold(kubernetes::show, kubernetes::hints)
        }
        Flags { hold: Some(_), .. } => keep::hold(show, hints),
        Flags { kubernetes, .. } => {
            if kubernetes {
                drop(kubernetes::show())
            } else {
                drop(show())
            }
            println!("\nThe lab is gone. With `--keep`, it stays up to play with.");
        }
    }
}

fn show() -> Lab {
    println!("Making a client, a router, three nodes and four pods, in network namespaces...");
    let lab = Lab::wire(Attach::Native);
    let pods = lab.pods([0, 1, 2, 2]);
    for example in
        fs::read_dir(EXAMPLES).unwrap().map(Result::unwrap).filter(|entry| entry.path().is_file())
    {
        lab.write(
            &example.file_name().to_string_lossy(),
            &fs::read_to_string(example.path()).unwrap(),
        );
    }
    println!("Starting an agent on each node, with native XDP and the manifests in examples/...");
    lab.start_agents();
    println!("{} answers for {VIP}.", lab.owner(VIP).name());

    println!("\n1. {CONNECTIONS} connections from the client to {VIP}:80");
    let greetings = lab.client.connect_many(VIP, CONNECTIONS, |stream| stream.greeting);
    print_spread(&pods, &tally(greetings.iter().map(|greeting| greeting.pod.clone())));

    println!("\n2. The client is {}. The pods saw:", lab.client.address_like(VIP));
    for (address, count) in tally(greetings.iter().map(|greeting| greeting.saw.ip())) {
        println!("   {address}, {count} times");
    }

    let [.., client, mate] = &pods;
    println!(
        "\n3. Hairpin: {} ({}, on {}) calls {VIP}:80 itself",
        client.name,
        client.address_like(VIP),
        client.node
    );
    let greetings = client.connect_many(VIP, 100, |stream| stream.greeting);
    for (pod, how) in
        [(mate, "on the same node"), (client, "the caller itself"), (&pods[0], "on another node")]
    {
        let greeting = greetings
            .iter()
            .find(|greeting| greeting.pod == pod.name)
            .expect("100 calls reach every pod");
        println!("   {}, {how}, answered and saw {}", pod.name, greeting.saw.ip());
    }

    let failing = &pods[1];
    println!("\n4. {} stops answering, though its endpoint stays Ready", failing.name);
    failing.block("meta l4proto tcp");
    let all_agree = |in_rotation: bool| {
        lab.agents().all(|agent| agent.backend(VIP, failing)["in_rotation"] == in_rotation)
    };
    wait_until("the pod to leave the rotation", || all_agree(false));
    for line in lab.nodes[1].agent.log().lines().filter_map(|line| line.split_once("WARN ")) {
        println!("   {} logs: {}", failing.node, line.1);
    }
    println!("   Every node has taken it out. {CONNECTIONS} more connections, none failing:");
    print_spread(&pods, &lab.client.spread(VIP, CONNECTIONS));
    failing.unblock();
    lab
}

/// What to try in a lab that is kept.
fn hints(lab: &Lab) -> String {
    let n1 = &lab.nodes[0].agent;
    format!(
        "    ip netns list
    ip netns exec client curl -s 192.0.2.200
    ip netns exec pod3 curl -s 192.0.2.200
    ip netns exec n1 curl -s 127.0.0.1:7682/metrics
    {} status --state-dir {}
    $EDITOR {}/web.yaml    # each node has its own copy",
        lab::binary().display(),
        n1.path("state").display(),
        n1.path("manifests").display(),
    )
}

fn tally<T: Ord>(items: impl Iterator<Item = T>) -> BTreeMap<T, usize> {
    let mut counts = BTreeMap::new();
    items.for_each(|item| *counts.entry(item).or_default() += 1);
    counts
}

fn print_spread(pods: &[Pod], spread: &BTreeMap<String, usize>) {
    for pod in pods {
        let count = spread.get(&pod.name).copied().unwrap_or(0);
        println!("   {} on {}  {}", pod.name, pod.node, bar(count));
    }
}

fn bar(count: usize) -> String {
    format!("{count:4}  {}", "█".repeat(count * 100 / CONNECTIONS))
}

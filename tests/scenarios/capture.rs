//! `penstock capture`, as tshark reads it.

use std::{
    io::{BufRead, BufReader},
    process::{Child, Command, Stdio},
};

use aya::maps::{Array, Map, MapData};
use lab::{Attach, Config, Lab, Node, ROUTED_VIPS, Service, scenario, wait_until};
use lb_common::maps::capture::Filter;
use serde_json::{Value, json};

/// Returns once the programs hand packets up.
fn capture(node: &Node, flags: &[&str]) -> Child {
    let mut command = node.agent.command(&[&["capture"], flags].concat());
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut line = String::new();
    BufReader::new(child.stderr.as_mut().unwrap()).read_line(&mut line).unwrap();
    assert!(line.contains("capturing"), "{line}");
    child
}

fn tshark(file: &str, input: impl Into<Stdio>) -> Vec<String> {
    let mut tshark = Command::new("tshark");
    tshark.args(["-n", "-r", file, "-T", "fields", "-E", "separator=/s"]).stdin(input);
    for field in
        ["frame.interface_name", "ip.src", "ip.dst", "udp.dstport", "frame.len", "frame.comment"]
    {
        tshark.args(["-E", "occurrence=f", "-e", field]);
    }
    let output = tshark.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().lines().map(Into::into).collect()
}

fn is_capturing(node: &Node) -> bool {
    let map = Map::from_map_data(MapData::from_pin(node.pin("tap")).unwrap()).unwrap();
    let filter = Array::<_, [u8; size_of::<Filter>()]>::try_from(map).unwrap().get(&0, 0).unwrap();
    bytemuck::pod_read_unaligned::<Filter>(&filter).until.0 != 0
}

#[scenario(both)]
fn packets_are_shown_before_and_after_with_their_verdicts(attach: Attach) {
    let lab = Lab::start(Config { nodes: 2, ..attach.into() });
    let ([entry, backend_node], vip) = ([&lab.nodes[0], &lab.nodes[1]], ROUTED_VIPS[0]);
    lab.apply(
        &Service::web(&lab.pods([1]))
            .at("web", ROUTED_VIPS)
            .ask("source-ranges", "198.51.100.0/24"),
    );
    lab.route_vips_to(0);
    let file = entry.agent.path("entry.pcapng").display().to_string();
    let mut to_a_file = capture(entry, &["--write", &file, "--protocol=udp", "--count=3"]);
    let mut to_a_pipe = capture(
        backend_node,
        &["--write=-", "--host=203.0.113.1", "--port=80", "--protocol=udp", "--count=2"],
    );
    assert!(!entry.agent.penstock(&["capture"]).status.success(), "one at a time");

    lab.client.connect(vip).unwrap();
    lab.client.udp_to((entry.addresses[0], 9).into()).send(b"not ours");
    lab.client.udp(vip).exchange(&[b'='; 458]).unwrap();
    lab.client.udp_to((vip, 81).into()).connected().exchange(b"?").unwrap_err();
    lab.router.udp(vip).send(b"?");

    let hook = if attach == Attach::Native { "eth0 xdp" } else { "eth0 ingress" };
    assert_eq!(
        tshark("-", to_a_pipe.stdout.take().unwrap())
            .iter()
            .map(|line| {
                let words = Vec::from_iter(line.split(' '));
                [&words[..4], &words[5..]].concat().join(" ")
            })
            .collect::<Vec<_>>(),
        [
            format!("{hook} 192.0.2.11 192.0.2.12 560 before; translated"),
            format!("{hook} 198.51.100.10 10.244.2.11 500 after; translated"),
            "eth0 egress 10.244.2.11 198.51.100.10 500 before; translated".into(),
            "eth0 egress 203.0.113.1 198.51.100.10 500 after; translated".into(),
        ]
    );
    assert!(to_a_file.wait().unwrap().success() && to_a_pipe.wait().unwrap().success());
    let lines = tshark(&file, Stdio::null());
    let expected = [
        ("198.51.100.10 203.0.113.1 80 500", "before; tunnelled"),
        ("192.0.2.11 192.0.2.12 7680 560", "after; tunnelled"),
        ("198.51.100.10 203.0.113.1 81", "before; refused: closed_port"),
        ("203.0.113.1 198.51.100.10", "after; refused: closed_port"),
        ("192.0.2.1 203.0.113.1 80", "before; dropped: source_range"),
    ];
    let fits = |(line, (start, end)): (&String, (&str, &str))| {
        line.starts_with(&format!("{hook} {start}")) && line.ends_with(end)
    };
    assert!(lines.len() == expected.len() && lines.iter().zip(expected).all(fits), "{lines:#?}");
    assert!(!is_capturing(entry) && !is_capturing(backend_node));

    let mut drops = capture(entry, &["--drops", "--host=203.0.113.1", "--output=json"]);
    lab.client.udp(vip).greet().unwrap();
    lab.router.udp(vip).send(b"?");
    let line = BufReader::new(drops.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
    let sighting: Value = serde_json::from_str(&line).unwrap();
    assert_eq!([&sighting["reason"], &sighting["after"]], [&json!("source_range"), &Value::Null]);
    drops.kill().and_then(|()| drops.wait()).unwrap();
    assert!(is_capturing(entry));
    wait_until("the programs to stop for a reader that was killed", || !is_capturing(entry));
}

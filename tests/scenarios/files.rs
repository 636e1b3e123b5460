//! The agent follows its files, and a bad one takes nothing down.

use std::{
    fs::{self, File},
    io::Write,
    os::unix::fs::symlink,
    time::{Duration, Instant},
};

use lab::{Attach, Config, Lab, Pod, Service, VIPS, scenario, wait_until};

fn lone_node(attach: Attach, flags: &[&'static str]) -> (Lab, [Pod; 2]) {
    let lab = Lab::start(Config { nodes: 1, flags: flags.into(), ..attach.into() });
    let pods = lab.pods([0, 0]);
    (lab, pods)
}

fn is_served_by(lab: &Lab, pod: &Pod) -> bool {
    lab.client.connect(VIPS[0]).is_ok_and(|stream| stream.greeting.pod == pod.name)
}

#[scenario(tc)]
fn an_edit_applies_within_a_second_however_it_is_saved(attach: Attach) {
    let (lab, [a, b]) = lone_node(attach, &[]);
    let dir = lab.nodes[0].agent.path("manifests");
    lab.apply(&Service::web([&b]));
    let (file, text) = (dir.join("web.yaml"), |pod| Service::web([pod]).manifest());

    // As the kubelet updates a ConfigMap: a new hidden directory, and a link swapped to it.
    let config_map = |version: &str, text: String| {
        fs::create_dir(dir.join(version)).unwrap();
        fs::write(dir.join(version).join("web.yaml"), text).unwrap();
        symlink(version, dir.join("..new"))
            .and_then(|()| fs::rename(dir.join("..new"), dir.join("..data")))
            .unwrap();
    };
    let edits: [(&Pod, &dyn Fn(String)); 4] = [
        (&a, &|text| fs::write(&file, text).unwrap()),
        (&b, &|text| lab.write("web.yaml", &text)),
        (&a, &|text| {
            config_map("..v1", text);
            symlink("..data/web.yaml", dir.join(".link"))
                .and_then(|()| fs::rename(dir.join(".link"), &file))
                .unwrap();
        }),
        (&b, &|text| config_map("..v2", text)),
    ];
    for (index, (pod, save)) in edits.into_iter().enumerate() {
        let edited = Instant::now();
        save(text(pod));
        wait_until("the edit to apply", || is_served_by(&lab, pod));
        assert!(
            edited.elapsed() < lab::scaled(Duration::from_secs(1)),
            "edit {index} took {:?}",
            edited.elapsed()
        );
    }
    assert_eq!(lab.nodes[0].agent.status()["problems"], serde_json::json!([]));

    fs::remove_file(&file).unwrap();
    lab.nodes[0].agent.wait_for("no Service", |status| status["services"] == serde_json::json!([]));
    assert!(lab.client.is_ignored_by(VIPS[0]));
    assert!(!lab.nodes[0].run("ip route").contains(&VIPS[0].to_string()));
}

#[scenario(tc)]
fn the_last_good_version_keeps_serving_and_status_says_so(attach: Attach) {
    let (lab, [a, b]) = lone_node(attach, &[]);
    let (agent, good) = (&lab.nodes[0].agent, Service::web([&a]));
    let refused = good.clone().annotate("loadbalancer.openstack.org/x-forwarded-for", "maybe");
    let whole = good.manifest();
    for (text, said) in [
        (&whole[..whole.len() / 2], "web.yaml is not valid YAML"),
        ("", "web.yaml is empty"),
        (
            &whole.replacen("\"port\": 80", "\"port\": 80000", 1),
            "web.yaml: Service default/web: spec.ports[0].port: 80000",
        ),
        (&refused.manifest(), "refused loadbalancer.openstack.org/x-forwarded-for"),
    ] {
        lab.apply(&good);
        wait_until("all to be well", || !agent.describe().contains("last good version"));
        agent.write("web.yaml", text);
        wait_until(said, || agent.describe().contains(said));
        assert!(agent.describe().contains("last good version") && is_served_by(&lab, &a), "{said}");
    }

    // The refused Service still follows its endpoints, across a restart too.
    agent.stop();
    agent.write("web.yaml", &refused.with([&b]).manifest());
    agent.start();
    assert!(is_served_by(&lab, &b));
    assert_eq!(agent.status()["services"][0]["serving_last_good"], true);
}

#[scenario(tc)]
fn a_file_is_not_read_while_its_writer_has_it_open(attach: Attach) {
    let (lab, [a, b]) = lone_node(attach, &[]);
    let agent = &lab.nodes[0].agent;
    lab.apply(&Service::web([&a]));
    let text = Service::web([&b]).manifest();
    // Up to here it is valid, and has no backends.
    let (start, rest) = text.split_at(text.find("\n---").unwrap());

    let mut file = File::create(agent.path("manifests").join("web.yaml")).unwrap();
    file.write_all(start.as_bytes()).unwrap();
    wait_until("the agent to notice", || agent.describe().contains("is being written"));
    assert!(is_served_by(&lab, &a));
    file.write_all(rest.as_bytes()).unwrap();
    drop(file);
    wait_until("the edit to apply", || is_served_by(&lab, &b));
}

#[scenario(tc)]
fn losing_the_node_objects_or_the_directory_changes_nothing(attach: Attach) {
    let lab = Lab::start(Config { nodes: 2, ..attach.into() });
    lab.apply(&Service::web(&lab.pods([0, 1])));
    let [first, second] = [0, 1].map(|node| &lab.nodes[node].agent);
    fs::remove_file(first.path("manifests").join("nodes.json")).unwrap();
    wait_until("a complaint", || first.describe().contains("the Node objects are gone"));

    second.stop();
    fs::remove_dir_all(second.path("manifests")).unwrap();
    second.start();
    assert!(second.describe().contains("still in use"));
    lab.settle();
    assert_eq!(lab.client.spread(VIPS[0], 60).len(), 2);
}

//! Sharing hooks with other people's programs, and getting ours back when they are removed.

use std::{
    fs,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use aya::programs::TcAttachType::{Egress, Ingress};
use lab::{
    Agent, Attach, Config, Lab, Pod, Service, VIPS,
    foreign::{Foreign, tc_has_links},
    items, programs, scaled, scenario, wait_until,
};

use crate::backend_changes::Flows;

/// One node, whose agent has yet to start, with a backend and a pod to be a client.
fn wire(attach: Attach) -> (Lab, [Pod; 2]) {
    let lab = Lab::wire(Config { nodes: 1, ..attach.into() });
    let pods = lab.pods([0, 0]);
    (lab, pods)
}

fn serve(lab: &Lab, backend: &Pod) {
    lab.start_agents();
    lab.apply(&Service::web([backend]));
}

fn problems(agent: &Agent) -> String {
    items(&agent.status()["problems"]).map(ToString::to_string).collect()
}

fn wait_for_log(agent: &Agent, text: &str, times: usize) {
    wait_until(&format!("the log to say {text:?}"), || agent.log().matches(text).count() >= times);
}

#[track_caller]
fn assert_all_see(programs: &[Foreign], traffic: impl FnOnce()) {
    let before: Vec<_> = programs.iter().map(Foreign::packets_seen).collect();
    traffic();
    for (index, (program, before)) in programs.iter().zip(before).enumerate() {
        assert!(program.packets_seen() > before, "program {index} saw nothing");
    }
}

#[scenario(native)]
fn programs_that_end_the_chain_run_behind_ours(attach: Attach) {
    let (lab, [backend, client]) = wire(attach);
    let node = &lab.nodes[0];
    let hooks = ["eth0", &client.name].map(|device| [(device, Ingress), (device, Egress)]).concat();
    let enders = || -> Vec<_> {
        hooks.iter().map(|&(device, direction)| Foreign::ender(node, device, direction)).collect()
    };
    let traffic =
        || [&lab.client, &client].iter().for_each(|from| Flows::open(from, VIPS, 2).check());

    let before_us = enders();
    serve(&lab, &backend);
    assert_all_see(&before_us, traffic);

    let after_us = enders();
    wait_for_log(&node.agent, "moved ahead of", hooks.len());
    assert_all_see(&after_us, traffic);
    assert_eq!(problems(&node.agent), "");

    node.agent.stop();
    assert!(node.agent.penstock(&["cleanup"]).status.success());
    assert_eq!(programs::attached_to(node, "eth0"), 4);
}

#[test]
fn moving_to_the_front_loses_no_packet() {
    let (lab, [backend, _]) = wire(Attach::Tc);
    let node = &lab.nodes[0];
    serve(&lab, &backend);
    let has_moved = AtomicBool::new(false);
    let flows = VIPS.map(|vip| lab.client.udp(vip));
    thread::scope(|scope| {
        for flow in &flows {
            scope.spawn(|| {
                let deadline = Instant::now() + scaled(lab::PATIENCE);
                while !has_moved.load(Ordering::Relaxed) && Instant::now() < deadline {
                    flow.greet().unwrap();
                }
            });
        }
        let _watchers =
            [Ingress, Egress].map(|direction| Foreign::watcher(node, "eth0", direction));
        wait_for_log(&node.agent, "moved ahead of", 2);
        has_moved.store(true, Ordering::Relaxed);
    });
    assert_eq!(programs::attached_to(node, "eth0"), 2);
}

#[test]
fn a_program_that_insists_on_the_first_place_gets_it_and_is_named() {
    let (lab, [backend, _]) = wire(Attach::Tc);
    let (node, agent) = (&lab.nodes[0], &lab.nodes[0].agent);
    serve(&lab, &backend);
    for round in 1..=3 {
        let _rival = Foreign::ender(node, "eth0", Ingress);
        wait_for_log(agent, "moved ahead of", round);
    }

    let rival = Foreign::ender(node, "eth0", Ingress);
    wait_until("the conflict to be named", || {
        ["ingress of eth0", "foreign_ender"].iter().all(|part| problems(agent).contains(part))
    });
    assert_eq!(agent.log().matches("moved ahead of").count(), 3);

    drop(rival);
    wait_until("the conflict to end", || problems(agent).is_empty());
    Flows::open(&lab.client, VIPS, 2).check();
}

/// Before Linux 6.6, ours can neither share that priority nor get ahead of it.
#[test]
fn a_filter_of_another_kind_keeps_the_first_priority() {
    let (lab, [backend, _]) = wire(Attach::Tc);
    let node = &lab.nodes[0];
    node.run("tc qdisc add dev eth0 clsact");
    node.run("tc filter add dev eth0 ingress priority 1 protocol ip u32 match ip dport 22 0xffff classid 1:1");
    let filters = || node.run("tc filter show dev eth0 ingress");
    let before = filters();

    serve(&lab, &backend);
    Flows::open(&lab.client, VIPS, 2).check();
    if !tc_has_links() {
        wait_until("the filter to be named", || problems(&node.agent).contains("u32 (priority 1)"));
    }

    node.agent.stop();
    assert!(node.agent.penstock(&["cleanup"]).status.success());
    assert_eq!(filters(), before);
}

#[test]
fn an_ingress_qdisc_stays_and_is_named_where_it_is_in_the_way() {
    let (lab, [backend, client]) = wire(Attach::Tc);
    let node = &lab.nodes[0];
    node.run(&format!("tc qdisc add dev {} ingress", client.name));
    serve(&lab, &backend);
    if tc_has_links() {
        Flows::open(&client, VIPS, 2).check();
    } else {
        assert!(problems(&node.agent).contains("it has an `ingress` qdisc"));
        assert_eq!(programs::attached_to(node, &client.name), 0);
    }
    assert!(node.run(&format!("tc qdisc show dev {}", client.name)).contains("qdisc ingress"));
}

#[test]
fn an_xdp_program_runs_ahead_of_tc_whichever_comes_first() {
    // The veth is fit for XDP, but the agent is not told so.
    let (lab, [backend, _]) = wire(Attach::Native);
    let node = &lab.nodes[0];
    let traffic = || Flows::open(&lab.client, VIPS, 2).check();
    let before_us = [Foreign::xdp(node, "eth0").unwrap()];

    let refused = node.agent.penstock(&["agent", "--attach=native"]);
    let said = String::from_utf8_lossy(&refused.stderr);
    assert!(
        !refused.status.success()
            && said.lines().last().unwrap().contains("another XDP program is attached"),
        "{said}"
    );

    node.agent.set_flags(&[]);
    serve(&lab, &backend);
    assert_all_see(&before_us, traffic);
    drop(before_us);
    assert_all_see(&[Foreign::xdp(node, "eth0").unwrap()], traffic);
}

#[test]
fn an_xdp_program_that_takes_our_place_keeps_it_and_is_reported() {
    let (lab, [backend, _]) = wire(Attach::Native);
    let (node, agent) = (&lab.nodes[0], &lab.nodes[0].agent);
    serve(&lab, &backend);
    let flows = Flows::open(&lab.client, VIPS, 2);
    assert!(Foreign::xdp(node, "eth0").is_err(), "a device takes only one");

    let pin = agent.path("pins").join(format!("links/{}-xdp", node.device("eth0").0));
    // The agent may be quicker, and return first.
    let usurper = [lab::wait_for("the hook to be free", || {
        node.run(&format!("bpftool link detach pinned {}", pin.display()));
        Foreign::xdp(node, "eth0").ok()
    })];
    wait_until("the conflict to be named", || problems(agent).contains("another XDP program"));
    assert_all_see(&usurper, || flows.check());

    drop(usurper);
    agent.wait_for("native XDP again", |status| status["interfaces"][0]["mode"] == "native");
    flows.check();
    assert_eq!(problems(agent), "");
}

#[scenario(native)]
fn removed_hooks_return(attach: Attach) {
    let (lab, [backend, client]) = wire(attach);
    let (node, agent) = (&lab.nodes[0], &lab.nodes[0].agent);
    serve(&lab, &backend);
    let flows = [&lab.client, &client].map(|from| Flows::open(from, VIPS, 2));

    let survives = |device: &str, removal: &dyn Fn()| {
        let repairs = || agent.log().matches(&format!("{device}: someone has removed")).count();
        let (before, removed) = (repairs(), Instant::now());
        removal();
        wait_until("the agent to notice", || repairs() > before);
        // It answers between passes, so this comes after the one that repairs.
        assert_eq!(problems(agent), "");
        assert!(removed.elapsed() < scaled(Duration::from_secs(10)));
        assert_eq!(programs::attached_to(node, device), 2);
        flows.iter().for_each(Flows::check);
    };
    let run = |line: String| drop(node.run(&line));
    let link_survives = |device: &str, hook: &str| {
        let pin = agent.path("pins").join(format!("links/{}-{hook}", node.device(device).0));
        survives(device, &|| run(format!("bpftool link detach pinned {}", pin.display())));
        survives(device, &|| fs::remove_file(&pin).unwrap());
    };

    let hooks = if attach == Attach::Native {
        link_survives("eth0", "xdp");
        assert!(node.run("ip link show eth0").contains("prog/xdp"));
        [("eth0", "egress"), (&*client.name, "ingress")]
    } else {
        [("eth0", "ingress"), (&*client.name, "egress")]
    };
    for (device, hook) in hooks {
        if tc_has_links() {
            link_survives(device, hook);
        } else {
            survives(device, &|| run(format!("tc filter del dev {device} {hook}")));
            survives(device, &|| run(format!("tc qdisc del dev {device} clsact")));
        }
    }
}

//! What the core makes of writes that fail.

use std::time::Duration;

use insta::assert_snapshot;

use super::{PODS, VIP, lab::Lab, objects::Service};
use crate::{
    agent::core::Event,
    model::{Name, Problem, Snapshot},
    plan::{Changes, Observed, Usage},
};

fn retries_within(lab: &mut Lab, seconds: u64) -> usize {
    lab.node(1).changes.clear();
    lab.pass(Duration::from_secs(seconds));
    lab.node(1).changes.iter().filter(|changes| changes.retry).count()
}

#[test]
fn a_service_that_the_kernel_refuses_gets_no_vip_and_is_tried_again() {
    let mut lab = Lab::new(1);
    lab.node(1).kernel.refuses.insert(Name::new("default", "web"));
    lab.apply(Service::new("web", VIP, &PODS[..1]));
    assert_snapshot!(lab.node(1).describe(), @r"
    Service default/web: Served
      warning: it is not up to date in the kernel: no memory
      symptom: TablesFull
      192.0.2.200:80/TCP
        10.244.1.2:8080 on n1: Healthy
    ");
    lab.node(1).kernel.refuses.clear();
    assert_eq!((retries_within(&mut lab, 2), lab.claimants(VIP)), (1, "n1".into()));
    assert_eq!(retries_within(&mut lab, 20), 0);
}

#[test]
fn a_new_service_waits_for_the_maps_to_grow() {
    let mut lab = Lab::new(1);
    lab.node(1).kernel.is_full = true;
    lab.apply(Service::new("web", VIP, &PODS[..1]));
    assert_snapshot!(lab.node(1).describe(), @r"
    Service default/web: Served
      warning: its latest change is not in the kernel yet
      192.0.2.200:80/TCP
        10.244.1.2:8080 on n1: Healthy
    ");
    lab.node(1).kernel.is_full = false;
    lab.send(1, Event::Observed(Observed { has_grown: true, ..Observed::default() }));
    assert_eq!(lab.claimants(VIP), "n1");
}

#[test]
fn only_a_problem_that_a_retry_can_mend_costs_one() {
    let mut lab = Lab::new(1);
    lab.node(1).kernel.problems.insert(Problem::NoUplink);
    assert_eq!(retries_within(&mut lab, 5), 0);
    let mut objects = Snapshot::clone(&lab.objects);
    objects.problems.push("broken.yaml is not YAML".into());
    lab.objects = objects.into();
    lab.settle();
    assert_eq!(retries_within(&mut lab, 5), 0);
    assert!(!lab.node(1).changes.iter().any(Changes::has_writes));
    lab.node(1)
        .kernel
        .problems
        .insert(Problem::Attach { device: "eth0".into(), cause: "it is busy".into() });
    assert_eq!(retries_within(&mut lab, 8), 3);
    assert_eq!(
        lab.node(1).status().problems,
        [
            "broken.yaml is not YAML",
            "cannot attach to eth0: it is busy",
            &Problem::NoUplink.to_string()
        ]
    );
}

#[test]
fn a_service_past_the_ceiling_is_served_once_another_makes_room() {
    let mut lab = Lab::with_ceiling(1, Usage { frontends: 1, ..Usage::CEILING });
    lab.apply(Service::new("first", "192.0.2.201", &PODS[..1]));
    lab.apply(Service::new("web", VIP, &PODS[..1]));
    assert_snapshot!(lab.node(1).describe(), @r"
    Service default/first: Served
      192.0.2.201:80/TCP
        10.244.1.2:8080 on n1: Healthy
    Service default/web: Refused
      finding: refused spec: there is no room for more than 1 frontends; raise --max-frontends
      symptom: TablesFull
    VIP 192.0.2.201: Layer2, owned by n1, announced, host route
    ");
    lab.delete("first");
    assert_snapshot!(lab.node(1).describe(), @r"
    Service default/web: Served
      192.0.2.200:80/TCP
        10.244.1.2:8080 on n1: Healthy
    VIP 192.0.2.200: Layer2, owned by n1, announced, host route
    ");
}

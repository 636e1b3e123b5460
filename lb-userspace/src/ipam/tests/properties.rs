//! What holds after any edits at all.

use std::collections::BTreeSet;

use proptest::{option, prelude::*, sample::select};

use super::*;

#[derive(Clone, Debug)]
enum Edit {
    Apply(&'static str, Value),
    Delete(&'static str),
    Pool(&'static str, Value),
    DropPool(&'static str),
}

/// Each field is left out, or has one of its values.
fn fields(choices: Vec<(&'static str, Vec<Value>)>) -> impl Strategy<Value = Value> {
    let field = |(key, values)| {
        option::weighted(0.3, select(values)).prop_map(move |value| Some((key, value?)))
    };
    let fields: Vec<_> = choices.into_iter().map(field).collect();
    fields.prop_map(|fields: Vec<Option<(&str, Value)>>| fields.into_iter().flatten().collect())
}

fn edit() -> impl Strategy<Value = Edit> {
    let service = || select(vec!["a", "b", "c", "x/a", "x/b"]);
    let pool = || select(vec!["p", "q", "r"]);
    let settings = fields(vec![
        ("port", vec![json!(22), json!(81)]),
        ("loadBalancerIP", vec![json!("10.0.0.1"), json!("10.0.0.3"), json!("10.0.0.9")]),
        ("ipFamilies", vec![json!(["IPv4", "IPv6"])]),
        ("ipFamilyPolicy", vec![json!("RequireDualStack")]),
        ("penstock.dev/pool", vec![json!("p"), json!("q"), json!("q,r")]),
        ("penstock.dev/internal", vec![json!("true")]),
        ("penstock.dev/sharing-key", vec![json!("k")]),
        ("penstock.dev/keep-address", vec![json!("true"), json!("false")]),
        ("penstock.dev/method", vec![json!("two-tuple"), json!("refused")]),
    ]);
    let options = fields(vec![
        ("internal", vec![json!(true)]),
        ("automatic", vec![json!(false)]),
        ("namespaces", vec![json!(["x"])]),
    ]);
    let supply = select(vec![
        ("addresses", json!(["10.0.0.1-10.0.0.2", "fd00::1/128"])),
        ("addresses", json!(["10.0.0.2-10.0.0.4"])),
        ("addresses", json!(["10.0.0.8/31", "fd00::2/127"])),
        ("nodeAddresses", json!("InternalIP")),
    ]);
    prop_oneof![
        6 => (service(), settings).prop_map(|(name, settings)| Edit::Apply(name, settings)),
        2 => service().prop_map(Edit::Delete),
        3 => (pool(), options, supply).prop_map(|(name, mut spec, (key, value))| {
            spec[key] = value;
            Edit::Pool(name, spec)
        }),
        1 => pool().prop_map(Edit::DropPool),
    ]
}

impl World {
    fn subjects(&self) -> BTreeSet<(Name, Subject)> {
        let subjects = self.allocation.reservations.iter();
        subjects
            .flat_map(|(subject, spec)| spec.holders().map(|(name, _)| (name, subject.clone())))
            .collect()
    }

    /// `before` is the world as it was when it had last settled.
    fn check(&self, before: &Self, edited: Option<Name>) {
        let rules = self.rules();
        let mut frontends = BTreeSet::new();
        for entry in &self.services {
            let Some(Assignment { grant, .. }) = self.allocation.assignments.get(&entry.name)
            else {
                continue;
            };
            for &address in grant.addresses.iter().chain(&grant.node_addresses) {
                for port in grant.ports.iter().flatten() {
                    assert!(
                        frontends.insert((address, *port)),
                        "{port} of {address} is given twice"
                    );
                    assert!(port.number != 22 || !rules.is_node_address(address));
                }
            }
            let is_internal = entry.service.annotations.contains_key("penstock.dev/internal");
            assert!(!(is_internal && grant.is_public));
            for &address in &grant.addresses {
                if !before.subjects().contains(&(entry.name.clone(), Subject::Address(address))) {
                    let pools: Vec<_> =
                        rules.pools.iter().filter(|pool| pool.contains(address)).collect();
                    assert!(!pools.is_empty() && !rules.is_node_address(address));
                    assert!(pools.iter().all(|pool| pool.is_open_to(&entry.name.namespace)
                        && (pool.internal || !is_internal)));
                }
            }
        }
        for (name, subject) in before.subjects().difference(&self.subjects()) {
            let was_waiting = before.allocation.assignments[name].is_waiting();
            assert!(edited.as_ref() == Some(name) || was_waiting, "{name} has lost {subject}");
        }
    }
}

impl Assignment {
    /// Whether the Service waits for an address that an edit of its own asked for.
    fn is_waiting(&self) -> bool {
        self.error.is_some() || self.warnings.iter().any(|warning| !warning.starts_with("it keeps"))
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn no_address_is_given_twice_or_wrongly_or_changes_by_itself(edits in prop::collection::vec(edit(), 1..30)) {
        let mut world = World::default();
        world.node("n1", "10.0.0.9", json!({}));
        for edit in edits {
            let before = world.clone();
            let mut edited = None;
            match edit {
                Edit::Apply(service, settings) => edited = Some(world.put(service, settings).name.clone()),
                Edit::Delete(service) => {
                    edited = Some(name(service));
                    world.delete(service);
                }
                Edit::Pool(pool, spec) => world.pool(pool, spec),
                Edit::DropPool(pool) => drop(world.others.remove(pool)),
            }
            world.settle();
            world.check(&before, edited);
        }
    }
}

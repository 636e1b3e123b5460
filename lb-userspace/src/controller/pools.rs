//! Writes each pool's status.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::{
    ipam::Usage,
    model::{Kind, Rejected},
    source::kubernetes::{Failure, Reflector},
};

pub async fn update(
    pools: &Reflector<Value>,
    usage: &BTreeMap<&str, Usage>,
    rejected: &[Rejected],
) -> Vec<Failure> {
    let mut failures = Vec::new();
    for (name, current) in pools.all() {
        let usage = usage.get(&*name.name);
        let problem =
            rejected.iter().find(|bad| bad.id.kind == Kind::AddressPool && bad.id.name == name);
        let fields = [
            ("used", json!(usage.map(|usage| usage.used))),
            ("free", json!(usage.and_then(|usage| usage.free))),
            ("problem", json!(problem.map(|bad| bad.invalid.to_string()))),
        ];
        if fields.iter().any(|(field, value)| current.value["status"][field] != *value) {
            let changes = json!({"status": Value::from_iter(fields)});
            failures.extend(pools.patch(&name, &current.version, changes).await.err());
        }
    }
    failures
}

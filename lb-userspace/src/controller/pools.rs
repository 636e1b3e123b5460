//! Writes each pool's status.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    ipam::Usage,
    model::{Kind, PoolStatus, Rejected},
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
        let status = PoolStatus {
            used: usage.map(|usage| usage.used as i64),
            free: usage.and_then(|usage| usage.free).map(|free| free as i64),
            problem: problem.map(|bad| bad.invalid.to_string()),
        };
        if PoolStatus::deserialize(&current.value["status"]).unwrap_or_default() != status {
            let changes = json!({"status": status});
            failures.extend(pools.patch(&name, &current.version, changes).await.err());
        }
    }
    failures
}

//! A Service's Kubernetes events, as `kubectl describe` shows them. Each is published once.

use std::collections::BTreeSet;

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use serde_json::{Value, json};

use super::desired_status::{MAX_MESSAGE, Summary, truncate};
use crate::{
    model::Name,
    policy::{Effect, Finding},
    source::kubernetes::MANAGER,
};

/// More than any real manifest has, and few enough that one Service cannot hold up the rest.
const MAX_FINDINGS: usize = 48;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ServiceEvent {
    /// It reports a state that the Service may return to, and is then published again.
    recurs: bool,
    pub is_warning: bool,
    reason: String,
    pub message: String,
}

impl ServiceEvent {
    pub fn all_of(summary: &Summary) -> BTreeSet<Self> {
        let state = |is_warning, reason: &str, message: &String| Self {
            recurs: true,
            is_warning,
            reason: reason.into(),
            message: message.clone(),
        };
        // The clouds' reasons, which scripts wait for.
        let served = match summary.reason {
            None => state(false, "EnsuredLoadBalancer", &summary.message),
            Some(_) => state(true, "SyncLoadBalancerFailed", &summary.message),
        };
        let warnings =
            summary.warnings.iter().map(|warning| state(true, "AddressWarning", warning));
        let finding = |finding: &Finding| {
            let is_warning = finding.effect != Effect::Honoured;
            let reason = if is_warning { "Ignored" } else { "Honoured" };
            let message = format!("{}: {}", finding.key, finding.detail);
            Self { recurs: false, is_warning, reason: reason.into(), message }
        };
        let unreported =
            summary.findings.iter().filter(|finding| !summary.message.contains(&finding.detail));
        let symptom = summary.symptom.iter().map(|it| state(true, &it.reason, &it.message));
        let states = warnings.chain(symptom).chain([served]);
        unreported.take(MAX_FINDINGS).map(finding).chain(states).collect()
    }

    pub fn of_conflict(manager: &str) -> Self {
        let message = format!(
            "{manager} keeps changing this Service's status, which Penstock now puts right ever more \
             slowly; stop one of the two, or have each serve a loadBalancerClass of its own"
        );
        Self { recurs: false, is_warning: true, reason: "RivalController".into(), message }
    }

    /// An event is named by what it says, so the API server rejects another leader's duplicate.
    pub fn manifest(&self, service: &Name, uid: &str, version: &str) -> (Name, Value) {
        let instance = if self.recurs { version } else { "" };
        let digest =
            blake3::hash([uid, instance, &self.reason, &self.message].join("\n").as_bytes());
        let name =
            Name::new(&service.namespace, &format!("{}.{:.16}", service.name, digest.to_hex()));
        let now = Time(Timestamp::now());
        let event = json!({
            "involvedObject": {"apiVersion": "v1", "kind": "Service", "namespace": service.namespace, "name": service.name, "uid": uid},
            "type": if self.is_warning { "Warning" } else { "Normal" },
            "reason": self.reason,
            "message": truncate(&self.message, MAX_MESSAGE),
            "source": {"component": MANAGER},
            "reportingComponent": MANAGER,
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        });
        (name, event)
    }
}

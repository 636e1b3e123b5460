//! A Service's desired status and metadata, and the patches that lead there. It does no I/O.

use k8s_openapi::{
    api::core::v1::{LoadBalancerIngress, PortStatus},
    apimachinery::pkg::apis::meta::v1::{Condition, Time},
    jiff::Timestamp,
};
use serde_json::{Value, json};

use super::{
    observed::{ADDRESS_ANNOTATION, CONDITION, DEGRADED, FINALIZER, ObservedStatus},
    service_state::SyncInput,
};
use crate::{
    ipam::{self, Assignment, Reason},
    model::{Grant, Port},
    plan::Symptom,
    policy::{Effect, Evaluation, Finding, IpMode, Rules},
};

/// The longest message of an event. A condition's may be 32 times as long.
pub const MAX_MESSAGE: usize = 1024;
const SERVED: &str = "Served";
const PORT_ERROR: &str = "penstock.dev/PortTaken";

#[derive(Default)]
pub struct DesiredStatus {
    pub ingress: Vec<LoadBalancerIngress>,
    address_annotation: Option<String>,
    /// `None` for a Service that is being released.
    pub summary: Option<Summary>,
}

pub struct Summary {
    /// `None` if the Service is fully served.
    pub reason: Option<Reason>,
    /// Where it is served, or why not.
    pub message: String,
    pub warnings: Vec<String>,
    pub findings: Vec<Finding>,
    pub symptom: Option<Symptom>,
}

impl DesiredStatus {
    /// The status of a Service with nothing of ours on it. What another balancer gave it stays.
    pub fn released(observed: &ObservedStatus) -> Self {
        if observed.is_inherited() {
            let address_annotation = observed.address_annotation().map(str::to_owned);
            return Self { ingress: observed.ingress.clone(), address_annotation, summary: None };
        }
        Self::default()
    }

    /// `evaluation` is that of the Service with the addresses that it was granted.
    pub fn of(
        observed: &ObservedStatus,
        evaluation: &Evaluation,
        (assignment, symptom): &SyncInput,
        rules: &Rules,
    ) -> Self {
        let Assignment { grant, error, warnings } = assignment;
        let addresses: Vec<_> =
            grant.addresses.iter().chain(&grant.node_addresses).map(ToString::to_string).collect();
        // Only the agents know its endpoints, and their own flags.
        let by_the_agents = symptom.as_ref().filter(|it| it.is_a_refusal());
        let by_the_agents = by_the_agents.map(|it| Reason::Refused.because(it.message.clone()));
        let (reason, message) = match refusal(evaluation).or(error.clone()).or(by_the_agents) {
            None => (None, format!("served at {}", addresses.join(", "))),
            Some(ipam::Error { reason, message }) => (Some(reason), message),
        };
        let findings = evaluation.findings.iter().filter(|it| it.key != ADDRESS_ANNOTATION);
        let summary = Some(Summary {
            reason,
            message,
            warnings: warnings.clone(),
            findings: findings.cloned().collect(),
            symptom: symptom.clone().filter(|_| !addresses.is_empty()),
        });
        if addresses.is_empty() {
            // Until it has had an address, the annotation is its author's request.
            let is_request = observed.ingress.is_empty() || observed.is_inherited();
            let address_annotation =
                observed.address_annotation().filter(|_| is_request).map(str::to_owned);
            return Self { summary, address_annotation, ..Self::released(observed) };
        }

        let ports = ports(observed, grant);
        // After a refusal the last good version serves, and only the status still says how.
        let before = observed.ingress.first().filter(|_| !observed.is_inherited());
        let hostname = match evaluation.policy {
            Some(_) => evaluation.request.hostname.clone(),
            None => before.and_then(|before| before.hostname.clone()),
        };
        let was_vip = before.is_some_and(|before| before.ip_mode.as_deref() == Some("VIP"));
        let may_be_vip =
            evaluation.policy.as_ref().map_or(was_vip, |policy| policy.ip_mode == IpMode::Vip);
        // Under VIP, kube-proxy gives a Service every port in its spec, granted or not.
        let is_all_its_own = grant.node_addresses.is_empty()
            && !grant.addresses.iter().any(|&address| rules.is_node_address(address))
            && ports.iter().flatten().all(|port| port.error.is_none());
        let mode = Some(if may_be_vip && is_all_its_own { "VIP" } else { "Proxy" }.to_owned());
        let at = |address: &String| LoadBalancerIngress {
            ip: Some(address.clone()),
            ip_mode: mode.clone(),
            ports: ports.clone(),
            hostname: None,
        };
        let mut ingress: Vec<_> = addresses.iter().map(at).collect();
        // Clients that read only the first entry expect the Service's first family.
        let first_family = observed.spec.ip_families.iter().flatten().next();
        let starts_with_v6 = first_family.is_some_and(|family| family == "IPv6");
        ingress.sort_by_key(|entry| {
            entry.ip.as_ref().is_some_and(|ip| ip.contains(':') != starts_with_v6)
        });
        let address_annotation = ingress.first().and_then(|entry| entry.ip.clone());
        if hostname.is_some() {
            ingress =
                vec![LoadBalancerIngress { hostname, ports, ..LoadBalancerIngress::default() }];
        }
        Self { ingress, address_annotation, summary }
    }

    pub fn metadata_patch(&self, observed: &ObservedStatus) -> Option<Value> {
        let mut changes = json!({});
        if observed.has_finalizer() != self.summary.is_some() {
            let others = observed.finalizers().filter(|&finalizer| finalizer != FINALIZER);
            changes["finalizers"] =
                others.chain(self.summary.as_ref().map(|_| FINALIZER)).collect();
        }
        if observed.address_annotation() != self.address_annotation.as_deref() {
            changes["annotations"] = json!({ADDRESS_ANNOTATION: self.address_annotation});
        }
        (changes != json!({})).then(|| json!({"metadata": changes}))
    }

    pub fn status_patch(&self, observed: &ObservedStatus) -> Option<Value> {
        let mut changes = json!({});
        if observed.ingress != self.ingress {
            changes["loadBalancer"] =
                json!({"ingress": Some(&self.ingress).filter(|list| !list.is_empty())});
        }
        let condition = self.summary.as_ref().map(|summary| summary.condition(observed));
        let degraded = self.summary.as_ref().and_then(|it| it.degraded_condition(observed));
        if observed.condition(CONDITION) != condition.as_ref()
            || observed.condition(DEGRADED) != degraded.as_ref()
        {
            let is_ours = |it: &Condition| [CONDITION, DEGRADED].contains(&&*it.type_);
            let others = observed.conditions.iter().filter(|it| !is_ours(it));
            changes["conditions"] =
                json!(Vec::from_iter(others.chain(&condition).chain(&degraded)));
        }
        (changes != json!({})).then(|| json!({"status": changes}))
    }
}

impl Summary {
    pub fn reason_name(&self) -> String {
        self.reason.map_or(SERVED.into(), |reason| format!("{reason:?}"))
    }

    fn degraded_condition(&self, observed: &ObservedStatus) -> Option<Condition> {
        let Symptom { reason, message } = self.symptom.clone()?;
        let since = observed.condition(DEGRADED).map(|old| old.last_transition_time.clone());
        Some(Condition {
            type_: DEGRADED.into(),
            status: "True".into(),
            reason,
            message,
            observed_generation: None,
            last_transition_time: since.unwrap_or(Time(Timestamp::now())),
        })
    }

    /// Events expire, so the message also lists which annotations were honoured or ignored.
    fn condition(&self, observed: &ObservedStatus) -> Condition {
        let keys = |effect: Effect| {
            let findings = self.findings.iter().filter(|finding| finding.effect == effect);
            let keys: Vec<_> = findings.map(|finding| &*finding.key).collect();
            (!keys.is_empty()).then(|| format!("{effect:?}: {}", keys.join(", ")))
        };
        let warnings = self.warnings.iter().map(|warning| format!("Warning: {warning}"));
        let rest = warnings.chain([Effect::Ignored, Effect::Honoured].into_iter().filter_map(keys));
        let message = rest.fold(self.message.clone(), |message, more| format!("{message}. {more}"));

        let status = if self.reason.is_none() { "True" } else { "False" };
        let unchanged = observed.condition(CONDITION).filter(|old| old.status == status);
        Condition {
            type_: CONDITION.into(),
            status: status.into(),
            reason: self.reason_name(),
            message: truncate(&message, 16 * MAX_MESSAGE).into(),
            observed_generation: observed.metadata.generation.filter(|&generation| generation > 0),
            last_transition_time: unchanged
                .map_or(Time(Timestamp::now()), |old| old.last_transition_time.clone()),
        }
    }
}

pub fn truncate(message: &str, bytes: usize) -> &str {
    &message[..message.floor_char_boundary(bytes)]
}

fn refusal(evaluation: &Evaluation) -> Option<ipam::Error> {
    let refused = evaluation.findings.iter().filter(|finding| finding.effect == Effect::Refused);
    let causes: Vec<_> = refused.map(ToString::to_string).collect();
    (!causes.is_empty()).then(|| Reason::Refused.because(causes.join(". ")))
}

fn ports(observed: &ObservedStatus, grant: &Grant) -> Option<Vec<PortStatus>> {
    let status = |port: &k8s_openapi::api::core::v1::ServicePort| {
        let protocol = port.protocol.clone().unwrap_or("TCP".into());
        let is_granted = Port::try_from(format!("{}/{protocol}", port.port))
            .is_ok_and(|port| grant.allows(port));
        PortStatus { port: port.port, protocol, error: (!is_granted).then(|| PORT_ERROR.into()) }
    };
    Some(observed.spec.ports.as_ref()?.iter().map(status).collect())
}

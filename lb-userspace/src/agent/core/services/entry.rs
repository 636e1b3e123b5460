//! All that the agent knows of one Service.

use std::{borrow::Cow, net::IpAddr, sync::Arc};

use derive_more::Display;

use crate::{
    model::{EndpointSlice, Grant, Problem, Service},
    plan::{PlanInput, Quota, ServicePlan, Symptom},
    policy::{Filters, Finding, Policy},
};

#[derive(Default)]
pub struct ServiceEntry {
    pub grant: Option<Arc<Grant>>,
    /// What the latest version comes to.
    pub wanted: Option<Served>,
    pub own_findings: Vec<Finding>,
    /// Another Service has a frontend that the latest version asks for.
    pub clash: Option<Finding>,
    /// Why the latest version's filters admit nobody, if they say.
    pub deny_all_reason: Option<String>,
    /// The version that serves: the latest, or else the last that was not refused, unless that is
    /// public and the latest is to be internal.
    pub served: Option<Served>,
    pub slices: Vec<Arc<EndpointSlice>>,
    pub quota: Quota,
    pub shortage: Option<Shortage>,
    pub plan: Arc<ServicePlan>,
    /// Why the kernel has refused the plan.
    pub error: Option<Problem>,
    /// Those under which it is indexed: all that it wants, serves or has been granted.
    pub addresses: Vec<IpAddr>,
}

#[derive(Clone, PartialEq, Eq)]
pub struct Served {
    pub service: Arc<Service>,
    pub policy: Arc<Policy>,
    pub filters: Arc<Filters>,
}

impl Served {
    /// An earlier version admits nobody whom the `latest` keeps out, even if that is refused.
    pub fn new(service: Arc<Service>, policy: Policy, latest: Option<&Policy>) -> Self {
        let filters = Filters::of(&policy, latest).unwrap_or_else(|| Filters::closing(&policy));
        Self { service, policy: policy.into(), filters: filters.into() }
    }
}

/// A Service asks for more than it may have.
#[derive(Display, PartialEq)]
pub enum Shortage {
    /// It is new, and none of it is in the kernel.
    #[display("{}: {}", Symptom::LEFT_OUT, _0.detail)]
    LeftOut(Box<Finding>),
    /// It was being served, and still is within what it holds.
    #[display(
        "it gets no more ports or backends than it has, and is closed if its source ranges do not fit: {_0}"
    )]
    CutDown(String),
}

impl ServiceEntry {
    pub fn findings(&self) -> impl Iterator<Item = &Finding> {
        let left_out = match &self.shortage {
            Some(Shortage::LeftOut(finding)) => Some(&**finding),
            _ => None,
        };
        self.own_findings.iter().chain(&self.clash).chain(left_out)
    }

    pub fn is_left_out(&self) -> bool {
        matches!(self.shortage, Some(Shortage::LeftOut(_)))
    }

    /// The addresses at which other nodes may serve it, if this one does not: it has been granted
    /// them and has no version to serve there, or it has no room.
    pub fn unserved_at(&self) -> Option<Vec<IpAddr>> {
        match &self.served {
            Some(served) => self.is_left_out().then(|| served.policy.addresses.clone()),
            None => self.grant.as_ref().map(|grant| grant.addresses.iter().copied().collect()),
        }
    }

    pub fn spec(&self) -> Option<PlanInput<'_>> {
        let served = self.served.as_ref()?;
        Some(PlanInput {
            policy: Cow::Borrowed(&served.policy),
            filters: Cow::Borrowed(&served.filters),
            slices: Cow::Borrowed(&self.slices),
        })
    }
}

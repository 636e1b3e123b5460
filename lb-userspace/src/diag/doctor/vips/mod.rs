//! Follows a client's path to each frontend over the real network: who answers for its address, and then
//! what becomes of a first packet.

mod addresses;
mod diagnosis;
mod forwarding;
mod probe_plan;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Display,
    io::ErrorKind,
    net::{IpAddr, TcpStream},
    time::Duration,
};

use self::{
    diagnosis::{BACKEND, Diagnosis, WRONG_PORT},
    probe_plan::ProbePlan,
};
use super::{Check, Finding, Level, nodes::Nodes};
use crate::{
    api::{
        MAX_PROBES, ProbeResult, Request, local,
        status::{Backend, Status},
    },
    model::Frontend,
    plan::Cause,
    policy::{Effect, ServiceVerdict},
};

const PROBE: Check = Check("probe");
const CONNECT_TIMEOUT: Duration = Duration::from_millis(200);

/// The probes take seconds, so what they find is held against the status afterwards.
pub fn check(nodes: &Nodes, status: &Status) -> Vec<Finding> {
    let (unforwarded, cut_off) = forwarding::check(nodes, status);
    let mut totals = Results { failed: cut_off, ..Results::default() };
    let paths = addresses::check(nodes, status, &mut totals.findings);
    let plans = status.frontends().enumerate().flat_map(|(turn, (service, frontend))| {
        let path = paths.get(&frontend.frontend.address);
        path.map_or(Vec::new(), |it| ProbePlan::for_frontend(service, frontend, it, nodes, turn))
    });
    let bypasses = totals.run(nodes, plans.collect());
    totals.run(nodes, bypasses);
    totals.check_http_pools(status);

    let Results { findings: probed, reached, failed } = totals;
    let later = if probed.is_empty() { None } else { local::status(nodes.state_dir).ok() };
    let changed = later.map(|later| changed(status, &later)).unwrap_or_default();
    let (stale, current): (Vec<_>, Vec<_>) =
        probed.into_iter().partition(|(vip, _)| changed.contains(vip));
    let stale = BTreeSet::from_iter(stale.into_iter().map(|(vip, _)| vip));
    let working = &reached - &failed;
    let mut findings = services(status, &working);
    findings.extend(unforwarded);
    findings.extend(current.into_iter().map(|(_, finding)| finding));
    findings.extend(stale.iter().map(|vip| {
        PROBE.warning(format!("{vip} moved or lost a port while it was probed"), "try again")
    }));
    let can_probe = nodes.usable.len() > 1;
    findings.push(summary(working.len(), failed.len(), status.frontends().count(), can_probe));
    findings
}

/// It is never a failure itself: each of those has a finding that names the hop.
fn summary(working: usize, failed: usize, all: usize, can_probe: bool) -> Finding {
    let detail = format!("{working} of {all} frontends were reached over the wire");
    match (working, failed) {
        (_, 1..) => PROBE.warning(detail, "see the findings above"),
        _ if !can_probe => PROBE.ok("there is no other node to probe the frontends from"),
        _ if working == all => PROBE.ok(detail),
        (0, _) => PROBE.warning(detail, "see any findings above, or try them from a client"),
        _ => PROBE.ok(format!("{detail}, and no probe of the others failed")),
    }
}

/// The addresses with a frontend that has since gone, or got another owner.
fn changed(earlier: &Status, later: &Status) -> BTreeSet<IpAddr> {
    let [earlier, later] = [earlier, later].map(|status| {
        BTreeSet::from_iter(status.frontends().map(|(_, it)| (it.frontend, it.owner.as_deref())))
    });
    earlier.difference(&later).map(|(frontend, _)| frontend.address).collect()
}

#[derive(Default)]
struct Results {
    findings: Vec<(IpAddr, Finding)>,
    reached: BTreeSet<Frontend>,
    failed: BTreeSet<Frontend>,
}

impl Results {
    /// Returns the plans that bypass a router at which others were lost.
    fn run<'a>(&mut self, nodes: &Nodes<'a>, plans: Vec<ProbePlan<'a>>) -> Vec<ProbePlan<'a>> {
        let (mut by_prober, mut bypasses) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        plans.into_iter().for_each(|plan| by_prober.entry(plan.prober).or_default().push(plan));
        for batch in by_prober.values().flat_map(|plans| plans.chunks(MAX_PROBES)) {
            let request = Request::Probe(batch.iter().map(|plan| plan.probe.clone()).collect());
            let results: Vec<ProbeResult> = (nodes.call(batch[0].prober, request))
                .unwrap_or_else(|error| vec![Err(format!("{error:#}")); batch.len()]);
            for (plan, result) in batch.iter().zip(results) {
                let diagnoses = plan.diagnose(nodes, result);
                if diagnoses.iter().any(|it| matches!(it, Diagnosis::Unrouted(_))) {
                    bypasses.extend(plan.bypassing_the_router(nodes));
                }
                diagnoses.into_iter().for_each(|it| self.note(plan.probe.frontend, it));
            }
        }
        bypasses
    }

    /// Finds those whose backends all refuse. A probe of such a frontend ends at a listener, which
    /// accepts it all the same, so this connects as this node's listener would.
    fn check_http_pools(&mut self, status: &Status) {
        let refuses = |backend| {
            TcpStream::connect_timeout(&backend, CONNECT_TIMEOUT)
                .is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
        };
        for (_, it) in status.frontends().filter(|(_, it)| it.http.is_some()) {
            let mut backends = it.backends.iter().filter(|it| it.in_rotation).map(Backend::socket);
            let Some(first) = backends.clone().next() else { continue };
            if backends.all(refuses) {
                let detail =
                    format!("nothing listens at any backend of {}, such as {first}", it.frontend);
                self.note(it.frontend, Diagnosis::Found(BACKEND.failure(detail, WRONG_PORT)));
            }
        }
    }

    fn note(&mut self, frontend: Frontend, diagnosis: Diagnosis) {
        match diagnosis {
            Diagnosis::Reached => drop(self.reached.insert(frontend)),
            Diagnosis::Inconclusive => {}
            Diagnosis::Found(finding) | Diagnosis::Unrouted(finding) => {
                self.failed.insert(frontend);
                let finding = (frontend.address, finding);
                if !self.findings.contains(&finding) {
                    self.findings.push(finding);
                }
            }
        }
    }
}

fn unprobed(subject: impl Display, why: &str) -> Finding {
    let detail = format!("{subject} was not probed: {why}");
    PROBE.warning(detail, "try it from a client, with `penstock capture` running")
}

/// What the agent knows already.
fn services(status: &Status, working: &BTreeSet<Frontend>) -> Vec<Finding> {
    const SERVICE: Check = Check("service");

    let mut findings = Vec::new();
    for service in &status.services {
        let mut quote = |level, message: &str| {
            findings.push(SERVICE.split_message(level, &format!("{}: {message}", service.name)));
        };
        let refusals = service.findings.iter().filter(|it| it.effect == Effect::Refused);
        if service.verdict == ServiceVerdict::Refused {
            let level = if service.serving_last_good { Level::Warning } else { Level::Failure };
            refusals.for_each(|refusal| quote(level, &refusal.to_string()));
        }
        let works = service.frontends.iter().all(|it| working.contains(&it.frontend));
        match &service.symptom {
            // The probes have shown what the agent cannot know: a router sends it here.
            Some(it) if works && it.reason == Cause::NotOnSubnet.name() => {
                quote(Level::Warning, &it.message)
            }
            Some(it) => quote(Level::Failure, &it.message),
            None => service.warnings.iter().for_each(|warning| quote(Level::Warning, warning)),
        }
    }
    findings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_summary_is_not_ok_if_a_probe_failed_or_none_arrived() {
        let level = |(working, failed, all)| summary(working, failed, all, true).level;
        assert_eq!([(0, 1, 1), (1, 1, 2), (0, 0, 1)].map(level), [Level::Warning; 3]);
        assert_eq!([(2, 0, 2), (1, 0, 2), (0, 0, 0)].map(level), [Level::Ok; 3]);
    }
}

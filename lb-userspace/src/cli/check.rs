//! `penstock check`: judges manifests as an agent would, with no root and no cluster.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    process::ExitCode,
    sync::Arc,
};

use itertools::Itertools;
use serde::Serialize;

use super::output::{Format, complain};
use crate::{
    escape::Escaped,
    model::{EndpointSlice, Kind, Manifest, Name, Object, Rejected, Service, Store},
    plan::{Account, PlanInput, Usage},
    policy::{self, Candidate, Effect, Evaluation, Filters, Finding, Rules, ServiceVerdict},
    source::files,
};

const REFUSED: u8 = 1;
const UNREADABLE: u8 = 2;

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    name: Name,
    verdict: ServiceVerdict,
    findings: Vec<Finding>,
}

type Found = (PathBuf, Result<Manifest, Rejected>);

pub fn run(paths: &[PathBuf], format: Format) -> ExitCode {
    let (objects, mut code) = read(paths);
    let reports = judge(&objects);
    if reports.iter().any(|report| report.verdict == ServiceVerdict::Refused) {
        code = code.max(REFUSED);
    }
    let text = match reports.is_empty() && code == 0 {
        true => "There is no Service of type LoadBalancer here.\n".into(),
        false => reports.iter().map(describe).join(""),
    };
    let _ = format.print(&reports, &text);
    code.into()
}

/// Reports what cannot be used, and returns the rest with the exit code so far.
fn read(paths: &[PathBuf]) -> (Vec<Found>, u8) {
    let root = |it: &PathBuf| if it.as_os_str() == "-" { "/dev/stdin".into() } else { it.clone() };
    let listing = files::list(&paths.iter().map(root).collect_vec());
    let (mut objects, mut code, mut seen) = (Vec::new(), 0, BTreeMap::new());
    for (path, failure) in &listing.failures {
        code = complain(format_args!("{} {failure}", path.display()), UNREADABLE);
    }
    for path in &listing.files {
        let file = path.display();
        let Ok(contents) = files::read(path)
            .map_err(|problem| code = complain(format_args!("{file} {problem}"), UNREADABLE))
        else {
            continue;
        };
        let warn = |warning: String| complain(format_args!("{file}{warning}"), ());
        if contents.is_empty {
            warn(" is empty; an agent would keep its last good version".into());
        }
        contents.warning.iter().for_each(|warning| warn(format!(": {warning}")));
        for object in contents.objects {
            match &object {
                Err(rejected) => {
                    code = complain(format_args!("{file}: {rejected}"), code.max(REFUSED))
                }
                Ok(Manifest { id, .. }) => {
                    if let Some(first) = seen.insert(id.clone(), path) {
                        let first = first.display();
                        warn(format!(": {id} is also defined in {first}; an agent would use one"));
                    }
                }
            }
            objects.push((path.clone(), object));
        }
    }
    (objects, code)
}

fn judge(objects: &[Found]) -> Vec<Report> {
    let store: Store = objects.iter().filter_map(|(_, object)| object.as_ref().ok()).collect();
    let rules = Rules::new(&store, !store.pools.is_empty());
    let evaluate = |(path, object): &'_ Found| match object {
        Ok(Manifest { id, object: Object::Service(service), .. }) => {
            let mut evaluation = policy::evaluate(service, store.grant(&id.name), &rules);
            if let Some(slices) = store.slices.get(&id.name) {
                evaluation.findings.extend(unmatched_ports(service, slices));
            }
            Some((id.name.clone(), evaluation))
        }
        Err(Rejected { id, invalid }) if id.kind == Kind::Service => {
            let detail = format!("{} (in {})", invalid.problem, path.display());
            let finding = Finding::new(&invalid.field, Effect::Refused, detail);
            Some((id.name.clone(), Evaluation { findings: vec![finding], ..Evaluation::default() }))
        }
        _ => None,
    };
    let mut services: Vec<_> = objects.iter().filter_map(evaluate).collect();
    // As an agent goes through them, so that the same one wins a clash.
    services.sort_by(|(a, _), (b, _)| a.cmp(b));

    let candidates: Vec<_> = (services.iter())
        .map(|(name, it)| Candidate { name, wanted: it.policy.as_ref(), current: None })
        .collect();
    let settlements = policy::settle_clashes(&candidates);
    let mut account =
        Account { ceiling: Usage::CEILING, total: Usage::default(), held: Usage::default() };
    let mut charge = |name: &Name, policy: &policy::Policy| {
        let spec = PlanInput {
            policy: Cow::Borrowed(policy),
            filters: Cow::Owned(Filters::of(policy, None).unwrap_or_default()),
            slices: store.slices.get(name).map(Cow::from).unwrap_or_default(),
        };
        let usage = spec.usage(&rules);
        let shortage = account.shortage(usage);
        if shortage.is_none() {
            account.total = account.total + usage;
        }
        shortage.map(|why| Finding::new("spec", Effect::Refused, why))
    };
    let report = |((name, evaluation), settlement): ((Name, Evaluation), policy::Settlement)| {
        let refusal = settlement.clash.or_else(|| charge(&name, evaluation.policy.as_ref()?));
        let findings: Vec<_> = evaluation.findings.into_iter().chain(refusal).collect();
        Report { name, verdict: ServiceVerdict::of(&findings), findings }
    };
    services.into_iter().zip(settlements).map(report).collect()
}

/// Slices are often not given at all. Where they are, a port that they do not fit is a mistake.
fn unmatched_ports(service: &Service, slices: &[Arc<EndpointSlice>]) -> Vec<Finding> {
    let mut targets = BTreeMap::<_, BTreeSet<_>>::new();
    for port in slices.iter().flat_map(|slice| &slice.ports) {
        targets.entry(port.key()).or_default().insert(i32::from(port.port));
    }
    // A cluster lists no ports for a Service without pods.
    let awaits_endpoints = slices.iter().any(|slice| slice.endpoints.is_empty());
    let ports = service.ports.iter().zip(&service.target_ports).enumerate();
    let findings = ports.filter_map(|(index, (port, &target))| {
        let key = format!("spec.ports[{index}]");
        let Some(numbers) = targets.get(&port.key()) else {
            let detail =
                "no EndpointSlice has a port of this name and protocol, so it would have no backends";
            return (!awaits_endpoints).then(|| Finding::new(key, Effect::Ignored, detail));
        };
        let target = target?;
        let used = numbers.iter().find(|&&number| number != target)?;
        let detail = format!(
            "it is {target}, but backends are reached at their EndpointSlice's ports[].port, which is {used}; correct that field, or this one to match"
        );
        Some(Finding::new(key + ".targetPort", Effect::Ignored, detail))
    });
    findings.collect()
}

fn describe(Report { name, verdict, findings }: &Report) -> String {
    let findings = findings.iter().map(|finding| format!("  {}\n", Escaped(finding))).join("");
    format!("Service {}: {verdict}\n{findings}", Escaped(name))
}

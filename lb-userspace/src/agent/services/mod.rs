//! Decides which version of each Service serves, and which Services have to be planned again.

mod apply;
mod queue;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    net::IpAddr,
    sync::Arc,
};

use imbl::OrdMap;
use tracing::{info, warn};

pub use self::apply::{Applied, Context, Pace};
use self::queue::{Priority, Queue, Ticket};
use crate::{
    model::{EndpointSlice, Frontend, Grant, Name, Service, Store, changes},
    plan::{FrontendSummary, History, HttpPlan, ServicePlan, Share, Symptom, Usage},
    policy::{self, Candidate, Effect, Filters, Finding, Outcome, Policy, Rules, Verdict},
};

pub type Histories = BTreeMap<Frontend, Arc<History>>;

#[derive(Default)]
pub struct Entry {
    latest: Arc<Service>,
    grant: Option<Arc<Grant>>,
    /// What the latest version comes to.
    wanted: Option<Served>,
    findings: Vec<Finding>,
    clash: Option<Finding>,
    /// Why the latest version's filters admit nobody, if they say.
    pub closure: Option<String>,
    /// The version that serves: the latest, or else the last that was not refused, unless that is
    /// public and the latest is to be internal.
    pub served: Option<Served>,
    slices: Vec<Arc<EndpointSlice>>,
    pub share: Share,
    pub shortage: Option<Shortage>,
    pub plan: ServicePlan,
    /// Of those of its frontends that are in the kernel.
    pub footprints: Vec<FrontendSummary>,
    /// Why the kernel has refused the plan.
    pub error: Option<String>,
}

#[derive(Clone, PartialEq, Eq)]
pub struct Served {
    pub service: Arc<Service>,
    pub policy: Arc<Policy>,
    filters: Arc<Filters>,
}

impl Served {
    /// An earlier version admits nobody whom the `latest` keeps out, even if that is refused.
    fn new(service: Arc<Service>, policy: Policy, latest: Option<&Policy>) -> Self {
        let filters = Filters::of(&policy, latest).unwrap_or_else(|| Filters::closing(&policy));
        Self { service, policy: policy.into(), filters: filters.into() }
    }
}

/// A Service asks for more than it may have.
#[derive(PartialEq)]
pub enum Shortage {
    /// It is new, and none of it is in the kernel.
    LeftOut(Box<Finding>),
    /// It was being served, and still is within what it holds.
    CutDown(String),
}

impl Shortage {
    fn new(why: String, is_new: bool) -> Self {
        if is_new {
            Self::LeftOut(Finding::new("spec", Effect::Refused, why).into())
        } else {
            Self::CutDown(why)
        }
    }
}

impl fmt::Display for Shortage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::LeftOut(finding) => write!(f, "{}: {}", Symptom::LEFT_OUT, finding.detail),
            Self::CutDown(why) => write!(
                f,
                "it gets no more ports or backends than it has, and is closed if its source ranges do not fit: {why}"
            ),
        }
    }
}

impl Entry {
    pub fn findings(&self) -> impl Iterator<Item = &Finding> {
        let left_out = match &self.shortage {
            Some(Shortage::LeftOut(finding)) => Some(&**finding),
            _ => None,
        };
        self.findings.iter().chain(&self.clash).chain(left_out)
    }

    pub fn is_left_out(&self) -> bool {
        matches!(self.shortage, Some(Shortage::LeftOut(_)))
    }

    /// The addresses at which other nodes may serve it, if this one does not: it has been granted
    /// them and has no version to serve there, or it has no room.
    pub fn lacks(&self) -> Option<Vec<IpAddr>> {
        match &self.served {
            Some(served) => self.is_left_out().then(|| served.policy.addresses.clone()),
            None => self.grant.as_ref().map(|grant| grant.addresses.iter().copied().collect()),
        }
    }

    /// By new rules with these [`Rules::differences`]. Each peer's first word reserves some addresses.
    fn is_touched_by(&self, differences: Option<&BTreeSet<IpAddr>>) -> bool {
        let Some(addresses) = differences else { return true };
        let is_among = |own: &IpAddr| addresses.contains(own);
        let has_one = |policy: &Policy| policy.addresses.iter().any(is_among);
        !addresses.is_empty()
            && (self.wanted.as_ref().is_none_or(|wanted| has_one(&wanted.policy))
                || self.grant.iter().flat_map(|grant| &grant.addresses).any(is_among)
                || self.served.as_ref().is_some_and(|served| has_one(&served.policy)))
    }
}

#[derive(Default)]
pub struct Services {
    pub entries: BTreeMap<Name, Box<Entry>>,
    pub histories: Histories,
    pub http: OrdMap<Frontend, Arc<HttpPlan>>,
    /// What an earlier agent served, until the first catalog has been seen.
    inherited: BTreeMap<Name, (Arc<Service>, Share)>,
    rules: Rules,
    /// What all Services may be charged, and what they are.
    pub ceiling: Usage,
    pub total: Usage,
    has_freed_room: bool,
    lacking_has_changed: bool,
    queue: Queue,
    /// Those that wait for the maps to grow, and those that the kernel has refused.
    waiting: BTreeSet<Name>,
    failed: BTreeSet<Name>,
    /// Frontends that these Services have given up, and when.
    vacated: BTreeMap<(Frontend, Name), Ticket>,
}

impl Services {
    pub fn new(
        served: BTreeMap<Name, Arc<Service>>,
        mut shares: BTreeMap<Name, Share>,
        histories: Histories,
        ceiling: Usage,
    ) -> Self {
        let with_share = |(name, service)| {
            let share = shares.remove(&name).unwrap_or_default();
            (name, (service, share))
        };
        let inherited = served.into_iter().map(with_share).collect();
        Self { inherited, histories, ceiling, ..Self::default() }
    }

    pub fn touch(&mut self, name: &Name) {
        self.enqueue(name, Priority::Edit);
    }

    pub fn touch_all(&mut self) {
        Vec::from_iter(self.entries.keys().cloned())
            .iter()
            .for_each(|name| self.enqueue(name, Priority::Cluster));
    }

    /// One that no client can be using comes last, whatever the reason.
    fn enqueue(&mut self, name: &Name, priority: Priority) {
        let is_new = self.entries.get(name).is_some_and(|entry| {
            let mut frontends = entry.served.iter().flat_map(|served| served.policy.frontends());
            entry.footprints.is_empty()
                && !frontends.any(|(it, _)| self.histories.contains_key(&it))
        });
        self.queue.push(name, if is_new { Priority::New } else { priority });
    }

    /// Tries those again that wait for space in the maps.
    pub fn resume(&mut self) {
        std::mem::take(&mut self.waiting).iter().for_each(|name| self.touch(name));
    }

    /// Tries those again that had no room, if others have given some up.
    pub fn share_out(&mut self) {
        if std::mem::take(&mut self.has_freed_room) {
            let short = self.entries.iter().filter(|(_, entry)| entry.shortage.is_some());
            let short = Vec::from_iter(short.map(|(name, _)| name.clone()));
            short.iter().for_each(|name| self.enqueue(name, Priority::Cluster));
        }
    }

    pub fn has_failures(&self) -> bool {
        !self.failed.is_empty()
    }

    pub fn retry(&mut self) {
        std::mem::take(&mut self.failed).iter().for_each(|name| self.touch(name));
    }

    pub fn has_backlog(&self) -> bool {
        self.queue.first().is_some()
    }

    pub fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub fn is_waiting(&self, name: &Name) -> bool {
        self.waiting.contains(name)
    }

    /// Whether the kernel has yet to get the latest about it.
    pub fn is_pending(&self, name: &Name) -> bool {
        self.is_waiting(name) || self.queue.contains(name)
    }

    pub fn rules(&self) -> &Rules {
        &self.rules
    }

    pub fn addresses(&self) -> BTreeSet<IpAddr> {
        self.entries
            .values()
            .filter_map(|entry| entry.served.as_ref())
            .flat_map(|served| served.policy.addresses.clone())
            .collect()
    }

    pub fn has_an_http_pool(&self) -> bool {
        self.entries.values().flat_map(|entry| &entry.served).any(|it| it.policy.http.is_some())
    }

    pub fn footprints(&self) -> impl Iterator<Item = &FrontendSummary> + Clone {
        self.entries.values().flat_map(|entry| &entry.footprints)
    }

    /// See [`Entry::lacks`].
    pub fn lacking(&self) -> impl Iterator<Item = (&Name, Vec<IpAddr>)> {
        self.entries.iter().filter_map(|(name, entry)| Some((name, entry.lacks()?)))
    }

    /// Decides which version of each Service serves.
    pub fn admit(&mut self, catalog: &Store, rules: Rules) {
        let differences = std::mem::replace(&mut self.rules, rules).differences(&self.rules);
        for (name, gone) in
            self.entries.extract_if(.., |name, _| !catalog.services.contains_key(name))
        {
            info!("Service {name} is gone");
            let frontends = gone.plan.frontends.iter();
            self.vacated.extend(frontends.map(|it| ((it.frontend, name.clone()), Ticket::LAST)));
            (self.total, self.has_freed_room) = (self.total - gone.share.usage, true);
            self.queue.push(&name, Priority::Edit);
        }
        let lenient = self.rules.lenient();
        let (mut edited, mut touched, mut earlier) = (BTreeSet::new(), Vec::new(), Vec::new());
        for (name, service) in &catalog.services {
            let grant = catalog.grant(name);
            let keep = |service: Arc<Service>, latest: Option<&Policy>| {
                let policy = policy::resolve(&service, grant, &lenient).policy?;
                Some(Served::new(service, policy, latest))
            };
            let entry = self.entries.entry(name.clone()).or_insert_with(|| {
                let Some((service, share)) = self.inherited.remove(name) else {
                    return Box::default();
                };
                self.total = self.total + share.usage;
                Box::new(Entry { served: keep(service, None), share, ..Entry::default() })
            });
            if entry.is_touched_by(differences.as_ref())
                || entry.latest != *service
                || entry.grant.as_deref() != grant
            {
                let resolution = policy::resolve(service, grant, &self.rules);
                if resolution.policy.as_ref() != entry.wanted.as_ref().map(|it| &*it.policy)
                    || resolution.findings != entry.findings
                {
                    edited.insert(name);
                }
                (entry.latest, entry.grant) = (service.clone(), catalog.grants.get(name).cloned());
                earlier.extend(entry.served.as_ref().map(|served| (name, served.filters.clone())));
                let latest = resolution.policy.as_ref().or(resolution.refused.as_deref());
                entry.served = entry.served.take().and_then(|served| keep(served.service, latest));
                let exposes = |served: &mut Served| {
                    resolution.is_exposed_by(&served.policy, grant, &self.rules)
                };
                if entry.served.take_if(exposes).is_some() {
                    warn!("Service {name} is to be internal, so its public version is withdrawn");
                }
                entry.wanted = resolution.policy.map(|it| Served::new(service.clone(), it, None));
                (entry.findings, entry.closure) = (resolution.findings, resolution.closure);
                touched.push(name.clone());
            }
            let slices = catalog.slices.get(name).map_or(&[][..], Vec::as_slice);
            if entry.slices != slices {
                entry.slices = slices.to_vec();
                touched.push(name.clone());
            }
        }
        self.inherited.clear();
        touched.extend(self.settle_clashes(&edited));
        touched.iter().for_each(|name| self.touch(name));
        for (name, earlier) in earlier {
            let served = self.entries.get(name).and_then(|entry| entry.served.as_ref());
            if let Some(frontend) = served.and_then(|it| it.filters.widening(&earlier, &it.policy))
            {
                warn!("Service {name}: an edit widens who may connect to {frontend}");
            }
        }
    }

    /// [`Self::admit`] for a catalog that differs from the last in nothing but its slices.
    pub fn follow_slices(&mut self, last: &Store, catalog: &Store) {
        for (name, _, slices) in changes(&last.slices, &catalog.slices) {
            if let Some(entry) = self.entries.get_mut(name) {
                entry.slices = slices.cloned().unwrap_or_default();
                self.touch(name);
            }
        }
    }

    /// Returns the Services that serve another version now.
    fn settle_clashes(&mut self, edited: &BTreeSet<&Name>) -> Vec<Name> {
        let candidates: Vec<_> = (self.entries.iter())
            .map(|(name, entry)| Candidate {
                name,
                wanted: entry.wanted.as_ref().map(|wanted| &*wanted.policy),
                current: entry.served.as_ref().map(|served| &*served.policy),
            })
            .collect();
        let (admissions, mut changed) = (policy::admit(&candidates), Vec::new());
        for ((name, entry), admission) in self.entries.iter_mut().zip(admissions) {
            let served = match admission.outcome {
                Outcome::Wanted => entry.wanted.clone(),
                Outcome::Current => entry.served.clone(),
                Outcome::Nothing => None,
            };
            if std::mem::replace(&mut entry.served, served) != entry.served {
                changed.push(name.clone());
            }
            if std::mem::replace(&mut entry.clash, admission.clash) != entry.clash
                || edited.contains(name)
            {
                log(name, entry);
            }
        }
        changed
    }
}

/// Whether it has room is decided later, and logged then.
fn log(name: &Name, entry: &Entry) {
    const SHOWN: usize = 8;

    let findings = || entry.findings.iter().chain(&entry.clash);
    for finding in findings().filter(|finding| finding.effect != Effect::Honoured) {
        warn!("Service {name}: {finding}");
    }
    match (&entry.served, Verdict::of(findings())) {
        (None, _) => warn!("Service {name} is not served"),
        (Some(_), Verdict::Refused) => warn!("Service {name} keeps serving its last good version"),
        (Some(served), _) => {
            let mut frontends = served.policy.frontends().map(|(frontend, _)| frontend.to_string());
            let mut shown = Vec::from_iter(frontends.by_ref().take(SHOWN));
            shown.extend(
                Some(frontends.count()).filter(|&it| it > 0).map(|it| format!("and {it} more")),
            );
            info!("Service {name} is to be served at {}", shown.join(", "));
        }
    }
}

//! Decides which Services get to serve when several ask for the same frontend.

use std::collections::{BTreeMap, BTreeSet};

use super::{Effect, Finding, Policy};
use crate::model::{Frontend, Name};

pub struct Candidate<'a> {
    pub name: &'a Name,
    /// Its latest version's policy, unless that was refused.
    pub wanted: Option<&'a Policy>,
    /// The policy that it is serving under.
    pub current: Option<&'a Policy>,
}

pub struct Settlement {
    /// Why it cannot have what it wants.
    pub clash: Option<Finding>,
    pub version: Version,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    Wanted,
    /// Its last good version keeps serving.
    Current,
    Nothing,
}

/// A Service keeps a frontend that it has and still wants; any other goes to the first to ask.
pub fn settle_clashes(candidates: &[Candidate]) -> Vec<Settlement> {
    let frontends =
        |policy: &Policy| policy.frontends().map(|(frontend, _)| frontend).collect::<Vec<_>>();
    let mut holders: BTreeMap<Frontend, &Name> = BTreeMap::new();
    for &Candidate { name, wanted, current } in candidates {
        let Some(current) = current else { continue };
        let edited = wanted.filter(|wanted| !std::ptr::eq(*wanted, current));
        let still_wanted = edited.map(|wanted| BTreeSet::from_iter(frontends(wanted)));
        let kept = frontends(current)
            .into_iter()
            .filter(|frontend| still_wanted.as_ref().is_none_or(|it| it.contains(frontend)));
        holders.extend(kept.map(|frontend| (frontend, name)));
    }

    let mut settlements = Vec::new();
    for &Candidate { name, wanted, current } in candidates {
        let mut acquire = |policy: &Policy| {
            let wanted = frontends(policy);
            for frontend in &wanted {
                if let Some(holder) = holders.get(frontend).filter(|&&holder| holder != name) {
                    let detail = format!(
                        "{frontend} belongs to Service {holder}; choose another port or address"
                    );
                    return Err(Finding::new("spec.ports", Effect::Refused, detail));
                }
            }
            holders.extend(wanted.into_iter().map(|frontend| (frontend, name)));
            Ok(())
        };
        settlements.push(match wanted.map(&mut acquire) {
            Some(Ok(())) => Settlement { clash: None, version: Version::Wanted },
            refused => {
                let keeps = current.is_some_and(|current| acquire(current).is_ok());
                let version = if keeps { Version::Current } else { Version::Nothing };
                Settlement { clash: refused.and_then(Result::err), version }
            }
        });
    }
    settlements
}

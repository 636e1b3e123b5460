//! Finds what is wrong with a host, with the nodes together, and on the path to each VIP.

mod host;
mod netfilter;
mod nodes;
mod vips;

use std::path::Path;

use anyhow::Result;
use serde::Serialize;

use crate::api::local;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    /// It may be meant, or could not be checked.
    Warning,
    Failure,
}

/// Scripts read this: a field or a check may be added, but none renamed or removed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Finding {
    pub level: Level,
    pub check: &'static str,
    pub detail: String,
    /// All but those that are ok have one.
    pub fix: Option<String>,
}

/// What is checked, by the name that it has in the findings.
#[derive(Clone, Copy)]
struct Check(&'static str);

const FORWARDING: Check = Check("forwarding");

impl Check {
    fn ok(self, detail: impl Into<String>) -> Finding {
        Finding { level: Level::Ok, check: self.0, detail: detail.into(), fix: None }
    }

    fn warning(self, detail: impl Into<String>, fix: impl Into<String>) -> Finding {
        Finding { level: Level::Warning, fix: Some(fix.into()), ..self.ok(detail) }
    }

    fn failure(self, detail: impl Into<String>, fix: impl Into<String>) -> Finding {
        Finding { level: Level::Failure, ..self.warning(detail, fix) }
    }

    /// Of a message in the agent's manner: what is wrong, a semicolon, and what to do.
    fn split_message(self, level: Level, message: &str) -> Finding {
        let general = "mend what it names, and see `penstock status`";
        let (detail, fix) = message.split_once("; ").unwrap_or((message, general));
        Finding { level, ..self.warning(detail, fix) }
    }
}

pub async fn check(state_dir: &Path, interfaces: &[String]) -> Result<Vec<Finding>> {
    const AGENT: Check = Check("agent");

    let status = local::status(state_dir);
    let mut findings = host::check(interfaces, status.as_ref().ok()).await?;
    match status {
        Ok(status) if status.ready => {
            findings.push(AGENT.ok(format!("node {} is ready", status.node)));
            let nodes = nodes::Nodes::discover(state_dir, &status, &mut findings);
            let found = vips::check(&nodes, &status);
            // The host's settings alone did not show that the Services need more.
            if found.iter().any(|it| it.check == FORWARDING.0) {
                findings.retain(|it| it.check != FORWARDING.0);
            }
            findings.extend(found);
        }
        Ok(status) => {
            findings.push(AGENT.failure("it is not ready", "wait for it, or see its log"));
            findings
                .extend(status.problems.iter().map(|it| AGENT.split_message(Level::Failure, it)));
        }
        Err(error) if state_dir.join(local::SOCKET).try_exists().unwrap_or(true) => {
            findings.push(AGENT.split_message(Level::Failure, &format!("{error:#}")));
        }
        Err(_) => findings.push(AGENT.ok("none is installed, so only this host was checked")),
    }
    Ok(findings)
}

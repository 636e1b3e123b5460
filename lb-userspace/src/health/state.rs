//! One backend's health, as a state machine over its health checks' results.

use crate::policy::HealthCheckSpec;

/// The default is healthy: the endpoint is Ready, and nothing is known against it.
#[derive(Debug, Default)]
pub struct Health {
    pub is_down: bool,
    /// How many results in a row have spoken against `is_down`.
    streak: u32,
    /// The last failure, until the backend is healthy and has passed since.
    pub error: Option<String>,
    /// It is down only for want of a first success.
    pub is_unproven: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    FirstFailure,
    Down,
    Up,
}

impl Health {
    pub fn down(error: String) -> Self {
        Self { is_down: true, error: Some(error), ..Self::default() }
    }

    pub fn unproven() -> Self {
        Self { is_unproven: true, ..Self::down("its node has just booted".into()) }
    }

    pub fn observe(
        &mut self,
        result: Result<(), String>,
        spec: &HealthCheckSpec,
    ) -> Option<Change> {
        self.streak = if result.is_ok() == self.is_down { self.streak + 1 } else { 0 };
        let rise = if self.is_unproven { 1 } else { spec.rise };
        let change = if self.streak >= if self.is_down { rise } else { spec.fall } {
            (self.is_down, self.streak, self.is_unproven) = (!self.is_down, 0, false);
            Some(if self.is_down { Change::Down } else { Change::Up })
        } else {
            (!self.is_down && self.streak == 1).then_some(Change::FirstFailure)
        };
        if result.is_err() || !self.is_down {
            self.error = result.err();
        }
        change
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::policy::HealthCheckKind;

    /// For each result, `+` or `-`: `!` for a first failure, `v` for down, `^` for up.
    fn changes(results: &str) -> String {
        let second = Duration::from_secs(1);
        let spec = HealthCheckSpec {
            kind: HealthCheckKind::Sctp,
            port: None,
            proxy: lb_common::net::proxy::Version::NONE,
            interval: second,
            timeout: second,
            rise: 2,
            fall: 3,
        };
        let mut health = Health::default();
        let observe = |result| match health
            .observe(if result == '+' { Ok(()) } else { Err("no".into()) }, &spec)
        {
            Some(Change::FirstFailure) => '!',
            Some(Change::Down) => 'v',
            Some(Change::Up) => '^',
            None => '.',
        };
        results.chars().map(observe).collect()
    }

    #[test]
    fn the_first_failure_is_reported_and_removal_waits_for_the_retries() {
        assert_eq!(changes("----"), "!.v.");
        assert_eq!(changes("--+--+"), "!..!..");
    }

    #[test]
    fn a_backend_returns_only_after_passes_in_a_row() {
        assert_eq!(changes("---+-++-"), "!.v...^!");
    }
}

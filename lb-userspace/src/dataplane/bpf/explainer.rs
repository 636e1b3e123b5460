//! Asks the loaded programs what would become of a request.

use anyhow::{Context, Result, ensure};
use aya::programs::{SchedClassifier, TestRun, TestRunOptions};
use lb_common::maps::explain::{Answer, OFFSET, Query};

use super::Pins;

pub struct Explainer(SchedClassifier);

impl Explainer {
    /// Opens the program that was loaded together with those on the hooks.
    pub fn open(pins: &Pins) -> Result<Self> {
        let program = SchedClassifier::from_pin(pins.of("penstock_why"));
        program.map(Self).context("cannot open the programs")
    }

    pub fn ask(&self, query: &Query) -> Result<Answer> {
        let [mut frame, mut out] = [[0; OFFSET + size_of::<Answer>()]; 2];
        frame[OFFSET..][..size_of::<Query>()].copy_from_slice(bytemuck::bytes_of(query));
        let (data_in, data_out) = (Some(&frame[..]), Some(&mut out[..]));
        let run = self.0.test_run(TestRunOptions { data_in, data_out, ..TestRunOptions::new() })?;
        ensure!(run.return_value == 0, "the programs did not understand the question");
        Ok(bytemuck::pod_read_unaligned(&out[OFFSET..]))
    }
}

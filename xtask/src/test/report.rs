//! What a run of the tests has found, and where its time went.

use std::{
    cmp::Reverse,
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};

use super::load::Sample;

#[derive(PartialEq)]
pub enum Outcome {
    Passed,
    Failed,
    /// Why this machine cannot run it.
    LeftOut(String),
}

/// A job that has ended.
pub struct Finished {
    pub stage: String,
    pub name: String,
    pub outcome: Outcome,
    pub wall: Duration,
    pub cpu: Duration,
}

/// Of a job, or of one of several tests in a job. The latter has no CPU time of its own.
struct Time {
    stage: String,
    name: String,
    wall: Duration,
    cpu: Option<Duration>,
}

pub struct Report {
    began: Sample,
    findings: Mutex<Findings>,
}

#[derive(Default)]
struct Findings {
    /// Each stage's row of the table, by its beginning.
    stages: Vec<(Instant, String)>,
    times: Vec<Time>,
    passed: usize,
    failed: Vec<String>,
    left_out: Vec<String>,
}

impl Report {
    pub fn new() -> Self {
        Self { began: Sample::now(), findings: Mutex::default() }
    }

    fn findings(&self) -> MutexGuard<'_, Findings> {
        self.findings.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs a stage that has no jobs.
    pub fn time<T>(&self, stage: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let (began, result) = (Sample::now(), work());
        if let Err(error) = &result {
            self.findings().failed.push(format!("{stage}: {error:#}"));
        }
        self.close(stage, began);
        result
    }

    /// Notes that a stage has ended.
    pub fn close(&self, stage: &str, began: Sample) {
        println!("xtask: {stage} took {} s", began.taken.elapsed().as_secs());
        let row = self.row(stage, began);
        self.findings().stages.push((began.taken, row));
    }

    fn row(&self, stage: &str, began: Sample) -> String {
        let (from, took) = (began.taken - self.began.taken, began.taken.elapsed());
        let idle = Sample::now().idle_percent_since(began);
        format!("{stage:24}{:6} s{:6} s{idle:7} %\n", from.as_secs(), took.as_secs())
    }

    /// `output` is the job's, in which the test harness has a line for each test.
    pub fn add(&self, job: Finished, output: &str) {
        let Finished { stage, name, outcome, wall, cpu } = job;
        let mut findings = self.findings();
        let word = match outcome {
            Outcome::Passed => "ok",
            Outcome::Failed => {
                // The harness ends with a list of them.
                let list = output.split("\nfailures:\n").skip(1).flat_map(|rest| {
                    rest.lines().map_while(|line| line.strip_prefix("    ")).map(str::to_owned)
                });
                let tests = Vec::from_iter(list);
                findings.failed.extend(if tests.is_empty() { vec![name.clone()] } else { tests });
                "FAILED"
            }
            Outcome::LeftOut(reason) => {
                findings.left_out.push(format!("{name}: {reason}"));
                "left out"
            }
        };
        println!("{word:>8} {:6.1} s  {name}", wall.as_secs_f32());

        findings.passed += output.lines().filter_map(count_of_passed).sum::<usize>();
        let tests = output.lines().filter_map(time_of_test).filter(|(test, _)| *test != name);
        findings.times.extend(tests.map(|(test, wall)| Time {
            stage: stage.clone(),
            name: test.into(),
            wall,
            cpu: None,
        }));
        findings.times.push(Time { stage, name, wall, cpu: Some(cpu) });
        findings.times.sort_by_key(|time| Reverse(time.wall));
    }

    /// Every job and test, the slowest first, with tabs between the columns.
    pub fn times(&self) -> String {
        let line = |Time { stage, name, wall, cpu }: &Time| {
            format!("{}\t{}\t{stage}\t{name}\n", seconds(Some(*wall)), seconds(*cpu))
        };
        "wall\tcpu\tstage\tname\n".to_owned()
            + &String::from_iter(self.findings().times.iter().map(line))
    }

    pub fn summary(&self, slowest: usize) -> String {
        let (mut findings, mut text) = (self.findings(), String::new());
        if slowest > 0 && !findings.times.is_empty() {
            text += "\n    Wall     CPU  The slowest, in seconds; target/test-times.tsv has all\n";
        }
        for Time { name, wall, cpu, .. } in findings.times.iter().take(slowest) {
            text += &format!("{:>8}{:>8}  {name}\n", seconds(Some(*wall)), seconds(*cpu));
        }
        text += &format!("\n{:24}{:>8}{:>8}{:>9}\n", "Stage", "Began", "Took", "CPU idle");
        findings.stages.sort();
        text.extend(findings.stages.iter().map(|(_, row)| row.as_str()));
        text += &self.row("all", self.began);
        text += &format!("\n{} passed, {} failed\n", findings.passed, findings.failed.len());
        text.extend(findings.failed.iter().map(|what| format!("Failed: {what}\n")));
        text.extend(findings.left_out.iter().map(|what| format!("Left out: {what}\n")));
        text
    }

    /// Unless it is `strict`, a run passes without what this machine cannot run.
    pub fn verdict(&self, strict: bool) -> Result<()> {
        let findings = self.findings();
        ensure!(findings.failed.is_empty(), "{} failed", findings.failed.len());
        ensure!(!strict || findings.left_out.is_empty(), "this run may leave nothing out");
        Ok(())
    }
}

fn seconds(time: Option<Duration>) -> String {
    time.map(|time| format!("{:.1}", time.as_secs_f32())).unwrap_or_default()
}

/// From `test result: ok. 3 passed; 0 failed; …`.
fn count_of_passed(line: &str) -> Option<usize> {
    line.strip_prefix("test result: ")?.split(' ').nth(1)?.parse().ok()
}

/// From `test NAME ... ok <1.234s>`.
fn time_of_test(line: &str) -> Option<(&str, Duration)> {
    let (name, result) = line.strip_prefix("test ")?.split_once(" ... ")?;
    let time = result.rsplit_once('<')?.1.strip_suffix("s>")?;
    Some((name, Duration::try_from_secs_f64(time.parse().ok()?).ok()?))
}

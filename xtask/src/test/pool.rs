//! Runs jobs as processes, as many at once as the CPUs have time for.
//!
//! Most tests compute in bursts and wait between them, so a fixed number of them would either leave
//! CPUs idle or make deadlines fail. Beyond one job for each CPU, another starts only after a spell
//! in which the machine had time to spare.

use std::{
    collections::{BTreeMap, VecDeque},
    fs::File,
    io::{Read, Seek},
    process::{Child, Command, ExitStatus, Stdio},
    thread::{self, available_parallelism},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use nix::sys::{
    resource::{UsageWho, getrusage},
    time::TimeValLike,
};
use xtask::exit;

use super::{
    load::Sample,
    report::{Finished, Outcome, Report},
    suite::Suite,
};

const POLL: Duration = Duration::from_millis(20);
/// For how long the load is watched before each further job.
const SPELL: Duration = Duration::from_millis(400);
const SPARE_PERCENT: u64 = 15;
/// Beyond one for each CPU. Labs share the kernel's neighbour table and inotify instances.
const MOST_EXTRA_JOBS: usize = 4;

/// The stages of the tests that have asked to be run in another way.
const ALONE: &str = "alone";
const SHARED_CLUSTER: &str = "shared cluster";

pub struct Job {
    stage: String,
    name: String,
    work: Work,
    shows_output: bool,
}

enum Work {
    Command(Box<Command>),
    Tests(Suite, Vec<String>),
}

impl Job {
    pub fn command(stage: &str, name: &str, command: Command) -> Self {
        let work = Work::Command(command.into());
        Self { stage: stage.into(), name: name.into(), work, shows_output: false }
    }

    /// They share one process.
    pub fn tests(stage: &str, suite: &Suite, tests: Vec<String>) -> Self {
        let name = match &tests[..] {
            [test] => test.clone(),
            _ => format!("{} tests of {}", tests.len(), suite.name),
        };
        Self {
            stage: stage.into(),
            name,
            work: Work::Tests(suite.clone(), tests),
            shows_output: false,
        }
    }

    /// Even if it passes.
    pub fn showing_output(self) -> Self {
        Self { shows_output: true, ..self }
    }

    pub fn suite(&self) -> Option<&str> {
        match &self.work {
            Work::Command(_) => None,
            Work::Tests(suite, _) => Some(&suite.name),
        }
    }

    fn start(mut self, in_pool: bool, cpus: usize) -> Result<Running> {
        // Not a pipe, which a daemon that outlives the test would hold open.
        let output = tempfile::tempfile()?;
        let mut made;
        let command = match &mut self.work {
            Work::Command(command) => &mut **command,
            Work::Tests(suite, tests) => {
                let is_shared = self.stage == SHARED_CLUSTER;
                let mut variables = vec![(exit::IN_POOL, (in_pool && !is_shared).to_string())];
                if is_shared {
                    // They mostly wait for pods.
                    variables.push(("RUST_TEST_THREADS", (cpus + 2).to_string()));
                }
                made = suite.command(tests, &variables);
                &mut made
            }
        };
        command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output.try_clone()?);
        let child = command.spawn().with_context(|| format!("cannot run {}", self.name))?;
        Ok(Running { job: self, child, output, began: Instant::now() })
    }
}

struct Running {
    job: Job,
    child: Child,
    output: File,
    began: Instant,
}

impl Running {
    /// Once it has ended: how, and the CPU time of it and of the processes that it has waited for.
    fn poll(&mut self) -> Result<Option<(ExitStatus, Duration)>> {
        let used = || {
            let usage = getrusage(UsageWho::RUSAGE_CHILDREN)?;
            let micros = (usage.user_time() + usage.system_time()).num_microseconds();
            anyhow::Ok(Duration::from_micros(micros.try_into()?))
        };
        let (before, status, after) = (used()?, self.child.try_wait()?, used()?);
        Ok(status.map(|status| (status, after.saturating_sub(before))))
    }

    fn finish(mut self, status: ExitStatus, cpu: Duration, report: &Report) -> Result<()> {
        let mut output = Vec::new();
        self.output.rewind().and_then(|()| self.output.read_to_end(&mut output))?;
        let output = String::from_utf8_lossy(&output);
        let outcome = if status.success() {
            Outcome::Passed
        } else if status.code() == Some(exit::UNAVAILABLE.into()) {
            let reason = output.lines().last().unwrap_or_default();
            Outcome::LeftOut(reason.trim_start_matches("xtask: ").into())
        } else {
            Outcome::Failed
        };
        if self.job.shows_output || outcome != Outcome::Passed {
            println!("──── {} ────\n{output}", self.job.name);
        }
        let (Job { stage, name, .. }, wall) = (self.job, self.began.elapsed());
        report.add(Finished { stage, name, outcome, wall, cpu }, &output);
        Ok(())
    }
}

/// Starts them in order. Those that ask to be alone run at the end.
pub fn run_together(jobs: Vec<Job>, report: &Report) -> Result<()> {
    let alone = run(jobs, true, report)?;
    run_in_turn(alone, report)
}

pub fn run_in_turn(jobs: Vec<Job>, report: &Report) -> Result<()> {
    run(jobs, false, report).map(drop)
}

/// Returns the jobs that have asked to be alone.
fn run(jobs: Vec<Job>, in_pool: bool, report: &Report) -> Result<Vec<Job>> {
    let cpus = available_parallelism()?.get();
    let (least, most) = if in_pool { (cpus, cpus + MOST_EXTRA_JOBS) } else { (1, 1) };
    let (mut waiting, mut running) = (VecDeque::from(jobs), Vec::<Running>::new());
    let (mut alone, mut sharing) = (Vec::new(), None::<(Suite, Vec<String>)>);
    let (mut open_stages, mut spell) = (BTreeMap::new(), Sample::now());

    while !(waiting.is_empty() && running.is_empty()) {
        let mut has_time = false;
        if spell.taken.elapsed() >= SPELL {
            let earlier = std::mem::replace(&mut spell, Sample::now());
            has_time = spell.idle_percent_since(earlier) >= SPARE_PERCENT;
        }
        let has_room = running.len() < if has_time { most } else { least };
        if let Some(job) = waiting.pop_front_if(|_| has_room) {
            spell = Sample::now();
            open_stages.entry(job.stage.clone()).or_insert(spell);
            running.push(job.start(in_pool, cpus)?);
        }
        thread::sleep(POLL);

        for index in (0..running.len()).rev() {
            let Some((status, cpu)) = running[index].poll()? else { continue };
            let ended = running.remove(index);
            let code = status.code().and_then(|code| u8::try_from(code).ok());
            match (code.filter(|_| in_pool), &ended.job.work) {
                (Some(exit::RUN_ALONE), _) => alone.push(Job { stage: ALONE.into(), ..ended.job }),
                (Some(exit::RUN_IN_SHARED_CLUSTER), Work::Tests(suite, tests)) => {
                    sharing.get_or_insert((suite.clone(), Vec::new())).1.extend_from_slice(tests);
                }
                _ => ended.finish(status, cpu, report)?,
            }
        }

        // The shared cluster starts once no other test of its suite can ask for it.
        let is_complete = |(suite, _): &mut (Suite, _)| {
            let mut left = waiting.iter().chain(running.iter().map(|running| &running.job));
            left.all(|job| job.suite() != Some(&suite.name))
        };
        if let Some((suite, tests)) = sharing.take_if(is_complete) {
            waiting.push_front(Job::tests(SHARED_CLUSTER, &suite, tests));
        }
        let is_over = |stage: &String, _: &mut Sample| {
            let mut left = waiting.iter().chain(running.iter().map(|running| &running.job));
            left.all(|job| job.stage != *stage)
        };
        open_stages.extract_if(.., is_over).for_each(|(stage, began)| report.close(&stage, began));
    }
    Ok(alone)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn shell(stage: &str, script: &str) -> Job {
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        Job::command(stage, &format!("the job of {stage}"), command)
    }

    fn report_of(jobs: Vec<Job>) -> Report {
        let report = Report::new();
        run_together(jobs, &report).unwrap();
        report
    }

    #[test]
    fn what_the_machine_cannot_run_is_named_last_and_fails_only_a_strict_run() {
        let unavailable = format!("echo booting; echo xtask: no QEMU; exit {}", exit::UNAVAILABLE);
        let report = report_of(vec![shell("guest", &unavailable), shell("unit", "true")]);
        let summary = report.summary(10);
        assert!(summary.ends_with("\nLeft out: the job of guest: no QEMU\n"), "{summary}");
        assert!(report.verdict(false).is_ok());
        assert!(report.verdict(true).is_err());
    }

    #[test]
    fn a_failure_fails_any_run_and_stops_no_other_job() {
        let passes = "echo 'test a ... ok <0.250s>'; echo 'test result: ok. 1 passed; 0 failed;'";
        let report = report_of(vec![shell("guest", "exit 1"), shell("unit", passes)]);
        let summary = report.summary(10);
        assert!(summary.ends_with("\n1 passed, 1 failed\nFailed: the job of guest\n"), "{summary}");
        assert!(report.verdict(false).is_err());
    }

    #[test]
    fn tests_are_run_again_in_the_way_that_they_ask_for() {
        let dir = tempfile::tempdir().unwrap();
        let script = format!(
            r#"shift 5
            case "${}:$1" in true:lone*) exit {};; true:shared*) exit {};; esac
            echo $(printf '%s\n' "$@" | sort) >>log"#,
            exit::IN_POOL,
            exit::RUN_ALONE,
            exit::RUN_IN_SHARED_CLUSTER,
        );
        let suite = Suite::scripted(dir.path(), &script);
        let job = |test: &str| Job::tests("scenarios", &suite, vec![test.into()]);
        let report = report_of(["lone", "shared1", "plain", "shared2"].map(job).into());
        assert!(report.verdict(true).is_ok());
        let log = fs::read_to_string(dir.path().join("log")).unwrap();
        assert_eq!(log, "plain\nshared1 shared2\nlone\n");
    }
}

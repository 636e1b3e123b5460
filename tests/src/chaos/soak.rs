//! Watches two agents that are never restarted, while all around them changes.

use std::{
    fmt, fs,
    path::Path,
    time::{Duration, Instant},
};

use super::{Run, Schedule, Setup, sleep_until};
use crate::{Agent, Node};

const WATCHED: usize = 2;
const SAMPLES: u32 = 120;
/// So that every table reaches its plateau early.
const SHORT_TIMERS: [&str; 5] = [
    "--linger=2s",
    "--sweep-interval=1s",
    "--tcp-idle=60s",
    "--udp-idle=10s",
    "--max-clients=2048",
];

struct Gauge {
    name: &'static str,
    read: fn(&Probe) -> u64,
    /// It is flat if it grows by no more than this percentage, and `slack` besides.
    percent: u64,
    slack: u64,
}

/// What follows the number of pods and Services, and so the dice, has more room.
const GAUGES: [Gauge; 12] = [
    Gauge { name: "resident KiB", read: |it| it.agent.process("VmRSS"), percent: 5, slack: 0 },
    Gauge { name: "threads", read: |it| it.agent.process("Threads"), percent: 0, slack: 1 },
    Gauge { name: "descriptors", read: |it| it.agent.descriptors(), percent: 0, slack: 16 },
    Gauge { name: "kernel maps, KiB", read: |it| it.agent.map_memory(), percent: 2, slack: 0 },
    Gauge { name: "pins", read: |it| files(&it.agent.path("pins")), percent: 0, slack: 8 },
    Gauge { name: "saved state, KiB", read: |it| it.saved_state(), percent: 50, slack: 0 },
    Gauge { name: "flows", read: |it| it.status("/flows/established"), percent: 30, slack: 200 },
    Gauge { name: "half-open", read: |it| it.status("/flows/half_open"), percent: 30, slack: 100 },
    Gauge { name: "detours", read: |it| it.status("/flows/detours"), percent: 30, slack: 200 },
    Gauge {
        name: "frontends",
        read: |it| it.status("/maps/taken/frontends"),
        percent: 0,
        slack: 4,
    },
    Gauge {
        name: "backends",
        read: |it| it.status("/maps/taken/backends"),
        percent: 100,
        slack: 0,
    },
    Gauge { name: "table lines", read: |it| it.status("/maps/taken/lines"), percent: 50, slack: 0 },
];

/// One look at an agent.
struct Probe<'a> {
    agent: &'a Agent,
    status: serde_json::Value,
}

impl Probe<'_> {
    fn status(&self, pointer: &str) -> u64 {
        self.status.pointer(pointer).and_then(serde_json::Value::as_u64).expect(pointer)
    }

    fn saved_state(&self) -> u64 {
        fs::metadata(self.agent.path("state").join("state.json")).unwrap().len() >> 10
    }
}

fn files(dir: &Path) -> u64 {
    let count = |entry: fs::DirEntry| if entry.path().is_dir() { files(&entry.path()) } else { 1 };
    fs::read_dir(dir).unwrap().flatten().map(count).sum()
}

pub struct Trends(Vec<Trend>);

/// Of the second quarter of the time, and of the last; the first is for warming up. Each figure is a
/// lower quartile, which a leak raises and a passing Service does not.
struct Trend {
    node: String,
    gauge: &'static Gauge,
    early: u64,
    late: u64,
}

/// Returns once `span` is over. The run is still to be finished.
pub fn run(mut setup: Setup, span: Duration, seed: u64, gap: Duration) -> (Run, Trends) {
    setup.flags.extend(SHORT_TIMERS);
    let run = Run::start(setup, &Schedule::filling(span, seed, gap, WATCHED));
    let (watched, began) = (&run.lab().nodes[..WATCHED], Instant::now());
    let look = |Node { agent, .. }: &Node| {
        let probe = Probe { agent, status: agent.status() };
        GAUGES.each_ref().map(|gauge| (gauge.read)(&probe))
    };
    let sample = |number| {
        sleep_until(began + span * number / SAMPLES);
        watched.iter().flat_map(look).collect()
    };
    let samples: Vec<Vec<u64>> = (1..=SAMPLES).map(sample).collect();

    let floor = |quarter: usize, column: usize| {
        let samples = samples.chunks(samples.len() / 4).nth(quarter).unwrap();
        let mut values: Vec<_> = samples.iter().map(|sample| sample[column]).collect();
        values.sort();
        values[values.len() / 4]
    };
    let columns = watched.iter().flat_map(|node| GAUGES.iter().map(move |gauge| (node, gauge)));
    let trends = columns.enumerate().map(|(column, (node, gauge))| Trend {
        node: node.name().into(),
        gauge,
        early: floor(1, column),
        late: floor(3, column),
    });
    let trends = Trends(trends.collect());
    (run, trends)
}

impl Trend {
    fn ceiling(&self) -> u64 {
        self.early + self.early * self.gauge.percent / 100 + self.gauge.slack
    }
}

impl Trends {
    pub fn are_flat(&self) -> bool {
        self.0.iter().all(|trend| trend.late <= trend.ceiling())
    }
}

impl fmt::Display for Trends {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "{:<22}{:>9}{:>9}{:>9}", "", "early", "late", "at most")?;
        self.0.iter().try_for_each(|trend @ Trend { node, gauge, early, late }| {
            let (name, ceiling) = (gauge.name, trend.ceiling());
            let verdict = if *late > ceiling { "  GROWS" } else { "" };
            writeln!(f, "{node:<4}{name:<18}{early:>9}{late:>9}{ceiling:>9}{verdict}")
        })
    }
}

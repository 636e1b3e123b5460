//! What an agent takes while nothing happens.

use std::{
    net::IpAddr,
    thread,
    time::{Duration, Instant},
};

use lab::{Agent, Attach, Lab, Service};

use crate::report::{Figure, Table};

/// It holds a round of health checks, two passes of the flow GC and a new look at the host.
const SPAN: Duration = Duration::from_secs(10);

/// In percent of a CPU, over the next while.
pub fn cpu_share<const N: usize>(agents: [&Agent; N]) -> Figure {
    let (before, began) = (agents.map(Agent::cpu_time), Instant::now());
    thread::sleep(SPAN);
    let used = agents.iter().zip(before).map(|(agent, before)| agent.cpu_time() - before);
    used.map(|used| 100.0 * used.div_duration_f64(began.elapsed())).collect()
}

pub fn mebibytes(kibibytes: u64) -> f64 {
    kibibytes as f64 / 1024.0
}

pub fn run() -> Table {
    let lab = Lab::start(Attach::Native);
    let pods = lab.pods([0, 1, 2]);
    for n in 1..=10 {
        let vips =
            [IpAddr::from([192, 0, 2, 200 + n]), [0x2001, 0xdb8, 0, 0, 0, 0, 2, n.into()].into()];
        lab.apply(&Service::web(&pods).at(&format!("web{n}"), vips));
    }
    let agents = [0, 1, 2].map(|node| &lab.nodes[node].agent);
    // The first announcements are over by then.
    thread::sleep(SPAN);
    let each = |read: fn(&Agent) -> u64| agents.iter().map(|it| mebibytes(read(it))).collect();
    Table::new("Three idle agents with 10 dual-stack Services, at default settings", ["each"])
        .with_rows(
            ["% of a CPU", "resident, MiB", "kernel maps, MiB"],
            &[[cpu_share(agents), each(|it| it.process("VmRSS")), each(Agent::map_memory)]],
        )
}

//! The command line.

mod capture;
mod check;
mod cleanup;
mod doctor;
mod drain;
mod explain;
mod flows;
mod output;
mod selection;
mod status;

use std::{fs, path::PathBuf, process::ExitCode, time::Duration};

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;

use self::output::{Output, complain, print_raw};
use crate::{
    agent::{self, Options, PinDir, StateDir},
    controller::{self, uninstall},
    dataplane::bpf::sys,
    logging::Log,
    shutdown,
    source::kubernetes,
};

/// A pass-through load balancer for Kubernetes Services and plain Linux hosts
#[derive(Parser)]
#[command(name = "penstock", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run this node's share of the load balancer
    #[command(after_help = example("sudo penstock agent --manifests web.yaml"))]
    Agent(Box<Options>),
    /// Give a cluster's Services their addresses, and write their status
    #[command(after_help = example("penstock controller --kubeconfig admin.conf"))]
    Controller(controller::Options),
    /// Print the definitions of Penstock's kinds, for `kubectl apply -f -`
    #[command(after_help = example("penstock crds | kubectl apply -f -"))]
    Crds,
    /// Show what the running agent serves, and what is wrong
    #[command(after_help = example("penstock status --watch"))]
    Status(status::Options),
    /// Say what becomes of a client's packet, by the loaded programs and their maps
    ///
    /// It sends no packet and changes nothing. Exits with 1 if the packet would reach no backend.
    #[command(after_help = example("penstock explain 198.51.100.10:40000 192.0.2.200:80"))]
    Explain(explain::Options),
    /// List the flows that this node holds
    #[command(after_help = example("penstock flows --service shop/web --host 198.51.100.10"))]
    Flows(flows::Options),
    /// Show or save Penstock's packets, as they came and as they left
    #[command(after_help = example(
        "penstock capture --host 192.0.2.200 --drops\npenstock capture --write - | tshark -r -"
    ))]
    Capture(capture::Options),
    /// Check this host and, if an agent runs, probe every VIP and name the hop that fails
    ///
    /// With no agent it only reads. Exits with 1 if it finds a failure.
    #[command(after_help = example("sudo penstock doctor"))]
    Doctor(doctor::Options),
    /// Move this node's addresses and new flows to other nodes, and wait for its flows to end
    ///
    /// The node stays drained, across restarts too, until that is undone.
    #[command(after_help = example("penstock drain --timeout 10m"))]
    Drain {
        /// Take traffic again
        #[arg(long)]
        undo: bool,
        /// Fail if flows are left after this long
        #[arg(long, env = "PENSTOCK_TIMEOUT", value_name = "TIME", default_value = "5m")]
        #[arg(value_parser = humantime::parse_duration)]
        timeout: Duration,
        #[command(flatten)]
        state: StateDir,
        #[command(flatten)]
        output: Output,
    },
    /// Say what would become of the Services in some manifests
    ///
    /// Exits with 0 if all are served, 1 if something is refused, and 2 if input cannot be read.
    #[command(after_help = example("kubectl get services -A -o yaml | penstock check -"))]
    Check {
        /// A file or directory of manifests, or - for standard input
        #[arg(required = true, value_name = "PATH")]
        paths: Vec<PathBuf>,
        #[command(flatten)]
        output: Output,
    },
    /// Remove all that a stopped agent left on this node; that ends its connections
    #[command(after_help = example("sudo penstock cleanup"))]
    Cleanup {
        #[command(flatten)]
        state: StateDir,
        #[command(flatten)]
        pins: PinDir,
        /// Wait this long for a running agent to stop
        #[arg(long, env = "PENSTOCK_WAIT", value_name = "TIME", default_value = "0s")]
        #[arg(value_parser = humantime::parse_duration)]
        wait: Duration,
    },
    /// Take what a stopped controller wrote off a cluster's Services and pods
    #[command(after_help = example("penstock uninstall --namespace penstock-system"))]
    Uninstall(uninstall::Options),
    /// Print what a shell needs to complete these commands
    #[command(after_help = example("source <(penstock completions bash)"))]
    Completions { shell: Shell },
    /// Write the manual pages into a directory
    #[command(hide = true)]
    Man { directory: PathBuf },
    /// Do nothing until told to stop, as a DaemonSet's pod must once its node is clean
    #[command(hide = true)]
    Pause,
}

pub fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Check { paths, output } => return check::run(&paths, output.output),
        Command::Status(options) => status::run(&options),
        Command::Explain(options) => explain::run(&options),
        Command::Flows(options) => flows::run(&options),
        Command::Capture(options) => block_on(capture::run(&options)),
        Command::Doctor(options) => block_on(doctor::run(&options)),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "penstock", &mut script);
            print_raw(script).context("cannot print")
        }
        Command::Man { directory } => fs::create_dir_all(&directory)
            .and_then(|()| clap_mangen::generate_to(Cli::command(), &directory))
            .with_context(|| format!("cannot write to {}", directory.display())),
        Command::Drain { undo, timeout, state, output } => {
            drain::run(&state.state_dir, undo, timeout, output.output)
        }
        Command::Cleanup { state, pins, wait } => {
            block_on(cleanup::run(&state.state_dir, &pins.pin_dir, wait))
        }
        Command::Crds => print_raw(kubernetes::CRDS).or(Ok(())),
        Command::Pause => block_on(async {
            shutdown::requested()?.await;
            Ok(())
        }),
        Command::Controller(options) => {
            options.log.start(false);
            block_on(controller::run(options))
        }
        Command::Uninstall(options) => {
            Log::DEFAULT.start(false);
            block_on(uninstall::run(options))
        }
        Command::Agent(options) => {
            sys::share_heap();
            options.log.start(options.trace_packets);
            block_on(agent::run(*options))
        }
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    complain(format!("{error:#}"), ExitCode::FAILURE)
}

/// The agent's loop gets this thread to itself, so a long pass delays no heartbeat or health check.
fn block_on(command: impl Future<Output = Result<()>>) -> Result<()> {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    builder.worker_threads(2).enable_all().build()?.block_on(command)
}

fn example(lines: &str) -> String {
    format!("Example:\n  {}", lines.replace('\n', "\n  "))
}

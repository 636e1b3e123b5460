//! Compiles the programs that the benchmark embeds.

#[path = "../lb-ebpf/compile.rs"]
mod compile;

fn main() -> std::process::ExitCode {
    compile::object("feeder")
}

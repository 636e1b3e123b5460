//! Compiles the programs that the agent embeds.

#[path = "../lb-ebpf/compile.rs"]
mod compile;

fn main() -> std::process::ExitCode {
    compile::object("datapath")
}

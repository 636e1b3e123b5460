fn main() -> std::process::ExitCode {
    penstock::main()
}

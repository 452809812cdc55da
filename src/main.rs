//! execd: isolated shell sessions over HTTP.

fn main() -> std::process::ExitCode {
    execd::main()
}

//! The fork server and the sandboxes' init, without the rest of the daemon.

fn main() -> std::process::ExitCode {
    execd_bwrap::run_as_small_program()
}

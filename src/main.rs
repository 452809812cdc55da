//! execd: isolated shell sessions over HTTP.

fn main() -> std::process::ExitCode {
    // `scripts/dist/build.sh` sets both, so that its daemon is one file.
    #[cfg(embed_init)]
    execd_bwrap::embed_small_program(include_bytes!(env!("EMBED_INIT")));
    execd::main()
}

//! The fork server: a process with one thread that holds a template of the filesystem, and starts
//! every sandbox from it.

mod client;
mod launch;
mod read_only_program;
mod server;
mod small_program;
mod template;

pub use self::client::ForkServer;
pub use self::launch::{Launch, explain};
pub use self::server::{COMMAND, ForkRequest, serve};
pub use self::small_program::{BUILD, embed as embed_small_program, is_present as has_small_program};
pub use self::template::make_devices;

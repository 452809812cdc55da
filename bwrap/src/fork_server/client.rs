//! The daemon's handle on its fork servers, which it starts, and replaces when they are stale or dead.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::process::Child;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use execd_sys::IoContext;
use execd_sys::frames::{Incoming, Outgoing};
use execd_sys::process::host::Claim;
use execd_sys::process::{SubordinateIds, subcommand};
use parking_lot::{Mutex, MutexGuard};
use tokio::runtime::Handle;

use super::launch::{Launch, SandboxProcess};
use super::server::{COMMAND, CONTAINERS, ForkReply, ForkRequest, IN_USER_NAMESPACE};

/// A fork takes well under a millisecond. A server that takes this long has been stopped.
const REPLY_TIMEOUT: Duration = Duration::from_secs(5);

/// A server does at most a tenth of the work of a session, so one keeps up with this many cores.
const CORES_PER_SERVER: usize = 8;

pub struct ForkServer {
    is_for_containers: bool,
    /// Each starts when all before it are busy.
    servers: Vec<Mutex<Option<Running>>>,
    /// Spreads the launches that find every server busy.
    waiters: AtomicUsize,
}

impl Default for ForkServer {
    fn default() -> Self {
        let cores = Handle::try_current().map_or(1, |runtime| runtime.metrics().num_workers());
        let servers = (0..cores.div_ceil(CORES_PER_SERVER)).map(|_| Mutex::default()).collect();
        Self { is_for_containers: false, servers, waiters: AtomicUsize::new(0) }
    }
}

struct Running {
    child: Child,
    socket: UnixStream,
    /// Its template shows the host's mounts as of this epoch or later.
    epoch: u64,
    _claim: Claim,
}

/// The daemon's ends of a new sandbox's socket and error pipe, and the fds that the request carries.
struct Channels {
    socket: UnixStream,
    errors: OwnedFd,
    sent: Vec<OwnedFd>,
}

impl Channels {
    fn new(program: Option<&File>) -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        let (errors, errors_end) = io::pipe()?;
        let mut sent = vec![theirs.into(), errors_end.into()];
        sent.extend(program.map(File::try_clone).transpose()?.map(OwnedFd::from));
        Ok(Self { socket, errors: errors.into(), sent })
    }
}

impl ForkServer {
    /// A server whose template and bounding set leave setuid programs working.
    pub fn for_containers() -> Self {
        Self { is_for_containers: true, ..Self::default() }
    }

    fn free_server(&self) -> MutexGuard<'_, Option<Running>> {
        self.servers.iter().find_map(Mutex::try_lock).unwrap_or_else(|| {
            self.servers[self.waiters.fetch_add(1, Ordering::Relaxed) % self.servers.len()].lock()
        })
    }

    /// This blocks.
    pub fn launch(&self, request: &ForkRequest, program: Option<&File>, epoch: u64) -> io::Result<Launch> {
        let mut running = self.free_server();
        if running.take_if(|server| server.epoch < epoch).is_some() {
            // One that is seldom used would keep filesystems busy that the host has unmounted.
            for mut other in self.servers.iter().filter_map(Mutex::try_lock) {
                other.take_if(|server| server.epoch < epoch);
            }
        }
        let mut attempt = || {
            // This comes first, so that a lack of fds is not taken for a dead server.
            let channels = match Channels::new(program).context("connect to a new sandbox") {
                Ok(channels) => channels,
                Err(error) => return Ok(Err(error)),
            };
            let is_new = running.is_none();
            let server = match running.take() {
                Some(server) => server,
                None => Running::start(epoch, self.is_for_containers).context("start the fork server")?,
            };
            let launched = server.ask(request, channels, is_new).context("reach the fork server")?;
            // One that refuses may have no template, so the next launch tries a new one.
            *running = Some(server).filter(|_| launched.is_ok());
            io::Result::Ok(launched)
        };
        attempt().or_else(|error| {
            tracing::warn!(%error, "starting another fork server");
            attempt()
        })?
    }
}

impl Running {
    fn start(epoch: u64, is_for_containers: bool) -> io::Result<Self> {
        // The smallest images lack these, and nothing can make them under a read-only root.
        for (mount_point, mode) in [("/run", 0o755), ("/tmp", 0o1777)] {
            let _ = fs::create_dir(mount_point)
                .and_then(|()| fs::set_permissions(mount_point, Permissions::from_mode(mode)));
        }
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_read_timeout(Some(REPLY_TIMEOUT))?;
        let claim = Claim::before_start();
        let mut command = subcommand(COMMAND, theirs);
        command.args(is_for_containers.then_some(CONTAINERS));
        if let Some(ids) = SubordinateIds::get().filter(|_| is_for_containers) {
            ids.start_as_container_root(command.arg(IN_USER_NAMESPACE));
        }
        let child = command.spawn()?;
        Ok(Self { _claim: claim.on(child.id().cast_signed()), child, socket, epoch })
    }

    /// The outer error means that the server is lost.
    fn ask(&self, request: &ForkRequest, channels: Channels, is_new: bool) -> io::Result<io::Result<Launch>> {
        let Channels { socket, errors, sent } = channels;
        let claim = Claim::before_start();
        let mut incoming = Incoming::default();
        Outgoing::new(0, request, sent)?.send(&self.socket)?;
        while incoming.fill(&self.socket)? {
            if let Some((_, answer, _)) = incoming.next_frame::<ForkReply>()? {
                let launch = |pid| Launch {
                    socket,
                    errors,
                    process: SandboxProcess::new(pid, claim.on(pid)),
                    is_init: matches!(request, ForkRequest::Init { .. }),
                    epoch: self.epoch,
                    is_from_new_template: is_new,
                };
                return Ok(answer.map_err(io::Error::from).map(launch));
            }
        }
        Err(io::ErrorKind::BrokenPipe.into())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

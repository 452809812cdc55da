//! PID 1 of a sandbox: the fork server's program, forked from it or started under a hidden command.
//!
//! Init has one thread. It finishes the sandbox's filesystem, starts the workload's processes with
//! their privileges dropped, reaps them and stops them. It exits when the daemon closes its socket,
//! and the kernel then kills everything else in the namespace.
//!
//! Init keeps the capability to mount, since layers are swapped under a live session. The workload
//! cannot reach it: the kernel refuses signals to PID 1, and refuses `ptrace` and `/proc/1/*` to a
//! process with fewer capabilities.

mod attach;
mod container;
mod context;
mod discarded;
pub mod etc;
mod fixtures;
mod freezer;
mod idmap;
pub mod mounting;
mod own_cgroups;
mod pause;
mod proc_covers;
mod processes;
mod scratch;
mod start;
mod workload;

use std::collections::HashMap;
use std::io::{self, Stdin};
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use execd_sys::frames::{Incoming, Outgoing};
use execd_sys::process::raw::{detach, release_freed_memory};
use execd_sys::process::{Exit, ProcessSpec, SpawnError, Spawned, Stop, signal_group, table};
use execd_sys::{Failure, IoContext};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{
    DumpableBehavior, PidfdFlags, WaitOptions, getpid, pidfd_open, set_dumpable_behavior, wait,
};

use self::attach::Mounts;
pub use self::context::InitContext;
pub use self::fixtures::{inbound_path, outbound_path};
use self::freezer::Freezer;
use self::pause::Pause;
pub use self::start::{fork, run_under};
use self::workload::Workload;
use crate::protocol::{Reply, Request, Setup};

pub(crate) const COMMAND: &str = "--sandbox-init";
/// How often a stop is advanced after its grace period, if no child exits.
const STOP_POLL_INTERVAL: Duration = Duration::from_millis(10);
/// Init gives freed memory back once it has been idle for this long, so that no request waits for that.
const RELEASE_DELAY: Duration = Duration::from_millis(200);

pub(crate) fn serve(context: &InitContext) -> io::Result<()> {
    // Outside a pid namespace of its own, pausing "every process" would reach the host's.
    if !getpid().is_init() {
        return Err(io::Error::other("the sandbox's init must be PID 1"));
    }
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    rustix::thread::set_name(c"execd-init")?;
    rustix::process::setsid()?;
    workload::drop_unused_capabilities(context).context("drop init's capabilities")?;

    // The daemon reads standard error only during the start, since a pipe would cost it an fd
    // for each session.
    std::panic::set_hook(Box::new(|panic| {
        report_fatal(Failure { message: panic.to_string().replace('\n', " "), errno: None });
    }));
    serve_requests(context).inspect_err(|error| report_fatal(error.into()))
}

fn report_fatal(failure: Failure) {
    // A child has the socket too, until its exec.
    if getpid().is_init() {
        let _ = Outgoing::new(0, &Reply::Fatal(failure), Vec::new())
            .and_then(|mut frame| frame.send(io::stdin()));
    }
}

fn serve_requests(context: &InitContext) -> io::Result<()> {
    let socket = io::stdin();
    let mut incoming = Incoming::default();
    loop {
        if let Some((id, Request::Prepare(setup), procs_files)) = incoming.next_frame()? {
            return Init::prepare(socket, id, context, setup, procs_files?)?.serve(incoming);
        }
        if !incoming.fill(&socket)? {
            return Ok(());
        }
    }
}

struct Init<'a> {
    socket: Stdin,
    /// Readable when a child has ended.
    exits: SignalFd,
    mounts: Mounts<'a>,
    /// Set after a failed attach. Masks may be missing, so no process may start.
    is_half_attached: bool,
    workload: Workload,
    /// The id of the request that started each child.
    children: HashMap<i32, u64>,
    stops: Vec<(u64, Stop)>,
    freezer: Option<Freezer>,
    pause: Option<Pause>,
    /// Kept open for the daemon, which has many sandboxes and one limit on fds.
    _held: Vec<OwnedFd>,
}

impl<'a> Init<'a> {
    fn prepare(
        socket: Stdin,
        id: u64,
        context: &'a InitContext,
        setup: Setup,
        mut procs_files: Vec<OwnedFd>,
    ) -> io::Result<Self> {
        let mut held = procs_files.split_off(procs_files.len().saturating_sub(setup.cgroups.len()));
        let freezer = if setup.has_freezer { Freezer::take_from(&mut procs_files) } else { None };
        let proc = fixtures::mount_proc()?;
        let shows_own_cgroups = own_cgroups::show(&setup.cgroups)?;
        let workload = Workload::new(&setup, context, &proc, procs_files, shows_own_cgroups)?;
        // A private network needs its own `/sys` in every profile.
        if setup.config.container || !setup.config.share_net {
            container::mount_masked_sys()?;
        }
        if setup.config.container {
            container::mount_dev().context("mount /dev")?;
        }
        let mut mounts = Mounts::new(context, &setup)?;
        let fixtures = fixtures::install(&mut mounts, &setup, workload.owner())?;
        // Last, since leaving the host's files copies each mount in `/proc`.
        if setup.config.container {
            // Whatever uid it starts with, the workload may become root.
            proc_covers::install(0)?;
            container::mask_under("/proc")?;
        } else {
            proc_covers::install(workload.owner().0)?;
        }
        let pidfd =
            pidfd_open(getpid(), PidfdFlags::empty()).context("open a pidfd (Linux 5.12 is needed)")?;
        let exits = SigSet::from(Signal::SIGCHLD);
        exits.thread_block()?;
        let exits = SignalFd::with_flags(&exits, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        let spools = [fixtures.inbound, fixtures.outbound];
        let mut fds = vec![pidfd, spools[0].try_clone()?, spools[1].try_clone()?];
        let prepared =
            Reply::Prepared { home: fixtures.home, spools: spools.each_ref().map(AsRawFd::as_raw_fd) };
        held.extend(spools);
        let init = Self {
            socket,
            exits,
            mounts,
            is_half_attached: false,
            workload,
            children: HashMap::new(),
            stops: Vec::new(),
            freezer,
            pause: None,
            _held: held,
        };
        // The relay's sockets pin the namespace of a network that has a name server.
        if !setup.config.share_net && setup.config.name_server.is_none() {
            fds.push(std::fs::File::open("/proc/self/ns/net")?.into());
        }
        init.reply(id, &prepared, fds)?;
        Ok(init)
    }

    fn serve(mut self, mut incoming: Incoming) -> io::Result<()> {
        let mut has_released_memory = false;
        loop {
            let kill_time = self.stops.iter().map(|(_, stop)| stop.kill_time()).min();
            let timeout = kill_time
                .map(|at| at.saturating_duration_since(Instant::now()).max(STOP_POLL_INTERVAL))
                .or((!has_released_memory).then_some(RELEASE_DELAY))
                .and_then(|timeout| Timespec::try_from(timeout).ok());
            let mut ready =
                [PollFd::new(&self.socket, PollFlags::IN), PollFd::new(&self.exits, PollFlags::IN)];
            rustix::io::retry_on_intr(|| poll(&mut ready, timeout.as_ref()))?;
            let [has_request, has_signal] = ready.map(|fd| !fd.revents().is_empty());
            has_released_memory = !has_request && !has_signal && self.stops.is_empty();
            if has_released_memory {
                release_freed_memory();
            }
            if has_signal {
                self.reap()?;
            }
            if has_request && !incoming.fill(&self.socket)? {
                return Ok(());
            }
            while let Some((id, request, fds)) = incoming.next_frame()? {
                if matches!(request, Request::Exit) {
                    return self.end_processes(id);
                }
                match fds.and_then(|fds| self.handle(id, request, fds)) {
                    Ok(Some((reply, fds))) => self.reply(id, &reply, fds)?,
                    Ok(None) => {}
                    Err(error) => self.reply(id, &Reply::Failed((&error).into()), Vec::new())?,
                }
            }
            if self.stops.is_empty() {
                continue;
            }
            let spawned = self.spawned();
            let finished: Vec<_> =
                self.stops.extract_if(.., |(_, stop)| stop.advance(Some(&spawned))).collect();
            for (id, _) in finished {
                self.reply(id, &Reply::Done, Vec::new())?;
            }
        }
    }

    /// Returns the reply, or `None` if it is sent apart.
    fn handle(
        &mut self,
        id: u64,
        request: Request,
        fds: Vec<OwnedFd>,
    ) -> io::Result<Option<(Reply, Vec<OwnedFd>)>> {
        let reply = match request {
            Request::Prepare(_) | Request::Exit => {
                return Err(io::Error::other("the request is out of order"));
            }
            Request::Attach(plan) => {
                self.is_half_attached = true;
                self.mounts.attach(plan)?;
                self.is_half_attached = false;
                return self.mounts.describe(true).map(Some);
            }
            Request::MountDetached(mount) => {
                return Ok(Some((Reply::Done, vec![self.mounts.detached(&mount)?])));
            }
            Request::Swap { mounts, kill, shell } => {
                let must_wait = kill && processes::count_besides(shell) > 0;
                self.mounts.swap(&mounts, fds, || {
                    if must_wait {
                        processes::kill_all();
                    } else if kill {
                        // A trap could write to the new layers, and an exit now would slow the unmount.
                        processes::stop_all();
                    }
                })?;
                // A failure from here on would tell the daemon that nothing has changed.
                if must_wait {
                    let _ = self.reap_all();
                }
                let (reply, fds) = self.describe_change(true);
                self.reply_before_work(id, &reply, fds).expect("the daemon hears of a swap");
                if kill && !must_wait {
                    processes::kill_all();
                }
                return Ok(None);
            }
            Request::RotateUpper { index, new, old } => {
                let changed = self.mounts.rotate_upper(index, &new, &old);
                return Ok(Some(self.describe_change(changed)));
            }
            Request::Describe => return self.mounts.describe(false).map(Some),
            Request::Refresh => self.mounts.refresh().map(|()| Reply::Done)?,
            Request::Spawn(..) if self.is_half_attached => {
                return Err(io::Error::other("the sandbox lacks some of its mounts"));
            }
            // The child would be frozen before its exec, for which init waits.
            Request::Spawn(..) if matches!(self.pause, Some(Pause::Frozen { .. })) => {
                return Err(io::Error::other("the sandbox is paused"));
            }
            Request::Spawn(spec, numbers) => {
                match self.workload.spawn(ProcessSpec { fds: numbers.into_iter().zip(fds).collect(), ..spec })
                {
                    Ok(pid) => {
                        self.children.insert(pid, id);
                        Reply::Pid(pid)
                    }
                    Err(SpawnError::Directory(_, error)) => {
                        Reply::BadDirectory(error.raw_os_error().unwrap_or(libc::EINVAL))
                    }
                    Err(SpawnError::Io(error)) => return Err(error),
                }
            }
            Request::Stop { leader, scope } => {
                let is_reaped = !self.children.contains_key(&leader);
                self.stops.push((id, Stop::begin(scope, leader, is_reaped, Some(&self.spawned()))));
                return Ok(None);
            }
            Request::KillGroup(group) => {
                signal_group(group, rustix::process::Signal::KILL);
                Reply::Done
            }
            Request::ControlJobs(leader, control) => {
                if self.children.contains_key(&leader) {
                    control.apply(leader);
                }
                Reply::Done
            }
            Request::OpenSocket(kind) => return Ok(Some((Reply::Done, vec![kind.open()?]))),
            Request::Pause => self.pause().map(|()| Reply::Done)?,
            Request::Resume => {
                self.pause = None;
                Reply::Done
            }
            Request::ProcessCount { besides } => Reply::Count(processes::count_besides(besides)),
            Request::MountUsers { mounts, shell } => self.mount_users(&mounts, shell)?,
            Request::PauseAndListUsers { shell, .. } if processes::count_besides(shell) == 0 => {
                Reply::Names(Vec::new())
            }
            Request::PauseAndListUsers { mounts, shell } => {
                self.pause().and_then(|()| self.mount_users(&mounts, shell))?
            }
        };
        Ok(Some((reply, Vec::new())))
    }

    /// The daemon must hear of a change even without the fds, for which it then asks again.
    fn describe_change(&mut self, changed: bool) -> (Reply, Vec<OwnedFd>) {
        let without_fds =
            |_| (Reply::Mounted { in_memory: Vec::new(), changed, numbers: Vec::new() }, Vec::new());
        self.mounts.describe(changed).unwrap_or_else(without_fds)
    }

    fn spawned(&self) -> Spawned {
        Spawned { pids: self.children.keys().copied().collect(), is_container: self.workload.is_container }
    }

    fn pause(&mut self) -> io::Result<()> {
        if self.pause.is_none() {
            self.pause = Some(Pause::begin(self.freezer.as_ref())?);
        }
        Ok(())
    }

    fn mount_users(&self, mounts: &[usize], shell: Option<i32>) -> io::Result<Reply> {
        let mount_ids = self.mounts.ids(mounts)?;
        Ok(Reply::Names(self.workload.as_inspector(|| processes::mount_users(&mount_ids, shell))))
    }

    /// As `Request::Exit`.
    fn end_processes(&mut self, id: u64) -> io::Result<()> {
        self.children.clear();
        processes::kill_all();
        if self.reap_all()? { self.reply_before_work(id, &Reply::Done, Vec::new()) } else { Ok(()) }
    }

    /// Waits, for a bounded time, until no process is left. Returns whether that is so.
    fn reap_all(&mut self) -> io::Result<bool> {
        let deadline = Instant::now() + table::SIGNAL_TIMEOUT;
        while self.reap()? {
            let Some(left) = deadline.checked_duration_since(Instant::now()) else { return Ok(false) };
            let _ =
                poll(&mut [PollFd::new(&self.exits, PollFlags::IN)], Timespec::try_from(left).ok().as_ref());
        }
        Ok(true)
    }

    /// Returns whether any child remains.
    fn reap(&mut self) -> io::Result<bool> {
        self.exits.read_signal()?;
        loop {
            let (pid, status) = match wait(WaitOptions::NOHANG) {
                Ok(Some(ended)) => ended,
                outcome => return Ok(outcome.is_ok()),
            };
            if status.stopped() {
                // Only a thread that a pause has traced reports this.
                if self.pause.is_none() {
                    detach(pid.as_raw_pid());
                }
            } else if let Some(id) = self.children.remove(&pid.as_raw_pid()) {
                let by_signal = || Exit::Signal(status.terminating_signal().unwrap_or(0));
                self.reply(
                    id,
                    &Reply::Exited(status.exit_status().map_or_else(by_signal, Exit::Code)),
                    Vec::new(),
                )?;
            }
        }
    }

    /// The kernel tends to wake the daemon on this core, where it would wait for the work that follows.
    fn reply_before_work(&self, id: u64, reply: &Reply, fds: Vec<OwnedFd>) -> io::Result<()> {
        self.reply(id, reply, fds).map(|()| std::thread::yield_now())
    }

    fn reply(&self, id: u64, reply: &Reply, fds: Vec<OwnedFd>) -> io::Result<()> {
        Outgoing::new(id, reply, fds)?.send(&self.socket)
    }
}

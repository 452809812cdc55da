//! The daemon's handle on a running sandbox.

use std::io;
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use execd_layers::{LayerStore, LowerLayer, Markers};
use execd_sys::fs::View;
use execd_sys::process::terminal::{self, JobControl};
use execd_sys::process::{BoxFuture, Executor, Process, ProcessSpec, Seccomp, SpawnError, StopScope};
use execd_sys::socket::SocketKind;
use execd_sys::{IoContext, before_any_change, is_out_of_fds};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{oneshot, watch};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use crate::backend::Isolator;
use crate::cgroup::{Cgroups, Group, affinity};
use crate::config::{Mount, MountPlan, SandboxConfig};
use crate::fd_cache::Cached;
use crate::fork_server::{Launch, explain};
use crate::init::etc::AccountNames;
use crate::init_handle::InitHandle;
use crate::layout::Host;
use crate::protocol::{Reply, Request, Setup};
use crate::root::Root;
use crate::rpc::{Answer, Rpc};

/// How often to ask for the view again while the daemon is out of fds. No event says when that ends.
const DESCRIBE_RETRY: Duration = Duration::from_millis(20);
/// Init may be stopped, or waiting for a filesystem, and the processes go on meanwhile.
const EXIT_TIMEOUT: Duration = Duration::from_millis(50);

/// A directory that the daemon and the workload both reach.
pub struct Spool {
    pub handle: Cached<OwnedFd>,
    /// Where the workload finds it.
    pub path: PathBuf,
}

/// Init's answer to `Sandbox::exit`.
pub struct Exiting(oneshot::Receiver<Answer>);

impl Exiting {
    /// Whether init has reported in time that the processes are gone. If not, it must be killed.
    pub async fn wait(self) -> bool {
        matches!(timeout(EXIT_TIMEOUT, self.0).await, Ok(Ok((Reply::Done, _))))
    }
}

/// A sandbox. Dropping it kills every process inside.
pub struct Sandbox {
    rpc: Rpc,
    init: Arc<InitHandle>,
    home: PathBuf,
    inbound: Spool,
    outbound: Spool,
    /// Locked while it is opened again, so that the mounts do not change meanwhile.
    view: Mutex<Option<Cached<View>>>,
    group: Weak<Group>,
    discarded_layers: Option<PathBuf>,
    gone: watch::Receiver<()>,
    epoch: u64,
}

impl Sandbox {
    /// It sees the host's mounts as of `epoch` or later. Layers that belong in memory go to `layer_store` if a
    /// tmpfs cannot hold them.
    pub async fn start(
        isolator: Arc<dyn Isolator>,
        config: SandboxConfig,
        seccomp: Seccomp,
        cgroups: Arc<Cgroups>,
        host: Arc<Host>,
        epoch: u64,
        layer_store: Option<Arc<LayerStore>>,
    ) -> io::Result<Self> {
        let millicpus = config.limits.millicpus;
        let launch = move || {
            let mut group = (!config.limits.is_empty()).then(|| cgroups.create(config.limits)).transpose()?;
            let mut procs_files = group.as_ref().map(Group::procs_files).transpose()?.unwrap_or_default();
            let freezer = group.as_ref().and_then(Group::open_freezer).transpose()?;
            let has_freezer = freezer.is_some();
            procs_files.extend(freezer.into_iter().flatten());
            procs_files.extend(group.iter_mut().flat_map(Group::take_locks));
            let home = config.home.as_deref().filter(|_| config.root == Root::Host);
            let (launch, in_home) =
                host.launch(epoch, home, |epoch| isolator.launch(config.share_net, epoch))?;
            let fd_limit = execd_sys::fd::raise_fd_limit();
            let account_names = AccountNames::of(&config);
            let cgroups = group.as_ref().map(Group::directories).unwrap_or_default();
            // On a full disk, a tmpfs that serves most work is better than no sandbox.
            let discarded = layer_store
                .filter(|_| !Markers::fit_in_memory())
                .and_then(|store| store.temporary_directory().ok());
            let discarded_layers = discarded.as_deref().map(LowerLayer::directory);
            let setup = Setup {
                config,
                in_home,
                cgroups,
                discarded_layers,
                account_names,
                seccomp,
                fd_limit,
                has_freezer,
            };
            io::Result::Ok((launch, setup, group.map(Arc::new), procs_files, discarded))
        };
        let (Launch { socket, errors, process, is_init, epoch, .. }, setup, group, procs_files, discarded) =
            spawn_blocking(launch).await??;
        let discarded_layers = setup.discarded_layers.clone();
        let (rpc, relay) = Rpc::new(socket)?;

        let prepared = rpc.call(Request::Prepare(setup), procs_files, None).await;
        let (home, spools, mut fds) = match prepared {
            Ok((Reply::Prepared { home, spools }, fds)) => {
                (home, spools, fds.context("receive the sandbox's descriptors")?.into_iter())
            }
            Ok(_) => return Err(unexpected()),
            Err(error) if rpc.fatal().is_some() => return Err(error),
            Err(error) => return Err(explain(errors, error).await),
        };
        let (Some(init), Some(inbound), Some(outbound), network) =
            (fds.next(), fds.next(), fds.next(), fds.next())
        else {
            return Err(unexpected());
        };
        let init = Arc::new(match is_init {
            true => InitHandle::Child(Mutex::new(process.pid())),
            false => InitHandle::Pidfd(init),
        });
        if let (Some(group), Some(millicpus)) = (&group, millicpus) {
            // The limit holds without it.
            if let Err(error) = init.pid().and_then(|init| affinity::pin(group, init, millicpus)) {
                tracing::warn!(%error, "a sandbox with a CPU limit sees every processor");
            }
        }
        let weak_group = group.as_ref().map_or_else(Weak::new, Arc::downgrade);
        let (alive, gone) = watch::channel(());
        let watched = init.clone();
        tokio::spawn(async move {
            // The socket closes when init ends, so waiting for that takes no further fd.
            let _ = relay.await;
            watched.release();
            process.wait().await;
            // A private network stays pinned, and the cgroups stay, for as long as any process does.
            if network.is_some() || group.is_some() {
                let _ = spawn_blocking(move || drop((network, group))).await;
            }
            drop(discarded);
            drop(alive);
        });
        let spool = |number, fd, path| {
            let handle =
                Cached::new(&init, vec![number], vec![fd], |mut fds| fds.pop().ok_or_else(unexpected));
            handle.map(|handle| Spool { handle, path })
        };
        let inbound = spool(spools[0], inbound, crate::init::inbound_path())?;
        let outbound = spool(spools[1], outbound, crate::init::outbound_path())?;
        Ok(Self {
            rpc,
            init,
            home,
            inbound,
            outbound,
            view: Mutex::default(),
            group: weak_group,
            discarded_layers,
            gone,
            epoch,
        })
    }

    /// The epoch of the host's mount table when the sandbox started. See `Layout::epoch`.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// The cgroups of a sandbox with limits.
    pub fn group(&self) -> Option<Arc<Group>> {
        self.group.upgrade()
    }

    /// Where its home and its other layers that are not stored lie, if they are on disk and not in memory.
    pub fn discarded_layers(&self) -> Option<&Path> {
        self.discarded_layers.as_deref()
    }

    /// The workload's home directory.
    pub fn home(&self) -> &Path {
        &self.home
    }

    /// Files for the workload, which can read them but change nothing.
    pub fn inbound(&self) -> &Spool {
        &self.inbound
    }

    /// Files from the workload. Trust nothing in it.
    pub fn outbound(&self) -> &Spool {
        &self.outbound
    }

    /// It has none until mounts are attached.
    pub fn view(&self) -> io::Result<Arc<View>> {
        self.lock_view().as_ref().ok_or_else(|| io::Error::other("the sandbox has no filesystem"))?.get()
    }

    fn lock_view(&self) -> MutexGuard<'_, Option<Cached<View>>> {
        self.view.lock()
    }

    fn receive_view(&self, in_memory: Vec<usize>, numbers: Vec<RawFd>, fds: Vec<OwnedFd>) -> io::Result<()> {
        let view = Cached::new(&self.init, numbers, fds, move |fds| View::new(in_memory.clone(), fds))?;
        self.set_view(Some(view));
        Ok(())
    }

    fn set_view(&self, view: Option<Cached<View>>) {
        let old = std::mem::replace(&mut *self.lock_view(), view);
        old.and_then(Cached::unless_shared).into_iter().for_each(close_in_background);
    }

    async fn call(&self, request: Request) -> io::Result<Answer> {
        self.rpc.call(request, Vec::new(), None).await
    }

    pub async fn attach(&self, plan: MountPlan) -> io::Result<()> {
        self.fetch_view(Request::Attach(plan)).await
    }

    /// An overlay whose layer is on disk, for a later `swap`. Closing it unused can block.
    pub async fn mount_detached(&self, mount: Mount) -> io::Result<OwnedFd> {
        self.call(Request::MountDetached(mount)).await?.1?.pop().ok_or_else(unexpected)
    }

    /// Puts each mount in place of the one at its index. Whatever still uses an old one keeps it,
    /// unless `kill` ends every process first. `detached` is empty, or has each from `mount_detached`.
    /// `shell` is one that is idle. After an error, ask [`execd_sys::mounts_unchanged`].
    pub async fn swap(
        &self,
        mounts: Vec<(usize, Mount)>,
        detached: Vec<OwnedFd>,
        kill: bool,
        shell: Option<i32>,
    ) -> io::Result<()> {
        self.prepare_for_new_view()?;
        match self.rpc.exchange(Request::Swap { mounts, kill, shell }, detached, None).await? {
            (Reply::Failed(failure), _) => Err(before_any_change(&failure.into())),
            answer => self.replace_view(answer).await.map(drop),
        }
    }

    /// Replaces the overlay `old`, so that nothing can write to its layer again. Returns false if
    /// that cannot be done. After an error, ask [`execd_sys::mounts_unchanged`].
    pub async fn rotate_upper(&self, index: usize, new: Mount, old: Mount) -> io::Result<bool> {
        self.prepare_for_new_view()?;
        // Init cannot release the old overlay while the daemon's view has an fd on it.
        drop(self.lock_view().take());
        self.replace_view(self.call(Request::RotateUpper { index, new, old }).await?).await
    }

    /// Comes before a change of mounts, and fails if the daemon has too few free fds to receive the new view.
    fn prepare_for_new_view(&self) -> io::Result<()> {
        let mut slot = self.lock_view();
        let mut prepare = || {
            let Some(view) = slot.as_ref().map(Cached::get).transpose()? else { return Ok(()) };
            let count = 1 + view.mounts.len() + view.memory.len();
            let spares = (0..count).map(|_| view.root.try_clone()).collect::<io::Result<Vec<_>>>();
            spares.context("open the sandbox's mounts")?;
            // Init is about to give the numbers of its fds to other files.
            *slot = Some(Cached::pinned(view));
            Ok(())
        };
        prepare().map_err(|error| before_any_change(&error))
    }

    /// Takes the reply to a swap or a rotation, and returns whether the mounts changed.
    async fn replace_view(&self, answer: Answer) -> io::Result<bool> {
        let (Reply::Mounted { in_memory, changed, numbers }, fds) = answer else { return Err(unexpected()) };
        if let Some(fds) = fds.ok().filter(|fds| !fds.is_empty()) {
            return self.receive_view(in_memory, numbers, fds).map(|()| changed);
        }
        // The change cannot be taken back, and the session cannot go on without a view, so this waits.
        tracing::warn!("waiting for descriptors to open a sandbox's new mounts");
        self.set_view(None);
        loop {
            match self.fetch_view(Request::Describe).await {
                Err(error) if is_out_of_fds(&error) => sleep(DESCRIBE_RETRY).await,
                fetched => return fetched.map(|()| changed),
            }
        }
    }

    async fn fetch_view(&self, request: Request) -> io::Result<()> {
        let (Reply::Mounted { in_memory, numbers, .. }, fds) = self.call(request).await? else {
            return Err(unexpected());
        };
        self.receive_view(in_memory, numbers, fds.context("receive the sandbox's mounts")?)
    }

    /// Makes the overlays show what has changed in the workspaces beneath them.
    pub async fn refresh(&self) -> io::Result<()> {
        self.call(Request::Refresh).await.map(drop)
    }

    /// Stops every process until `resume`.
    pub async fn pause(&self) -> io::Result<()> {
        self.call(Request::Pause).await.map(drop)
    }

    pub async fn resume(&self) -> io::Result<()> {
        self.call(Request::Resume).await.map(drop)
    }

    /// How many processes there are, not counting init and `besides`.
    pub async fn process_count(&self, besides: Option<i32>) -> io::Result<usize> {
        match self.call(Request::ProcessCount { besides }).await? {
            (Reply::Count(count), _) => Ok(count),
            _ => Err(unexpected()),
        }
    }

    /// Names the processes that could still write to `mounts` after a swap.
    pub async fn mount_users(&self, mounts: Vec<usize>, shell: Option<i32>) -> io::Result<Vec<String>> {
        self.names(Request::MountUsers { mounts, shell }).await
    }

    /// Pauses whatever runs beside the idle `shell`, and names those of them that use `mounts`.
    pub async fn pause_and_list_users(
        &self,
        mounts: Vec<usize>,
        shell: Option<i32>,
    ) -> io::Result<Vec<String>> {
        self.names(Request::PauseAndListUsers { mounts, shell }).await
    }

    async fn names(&self, request: Request) -> io::Result<Vec<String>> {
        match self.call(request).await? {
            (Reply::Names(names), _) => Ok(names),
            _ => Err(unexpected()),
        }
    }

    /// Init's pid, as the daemon sees it.
    pub fn init_pid(&self) -> io::Result<u32> {
        self.init.pid()
    }

    /// Kills init, and with it every process inside.
    pub fn kill(&self) {
        self.init.kill();
    }

    /// Has init end every process, and then exit. Unlike `kill`, this tells when the processes are gone,
    /// which is well before the kernel has undone the mounts.
    pub fn exit(&self) -> Exiting {
        Exiting(self.rpc.send(Request::Exit))
    }

    /// Resolves once no process of the sandbox remains.
    pub fn gone(&self) -> impl Future<Output = ()> + use<> {
        let mut gone = self.gone.clone();
        async move { while gone.changed().await.is_ok() {} }
    }

    /// The error or panic that ended init, if one did.
    pub fn init_error(&self) -> Option<&str> {
        self.rpc.fatal().map(|failure| failure.message.as_str())
    }

    pub fn is_alive(&self) -> bool {
        self.rpc.is_open()
    }
}

/// A request to signal or stop fails only if the sandbox is gone, and its processes with it.
impl Executor for Sandbox {
    fn spawn(&self, mut spec: ProcessSpec) -> BoxFuture<'_, Result<Process, SpawnError>> {
        Box::pin(async move {
            let cwd = spec.cwd.clone().unwrap_or_default();
            if cwd.is_absolute() {
                // A shell then shows the path as it was given, with its symlinks.
                spec.env.insert("PWD".into(), cwd.clone().into());
            }
            let (numbers, fds) = std::mem::take(&mut spec.fds).into_iter().unzip();
            let (exited, exit) = watch::channel(None);
            match self.rpc.call(Request::Spawn(spec, numbers), fds, Some(exited)).await? {
                (Reply::Pid(pid), _) => Ok(Process { pid, exit }),
                (Reply::BadDirectory(errno), _) => {
                    Err(SpawnError::Directory(cwd, io::Error::from_raw_os_error(errno)))
                }
                _ => Err(unexpected().into()),
            }
        })
    }

    fn open_pty(&self) -> io::Result<(OwnedFd, OwnedFd)> {
        terminal::open_pair(Some(self.view()?.root.as_fd()))
    }

    fn control_jobs<'a>(&'a self, leader: &'a Process, control: JobControl) -> BoxFuture<'a, ()> {
        Box::pin(async move {
            let _ = self.call(Request::ControlJobs(leader.pid, control)).await;
        })
    }

    fn kill_group(&self, leader: &Process) {
        self.rpc.send(Request::KillGroup(leader.pid));
    }

    fn stop<'a>(&'a self, leader: &'a Process, scope: StopScope) -> BoxFuture<'a, ()> {
        Box::pin(async move {
            let _ = self.call(Request::Stop { leader: leader.pid, scope }).await;
        })
    }

    fn open_socket(&self, kind: SocketKind) -> BoxFuture<'_, io::Result<OwnedFd>> {
        Box::pin(async move { self.call(Request::OpenSocket(kind)).await?.1?.pop().ok_or_else(unexpected) })
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        self.kill();
        let spools = [&self.inbound, &self.outbound].map(|spool| spool.handle.take_open());
        close_in_background((self.view.get_mut().take(), spools));
    }
}

/// Closing the last handle on a mount tears its filesystem down, which can take long.
pub fn close_in_background(handles: impl Send + 'static) {
    if let Ok(runtime) = tokio::runtime::Handle::try_current() {
        runtime.spawn_blocking(move || drop(handles));
    }
}

pub fn unexpected() -> io::Error {
    io::Error::other("the sandbox gave an unexpected reply")
}

impl execd_sys::fs::HasView for Sandbox {
    fn view(&self) -> io::Result<Arc<View>> {
        self.view()
    }
}

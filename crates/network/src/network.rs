//! A session's network: its policy, and the tasks that serve its sandbox.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};

use execd_api::network::{Denial, DenialReason, NetworkPolicy, NetworkRule};
use execd_budget::{Counter, DESCRIPTORS, RELAYED_CONNECTIONS, Reservation};
use execd_conf::LiveSettings;
use execd_sys::IoContext;
use execd_sys::process::Executor;
use parking_lot::{Mutex, RwLock};
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use crate::denials::Denials;
use crate::dns;
use crate::namespace::{RelaySockets, listen};
use crate::policy::{InvalidPolicy, Policy};
use crate::relay::{self, Listener};
use crate::resolved::Resolved;

/// A change to a live policy.
pub enum Change {
    Replace(NetworkPolicy),
    /// These go first, each in place of the rules with its target.
    Amend(Vec<NetworkRule>),
    /// The targets whose rules go.
    Remove(Vec<String>),
}

#[derive(Debug, thiserror::Error)]
pub enum UpdateError {
    #[error(transparent)]
    Invalid(#[from] InvalidPolicy),
    #[error("`host_ports` cannot have {0}: the session uses that port itself")]
    PortInUse(u16),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// It outlasts the sandbox, which a reset replaces.
pub struct Network {
    state: Arc<State>,
    /// There are two during a reset. Whoever changes the policy holds this lock.
    sandboxes: tokio::sync::Mutex<Vec<Attached>>,
}

/// What the tasks of one network share.
pub(crate) struct State {
    policy: RwLock<Arc<Policy>>,
    /// Tells established connections to judge themselves again.
    pub reviews: watch::Sender<()>,
    pub resolved: Mutex<Resolved>,
    /// The turns of its queries, over UDP and TCP together.
    pub lookups: Semaphore,
    denials: Mutex<Denials>,
    connections: Counter,
    settings: LiveSettings,
}

struct Attached {
    sandbox: Weak<dyn Executor>,
    /// Cancelled when the sandbox is gone. It ends all of its tasks.
    gone: CancellationToken,
    /// The task that accepts at each of `host_ports`.
    host_ports: BTreeMap<u16, JoinHandle<()>>,
}

impl Network {
    pub fn new(policy: Policy, settings: LiveSettings) -> Self {
        let state = State {
            policy: RwLock::new(Arc::new(policy)),
            reviews: watch::Sender::new(()),
            resolved: Mutex::default(),
            lookups: Semaphore::new(dns::MAX_LOOKUPS),
            denials: Mutex::default(),
            connections: Counter::default(),
            settings,
        };
        Self { state: Arc::new(state), sandboxes: Default::default() }
    }

    /// Serves `sandbox`, from which `sockets` came, until `gone` resolves.
    pub async fn attach(
        &self,
        sandbox: Arc<dyn Executor>,
        sockets: RelaySockets,
        gone: impl Future<Output = ()> + Send + 'static,
    ) -> Result<(), UpdateError> {
        let mut sandboxes = self.sandboxes.lock().await;
        sandboxes.retain(|attached| !attached.gone.is_cancelled());
        let stop = CancellationToken::new();
        let mut attached =
            Attached { sandbox: Arc::downgrade(&sandbox), gone: stop.clone(), host_ports: BTreeMap::new() };
        let listeners = attached.listen_at_new_ports(&self.state.policy()).await?;
        attached.serve(listeners, &self.state);
        sandboxes.push(attached);

        let state = self.state.clone();
        tokio::spawn(async move {
            let _stop_the_rest = stop.drop_guard_ref();
            tokio::select! {
                () = gone => {}
                () = relay::accept(sockets.connections, Listener::Redirected, state.clone(), stop.clone()) => {}
                () = dns::serve_udp(sockets.queries, state, stop.clone()) => {}
            }
        });
        Ok(())
    }

    pub fn policy(&self) -> NetworkPolicy {
        self.state.policy().describe()
    }

    /// Oldest first.
    pub fn denials(&self) -> Vec<Denial> {
        self.state.denials.lock().list()
    }

    /// Makes all of `change` or none, and returns the new policy. Established connections go on, unless
    /// `drop_established` cuts those that it does not allow.
    pub async fn update(&self, change: Change, drop_established: bool) -> Result<NetworkPolicy, UpdateError> {
        let mut sandboxes = self.sandboxes.lock().await;
        sandboxes.retain(|attached| !attached.gone.is_cancelled());
        let policy = Arc::new(match change {
            Change::Replace(policy) => Policy::parse(&policy)?,
            Change::Amend(rules) => self.state.policy().amended(&rules)?,
            Change::Remove(targets) => self.state.policy().without(&targets)?,
        });
        let mut listeners = Vec::new();
        for attached in sandboxes.iter() {
            listeners.push(attached.listen_at_new_ports(&policy).await?);
        }

        // Nothing fails or waits from here until the change is complete.
        *self.state.policy.write() = policy.clone();
        if drop_established {
            self.state.reviews.send_replace(());
        }
        let mut closing = Vec::new();
        for (attached, listeners) in sandboxes.iter_mut().zip(listeners) {
            attached.serve(listeners, &self.state);
            let removed = attached.host_ports.extract_if(.., |port, _| !policy.host_ports().contains(port));
            closing.extend(removed.map(|(_, task)| task).inspect(JoinHandle::abort));
        }
        // The ports are free by the time of the reply.
        for task in closing {
            let _ = task.await;
        }
        Ok(policy.describe())
    }
}

impl Attached {
    async fn listen_at_new_ports(&self, policy: &Policy) -> Result<Vec<(u16, TcpListener)>, UpdateError> {
        let mut listeners = Vec::new();
        let Some(sandbox) = self.sandbox.upgrade() else { return Ok(listeners) };
        for &port in policy.host_ports() {
            if self.host_ports.contains_key(&port) {
                continue;
            }
            let listener = match listen(&*sandbox, port).await {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => Err(UpdateError::PortInUse(port))?,
                listener => listener.context(format_args!("listen at port {port} of `host_ports`"))?,
            };
            listeners.push((port, listener));
        }
        Ok(listeners)
    }

    fn serve(&mut self, listeners: Vec<(u16, TcpListener)>, state: &Arc<State>) {
        for (port, listener) in listeners {
            let accept = relay::accept(listener, Listener::HostPort(port), state.clone(), self.gone.clone());
            let gone = self.gone.clone();
            let task = tokio::spawn(async move {
                gone.run_until_cancelled(accept).await;
            });
            self.host_ports.insert(port, task);
        }
    }
}

impl State {
    pub fn policy(&self) -> Arc<Policy> {
        self.policy.read().clone()
    }

    pub fn deny(&self, name: Option<String>, destination: Option<SocketAddr>, reason: DenialReason) {
        self.denials.lock().add(name, destination, reason);
    }

    /// Room for one more connection, in the session's limit and in the daemon's.
    pub fn take_slot(&self) -> Option<[Reservation; 2]> {
        // Each has two descriptors. Half of the daemon's are left for its other work, and no session
        // gets more than a quarter of the total.
        let total = RELAYED_CONNECTIONS.limit().min(DESCRIPTORS.limit() / 4);
        let own_limit = (self.settings.get().max_connections_per_session as u64).min(total.div_ceil(4));
        let own = self.connections.reserve(1, own_limit)?;
        let shared = RELAYED_CONNECTIONS.reserve_if_below(1, total);
        if shared.is_none() {
            RELAYED_CONNECTIONS.refuse();
        }
        Some([own, shared?])
    }
}

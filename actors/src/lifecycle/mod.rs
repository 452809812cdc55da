//! The sandboxes of the lifecycle API. Each is a session with a deadline, an entrypoint and a token, in
//! which the top-level API works.

mod load;
mod record;
mod request;
mod resources;
mod sandbox;
mod services;
mod supervise;
mod volumes;

use std::sync::Arc;
use std::time::SystemTime;

use execd_api::lifecycle::{SandboxRequest, SandboxState};
use execd_conf::LiveSettings;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout_at};
use uuid::Uuid;

pub use self::load::Load;
use self::record::Record;
use self::request::Checked;
pub use self::sandbox::ManagedSandbox;
use self::sandbox::Startup;
use self::services::Services;
use self::supervise::{Source, supervise};
use self::volumes::Volumes;
use crate::command::Commands;
use crate::error::Error;
use crate::manager::Sessions;
use crate::registry::Registry;
use crate::session::Session;
use crate::supervisor::Supervisor;

pub struct Sandboxes {
    services: Arc<Services>,
    registry: Arc<Registry<Arc<ManagedSandbox>>>,
    volumes: Arc<Volumes>,
}

impl Sandboxes {
    /// Finds the sandboxes among the sessions that an earlier daemon left.
    pub async fn start(
        settings: LiveSettings,
        supervisor: Supervisor,
        sessions: Arc<Sessions>,
        commands: Arc<Commands>,
    ) -> Result<Self, Error> {
        let services = Arc::new(Services { settings, supervisor, sessions, commands });
        let sandboxes =
            Self { services: services.clone(), registry: Arc::default(), volumes: Arc::default() };
        let read = move || {
            services.sessions.shared.store().inspect(|store| volumes::remove_temporary(&store.volumes()));
            let sessions = services.sessions.list().into_iter();
            Vec::from_iter(
                sessions.filter_map(|session| Some((Record::read(&services, session.id())?, session))),
            )
        };
        for (record, session) in spawn_blocking(read).await? {
            sandboxes.add(record, Arc::default(), None, Source::Retained(session));
        }
        Ok(sandboxes)
    }

    /// Waits up to `create_wait` for the image, the `preStart` hook and the entrypoint's start. After that
    /// the sandbox is `Pending`. Dropping the future leaves no sandbox, but a pull goes on.
    pub async fn create(&self, request: SandboxRequest) -> Result<Arc<ManagedSandbox>, Error> {
        let Services { settings, sessions, .. } = &*self.services;
        let answer_by = Instant::now() + settings.get().create_wait.0;
        let image = request.image.clone();
        let Checked { spec, record, startup, timeout } =
            request::check(request, &self.services, &self.volumes).await?;
        let pull = async {
            match &image {
                Some(image) => sessions.images().ensure(image.uri(), image.auth()).await.map(Some),
                None => Ok(None),
            }
        };
        let source = match (timeout_at(answer_by, pull).await, &image) {
            (Err(_), Some(image)) => Source::Pulling {
                id: Uuid::new_v4(),
                image: image.clone(),
                spec: Box::new(spec),
                slot: execd_budget::SESSIONS.try_reserve(1)?,
            },
            (pulled, _) => {
                let _pinned = pulled.unwrap_or(Ok(None))?;
                Source::New(sessions.create(spec).await?)
            }
        };
        let deadline = timeout.map(|timeout| SystemTime::now() + timeout);
        let sandbox = self.add(record, Arc::new(startup), deadline, source);
        let delete_on_return = sandbox.deleted.clone().drop_guard();
        let _ = timeout_at(answer_by, sandbox.started()).await;
        if let Some(cause) = sandbox.start_failure() {
            sandbox.delete().await;
            return Err(Error::Invalid(cause));
        }
        delete_on_return.disarm();
        Ok(sandbox)
    }

    /// If `parent` is a sandbox, makes its forks sandboxes too, with its metadata and its deadline.
    pub fn adopt_forks(&self, parent: Uuid, forks: &[Session]) {
        let Some(parent) = self.registry.get(&parent) else { return };
        for fork in forks {
            self.add(parent.record(), parent.startup.clone(), parent.deadline(), Source::Fork(fork.clone()));
        }
    }

    fn add(
        &self,
        record: Record,
        startup: Arc<Startup>,
        deadline: Option<SystemTime>,
        source: Source,
    ) -> Arc<ManagedSandbox> {
        let is_ready = match &source {
            Source::Pulling { .. } => false,
            Source::New(_) => !startup.hooks.has_pre_start() && record.program().is_none(),
            Source::Fork(_) | Source::Retained(_) => !startup.hooks.has_pre_start(),
        };
        let state = if is_ready { SandboxState::Running } else { SandboxState::Pending };
        let sandbox =
            Arc::new(ManagedSandbox::new(self.services.clone(), source.id(), record, startup, state));
        sandbox.deadline.send_replace(deadline);
        source.session().into_iter().for_each(|session| sandbox.attach(session.clone()));
        self.registry.insert(sandbox.id, sandbox.clone(), None);
        tokio::spawn(supervise(sandbox.clone(), source, self.registry.clone()));
        sandbox
    }

    pub fn find(&self, id: &str) -> Option<Arc<ManagedSandbox>> {
        self.registry.find(id).filter(|sandbox| sandbox.exists())
    }

    /// Oldest first.
    pub fn list(&self) -> Vec<Arc<ManagedSandbox>> {
        let mut sandboxes = self.registry.list();
        sandboxes.retain(|sandbox| sandbox.exists());
        sandboxes.sort_by_cached_key(|sandbox| (sandbox.created_at(), sandbox.id));
        sandboxes
    }
}

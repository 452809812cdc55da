//! Code execution: contexts, each backed by a Jupyter kernel, and SQL.

mod context;
mod directory;

use std::sync::Arc;

use dashmap::DashMap;
use execd_conf::LiveSettings;
use execd_interpreters::{ContextSpec, Database, Execution, Fault, Jupyter};
use futures_util::FutureExt;
use futures_util::future::{self, BoxFuture, join_all};

pub use self::context::Context;
use crate::error::Error;
use crate::registry::Registry;
use crate::scope::Scope;
use crate::session::ActivityGuard;
use crate::supervisor::Supervisor;

type Starting = future::Shared<BoxFuture<'static, Result<Arc<Context>, Fault>>>;

pub struct Services {
    settings: LiveSettings,
    supervisor: Supervisor,
    scope: Scope,
    /// An error if the settings name no usable server.
    jupyter: Result<Arc<Jupyter>, Fault>,
    contexts: Registry<Arc<Context>, String>,
    /// Default contexts that are starting, by language, so that simultaneous first cells share one.
    starting: DashMap<String, Starting>,
}

impl Services {
    async fn delete(&self, id: &str) -> Option<()> {
        let context = self.contexts.remove(&id.into())?.value;
        // In a task, so that a client that hangs up leaves no kernel behind.
        let _ = tokio::spawn(async move { context.end().await }).await;
        Some(())
    }
}

/// Nothing connects to Jupyter or the database before it is first needed.
pub struct Interpreter {
    services: Arc<Services>,
    /// The daemon's database is not a sandbox's to use.
    database: Option<Arc<Database>>,
}

impl Interpreter {
    pub fn new(settings: LiveSettings, supervisor: Supervisor) -> Self {
        let database = Some(Arc::new(Database::new(settings.clone())));
        Self {
            database,
            ..Self::with(Jupyter::new(settings.clone()), settings, supervisor, Scope::default())
        }
    }

    pub(crate) fn in_sandbox(
        settings: LiveSettings,
        supervisor: Supervisor,
        scope: Scope,
        activity: &ActivityGuard,
    ) -> Self {
        let (_, env) = activity.shell();
        let variable = |wanted: &str| {
            env.iter().find(|(name, _)| name == wanted).map(|(_, value)| value.to_string_lossy().into())
        };
        Self::with(
            Jupyter::in_sandbox(settings.clone(), activity.executor(), variable),
            settings,
            supervisor,
            scope,
        )
    }

    fn with(
        jupyter: Result<Jupyter, Fault>,
        settings: LiveSettings,
        supervisor: Supervisor,
        scope: Scope,
    ) -> Self {
        let services = Services {
            jupyter: jupyter.map(Arc::new),
            contexts: Registry::default(),
            starting: DashMap::new(),
            settings,
            supervisor,
            scope,
        };
        Self { services: Arc::new(services), database: None }
    }

    pub async fn create(&self, language: String, cwd: Option<&str>) -> Result<Arc<Context>, Error> {
        self.services.jupyter.clone()?;
        let cwd = match cwd {
            Some(cwd) => Some(directory::prepare(&self.services.scope, cwd).await?),
            None => None,
        };
        // In a task, so that the kernel is accounted for even if the client hangs up.
        Ok(tokio::spawn(Context::start(self.services.clone(), ContextSpec { language, cwd }, false))
            .await??)
    }

    /// Created on first use, and again after it is deleted.
    pub async fn default_context(&self, language: &str) -> Result<Arc<Context>, Error> {
        let starting = {
            let entry = self.services.starting.entry(language.into());
            if let Some(context) = self.list(Some(language)).into_iter().find(|context| context.is_default) {
                return Ok(context);
            }
            entry.or_insert_with(|| self.start_default(language.into())).clone()
        };
        Ok(starting.await?)
    }

    fn start_default(&self, language: String) -> Starting {
        let services = self.services.clone();
        let spec = ContextSpec { language: language.clone(), cwd: None };
        let task = tokio::spawn(async move {
            let started = tokio::spawn(Context::start(services.clone(), spec, true)).await;
            services.starting.remove(&language);
            started
        });
        let failed = |error| Err(Fault::Jupyter(format!("the context does not start: {error}")));
        task.map(move |joined| joined.flatten().unwrap_or_else(failed)).boxed().shared()
    }

    pub fn get(&self, id: &str) -> Option<Arc<Context>> {
        self.services.contexts.find(id)
    }

    pub fn list(&self, language: Option<&str>) -> Vec<Arc<Context>> {
        let mut contexts = self.services.contexts.list();
        contexts.retain(|context| language.is_none_or(|language| context.spec.language == language));
        contexts
    }

    /// Ends its running cell and its kernel. `None` if there is no such context.
    pub async fn delete(&self, id: &str) -> Option<()> {
        self.services.delete(id).await
    }

    pub async fn delete_all(&self, language: Option<&str>) {
        join_all(self.list(language).iter().map(|context| self.delete(&context.id))).await;
    }

    /// For contexts whose kernels have gone with their sandbox's processes.
    pub(crate) fn forget_all(&self) {
        for context in self.list(None) {
            self.services.contexts.remove(&context.id);
            context.disconnect();
        }
    }

    pub fn run_sql(&self, statements: String) -> Result<Execution, Error> {
        let refusal = || Error::Invalid("the language \"sql\" is not supported in a sandbox".into());
        let database = self.database.clone().ok_or_else(refusal)?;
        let timer = crate::metrics::Timer::start_on_host("run_code");
        Ok(database.run(statements, Box::new(|succeeded| timer.finish(succeeded)))?)
    }

    /// `None` if the id is neither a context's nor that of SQL in progress.
    pub async fn interrupt(&self, id: &str) -> Option<Result<(), Error>> {
        match self.get(id) {
            Some(context) => Some(context.interrupt().await),
            None => self.database.as_ref()?.interrupt(id).map(Ok),
        }
    }
}

//! Where the top-level API works: on the host, or in one sandbox of the lifecycle API.

use std::sync::Arc;

use execd_budget::{COMMANDS, Counter, RUNS, Reservation, SHELL_SESSIONS};
use execd_conf::{Profile, Settings};
use execd_files::FsTarget;
use execd_shell::env;
use execd_sys::process::Environment;
use tokio::task::spawn_blocking;
use uuid::Uuid;

use crate::error::Error;
use crate::session::{Admission, Entered, Session, record_writes};

/// The default is the host.
#[derive(Clone, Default)]
pub struct Scope(Option<Arc<InSandbox>>);

struct InSandbox {
    session: Session,
    commands: Counter,
    shell_sessions: Counter,
}

impl Scope {
    pub(crate) fn of(session: Session) -> Self {
        Self(Some(Arc::new(InSandbox {
            session,
            commands: Counter::default(),
            shell_sessions: Counter::default(),
        })))
    }

    pub fn session(&self) -> Option<&Session> {
        self.0.as_ref().map(|sandbox| &sandbox.session)
    }

    /// `None` for the host.
    pub fn id(&self) -> Option<Uuid> {
        self.session().map(Session::id)
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.session().is_some_and(Session::is_paused)
    }

    pub(crate) async fn enter(&self) -> Result<(Entered, Option<Admission>), Error> {
        Entered::new(self.session().cloned()).await
    }

    pub(crate) fn record_writes(&self) {
        record_writes(self.session());
    }

    /// Its files, with the rights of this uid and gid or else of its own user.
    pub async fn files(&self, ids: Option<(u32, u32)>) -> Result<FsTarget, Error> {
        let Some(session) = self.session() else {
            return Ok(ids.map_or(FsTarget::Host, |(uid, gid)| FsTarget::Identity { uid, gid }));
        };
        let mut target = session.files().await?;
        let FsTarget::Session(files) = &mut target else { return Ok(target) };
        let activity = session.keep_active().await?;
        let mut variables: Environment = activity.shell().1.into_iter().collect();
        if let Some((uid, gid)) = ids.filter(|ids| *ids != (files.identity.uid, files.identity.gid)) {
            if files.identity.mapped || session.spec().profile != Profile::Container {
                return Err(Error::NotSupported(format!("the sandbox has one user, who is not {uid}:{gid}")));
            }
            let accounts = spawn_blocking(move || activity.accounts()).await??;
            env::set_account(&mut variables, accounts.user(uid).map(|user| (&*user.name, &*user.home)));
            (files.identity.uid, files.identity.gid) = (uid, gid);
            files.groups = accounts.groups_of(uid, gid);
        }
        files.variables = Some(variables);
        Ok(target)
    }

    /// Room for one more running command.
    pub(crate) fn reserve_command(&self, settings: &Settings) -> Result<Vec<Reservation>, Error> {
        Ok(match &self.0 {
            None => vec![COMMANDS.try_reserve(1)?],
            Some(sandbox) => vec![take(&sandbox.commands, "commands", settings)?, RUNS.try_reserve(1)?],
        })
    }

    pub(crate) fn reserve_shell_session(&self, settings: &Settings) -> Result<Vec<Reservation>, Error> {
        let own = self.0.as_ref().map(|sandbox| take(&sandbox.shell_sessions, "shell sessions", settings));
        Ok(own.transpose()?.into_iter().chain([SHELL_SESSIONS.try_reserve(1)?]).collect())
    }
}

fn take(counter: &Counter, what: &str, settings: &Settings) -> Result<Reservation, Error> {
    let limit = settings.max_runs_per_session;
    counter.take(limit).ok_or_else(|| {
        Error::TooMany(format!("the sandbox has max_runs_per_session ({limit}) {what}; end one first"))
    })
}

//! A terminal's shell, on the host or in a session.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use execd_bwrap::Exit;
use execd_bwrap::terminal::{self, JobControl};
use tokio::process::Child;
use tokio::task::spawn_blocking;

use super::{Mode, Recipe, Streams};
use crate::session::Guest;
use crate::{Error, Session};

pub enum Process {
    Host(Child),
    Isolated(Guest),
}

/// The one place where a terminal starts a process on the host.
async fn start_on_host(recipe: Arc<Recipe>, streams: [OwnedFd; 3]) -> io::Result<Child> {
    spawn_blocking(move || terminal::start_on_host(&recipe.argv, &recipe.env, &recipe.cwd, streams)).await?
}

impl Process {
    pub async fn start(
        recipe: Arc<Recipe>,
        session: Option<Session>,
        mode: Mode,
    ) -> Result<(Streams, Self), Error> {
        if let Some(session) = session {
            let (streams, guest) = session.start_terminal(&recipe, mode).await?;
            return Ok((streams, Self::Isolated(guest)));
        }
        let (streams, theirs) = Streams::open(mode, None)?;
        Ok((streams, Self::Host(start_on_host(recipe, theirs).await?)))
    }

    /// The exit code, or -1 if it was killed. This is cancel safe.
    pub async fn wait(&mut self) -> i32 {
        match self {
            Self::Host(child) => child.wait().await.ok().and_then(|status| status.code()).unwrap_or(-1),
            Self::Isolated(guest) => match guest.wait().await {
                Some(Exit::Code(code)) => code,
                Some(Exit::Signal(_)) | None => -1,
            },
        }
    }

    /// Takes `&mut self` so that `wait` cannot reap the shell, and free its pid, meanwhile.
    pub async fn control(&mut self, control: JobControl) {
        match self {
            Self::Host(child) => {
                if let Some(leader) = child.id() {
                    drop(spawn_blocking(move || control.apply(leader.cast_signed())).await);
                }
            }
            Self::Isolated(guest) => guest.control(control).await,
        }
    }
}

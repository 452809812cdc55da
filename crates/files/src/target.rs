//! Whose view of the files a request gets, and the thread that runs it with that identity.

use std::path::PathBuf;

use nix::unistd::User;
use tokio_util::sync::CancellationToken;

use crate::accounts::Accounts;
use crate::confinement::{Confinement, Sandboxed};
use crate::credentials::Credentials;
use crate::error::Result;
use crate::lost::LostArea;
use crate::memory::Reserve;

/// Enough for a listing to recurse to its depth limit. Only what is used takes memory.
const STACK_BYTES: usize = 16 << 20;

pub enum FsTarget {
    /// The daemon's own view and rights.
    Host,
    /// The daemon's view, with another's rights.
    Identity {
        uid: u32,
        gid: u32,
    },
    Session(Sandboxed),
}

/// The file operations of one [`FsTarget`], on the thread that has its identity.
pub struct FileOps {
    /// It may hold fds of a session, so it is dropped before `resolver` ends the request.
    pub(crate) accounts: Accounts,
    pub(crate) resolver: Resolver,
    pub(crate) lost: Vec<LostArea>,
    pub(crate) reserve: Reserve,
}

/// How the paths of a request are resolved.
pub(crate) enum Resolver {
    Host,
    Identity { home: PathBuf },
    Session(Confinement),
}

impl FsTarget {
    /// Cancelled when work on this target should stop.
    pub fn cancellation(&self) -> CancellationToken {
        if let Self::Session(sandboxed) = self { sandboxed.cancel.clone() } else { CancellationToken::new() }
    }

    /// Runs `work` on a thread that ends with it. So no other work can inherit its identity, and
    /// slow clients cannot use up a pool that sessions need.
    ///
    /// `work` must start no thread that outlives it, which rules out tokio's `spawn_blocking`.
    pub fn spawn(self, reserve: Reserve, work: impl FnOnce(Result<FileOps>) + Send + 'static) -> Result<()> {
        std::thread::Builder::new()
            .name("files".into())
            .stack_size(STACK_BYTES)
            .spawn(move || self.run(reserve, work))?;
        Ok(())
    }

    fn run(self, reserve: Reserve, work: impl FnOnce(Result<FileOps>)) {
        let Self::Session(Sandboxed { subordinate_ids: Some(ids), .. }) = self else {
            return work(self.enter(reserve));
        };
        let mut work = Some(work);
        let entered = ids.as_container_root(|| work.take().map(|work| work(self.enter(reserve))));
        if let (Err(error), Some(work)) = (entered, work) {
            work(Err(error.into()));
        }
    }

    fn enter(self, reserve: Reserve) -> Result<FileOps> {
        let mut lost = Vec::new();
        let mut own_root = None;
        let (resolver, mapping) = match self {
            Self::Host => (Resolver::Host, None),
            Self::Identity { uid, gid } => {
                let account = User::from_uid(uid.into()).ok().flatten();
                Credentials::of_account(uid, gid, account.as_ref()).assume()?;
                let home = account.map(|account| account.dir).filter(|home| home.is_absolute());
                (Resolver::Identity { home: home.unwrap_or("/".into()) }, None)
            }
            Self::Session(sandboxed) => {
                lost = (sandboxed.find_lost)();
                sandboxed.credentials()?.assume()?;
                let mapping = sandboxed.mapping();
                own_root = sandboxed.has_own_accounts.then(|| sandboxed.view.clone());
                (Resolver::Session(Confinement::new(sandboxed)?), mapping)
            }
        };
        Ok(FileOps { resolver, accounts: Accounts::new(mapping, own_root), lost, reserve })
    }
}

impl FileOps {
    pub(crate) fn confinement(&self) -> Option<&Confinement> {
        if let Resolver::Session(confinement) = &self.resolver { Some(confinement) } else { None }
    }

    /// Fails once the session is gone. Long operations call it as they go.
    pub(crate) fn ensure_alive(&self) -> Result<()> {
        self.confinement().map_or(Ok(()), Confinement::ensure_alive)
    }
}

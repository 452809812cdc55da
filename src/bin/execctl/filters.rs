//! The options that choose what `changes`, `diff`, `commit` and `try` hold.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use clap::Args;
use execd_api::isolated::{self, Filters};
use execd_api::paths;

use crate::branches;
use crate::client::{Session, encoded};
use crate::show::quoted;

#[derive(Args, Clone, Default)]
pub struct Patterns {
    /// Leave out what matches this pattern, in gitignore syntax
    #[arg(long, value_name = "PATTERN")]
    exclude: Vec<String>,
    /// Only what `git add -A` would stage
    #[arg(long)]
    git: bool,
}

impl Patterns {
    pub fn filters(&self) -> Filters {
        Filters { exclude: self.exclude.clone(), git: self.git, ..Filters::default() }
    }

    /// These options as shell words, each after a space.
    pub fn as_arguments(&self) -> String {
        let patterns = self.exclude.iter().map(|pattern| format!(" --exclude={}", quoted(pattern)));
        patterns.chain(self.git.then(|| " --git".into())).collect()
    }
}

/// The filters that a commit takes.
#[derive(Args)]
pub struct Selection {
    /// Only this directory, to which names are then relative. A relative one starts at the workspace
    #[arg(long, value_name = "DIRECTORY")]
    path: Option<String>,
    #[command(flatten)]
    patterns: Patterns,
}

impl Selection {
    pub fn filters(&self, session: &Session) -> Result<Filters> {
        let path = self.path.as_deref().map(|path| in_workspace(session, path)).transpose()?;
        let filters = Filters { path, ..self.patterns.filters() };
        check_support(session, filters)
    }
}

/// The filters that a list or a diff takes.
#[derive(Args)]
pub struct Comparison {
    /// Compare with this checkpoint, or with `fork`, the state in which the session began
    #[arg(long, value_name = "CHECKPOINT")]
    since: Option<String>,
    #[command(flatten)]
    selection: Selection,
}

impl Comparison {
    pub fn filters(&self, session: &Session) -> Result<Filters> {
        let filters = self.selection.filters(session)?;
        let since = match self.since.as_deref() {
            None => return Ok(filters),
            Some(Filters::SINCE_FORK) => Filters::SINCE_FORK.into(),
            Some(name) => branches::find(session, name)?,
        };
        check_support(session, Filters { since: Some(since), ..filters })
    }
}

/// An older daemon would ignore a filter without a word, and commit everything.
fn check_support(session: &Session, filters: Filters) -> Result<Filters> {
    let needs_support = filters.since.is_some() || filters.git || !filters.exclude.is_empty();
    ensure!(
        !needs_support || session.client.names_ignored_fields()?,
        "the daemon at {} is too old for --since, --exclude and --git",
        session.client.url
    );
    Ok(filters)
}

fn in_workspace(session: &Session, path: &str) -> Result<String> {
    ensure!(!path.is_empty(), "--path is empty");
    if path.starts_with('/') {
        return Ok(path.into());
    }
    let described: isolated::Session = session.get(paths::SESSION)?;
    let mut overlays = described.overlays.iter().map(|mount| mount.path.as_path());
    let workspace = overlays.find(|path| *path != Path::new("/")).unwrap_or(Path::new("/"));
    let full: std::path::PathBuf = workspace.join(path).components().collect();
    full.into_os_string().into_string().ok().context("the workspace's path is not UTF-8")
}

/// The URL of one of the session's routes, with `filters` and then `more` as its query.
pub fn url(session: &Session, route: &str, filters: &Filters, more: &[(&'static str, &str)]) -> String {
    let pairs = filters.query_pairs().into_iter().chain(more.iter().copied());
    let query: Vec<_> = pairs.map(|(name, value)| format!("{name}={}", encoded(value))).collect();
    if query.is_empty() { session.url(route) } else { format!("{}?{}", session.url(route), query.join("&")) }
}

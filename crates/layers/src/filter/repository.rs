//! Finds the git repository that holds a directory, and reads what decides which files git would stage.
//! See gitrepository-layout(5). It reads no object, and no file that the configuration names.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use super::patterns::check_wildcards;
use super::session_files::{SessionFiles, State, on_host, read_text};
use super::tracked::Tracked;
use crate::error::LayerError;
use crate::merged::MergedDir;

pub struct Repository {
    /// From the top of the working tree to the chosen directory.
    pub prefix: PathBuf,
    /// The rules of each directory on that way, the top first.
    pub rules: Vec<RuleFiles>,
    /// `info/exclude` and `info/attributes`.
    pub info: RuleFiles,
    pub config: Config,
    pub tracked_before: Tracked,
    /// Absent if the session has not written the index.
    pub tracked_now: Option<Tracked>,
}

/// The content of a `.gitignore` and a `.gitattributes`.
pub struct RuleFiles {
    pub ignore: Vec<u8>,
    pub attributes: Vec<u8>,
}

impl RuleFiles {
    pub fn read(directory: &MergedDir) -> Result<Self, LayerError> {
        Ok(Self {
            ignore: read_text(directory, ".gitignore")?,
            attributes: read_text(directory, ".gitattributes")?,
        })
    }

    /// Refuses a rule that would take too long to match.
    pub fn check(&self) -> Result<(), LayerError> {
        let lines =
            [&self.ignore, &self.attributes].into_iter().flat_map(|file| file.split(|byte| *byte == b'\n'));
        let mut rules = lines.filter(|line| !line.starts_with(b"#"));
        rules.try_for_each(check_wildcards).map_err(|fault| {
            LayerError::Refused(format!("git: a rule for ignored files or for attributes {fault}"))
        })
    }
}

impl Repository {
    /// `None` if `directory` is among a repository's own files, where nothing can be staged.
    pub fn find(files: &mut SessionFiles, directory: &Path) -> Result<Option<Self>, LayerError> {
        for top in directory.ancestors() {
            // The session may have made the repository, or removed it.
            for state in [State::Now, State::Before] {
                let here = files.directory(top, state)?;
                if is_git_directory(&here)? {
                    return Ok(None);
                }
                let git_path = match here.entry(".git".as_ref())? {
                    Some((_, meta)) if meta.is_dir() => Some(top.join(".git")),
                    Some(_) => follow(files, &here, top, ".git")?,
                    None => None,
                };
                if let Some(git_path) = git_path
                    && is_git_directory(&files.directory(&git_path, state)?)?
                {
                    let prefix = directory.strip_prefix(top).expect("it is an ancestor");
                    return Self::read(files, top, prefix, &git_path, state).map(Some);
                }
            }
        }
        Err(LayerError::Invalid(format!(
            "git=true, but {directory:?} lies in no git repository; choose one with `path`, or use `exclude`"
        )))
    }

    fn read(
        files: &mut SessionFiles,
        top: &Path,
        prefix: &Path,
        git_path: &Path,
        state: State,
    ) -> Result<Self, LayerError> {
        let git = files.directory(git_path, state)?;
        let common_path = follow(files, &git, git_path, "commondir")?.unwrap_or_else(|| git_path.into());
        let config = Config::parse(&read_text(&files.directory(&common_path, state)?, "config")?);
        let info = files.directory(&common_path.join("info"), state)?;
        let info =
            RuleFiles { ignore: read_text(&info, "exclude")?, attributes: read_text(&info, "attributes")? };

        let before = files.directory(git_path, State::Before)?;
        let is_same_index = match (before.entry("index".as_ref())?, git.entry("index".as_ref())?) {
            (Some((_, before)), Some((_, now))) => before.is_same_file(&now),
            _ => false,
        };
        let tracked_before = Tracked::read(&before, git_path)?;
        let tracked_now = (!is_same_index).then(|| Tracked::read(&git, git_path)).transpose()?;

        let mut path = top.to_owned();
        let mut rules = vec![RuleFiles::read(&files.latest(&path)?)?];
        for name in prefix {
            path.push(name);
            rules.push(RuleFiles::read(&files.latest(&path)?)?);
        }
        Ok(Self { prefix: prefix.into(), rules, info, config, tracked_before, tracked_now })
    }
}

/// Whether it is a `.git`, a bare repository, or a linked worktree's part of one.
pub fn is_git_directory(directory: &MergedDir) -> io::Result<bool> {
    let has = |name: &str| directory.entry(name.as_ref()).map(|entry| entry.is_some());
    Ok(has("HEAD")? && (has("objects")? && has("refs")? || has("commondir")?))
}

/// The path that a `.git` or `commondir` file gives, as its text or as a symlink's target.
fn read_pointer(directory: &MergedDir, name: &str) -> Result<Option<PathBuf>, LayerError> {
    let content = match directory.entry(name.as_ref())? {
        Some((holder, meta)) if meta.kind.is_symlink() => holder.directory.read_link(name.as_ref())?,
        _ => read_text(directory, name)?,
    };
    let path = content.strip_prefix(b"gitdir: ").unwrap_or(&content).trim_ascii_end();
    Ok((!path.is_empty() && !path.contains(&0)).then(|| OsStr::from_bytes(path).into()))
}

/// Where the pointer `name` in `directory`, which is at `path`, leads. The daemon can read more of the host
/// than the session can, so a pointer leads out of the overlays only if the host's own says the same.
fn follow(
    files: &SessionFiles,
    directory: &MergedDir,
    path: &Path,
    name: &str,
) -> Result<Option<PathBuf>, LayerError> {
    let Some(pointer) = read_pointer(directory, name)? else { return Ok(None) };
    let mut target = PathBuf::new();
    for part in path.join(&pointer).components() {
        if part == Component::ParentDir {
            target.pop();
        } else {
            target.push(part);
        }
    }
    let is_allowed = files.is_in_overlay(&target) || read_pointer(&on_host(path)?, name)? == Some(pointer);
    Ok(is_allowed.then_some(target))
}

/// The settings in the repository's own `config` that change what is staged. See git-config(1).
#[derive(Debug, Default, PartialEq)]
pub struct Config {
    pub autocrlf: bool,
    pub ignores_case: bool,
    pub ignores_file_mode: bool,
    pub uses_sha256: bool,
}

impl Config {
    fn parse(content: &[u8]) -> Self {
        let text = String::from_utf8_lossy(&execd_sys::text::to_utf8(content)).to_lowercase();
        let mut config = Self::default();
        let mut section = "";
        for line in text.lines() {
            let mut line = line.split(['#', ';']).next().unwrap_or_default().trim();
            if let Some(header) = line.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
                (section, line) = header;
            }
            let (key, value) = line.split_once('=').unwrap_or((line, "true"));
            let value = value.trim().trim_matches('"');
            let is_on = !matches!(value, "false" | "no" | "off" | "0" | "");
            match (section, key.trim()) {
                ("core", "autocrlf") => config.autocrlf = is_on,
                ("core", "ignorecase") => config.ignores_case = is_on,
                ("core", "filemode") => config.ignores_file_mode = !is_on,
                ("extensions", "objectformat") => config.uses_sha256 = value == "sha256",
                _ => {}
            }
        }
        config
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_config_is_read_as_people_save_it() {
        let text = "\u{feff}[Core]\r\n\tfileMode = false ; why\r\n\r\n\tautocrlf = \"input\"\r\n[x \"core\"]\nignorecase\n";
        let expected = Config { autocrlf: true, ignores_file_mode: true, ..Config::default() };
        assert_eq!(Config::parse(text.as_bytes()), expected);
    }
}

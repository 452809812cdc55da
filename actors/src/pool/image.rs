//! What an image decides about a session: its user, variables, directory and shell.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, io};

use execd_bwrap::{HOST_NAME, NewDirectory};
use execd_conf::EnvMode;
use execd_images::Image;
use execd_layers::{Resolver, Stored};
use execd_sys::accounts::{Accounts, parse_id};
use execd_sys::fs::lookup;
use parking_lot::Mutex;

use crate::error::Error;
use crate::spec::{EnvSpec, SessionSpec, identity};
use crate::store::Store;

/// What container engines give an image that sets no `PATH`.
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Bounds the lookups that an image's `PATH` can cause.
const MAX_SEARCHED_DIRECTORIES: usize = 64;
/// The kernel's `NGROUPS_MAX`.
const MAX_GROUPS: usize = 65536;
const MAX_CACHED_IMAGES: usize = 32;

/// The part of a `SessionPlan` that comes from the image.
#[derive(Clone, PartialEq, Eq)]
pub struct ImagePlan {
    /// Only an id, so that a plan which the pool remembers keeps no image in the store.
    id: String,
    /// Absent if the image has neither bash nor sh.
    pub shell: Option<PathBuf>,
    pub env: Vec<(OsString, OsString)>,
    /// Its `WORKDIR`, or else `/`.
    pub directory: PathBuf,
    /// The directories that a session needs and the image may lack.
    pub new_directories: Vec<NewDirectory>,
}

/// Who a session on an image runs as.
pub struct ImageUser {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: PathBuf,
    pub has_account: bool,
}

/// The variables may hold secrets.
impl fmt::Debug for ImagePlan {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("ImagePlan").field("shell", &self.shell).finish_non_exhaustive()
    }
}

/// What is read from an image's files. It is cached, since each lookup visits every layer.
struct Contents {
    accounts: Accounts,
    shell: Option<PathBuf>,
    has_directory: bool,
}

impl ImagePlan {
    /// `own_layers` are the directories that a fork starts with, top first, since its parent may have added
    /// accounts. This blocks only through `lookup`.
    pub fn new(
        store: &Store,
        spec: &SessionSpec,
        image: &Arc<Image>,
        own_layers: &[PathBuf],
    ) -> Result<(Self, ImageUser), Error> {
        let layers = layers_of(store, image)?;
        let config = image.config();
        let directory: PathBuf = Path::new("/").join(&config.working_dir).components().collect();
        let unreadable = |error: io::Error| match execd_sys::is_out_of_fds(&error) {
            true => Error::Io(error),
            false => Error::Invalid(format!("the image cannot be used: {error}")),
        };
        let contents = Contents::of(image, &layers, &directory).map_err(unreadable)?;
        let mut own_accounts = None;
        if !own_layers.is_empty() {
            lookup::may_block().map_err(io::Error::from)?;
            let files = Stored::new([own_layers, layers.directories()].concat(), image.clone()).resolver()?;
            own_accounts = Some(Accounts::read(|path| files.open_file(path)).map_err(unreadable)?);
        }
        let accounts = own_accounts.as_ref().unwrap_or(&contents.accounts);
        let user = ImageUser::resolve(accounts, &config.user, spec.uid, spec.gid).map_err(Error::Invalid)?;

        let mut new_directories = Vec::new();
        if user.uid != 0 && !user.has_account {
            new_directories.push(NewDirectory { path: user.home.clone(), is_owned: true });
        }
        if !contents.has_directory {
            new_directories.push(NewDirectory { path: directory.clone(), is_owned: false });
        }
        let env = environment(&config.env, &spec.env, &user.home);
        let shell = contents.shell.clone();
        Ok((Self { id: image.id().into(), shell, env, directory, new_directories }, user))
    }

    /// What the overlay on `/` lies on. This blocks.
    pub fn layers(&self, store: &Store) -> io::Result<Stored> {
        layers_of(
            store,
            &store.images.get(&self.id).ok_or_else(|| io::Error::other("the image has been removed"))?,
        )
    }
}

fn layers_of(store: &Store, image: &Arc<Image>) -> io::Result<Stored> {
    let mut directories = image.directories().to_vec();
    directories.push(store.mount_points.directory()?.into());
    Ok(Stored::new(directories, image.clone()))
}

impl Contents {
    fn of(image: &Image, layers: &Stored, directory: &Path) -> io::Result<Arc<Self>> {
        /// By image id, most recently used first.
        static CACHE: Mutex<VecDeque<(String, Arc<Contents>)>> = Mutex::new(VecDeque::new());
        let cached = {
            let mut cache = CACHE.lock();
            cache.iter().position(|(id, _)| id == image.id()).and_then(|index| cache.remove(index))
        };
        let contents = match cached {
            Some((_, contents)) => contents,
            None => {
                lookup::may_block()?;
                let files = layers.resolver()?;
                Arc::new(Self {
                    accounts: Accounts::read(|path| files.open_file(path))?,
                    shell: find_shell(&files, &image.config().env)?,
                    has_directory: files.resolve(directory)?.is_some(),
                })
            }
        };
        let mut cache = CACHE.lock();
        cache.truncate(MAX_CACHED_IMAGES - 1);
        cache.push_front((image.id().into(), contents.clone()));
        Ok(contents)
    }
}

/// bash, else sh. The path keeps its symlinks, since BusyBox acts on the name that it is called by.
fn find_shell(files: &Resolver, env: &[String]) -> io::Result<Option<PathBuf>> {
    let path = env.iter().rev().find_map(|entry| entry.strip_prefix("PATH=")).unwrap_or(DEFAULT_PATH);
    let directories = ["/bin", "/usr/bin"].into_iter().chain(path.split(':'));
    let directories =
        directories.filter(|directory| directory.starts_with('/')).take(MAX_SEARCHED_DIRECTORIES);
    for name in ["bash", "sh"] {
        for program in directories.clone().map(|directory| Path::new(directory).join(name)) {
            match files.resolve(&program) {
                Ok(Some((_, meta))) if meta.kind.is_file() && meta.mode & 0o111 != 0 => {
                    return Ok(Some(program));
                }
                Err(error) if execd_sys::is_out_of_fds(&error) => return Err(error),
                // A loop of symlinks is no shell either.
                _ => {}
            }
        }
    }
    Ok(None)
}

impl ImageUser {
    /// `named` is the image's `USER`: a name or a number, and perhaps a group after a colon. The request's
    /// `uid` and `gid` come first.
    fn resolve(accounts: &Accounts, named: &str, uid: Option<u32>, gid: Option<u32>) -> Result<Self, String> {
        let missing = |kind: &str, file: &str| {
            format!("the image's USER {named:?} names a {kind} that its {file} lacks; give `uid` and `gid`")
        };
        let (uid, gid, fallback_gid) = match uid {
            Some(uid) => (uid, gid, uid),
            None => {
                let (user, group) = named.split_once(':').unwrap_or((named, ""));
                let by_name = || accounts.user_named(user).map(|user| user.uid);
                let uid = if user.is_empty() { Some(0) } else { parse_id(user).or_else(by_name) };
                let by_name = || accounts.group_named(group).map(|group| group.gid);
                let gid = match gid {
                    None if !group.is_empty() => {
                        Some(parse_id(group).or_else(by_name).ok_or_else(|| missing("group", "/etc/group"))?)
                    }
                    gid => gid,
                };
                // Images that run under any uid make their files writable for group 0.
                (uid.ok_or_else(|| missing("user", "/etc/passwd"))?, gid, 0)
            }
        };
        let account = accounts.user(uid);
        let login_gid = account.map_or(fallback_gid, |account| account.gid);
        let mut groups = gid.map_or_else(|| accounts.groups_of(uid, login_gid), |gid| vec![gid]);
        groups.truncate(MAX_GROUPS);
        let home = match account {
            Some(account) if account.home.is_absolute() => account.home.clone(),
            None if uid != 0 => format!("/home/{uid}").into(),
            _ => "/".into(),
        };
        Ok(Self { uid, gid: gid.unwrap_or(login_gid), groups, home, has_account: account.is_some() })
    }
}

/// Each comes over the one before: the defaults, the image's `ENV`, the daemon's variables that the request
/// names, and the request's own.
fn environment(from_image: &[String], spec: &EnvSpec, home: &Path) -> Vec<(OsString, OsString)> {
    let defaults =
        [("PATH", DEFAULT_PATH.as_ref()), ("HOSTNAME", HOST_NAME.as_ref()), ("HOME", home.as_os_str())];
    let mut env: BTreeMap<OsString, OsString> =
        defaults.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
    let entries = from_image.iter().filter(|entry| !entry.contains('\0'));
    let pairs = entries.filter_map(|entry| entry.split_once('=')).filter(|(name, _)| !name.is_empty());
    env.extend(pairs.map(|(name, value)| (name.into(), value.into())));
    if spec.mode == EnvMode::Allow {
        env.extend(identity::allowed_variables(spec));
    }
    env.extend(spec.variables.iter().map(|(name, value)| (name.into(), value.into())));
    env.into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_user_is_found_as_container_engines_find_it() {
        let passwd = b"root:x:0:0::/root:/bin/sh\napp:x:1000:100::/home/app:/bin/sh\n";
        let accounts = Accounts::parse(passwd, b"users:x:100:\nwheel:x:10:app\n");
        let resolve = |named, uid, gid| {
            let ImageUser { uid, gid, groups, home, .. } = ImageUser::resolve(&accounts, named, uid, gid)?;
            Ok::<_, String>(format!("{uid} {gid} {groups:?} {}", home.display()))
        };
        for (named, uid, gid, expected) in [
            ("", None, None, "0 0 [0] /root"),
            ("app", None, None, "1000 100 [100, 10] /home/app"),
            ("1000:wheel", None, None, "1000 10 [10] /home/app"),
            ("7", None, None, "7 0 [0] /home/7"),
            ("app:missing", None, Some(5), "1000 5 [5] /home/app"),
            ("missing:wheel", Some(7), None, "7 7 [7] /home/7"),
        ] {
            assert_eq!(resolve(named, uid, gid).unwrap(), expected, "{named}");
        }
        assert!(resolve("missing", None, None).unwrap_err().contains("/etc/passwd"));
        assert!(resolve("app:missing", None, None).unwrap_err().contains("/etc/group"));
    }
}

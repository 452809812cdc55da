//! The files in `/etc` that describe the sandbox: its host name, its name server and its user.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use execd_sys::IoContext;
use execd_sys::accounts::{Accounts, GROUP, PASSWD};
use execd_sys::fd::fd_path;
use nix::unistd::{Group, User};
use serde::{Deserialize, Serialize};

use super::mounting::{clone_tree, detach, open_exact, place_on, set_read_only, tmpfs};
use crate::config::{HOST_NAME, SandboxConfig};
use crate::root::Root;

pub const HOSTS: &str = "/etc/hosts";
const HOSTNAME: &str = "/etc/hostname";
pub const RESOLVER: &str = "/etc/resolv.conf";
const PLAIN_HOSTS: &str = "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n";
/// A larger file is left as it is. Lists that block advertisers make the largest, of a few MiB.
const MAX_FILE_BYTES: u64 = 16 << 20;
/// What a workload may add to the writable files together.
const ROOM_BYTES: u64 = 1 << 20;
/// Before Linux 6.15, only an attached mount can be cloned. Every sandbox has this directory.
const STAGING: &str = "/dev/shm";

/// Paths, each with the text to show there.
pub type Files = Vec<(PathBuf, Vec<u8>)>;

fn resolver_text(name_server: Ipv4Addr) -> Vec<u8> {
    format!("nameserver {name_server}\n").into()
}

fn with_own_name(hosts: Vec<u8>) -> Vec<u8> {
    // Last, so that the name of 127.0.0.1 stays `localhost`.
    with_line(hosts, &format!("127.0.0.1\t{HOST_NAME}"))
}

fn hostname_text() -> Vec<u8> {
    format!("{HOST_NAME}\n").into()
}

/// Makes the host name resolve in the template, and so in every sandbox on the host's root.
pub fn name_template() -> io::Result<()> {
    let hosts = read_linked(HOSTS).map(|text| (HOSTS.into(), with_own_name(text)));
    cover(hosts.into_iter().chain([(HOSTNAME.into(), hostname_text())]).collect(), false).map(drop)
}

/// What the template shows as `/etc/hosts` and `/etc/hostname`.
pub fn name_files() -> Files {
    [HOSTS, HOSTNAME].into_iter().filter_map(|path| Some((path.into(), read_linked(path)?))).collect()
}

/// Adds to the template's files what depends on the sandbox. A container's root may edit them.
pub fn supply(config: &SandboxConfig) -> io::Result<()> {
    let mut files = if config.container { name_files() } else { Vec::new() };
    let of_host = || config.container.then(|| read_linked(RESOLVER)).flatten();
    files.extend(config.name_server.map(resolver_text).or_else(of_host).map(|text| (RESOLVER.into(), text)));
    cover(files, config.container).map(drop)
}

/// `/etc/hosts`, `/etc/hostname` and `/etc/resolv.conf` for a root other than the host's. Call it while
/// the template is still the root. The host's entries pass only with the host's network.
pub fn network_files(config: &SandboxConfig) -> Files {
    let of_host = |path| config.share_net.then(|| read_linked(path)).flatten();
    let resolver = config.name_server.map(resolver_text).or_else(|| of_host(RESOLVER));
    vec![
        (HOSTS.into(), of_host(HOSTS).unwrap_or_else(|| with_own_name(PLAIN_HOSTS.into()))),
        (HOSTNAME.into(), hostname_text()),
        (RESOLVER.into(), resolver.unwrap_or_default()),
    ]
}

/// What the host's user database calls the workload. It may come from a directory service, which the
/// sandbox may not reach and init must not ask.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct AccountNames {
    user: Option<String>,
    group: Option<String>,
}

impl AccountNames {
    /// This blocks.
    pub fn of(config: &SandboxConfig) -> Self {
        let identity = config.identity;
        if identity.uid == 0 || config.root != Root::Host {
            return Self::default();
        }
        Self {
            user: User::from_uid(identity.uid.into()).ok().flatten().map(|user| user.name),
            group: Group::from_gid(identity.gid.into()).ok().flatten().map(|group| group.name),
        }
    }
}

/// The workload's user, for a root that has no entry for it.
pub struct Account {
    pub uid: u32,
    pub gid: u32,
    pub home: PathBuf,
    pub names: AccountNames,
}

impl Account {
    /// Adds it to the present root's accounts, unless they have its uid. Returns the new mounts.
    ///
    /// A mount point cannot be replaced, as `useradd` would do. So no user who might run that gets one.
    pub fn supply(&self) -> io::Result<Vec<OwnedFd>> {
        if self.uid == 0 {
            return Ok(Vec::new());
        }
        // No symlink is followed, since a layer could have one to a file that only init may read.
        let files = self.added_to(read(PASSWD.as_ref()), read(GROUP.as_ref()));
        cover(files, false).context("give the uid an account")
    }

    fn added_to(&self, passwd: Option<Vec<u8>>, groups: Option<Vec<u8>>) -> Files {
        let Self { uid, gid, home, names } = self;
        let Some(passwd) = passwd else { return Vec::new() };
        let known = Accounts::parse(&passwd, groups.as_deref().unwrap_or_default());
        if known.user(*uid).is_some() {
            return Vec::new();
        }
        let user = free_name(names.user.as_deref(), *uid, |name| known.user_named(name).is_some());
        let home = home.to_str().filter(|home| is_field(home)).unwrap_or("/");
        let entry = format!("{user}:x:{uid}:{gid}::{home}:/bin/sh");
        let mut files = vec![(PASSWD.into(), with_line(passwd, &entry))];
        if let Some(groups) = groups.filter(|_| known.group(*gid).is_none()) {
            let group = free_name(names.group.as_deref(), *gid, |name| known.group_named(name).is_some());
            files.push((GROUP.into(), with_line(groups, &format!("{group}:x:{gid}:"))));
        }
        files
    }
}

fn free_name(preferred: Option<&str>, id: u32, is_taken: impl Fn(&str) -> bool) -> String {
    let name = preferred.into_iter().chain([HOST_NAME]).find(|name| is_field(name) && !is_taken(name));
    name.map_or_else(|| format!("{HOST_NAME}{id}"), Into::into)
}

fn is_field(text: &str) -> bool {
    !text.contains([':', '\n'])
}

fn with_line(mut text: Vec<u8>, line: &str) -> Vec<u8> {
    if text.last().is_some_and(|last| *last != b'\n') {
        text.push(b'\n');
    }
    text.extend(line.bytes().chain([b'\n']));
    text
}

/// The regular file at `path`, which has no symlink in it.
fn open_regular(path: &Path) -> Option<OwnedFd> {
    let file = File::from(open_exact(path).ok()?);
    file.metadata().ok()?.is_file().then(|| file.into())
}

fn read(path: &Path) -> Option<Vec<u8>> {
    let mut text = Vec::new();
    let found = open_regular(path)?;
    File::open(fd_path(&found)).ok()?.take(MAX_FILE_BYTES + 1).read_to_end(&mut text).ok()?;
    (text.len() as u64 <= MAX_FILE_BYTES).then_some(text)
}

fn read_linked(path: &str) -> Option<Vec<u8>> {
    read(&fs::canonicalize(path).ok()?)
}

/// A detached mount for each file. If they are `writable`, that is only for root.
pub fn mounts(files: Files, writable: bool) -> io::Result<Vec<(PathBuf, OwnedFd)>> {
    if files.is_empty() {
        return Ok(Vec::new());
    }
    let bytes: u64 = files.iter().map(|(_, text)| text.len() as u64).sum();
    let memory = tmpfs("700", bytes + ROOM_BYTES)?;
    place_on(&memory, open_exact(Path::new(STAGING))?)?;
    let mount = |(index, (path, text)): (usize, (PathBuf, Vec<u8>))| {
        let staged = Path::new(STAGING).join(index.to_string());
        fs::write(&staged, text)?;
        fs::set_permissions(&staged, Permissions::from_mode(0o644))?;
        let mount = clone_tree(open_exact(&staged)?, false)?;
        if !writable {
            set_read_only(&mount, false)?;
        }
        io::Result::Ok((path, mount))
    };
    let made = files.into_iter().enumerate().map(mount).collect();
    detach(&memory)?;
    made
}

/// Shows each text in place of the regular file that its path leads to. Returns the new mounts.
pub fn cover(files: Files, writable: bool) -> io::Result<Vec<OwnedFd>> {
    let mut placed = Vec::new();
    for (path, mount) in mounts(files, writable).context("make the files of /etc")? {
        if let Some(point) = fs::canonicalize(&path).ok().and_then(|real| open_regular(&real)) {
            place_on(&mount, point).context(format_args!("mount {path:?}"))?;
            placed.push(mount);
        }
    }
    Ok(placed)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn added(names: AccountNames, passwd: &str, groups: &str) -> Vec<String> {
        let account = Account { uid: 7, gid: 8, home: "/h".into(), names };
        let files = account.added_to(Some(passwd.into()), Some(groups.into()));
        files.into_iter().map(|(_, text)| String::from_utf8(text).unwrap()).collect()
    }

    #[test]
    fn an_account_gets_a_free_name_on_a_line_of_its_own() {
        assert_eq!(
            added(AccountNames::default(), "sandbox:x:1:1::/:", ""),
            ["sandbox:x:1:1::/:\nsandbox7:x:7:8::/h:/bin/sh\n", "sandbox:x:8:\n"]
        );
        let names = AccountNames { user: Some("ada".into()), group: Some("a:b".into()) };
        assert_eq!(added(names, "", "g:x:8:\n"), ["ada:x:7:8::/h:/bin/sh\n"]);
        assert!(added(AccountNames::default(), "known:x:7:1::/:\n", "").is_empty());
    }
}

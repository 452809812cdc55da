//! Names of users and groups, looked up once for each request.

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use execd_sys::accounts::Accounts as AccountFiles;
use execd_sys::fs::View;
use nix::unistd::{Group, User};

use crate::error::{Error, Result};

/// What a user namespace shows for an id that it does not map.
const OVERFLOW_ID: u32 = 65534;

/// The one uid and gid of a user namespace, and what they are on the host.
#[derive(Clone, Copy)]
pub struct Mapping {
    pub inside: (u32, u32),
    pub outside: (u32, u32),
}

pub struct Accounts {
    pub users: IdTable,
    pub groups: IdTable,
}

/// Where names are looked up.
struct Source {
    /// A sandbox whose own files count. Without one, the host's user database does.
    view: Option<Arc<View>>,
    files: OnceCell<AccountFiles>,
}

impl Source {
    /// If the files cannot be read, ids show as numbers.
    fn files(&self) -> Option<&AccountFiles> {
        let view = self.view.as_ref()?;
        Some(self.files.get_or_init(|| AccountFiles::read_in(&view.root).unwrap_or_default()))
    }
}

impl Accounts {
    /// With a `view`, the names are those in its `/etc`.
    pub fn new(mapping: Option<Mapping>, view: Option<Arc<View>>) -> Self {
        let source = Rc::new(Source { view, files: OnceCell::new() });
        Self {
            users: IdTable {
                role: "user",
                source: source.clone(),
                name_of: |files, id| match files {
                    Some(files) => Some(files.user(id)?.name.clone()),
                    None => Some(User::from_uid(id.into()).ok()??.name),
                },
                id_of: |files, name| match files {
                    Some(files) => Some(files.user_named(name)?.uid),
                    None => Some(User::from_name(name).ok()??.uid.as_raw()),
                },
                mapped: mapping.map(|mapping| (mapping.inside.0, mapping.outside.0)),
                known: RefCell::default(),
            },
            groups: IdTable {
                role: "group",
                source,
                name_of: |files, id| match files {
                    Some(files) => Some(files.group(id)?.name.clone()),
                    None => Some(Group::from_gid(id.into()).ok()??.name),
                },
                id_of: |files, name| match files {
                    Some(files) => Some(files.group_named(name)?.gid),
                    None => Some(Group::from_name(name).ok()??.gid.as_raw()),
                },
                mapped: mapping.map(|mapping| (mapping.inside.1, mapping.outside.1)),
                known: RefCell::default(),
            },
        }
    }
}

/// The names and ids of either users or groups.
pub struct IdTable {
    role: &'static str,
    source: Rc<Source>,
    name_of: fn(Option<&AccountFiles>, u32) -> Option<String>,
    id_of: fn(Option<&AccountFiles>, &str) -> Option<u32>,
    /// The one mapped id: in the user namespace, and on the host.
    mapped: Option<(u32, u32)>,
    known: RefCell<BTreeMap<u32, Rc<str>>>,
}

impl IdTable {
    /// The name for an id on the host, or else its number.
    pub fn name(&self, id: u32) -> Rc<str> {
        let id = self.mapped.map_or(id, |(inside, outside)| if id == outside { inside } else { OVERFLOW_ID });
        let look_up = || (self.name_of)(self.source.files(), id).unwrap_or_else(|| id.to_string()).into();
        self.known.borrow_mut().entry(id).or_insert_with(look_up).clone()
    }

    /// The id on the host for a name or a number. An empty name is none.
    pub fn id(&self, name: Option<&str>) -> Result<Option<u32>> {
        let Some(name) = name.filter(|name| !name.is_empty()) else { return Ok(None) };
        let id = (self.id_of)(self.source.files(), name)
            .or_else(|| name.parse().ok().filter(|id| *id != u32::MAX));
        match (id, self.mapped) {
            (Some(id), None) => Ok(Some(id)),
            (Some(id), Some((inside, outside))) if id == inside => Ok(Some(outside)),
            (Some(_), _) => {
                Err(Error::other(format!("the session's user namespace has no {} {name:?}", self.role)))
            }
            (None, _) => Err(Error::other(format!("there is no {} {name:?}", self.role))),
        }
    }
}

//! Keeps sandboxes warm. Each is used once.
//!
//! For each recent kind of session there is a shelf of bare sandboxes. A blueprint that comes a
//! second time also gets a shelf of finished ones, whose overlays are mounted but unread: they
//! have cached nothing, so they show the workspace as it is when they are claimed.
//!
//! A shelf that runs empty grows, and shrinks again when it is left alone. A reload of the settings empties every shelf.

mod capabilities;
mod checkpoint;
mod factory;
mod key;

use std::collections::VecDeque;
use std::io;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::{Duration, Instant};

use execd_conf::{LiveSettings, Settings};
use execd_sys::failpoint;
use futures_util::FutureExt;
use ractor::{Actor, ActorProcessingErr, ActorRef, RpcReplyPort};
use tokio::task::spawn_blocking;
use tokio_util::task::AbortOnDropHandle;

pub use self::capabilities::{Capabilities, persist, probe};
pub use self::checkpoint::Checkpoint;
use self::factory::Bare;
pub use self::factory::{Blueprint, Built, Factory, Kind};
pub use self::key::base;
use self::key::default_kind;
use crate::metrics;

const MAX_KINDS: usize = 4;
const MAX_BLUEPRINTS: usize = 8;
/// A finished sandbox keeps its workspace's filesystem busy, so an unused shelf is cleared.
const SHELF_LIFE: Duration = Duration::from_secs(300);
/// A shelf that runs empty may grow to this many times `pool_size`.
const GROWTH: usize = 4;
/// It goes back to `pool_size` once it has been left alone for this long.
const PEAK_LIFE: Duration = Duration::from_secs(20);
/// Starting a sandbox takes both cores of a small machine for a moment. Refilling waits this long
/// after a claim, so that the new session's first run does not have to share them.
const REFILL_DELAY: Duration = Duration::from_millis(3);

pub enum Claimed {
    Built(Box<Built>),
    Bare(Box<Bare>),
    Nothing,
}

/// How far along a sandbox may be.
#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    Bare,
    Built,
}

pub enum Message {
    Claim(Arc<Blueprint>, Stage, RpcReplyPort<Claimed>),
    MadeBare(Kind, io::Result<Box<Bare>>),
    MadeBuilt(Arc<Blueprint>, io::Result<Box<Built>>),
    Expire,
    Reloaded,
}

#[derive(Clone)]
pub struct Config {
    pub factory: Arc<Factory>,
    pub settings: LiveSettings,
}

struct Shelf<K, T> {
    key: K,
    stock: VecDeque<T>,
    wanted: usize,
    /// Whether it has ever held `pool_size`.
    was_full: bool,
    last_used: Instant,
}

impl<K, T> Shelf<K, T> {
    /// Finding a shelf empty that was once full means that demand has outrun it.
    fn take(&mut self, size: usize) -> Option<T> {
        self.was_full |= self.stock.len() >= size;
        if self.stock.is_empty() && self.was_full && self.wanted < size.saturating_mul(GROWTH) {
            self.wanted += 1;
        }
        self.stock.pop_front()
    }
}

/// Most recently used first.
struct Shelves<K, T>(Vec<Shelf<K, T>>);

impl<K: PartialEq + Clone, T> Shelves<K, T> {
    /// Moves a shelf to the front. One that was there already may then hold one more, up to `size`.
    fn touch(&mut self, key: &K, first_wanted: usize, size: usize, limit: usize) -> &mut Shelf<K, T> {
        let shelf = match self.0.iter().position(|shelf| shelf.key == *key).map(|index| self.0.remove(index))
        {
            Some(shelf) => Shelf {
                wanted: size.min(shelf.wanted + 1).max(shelf.wanted),
                last_used: Instant::now(),
                ..shelf
            },
            None => Shelf {
                key: key.clone(),
                stock: VecDeque::new(),
                wanted: size.min(first_wanted),
                was_full: false,
                last_used: Instant::now(),
            },
        };
        self.0.truncate(limit - 1);
        self.0.insert(0, shelf);
        &mut self.0[0]
    }

    /// Gives up what was stocked for a peak, and clears the shelves that have gone unused, but for `kept`.
    fn expire(&mut self, size: usize, kept: Option<&K>) {
        self.0.retain(|shelf| shelf.last_used.elapsed() < SHELF_LIFE || Some(&shelf.key) == kept);
        for shelf in self.0.iter_mut().filter(|shelf| shelf.last_used.elapsed() > PEAK_LIFE) {
            shelf.wanted = shelf.wanted.min(size);
            shelf.stock.truncate(size);
        }
    }

    fn short(&self) -> Option<K> {
        self.0.iter().find(|shelf| shelf.stock.len() < shelf.wanted).map(|shelf| shelf.key.clone())
    }

    fn deliver(&mut self, key: &K, made: io::Result<T>) {
        let Some(shelf) = self.0.iter_mut().find(|shelf| shelf.key == *key) else { return };
        match made {
            Ok(item) => shelf.stock.push_back(item),
            Err(error) => {
                // The next claim tries again, and a create reports the cause.
                tracing::warn!(%error, "cannot warm a sandbox");
                shelf.wanted = 0;
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Refill {
    Idle,
    /// One at a time, so that refilling never takes more than one core.
    Busy,
    /// It began under earlier settings, so what it makes is thrown away.
    Stale,
}

pub struct State {
    config: Config,
    /// The settings under which all the stock was built.
    settings: Arc<Settings>,
    /// Always kept warm.
    default_kind: Kind,
    bare: Shelves<Kind, Box<Bare>>,
    built: Shelves<Arc<Blueprint>, Box<Built>>,
    refill: Refill,
    _reloads: AbortOnDropHandle<()>,
}

impl State {
    fn clear_shelves(&mut self) {
        let size = self.settings.pool_size;
        self.built.0.clear();
        self.bare.0.clear();
        self.bare.touch(&self.default_kind, size, size, MAX_KINDS);
        if self.refill == Refill::Busy {
            self.refill = Refill::Stale;
        }
    }

    /// Whether what the refill made may be used.
    fn end_refill(&mut self) -> bool {
        std::mem::replace(&mut self.refill, Refill::Idle) == Refill::Busy
    }

    fn claim(&mut self, blueprint: &Arc<Blueprint>, stage: Stage) -> Claimed {
        let (size, layout) = (self.settings.pool_size, &blueprint.layout);
        // These can never match again: the host has changed under them.
        self.built.0.retain(|shelf| {
            let old = &shelf.key.layout;
            old.epoch >= layout.epoch
                && (old == layout || (&old.workspaces, &old.binds) != (&layout.workspaces, &layout.binds))
        });
        for shelf in &mut self.bare.0 {
            shelf.stock.retain(|bare| {
                bare.launcher.sandbox.epoch() >= layout.epoch && bare.launcher.sandbox.is_alive()
            });
        }
        let bare = self.bare.touch(&blueprint.kind, 1, size, MAX_KINDS);
        let finished = (stage == Stage::Built).then(|| self.built.touch(blueprint, 0, size, MAX_BLUEPRINTS));
        let mut finished = finished.filter(|shelf| shelf.wanted > 0);
        finished.iter_mut().for_each(|shelf| shelf.stock.retain(|built| built.shell.is_ready()));
        let bare = match finished.map(|shelf| shelf.take(size)) {
            Some(Some(built)) => return Claimed::Built(built),
            // A shell must start inside the root that it will use.
            _ if layout.replaces_root() => None,
            // The finished shelf grows in its place.
            Some(None) => bare.stock.pop_front(),
            None => bare.take(size),
        };
        bare.map_or(Claimed::Nothing, Claimed::Bare)
    }

    fn refill(&mut self, pool: ActorRef<Message>, delay: Duration) {
        let (blueprint, kind, factory) = (self.built.short(), self.bare.short(), self.config.factory.clone());
        if self.refill != Refill::Idle || blueprint.is_none() && kind.is_none() {
            return;
        }
        self.refill = Refill::Busy;
        tokio::spawn(async move {
            if !delay.is_zero() {
                tokio::time::sleep(delay).await;
            }
            if let Some(blueprint) = blueprint {
                let build = async {
                    let mut built = factory.build(&blueprint, None, None).await.map_err(io::Error::other)?;
                    built.shell.settle().await;
                    Ok(built)
                };
                let made = catch_panic(build).await;
                let _ = pool.cast(Message::MadeBuilt(blueprint, made));
            } else if let Some(kind) = kind {
                let made = catch_panic(factory.bare(&kind)).await;
                let _ = pool.cast(Message::MadeBare(kind, made));
            }
        });
    }
}

/// The pool starts no refill until it has heard how the last one ended, so a panic must become an error.
async fn catch_panic<T>(make: impl Future<Output = io::Result<T>>) -> io::Result<Box<T>> {
    let make = async {
        failpoint::pass("refill");
        make.await.map(Box::new)
    };
    AssertUnwindSafe(make).catch_unwind().await.unwrap_or_else(|_| Err(io::Error::other("internal error")))
}

pub struct Pool;

impl Actor for Pool {
    type Msg = Message;
    type State = State;
    type Arguments = Config;

    async fn pre_start(
        &self,
        myself: ActorRef<Message>,
        config: Config,
    ) -> Result<State, ActorProcessingErr> {
        myself.send_interval(PEAK_LIFE / 4, || Message::Expire);
        let (mut reloads, pool) = (config.settings.subscribe(), myself.clone());
        let reloads = tokio::spawn(async move {
            while reloads.changed().await.is_ok() {
                drop(pool.cast(Message::Reloaded));
            }
        });
        let settings = config.settings.get();
        let mut state = State {
            config,
            settings: settings.clone(),
            default_kind: spawn_blocking(move || default_kind(&settings)).await?,
            bare: Shelves(Vec::new()),
            built: Shelves(Vec::new()),
            refill: Refill::Idle,
            _reloads: AbortOnDropHandle::new(reloads),
        };
        state.clear_shelves();
        state.refill(myself, Duration::ZERO);
        Ok(state)
    }

    async fn handle(
        &self,
        myself: ActorRef<Message>,
        message: Message,
        state: &mut State,
    ) -> Result<(), ActorProcessingErr> {
        // Checked for every message, because a claim can arrive ahead of `Reloaded`.
        let settings = state.config.settings.get();
        if !Arc::ptr_eq(&settings, &state.settings) {
            state.settings = settings.clone();
            state.default_kind = spawn_blocking(move || default_kind(&settings)).await?;
            state.clear_shelves();
        }
        let mut delay = Duration::ZERO;
        match message {
            Message::Claim(blueprint, stage, reply) => {
                let claimed = state.claim(&blueprint, stage);
                metrics::count_pool_claim(!matches!(claimed, Claimed::Nothing));
                drop(reply.send(claimed));
                delay = REFILL_DELAY;
            }
            Message::MadeBare(kind, made) => {
                if state.end_refill() {
                    state.bare.deliver(&kind, made);
                }
            }
            Message::MadeBuilt(blueprint, made) => {
                if state.end_refill() {
                    state.built.deliver(&blueprint, made);
                }
            }
            Message::Reloaded => {}
            Message::Expire => {
                state.built.expire(state.settings.pool_size, None);
                state.bare.expire(state.settings.pool_size, Some(&state.default_kind));
            }
        }
        state.refill(myself, delay);
        Ok(())
    }
}

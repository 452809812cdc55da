//! Keeps sandboxes warm. Each is used once.
//!
//! For each recent `SandboxKey` there is a bucket of warm sandboxes, which have no workspace yet.
//! A `SessionPlan` that comes a second time also gets a bucket of ready ones, whose overlays are
//! mounted but unread: they have cached nothing, so they show the workspace as it is when they are
//! claimed.
//!
//! A warm sandbox for images has no root yet, so it serves any of them. Ready sandboxes on images have
//! buckets of their own, which share one total.
//!
//! A bucket that runs empty grows, and shrinks again when it is left alone.
//! A reload of the settings empties every bucket.

mod capabilities;
mod checkpoint;
mod factory;
mod image;
mod key;
mod obstacle;
mod snapshot;
mod variables;

use std::collections::VecDeque;
use std::io;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::{Duration, Instant};

use execd_conf::{LiveSettings, Settings};
use execd_sys::failpoint;
use futures_util::FutureExt;
use ractor::{Actor, ActorProcessingErr, ActorRef, RpcReplyPort};
use tokio::runtime::Handle;
use tokio::task::spawn_blocking;
use tokio_util::task::AbortOnDropHandle;

pub use self::capabilities::{Capabilities, persist, probe};
pub use self::checkpoint::Checkpoint;
use self::factory::WarmSandbox;
pub use self::factory::{Factory, Fork, ReadySandbox, SessionPlan};
pub use self::image::ImagePlan;
pub use self::key::SandboxKey;
use self::key::default_key;
pub use self::key::{image_config, sandbox_config};
pub use self::snapshot::SnapshotPlan;
use crate::metrics;

const MAX_KEYS: usize = 4;
const MAX_PLANS: usize = 8;
const MAX_IMAGE_PLANS: usize = 64;
/// The ready sandboxes on all images together are at most this many times `pool_size`.
const IMAGE_TOTAL: usize = 8;
/// A ready sandbox keeps its workspace's filesystem busy, so an unused bucket is cleared.
const BUCKET_IDLE_TIMEOUT: Duration = Duration::from_secs(300);
/// A bucket that runs empty may grow to this many times `pool_size`.
const GROWTH: usize = 4;
/// A bucket goes back to `pool_size` once it has been left alone for this long.
const SHRINK_DELAY: Duration = Duration::from_secs(20);
/// Starting a sandbox takes both cores of a small machine for a moment. Refilling waits this long
/// after a claim, so that the new session's first run does not have to share them.
const REFILL_DELAY: Duration = Duration::from_millis(3);

pub enum Claimed {
    ReadySandbox(Box<ReadySandbox>),
    WarmSandbox(Box<WarmSandbox>),
    Nothing,
}

/// The furthest stage of a sandbox that a claim accepts.
#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    WarmSandbox,
    ReadySandbox,
}

pub enum Message {
    Claim(Arc<SessionPlan>, Stage, RpcReplyPort<Claimed>),
    /// These two begin with the generation in which the refill began.
    MadeWarm(u64, SandboxKey, io::Result<Box<WarmSandbox>>),
    MadeReady(u64, Arc<SessionPlan>, io::Result<Box<ReadySandbox>>),
    /// Ends the ready sandboxes on images, which keep those in the store.
    ReleaseImages(RpcReplyPort<()>),
    Expire,
    Reloaded,
}

#[derive(Clone)]
pub struct Config {
    pub factory: Arc<Factory>,
    pub settings: LiveSettings,
}

struct Bucket<K, T> {
    key: K,
    stock: VecDeque<T>,
    wanted: usize,
    /// How many refills are under way for it.
    refilling: usize,
    /// Whether it has ever held `pool_size`.
    was_full: bool,
    last_used: Instant,
}

impl<K, T> Bucket<K, T> {
    /// Finding a bucket empty that was once full means that demand has outrun it.
    fn take(&mut self, size: usize) -> Option<T> {
        self.was_full |= self.stock.len() >= size;
        if self.stock.is_empty() && self.was_full && self.wanted < size.saturating_mul(GROWTH) {
            self.wanted += 1;
        }
        self.stock.pop_front()
    }
}

/// Most recently used first.
struct Buckets<K, T>(Vec<Bucket<K, T>>);

impl<K: PartialEq + Clone, T> Buckets<K, T> {
    /// Moves a bucket to the front. One that was there already may then hold one more, up to `size`.
    fn touch(&mut self, key: &K, first_wanted: usize, size: usize, limit: usize) -> &mut Bucket<K, T> {
        let bucket =
            match self.0.iter().position(|bucket| bucket.key == *key).map(|index| self.0.remove(index)) {
                Some(bucket) => Bucket {
                    wanted: size.min(bucket.wanted + 1).max(bucket.wanted),
                    last_used: Instant::now(),
                    ..bucket
                },
                None => Bucket {
                    key: key.clone(),
                    stock: VecDeque::new(),
                    wanted: size.min(first_wanted),
                    refilling: 0,
                    was_full: false,
                    last_used: Instant::now(),
                },
            };
        self.0.truncate(limit - 1);
        self.0.insert(0, bucket);
        &mut self.0[0]
    }

    /// Shrinks idle buckets to `size`, and removes those that have been idle for longer, except `kept`.
    fn expire(&mut self, size: usize, kept: Option<&K>) {
        self.0.retain(|bucket| bucket.last_used.elapsed() < BUCKET_IDLE_TIMEOUT || Some(&bucket.key) == kept);
        for bucket in self.0.iter_mut().filter(|bucket| bucket.last_used.elapsed() > SHRINK_DELAY) {
            bucket.wanted = bucket.wanted.min(size);
            bucket.stock.truncate(size);
        }
    }

    /// Shares `total` out, to the most recently used buckets first.
    fn limit_total(&mut self, mut total: usize) {
        for bucket in &mut self.0 {
            bucket.wanted = bucket.wanted.min(total);
            bucket.stock.truncate(total);
            total -= bucket.wanted.max(bucket.stock.len());
        }
    }

    /// Counts a refill for the first bucket that will hold less than it should, and returns its key.
    fn begin_refill(&mut self) -> Option<K> {
        let bucket =
            self.0.iter_mut().find(|bucket| bucket.stock.len() + bucket.refilling < bucket.wanted)?;
        bucket.refilling += 1;
        Some(bucket.key.clone())
    }

    fn deliver(&mut self, key: &K, made: io::Result<T>) {
        let Some(bucket) = self.0.iter_mut().find(|bucket| bucket.key == *key) else { return };
        // The bucket may have been removed and made again meanwhile.
        bucket.refilling = bucket.refilling.saturating_sub(1);
        match made {
            Ok(item) => bucket.stock.push_back(item),
            Err(error) => {
                // The next claim tries again, and a create reports the cause.
                tracing::warn!(%error, "cannot warm a sandbox");
                bucket.wanted = 0;
            }
        }
    }
}

pub struct State {
    config: Config,
    /// The settings under which all the stock was built.
    settings: Arc<Settings>,
    /// Always kept warm.
    default_key: SandboxKey,
    warm: Buckets<SandboxKey, Box<WarmSandbox>>,
    ready: Buckets<Arc<SessionPlan>, Box<ReadySandbox>>,
    ready_on_images: Buckets<Arc<SessionPlan>, Box<ReadySandbox>>,
    /// How many refills are under way. They never take more than half of the cores.
    refills: usize,
    /// What a refill from an earlier generation makes is thrown away.
    generation: u64,
    _reloads: AbortOnDropHandle<()>,
}

impl State {
    fn clear_buckets(&mut self) {
        let size = self.settings.pool_size;
        self.ready.0.clear();
        self.warm.0.clear();
        self.warm.touch(&self.default_key, size, size, MAX_KEYS);
        self.release_images();
    }

    fn release_images(&mut self) {
        self.ready_on_images.0.clear();
        self.generation += 1;
        self.ready.0.iter_mut().for_each(|bucket| bucket.refilling = 0);
        self.warm.0.iter_mut().for_each(|bucket| bucket.refilling = 0);
    }

    /// Whether what the refill made may be used.
    fn end_refill(&mut self, generation: u64) -> bool {
        self.refills -= 1;
        generation == self.generation
    }

    fn claim(&mut self, plan: &Arc<SessionPlan>, stage: Stage) -> Claimed {
        let size = self.settings.pool_size;
        let layout = &plan.layout;
        let is_image = plan.image.is_some();
        let (plans, max_plans) = if plan.uses_store() {
            (&mut self.ready_on_images, MAX_IMAGE_PLANS)
        } else {
            (&mut self.ready, MAX_PLANS)
        };
        // These can never match again: the host has changed under them.
        plans.0.retain(|bucket| {
            let old = &bucket.key.layout;
            old.common_epoch >= layout.common_epoch
                && (old == layout
                    || (&bucket.key.image, &bucket.key.snapshot) != (&plan.image, &plan.snapshot)
                    || (&old.workspaces, &old.binds) != (&layout.workspaces, &layout.binds))
        });
        for bucket in &mut self.warm.0 {
            bucket.stock.retain(|warm| warm.sandbox().epoch() >= layout.epoch && warm.sandbox().is_alive());
        }
        let warm = self.warm.touch(&plan.key, 1, size, MAX_KEYS);
        let ready = (stage == Stage::ReadySandbox).then(|| plans.touch(plan, 0, size, max_plans));
        let mut ready = ready.filter(|bucket| bucket.wanted > 0);
        ready.iter_mut().for_each(|bucket| bucket.stock.retain(|ready| ready.is_usable()));
        let warm = match ready.map(|bucket| bucket.take(size)) {
            Some(Some(sandbox)) => return Claimed::ReadySandbox(sandbox),
            // A warm sandbox on the host's root has a shell, which must start inside the root that it will use.
            _ if !is_image && (layout.replaces_root() || plan.lazy_shell) => None,
            // The ready bucket has just grown, so the warm one does not.
            Some(None) => warm.stock.pop_front(),
            None => warm.take(size),
        };
        warm.map_or(Claimed::Nothing, Claimed::WarmSandbox)
    }

    fn refill(&mut self, pool: &ActorRef<Message>, delay: Duration) {
        self.ready_on_images.limit_total(self.settings.pool_size.saturating_mul(IMAGE_TOTAL));
        let max_refills = Handle::current().metrics().num_workers().div_ceil(2);
        while self.refills < max_refills && self.begin_refill(pool.clone(), delay) {
            self.refills += 1;
        }
    }

    /// Returns false if every bucket has what it should.
    fn begin_refill(&mut self, pool: ActorRef<Message>, delay: Duration) -> bool {
        let plan = self.ready.begin_refill().or_else(|| self.ready_on_images.begin_refill());
        let key = if plan.is_none() { self.warm.begin_refill() } else { None };
        if plan.is_none() && key.is_none() {
            return false;
        }
        let (factory, generation) = (self.config.factory.clone(), self.generation);
        tokio::spawn(async move {
            if !delay.is_zero() {
                tokio::time::sleep(delay).await;
            }
            if let Some(plan) = plan {
                let build = async {
                    let mut ready = factory.build(&plan, None, None).await.map_err(io::Error::other)?;
                    if let Some(shell) = &mut ready.shell {
                        shell.settle().await;
                        shell.prepare_first_run().await;
                    }
                    Ok(ready)
                };
                let made = catch_panic(build).await;
                let _ = pool.cast(Message::MadeReady(generation, plan, made));
            } else if let Some(key) = key {
                let made = catch_panic(factory.warm(&key)).await;
                let _ = pool.cast(Message::MadeWarm(generation, key, made));
            }
        });
        true
    }
}

/// A refill counts as under way until the pool has heard how it ended, so a panic must become an error.
async fn catch_panic<T>(make: impl Future<Output = io::Result<T>>) -> io::Result<Box<T>> {
    let make = async {
        failpoint::hit("refill");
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
        myself.send_interval(SHRINK_DELAY / 4, || Message::Expire);
        let mut reloads = config.settings.subscribe();
        let pool = myself.clone();
        let reloads = tokio::spawn(async move {
            while reloads.changed().await.is_ok() {
                let _ = pool.cast(Message::Reloaded);
            }
        });
        let settings = config.settings.get();
        let mut state = State {
            config,
            settings: settings.clone(),
            default_key: spawn_blocking(move || default_key(&settings)).await?,
            warm: Buckets(Vec::new()),
            ready: Buckets(Vec::new()),
            ready_on_images: Buckets(Vec::new()),
            refills: 0,
            generation: 0,
            _reloads: AbortOnDropHandle::new(reloads),
        };
        state.clear_buckets();
        state.refill(&myself, Duration::ZERO);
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
            state.default_key = spawn_blocking(move || default_key(&settings)).await?;
            state.clear_buckets();
        }
        match message {
            Message::Claim(plan, stage, reply) => {
                let claimed = state.claim(&plan, stage);
                metrics::count_pool_claim(!matches!(claimed, Claimed::Nothing));
                state.refill(&myself, REFILL_DELAY);
                // Last, since the task that was woken last is the next to run on this thread.
                let _ = reply.send(claimed);
                return Ok(());
            }
            Message::MadeWarm(generation, key, made) => {
                if state.end_refill(generation) {
                    state.warm.deliver(&key, made);
                }
            }
            Message::MadeReady(generation, plan, made) => {
                if state.end_refill(generation) {
                    let plans = if plan.uses_store() { &mut state.ready_on_images } else { &mut state.ready };
                    plans.deliver(&plan, made);
                }
            }
            Message::ReleaseImages(reply) => {
                state.release_images();
                let _ = reply.send(());
            }
            Message::Reloaded => {}
            Message::Expire => {
                state.ready.expire(state.settings.pool_size, None);
                state.ready_on_images.expire(state.settings.pool_size, None);
                state.warm.expire(state.settings.pool_size, Some(&state.default_key));
            }
        }
        state.refill(&myself, Duration::ZERO);
        Ok(())
    }
}

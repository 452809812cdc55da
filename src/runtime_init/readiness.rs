//! Whether workloads may run.

use parking_lot::RwLock;

static CURRENT: RwLock<Readiness> = RwLock::new(Readiness::Starting);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Readiness {
    /// `preStart` has yet to finish. The API is served meanwhile.
    Starting,
    /// A runtime init is awaited, is in progress or has failed. The API gives 503.
    Gated,
    Ready,
}

impl Readiness {
    pub fn current() -> Self {
        *CURRENT.read()
    }

    pub fn install(self) {
        *CURRENT.write() = self;
    }
}

//! What the latest runtime init has bound the daemon to.

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::sync::Arc;

use execd_conf::Verifier;
use execd_sys::environment;
use execd_sys::process::Environment;
use parking_lot::RwLock;

static CURRENT: RwLock<Option<Arc<Binding>>> = RwLock::new(None);

pub struct Binding {
    pub sandbox_id: String,
    pub generation: NonZeroU64,
    /// It is the only credential.
    pub verifier: Option<Verifier>,
    /// With `OPENSANDBOX_ID`.
    pub variables: Environment,
    /// For exported metrics, with `sandbox_id` and `generation`.
    pub attributes: BTreeMap<String, String>,
}

impl Binding {
    pub fn current() -> Option<Arc<Self>> {
        CURRENT.read().clone()
    }

    pub fn current_verifier() -> Option<Verifier> {
        CURRENT.read().as_ref()?.verifier
    }

    pub fn install(binding: Option<Arc<Self>>) {
        // Held throughout, so that no request passes under the new token and then gets the old variables.
        let mut current = CURRENT.write();
        environment::bind(binding.as_ref().map(|binding| binding.variables.clone()).unwrap_or_default());
        *current = binding;
    }
}

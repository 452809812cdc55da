//! Carries a request's share of `BODIES` from the HTTP layer to the tasks that keep its body.

use std::cell::RefCell;
use std::sync::Arc;

use crate::counter::Reservation;

tokio::task_local! {
    static BODY_CHARGE: RefCell<BodyCharge>;
}

/// A request's share of `BODIES`. It lasts until the route returns and every clone is dropped, so a
/// task that keeps part of the body for longer than the route should keep a clone with it.
#[derive(Clone, Default)]
pub struct BodyCharge {
    _reservation: Option<Arc<Reservation>>,
}

impl BodyCharge {
    /// Runs a route, inside which `set` and `current` refer to its request.
    pub fn scope<F: Future>(route: F) -> impl Future<Output = F::Output> {
        BODY_CHARGE.scope(RefCell::default(), route)
    }

    pub fn set(reservation: Reservation) {
        let charge = Self { _reservation: Some(Arc::new(reservation)) };
        let _ = BODY_CHARGE.try_with(|current| current.replace(charge));
    }

    /// Call this before spawning a task: in any other task than the route's, it is empty.
    pub fn current() -> Self {
        BODY_CHARGE.try_with(|current| current.borrow().clone()).unwrap_or_default()
    }
}

//! Totals on what clients and workloads can make the daemon hold. Each has a setting and metrics.
//!
//! A reload may change a limit. Lowering one ends nothing: new work is refused until enough is released.

mod body;
mod budget;
mod counter;
mod totals;

pub use self::body::BodyCharge;
pub use self::budget::{Budget, Exceeded, check_queue};
pub use self::counter::{Counter, Reservation};
pub use self::totals::*;

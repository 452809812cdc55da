//! The total on saved shell state.

//! The file routes.

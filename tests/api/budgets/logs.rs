//! The total on kept output.

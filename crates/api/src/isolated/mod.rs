//! `/v1/isolated`: sessions, their runs and their layers.

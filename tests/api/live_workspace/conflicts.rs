//! Commits that meet the changes of others.

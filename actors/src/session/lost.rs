//! Finds out whether a session's workspaces are still the directories that it began on.

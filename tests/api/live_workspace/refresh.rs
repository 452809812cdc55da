//! Sessions see what others have written to their workspace.

//! Code that interferes with the shell that runs it.

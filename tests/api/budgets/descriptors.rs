//! A daemon that is out of file descriptors.

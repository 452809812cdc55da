//! Private networks: the egress policy, DNS and the relay.

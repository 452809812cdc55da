//! A session's egress policy, and the record of what it refused.

use std::net::IpAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Time, never_null};

pub const MAX_RULES: usize = 4096;
pub const MAX_RULE_PORTS: usize = 256;
pub const MAX_HOST_PORTS: usize = 64;

/// With this in `Upgrade`, a request to a proxy becomes a plain TCP connection to its port.
pub const TCP_UPGRADE: &str = "execd-tcp";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Allow,
    Deny,
}

/// Where a session may connect. An empty object allows everything. An unknown field is refused, because
/// a misspelt rule would go unenforced.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "an object of `defaultAction`, `egress` and `host_ports`")]
pub struct NetworkPolicy {
    /// For what no rule matches. By default `deny`, unless the whole policy is empty.
    #[serde(rename = "defaultAction", skip_serializing_if = "Option::is_none")]
    pub default_action: Option<Action>,
    /// The first rule that matches decides.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = MAX_RULES))]
    pub egress: Option<Vec<NetworkRule>>,
    /// TCP ports of the host's loopback that appear on the session's own.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = MAX_HOST_PORTS))]
    pub host_ports: Option<Vec<u16>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "an object of `action`, `target` and `ports`")]
pub struct NetworkRule {
    pub action: Action,
    /// A name, `*.name`, an address or a CIDR range. A rule with `ports` needs none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
    /// TCP ports. They cannot go with a name.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = MAX_RULE_PORTS))]
    pub ports: Option<Vec<u16>>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct DenialList {
    /// Oldest first.
    pub denied: Vec<Denial>,
}

/// A query or a connection that was refused. A query has only a name.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[schemars(transform = never_null)]
pub struct Denial {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<IpAddr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    pub reason: DenialReason,
    /// How often it was refused.
    pub count: u64,
    pub last_at: Time,
}

/// `policy`: the rules deny it. `protected`: the address is the host's own, or is special. `unreadable`:
/// the policy depends on a host name that could not be read. `limit`: there were too many connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum DenialReason {
    Policy,
    Protected,
    Unreadable,
    Limit,
}

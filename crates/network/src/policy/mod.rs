//! The egress policy: a checked form of the API's, and its verdicts. Nothing here does any I/O.

mod rule;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashSet};
use std::net::SocketAddr;

use execd_api::network::{Action, DenialReason, MAX_HOST_PORTS, MAX_RULES, NetworkPolicy, NetworkRule};

use self::rule::{Rule, Target, parse_ports};
use crate::addresses::{is_daemon_port, is_special};
use crate::name::HostName;
use crate::namespace::RELAY_PORT;

#[derive(Debug, thiserror::Error)]
#[error("invalid network policy: {0}")]
pub struct InvalidPolicy(String);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Policy {
    default_action: Action,
    rules: Vec<Rule>,
    host_ports: BTreeSet<u16>,
}

impl Policy {
    pub fn parse(policy: &NetworkPolicy) -> Result<Self, InvalidPolicy> {
        let host_ports = policy.host_ports.as_deref().unwrap_or_default();
        let host_ports = parse_ports("host_ports", host_ports, MAX_HOST_PORTS).map_err(InvalidPolicy)?;
        if let Some(port) = host_ports.iter().find(|port| is_daemon_port(**port)) {
            return Err(InvalidPolicy(format!("`host_ports` cannot have {port}, the daemon's own port")));
        }
        if host_ports.contains(&RELAY_PORT) {
            return Err(InvalidPolicy(format!("`host_ports` cannot have {RELAY_PORT}, the relay's port")));
        }
        let implied = if *policy == NetworkPolicy::default() { Action::Allow } else { Action::Deny };
        Ok(Self {
            default_action: policy.default_action.unwrap_or(implied),
            rules: parse_rules(policy.egress.as_deref().unwrap_or_default())?,
            host_ports,
        })
    }

    /// It always has `defaultAction` and `egress`.
    pub fn describe(&self) -> NetworkPolicy {
        NetworkPolicy {
            default_action: Some(self.default_action),
            egress: Some(self.rules.iter().map(Rule::describe).collect()),
            host_ports: (!self.host_ports.is_empty()).then(|| self.host_ports.iter().copied().collect()),
        }
    }

    /// Puts `rules` first, each in place of those with its target. The first of duplicates wins.
    pub(crate) fn amended(&self, rules: &[NetworkRule]) -> Result<Self, InvalidPolicy> {
        let given = parse_rules(rules)?;
        let mut keys = HashSet::new();
        let mut rules: Vec<_> = given.iter().filter(|rule| keys.insert(rule.key())).cloned().collect();
        rules.extend(self.rules.iter().filter(|rule| !keys.contains(&rule.key())).cloned());
        check_count(rules.len())?;
        Ok(self.with_rules(rules))
    }

    /// Drops the rules with these targets. An empty target stands for the rules that have none.
    pub(crate) fn without(&self, targets: &[String]) -> Result<Self, InvalidPolicy> {
        check_count(targets.len())?;
        let targets: Result<HashSet<_>, _> = targets.iter().map(|target| Target::parse(target)).collect();
        let targets = targets.map_err(InvalidPolicy)?;
        Ok(self
            .with_rules(self.rules.iter().filter(|rule| !targets.contains(&rule.target)).cloned().collect()))
    }

    fn with_rules(&self, rules: Vec<Rule>) -> Self {
        Self { default_action: self.default_action, rules, host_ports: self.host_ports.clone() }
    }

    pub(crate) fn host_ports(&self) -> &BTreeSet<u16> {
        &self.host_ports
    }

    fn allows(&self, matches: impl Fn(&Rule) -> bool) -> bool {
        self.rules.iter().find(|rule| matches(rule)).map_or(self.default_action, |rule| rule.action)
            == Action::Allow
    }

    /// Whether `name` may be resolved, or named in a request.
    pub(crate) fn allows_name(&self, name: &HostName) -> bool {
        self.allows(|rule| rule.matches_name(name))
    }

    /// Whether there may be a name that it does not allow.
    pub(crate) fn restricts_names(&self) -> bool {
        let denies_name = |rule: &Rule| {
            rule.action == Action::Deny && matches!(rule.target, Target::Name(_) | Target::Below(_))
        };
        self.default_action == Action::Deny || self.rules.iter().any(denies_name)
    }

    /// Judges a connection. `names` are those that the session has resolved to its address. One that is
    /// allowed is enough, since many sites can share an address.
    pub(crate) fn judge(&self, destination: SocketAddr, names: &[HostName]) -> Result<(), DenialReason> {
        if is_special(destination.ip()) {
            return Err(DenialReason::Protected);
        }
        let allows_as =
            |name| self.allows(|rule: &Rule| rule.matches_address(destination) || rule.matches_name(name));
        let is_allowed = match names {
            [] => self.allows(|rule| rule.matches_address(destination)),
            names => names.iter().any(allows_as),
        };
        if is_allowed { Ok(()) } else { Err(DenialReason::Policy) }
    }
}

fn check_count(count: usize) -> Result<(), InvalidPolicy> {
    if count > MAX_RULES {
        return Err(InvalidPolicy(format!("a policy has at most {MAX_RULES} rules")));
    }
    Ok(())
}

fn parse_rules(rules: &[NetworkRule]) -> Result<Vec<Rule>, InvalidPolicy> {
    check_count(rules.len())?;
    let parse =
        |(index, rule)| Rule::parse(rule).map_err(|cause| InvalidPolicy(format!("egress[{index}]: {cause}")));
    rules.iter().enumerate().map(parse).collect()
}
